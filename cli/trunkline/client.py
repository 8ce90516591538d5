"""The Python client: typed sync and async wrappers around the generated gRPC stubs."""

import contextlib
import json
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, Unpack, cast

import grpc

from trunkline.requests import (
    Message,
    Options,
    Prompt,
    TextOptions,
    build,
    generate_call,
    listed,
    prompt_fields,
    text_request,
)
from trunkline_protos import errors
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.transport.tls import Tls
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1.inference_pb2_grpc import InferenceServiceStub
from trunkline_protos.wire import MAX_REQUEST_BYTES

DEFAULT_ADDRESS = "127.0.0.1:50051"
# gRPC cancels a call that is sent just as a stopping router sends GOAWAY. That call never started, so it is retried.
_RETRY = {
    "maxAttempts": 3,
    "initialBackoff": "0.05s",
    "maxBackoff": "1s",
    "backoffMultiplier": 4,
    "retryableStatusCodes": ["CANCELLED"],
}
_OPTIONS = (
    ("grpc.service_config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": _RETRY}]})),
    ("grpc.per_rpc_retry_buffer_size", MAX_REQUEST_BYTES),
)


def _credentials(address: str, api_key: str | None, tls: bool | str | Path) -> Credentials:
    if address.lower().startswith(("http://", "https://")):
        raise errors.invalid("address", f"give the gRPC host:port, such as {DEFAULT_ADDRESS}, and not an HTTP URL")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise errors.invalid("api_key", "gRPC metadata must be printable ASCII")
    return Credentials(api_key, Tls(ca=None if tls is True else Path(tls)) if tls else None)


@contextlib.contextmanager
def _typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise errors.from_call(error) from None


class Client:
    """A blocking client for a router's gRPC address.

    A prompt is text, chat messages or token ids. A failed call raises TrunklineError, and `timeout` is in seconds.
    For TLS, pass `tls=True` to trust the system's CAs, or the path of a CA certificate to trust.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: bool | str | Path = False
    ) -> None:
        credentials = _credentials(address, api_key, tls)
        self._metadata = credentials.metadata
        self._channel = credentials.open(grpc, address, _OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        with _typed_errors():
            return self._stub.Generate(**generate_call(prompt, model, timeout, options, self._metadata))

    def stream(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse]:
        """Yields responses that hold only the new tokens. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(**generate_call(prompt, model, timeout, options, self._metadata))
        try:
            with _typed_errors():
                yield from call
        finally:
            call.cancel()

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        model: str = "",
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[TextOptions],
    ) -> pb.EmbedResponse:
        request = text_request(pb.EmbedRequest, options, model=model, texts=listed(texts), truncate=truncate)
        with _typed_errors():
            return self._stub.Embed(request, timeout=timeout, metadata=self._metadata)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str = "",
        top_n: int = 0,
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[TextOptions],
    ) -> pb.RerankResponse:
        fields = {"query": query, "documents": listed(documents), "top_n": top_n}
        request = text_request(pb.RerankRequest, options, model=model, truncate=truncate, **fields)
        with _typed_errors():
            return self._stub.Rerank(request, timeout=timeout, metadata=self._metadata)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        model: str = "",
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[TextOptions],
    ) -> pb.ScoreResponse:
        fields = {"queries": listed(queries), "documents": listed(documents)}
        request = text_request(pb.ScoreRequest, options, model=model, truncate=truncate, **fields)
        with _typed_errors():
            return self._stub.Score(request, timeout=timeout, metadata=self._metadata)

    def classify(
        self,
        texts: str | Sequence[str],
        *,
        model: str = "",
        token_probabilities: bool = False,
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[TextOptions],
    ) -> pb.ClassifyResponse:
        fields = {"texts": listed(texts), "token_probabilities": token_probabilities}
        request = text_request(pb.ClassifyRequest, options, model=model, truncate=truncate, **fields)
        with _typed_errors():
            return self._stub.Classify(request, timeout=timeout, metadata=self._metadata)

    def tokenize(self, prompt: str | Sequence[Message], *, model: str = "", timeout: float | None = None) -> list[int]:
        with _typed_errors():
            return list(
                self._stub.Tokenize(
                    build(pb.TokenizeRequest, {"model": model, **prompt_fields(prompt)}),
                    timeout=timeout,
                    metadata=self._metadata,
                ).token_ids
            )

    def list_models(self, *, timeout: float | None = None) -> list[pb.Model]:
        with _typed_errors():
            return list(self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout, metadata=self._metadata).models)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """The asyncio version of Client. Create it inside the event loop that uses it."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: bool | str | Path = False
    ) -> None:
        credentials = _credentials(address, api_key, tls)
        self._metadata = credentials.metadata
        self._channel = credentials.open(grpc.aio, address, _OPTIONS)
        self._stub: Any = InferenceServiceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        with _typed_errors():
            response: pb.GenerateResponse = await self._stub.Generate(
                **generate_call(prompt, model, timeout, options, self._metadata)
            )
        return response

    async def stream(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateResponse]:
        """Yields responses that hold only the new tokens. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(**generate_call(prompt, model, timeout, options, self._metadata))
        try:
            with _typed_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def embed(
        self,
        texts: str | Sequence[str],
        *,
        model: str = "",
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[TextOptions],
    ) -> pb.EmbedResponse:
        request = text_request(pb.EmbedRequest, options, model=model, texts=listed(texts), truncate=truncate)
        with _typed_errors():
            return cast(pb.EmbedResponse, await self._stub.Embed(request, timeout=timeout, metadata=self._metadata))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str = "",
        top_n: int = 0,
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[TextOptions],
    ) -> pb.RerankResponse:
        fields = {"query": query, "documents": listed(documents), "top_n": top_n}
        request = text_request(pb.RerankRequest, options, model=model, truncate=truncate, **fields)
        with _typed_errors():
            return cast(pb.RerankResponse, await self._stub.Rerank(request, timeout=timeout, metadata=self._metadata))

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        model: str = "",
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[TextOptions],
    ) -> pb.ScoreResponse:
        fields = {"queries": listed(queries), "documents": listed(documents)}
        request = text_request(pb.ScoreRequest, options, model=model, truncate=truncate, **fields)
        with _typed_errors():
            return cast(pb.ScoreResponse, await self._stub.Score(request, timeout=timeout, metadata=self._metadata))

    async def classify(
        self,
        texts: str | Sequence[str],
        *,
        model: str = "",
        token_probabilities: bool = False,
        truncate: bool = False,
        timeout: float | None = None,
        **options: Unpack[TextOptions],
    ) -> pb.ClassifyResponse:
        fields = {"texts": listed(texts), "token_probabilities": token_probabilities}
        request = text_request(pb.ClassifyRequest, options, model=model, truncate=truncate, **fields)
        with _typed_errors():
            return cast(
                pb.ClassifyResponse, await self._stub.Classify(request, timeout=timeout, metadata=self._metadata)
            )

    async def tokenize(
        self, prompt: str | Sequence[Message], *, model: str = "", timeout: float | None = None
    ) -> list[int]:
        request = build(pb.TokenizeRequest, {"model": model, **prompt_fields(prompt)})
        with _typed_errors():
            return list((await self._stub.Tokenize(request, timeout=timeout, metadata=self._metadata)).token_ids)

    async def list_models(self, *, timeout: float | None = None) -> list[pb.Model]:
        with _typed_errors():
            return list(
                (await self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout, metadata=self._metadata)).models
            )

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
