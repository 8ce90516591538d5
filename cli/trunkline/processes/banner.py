"""What `trunkline serve` prints once it is ready: where to connect, and commands to try."""

import json
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_LOOPBACK_FOR_ANY = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}
_SAMPLING = {"temperature": 0, "max_tokens": 64}


@dataclass(frozen=True, kw_only=True)
class Banner:
    models: list[str]
    has_chat_template: Mapping[str, bool]  # For each language model.
    http_address: str
    grpc_address: str
    uses_tls: bool

    @property
    def base_url(self) -> str:
        return f"{'https' if self.uses_tls else 'http'}://{_connectable(self.http_address)}/v1"

    @property
    def _names(self) -> str:
        return ", ".join(self.models) or "no model yet"

    def short(self) -> str:
        """One line for the log."""
        grpc_address = _connectable(self.grpc_address)
        return f"Serving {self._names} at {self.base_url} (OpenAI base URL) and {grpc_address} (gRPC)"

    def full(self) -> str:
        """The examples need a language model, and work only without API keys and TLS."""
        heading = (
            f"Serving {self._names}\n"
            f"  OpenAI base URL: {self.base_url}\n"
            f"  gRPC address:    {_connectable(self.grpc_address)}"
        )
        examples = [f"  {shlex.join(command)}" for command in self._examples()]
        return "\n" + "\n\n".join([heading, "In another terminal, try:", *examples]) + "\n"

    def _examples(self) -> list[list[str]]:
        model = min(self.has_chat_template)
        prompt: dict[str, Any]
        if self.has_chat_template[model]:
            route, prompt = "chat/completions", {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
        else:
            route, prompt = "completions", {"prompt": "The sky is blue because"}
        openai_request = json.dumps({"model": model, **prompt, **_SAMPLING})
        named = {"model": model} if len(self.has_chat_template) > 1 else {}
        grpc_request = json.dumps({**named, **prompt, "sampling": _SAMPLING})
        address = _connectable(self.grpc_address)
        program = [sys.argv[0]] if sys.argv[0].endswith("trunkline") else [sys.executable, "-m", "trunkline"]
        return [
            ["curl", f"{self.base_url}/{route}", "-H", "Content-Type: application/json", "-d", openai_request],
            [*program, "chat", address, *(["--model", model] if named else [])],
            ["grpcurl", "-plaintext", "-d", grpc_request, address, "trunkline.v1.InferenceService/Generate"],
        ]


def _connectable(address: str) -> str:
    """A client cannot connect to the address that means "every interface", so loopback is shown in its place."""
    host, _, port = address.rpartition(":")
    return f"{_LOOPBACK_FOR_ANY.get(host, host)}:{port}"
