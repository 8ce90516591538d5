"""Offers each kind of tool of the Responses API to the model as a function."""

from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple

from trunkline_protos.errors import invalid
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.agent.bodies import Json
from trunkline_router.api.agent.history import add_tool
from trunkline_router.api.openai.responses import bodies
from trunkline_router.chat.conversation import INPUT_SCHEMA

SEARCH_NAME = "tool_search"

_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    SEARCH_NAME,
)
_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


class CallType(Enum):
    """The type of the item in which a call is returned."""

    FUNCTION = "function_call"
    CUSTOM = "custom_tool_call"
    SEARCH = "tool_search_call"


class Target(NamedTuple):
    """The client's tool that a function stands for."""

    call_type: CallType
    name: str
    namespace: str | None


def function_name(name: str, namespace: str | None) -> str:
    """Join with underscores, because some tool call formats give a dot a meaning."""
    return f"{namespace}__{name}" if namespace else name


def skip_hosted(tools: list[Any]) -> set[str]:
    """Replace each hosted tool with None, before validation, and return their types.

    Refusing them would fail every request of Codex, which always offers web_search.
    """
    skipped = set()
    for index, tool in enumerate(tools):
        if isinstance(tool, dict) and isinstance(kind := tool.get("type"), str):
            is_client_search = kind == SEARCH_NAME and tool.get("execution") == "client"
            if kind.startswith(_HOSTED) and not is_client_search:  # A type may end in a version.
                skipped.add(next(filter(kind.startswith, _HOSTED)))
                tools[index] = None
    return skipped


class Toolbox:
    """Adds functions to a request, and remembers what each stands for."""

    def __init__(self, request: pb.GenerateRequest) -> None:
        self.targets: dict[str, Target] = {}  # By the function's name.
        self.paths: list[str] = []
        self._request = request

    def add(self, path: str, tools: Iterable[bodies.Tool], may_repeat: bool = False) -> list[str]:
        """Offer the tools, and return their functions' names. Two searches may find the same tool."""
        names = []
        for place, target, description, schema, strict in self._functions(path, tools, None):
            names.append(name := function_name(target.name, target.namespace))
            if name not in self.targets:
                if isinstance(schema, bodies.GrammarInput):
                    add_tool(self._request, name, description, None, strict)
                    self._request.tools[-1].input_format.CopyFrom(_input_format(schema))
                else:
                    add_tool(self._request, name, description, schema, strict)
                self.targets[name] = target
                self.paths.append(place)
            elif not may_repeat or self.targets[name] != target:
                raise invalid(f"{place}.name", f"another tool is also named {name}")
        return names

    def _functions(
        self, path: str, tools: Iterable[bodies.Tool], parent: bodies.NamespaceTool | None
    ) -> Iterator[tuple[str, Target, str, Json | bodies.GrammarInput | None, bool]]:
        namespace = parent.name if parent else None
        for index, tool in enumerate(tools):
            place = f"{path}[{index}]"
            # Functions have no groups, so a namespace is described once, with its first tool.
            preface = f"{parent.description}\n\n" if parent and parent.description and index == 0 else ""
            match tool:
                case bodies.FunctionTool():
                    target = Target(CallType.FUNCTION, tool.name, namespace)
                    yield place, target, preface + (tool.description or ""), tool.parameters, bool(tool.strict)
                case bodies.CustomTool():
                    target = Target(CallType.CUSTOM, tool.name, namespace)
                    schema = tool.format if isinstance(tool.format, bodies.GrammarInput) else INPUT_SCHEMA
                    yield place, target, preface + _custom_description(tool), schema, False
                case bodies.SearchTool():
                    target = Target(CallType.SEARCH, SEARCH_NAME, None)
                    yield place, target, tool.description or "", tool.parameters, False
                case bodies.NamespaceTool():
                    yield from self._functions(f"{place}.tools", tool.tools, tool)


def _input_format(given: bodies.GrammarInput) -> pb.OutputFormat:
    text = given.definition
    return pb.OutputFormat(regex=text) if given.syntax == "regex" else pb.OutputFormat(grammar=text)


def _custom_description(tool: bodies.CustomTool) -> str:
    text = tool.description or ""
    if isinstance(tool.format, bodies.GrammarInput):
        text += f"\n\nThe input must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
    return text


def tool_choice(body: bodies.ResponsesRequest) -> pb.ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return pb.ToolChoice(mode=_MODES[choice], parallel=parallel)
    if isinstance(choice, bodies.AllowedTools):
        names = [function_name(tool.name, tool.namespace) for tool in choice.tools]
        return pb.ToolChoice(mode=_MODES[choice.mode], names=names, parallel=parallel)
    name = function_name(choice.name, choice.namespace)
    return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, names=[name], parallel=False)
