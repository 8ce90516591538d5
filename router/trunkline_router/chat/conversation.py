"""Renders messages and tools with a model's chat template."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.parsing import reject_unknown_fields
from trunkline_protos.v1.inference_pb2 import ChatMessage, GenerateRequest, TokenizeRequest, Tool, ToolCall
from trunkline_router.chat.chat_format import ChatFormat
from trunkline_router.chat.formats import TOOL_NAME, UNSUPPORTED
from trunkline_router.chat.history import adapt_history
from trunkline_router.chat.parts import ImageTokens, Parts
from trunkline_router.chat.tool_text import describe_tools, flatten_schema
from trunkline_router.text.cancellation import stop_if_cancelled
from trunkline_router.text.control_tokens import Escaper
from trunkline_router.text.strict_json import check_json_size, parse_object
from trunkline_router.text.template import ChatTemplate, chat_too_long
from trunkline_router.text.tokenizer import Tokenizer

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_CHAT_PARTS = 25_000  # Content parts and tool calls, in all messages together.

TOOL_INPUT = "input"  # The one argument of a tool that takes text.
INPUT_SCHEMA = {
    "type": "object",
    "properties": {TOOL_INPUT: {"type": "string", "description": "The tool's whole input, as free text."}},
    "required": [TOOL_INPUT],
    "additionalProperties": False,
}

_Json = dict[str, Any]
_NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'
_RESERVED = ("messages", "tools", "add_generation_prompt")
_END_SENTINEL = "\ue000end of the message\ue001"
_MAX_TURN_END_CHARS = 1024


def render(
    request: GenerateRequest | TokenizeRequest,
    tokenizer: Tokenizer,
    chat_format: ChatFormat,
    max_chars: int,
    image_tokens: ImageTokens | None = None,
) -> str:
    """Validate the messages and tools, adapt them to what the model's template accepts, and return the prompt."""
    template = tokenizer.tool_template if request.tools else tokenizer.template
    if template is None:
        raise invalid("messages", "this model has no chat template; send a prompt instead")
    _check_size(request, max_chars)
    parts = Parts(image_tokens, chat_format.control_tokens)
    messages = [_message(index, message, parts) for index, message in enumerate(request.messages)]
    variables, tools = _variables(request, template, chat_format), _tool_definitions(request.tools)
    is_continued = request.template.continue_final_message
    escaper = Escaper(chat_format.control_tokens, max_chars)
    _escape(messages, tools, escaper, is_continued)
    messages = adapt_history(messages, chat_format)
    if tools and chat_format.traits.lists_tools:
        variables["tools"] = tools
    elif tools and chat_format.tool_format is not UNSUPPORTED:
        # Add the tools to the first message whatever its role, because some templates reject a system message.
        texts = messages[0]["content"] or "", describe_tools(tools, chat_format.tool_format)
        messages[0]["content"] = "\n\n".join(texts if messages[0]["role"] == "system" else reversed(texts))
    if not is_continued:
        return escaper.restore_breaks(parts.render(messages, partial(_render, template, variables, max_chars)))

    # To leave the last message open, cut the prompt at a sentinel, which drops the template's end-of-turn tokens.
    messages[-1]["content"] = f"{messages[-1]['content'] or ''}{_END_SENTINEL} "
    max_chars += _MAX_TURN_END_CHARS
    whole = escaper.restore_breaks(parts.render(messages, partial(_render, template, variables, max_chars)))
    text, found, rest = whole.rpartition(_END_SENTINEL)
    if not found:
        raise invalid("template.continue_final_message", "the chat template does not render the last message")
    # A template that trimmed the space after the sentinel would have trimmed the message's own.
    return text if rest.startswith(" ") else text.rstrip()


def _render(template: ChatTemplate, variables: _Json, max_chars: int, messages: list[_Json]) -> str:
    """Render the chat. Some templates understand only simple schemas, so after a failure they get those."""
    try:
        return template.render(messages, variables, max_chars)
    except TrunklineError as error:
        if "tools" not in variables or error.__cause__ is None:  # With no cause, it is one of our limits.
            raise
    for tool in variables["tools"]:
        tool["function"]["parameters"] = flatten_schema(tool["function"]["parameters"])
    return template.render(messages, variables, max_chars)


def _escape(messages: list[_Json], tools: list[_Json], escaper: Escaper, is_continued: bool) -> None:
    """Keep text that spells a control token from becoming one.

    System messages and a prefilled answer are the application's own, and it may put such tokens there on purpose. An
    assistant's text keeps the markers of reasoning and calls, because templates look for them there.
    """
    escaper.escape_all(tools)
    for message in messages:
        role, content, message["content"] = message["role"], message["content"], ""
        escaper.escape_all(message)
        is_prefill = role == "assistant" and is_continued and message is messages[-1]
        if role not in ("system", "developer") and not is_prefill:
            content = escaper.escape(content, keep_markers=role == "assistant")
        message["content"] = content


