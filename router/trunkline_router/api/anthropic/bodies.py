"""The request bodies of the Messages API. Fields that have no effect, such as `cache_control`, are left out."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from trunkline_router.api.agent.bodies import Effort, Json, Name, TokenCount, Typed
from trunkline_router.generate.sampling import PARAMETERS

_Int32 = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
_Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
(_MAX_STOPS,) = (row.max_items for row in PARAMETERS if row.name == "stop")


class TextBlock(Typed, tag="text"):
    text: str


class ImageSource(Struct):
    type: str = ""
    data: str | None = None
    url: str | None = None


class ImageBlock(Typed, tag="image"):
    source: ImageSource | None = None


class DocumentSource(Struct):
    type: str
    data: str = ""
    content: str | list[TextBlock | ImageBlock] = ""


class Citations(Struct):
    enabled: bool = False


class DocumentBlock(Typed, tag="document"):
    source: DocumentSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class ToolReferenceBlock(Typed, tag="tool_reference"):
    tool_name: Name


class ThinkingBlock(Typed, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinkingBlock(Typed, tag="redacted_thinking"):
    pass


class ToolUseBlock(Typed, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolResultBlock(Typed, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock] | None = None
    is_error: bool | None = None


class ToolReference(Typed, tag="tool_reference"):
    name: Name


class ToolAdditionBlock(Typed, tag="tool_addition"):
    tool: ToolReference


class ToolRemovalBlock(Typed, tag="tool_removal"):
    tool: ToolReference


class UserMessage(Struct, tag_field="role", tag="user"):
    content: str | list[TextBlock | ImageBlock | DocumentBlock | ToolResultBlock]


class AssistantMessage(Struct, tag_field="role", tag="assistant"):
    content: str | list[TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock]


class TurnConfig(Struct):
    effort: Effort | None = None


class SystemMessage(Struct, tag_field="role", tag="system"):
    content: str | list[TextBlock | ToolAdditionBlock | ToolRemovalBlock] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class ToolDefinition(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None


class ToolSelection(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    display: str | None = None
    budget_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None


class SchemaFormat(Typed, tag="json_schema"):
    schema: Json


class OutputConfig(TurnConfig):
    format: SchemaFormat | None = None


class CountTokensRequest(Struct):
    messages: Annotated[list[UserMessage | AssistantMessage | SystemMessage], Meta(min_length=1)]
    model: str = ""
    system: str | list[TextBlock] = ""
    tools: list[ToolDefinition] = []
    tool_choice: ToolSelection | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: SchemaFormat | None = None  # The older name of `output_config.format`.
    chat_template_kwargs: Json = {}


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: TokenCount
    stream: bool = False
    stop_sequences: Annotated[list[str], Meta(max_length=_MAX_STOPS)] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: _Int32 | None = None
    seed: _Int64 | None = None
    cache_salt: str = ""
    priority: _Int32 = 0
    pool: Literal["interactive", "batch"] = "interactive"
