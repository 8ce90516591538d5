"""What changes one sequence's logits, packed into 32-bit words for `edit_logits`.

The words are a header, the biases as (token, value), the bans as (token, until, prefix's offset, prefix's length), the
prefixes' tokens, and the mask of allowed tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The header's words. ALLOWED is the mask's offset, or 0 if every token is allowed.
NUM_PROMPT_TOKENS, NUM_BIASES, NUM_BANS, ALLOWED, HAS_PENALTIES, REPETITION, FREQUENCY, PRESENCE = range(8)
HEADER_WORDS, BIAS_WORDS, BAN_WORDS = 8, 2, 4


class Ban(NamedTuple):
    """A token that cannot be sampled at positions before `until`, if the output so far ends with `prefix`."""

    token: int
    prefix: Sequence[int] = ()
    until: int = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Rules:
    num_prompt_tokens: int
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    biases: Sequence[tuple[int, float]] = ()  # Each token at most once.
    bans: Sequence[Ban] = ()
    allowed_mask: bytes = b""

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)

    def pack(self, vocab_size: int) -> NDArray[np.int32]:
        prefixes_start = HEADER_WORDS + BIAS_WORDS * len(self.biases) + BAN_WORDS * len(self.bans)
        bans: list[int] = []
        prefixes: list[int] = []
        for ban in self.bans:
            bans += ban.token, ban.until, prefixes_start + len(prefixes), len(ban.prefix)
            prefixes += ban.prefix
        allowed = prefixes_start + len(prefixes) if self.allowed_mask else 0
        counts = [self.num_prompt_tokens, len(self.biases), len(self.bans), allowed, self.has_penalties]
        penalties = np.array([self.repetition_penalty, self.frequency_penalty, self.presence_penalty], np.float32)
        parts = [
            np.array(counts, np.int32),
            penalties.view(np.int32),
            np.array(list(self.biases), dtype="i4,f4").view(np.int32),
            np.array(bans + prefixes, np.int32),
            pack_masks([self.allowed_mask] if allowed else [], vocab_size),
        ]
        return np.concatenate(parts)


def pack_masks(masks: Sequence[bytes], vocab_size: int) -> NDArray[np.int32]:
    """Cut or pad each bitmask to whole words. A draft model may have more logits than its target's masks cover."""
    size = 4 * -(-vocab_size // 32)
    return np.frombuffer(b"".join(mask[:size].ljust(size, b"\0") for mask in masks), np.int32)
