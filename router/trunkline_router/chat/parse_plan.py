"""Decides what to parse out of one request's output: reasoning, tool calls, both or neither."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from trunkline_protos.errors import invalid
from trunkline_protos.parsing import reject_unknown_fields
from trunkline_protos.v1.inference_pb2 import TOOL_MODE_NONE, TOOL_MODE_REQUIRED, GenerateRequest, ToolMode
from trunkline_router.chat.chat_format import ChatFormat
from trunkline_router.chat.conversation import MAX_TOOLS, parameters_of
from trunkline_router.chat.formats import (
    CHANNELS,
    HARMONY,
    UNSUPPORTED,
    ReasoningFormat,
    TaggedArguments,
    ToolFormat,
)
from trunkline_router.chat.unique_items import StepBudget, UniqueItems, may_have_unique_items
from trunkline_router.chat.value_types import ValueTypes
from trunkline_router.text.tokenizer import Tokenizer

NO_TOOL_FORMAT = (
    "this model's chat template has a tool call syntax that Trunkline cannot parse; start the model with "
    "--tool-call-parser prompted to have the router describe the tools in a syntax of its own"
)

_PROMPT_TAIL_TOKENS = 32


class Thinking(Enum):
    """Whether the output starts with reasoning."""

    NEVER = auto()
    MAYBE = auto()
    BEGUN = auto()  # The chat template already opened the reasoning block.


@dataclass(frozen=True, kw_only=True)
class ParsePlan:
    """What the output parser looks for, and what the grammar must enforce, for one request."""

    thinking: Thinking
    tool_format: ToolFormat
    reasoning_format: ReasoningFormat | None = None
    marker_tokens: Mapping[str, int] = field(default_factory=dict)
    tool_names: frozenset[str] = frozenset()  # The tools that may be called.
    parallel: bool = True
    requires_call: bool = False
    enforces_calls: bool = False  # Calls are held to the format's syntax by a grammar.
    enforces_schemas: bool = False  # And to their schemas. An input format is enforced without this.
    has_grammar: bool = False
    # The JSON types of each tool's arguments, for a format that does not show them.
    argument_types: Mapping[str, Mapping[str, frozenset[str]]] = field(default_factory=dict)
    # The checks of `uniqueItems`: for the output format, and for each strict tool.
    answer_check: UniqueItems | None = None
    call_checks: Mapping[str, UniqueItems] = field(default_factory=dict)


def plan_parsing(
    request: GenerateRequest, prompt: Sequence[int], tokenizer: Tokenizer, chat_format: ChatFormat
) -> ParsePlan | None:
    """Validate `tool_choice` and return the plan, or None if the output is plain text that needs no check."""
    budget, schema = StepBudget(), request.output_format.json_schema
    answer_check = plain = None
    if may_have_unique_items(schema):
        answer_check = UniqueItems("output_format.json_schema", schema, budget)
        plain = ParsePlan(thinking=Thinking.NEVER, tool_format=chat_format.tool_format, answer_check=answer_check)
    if not request.messages:
        return plain
    choice, offered = request.tool_choice, {tool.name for tool in request.tools}
    reject_unknown_fields("tool_choice", choice)
    if choice.mode not in ToolMode.values():
        raise invalid("tool_choice.mode", f"{choice.mode} is not a valid mode")
    if len(choice.names) > MAX_TOOLS:
        raise invalid("tool_choice", f"{len(choice.names)} names exceed the limit of {MAX_TOOLS}")
    if missing := set(choice.names) - offered:
        raise invalid("tool_choice", f"{min(missing)[:100]!r} is not among the tools")
    if (required := choice.mode == TOOL_MODE_REQUIRED) and not offered:
        raise invalid("tool_choice", "a tool call is required, but the request has no tools")

    names = frozenset(() if choice.mode == TOOL_MODE_NONE else choice.names or offered)
    tools, reasoning = chat_format.tool_format, chat_format.reasoning_format
    if names and tools is UNSUPPORTED:
        raise invalid("tools", NO_TOOL_FORMAT)
    thinking = find_thinking(request, prompt, tokenizer, reasoning) if reasoning else Thinking.NEVER
    if not names and thinking is Thinking.NEVER and reasoning is not CHANNELS:
        return plain
    enforces_schemas = bool(names) and (required or names != offered or any(tool.strict for tool in request.tools))
    enforces_calls = enforces_schemas or (bool(names) and any(tool.HasField("input_format") for tool in request.tools))
    has_grammar = enforces_calls or request.HasField("output_format")
    if tools.opener_is_optional and request.HasField("output_format") and not required:
        # Otherwise a call could not be told apart from JSON in the requested output format.
        tools = replace(tools, opener_is_optional=False)
    if has_grammar:  # It would take a bare call for text, and so would not hold it to its schema.
        tools = replace(tools, may_be_bare=False)
    return ParsePlan(
        thinking=thinking,
        tool_format=tools,
        reasoning_format=reasoning,
        marker_tokens=chat_format.marker_tokens,
        tool_names=names,
        parallel=(choice.parallel or not choice.HasField("parallel")) and tools != HARMONY,
        requires_call=required,
        enforces_calls=enforces_calls,
        enforces_schemas=enforces_schemas,
        has_grammar=has_grammar,
        argument_types={
            tool.name: ValueTypes(parameters_of(index, tool)).of_arguments()
            for index, tool in enumerate(request.tools)
            if tool.name in names and isinstance(tools.body, TaggedArguments)
        },
        answer_check=answer_check,
        call_checks={
            tool.name: UniqueItems(f"tools[{index}].parameters_json", tool.parameters_json, budget)
            for index, tool in enumerate(request.tools)
            if tool.strict and may_have_unique_items(tool.parameters_json)
        },
    )


def find_thinking(
    request: GenerateRequest, prompt: Sequence[int], tokenizer: Tokenizer, markers: ReasoningFormat
) -> Thinking:
    tail = tokenizer.decode(prompt[-_PROMPT_TAIL_TOKENS:], skip_special=False).rstrip()
    if tail.endswith(markers.start):
        return Thinking.BEGUN
    is_closed = tail.endswith(markers.end) and markers is not CHANNELS  # In Harmony, that marker ends any message.
    return Thinking.NEVER if is_closed or request.template.continue_final_message else Thinking.MAYBE
