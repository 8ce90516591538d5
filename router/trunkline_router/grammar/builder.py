"""Builds the grammar for a request's whole output: optional reasoning, then tool calls or the output format."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from trunkline_protos.errors import invalid
from trunkline_protos.parsing import reject_unknown_fields
from trunkline_protos.v1.inference_pb2 import GenerateRequest, OutputFormat, Tool
from trunkline_router.chat import formats
from trunkline_router.chat.conversation import parameters_of
from trunkline_router.chat.formats import CHANNELS, BareKeyArguments, JsonCall, TaggedArguments
from trunkline_router.chat.parse_plan import ParsePlan, Thinking
from trunkline_router.grammar.lark import ANY_TEXT, Lark, either, quoted
from trunkline_router.text.strict_json import parse_json

MAX_GRAMMAR_BYTES = 1 << 20
MAX_CHOICE_VALUES = 100_000

# Without this, llguidance tokenizes forced text itself, and text that looks like a special token forces that token.
_NO_FORCING = '%llguidance {"no_forcing": true}'


@dataclass(frozen=True, kw_only=True)
class GrammarPart:
    """One named grammar, which other parts can refer to as `@name`."""

    field: str  # The request field to name in the error if it does not compile.
    name: str
    kind: str  # json_schema, regex, grammar for Lark and GBNF, or for a tool: arguments or input.
    source: Any


@dataclass(frozen=True)
class GrammarSource:
    """A grammar that is not compiled yet. It is kept as JSON, which is far smaller than its parsed schemas."""

    fields: list[str]  # For each part. The first part is the root, and may refer to the others.
    payload: bytes
    digest: bytes
    # The grammar without the schemas of tools that are not strict, in case those crash or stall the compiler.
    fallback: bytes | None = None

    @classmethod
    def from_parts(cls, parts: list[GrammarPart], fallback: list[GrammarPart] | None = None) -> Self:
        payload = _payload(parts)
        fields, digest = [part.field for part in parts], hashlib.sha256(payload).digest()
        return cls(fields, payload, digest, _payload(fallback) if fallback else None)

    @property
    def field(self) -> str:
        return self.fields[0]

    @property
    def num_bytes(self) -> int:
        return len(self.payload) + len(self.fallback or b"")


def _payload(parts: list[GrammarPart]) -> bytes:
    return json.dumps([(part.name, part.kind, part.source) for part in parts]).encode()


def check_num_choices(field: str, count: int) -> None:
    if count > MAX_CHOICE_VALUES:
        raise invalid(field, f"{count} values exceed the limit of {MAX_CHOICE_VALUES}")


def build_grammar(request: GenerateRequest, plan: ParsePlan | None) -> GrammarSource:
    """Combine the request's output format, tool schemas and reasoning into one grammar."""
    field = "output_format" if request.HasField("output_format") else "tools"
    tools = {index: tool for index, tool in enumerate(request.tools) if plan and tool.name in plan.tool_names}
    size = request.output_format.ByteSize() + sum(tool.input_format.ByteSize() for tool in tools.values())
    size += sum(len(tool.parameters_json) for tool in tools.values() if tool.strict)
    if size > MAX_GRAMMAR_BYTES:
        raise invalid(field, f"the output format and tool schemas have {size} bytes; the limit is {MAX_GRAMMAR_BYTES}")
    parts = [_format_part(request.output_format)] if request.HasField("output_format") else []
    names = {tool.name: f"@tool{index}" for index, tool in tools.items()}
    root = _RootBuilder(plan).text(names, "@format" if parts else ANY_TEXT) if plan else "start: @format"
    parts.insert(0, GrammarPart(field=field, name="answer", kind="grammar", source=f"{_NO_FORCING}\n{root}"))
    if plan is None:
        return GrammarSource.from_parts(parts)

    fallback, holds_schemas = list(parts), plan.enforces_schemas or request.HasField("output_format")
    for index, tool in tools.items():
        if tool.HasField("input_format"):
            parts.append(part := _input_part(index, tool.input_format, plan))
            fallback.append(part)
            continue
        # With no schema, its arguments may be any object.
        fits = tool.strict or (holds_schemas and size + len(tool.parameters_json) <= MAX_GRAMMAR_BYTES)
        size += len(tool.parameters_json) if fits and not tool.strict else 0
        parts.append(part := _tool_part(index, tool, parameters_of(index, tool) if fits else {}, plan))
        fallback.append(part if tool.strict else replace(part, source=part.source | {"schema": {}}))
    return GrammarSource.from_parts(parts, None if fallback == parts else fallback)


def _tool_part(index: int, tool: Tool, schema: dict[str, Any], plan: ParsePlan) -> GrammarPart:
    source = {"schema": schema, "strict": tool.strict} | _syntax(plan)
    return GrammarPart(field=f"tools[{index}].parameters_json", name=f"tool{index}", kind="arguments", source=source)


def _input_part(index: int, given: OutputFormat, plan: ParsePlan) -> GrammarPart:
    field, kind = f"tools[{index}].input_format", given.WhichOneof("kind")
    reject_unknown_fields(field, given)
    if kind not in ("regex", "grammar"):
        raise invalid(field, "expected a regex or a grammar")
    source = {"kind": kind, "text": getattr(given, kind)} | _syntax(plan)
    return GrammarPart(field=field, name=f"tool{index}", kind="input", source=source)


