"""The model that a chat talks to, over gRPC or over HTTP."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Protocol

from trunkline.client import Client
from trunkline.requests import Message, Sampling
from trunkline_loadtest.client.addresses import resolve
from trunkline_loadtest.client.http import CONNECT_SECONDS, FAILURES, HttpServer, choose_model
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.v1.inference_pb2 import FINISH_REASON_LENGTH

Prompt = str | list[Message]


class ChatModel(Protocol):
    name: str
    has_chat_template: bool

    def answer(self, prompt: Prompt, sampling: Sampling, show: Callable[[str], None]) -> bool:
        """Calls `show` with each piece of the answer. Returns whether it stopped at the token limit."""


@contextlib.contextmanager
def connect(address: str, credentials: Credentials, model: str) -> Iterator[ChatModel]:
    """Fails at once if the router or the model is missing."""
    resolved = asyncio.run(resolve(address, credentials))
    address, credentials = resolved.address, resolved.credentials
    if resolved.is_grpc:
        tls = credentials.tls is not None and (credentials.tls.ca or True)
        with Client(address, api_key=credentials.secret, tls=tls) as client:
            yield _GrpcModel(client, model)
        return

    async def open_server() -> HttpServer:  # Its session must be made inside the event loop.
        return HttpServer(address, credentials)

    with asyncio.Runner() as runner:
        server = runner.run(open_server())
        try:
            yield _HttpModel(runner, server, model)
        finally:
            runner.run(server.aclose())


class _GrpcModel:
    def __init__(self, client: Client, model: str) -> None:
        self._client = client
        client.tokenize("", model=model, timeout=CONNECT_SECONDS)  # The router's error says what it does serve.
        served = next(
            each
            for each in client.list_models(timeout=CONNECT_SECONDS)
            if model in ("", each.name, *each.aliases) and each.task == "generate"
        )
        self.name, self.has_chat_template = served.name, served.has_chat_template

    def answer(self, prompt: Prompt, sampling: Sampling, show: Callable[[str], None]) -> bool:
        was_cut = False
        with contextlib.closing(self._client.stream(prompt, model=self.name, **sampling)) as deltas:
            for delta in deltas:
                for choice in delta.choices:
                    show(choice.text)
                    was_cut = choice.finish_reason == FINISH_REASON_LENGTH
        return was_cut


class _HttpModel:
    def __init__(self, runner: asyncio.Runner, server: HttpServer, model: str) -> None:
        self._runner, self._server = runner, server
        served = [each for each in runner.run(server.models()) if each.task in ("", "generate")]
        self.name = choose_model(server.url, served, model).name
        self.has_chat_template = runner.run(self._has_template())

    def answer(self, prompt: Prompt, sampling: Sampling, show: Callable[[str], None]) -> bool:
        return self._runner.run(self._answer(prompt, sampling, show))

    async def _has_template(self) -> bool:
        """/v1/models does not say. Any other failure shows again at the first turn."""
        body = {"model": self.name, "messages": [{"role": "user", "content": "Hi"}]}
        with contextlib.suppress(*FAILURES):
            async with self._server.session.post(f"{self._server.root}/tokenize", json=body) as response:
                return "no chat template" not in await response.text()
        return True

    async def _answer(self, prompt: Prompt, sampling: Sampling, show: Callable[[str], None]) -> bool:
        route, key = ("completions", "prompt") if isinstance(prompt, str) else ("chat/completions", "messages")
        url, body = f"{self._server.api}/{route}", {"model": self.name, key: prompt, "stream": True, **sampling}
        finish_reason = None
        try:
            async with self._server.session.post(url, json=body) as response:
                if response.status != 200:
                    raise BenchError(f"{url}: HTTP {response.status}: {(await response.text())[:300]!r}")
                async for line in response.content:
                    if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                        continue
                    if error := (event := json.loads(line[5:])).get("error"):
                        raise BenchError(f"{url}: {json.dumps(error)[:300]}")
                    for choice in event["choices"]:
                        show((choice["delta"].get("content") if "delta" in choice else choice["text"]) or "")
                        finish_reason = choice.get("finish_reason")
        except FAILURES as failure:
            raise BenchError(f"{url}: {type(failure).__name__}: {failure}") from None
        return finish_reason == "length"
