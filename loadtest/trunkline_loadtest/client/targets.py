"""Clients that time requests to a target: Trunkline over gRPC, or any server with an OpenAI-compatible API."""

import json
import time
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import aiohttp
import grpc

from trunkline_loadtest.client.addresses import resolve
from trunkline_loadtest.client.http import CONNECT_SECONDS, FAILURES, REQUEST_SECONDS, HttpServer, ServedModel, is_url
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1.inference_pb2_grpc import InferenceServiceStub

GENERATE, EMBED, RERANK = "generate", "embed", "rerank"


class OverloadedError(BenchError):
    """The server rejected the request because it is overloaded."""


class InvalidRequestError(BenchError):
    """The server rejected the request as invalid, so a retry would not help."""


@dataclass(frozen=True, kw_only=True)
class RequestSpec:
    """One request to send, in a form that suits both protocols. Generation requests are always streamed."""

    prompt: list[int] | str | list[dict[str, Any]]  # Token ids, text or messages.
    max_tokens: int = 0
    task: str = GENERATE
    ignore_eos: bool = True
    temperature: float = 0
    json_schema: str = ""
    cache_salt: str = ""
    documents: tuple[str, ...] = ()  # For reranking: the documents to score against the prompt.
    extra_body: dict[str, Any] = field(default_factory=dict)  # Any other fields of an OpenAI request.
    row: int = 0  # Its row in the user's dataset, or 0 for a synthetic request.

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [each for each in self.prompt if isinstance(each, dict)] if isinstance(self.prompt, list) else []


