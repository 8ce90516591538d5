"""The operations around a forward pass on a GPU, and their data. Each takes a whole batch in one launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trunkline_kernels.operands import ForwardBatch, Scores

# The header of packed rules. ALLOWED is the mask's offset, or 0 if every token is allowed.
NUM_PROMPT_TOKENS, NUM_BIASES, NUM_BANS, ALLOWED, HAS_PENALTIES, REPETITION, FREQUENCY, PRESENCE = range(8)
HEADER_WORDS, BIAS_WORDS, BAN_WORDS = 8, 2, 4
_BIAS = np.dtype("i4,f4")


class Ban(NamedTuple):
    """A token that cannot be sampled at positions before `until`, if the output so far ends with `prefix`."""

    token: int
    prefix: Sequence[int] = ()
    until: int = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What changes one sequence's logits."""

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
        """The words are the header, the biases as (token, value), the bans as (token, until, prefix's offset, prefix's
        length), the prefixes' tokens, and the mask of allowed tokens.
        """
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
            np.array(list(self.biases), _BIAS).view(np.int32),
            np.array(bans + prefixes, np.int32),
            pack_masks([self.allowed_mask] if allowed else [], vocab_size),
        ]
        return np.concatenate(parts)


def pack_masks(masks: Sequence[bytes], vocab_size: int) -> NDArray[np.int32]:
    """Cut or pad each bitmask to whole words. A draft model may have more logits than its target's masks cover."""
    size = 4 * -(-vocab_size // 32)
    return np.frombuffer(b"".join(mask[:size].ljust(size, b"\0") for mask in masks), np.int32)


@dataclass(frozen=True, kw_only=True)
class RowTables:
    """What the GPU keeps for each row of the batch, all int32. The kernels in cuda/step explain them."""

    tokens: Tensor  # [rows, positions]
    last_positions: Tensor  # [rows]
    rules: Tensor  # [rows, words]
    counts: Tensor  # [rows, vocab_size]
    num_counted: Tensor  # [rows]


@dataclass(frozen=True, kw_only=True)
class LogitRows:
    """Where a step's rows of logits come from."""

    batch: ForwardBatch
    indices: Tensor  # int32 [logit rows]: the token of the batch that each follows
    firsts: Tensor  # int32 [sequences + 1]: each sequence's first row of logits, and then their number


class StepKernels(Protocol):
    def look_up_drafts(self, chunks: Tensor, batch: ForwardBatch, tables: RowTables) -> None:
        """Write decode chunks' true positions and n-gram draft tokens into the batch.

        chunks: int32 triples of a chunk's first token in the batch, its number of drafts, and whether it must move back
        to its row's last kept token.
        """

    def count_tokens(self, rows: LogitRows, tables: RowTables, restarts: Tensor) -> None:
        """Bring the token counts of sequences with penalties up to date. `restarts` says which to count afresh."""

    def edit_logits(
        self, logits: Tensor, rows: LogitRows, tables: RowTables, masks: Tensor | None, mask_indices: Tensor
    ) -> None:
        """Apply each row's rules, after `count_tokens`, and the packed grammar mask at its index, unless that is -1."""

    def append_tokens(self, sampled: Tensor, rows: LogitRows, tables: RowTables) -> None:
        """Append the sampled tokens to their rows. Those after a rejected draft token become INVALID_TOKEN instead."""

    def score(self, logits: Tensor, token_ids: Tensor, out: Scores) -> None:
        """`Kernels.score`, with the same bits in any batch. Of equally likely tokens, the lowest id comes first."""

    def copy_snapshots(self, tensors: Sequence[Tensor], states: Tensor, wanted: Tensor, *, saves: bool) -> None:
        """Copy rows of `states` to pages, or back. A state is cut into an equal number of pages of each tensor.

        tensors: int64 [pages, words] each. states: int64 [rows, words]. wanted: int32 rows of a row and its pages.
        """
