"""Reads the chat fields of an OpenAI request: messages, tools and chat template options."""

import json
from typing import Any, get_args

from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.agent.bodies import Effort
from trunkline_router.api.agent.history import reasoning_variables
from trunkline_router.api.content import Content, Picture, join, left_out, message_fields, picture, read_image_options
from trunkline_router.api.json_body import JsonFields, convert
from trunkline_router.chat.conversation import MAX_MESSAGES, MAX_TOOLS, check_length, check_num_parts
from trunkline_router.generate.prompt import max_prompt_bytes
from trunkline_router.text.cancellation import stop_if_cancelled

MAX_PARTS = 10_000
_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}
_MODES["any"] = pb.TOOL_MODE_REQUIRED  # Mistral's name for "required".
_EFFORTS = get_args(Effort)
_MEDIA = {"input_audio": "audio", "file": "a file"}
_IMAGES = ("image_url", "input_image")
_TEXTS = ("text", "input_text", "output_text", "refusal")


def read_conversation(body: JsonFields, request: pb.GenerateRequest | pb.TokenizeRequest, context: int) -> None:
    """Copy the messages, tools and template options into `request`. No model has a longer context than `context`."""
    messages = body.children("messages", MAX_MESSAGES)
    lists = (message.raw(key) for message in messages for key in ("content", "tool_calls"))
    check_num_parts(sum(len(each) for each in lists if isinstance(each, list)))
    contents = ((message.raw("role"), message.raw("content")) for message in messages)
    check_length(((role, text) for role, text in contents if isinstance(text, str)), max_prompt_bytes(context))
    request.messages.extend(map(_message, messages))
    if not request.messages:
        raise body.invalid("messages", "expected at least one entry")
    request.tools.extend(map(_tool, body.children("tools", MAX_TOOLS)))
    variables = _reasoning_variables(body) | (body.get("chat_template_kwargs", dict) or {})
    generation_prompt = body.get("add_generation_prompt", bool)
    if (inner := variables.pop("add_generation_prompt", None)) is not None:
        generation_prompt = convert("chat_template_kwargs.add_generation_prompt", inner, bool)
    options = pb.TemplateOptions(
        variables_json=json.dumps(variables) if variables else "",
        add_generation_prompt=generation_prompt,
        continue_final_message=body.flag("continue_final_message"),
    )
    request.template.CopyFrom(options)
    read_image_options(body, request)
    if body.get("add_special_tokens", bool):
        request.add_special_tokens = True


def read_tool_choice(body: JsonFields, request: pb.GenerateRequest) -> None:
    """Copy `tool_choice` and `parallel_tool_calls` into `request`."""
    choice, mode, names = request.tool_choice, body.raw("tool_choice") or "auto", []
    parallel = body.get("parallel_tool_calls", bool)
    if isinstance(mode, dict):
        given = body.child("tool_choice")
        if given.get("type", str) == "allowed_tools":
            allowed = given.child("allowed_tools")
            names = [_function(tool).require("name", str) for tool in allowed.children("tools", MAX_TOOLS)]
            mode = allowed.require("mode", str)
            if not names:
                raise allowed.invalid("tools", "expected at least one entry")
        else:
            mode, names, parallel = "required", [_function(given).require("name", str)], False
    if not isinstance(mode, str) or mode not in _MODES:
        raise body.invalid("tool_choice", "expected auto, none, required or a function")
    choice.MergeFrom(pb.ToolChoice(mode=_MODES[mode], names=names, parallel=parallel))


def _reasoning_variables(body: JsonFields) -> dict[str, Any]:
    """Return the template variables for `reasoning_effort`, `enable_thinking` and `reasoning`."""
    # SGLang's object. Some clients send only its switch or its effort.
    given = body.raw("reasoning")
    if isinstance(given, bool | str):
        nested = JsonFields({"enabled" if isinstance(given, bool) else "effort": given}, "reasoning")
    else:
        nested = body.child("reasoning")
    nested.reject_unsupported({"exclude": (False,)}, "set include_reasoning to false")
    advice = "reasoning is always returned in its own field, as it is generated"
    body.reject_unsupported({"separate_reasoning": (True,), "stream_reasoning": (True,)}, advice)  # SGLang's.
    nested.skip("max_tokens")  # It is read with the sampling parameters.
    effort = thinks = None
    for source, key in ((body, "reasoning_effort"), (nested, "reasoning_effort"), (nested, "effort")):
        value = source.get(key, str)
        if value in _EFFORTS:
            effort = value
        elif value is not None and not (source is nested and value in ("", "default")):
            raise source.invalid(key, f"expected one of {', '.join(_EFFORTS)}")
    for source, key in ((nested, "enable"), (nested, "enabled"), (body, "enable_thinking")):
        if (enabled := source.get(key, bool)) is not None:
            thinks = enabled
    return reasoning_variables(effort, thinks)


