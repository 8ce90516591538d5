"""Translates OpenAI request bodies, with vLLM's extensions, into the protos.

Each reader takes the longest `context` of any served model, and refuses a prompt far beyond it before copying it.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from trunkline_protos.errors import context_too_long, invalid
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.json_body import JsonFields, bounded, convert, schema_text
from trunkline_router.api.openai.chat_fields import read_conversation, read_tool_choice
from trunkline_router.api.openai.sampling_fields import is_left_empty, read_sampling, read_token_ids
from trunkline_router.api.other_fields import MEDIA_OPTIONS, TEMPLATE_ADVICE, check_other_fields
from trunkline_router.generate.prompt import max_prompt_bytes
from trunkline_router.generate.sampling import integer_range
from trunkline_router.grammar.builder import check_num_choices

MAX_PROMPTS = 2048
# Each prompt gets its own copy of the other fields. These limit all the copies together.
MAX_COPIED_BYTES = 64 << 20
MAX_COPIED_ENTRIES = 1_000_000

_DEFAULT_MAX_TOKENS = 16  # OpenAI's default max_tokens for /v1/completions.
_FEW_TOKENS = 100_000
_LOGPROBS_RANGE = integer_range("logprobs")
_REPLY_OPTIONS = "prompt_logprobs", "return_tokens_as_token_ids", "include_reasoning"
_SGLANG_FORMATS = {"json": "json_schema", "regex": "regex", "grammar": "ebnf"}


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    """One parsed HTTP request: a GenerateRequest for each prompt, and the options that shape the reply."""

    requests: list[pb.GenerateRequest]
    is_chat: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    return_prompt_token_ids: bool
    return_tokens_as_token_ids: bool
    include_reasoning: bool
    prompt_logprobs: int | None  # vLLM's field. `echo` may make the requests ask for more alternatives than this.
    echo: bool = False


def read_chat(body: JsonFields, context: int) -> CompletionRequest:
    """Read the body of /v1/chat/completions."""
    request = _read_completion_fields(body)
    read_conversation(body, request, context)
    read_tool_choice(body, request)
    body.reject_unsupported({"echo": (False,)}, "prepend the last message to the reply, or use /v1/completions")
    if body.raw("web_search_options") is not None:
        raise body.invalid("web_search_options", "this field is not supported; offer a search function in tools")
    top = body.integer("top_logprobs", *_LOGPROBS_RANGE)
    if body.get("logprobs", bool):
        request.sampling.logprobs = top or 0
    elif top:
        raise body.invalid("top_logprobs", "requires logprobs to be true")
    call = _completion_request(body, [request], is_chat=True)
    if not call.include_reasoning and (call.return_token_ids or request.sampling.HasField("logprobs")):
        raise body.invalid("include_reasoning", "logprobs and return_token_ids would show the reasoning; remove them")
    return call


def read_completion(body: JsonFields, context: int) -> CompletionRequest:
    """Read the body of /v1/completions, whose `prompt` may be a list of prompts."""
    shared, echo = _read_completion_fields(body), body.flag("echo")
    if "max_tokens" not in body and "max_completion_tokens" not in body:
        shared.sampling.max_tokens = max(_DEFAULT_MAX_TOKENS, shared.sampling.min_tokens)
    # `logprobs` is a count here, but clients written for chat send true or false.
    if (flag := body.raw("logprobs")) is not None and flag is not False:
        shared.sampling.logprobs = 0 if flag is True else bounded("logprobs", flag, *_LOGPROBS_RANGE)
        if echo:
            shared.sampling.prompt_logprobs = max(shared.sampling.logprobs, shared.sampling.prompt_logprobs)
    add_special_tokens = body.get("add_special_tokens", bool)
    chat_only = {"tools": (), "tool_choice": ("none", "auto"), "messages": (), "chat_template_kwargs": ()}
    body.reject_unsupported(chat_only, "use /v1/chat/completions")

    prompts = body.raw("prompt")
    if not isinstance(prompts, list) or not prompts or not isinstance(prompts[0], str | list):
        prompts = [prompts]
    if len(prompts) * max(1, shared.sampling.n) > MAX_PROMPTS:
        raise body.invalid("prompt", f"the number of prompts times n exceeds the limit of {MAX_PROMPTS}")
    if len(prompts) > 1:
        _check_copies(shared, len(prompts))
    requests = []
    for prompt in prompts:
        _check_length(prompt, context)
        if isinstance(prompt, str):
            request = pb.GenerateRequest(prompt=convert("prompt", prompt, str), add_special_tokens=add_special_tokens)
        elif isinstance(prompt, list) and prompt:
            request = pb.GenerateRequest(token_ids=read_token_ids("prompt", prompt))
        else:
            raise body.invalid("prompt", "expected a string, an array of token ids, or an array of either")
        request.MergeFrom(shared)
        requests.append(request)
    return _completion_request(body, requests, is_chat=False, echo=echo)


def read_tokenize(body: JsonFields, context: int) -> pb.TokenizeRequest:
    """Read the body of /tokenize."""
    _check_length(body.raw("prompt"), context)
    request = pb.TokenizeRequest(model=body.text("model"), prompt=body.get("prompt", str))
    body.skip(*MEDIA_OPTIONS)
    body.reject_unsupported({"chat_template": ()}, TEMPLATE_ADVICE)
    if body.raw("messages") is not None:
        read_conversation(body, request, context)
    elif (add_special_tokens := body.get("add_special_tokens", bool)) is not None:
        request.add_special_tokens = add_special_tokens
    return request


def _check_length(prompt: Any, context: int) -> None:
    """A prompt that is only somewhat too long passes, and gets the exact error from validation."""
    if isinstance(prompt, str) and len(prompt) > (limit := max_prompt_bytes(context)):
        raise context_too_long("prompt", f"{len(prompt)} characters cannot fit the context limit, which allows {limit}")
    if isinstance(prompt, list) and len(prompt) > context + _FEW_TOKENS:
        raise context_too_long("prompt", f"{len(prompt)} prompt tokens exceed the context limit of every model")


def _check_copies(shared: pb.GenerateRequest, count: int) -> None:
    problem = "the other fields, copied once for each prompt, would exceed"
    if count * shared.ByteSize() > MAX_COPIED_BYTES:
        raise invalid("prompt", f"{problem} {MAX_COPIED_BYTES >> 20} MiB")
    sampling = shared.sampling
    lists = sampling.logit_bias, sampling.allowed_token_ids, sampling.bad_words, shared.output_format.choice.values
    if count * sum(map(len, lists)) > MAX_COPIED_ENTRIES:
        what = "logit_bias entries, allowed_token_ids, bad_words and choice values"
        raise invalid("prompt", f"{problem} {MAX_COPIED_ENTRIES} {what}")


def _read_completion_fields(body: JsonFields) -> pb.GenerateRequest:
    request = read_shared(body, _REPLY_OPTIONS)
    if (count := _prompt_logprobs(body)) is not None:
        request.sampling.prompt_logprobs, request.sampling.prompt_ranks = count, True
    return request


def _prompt_logprobs(body: JsonFields) -> int | None:
    if is_left_empty("prompt_logprobs", body.raw("prompt_logprobs")):
        return None
    return body.integer("prompt_logprobs", *integer_range("prompt_logprobs"))


def _completion_request(
    body: JsonFields, requests: list[pb.GenerateRequest], is_chat: bool, echo: bool = False
) -> CompletionRequest:
    body.reject_unsupported({"store": (False,)}, "nothing is stored, so remove it")
    options = body.child("stream_options")
    options.skip("include_obfuscation")
    return CompletionRequest(
        requests=requests,
        is_chat=is_chat,
        stream=body.flag("stream"),
        include_usage=options.flag("include_usage"),
        continuous_usage=options.flag("continuous_usage_stats"),
        return_token_ids=body.flag("return_token_ids"),
        return_prompt_token_ids=body.flag("return_prompt_token_ids") or body.flag("return_token_ids"),
        return_tokens_as_token_ids=body.flag("return_tokens_as_token_ids"),
        include_reasoning=body.get("include_reasoning", bool) is not False,
        prompt_logprobs=_prompt_logprobs(body),
        echo=echo,
    )


def read_shared(body: JsonFields, obeyed: Container[str] = ()) -> pb.GenerateRequest:
    """Read the fields that chat completions, text completions and responses have in common.

    `obeyed` names the fields that the caller reads itself, and that would otherwise be refused.
    """
    check_other_fields(body, obeyed)
    return pb.GenerateRequest(
        model=body.text("model"),
        sampling=read_sampling(body),
        output_format=_read_format(body),
        cache_salt=body.text("cache_salt"),
        priority=body.integer("priority", -(2**31), 2**31 - 1) or 0,
        pool=body.pool(),
    )


def _read_format(body: JsonFields) -> pb.OutputFormat | None:
    """Read the output format from `response_format`, vLLM's `structured_outputs` or `guided_*`, or SGLang's fields."""
    found: dict[str, pb.OutputFormat] = {}
    response = body.child("response_format")
    match response.get("type", str):
        case "json_schema" | "json_object" as wanted:
            wrapper = response.child("json_schema")
            wrapper.skip("name", "description", "strict")
            schema = next((each for each in (wrapper.raw("schema"), response.raw("schema")) if each is not None), None)
            if (
                schema is None
                and wanted == "json_schema"
                and ("name" not in wrapper or "type" in wrapper or "properties" in wrapper)
            ):
                raise response.invalid("json_schema", "expected a JSON Schema under the key schema")
            found["response_format"] = _format(
                body.name("response_format"), "json", {"type": "object"} if schema is None else schema
            )
        case "text":
            pass
        case None if not body.raw("response_format"):
            pass
        case _:
            raise response.invalid("type", "expected text, json_object or json_schema")

    structured = body.child("structured_outputs")
    layouts = {"whitespace_pattern": (), "structural_tag": (), "disable_any_whitespace": (False,)}
    structured.reject_unsupported(layouts, "use structured_outputs.grammar")
    structured.reject_unsupported({"disable_additional_properties": (False,)}, "set additionalProperties in the schema")
    if structured.flag("json_object"):
        found["structured_outputs.json_object"] = pb.OutputFormat(json_object=pb.JsonObject())
    body.skip("guided_decoding_backend")
    for kind in ("json", "regex", "choice", "grammar"):
        for source, key in ((structured, kind), (body, f"guided_{kind}")):
            if (value := source.raw(key)) is not None:
                found[source.name(key)] = _format(source.name(key), kind, value)
    for kind, key in _SGLANG_FORMATS.items():
        if (value := body.raw(key)) not in (None, ""):
            found[key] = _format(key, kind, value)
    if len(found) > 1:
        raise invalid(max(found), f"cannot be combined with {min(found)}")
    return next(iter(found.values()), None)


def _format(field: str, kind: str, value: Any) -> pb.OutputFormat:
    if kind == "json":
        schema = convert(field, value, str) if isinstance(value, str) else schema_text(field, value)
        return pb.OutputFormat(json_schema=schema)
    if kind == "choice":
        check_num_choices(field, len(convert(field, value, list)))
        values = [convert(field, each, str) for each in value]
        return pb.OutputFormat(choice=pb.Alternatives(values=values))
    text = convert(field, value, str)
    return pb.OutputFormat(regex=text) if kind == "regex" else pb.OutputFormat(grammar=text)
