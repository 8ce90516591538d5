"""Translates the request bodies of the Messages API into the protos."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

from trunkline_protos.errors import invalid
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.agent import hidden_reasoning
from trunkline_router.api.agent.bodies import array, check_count, load, objects, refusing_surrogates
from trunkline_router.api.agent.history import History, add_tool, set_variables
from trunkline_router.api.agent.serving import Call
from trunkline_router.api.anthropic import bodies
from trunkline_router.api.anthropic.blocks import available, check_media, content_of, result_content
from trunkline_router.api.content import read_image_options
from trunkline_router.api.json_body import JsonFields, schema_text
from trunkline_router.api.other_fields import check_other_fields
from trunkline_router.chat.conversation import MAX_CHAT_PARTS, MAX_MESSAGES, MAX_TOOLS
from trunkline_router.generate.sampling import PARAMETERS
from trunkline_router.text.cancellation import stop_if_cancelled

_Body = TypeVar("_Body", bound=bodies.CountTokensRequest)
_Message = bodies.UserMessage | bodies.AssistantMessage | bodies.SystemMessage

# Claude Code starts its system prompt with this line. It differs between chats, so they would share no cached prefix.
_BILLING_HEADER = "x-anthropic-billing-header"
_NO_EFFECT = ("metadata", "cache_control", "context_management", "service_tier", "speed", "inference_geo")
# Gateways pass on the fields of chat completions. These would change the answer, so only their defaults are accepted.
# `check_other_fields` refuses those that chat completions refuse too.
_CHAT_ONLY: dict[str, tuple[object, ...]] = {
    **{
        row.http_name: (row.default,)
        for row in PARAMETERS
        if row.http_name and row.http_name not in bodies.MessagesRequest.__struct_fields__
    },
    **dict.fromkeys(("response_format", "structured_outputs", "json_schema", "regex", "ebnf"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("reasoning", "reasoning_effort", "enable_thinking"), ()),
    "thinking_token_budget": (-1,),
}
_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "any": pb.TOOL_MODE_REQUIRED}


@dataclass(frozen=True, kw_only=True)
class MessagesCall(Call):
    hides_thinking: bool


@refusing_surrogates()
def read_messages(fields: JsonFields, context: int) -> MessagesCall:
    """Read the body of /v1/messages. No model has a longer context than `context`."""
    check_other_fields(fields)
    fields.reject_unsupported({"thinking_token_budget": (-1,)}, "use thinking.budget_tokens")
    fields.reject_unsupported(_CHAT_ONLY)
    body = _load(fields, bodies.MessagesRequest)
    sampling = pb.SamplingParams(
        temperature=body.temperature, top_p=body.top_p, top_k=body.top_k, seed=body.seed, stop=body.stop_sequences
    )
    sampling.max_tokens = body.max_tokens
    if body.thinking and (budget := body.thinking.budget_tokens) is not None:
        sampling.thinking_token_budget = budget
    request = pb.GenerateRequest(
        sampling=sampling, cache_salt=body.cache_salt, priority=body.priority, pool=fields.pool(), cap_max_tokens=True
    )
    tool_paths = _read_chat(body, request, context)
    read_image_options(fields, request)
    if wanted := (body.output_config and body.output_config.format) or body.output_format:
        request.output_format.json_schema = schema_text("output_format", wanted.schema)
    if choice := body.tool_choice:
        request.tool_choice.CopyFrom(_tool_choice(choice))
    return MessagesCall(
        request=request,
        stream=body.stream,
        tool_paths=tool_paths,
        hides_thinking=body.thinking is not None and body.thinking.display == "omitted",
    )


@refusing_surrogates()
def read_count_tokens(fields: JsonFields, context: int) -> Call:
    """Read the body of /v1/messages/count_tokens."""
    request = pb.GenerateRequest()
    tool_paths = _read_chat(_load(fields, bodies.CountTokensRequest), request, context)
    read_image_options(fields, request)
    return Call(request=request, stream=False, tool_paths=tool_paths)


def _load(fields: JsonFields, kind: type[_Body]) -> _Body:
    fields.skip(*_NO_EFFECT)
    for key in ("container", "thread", "resumption"):
        if fields.raw(key):
            raise fields.invalid(key, "this needs stored state, and the server keeps none; send the whole chat")
    fields.reject_unsupported({"mcp_servers": (), "compaction": ()})
    messages, tools = array(fields.raw("messages")), array(fields.raw("tools"))
    check_count("messages", len(messages), "messages", MAX_MESSAGES)
    check_count("tools", len(tools), "tools", MAX_TOOLS)
    lists = [array(fields.raw("system")), *(array(message.get("content")) for message in objects(messages))]
    check_count("messages", count := sum(map(len, lists)), "content blocks", MAX_CHAT_PARTS)
    nested = [array(block.get("content")) for blocks in lists for block in objects(blocks)]
    check_count("messages", count := count + sum(map(len, nested)), "content blocks", MAX_CHAT_PARTS)
    sources = objects([block.get("source") for blocks in lists + nested for block in objects(blocks)])
    count += sum(len(array(source.get("content"))) for source in sources)
    check_count("messages", count, "content blocks", MAX_CHAT_PARTS)
    return load(fields, kind)


def _read_chat(body: bodies.CountTokensRequest, request: pb.GenerateRequest, context: int) -> list[str]:
    """Copy what decides the prompt into `request`, and return the place of each of its tools in the body."""
    request.model = body.model
    history, removed_tools = History(), set[str]()
    texts = [body.system] if isinstance(body.system, str) else [block.text for block in body.system]
    kept = (text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts)
    history.add_text("system", "\n".join(filter(None, kept)))
    effort = body.output_config.effort if body.output_config else None
    last_user = max((i for i, each in enumerate(body.messages) if isinstance(each, bodies.UserMessage)), default=0)
    for index, message in enumerate(body.messages):
        stop_if_cancelled()
        if isinstance(message, bodies.SystemMessage):
            effort = (message.output_config and message.output_config.effort) or effort
            if message.clear_at == "next_user_message" and index < last_user:
                continue
        _add_message(history, f"messages[{index}]", message, removed_tools)
    history.write_to(request, context)
    if not request.messages:
        raise invalid("messages", "expected at least one message with content")
    request.template.continue_final_message = history.ends_with_assistant_text
    thinks = body.thinking.type != "disabled" if body.thinking else None
    set_variables(request, body.chat_template_kwargs, effort, thinks)
    return _add_tools(request, body.tools, removed_tools)


def _add_message(history: History, path: str, message: _Message, removed_tools: set[str]) -> None:
    role = str(message.__struct_config__.tag)
    if isinstance(message.content, str):
        history.add_text(role, message.content)
        return
    # Claude Code puts a file that a tool has read beside that tool's result.
    is_from_tool = any(isinstance(block, bodies.ToolResultBlock) for block in message.content)
    if not is_from_tool:
        check_media(path, message.content)
    for _, run in groupby(message.content, type):
        blocks = list(run)
        if texts := [block.text for block in blocks if isinstance(block, bodies.TextBlock)]:
            history.add_text(role, "\n".join(texts))
        for block in blocks:
            match block:
                case bodies.ImageBlock() | bodies.DocumentBlock():
                    history.add_content(role, content_of(block, is_from_tool))
                case bodies.ThinkingBlock():
                    history.add_reasoning(block.thinking or hidden_reasoning.unpack(path, block.signature))
                case bodies.ToolUseBlock():
                    history.add_call(block.id, block.name, json.dumps(block.input))
                case bodies.ToolResultBlock():
                    history.add_result(block.tool_use_id, result_content(block))
                case bodies.ToolAdditionBlock():
                    removed_tools.discard(block.tool.name)
                    history.add_text(role, available(block.tool.name))
                case bodies.ToolRemovalBlock():
                    removed_tools.add(block.tool.name)


def _add_tools(request: pb.GenerateRequest, tools: Sequence[bodies.ToolDefinition], removed: set[str]) -> list[str]:
    paths = []
    for index, tool in enumerate(tools):
        path, kind = f"tools[{index}]", tool.type or "custom"
        # Deferred tools are offered from the start, which leaves nothing to search for.
        if kind.startswith("tool_search_tool") or tool.name in removed:
            continue
        if kind != "custom":
            raise invalid(f"{path}.type", f"{kind[:100]!r} is not supported; define the tool with an input_schema")
        if tool.input_schema is None:
            raise invalid(f"{path}.input_schema", "this field is required")
        description = tool.description or ""
        if tool.input_examples:
            description += f"\n\nExample inputs: {json.dumps(tool.input_examples, ensure_ascii=False)}"
        add_tool(request, tool.name, description, tool.input_schema, bool(tool.strict))
        paths.append(path)
    return paths


def _tool_choice(choice: bodies.ToolSelection) -> pb.ToolChoice:
    if choice.type != "tool":
        return pb.ToolChoice(mode=_MODES[choice.type], parallel=not choice.disable_parallel_tool_use)
    if choice.name is None:
        raise invalid("tool_choice.name", "this field is required")
    return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, names=[choice.name], parallel=False)
