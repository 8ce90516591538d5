"""Builds request protos from the Python client's arguments."""

import json
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, Literal, NotRequired, TypedDict, TypeVar

from google.protobuf.message import Message as ProtoMessage

from trunkline_protos import errors
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.wire import TENANT_KEY

_Metadata = tuple[tuple[str, str], ...]
_Message = TypeVar("_Message", bound=ProtoMessage)
_FORMATS: Mapping[str, Callable[[Any], Any]] = {
    "json_schema": lambda schema: schema if isinstance(schema, str) else json.dumps(schema),
    "regex": str,
    "choice": lambda values: {"values": [values] if isinstance(values, str) else values},
    "grammar": str,
}


class Image(TypedDict, total=False):
    """The fields of Image: a file's bytes or its URL."""

    data: bytes
    url: str
    detail: Literal["auto", "low", "high", "original"]
    fallback_text: str


class Part(TypedDict, total=False):
    """One of these."""

    text: str
    image: Image


class Message(TypedDict):
    """The fields of ChatMessage."""

    role: str
    content: NotRequired[str]
    parts: NotRequired[Sequence[Part]]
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
    allowed_token_ids: Sequence[int] | None
    bad_words: str | Sequence[str] | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    prompt_ranks: bool | None
    thinking_token_budget: int | None


class Options(Sampling, total=False):
    """Sampling parameters, plus structured output, tools and queueing options."""

    json_schema: Mapping[str, Any]
    regex: str
    choice: Sequence[str]
    grammar: str
    tools: Sequence[Tool]
    tool_choice: Literal["auto", "none", "required"] | pb.ToolChoice
    template_variables: Mapping[str, Any]
    image_options: Mapping[str, Any]
    cache_salt: str
    priority: int
    pool: Literal["interactive", "batch"]
    tenant: str


class TextOptions(TypedDict, total=False):
    """The fields of TextOptions, for a one-shot model. None leaves a field at its default."""

    prompt_name: str | None
    input_type: str | None
    instruction: str | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    reject_long_texts: bool | None
    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None
    dimensions: int | None
    use_activation: bool | None
    add_special_tokens: bool | None
    cache_salt: str | None


def text_request(kind: type[_Message], options: TextOptions, **fields: Any) -> _Message:
    """Builds a request to a one-shot model. With no options, a router of any release accepts it."""
    return build(kind, fields | ({"options": build(pb.TextOptions, options)} if options else {}))


def listed(texts: str | Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, bytes | bytearray | Mapping):
        raise errors.invalid(
            "prompt", f"give text, a list of messages or a list of token ids, not {type(prompt).__name__}"
        )
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not (len(prompt) and isinstance(prompt[0], Mapping)):
        return {"token_ids": prompt}
    if any(isinstance(each, Mapping) and isinstance(each.get("content"), list) for each in prompt):
        raise errors.invalid("messages", "a message's content must be a string; put text and images in its parts")
    return {"messages": prompt}


def build(kind: type[_Message], fields: Mapping[str, Any]) -> _Message:
    """Sets one field at a time, because protobuf's errors do not name the field that is wrong."""
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            raise errors.invalid(name, str(error)) from None
    return message


def _output_fields(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the tool, template and output format options from `options`, and returns them as request fields."""
    fields: dict[str, Any] = {"tools": [dict(tool) for tool in options.pop("tools", ())]}
    for tool in fields["tools"]:
        tool["parameters_json"] = json.dumps(tool.pop("parameters")) if "parameters" in tool else ""
    if mode := options.pop("tool_choice", None):
        fields["tool_choice"] = {"mode": f"TOOL_MODE_{mode}".upper()} if isinstance(mode, str) else mode
    if variables := options.pop("template_variables", None):
        fields["template"] = {"variables_json": json.dumps(variables)}
    if image_options := options.pop("image_options", None):
        fields["template"] = fields.get("template", {}) | {"image_options_json": json.dumps(image_options)}
    for kind, to_field in _FORMATS.items():
        if (value := options.pop(kind, None)) is not None:
            if "output_format" in fields:
                raise errors.invalid(kind, "give only one format")
            fields["output_format"] = {kind: to_field(value)}
    return fields


def generate_call(
    prompt: Prompt, model: str, timeout: float | None, options: Options, metadata: _Metadata
) -> dict[str, Any]:
    sampling: dict[str, Any] = dict(options)
    tenant, pool = sampling.pop("tenant", None), sampling.pop("pool", "interactive")
    fields = {"model": model, "priority": sampling.pop("priority", 0), "pool": f"POOL_{pool}".upper()}
    fields |= _output_fields(sampling) | {"cache_salt": sampling.pop("cache_salt", "")}
    for name in ("stop", "bad_words"):
        if isinstance(text := sampling.get(name), str):
            sampling[name] = [text]  # Otherwise each of its characters would be an entry.
    if isinstance(allowed := sampling.get("allowed_token_ids"), Sized) and not len(allowed):
        raise errors.invalid("allowed_token_ids", "an empty list allows no token; leave it out to allow all")
    request = build(
        pb.GenerateRequest, fields | prompt_fields(prompt) | {"sampling": build(pb.SamplingParams, sampling)}
    )
    if tenant and not (tenant.isascii() and tenant.isprintable()):
        raise errors.invalid("tenant", "gRPC metadata must be printable ASCII")
    return {
        "request": request,
        "timeout": timeout,
        "metadata": (*metadata, (TENANT_KEY, tenant)) if tenant else metadata,
    }
