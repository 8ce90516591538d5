"""Translates the request body of the Responses API into the protos."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from trunkline_protos.errors import invalid
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.agent import hidden_reasoning
from trunkline_router.api.agent.bodies import Typed, array, check_count, load, objects, refusing_surrogates
from trunkline_router.api.agent.history import History, set_variables
from trunkline_router.api.agent.serving import Call
from trunkline_router.api.content import Content, Picture, join, left_out, picture, read_image_options
from trunkline_router.api.json_body import JsonFields, schema_text
from trunkline_router.api.openai.requests import read_shared
from trunkline_router.api.openai.responses import bodies, tools
from trunkline_router.chat.conversation import MAX_CHAT_PARTS, MAX_TOOLS, TOOL_INPUT
from trunkline_router.text.cancellation import stop_if_cancelled

STATELESS = "this needs stored state, and the server keeps none; send the whole chat in the input of POST /v1/responses"

# A prompt that is too long is refused whatever `truncation` says, and `max_tool_calls` counts only hosted tools.
_NO_EFFECT = ("store", "client_metadata", "stream_options", "truncation", "max_tool_calls")
_PART_LISTS = ("content", "summary", "output", "tools")
_MEDIA: dict[type, str] = {bodies.InputFile: "a file", bodies.InputAudio: "audio"}


@dataclass(frozen=True, kw_only=True)
class ResponsesCall(Call):
    targets: Mapping[str, tools.Target]
    skipped_tools: set[str]  # The types of hosted tools.
    packs_reasoning: bool
    echo: Mapping[str, msgspec.Raw]  # The settings that a response repeats. Parsed, they could take far more memory.


@refusing_surrogates()
def read_responses(fields: JsonFields, context: int) -> ResponsesCall:
    """Read the body of /v1/responses. No model has a longer context than `context`."""
    _refuse_unsupported(fields)
    _check_counts(fields)
    skipped_tools = _normalize(fields)
    body, request = load(fields, bodies.ResponsesRequest), read_shared(fields)
    if "message.output_text.logprobs" in body.include:
        raise invalid("include", "message.output_text.logprobs is not supported; use /v1/chat/completions")
    if body.max_output_tokens is not None:
        request.sampling.max_tokens = body.max_output_tokens
    _read_format(body, request)
    effort = body.reasoning.effort if body.reasoning else None
    set_variables(request, body.chat_template_kwargs, effort, body.enable_thinking)
    request.tool_choice.CopyFrom(tools.tool_choice(body))

    history, toolbox = History(), tools.Toolbox(request)
    toolbox.add("tools", body.tools)
    history.add_text("system", body.instructions or "")
    items = [bodies.MessageItem("user", body.input)] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        stop_if_cancelled()
        _add_item(history, toolbox, f"input[{index}]", item)
    history.write_to(request, context)
    read_image_options(fields, request)
    if not request.messages:
        raise invalid("input", "expected at least one message with content")

    return ResponsesCall(
        request=request,
        stream=body.stream,
        tool_paths=toolbox.paths,
        targets=toolbox.targets,
        skipped_tools=skipped_tools,
        packs_reasoning="reasoning.encrypted_content" in body.include,
        echo=_echo(body),
    )


def _refuse_unsupported(fields: JsonFields) -> None:
    fields.skip(*_NO_EFFECT)
    for key in ("previous_response_id", "conversation", "prompt", "background"):
        if fields.raw(key):
            raise fields.invalid(key, STATELESS)
    fields.reject_unsupported({"context_management": (), "top_logprobs": (0,), "n": (1,)})
    # These belong to chat completions, and ignoring them would change the answer.
    fields.reject_unsupported({"logprobs": (False,), "reasoning_effort": ()})
    fields.reject_unsupported({"continue_final_message": (False,), "add_generation_prompt": (True,)})


def _check_counts(fields: JsonFields) -> None:
    """Count each level of the lists before anything walks through it."""
    items, offered, choice = array(fields.raw("input")), array(fields.raw("tools")), fields.raw("tool_choice")
    check_count("tools", len(offered), "tools", MAX_TOOLS)
    check_count("tools", sum(len(array(tool.get("tools"))) for tool in objects(offered)), "tools", MAX_TOOLS)
    if isinstance(choice, dict):
        check_count("tool_choice", len(array(choice.get("tools"))), "tools", MAX_TOOLS)
    what = "items and content parts"
    check_count("input", count := len(items), what, MAX_CHAT_PARTS)
    count += sum(len(array(item.get(key))) for item in objects(items) for key in _PART_LISTS)
    check_count("input", count, what, MAX_CHAT_PARTS)
    count += sum(len(array(tool.get("tools"))) for item in objects(items) for tool in objects(item.get("tools")))
    check_count("input", count, what, MAX_CHAT_PARTS)


def _normalize(fields: JsonFields) -> set[str]:
    """Give every item its type and skip the hosted tools, which validation cannot do. Return those tools' types."""
    skipped = tools.skip_hosted(array(fields.raw("tools")))
    for index, item in enumerate(array(fields.raw("input"))):
        if isinstance(item, dict):
            skipped |= tools.skip_hosted(array(item.get("tools")))
            if item.get("type") is None:
                item["type"] = "item_reference" if "id" in item and "role" not in item else "message"
            if item["type"] == "item_reference":
                raise invalid(f"input[{index}]", f"item_reference: {STATELESS}")
    return skipped


