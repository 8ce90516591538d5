"""Detects the markers that a model writes around tool calls and reasoning, by trying out its chat template."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product, takewhile
from operator import eq
from typing import Any, TypeVar

from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1.inference_pb2 import Choice
from trunkline_router.chat import formats
from trunkline_router.chat.chat_format import ChatFormat, TemplateTraits
from trunkline_router.chat.formats import ReasoningFormat, ToolFormat
from trunkline_router.chat.parse_plan import NO_TOOL_FORMAT, ParsePlan, Thinking
from trunkline_router.chat.parser import OutputParser
from trunkline_router.text.control_tokens import ControlTokens
from trunkline_router.text.template import ChatTemplate
from trunkline_router.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_NAME, _QUESTION, _PROBE_TEXT = "probe_tool", "probe question", "probe text"
_IDS = "probe0001", f"functions.{_NAME}:0"  # As Mistral and Kimi want them.
_ARGUMENTS = {"count": 2, "place": "probe value", "tags": ["a"]}
_PROPERTIES = {
    "count": {"type": "integer", "description": "A number"},
    "place": {"type": "string", "description": "A text"},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "A list"},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["place"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool", "parameters": _SCHEMA}}]
_ASKED = {"role": "user", "content": _QUESTION}
_MAX_PROBE_CHARS = 1 << 18


def detect_chat_format(
    tokenizer: Tokenizer, tool_call_parser: str | None = None, reasoning_parser: str | None = None
) -> ChatFormat:
    """Find the model's formats. A name from `TOOL_CALL_PARSERS` or `REASONING_PARSERS` overrides what is detected.

    It raises ValueError for an unknown name, or for two formats that cannot be used together.
    """
    source = "".join(each.source for each in (tokenizer.template, tokenizer.tool_template) if each)
    wanted = _named("tool call parser", formats.TOOL_CALL_PARSERS, tool_call_parser) if tool_call_parser else ()
    tools, traits = _tool_format(tokenizer.tool_template, wanted)
    if reasoning_parser:
        reasoning: ReasoningFormat | None = _named("reasoning parser", formats.REASONING_PARSERS, reasoning_parser)
    else:
        reasoning = formats.CHANNELS if tools is formats.HARMONY else _reasoning_format(source)
        if reasoning is formats.CHANNELS and formats.PROMPTED in wanted:  # That parser must work with any template.
            reasoning = None
    if (reasoning is formats.CHANNELS) != (tools is formats.HARMONY):
        if tool_call_parser or tools is formats.HARMONY:
            raise ValueError("the tool call parser openai and the reasoning parser openai_gptoss work only together")
        tools = formats.UNSUPPORTED
    if tools is formats.UNSUPPORTED:
        logger.warning("Requests with tools will be refused: %s", NO_TOOL_FORMAT)

    layouts = [*tools.layouts, *((reasoning.start, reasoning.end) if reasoning else ())]
    written = "\0".join([*layouts, formats.NEXT_MESSAGE] if reasoning is formats.CHANNELS else layouts)
    added, special = tokenizer.added_ids, tokenizer.pieces.special
    # These are the tokens that llguidance lets no text match.
    unspellable = [text for text in added if added[text] in special or (text.startswith("<") and text.endswith(">"))]
    markers = {text: added[text] for text in unspellable if text in written and len(text.strip()) > 2}
    # Some tokenizers do not mark the tokens of their template as special.
    controls = {text for text in added if added[text] in special or (formats.MARKER.fullmatch(text) and text in source)}
    return ChatFormat(
        tool_format=tools,
        reasoning_format=reasoning,
        traits=replace(
            traits,
            renders_results=_renders_results(tokenizer.tool_template, traits),
            wants_reply_to_results=_wants_reply_to_results(tokenizer.tool_template, traits),
            renders_developer=_renders_developer(tokenizer.tool_template),
        ),
        marker_tokens=markers,
        # In Harmony, a message's text is never meant to have markers.
        control_tokens=ControlTokens(controls | set(markers), () if reasoning is formats.CHANNELS else markers),
    )


def _named(kind: str, known: Mapping[str, _T], name: str) -> _T:
    if name not in known:
        raise ValueError(f"{name!r} is not a {kind}; expected one of {', '.join(sorted(known))}")
    return known[name]


def _reasoning_format(source: str) -> ReasoningFormat | None:
    """A template may spell only the end marker, to cut the reasoning out of earlier turns, or only the start."""
    for each in formats.REASONING_FORMATS:
        if each.start in source or (each.end in source and each is not formats.CHANNELS):
            return each
    return None


def _tool_format(template: ChatTemplate | None, wanted: Sequence[ToolFormat]) -> tuple[ToolFormat, TemplateTraits]:
    """Return the first format that parses a call which the template renders. One of `wanted` is used regardless."""
    if template is None or "tool" not in template.source or formats.PROMPTED in wanted:
        return wanted[0] if wanted else formats.PROMPTED, TemplateTraits()
    prompt = _render(template, [_ASKED], add_generation_prompt=True)
    # A template that fails on the probe's tool does read tools.
    traits = TemplateTraits(lists_tools=_NAME in prompt or (not prompt and "tools" in template.variables))
    candidates = wanted or formats.TOOL_FORMATS
    renderings = list(_rendered_calls(template, traits))
    for shape, text in renderings:
        # A call starts where the prompt ends. That can be inside a marker, if the prompt opens the reasoning.
        starts = sum(takewhile(bool, map(eq, prompt, text))), max(0, text.rfind(_QUESTION))
        for tools, start in product(candidates, starts):
            if _has_the_call(text[start:], tools):
                return tools, shape
    traits = renderings[0][0] if renderings else traits
    if not traits.renders_calls:  # Then only its instructions can tell.
        for tools in candidates:
            if _asks_for(prompt, tools):
                return tools, traits
    if not wanted:
        return formats.UNSUPPORTED if traits.lists_tools or traits.renders_calls else formats.PROMPTED, traits
    if traits.renders_calls:
        logger.warning("The tool call parser %s cannot parse the calls that the chat template writes", wanted[0].name)
    return wanted[0], traits


def _rendered_calls(template: ChatTemplate, traits: TemplateTraits) -> Iterator[tuple[TemplateTraits, str]]:
    """Render a chat with a call, in each shape that the template accepts."""
    for is_null, is_text, call_id in product((False, True), (False, True), _IDS):
        shape = replace(traits, renders_calls=True, wants_json_text=is_text, wants_null_content=is_null)
        text = _render(template, [_ASKED, _called(shape, call_id)], add_generation_prompt=False)
        if "probe value" in text:
            yield shape, text


def _called(traits: TemplateTraits, call_id: str) -> dict[str, Any]:
    function = {"name": _NAME, "arguments": json.dumps(_ARGUMENTS) if traits.wants_json_text else _ARGUMENTS}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return {"role": "assistant", "content": None if traits.wants_null_content else "", "tool_calls": calls}


def _renders_results(template: ChatTemplate | None, traits: TemplateTraits) -> bool:
    if template is None or not (traits.lists_tools or traits.renders_calls):
        return False
    # A template that writes calls is trusted, because it may check results in ways that a probe cannot foresee.
    messages = [_ASKED, {"role": "assistant", "content": "A call"}, {"role": "tool", "content": _PROBE_TEXT}]
    return traits.renders_calls or _PROBE_TEXT in _render(template, messages, add_generation_prompt=True)


def _wants_reply_to_results(template: ChatTemplate | None, traits: TemplateTraits) -> bool:
    if template is None or not traits.renders_calls:
        return False
    called = [_ASKED, _called(traits, _IDS[0]), {"role": "tool", "content": _PROBE_TEXT, "tool_call_id": _IDS[0]}]
    interrupted, replied = [*called, _ASKED], [*called, {"role": "assistant", "content": _PROBE_TEXT}, _ASKED]
    return not _render(template, interrupted, True) and bool(_render(template, replied, True))


def _renders_developer(template: ChatTemplate | None) -> bool:
    """A template that writes any role as it is given does not count, so the source must name this one."""
    if template is None or "developer" not in template.source:
        return False
    messages = [{"role": "developer", "content": _PROBE_TEXT}, _ASKED]
    return _PROBE_TEXT in _render(template, messages, add_generation_prompt=True)


def _render(template: ChatTemplate, messages: list[Any], add_generation_prompt: bool) -> str:
    variables = {"tools": _TOOLS, "add_generation_prompt": add_generation_prompt}
    try:
        return template.render(messages, variables, _MAX_PROBE_CHARS)
    except TrunklineError:
        return ""


def _has_the_call(text: str, tools: ToolFormat) -> bool:
    parser = OutputParser(
        ParsePlan(
            thinking=Thinking.MAYBE,
            tool_format=replace(tools, may_be_bare=False),
            reasoning_format=formats.CHANNELS if tools is formats.HARMONY else None,
            tool_names=frozenset({_NAME}),
        )
    )
    parser.push(text)
    parser.flush()
    parser.move_deltas_to(choice := Choice())
    return parser.has_complete_calls and [json.loads(call.arguments) for call in choice.tool_calls] == [_ARGUMENTS]


def _asks_for(prompt: str, tools: ToolFormat) -> bool:
    """Whether the prompt's instructions show this format's opener, and its kind of arguments."""
    if isinstance(tools.body, formats.TaggedArguments):
        return tools.opener in prompt and tools.body.open.partition("$")[0] in prompt
    shows_json = "json" in prompt.lower() or '"arguments"' in prompt
    return isinstance(tools.body, formats.JsonCall) and tools.opener in prompt and shows_json