def _syntax(plan: ParsePlan) -> dict[str, Any]:
    """Describe how the model writes arguments, unless it writes them as JSON."""
    if isinstance(body := plan.tool_format.body, TaggedArguments | BareKeyArguments):
        return {"syntax": asdict(body), "tokens": dict(plan.marker_tokens)}
    return {}


def _schema_part(field: str, name: str, schema: Any) -> GrammarPart:
    if not isinstance(schema, dict | bool):
        raise invalid(field, "a schema must be a JSON object")
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return GrammarPart(field=field, name=name, kind="json_schema", source=schema)


def _format_part(given: OutputFormat) -> GrammarPart:
    for message in (given, given.choice, given.json_object):
        reject_unknown_fields("output_format", message)
    kind = given.WhichOneof("kind")
    field = f"output_format.{kind}"
    match kind:
        case "json_object":
            return _schema_part(field, "format", {"type": "object"})
        case "json_schema":
            return _schema_part(field, "format", parse_json(field, given.json_schema))
        case "choice" if given.choice.values:
            check_num_choices(field, len(given.choice.values))
            values = map(quoted, given.choice.values)
            return GrammarPart(
                field=field, name="format", kind="grammar", source=f"start: CHOICE\nCHOICE: {' | '.join(values)}"
            )
        case "regex" | "grammar":
            return GrammarPart(field=field, name="format", kind=kind, source=getattr(given, kind))
    raise invalid(field if kind else "output_format", "must not be empty")


class _RootBuilder:
    """Writes the root grammar from the layouts of the model's formats."""

    def __init__(self, plan: ParsePlan) -> None:
        self._plan, self._tools, self._lark = plan, plan.tool_format, Lark(plan.marker_tokens)

    def text(self, arguments: dict[str, str], other: str) -> str:
        """Return the grammar. `arguments` has each tool's grammar, and `other` is that of an answer without calls."""
        if arguments:
            self._define_calls(arguments)
        if self._plan.reasoning_format is CHANNELS:
            return self._lark.text(self._messages(other))
        return self._lark.text(f"{self._reasoning()} {self._answer(other) if arguments else other}")

    def _reasoning(self) -> str:
        lark, markers = self._lark, self._plan.reasoning_format
        if markers is None or self._plan.thinking is Thinking.NEVER:
            return ""
        thought = f"{lark.text_until(ANY_TEXT, markers.end)} /\\n{{1,2}}/?"
        if self._plan.thinking is Thinking.BEGUN:
            return thought
        return f"({lark.layout(self._tools.turn_start + markers.start)} {thought})?"

    def _define_calls(self, arguments: dict[str, str]) -> None:
        """Define `calls`, which is everything after the opener."""
        tools, layout = self._tools, self._lark.layout
        # A model whose tokenizer lacks the markers of another head does not write that head.
        known = self._plan.marker_tokens.keys() | formats.MARKER.findall(tools.heads[0])
        heads = [head for head in tools.heads if known >= set(formats.MARKER.findall(head))]
        closing = ""
        if isinstance(tools.body, JsonCall):
            heads = [f'{head}{{"name": "$name", "{tools.body.arguments_key}": ' for head in heads]
            own_id = layout(', "id": "$id"')
            closing = f"({own_id})? {quoted('}')}" if tools.body.has_id else quoted("}")
        calls = (f"{either(layout(head, name=name) for head in heads)} {each}" for name, each in arguments.items())
        self._lark.define("call", f"{either(calls)} {closing} {layout(tools.tail)}")
        more = f"({layout(tools.between)} call)*" if self._plan.parallel else ""
        self._lark.define("calls", f"{layout(tools.begin.removeprefix(tools.opener))} call {more} {layout(tools.end)}")

    def _answer(self, other: str) -> str:
        """Return an expression for tool calls or `other`. If `other` is free text, calls may follow it."""
        tools, others = self._tools, [] if self._plan.requires_call else [other]
        opener = self._lark.layout(tools.opener)
        if tools.opener_is_optional:
            opened = f"{opener}? calls" if tools.opener in self._plan.marker_tokens else "calls"
            return either([opened, *(r"/\s*[^{\s](?s:.*)/" if each == ANY_TEXT else each for each in others)])
        if others == [ANY_TEXT]:
            opener = self._lark.text_until(ANY_TEXT, tools.opener)
        return either([f"{opener} calls", *others])

    def _messages(self, other: str) -> str:
        """Return an expression for Harmony: perhaps a message of reasoning, and then a call or the final message."""
        plan, layout = self._plan, self._lark.layout
        rest = f"{self._lark.text_until(ANY_TEXT, CHANNELS.end)} {layout(formats.NEXT_MESSAGE)}"
        if plan.thinking is Thinking.NEVER:  # The prompt ends inside the final message.
            before, final, preamble = "", other, layout(CHANNELS.end + formats.NEXT_MESSAGE)
        else:
            before = rest if plan.thinking is Thinking.BEGUN else f"({layout(CHANNELS.start)} {rest})?"
            final = f"{layout(formats.FINAL_HEADER)} {other}"
            is_free = other == ANY_TEXT and not plan.requires_call
            preamble = f"({layout(formats.PREAMBLE_HEADER)} {rest})?" if is_free else ""
        calls = [f"{preamble} calls"] if plan.tool_names else []
        return f"{before} {either(calls if plan.requires_call else [*calls, final])}"