@dataclass(kw_only=True)
class RequestResult:
    """The timings, token counts and text of one response, as the client saw them."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # Each message's time and token count.
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None
    text: str = ""


class Target(Protocol):
    """A server under test."""

    name: str
    host: str

    async def models(self) -> list[ServedModel]: ...

    async def send(self, model: str, spec: RequestSpec) -> RequestResult: ...

    async def aclose(self) -> None: ...


async def connect_target(address: str, credentials: Credentials) -> Target:
    """Open the address that a user gave, in the protocol that its port speaks."""
    server = await resolve(address, credentials)
    return open_target(server.address, server.credentials)


def open_target(address: str, credentials: Credentials) -> Target:
    """Open an address whose protocol is known: a URL, or else a gRPC target."""
    return (OpenAITarget if is_url(address) else GrpcTarget)(address, credentials)


class GrpcTarget:
    def __init__(self, address: str, credentials: Credentials) -> None:
        self.name = address
        self.host = address.rpartition(":")[0].strip("[]")
        self._channel = credentials.open(grpc.aio, address)
        self._options = {"timeout": REQUEST_SECONDS, "metadata": credentials.metadata}
        self._stub: Any = InferenceServiceStub(self._channel)

    async def models(self) -> list[ServedModel]:
        return [
            ServedModel(
                name, model.task, model.workers[0].quantization if model.workers else "", model.parent or model.name
            )
            for model in (await self.list_models()).models
            for name in (model.name, *model.aliases)
        ]

    async def describe_models(self) -> list[pb.Model]:
        return [model for model in (await self.list_models()).models if model.task == GENERATE]

    async def send(self, model: str, spec: RequestSpec) -> RequestResult:
        result = RequestResult()
        try:
            usage = await (self._generate if spec.task == GENERATE else self._embed_or_rerank)(model, spec, result)
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        except (TypeError, ValueError) as error:
            raise BenchError(
                f"{self.name}: a dataset row cannot be sent over gRPC, so use the HTTP URL: {error}"
            ) from None
        result.prompt_tokens, result.completion_tokens = usage.prompt_tokens, usage.completion_tokens
        result.cached_tokens = usage.cached_tokens if spec.task == GENERATE else None
        return result

    async def aclose(self) -> None:
        await self._channel.close()

    async def list_models(self) -> pb.ListModelsResponse:
        try:
            reply = await self._stub.ListModels(pb.ListModelsRequest(), **self._options | {"timeout": CONNECT_SECONDS})
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        return cast(pb.ListModelsResponse, reply)

    async def _generate(self, model: str, spec: RequestSpec, result: RequestResult) -> Any:
        sampling = pb.SamplingParams(
            temperature=spec.temperature, max_tokens=spec.max_tokens, ignore_eos=spec.ignore_eos, **spec.extra_body
        )
        kind = "prompt" if isinstance(spec.prompt, str) else "messages" if spec.messages else "token_ids"
        prompt: dict[str, Any] = {kind: spec.prompt}
        request = pb.GenerateRequest(model=model, sampling=sampling, cache_salt=spec.cache_salt, **prompt)
        if spec.json_schema:
            request.output_format.json_schema = spec.json_schema
        stream = self._stub.GenerateStream(request, **self._options)
        try:
            async for delta in stream:
                result.arrivals.append((time.perf_counter(), len(delta.choices[0].token_ids)))
                result.text += delta.choices[0].text
        finally:
            stream.cancel()
        return delta.usage

    async def _embed_or_rerank(self, model: str, spec: RequestSpec, result: RequestResult) -> Any:
        text: Any = spec.prompt
        if spec.task == EMBED:
            request = pb.EmbedRequest(model=model, texts=[text] if isinstance(text, str) else text)
            reply = await self._stub.Embed(request, **self._options)
        else:
            ranking = pb.RerankRequest(model=model, query=text, documents=spec.documents)
            reply = await self._stub.Rerank(ranking, **self._options)
        result.arrivals.append((time.perf_counter(), 1))
        return reply.usage

    def _failure(self, error: grpc.aio.AioRpcError) -> BenchError:
        kinds = {
            grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
            grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
        }
        kind = kinds.get(error.code(), BenchError)
        return kind(f"{self.name}: {error.code().name}: {error.details()}")


class OpenAITarget(HttpServer):
    def __init__(self, url: str, credentials: Credentials) -> None:
        super().__init__(url, credentials)
        self.name = url

    async def send(self, model: str, spec: RequestSpec) -> RequestResult:
        route, body = _openai_request(spec)
        result, url = RequestResult(), f"{self.api}/{route}"
        try:
            async with self.session.post(url, json={"model": model, **body}) as response:
                await _raise_for_status(response)
                if spec.task == GENERATE:
                    async for line in response.content:
                        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                            self._read_event(json.loads(data), result)
                else:
                    usage = (await response.json()).get("usage") or {}
                    result.arrivals.append((time.perf_counter(), 1))
                    result.prompt_tokens = usage.get("prompt_tokens") or usage.get("total_tokens") or 0
        except FAILURES as error:
            raise BenchError(f"{url}: {type(error).__name__}: {error}") from None
        # The API does not report the tokens in each event, so spread the total evenly over the events.
        total, count = result.completion_tokens, len(result.arrivals)
        if total > count:
            result.arrivals = [
                (at, total * (i + 1) // count - total * i // count) for i, (at, _) in enumerate(result.arrivals)
            ]
        return result

    def _read_event(self, event: dict[str, Any], result: RequestResult) -> None:
        if event.get("error"):
            raise BenchError(f"{self.name}: {json.dumps(event['error'])[:300]}")
        for choice in event.get("choices") or ():
            delta = choice.get("delta")
            text = (delta.get("content") if delta else choice.get("text")) or ""
            is_empty = not text and (choice.get("finish_reason") or (delta and "role" in delta))
            if not is_empty or (choice.get("finish_reason") and not result.arrivals):
                result.arrivals.append((time.perf_counter(), 1))
                result.text += text
        if usage := event.get("usage"):
            result.prompt_tokens, result.completion_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")


def _openai_request(spec: RequestSpec) -> tuple[str, dict[str, Any]]:
    if spec.task == EMBED:
        return "embeddings", {"input": spec.prompt, "encoding_format": "base64"}
    if spec.task == RERANK:
        return "rerank", {"query": spec.prompt, "documents": spec.documents}
    body: dict[str, Any] = {
        **spec.extra_body,
        "messages" if spec.messages else "prompt": spec.prompt,
        "max_tokens": spec.max_tokens,
        "temperature": spec.temperature,
        "ignore_eos": spec.ignore_eos,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if spec.cache_salt:
        body["cache_salt"] = spec.cache_salt
    if spec.json_schema:
        wrapper = {"name": "answer", "schema": json.loads(spec.json_schema)}
        body["response_format"] = {"type": "json_schema", "json_schema": wrapper}
    return "chat/completions" if spec.messages else "completions", body


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        kind = {400: InvalidRequestError, 429: OverloadedError, 503: OverloadedError}.get(response.status, BenchError)
        raise kind(f"{response.url}: HTTP {response.status}: {(await response.text())[:300]!r}")
