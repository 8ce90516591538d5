"""The servers that can be measured: Trunkline over gRPC, and anything with OpenAI's completions API."""

import json
import ssl
import time
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

import aiohttp
import grpc

from trunkline_loadtest.errors import BenchError
from trunkline_protos.channels import Credentials
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1.inference_pb2_grpc import InferenceServiceStub

_CONNECT_SECONDS = 10
_REQUEST_SECONDS = 3600


@dataclass
class Trace:
    """One request, as its client saw it."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # When each message came, and its tokens.
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None


class Target(Protocol):
    name: str
    host: str

    async def list_models(self) -> list[str]: ...

    async def complete(self, model: str, prompt: list[int], max_tokens: int, json_schema: str = "") -> Trace: ...

    async def aclose(self) -> None: ...


def open_target(address: str, credentials: Credentials) -> Target:
    return (OpenAITarget if address.startswith(("http://", "https://")) else GrpcTarget)(address, credentials)


class GrpcTarget:
    def __init__(self, address: str, credentials: Credentials) -> None:
        self.name = address
        self.host = address.rpartition(":")[0].strip("[]")
        self._channel = credentials.open(grpc.aio, address)
        self._metadata = credentials.metadata
        self._stub: Any = InferenceServiceStub(self._channel)

    async def list_models(self) -> list[str]:
        return [model.name for model in await self.describe_models()]

    async def describe_models(self) -> list[pb.Model]:
        try:
            response = await self._stub.ListModels(
                pb.ListModelsRequest(), timeout=_CONNECT_SECONDS, metadata=self._metadata
            )
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        return [model for model in response.models if model.task == "generate"]

    async def complete(self, model: str, prompt: list[int], max_tokens: int, json_schema: str = "") -> Trace:
        sampling = pb.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=not json_schema)
        trace = Trace()
        request = pb.GenerateRequest(model=model, token_ids=prompt, sampling=sampling)
        if json_schema:
            request.output_format.json_schema = json_schema
        call = self._stub.GenerateStream(request, timeout=_REQUEST_SECONDS, metadata=self._metadata)
        try:
            async for delta in call:
                trace.arrivals.append((time.perf_counter(), len(delta.choices[0].token_ids)))
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        finally:
            call.cancel()
        trace.prompt_tokens, trace.completion_tokens = delta.usage.prompt_tokens, delta.usage.completion_tokens
        trace.cached_tokens = delta.usage.cached_tokens
        return trace

    async def aclose(self) -> None:
        await self._channel.close()

    def _failure(self, error: grpc.aio.AioRpcError) -> BenchError:
        return BenchError(f"{self.name}: {error.code().name}: {error.details()}")


class OpenAITarget:
    """The API does not say how many tokens an event holds, so each counts as one for inter-token time."""

    def __init__(self, url: str, credentials: Credentials) -> None:
        self.name = url
        try:
            self.host = urlsplit(url).hostname or ""
        except ValueError as error:
            raise BenchError(f"{url}: {error}") from None
        base = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._base = base if urlsplit(base).path else f"{base}/v1"
        ca = credentials.tls and credentials.tls.context() and credentials.tls.ca
        self._session = aiohttp.ClientSession(
            # Servers close idle connections at will, and a request on one of those would fail the run.
            connector=aiohttp.TCPConnector(
                limit=0, force_close=True, ssl=ssl.create_default_context(cafile=ca) if ca else True
            ),
            timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS, connect=_CONNECT_SECONDS),
            headers=credentials.metadata,
        )

    async def list_models(self) -> list[str]:
        try:
            async with self._session.get(
                f"{self._base}/models", timeout=aiohttp.ClientTimeout(_CONNECT_SECONDS)
            ) as response:
                await self._check(response)
                return [model["id"] for model in (await response.json())["data"]]
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise BenchError(f"{self._base}/models: {type(error).__name__}: {error}") from None

    async def complete(self, model: str, prompt: list[int], max_tokens: int, json_schema: str = "") -> Trace:
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": not json_schema,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if json_schema:
            wrapper = {"name": "answer", "schema": json.loads(json_schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": wrapper}
        trace = Trace()
        try:
            async with self._session.post(f"{self._base}/completions", json=body) as response:
                await self._check(response)
                async for line in response.content:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        self._read_event(json.loads(data), trace)
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise BenchError(f"{self._base}/completions: {type(error).__name__}: {error}") from None
        return trace

    async def aclose(self) -> None:
        await self._session.close()

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            raise BenchError(f"{response.url}: HTTP {response.status}: {(await response.text())[:300]!r}")

    def _read_event(self, event: dict[str, Any], trace: Trace) -> None:
        if event.get("error"):
            raise BenchError(f"{self.name}: {json.dumps(event['error'])[:300]}")
        for choice in event.get("choices") or ():
            if choice.get("text") or not choice.get("finish_reason") or not trace.arrivals:
                trace.arrivals.append((time.perf_counter(), 1))
        if usage := event.get("usage"):
            trace.prompt_tokens, trace.completion_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