def parameters_of(index: int, tool: Tool) -> _Json:
    """Return the JSON Schema of a tool's arguments."""
    field, default = f"tools[{index}].parameters_json", _NO_ARGUMENTS
    if tool.HasField("input_format"):
        if tool.parameters_json:
            raise invalid(field, "cannot be combined with input_format")
        default = json.dumps(INPUT_SCHEMA)
    return parse_object(field, tool.parameters_json or default)


def check_num_parts(count: int) -> None:
    if count > MAX_CHAT_PARTS:
        raise invalid("messages", f"{count} content parts and tool calls exceed the limit of {MAX_CHAT_PARTS}")


def check_length(messages: Iterable[tuple[object, str]], max_chars: int) -> None:
    """Refuse a chat that cannot fit, given each message's role and content, before any of it is copied.

    An assistant's messages do not count, because a template may leave out their reasoning.
    """
    lengths = accumulate(len(content) for role, content in messages if role != "assistant")
    if any(length > max_chars for length in lengths):
        raise chat_too_long(max_chars)


def _check_size(request: GenerateRequest | TokenizeRequest, max_chars: int) -> None:
    if len(request.messages) > MAX_MESSAGES:
        raise invalid("messages", f"{len(request.messages)} messages exceed the limit of {MAX_MESSAGES}")
    if len(request.tools) > MAX_TOOLS:
        raise invalid("tools", f"{len(request.tools)} tools exceed the limit of {MAX_TOOLS}")
    check_num_parts(sum(len(message.tool_calls) + len(message.parts) for message in request.messages))
    check_length(((message.role, message.content) for message in request.messages), max_chars)
    check_length(((message.role, part.text) for message in request.messages for part in message.parts), max_chars)
    # The limits on JSON apply to all of these strings together, because they are all parsed and kept.
    check_json_size("tools", (tool.parameters_json for tool in request.tools))
    check_json_size("messages", (call.arguments for message in request.messages for call in message.tool_calls))


def _variables(request: GenerateRequest | TokenizeRequest, template: ChatTemplate, chat_format: ChatFormat) -> _Json:
    """Return the extra variables for the template, including `add_generation_prompt`."""
    options, field = request.template, "template.variables_json"
    reject_unknown_fields("template", options)
    variables = parse_object(field, options.variables_json) if options.variables_json else {}
    for name in _RESERVED:
        if name in variables:
            raise invalid(field, f"{name} cannot be a template variable; use the request's own field")
    if options.continue_final_message and options.add_generation_prompt:
        raise invalid("template.continue_final_message", "cannot be combined with add_generation_prompt")
    defaults = dict(chat_format.default_variables)
    for each in (defaults, variables):
        if "enable_thinking" in each and template.variables & {"thinking", "enable_thinking"} == {"thinking"}:
            each.setdefault("thinking", each["enable_thinking"])  # DeepSeek's and Kimi's name for it.
    is_given = options.HasField("add_generation_prompt")
    wanted = options.add_generation_prompt if is_given else not options.continue_final_message
    return defaults | variables | {"add_generation_prompt": wanted}


def _tool_definitions(tools: Sequence[Tool]) -> list[_Json]:
    described: dict[str, _Json] = {}
    for index, tool in enumerate(tools):
        reject_unknown_fields(f"tools[{index}]", tool)
        if not re.fullmatch(TOOL_NAME, tool.name) or tool.name in described:
            raise invalid(f"tools[{index}].name", "expected a unique name of 1 to 256 letters, digits and _ - . : /")
        function = {"name": tool.name, "description": tool.description, "parameters": parameters_of(index, tool)}
        described[tool.name] = {"type": "function", "function": function}
    return list(described.values())


def _message(index: int, message: ChatMessage, parts: Parts) -> _Json:
    """Convert a message for the template. Empty keys are left out, because templates test whether a key is present."""
    for part in (message, *message.tool_calls):
        stop_if_cancelled()
        reject_unknown_fields(f"messages[{index}]", part)
    if not message.role:
        raise invalid(f"messages[{index}].role", "this field is required")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": [_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    content = parts.content(index, message)
    return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}


def _call(call: ToolCall) -> _Json:
    stop_if_cancelled()
    arguments: _Json | str
    try:
        arguments = parse_object("arguments", call.arguments.strip() or "{}")
    except TrunklineError:
        arguments = call.arguments  # Keep invalid JSON as text: it may be from a truncated reply.
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
