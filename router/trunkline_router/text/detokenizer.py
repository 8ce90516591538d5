"""Turns one choice's tokens into text as they arrive."""

import codecs
from collections.abc import Sequence

from trunkline_router.text.pieces import Pieces

_MAX_INCOMPLETE_BYTES = 3


class Detokenizer:
    """Holds back the bytes of an incomplete character, and text that may turn out to begin a stop string."""

    def __init__(self, pieces: Pieces, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._pieces = pieces
        self._stops = stops
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        tail = b""
        for token_id in reversed(prompt):
            if len(tail := pieces.shown(token_id) + tail) >= _MAX_INCOMPLETE_BYTES:
                break
        self._decoder.decode(tail)  # The prompt may end inside a character.
        self._strip_space = pieces.strips_first_space and not tail

    def push(self, token_id: int) -> str:
        piece = self._pieces.shown(token_id)
        if self._strip_space and piece:
            piece, self._strip_space = piece.removeprefix(b" "), False
        text = self._decoder.decode(piece)
        return self._release(text) if self._stops else text

    def flush(self) -> str:
        if self.stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True))
        text, self._held = text + self._held, ""
        return text

    def _release(self, new: str) -> str:
        text = self._held + new
        # The stop that is completed first wins, so that the cut does not depend on where tokens begin.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        cut = min((_first_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]


def _first_partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