def _function(parent: JsonFields) -> JsonFields:
    if parent.get("type", str) not in (None, "function"):
        raise parent.invalid("type", "only function tools are supported")
    return parent.child("function")


def _tool(tool: JsonFields) -> pb.Tool:
    function = _function(tool)
    for each in (tool, function):
        each.reject_unsupported({"defer_loading": (False,)}, "send a tool once the model should see it")
    parameters = function.get("parameters", dict)
    return pb.Tool(
        name=function.require("name", str),
        description=function.text("description"),
        parameters_json=json.dumps(parameters) if parameters else "",
        strict=function.flag("strict"),
    )


def _message(message: JsonFields) -> pb.ChatMessage:
    stop_if_cancelled()
    message.skip("annotations", "parsed")  # SDKs add these to a reply, which clients then send back as history.
    message.reject_unsupported({"audio": (), "function_call": ()})
    message.reject_unsupported({"tools": ()}, "list them in the request's tools")
    if (role := message.require("role", str)) == "function":
        raise message.invalid("role", "the function role is not supported; use tools")
    refusal, *reasonings = (message.text(key) for key in ("refusal", "reasoning", "reasoning_content"))
    content = _content(message)
    return pb.ChatMessage(
        role=role,
        **message_fields(content if any(content) else [refusal]),
        name=message.text("name"),
        tool_calls=map(_tool_call, message.children("tool_calls", MAX_PARTS)),
        tool_call_id=message.text("tool_call_id"),
        reasoning=reasonings[0] or reasonings[1],
    )


def _content(message: JsonFields) -> Content:
    """Return a message's parts. Without an image, or in a tool's result, texts are joined with newlines."""
    content: Any = message.raw("content")
    if not isinstance(content, list):
        return [message.text("content")]
    if all(isinstance(part, str) for part in content):
        return [convert(message.name("content"), "\n".join(content), str)]
    is_from_tool = message.raw("role") == "tool"
    parts = [_part(part, is_from_tool) for part in message.children("content", MAX_PARTS)]
    has_image = any(isinstance(part, Picture) for part in parts)
    return parts if has_image and not is_from_tool else join("\n", ([part] for part in parts))


def _part(part: JsonFields, is_from_tool: bool) -> str | Picture:
    part.skip("cache_control", "prompt_cache_breakpoint")
    if (kind := part.require("type", str)) in _IMAGES:
        part.skip("uuid")  # vLLM's name for an image. Here its bytes always name it.
        if not isinstance(part.raw("image_url"), dict):
            return picture(part.text("image_url"), part.text("detail"), is_from_tool)
        image = part.child("image_url")
        if not is_from_tool:
            image.reject_unsupported({"max_dynamic_patch": (), "min_dynamic_patch": ()})
            image.reject_unsupported({"max_pixels": (), "min_pixels": ()}, "set it in mm_processor_kwargs")
        return picture(image.text("url"), image.text("detail"), is_from_tool)
    if kind in _MEDIA and is_from_tool:
        part.skip(kind)
        return left_out(_MEDIA[kind])
    if kind not in _TEXTS:
        raise part.invalid("type", f"{kind[:40]!r} content is not supported; send text or image_url")
    return part.require("refusal" if kind == "refusal" else "text", str)


def _tool_call(call: JsonFields) -> pb.ToolCall:
    function = _function(call)
    call.skip("index")
    function.skip("parsed_arguments")
    given = function.raw("arguments")
    arguments = json.dumps(given) if isinstance(given, dict) else function.text("arguments")
    return pb.ToolCall(id=call.text("id"), name=function.require("name", str), arguments=arguments)
