"""Turns the Messages API's images, documents and tool results into a message's content."""

from collections.abc import Sequence

from trunkline_protos.errors import invalid
from trunkline_router.api.agent.bodies import Typed
from trunkline_router.api.anthropic import bodies
from trunkline_router.api.content import Content, join, left_out, picture

_TEXT_SOURCES = "text", "content"
_Block = bodies.TextBlock | bodies.ImageBlock | bodies.DocumentBlock | bodies.ToolReferenceBlock


def check_media(path: str, blocks: Sequence[Typed]) -> None:
    """Refuse the user's own media, if no model could read it."""
    for index, block in enumerate(blocks):
        field = f"{path}.content[{index}]"
        if isinstance(block, bodies.ImageBlock) and not _url(block):
            raise invalid(f"{field}.source", "expected base64 data or a url; no files are stored")
        if isinstance(block, bodies.DocumentBlock):
            if block.source.type not in _TEXT_SOURCES:
                raise invalid(f"{field}.type", "'document' is not supported; send text")
            if block.citations and block.citations.enabled:
                raise invalid(f"{field}.citations", "not supported; ask for quotes in the prompt")
            if isinstance(block.source.content, list):
                check_media(f"{field}.source", block.source.content)


def content_of(block: _Block, is_from_tool: bool) -> Content:
    match block:
        case bodies.TextBlock():
            return [block.text]
        case bodies.ImageBlock():
            return [picture(url, None, is_from_tool) if (url := _url(block)) else left_out("an image")]
        case bodies.DocumentBlock():
            content = _joined(block.source.data or block.source.content, is_from_tool)
            if block.source.type not in _TEXT_SOURCES:
                content = [left_out("a file")]
            return join("\n", filter(any, [[block.title or ""], [block.context or ""], content]))
        case bodies.ToolReferenceBlock():
            return [available(block.tool_name)]


def result_content(result: bodies.ToolResultBlock) -> Content:
    content = _joined(result.content or "", is_from_tool=True)
    return join("", [["Error: "], content]) if result.is_error else content


def available(name: str) -> str:
    return f"The tool {name} is now available."


def _joined(given: str | Sequence[_Block], is_from_tool: bool) -> Content:
    return [given] if isinstance(given, str) else join("\n", (content_of(block, is_from_tool) for block in given))


def _url(block: bodies.ImageBlock) -> str:
    """The file decides its own format, whatever `media_type` says."""
    source = block.source or bodies.ImageSource()
    if source.type == "base64" and source.data:
        return f"data:;base64,{source.data}"
    return (source.url or "") if source.type == "url" else ""
