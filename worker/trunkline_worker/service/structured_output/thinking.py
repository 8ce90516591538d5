"""Enforces a thinking budget: once it is spent, the only tokens allowed are those that close the reasoning.

What is allowed depends only on the output so far, so preemption, draft tokens and failover do not change it. The output
is matched as text, because a model can spell a marker with several tokens, and in more than one way.
"""

import codecs
import sys

from llguidance import LLTokenizer

from trunkline_protos.v1.worker_pb2 import ThinkingBudget

_MAX_CONTINUATION_BYTES = 3  # In one UTF-8 character.


class ThinkingLimit:
    """The budget of one sequence. By itself, it implements the core's `Grammar` protocol."""

    failed = is_busy = False

    def __init__(self, budget: ThinkingBudget, vocabulary: LLTokenizer, num_prompt_tokens: int) -> None:
        self.masks_from = num_prompt_tokens + budget.close_at
        self._vocabulary = vocabulary
        self._start, self._end = budget.start.encode(), budget.end.encode()
        self._is_open, self._may_reopen = budget.is_open, budget.may_reopen
        # Each way to be partway through a closing, longest first: its text so far, and the token that follows.
        closings = [list(each.token_ids) for each in budget.closings]
        steps = ((vocabulary.decode_bytes(each[:at]), token) for each in closings for at, token in enumerate(each))
        self._steps = sorted(steps, key=lambda step: -len(step[0]))
        self._any_token = b"\xff" * -(-vocabulary.vocab_size // 8)
        self._text, self._num_read = b"", num_prompt_tokens
        self._length = num_prompt_tokens  # At the last call to `restrict`.

    def mask(self, token_ids: list[int]) -> bytes:
        return self.restrict(token_ids, self._any_token)

    def masks_after(self, drafts: tuple[int, ...]) -> list[bytes]:
        return self.restrict_after(drafts, [self._any_token] * len(drafts))

    def close(self) -> None:
        """No work is ever queued."""

    def restrict(self, token_ids: list[int], mask: bytes) -> bytes:
        """Return the part of `mask` that may follow `token_ids`."""
        self._length = len(token_ids)
        if self._length < self.masks_from:
            return mask
        self._text += self._vocabulary.decode_bytes(token_ids[self._num_read :])
        self._num_read = self._length
        if self._is_over(self._text):
            self.masks_from, self._text = sys.maxsize, b""
            return mask
        return self._restricted(mask, self._text, self._length)

    def restrict_after(self, drafts: tuple[int, ...], masks: list[bytes]) -> list[bytes]:
        """Restrict the mask after each draft token, continuing from the last call to `restrict`."""
        if self._length < self.masks_from:  # The output has not been read, so the drafts stop where the budget does.
            return masks[: self.masks_from - self._length - 1]
        texts = (self._text + self._vocabulary.decode_bytes(list(drafts[: at + 1])) for at in range(len(masks)))
        return [self._restricted(masks[at], text, self._length + at + 1) for at, text in enumerate(texts)]

    def _is_over(self, text: bytes) -> bool:
        """Whether the reasoning has ended for good, or the output began without any."""
        if self._may_reopen:
            return False
        head = text.lstrip()[: len(self._start)]
        return self._end in text or not (self._is_open or self._start.startswith(head))

    def _is_reasoning(self, text: bytes) -> bool:
        start, end = text.rfind(self._start), text.rfind(self._end)
        return self._is_open if start == end == -1 else start > end

    def _restricted(self, mask: bytes, text: bytes, length: int) -> bytes:
        written = next(part for part, _ in self._steps if text.endswith(part))
        # A part of the end marker counts only inside the reasoning, but Harmony's closing goes on after that marker.
        is_closing = self._is_reasoning(text) or written.startswith(self._end)
        if self._is_over(text) or not is_closing:
            return mask
        if length < self.masks_from + _MAX_CONTINUATION_BYTES and _ends_inside_character(text):
            return mask
        wanted = sum({1 << token for part, token in self._steps if part == written})
        allowed = wanted & int.from_bytes(mask, "little")
        # A grammar allows no marker inside a character, so then the closing waits.
        return allowed.to_bytes(len(mask), "little") if allowed else mask


def _ends_inside_character(text: bytes) -> bool:
    tail = text[-_MAX_CONTINUATION_BYTES:]
    _, num_decoded = codecs.utf_8_decode(tail, "ignore", False)
    return num_decoded < len(tail)