def _read_format(body: bodies.ResponsesRequest, request: pb.GenerateRequest) -> None:
    wanted = body.text.format if body.text else None
    if wanted is None or isinstance(wanted, bodies.TextFormat):
        return
    if request.HasField("output_format"):
        raise invalid("text.format", "cannot be combined with another output format")
    schema = wanted.schema if isinstance(wanted, bodies.JsonSchemaFormat) else {"type": "object"}
    request.output_format.json_schema = schema_text("text.format", schema)


def _add_item(history: History, toolbox: tools.Toolbox, path: str, item: bodies.Item) -> None:
    match item:
        case bodies.MessageItem():
            history.add_content(item.role, _content(path, item.content, is_from_tool=False))
        case bodies.ReasoningItem():
            history.add_reasoning(
                "\n".join(part.text for part in item.content or ())
                or hidden_reasoning.unpack(f"{path}.encrypted_content", item.encrypted_content)
                or "\n".join(part.text for part in item.summary or ())
            )
        case bodies.FunctionCall():
            history.add_call(item.call_id, tools.function_name(item.name, item.namespace), item.arguments)
        case bodies.CustomCall():
            arguments = json.dumps({TOOL_INPUT: item.input})
            history.add_call(item.call_id, tools.function_name(item.name, item.namespace), arguments)
        case bodies.SearchCall():
            history.add_call(item.call_id or "", tools.SEARCH_NAME, json.dumps(item.arguments))
        case bodies.FunctionCallOutput():
            history.add_result(item.call_id, _content(path, item.output, is_from_tool=True))
        case bodies.SearchOutput():
            names = toolbox.add(f"{path}.tools", item.tools, may_repeat=True)
            history.add_result(item.call_id or "", [f"Tools found: {', '.join(names) or 'none'}"])
        case bodies.AdditionalTools():
            toolbox.add(f"{path}.tools", item.tools, may_repeat=True)


def _content(path: str, given: str | Sequence[Typed], is_from_tool: bool) -> Content:
    return [given] if isinstance(given, str) else join("\n", ([_part(path, part, is_from_tool)] for part in given))


def _part(path: str, part: Typed, is_from_tool: bool) -> str | Picture:
    if isinstance(part, bodies.InputImage):
        if not part.image_url and not is_from_tool:
            raise invalid(f"{path}.content", "an input_image needs an image_url; no files are stored for a file_id")
        return picture(part.image_url, part.detail, is_from_tool) if part.image_url else left_out("an image")
    if isinstance(part, bodies.InputText):
        return part.text
    return part.refusal if isinstance(part, bodies.Refusal) else left_out(_MEDIA[type(part)])


def _echo(body: bodies.ResponsesRequest) -> dict[str, msgspec.Raw]:
    """Each of these is part of the prompt or the grammar, or has a small limit of its own, which bounds the reply."""
    names = ("instructions", "tool_choice", "parallel_tool_calls", "max_output_tokens", "reasoning", "text", "metadata")
    values = {name: getattr(body, name) for name in names}
    values["tools"] = [
        tool for tool in body.tools if (tool.tools if isinstance(tool, bodies.NamespaceTool) else tool is not None)
    ]
    return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in values.items()}
