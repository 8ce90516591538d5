"""Puts a text, or a query and a document, into a model's chat template, as sentence-transformers does."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from trunkline_protos.errors import TrunklineError, invalid

_ROLES = {1: ("user",), 2: ("query", "document")}
# A template that has any of these reads a message's content as a list of parts.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_MARKERS = ("first-5c1e", "second-5c1e")


class ChatTemplate:
    """Thread-safe. transformers renders the template in Jinja's sandbox."""

    def __init__(self, tokenizer: Any, message_format: str, variables: Mapping[str, Any], num_texts: int) -> None:
        self._tokenizer = tokenizer
        self._variables = variables
        self._roles = _ROLES[num_texts]
        source = tokenizer.chat_template
        has_signs = not isinstance(source, str) or any(sign in source for sign in _SIGNS_OF_PARTS)
        self._has_parts = has_signs if message_format == "auto" else message_format == "structured"
        self.shows_texts = self._shows(_MARKERS[:num_texts], "", {})
        self.shows_prompt = self._shows(["prompt-5c1e"], "prompt-5c1e", {})
        self.shows_instruction = self._shows(["task-5c1e"], "", {"instruction": "task-5c1e"})

    def render(self, texts: Sequence[str], prompt: str, variables: Mapping[str, str]) -> str:
        """The prompt becomes a system message. `variables` are the request's: its `task` and its `instruction`."""
        turns = [("system", prompt)] * bool(prompt) + list(zip(self._roles, texts, strict=True))
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._has_parts else text}
            for role, text in turns
        ]
        # As in the library, a saved `task` wins over the request's.
        merged = {**variables, **self._variables, **{key: each for key, each in variables.items() if key != "task"}}
        try:
            rendered: str = self._tokenizer.apply_chat_template(messages, tokenize=False, **merged)
        except Exception as error:  # A template can raise anything.
            raise invalid("model", f"its chat template failed: {str(error)[:200]}") from None
        return rendered

    def _shows(self, markers: Sequence[str], prompt: str, variables: Mapping[str, str]) -> bool:
        with contextlib.suppress(TrunklineError):
            rendered = self.render(_MARKERS[: len(self._roles)], prompt, variables)
            return all(marker in rendered for marker in markers)
        return False
