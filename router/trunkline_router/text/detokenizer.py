"""Incremental detokenization of one choice, with stop strings."""

from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from trunkline_router.text.pieces import Pieces

_MAX_INCOMPLETE_BYTES = 3


@dataclass(frozen=True, kw_only=True)
class DetokenizerOptions:
    """What to leave out of the text, and where to stop."""

    hidden: frozenset[int] | set[int]  # Token ids that are left out of the text.
    stops: Sequence[str] = ()
    include_stop: bool = False
    min_tokens: int = 0  # Stop strings are ignored until the choice has more than this many tokens.


def prompt_tail(pieces: Pieces, prompt: Sequence[int]) -> list[int]:
    """Return the last tokens of the prompt that have text, which are all that a `Detokenizer` needs of it."""
    return list(islice(filter(pieces.visible, reversed(prompt)), _MAX_INCOMPLETE_BYTES))[::-1]


class Detokenizer:
    """Turns tokens into text.

    It holds back an incomplete character, and text that may be the start of a stop string.
    """

    def __init__(self, pieces: Pieces, prompt: Sequence[int], options: DetokenizerOptions) -> None:
        self.stopped = False
        self.stop_string = ""
        self._pieces = pieces
        self._stops = sorted(options.stops)
        self._stop_initials = {stop[0] for stop in options.stops}
        self._options = options
        self._num_tokens = 0
        self._held = ""
        tail = b""
        for token_id in reversed(prompt):
            if len(tail := pieces.visible(token_id) + tail) >= _MAX_INCOMPLETE_BYTES:
                break
        self._incomplete = tail[utf_8_decode(tail, "replace")[1] :]  # The first bytes of a character.
        self._is_inside_prompt_character = bool(self._incomplete)
        self._strip_space = pieces.strips_first_space and not tail

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that is now safe to send."""
        self._num_tokens += 1
        piece = b"" if token_id in self._options.hidden else self._pieces.raw(token_id)
        if self._strip_space and piece:
            piece, self._strip_space = piece.removeprefix(b" "), False
        data = self._incomplete + piece
        text, num_decoded = utf_8_decode(data, "replace")
        self._incomplete = data[num_decoded:]
        if self._held or self._is_inside_prompt_character or (self._stops and not self._stop_initials.isdisjoint(text)):
            return self._release(text)
        return text

    def flush(self) -> str:
        """Return the text that is still held back, at the end of the choice."""
        if self.stopped:
            return ""
        text, self._incomplete = self._release(self._incomplete.decode(errors="replace")), b""
        text, self._held = text + self._held, ""
        return text

    def _release(self, new: str) -> str:
        if self._is_inside_prompt_character and new:
            # The prompt ended inside a character. If the output does not complete it, drop the replacement character.
            new, self._is_inside_prompt_character = new.removeprefix("\ufffd"), False
        if not self._stops:
            return new
        text, num_held = self._held + new, len(self._held)
        starts = ((text.find(stop, max(0, num_held - len(stop) + 1)), len(stop)) for stop in self._stops)
        # The stop that is completed first wins, so that the cut does not depend on where tokens begin.
        matches = [(start + length, start) for start, length in starts if start >= 0]
        if matches and self._num_tokens > self._options.min_tokens:
            self.stopped, self._held = True, ""
            end, start = min(matches)
            self.stop_string = text[start:end]
            return text[: end if self._options.include_stop else start]
        # Each iteration releases a character, so the total work does not grow with the amount held back.
        cut = 0
        while not self._begins_a_stop(text[cut:]):
            cut += 1
        self._held = text[cut:]
        return text[:cut]

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
