"""The server behind an `LLM`: its command line, its connection and its end."""

import argparse
import contextlib
import os
import shutil
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import grpc

from trunkline.commands import serve
from trunkline.llm.adapters import AdapterFolder
from trunkline.llm.params import LoRARequest
from trunkline.options.command_line import parse_server_flags
from trunkline.options.config_file import as_arguments
from trunkline.processes.temporary_server import TemporaryServer
from trunkline_loadtest.errors import BenchError
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1.inference_pb2_grpc import InferenceServiceStub

_OWN_OPTIONS = ("host", "port", "grpc_port", "api_key", "api_keys_file", "log_format", "help")
_OWN_PREFIXES = ("tls_", "ssl_")
# The server has one client, which limits its own calls.
_DEFAULT_FLAGS = (f"--max-queued-tokens={2**31 - 1}",)


def server_arguments(model: str, options: Mapping[str, Any]) -> list[str]:
    """Turns keyword arguments into flags. It raises ValueError, which lists all that `trunkline serve` would refuse."""
    flags = [*_DEFAULT_FLAGS]
    for name, value in options.items():
        if name in _OWN_OPTIONS or name.startswith(_OWN_PREFIXES):
            raise ValueError(f"{name} does not apply, because an LLM's server is private; use `trunkline serve`")
        is_dtype = name.endswith("dtype") and value is not None  # It may be a torch.dtype.
        flags += as_arguments({name.replace("_", "-"): str(value).removeprefix("torch.") if is_dtype else value})
    parser = argparse.ArgumentParser("trunkline serve", allow_abbrev=False)
    serve.add_flags(parser)
    try:
        parse_server_flags(parser, arguments := [f"--model={model}", *flags])
    except BenchError as error:
        raise ValueError(str(error)) from None
    return arguments


class Connection:
    """Starts the server. It stops at `close`, when this object is collected, or when this process ends in any way."""

    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        arguments, self._pid, cleanup = server_arguments(model, options), os.getpid(), contextlib.ExitStack()
        self.close = weakref.finalize(self, _clean_up, cleanup, self._pid)
        self._adapters = AdapterFolder() if options.get("enable_lora") and not options.get("lora_dir") else None
        try:
            if self._adapters:
                cleanup.callback(shutil.rmtree, self._adapters.path, ignore_errors=True)
                arguments.append(f"--lora-dir={self._adapters.path}")
            self.server = TemporaryServer(arguments, lambda line: sys.stderr.write(line))
            cleanup.callback(self.server.close)
            credentials, (_, address) = self.server.credentials, self.server.wait_until_ready()
            self._stub = InferenceServiceStub(cleanup.enter_context(credentials.open(grpc, address)))
            self.model = self._stub.ListModels(pb.ListModelsRequest(), metadata=credentials.metadata).models[0]
        except BaseException as error:  # A notebook keeps the traceback, and so this object, alive.
            self.close()
            if isinstance(error, BenchError):
                raise RuntimeError(str(error)) from None
            raise

    @contextlib.contextmanager
    def model_names(self, adapters: Sequence[LoRARequest | None]) -> Iterator[list[str]]:
        """Yields what a request for each adapter, or for the base model, names as its model."""
        if others := [each for each in adapters if not isinstance(each, LoRARequest | None)]:
            raise ValueError(f"lora_request: expected trunkline.LoRARequest, not {type(others[0]).__name__}")
        names: dict[LoRARequest | None, str] = {}
        with contextlib.ExitStack() as copies:
            for adapter in dict.fromkeys(adapters):
                if adapter is None or not adapter.lora_path:
                    names[adapter] = adapter.lora_name if adapter else self.model.name
                elif self._adapters is None:
                    raise ValueError("a lora_path needs LLM(model, enable_lora=True), without lora_dir")
                else:
                    names[adapter] = copies.enter_context(self._adapters.copy(adapter))
            yield [names[each] for each in adapters]

    @property
    def stub(self) -> Any:
        if not self.close.alive:
            raise RuntimeError("this LLM is closed")
        if os.getpid() != self._pid:
            raise RuntimeError("an LLM cannot be used in a forked process; give all the prompts to one call instead")
        return self._stub


def _clean_up(cleanup: contextlib.ExitStack, pid: int) -> None:
    if os.getpid() == pid:  # A forked child must not stop its parent's server.
        cleanup.close()
