"""Builds the messages and tools of a request from blocks, in a form that chat templates accept.

Each turn's prompt should start with the one before it, or the prefix cache is lost. So nothing is ever moved.
"""

import json
from dataclasses import dataclass, field

from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.agent.bodies import Json, check_count
from trunkline_router.api.content import Content, join, message_fields
from trunkline_router.chat.conversation import MAX_TOOLS, check_length
from trunkline_router.generate.prompt import max_prompt_bytes
from trunkline_router.text.cancellation import stop_if_cancelled


@dataclass
class _Turn:
    role: str
    call_id: str = ""
    contents: list[Content] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    calls: list[tuple[str, str, str]] = field(default_factory=list)  # Each call's id, name and arguments.


class History:
    """Neighboring blocks of one role become one message, because many templates require that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    @property
    def ends_with_assistant_text(self) -> bool:
        return any(turn.role == "assistant" and turn.contents and not turn.calls for turn in self._turns[-1:])

    def add_text(self, role: str, text: str) -> None:
        self.add_content(role, [text])

    def add_content(self, role: str, content: Content) -> None:
        """Many templates take only a leading system message, so a later one becomes user text where it stands."""
        if any(content):
            if role in ("system", "developer"):
                role = "user" if self._turns and self._turns[-1].role != "system" else "system"
            self._turn(role).contents.append(content)
        elif role == "user":
            self._turn(role)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasonings.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self._turn("assistant").calls.append((call_id, name, arguments))

    def add_result(self, call_id: str, content: Content) -> None:
        self._turns.append(_Turn("tool", call_id, [content]))

    def write_to(self, request: pb.GenerateRequest, context: int) -> None:
        """Copy the messages into `request`. No model has a longer context than `context`."""
        pieces = ((turn.role, piece) for turn in self._turns for content in turn.contents for piece in content)
        check_length(((role, piece) for role, piece in pieces if isinstance(piece, str)), max_prompt_bytes(context))
        for turn in self._turns:
            stop_if_cancelled()
            request.messages.add(
                role=turn.role,
                **message_fields(join("\n\n", turn.contents)),
                reasoning="\n\n".join(turn.reasonings),
                tool_calls=[pb.ToolCall(id=id_, name=name, arguments=arguments) for id_, name, arguments in turn.calls],
                tool_call_id=turn.call_id,
            )

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def add_tool(request: pb.GenerateRequest, name: str, description: str, schema: Json | None, strict: bool) -> None:
    stop_if_cancelled()
    check_count("tools", len(request.tools) + 1, "tools", MAX_TOOLS)
    parameters = json.dumps(schema) if schema else ""
    request.tools.add(name=name, description=description, parameters_json=parameters, strict=strict)


def reasoning_variables(effort: str | None, thinks: bool | None) -> Json:
    """Return the chat template's variables for the reasoning settings. As in vLLM, an effort sets both."""
    if thinks is None and effort is not None:
        thinks = effort != "none"
    settings = {"reasoning_effort": effort, "enable_thinking": thinks}
    return {name: value for name, value in settings.items() if value is not None}


def set_variables(request: pb.GenerateRequest, given: Json, effort: str | None, thinks: bool | None) -> None:
    """Pass the reasoning settings to the chat template. The client's own variables, `given`, override them."""
    if variables := reasoning_variables(effort, thinks) | given:
        request.template.variables_json = json.dumps(variables)
