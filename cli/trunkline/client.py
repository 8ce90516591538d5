"""A typed client, sync and async, over the generated stubs."""

import contextlib
import json
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict, TypeVar, Unpack

import grpc

from trunkline_protos import errors
from trunkline_protos.channels import Credentials
from trunkline_protos.tls import Tls
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1.inference_pb2_grpc import InferenceServiceStub
from trunkline_protos.wire import MAX_REQUEST_BYTES, TENANT_KEY

DEFAULT_ADDRESS = "127.0.0.1:50051"
_Metadata = tuple[tuple[str, str], ...]
_Message = TypeVar("_Message", pb.GenerateRequest, pb.SamplingParams, pb.TokenizeRequest)
# gRPC cancels a call that crosses a stopping router's GOAWAY on the wire. It never began, so it is sent again.
_RETRY = {
    "maxAttempts": 3,
    "initialBackoff": "0.05s",
    "maxBackoff": "1s",
    "backoffMultiplier": 4,
    "retryableStatusCodes": ["CANCELLED"],
}
_FORMATS: Mapping[str, Callable[[Any], Any]] = {
    "json_schema": lambda schema: schema if isinstance(schema, str) else json.dumps(schema),
    "regex": str,
    "choice": lambda values: {"values": [values] if isinstance(values, str) else values},
    "grammar": str,
}
_OPTIONS = (
    ("grpc.service_config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": _RETRY}]})),
    ("grpc.per_rpc_retry_buffer_size", MAX_REQUEST_BYTES),
)


class Message(TypedDict):
    """The fields of ChatMessage."""

    role: str
    content: NotRequired[str]
    name: NotRequired[str]
    tool_calls: NotRequired[Sequence[pb.ToolCall]]
    tool_call_id: NotRequired[str]
    reasoning: NotRequired[str]


class Tool(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Mapping[str, Any]]
    strict: NotRequired[bool]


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
    min_tokens: int | None
    skip_special_tokens: bool | None
    include_stop: bool | None


class Options(Sampling, total=False):
    """Sampling, the answer's form, and how the request is queued."""

    json_schema: Mapping[str, Any]
    regex: str
    choice: Sequence[str]
    grammar: str
    tools: Sequence[Tool]
    tool_choice: Literal["auto", "none", "required"] | pb.ToolChoice
    template_variables: Mapping[str, Any]
    cache_salt: str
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


def _form_fields(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the options that it knows out of `options`."""
    fields: dict[str, Any] = {"tools": [dict(tool) for tool in options.pop("tools", ())]}
    for tool in fields["tools"]:
        tool["parameters_json"] = json.dumps(tool.pop("parameters")) if "parameters" in tool else ""
    if mode := options.pop("tool_choice", None):
        fields["tool_choice"] = {"mode": f"TOOL_MODE_{mode}".upper()} if isinstance(mode, str) else mode
    if variables := options.pop("template_variables", None):
        fields["template"] = {"variables_json": json.dumps(variables)}
    for kind, spell in _FORMATS.items():
        if (value := options.pop(kind, None)) is not None:
            if "output_format" in fields:
                raise errors.invalid(kind, "give only one format")
            fields["output_format"] = {kind: spell(value)}
    return fields


def _call(prompt: Prompt, model: str, timeout: float | None, options: Options, metadata: _Metadata) -> dict[str, Any]:
    sampling: dict[str, Any] = dict(options)
    tenant, pool = sampling.pop("tenant", None), sampling.pop("pool", "interactive")
    fields = {"model": model, "priority": sampling.pop("priority", 0), "pool": f"POOL_{pool}".upper()}
    fields |= _form_fields(sampling) | {"cache_salt": sampling.pop("cache_salt", "")}
    if isinstance(stop := sampling.get("stop"), str):
        sampling["stop"] = [stop]  # Or each of its characters would be a stop string.
    request = _build(
        pb.GenerateRequest, fields | _prompt_fields(prompt) | {"sampling": _build(pb.SamplingParams, sampling)}
    )
    if tenant and not (tenant.isascii() and tenant.isprintable()):
        raise errors.invalid("tenant", "gRPC metadata must be printable ASCII")
    return {
        "request": request,
        "timeout": timeout,
        "metadata": (*metadata, (TENANT_KEY, tenant)) if tenant else metadata,
    }


def _credentials(api_key: str | None, tls: bool | str | Path) -> Credentials:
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
    """A prompt is text, chat messages or token ids. Calls raise TrunklineError. `timeout` is in seconds.

    `tls` is True to trust the usual authorities, or the file of one to trust.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: bool | str | Path = False
    ) -> None:
        credentials = _credentials(api_key, tls)
        self._metadata = credentials.metadata
        self._channel = credentials.open(grpc, address, _OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        with _typed_errors():
            return self._stub.Generate(**_call(prompt, model, timeout, options, self._metadata))

    def stream(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse]:
        """Yields deltas. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(**_call(prompt, model, timeout, options, self._metadata))
        try:
            with _typed_errors():
                yield from call
        finally:
            call.cancel()

    def tokenize(self, prompt: str | Sequence[Message], *, model: str = "", timeout: float | None = None) -> list[int]:
        with _typed_errors():
            return list(
                self._stub.Tokenize(
                    _build(pb.TokenizeRequest, {"model": model, **_prompt_fields(prompt)}),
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
    """Client, for asyncio. Create it inside the event loop that uses it."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: bool | str | Path = False
    ) -> None:
        credentials = _credentials(api_key, tls)
        self._metadata = credentials.metadata
        self._channel = credentials.open(grpc.aio, address, _OPTIONS)
        self._stub: Any = InferenceServiceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        with _typed_errors():
            response: pb.GenerateResponse = await self._stub.Generate(
                **_call(prompt, model, timeout, options, self._metadata)
            )
        return response

    async def stream(
        self, prompt: Prompt, *, model: str = "", timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateResponse]:
        """Yields deltas. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(**_call(prompt, model, timeout, options, self._metadata))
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
