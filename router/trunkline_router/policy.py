"""Chooses a worker: the one with the least work to do before and for this request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

from trunkline_router.prefix_index import PrefixIndex

_TOKENS_PER_SEQUENCE = 64  # What sharing a batch with one more answer is taken to cost, in prompt tokens.


@dataclass(eq=False)
class WorkerView:
    """Load is booked at the moment of choice, long before the worker could report it."""

    boot_id: str
    max_num_seqs: int
    index: PrefixIndex = field(default_factory=PrefixIndex)
    booked_sequences: int = 0
    booked_prefill_tokens: int = 0
    reported_sequences: int = 0  # Other routers' included.

    @property
    def free_slots(self) -> int:
        return max(0, self.max_num_seqs - self.booked_sequences)

    def has_room(self, num_sequences: int) -> bool:
        return num_sequences <= self.free_slots or self.booked_sequences == 0


def choose(
    views: Sequence[WorkerView], hashes: Sequence[bytes], num_tokens: int, page_size: int
) -> tuple[WorkerView, int]:
    """Returns the worker, and how many of the prompt's tokens it will have to compute."""

    def uncached(view: WorkerView) -> int:
        return num_tokens - view.index.match(hashes) * page_size

    def cost(view: WorkerView) -> tuple[int, bytes]:
        sequences = max(view.booked_sequences, view.reported_sequences)
        # Ties go by a hash of the first page, so that separate routers send a new prefix to the same worker.
        tie = blake2b(b"".join(hashes[:1]) + view.boot_id.encode(), digest_size=8).digest()
        return uncached(view) + view.booked_prefill_tokens + sequences * _TOKENS_PER_SEQUENCE, tie

    best = min(views, key=cost)
    return best, uncached(best)
