"""How each model family writes tool calls and reasoning. The parser and the grammar are both built from these.

A format is made of layouts: strings that show what the model writes. In a layout, `$name` and the like stand for a
value, and `?` makes the whitespace character before it optional. The parser accepts any whitespace between the parts.
"""

# ruff: noqa: RUF001  # DeepSeek's markers have full-width bars.

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,256}"
MARKER = re.compile(r"<[^<>\s$]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class JsonCall:
    """The whole call is one JSON object, with the tool's name and its arguments."""

    arguments_key: str = "arguments"
    has_id: bool = False  # The model may add an id of nine letters and digits.


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are a JSON object."""


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """Each argument is: open, pad, value, pad, close, after. A string is written as it is, and other values as JSON."""

    open: str  # Has `$key`. Unless it also has `$is_string`, only the tool's schema tells 12 from "12".
    close: str
    pad: str = ""
    after: str = "\n"


@dataclass(frozen=True)
class BareKeyArguments:
    """The arguments are like a JSON object, with sorted, unquoted keys, and strings between markers with no escapes."""

    quote: str


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a model writes tool calls: begin, call, (between, call)..., end. A call is: head, body, tail."""

    name: str
    begin: str
    heads: tuple[str, ...] = ("",)  # Alternatives. Each has `$name`, unless the body is a `JsonCall`.
    body: JsonCall | JsonArguments | TaggedArguments | BareKeyArguments
    tail: str = ""
    between: str = ""
    end: str = ""
    turn_start: str = ""  # Whitespace with which the model starts every turn.
    opener_is_optional: bool = False  # If so, output that starts with a brace may be a call.
    may_be_bare: bool = False  # Small models leave the markers out, so an answer that is only a call's JSON counts.

    @property
    def opener(self) -> str:
        """The marker at which text ends and calls begin."""
        return match[0] if (match := MARKER.match(self.begin)) else ""

    @property
    def layouts(self) -> tuple[str, ...]:
        outer = self.begin, *self.heads, self.tail, self.between, self.end
        if isinstance(self.body, TaggedArguments):
            return *outer, self.body.open, self.body.close
        return (*outer, self.body.quote) if isinstance(self.body, BareKeyArguments) else outer


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """The markers around a model's reasoning, which comes before its answer."""

    name: str
    start: str
    end: str


HERMES = ToolFormat(
    name="hermes",
    begin="<tool_call>\n",
    body=JsonCall(),
    tail="\n</tool_call>",
    between="\n?<tool_call>\n",
    may_be_bare=True,
)
PROMPTED = replace(HERMES, name="prompted")  # For a template that knows nothing of tools.
UNSUPPORTED = replace(HERMES, name="unsupported")  # For a template with a syntax that is not described here.
LLAMA = ToolFormat(
    name="llama3", begin="<|python_tag|>", body=JsonCall("parameters"), between="; ", opener_is_optional=True
)
MISTRAL = ToolFormat(name="mistral", begin="[TOOL_CALLS] ?[", body=JsonCall(has_id=True), between=", ", end="]")
MISTRAL_ARGS = ToolFormat(
    name="mistral-args",
    begin="[TOOL_CALLS]",
    heads=("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"),
    body=JsonArguments(),
    between="[TOOL_CALLS]",
)
GRANITE = ToolFormat(name="granite", begin="<|tool_call|>[", body=JsonCall(), between=", ", end="]")
JAMBA = ToolFormat(name="jamba", begin="<tool_calls>\n?[", body=JsonCall(), between=", ", end="]\n?</tool_calls>")
QWEN_XML = ToolFormat(
    name="qwen3_coder",
    begin="<tool_call>\n",
    heads=("<function=$name>\n",),
    body=TaggedArguments(open="<parameter=$key>", pad="\n", close="</parameter>"),
    tail="</function>\n</tool_call>",
    between="\n?<tool_call>\n",
)
GLM = ToolFormat(  # GLM-4.5 and 4.6 write the line breaks, and later models do not.
    name="glm45",
    begin="<tool_call>",
    heads=("$name\n?",),
    body=TaggedArguments(open="<arg_key>$key</arg_key>\n?<arg_value>", close="</arg_value>", after="\n?"),
    tail="</tool_call>",
    between="\n?<tool_call>",
    turn_start="\n?",
)
MINIMAX = ToolFormat(
    name="minimax_m2",
    begin="<minimax:tool_call>\n",
    heads=('<invoke name="$name">\n',),
    body=TaggedArguments(open='<parameter name="$key">', close="</parameter>"),
    tail="</invoke>\n",
    end="</minimax:tool_call>",
)
GEMMA = ToolFormat(
    name="gemma4",
    begin="<|tool_call>",
    heads=("call:$name",),
    body=BareKeyArguments('<|"|>'),
    tail="<tool_call|>",
    between="<|tool_call>",
)
KIMI = ToolFormat(
    name="kimi_k2",
    begin="<|tool_calls_section_begin|>",
    heads=("<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",),
    body=JsonArguments(),
    tail="<|tool_call_end|>",
    end="<|tool_calls_section_end|>",
)
DEEPSEEK_V31 = ToolFormat(
    name="deepseek_v31",
    begin="<｜tool▁calls▁begin｜>",
    heads=("<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",),
    body=JsonArguments(),
    tail="<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",),
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)
DEEPSEEK_V32 = ToolFormat(
    name="deepseek_v32",
    begin="<｜DSML｜function_calls>\n",
    heads=('<｜DSML｜invoke name="$name">\n',),
    body=TaggedArguments(open='<｜DSML｜parameter name="$key" string="$is_string">', close="</｜DSML｜parameter>"),
    tail="</｜DSML｜invoke>\n",
    end="</｜DSML｜function_calls>",
)
DEEPSEEK_V4 = replace(DEEPSEEK_V32, name="deepseek_v4", begin="<｜DSML｜tool_calls>\n", end="</｜DSML｜tool_calls>")

