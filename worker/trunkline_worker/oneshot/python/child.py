"""The process of one instance of a Python model. It imports only NumPy, so that it starts quickly.

Its arguments are the model's file, two sockets and a pipe. On the first socket, it answers each pickled
(method, argument) with (error, result). The second is its `WorkerLink`. The pipe closes when the worker ends.
"""

import asyncio
import fcntl
import importlib.util
import inspect
import os
import pickle
import socket
import sys
import threading
import traceback
import types
from typing import Any

import numpy as np

from trunkline_worker.oneshot.python import triton_python_backend_utils as utils
from trunkline_worker.oneshot.python.worker_link import WorkerLink


class Runner:
    """Its public methods are those that the worker calls. They take and return only plain data and arrays."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._model_type: Any = None
        self._model: Any = None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def configure(self, config_json: str) -> Any:
        """Return the config as the model completes it, or None if it has no way to."""
        if complete := getattr(self._import(), "auto_complete_config", None):
            config = utils.ModelConfig(config_json)
            return str(complete(config) or config)
        return None

    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = self._import()()
        if not hasattr(self._model, "execute"):
            raise TypeError("TritonPythonModel has no execute method")
        if hasattr(self._model, "initialize"):
            self._model.initialize(arguments)

    def execute(self, payloads: list[dict[str, Any]]) -> list[dict[str, Any]]:
        requests = []
        for each in payloads:
            # The copy makes each array writable.
            each["inputs"] = [utils.Tensor(name, np.array(array)) for name, array in each["inputs"].items()]
            requests.append(utils.InferenceRequest(**each))
        responses = self._model.execute(requests)
        is_decoupled = payloads[0]["stream"] is not None
        if inspect.iscoroutine(responses):
            future = asyncio.run_coroutine_threadsafe(responses, self._loop)
            if is_decoupled:  # As in Triton, the next batch may start while this one waits.
                future.add_done_callback(lambda _: _report_failure(future.exception(), payloads))
            responses = None if is_decoupled else future.result()
        if is_decoupled:
            if responses is not None:
                raise TypeError("a decoupled model's execute must return None")
            return []
        if responses is None:
            responses = [None] * len(requests)
        if not isinstance(responses, list) or len(responses) != len(requests):
            raise TypeError("execute must return a list with one InferenceResponse for each request")
        return [
            utils.plain_response(response or request.get_response_sender().response)
            for request, response in zip(requests, responses, strict=True)
        ]

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _import(self) -> Any:
        if self._model_type is None:
            # As in Triton, the version's folder is a package, so `from . import helper` works.
            folder, file = os.path.split(self._path)
            package = os.path.basename(folder) if os.path.basename(folder).isdigit() else "1"
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [folder]
            name = f"{package}.{os.path.splitext(file)[0]}"
            spec: Any = importlib.util.spec_from_file_location(name, self._path)
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            self._model_type = module.TritonPythonModel
        return self._model_type


def _report_failure(error: BaseException | None, payloads: list[dict[str, Any]]) -> None:
    for each in payloads if error else ():
        problem = f"execute raised {type(error).__name__}: {error}"
        utils.InferenceRequest.link.respond(each["stream"], {"error": ("INTERNAL", problem)}, is_final=True)


def _end_with_worker(pipe: int) -> None:
    """The kernel sends SIGIO to the process group when the pipe closes. That ends even code that holds the GIL."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    path, calls, events, pipe = sys.argv[1:]
    _end_with_worker(int(pipe))
    connection = socket.socket(fileno=int(calls))
    utils.InferenceRequest.link = WorkerLink(socket.socket(fileno=int(events)))
    for descriptor in (calls, events):
        os.set_inheritable(int(descriptor), False)
    sys.argv = [path]
    sys.path.insert(0, folder := os.path.dirname(path))
    sys.path.append(os.path.dirname(folder))  # For the modules that a model's versions share.
    sys.path.append(os.path.dirname(__file__))  # The processes that multiprocessing spawns import `utils` from here.
    sys.modules["triton_python_backend_utils"] = utils
    runner, reader = Runner(path), connection.makefile("rb")
    while reader.peek(1):
        method, argument = pickle.load(reader)
        try:
            reply = None, getattr(runner, method)(argument)
        except Exception as error:
            if method != "execute":  # A request's error goes to its client, and may quote its data.
                traceback.print_exc()
            places = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == path]
            where = f" (line {places[-1].lineno} of {os.path.basename(path)})" if places else ""
            reply = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}{where}", None  # type: ignore[assignment]
        connection.sendall(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
    runner.finalize()


if __name__ == "__main__":
    main()
