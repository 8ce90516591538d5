"""What the router knows about one model's chats."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trunkline_router.chat.formats import ReasoningFormat, ToolFormat
from trunkline_router.text.control_tokens import ControlTokens


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """What a chat template does with tools and roles, and how it wants earlier calls."""

    lists_tools: bool = False  # If not, the router describes them in the first message.
    renders_calls: bool = False  # If not, the router writes earlier calls into their messages' text.
    renders_results: bool = False  # If not, the router writes tools' results as user messages.
    renders_developer: bool = False  # If not, developer messages become system messages.
    wants_reply_to_results: bool = False  # It rejects a user's message right after a tool's result.
    wants_json_text: bool = False  # It takes arguments as a string, and not as an object.
    wants_null_content: bool = False  # It renders calls only if their message's content is null.


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """How one model writes tool calls and reasoning."""

    tool_format: ToolFormat
    reasoning_format: ReasoningFormat | None
    traits: TemplateTraits
    control_tokens: ControlTokens
    marker_tokens: Mapping[str, int]  # The parts of the layouts that are control tokens.
    default_variables: Mapping[str, Any] = field(default_factory=dict)  # For the template, where a request has none.

    @property
    def marker_ids(self) -> frozenset[int]:
        """The tokens that the parser must see, even if they are special tokens."""
        return frozenset(self.marker_tokens.values())
