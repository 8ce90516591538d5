"""The streaming clients of `trunkline bench router`. They only keep bytes, so that they are quicker than the router."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import aiohttp
import grpc

from trunkline_loadtest.bench.overhead.fake_worker import MODEL
from trunkline_loadtest.bench.overhead.servers import Server
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.v1.inference_pb2 import GenerateRequest, GenerateResponse, SamplingParams

FRONTS = GRPC, CHAT, COMPLETIONS = "gRPC", "HTTP chat", "HTTP completions"
_PROMPT = "Why is the sky blue?"


class Client(Protocol):
    async def stream(self, seed: int, num_tokens: int, on_messages: Callable[[int], None]) -> list[bytes]:
        """Run one request, report each number of messages as they arrive, and return what was received."""

    def text_of(self, received: list[bytes]) -> str: ...


class _GrpcClient:
    """All streams share one connection."""

    def __init__(self, channel: Any) -> None:
        self._call = channel.unary_stream("/trunkline.v1.InferenceService/GenerateStream")

    async def stream(self, seed: int, num_tokens: int, on_messages: Callable[[int], None]) -> list[bytes]:
        request = GenerateRequest(prompt=_PROMPT, sampling=SamplingParams(max_tokens=num_tokens, seed=seed))
        received = []
        async for message in self._call(request.SerializeToString()):
            received.append(message)
            on_messages(1)
        return received

    def text_of(self, received: list[bytes]) -> str:
        return "".join(GenerateResponse.FromString(message).choices[0].text for message in received)


class _HttpClient:
    """Each stream has its own connection."""

    def __init__(self, session: aiohttp.ClientSession, is_chat: bool) -> None:
        self._session = session
        self._is_chat = is_chat

    async def stream(self, seed: int, num_tokens: int, on_messages: Callable[[int], None]) -> list[bytes]:
        path = "/v1/chat/completions" if self._is_chat else "/v1/completions"
        prompt = {"messages": [{"role": "user", "content": _PROMPT}]} if self._is_chat else {"prompt": _PROMPT}
        body = {"model": MODEL, **prompt, "max_tokens": num_tokens, "seed": seed, "stream": True}
        received = []
        async with self._session.post(path, json=body, raise_for_status=True) as response:
            while data := await response.content.readany():
                received.append(data)
                on_messages(data.count(b"}\n"))
        return received

    def text_of(self, received: list[bytes]) -> str:
        events = b"".join(received).removesuffix(b"\n\ndata: [DONE]\n\n").split(b"\n\n")
        choices = (json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events)
        return "".join(choice["delta"]["content"] if self._is_chat else choice["text"] for choice in choices)


@contextlib.asynccontextmanager
async def connect(front: str, server: Server) -> AsyncIterator[Client]:
    if front == GRPC:
        async with Credentials().open(grpc.aio, server.grpc_address) as channel:
            yield _GrpcClient(channel)
    else:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(f"http://{server.http_address}", connector=connector) as session:
            yield _HttpClient(session, is_chat=front == CHAT)
