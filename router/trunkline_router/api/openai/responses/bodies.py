"""The request body of the Responses API. The fields that it shares with chat completions are read as they are there."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from trunkline_router.api.agent.bodies import Effort, Json, Name, TokenCount, Typed

MAX_METADATA_ENTRIES = 16
MAX_METADATA_CHARS = 512
MAX_INCLUDES = 64

_MetadataText = Annotated[str, Meta(max_length=MAX_METADATA_CHARS)]


class InputText(Typed, tag="input_text"):
    text: str


class OutputText(InputText, tag="output_text"):
    pass


class PlainText(InputText, tag="text"):
    pass


class Refusal(Typed, tag="refusal"):
    refusal: str


class InputImage(Typed, tag="input_image"):
    image_url: str | None = None
    file_id: str | None = None
    detail: str | None = None


class InputFile(Typed, tag="input_file"):
    pass


class InputAudio(Typed, tag="input_audio"):
    pass


class FunctionTool(Typed, tag="function", omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class TextInput(Typed, tag="text"):
    pass


class GrammarInput(Typed, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Typed, tag="custom", omit_defaults=True):
    """A tool whose input is free text."""

    name: Name
    description: str | None = None
    format: TextInput | GrammarInput | None = None


class NamespaceTool(Typed, tag="namespace"):
    name: Name
    tools: list[FunctionTool | CustomTool]
    description: str = ""


class SearchTool(Typed, tag="tool_search", omit_defaults=True):
    """A tool with which the client finds more tools."""

    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None


# The front replaces a hosted tool with None, so that the others keep their indexes.
Tool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | SearchTool | None,
    Meta(description="Hosted tools, such as web_search, are accepted too, and skipped."),
]


class MessageItem(Typed, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[InputText | OutputText | PlainText | Refusal | InputImage]


class ReasoningText(Struct):
    text: str


class ReasoningItem(Typed, tag="reasoning"):
    content: list[ReasoningText] | None = None
    summary: list[ReasoningText] | None = None
    encrypted_content: str | None = None


class FunctionCall(Typed, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class FunctionCallOutput(Typed, tag="function_call_output"):
    call_id: str
    output: str | list[InputText | OutputText | PlainText | InputImage | InputFile | InputAudio]


class CustomCall(Typed, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class CustomCallOutput(FunctionCallOutput, tag="custom_tool_call_output"):
    pass


class SearchCall(Typed, tag="tool_search_call"):
    arguments: Any
    call_id: str | None = None


class SearchOutput(Typed, tag="tool_search_output"):
    tools: list[Tool]
    call_id: str | None = None


class AdditionalTools(Typed, tag="additional_tools"):
    tools: list[Tool]


Item = (
    MessageItem
    | ReasoningItem
    | FunctionCall
    | FunctionCallOutput
    | CustomCall
    | CustomCallOutput
    | SearchCall
    | SearchOutput
    | AdditionalTools
)


class NamedFunction(Typed, tag="function", omit_defaults=True):
    name: Name
    namespace: Name | None = None


class NamedCustomTool(NamedFunction, tag="custom"):
    pass


class AllowedTools(Typed, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedFunction | NamedCustomTool], Meta(min_length=1)]


class TextFormat(Typed, tag="text"):
    pass


class JsonObjectFormat(Typed, tag="json_object"):
    pass


class JsonSchemaFormat(Typed, tag="json_schema", omit_defaults=True):
    schema: Json
    name: Name | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | JsonObjectFormat | JsonSchemaFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningConfig(Struct):
    effort: Effort | None = None


class ResponsesRequest(Struct):
    input: str | list[Item] = []
    instructions: str | None = None
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedFunction | NamedCustomTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenCount | None = None
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None
    stream: bool = False
    include: Annotated[list[str], Meta(max_length=MAX_INCLUDES)] = []
    metadata: Annotated[dict[_MetadataText, _MetadataText], Meta(max_length=MAX_METADATA_ENTRIES)] = {}
    enable_thinking: bool | None = None
    chat_template_kwargs: Json = {}
