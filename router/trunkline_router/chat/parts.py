"""Carries a message's text parts and images to the chat template.

Until then the content is one string with marks in it, so that whatever adapts a chat's text keeps each image's place.
"""

import secrets
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.parsing import reject_unknown_fields
from trunkline_protos.v1.inference_pb2 import ChatMessage
from trunkline_router.text.control_tokens import BREAK, ControlTokens

_Json = dict[str, Any]


class ImageTokens(NamedTuple):
    """How one model spells an image in its prompt."""

    placeholder: str  # The token that the processor replaces.
    inline: str  # All that the chat template writes for an image.
    token: str  # The token whose positions take the embeddings.


class Parts:
    """The parts of one chat. Without `tokens`, each image is replaced by its fallback text."""

    def __init__(self, tokens: ImageTokens | None, control_tokens: ControlTokens) -> None:
        self._tokens, self._control_tokens = tokens, control_tokens
        self._border = f"\ufdd1{secrets.token_hex(8)}" if tokens else ""  # Random, so that no text can spell it.
        self._image = f"\ufdd2{self._border[1:]}"
        self._num_images = 0

    def content(self, index: int, message: ChatMessage) -> str:
        if not message.parts:
            return message.content
        if message.content:
            raise invalid(f"messages[{index}].parts", "cannot be combined with content")
        for place, part in enumerate(message.parts):
            reject_unknown_fields(f"messages[{index}].parts[{place}]", part)
            reject_unknown_fields(f"messages[{index}].parts[{place}]", part.image)
        if self._tokens is None:
            return "".join(part.text or part.image.fallback_text for part in message.parts)
        pieces: list[str] = []
        for is_image, run in groupby(message.parts, lambda part: part.HasField("image")):
            texts = [part.text for part in run]
            self._num_images += is_image * len(texts)
            pieces += [self._image] * len(texts) if is_image else self._safe_texts(texts)
        return self._border + self._border.join(pieces) + self._border

    def render(self, messages: list[_Json], render: Callable[[list[_Json]], str]) -> str:
        """Return the prompt, with one placeholder for each image.

        A template may drop or reject the images of some roles, such as a tool's. Those are then written as text.
        """
        if (tokens := self._tokens) is None:
            return render(messages)
        for listed_roles in ({message["role"] for message in messages}, {"user"}, set()):
            try:
                prompt = render([self._message(each, tokens, each["role"] in listed_roles) for each in messages])
            except TrunklineError as error:
                if error.__cause__ is None or not listed_roles:  # With no cause, it is one of our limits.
                    raise
                continue
            if (count := prompt.count(tokens.placeholder)) == self._num_images:
                return prompt
        raise invalid("messages", f"the chat has {self._num_images} images, but its template writes {count}")

    def _safe_texts(self, texts: list[str]) -> list[str]:
        """Neighboring parts that spell a control token between them become one, in which it is then escaped."""
        joined = "".join(texts), "".join(text.strip() for text in texts)
        return [joined[0]] if len(texts) > 1 and any(map(self._control_tokens.all.search, joined)) else texts

    def _message(self, message: _Json, tokens: ImageTokens, as_list: bool) -> _Json:
        if not (content := message["content"]):
            return message
        for token in {tokens.placeholder, tokens.token}:  # A system message may have other control tokens.
            content = content.replace(token, token[0] + BREAK + token[1:])
        if as_list and self._border in content:
            return message | {"content": list(self._listed(content))}
        return message | {"content": content.replace(self._image, tokens.inline).replace(self._border, "")}

    def _listed(self, content: str) -> Iterator[_Json]:
        for piece in filter(None, content.split(self._border)):
            yield {"type": "image"} if piece == self._image else {"type": "text", "text": piece}