# Harmony's output is a series of messages, each with a header that says what it is. A call ends the turn.
HARMONY = ToolFormat(
    name="openai",
    begin="",
    heads=(
        "<|channel|>commentary to=functions.$name ?<|constrain|>json<|message|>",
        " to=functions.$name<|channel|>commentary ?<|constrain|>json<|message|>",
        " to=functions.$name<|channel|>commentary json<|message|>",
    ),
    body=JsonArguments(),
)
CHANNELS = ReasoningFormat(name="openai_gptoss", start="<|channel|>analysis<|message|>", end="<|end|>")
NEXT_MESSAGE = "<|start|>assistant"
FINAL_HEADER, PREAMBLE_HEADER = "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"
CALL_CHANNEL = "<|channel|>commentary"  # How the header of a call, or of its preamble, starts.

THINK_TAGS = ReasoningFormat(name="deepseek_r1", start="<think>", end="</think>")
GEMMA_THOUGHT = ReasoningFormat(name="gemma4", start="<|channel>thought", end="<channel|>")
MISTRAL_THINK = ReasoningFormat(name="mistral", start="[THINK]", end="[/THINK]")

# Detection tries these in order.
TOOL_FORMATS = (
    *(QWEN_XML, GLM, HERMES, MISTRAL, MISTRAL_ARGS, GRANITE, JAMBA, MINIMAX, GEMMA, KIMI),
    *(DEEPSEEK_V3, DEEPSEEK_V31, DEEPSEEK_V32, DEEPSEEK_V4, HARMONY, LLAMA),
)
REASONING_FORMATS = CHANNELS, GEMMA_THOUGHT, MISTRAL_THINK, THINK_TAGS

# The formats under the names of vLLM's --tool-call-parser and --reasoning-parser. Its `mistral` covers two formats.
TOOL_CALL_PARSERS: Mapping[str, tuple[ToolFormat, ...]] = {
    **{each.name: (each,) for each in (*TOOL_FORMATS, PROMPTED)},
    **dict.fromkeys(("llama3_json", "llama4_json"), (LLAMA,)),
    "mistral": (MISTRAL, MISTRAL_ARGS),
    "qwen3_json": (HERMES,),
    "qwen3_xml": (QWEN_XML,),
    "glm47": (GLM,),
}
REASONING_PARSERS: Mapping[str, ReasoningFormat] = {
    **{each.name: each for each in REASONING_FORMATS},
    **dict.fromkeys(("qwen3", "deepseek_v3", "deepseek_v4", "glm45", "glm47"), THINK_TAGS),
    **dict.fromkeys(("kimi_k2", "minimax_m2", "nemotron_v3", "olmo3"), THINK_TAGS),
}
