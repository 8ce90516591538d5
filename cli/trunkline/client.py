"""A typed client, sync and async, over the generated stubs."""

import contextlib
import json
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

import grpc

from trunkline_protos import errors
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1.inference_pb2_grpc import InferenceServiceStub
from trunkline_protos.wire import MAX_REQUEST_BYTES, TENANT_KEY, channel_options

DEFAULT_ADDRESS = "127.0.0.1:50051"
_Message = TypeVar("_Message", pb.GenerateRequest, pb.SamplingParams, pb.TokenizeRequest)
# gRPC cancels a call that crosses a stopping router's GOAWAY on the wire. It never began, so it is sent again.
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


class Message(TypedDict):
    role: str
    content: str


Prompt = str | Sequence[Message] | Sequence[int]


class Sampling(TypedDict, total=False):
    """The fields of SamplingParams. None leaves a field at its default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    n: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None


class Options(Sampling, total=False):
    """Sampling, and how the request is queued."""

    priority: int
    pool: Literal["interactive", "batch"]
    tenant: str


def _prompt_fields(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, bytes | bytearray | Mapping):
        raise errors.invalid(
            "prompt", f"give text, a list of messages or a list of token ids, not {type(prompt).__name__}"
        )
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {"messages": prompt} if len(prompt) and isinstance(prompt[0], Mapping) else {"token_ids": prompt}


def _build(kind: type[_Message], fields: Mapping[str, Any]) -> _Message:
    """protobuf's own errors do not say which field they are about."""
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            raise errors.invalid(name, str(error)) from None
    return message


def _call(prompt: Prompt, model: str, timeout: float | None, options: Options) -> dict[str, Any]:
    sampling: dict[str, Any] = dict(options)
    tenant, pool = sampling.pop("tenant", None), sampling.pop("pool", "interactive")
    fields = {"model": model, "priority": sampling.pop("priority", 0), "pool": f"POOL_{pool}".upper()}
    if isinstance(stop := sampling.get("stop"), str):
        sampling["stop"] = [stop]  # Or each of its characters would be a stop string.
    request = _build(
        pb.GenerateRequest, fields | _prompt_fields(prompt) | {"sampling": _build(pb.SamplingParams, sampling)}
    )
    if tenant and not (tenant.isascii() and tenant.isprintable()):
        raise errors.invalid("tenant", "gRPC metadata must be printable ASCII")
    return {"request": request, "timeout": timeout, "metadata": ((TENANT_KEY, tenant),) if tenant else None}


@contextlib.contextmanager
def _typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise errors.from_call(error) from None


class Client:
    """A prompt is text, chat messages or token ids. Calls raise TrunklineError. `timeout` is in seconds."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address, (*channel_options(address), *_OPTIONS))
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        with _typed_errors():
            return self._stub.Generate(**_call(prompt, model, timeout, options))

    def stream(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse]:
        """Yields deltas. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(**_call(prompt, model, timeout, options))
        try:
            with _typed_errors():
                yield from call
        finally:
            call.cancel()

    def tokenize(self, prompt: str | Sequence[Message], *, model: str = "", timeout: float | None = None) -> list[int]:
        with _typed_errors():
            return list(
                self._stub.Tokenize(
                    _build(pb.TokenizeRequest, {"model": model, **_prompt_fields(prompt)}), timeout=timeout
                ).token_ids
            )

    def list_models(self, *, timeout: float | None = None) -> list[pb.Model]:
        with _typed_errors():
            return list(self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout).models)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """Client, for asyncio. Create it inside the event loop that uses it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.aio.insecure_channel(address, (*channel_options(address), *_OPTIONS))
        self._stub: Any = InferenceServiceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        with _typed_errors():
            response: pb.GenerateResponse = await self._stub.Generate(**_call(prompt, model, timeout, options))
        return response

    async def stream(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateResponse]:
        """Yields deltas. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(**_call(prompt, model, timeout, options))
        try:
            with _typed_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def tokenize(
        self, prompt: str | Sequence[Message], *, model: str = "", timeout: float | None = None
    ) -> list[int]:
        request = _build(pb.TokenizeRequest, {"model": model, **_prompt_fields(prompt)})
        with _typed_errors():
            return list((await self._stub.Tokenize(request, timeout=timeout)).token_ids)

    async def list_models(self, *, timeout: float | None = None) -> list[pb.Model]:
        with _typed_errors():
            return list((await self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout)).models)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
