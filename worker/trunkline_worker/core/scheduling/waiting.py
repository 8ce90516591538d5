"""One tenant's queue of waiting sequences, and the order in which the scheduler tries to admit them."""

from bisect import bisect_left, insort
from collections.abc import Callable

from trunkline_worker.core.sequence import Sequence

_LOOKAHEAD = 64  # A step considers only this many sequences, so that its cost does not grow with the queue.
_MAX_OVERTAKES = 8


def arrival_order(sequence: Sequence) -> tuple[int, int]:
    return sequence.arrival_step, sequence.id


def _priority_order(sequence: Sequence) -> tuple[int, int, int]:
    return sequence.priority, sequence.arrival_step, sequence.id


class WaitingQueue:
    """Orders sequences by priority, then by age. Each page of cached prefix counts as one more step of age.

    Once higher-priority sequences have overtaken the oldest one a few times, it goes first, so that none starves.
    """

    def __init__(self, page_size: int) -> None:
        self.num_tokens = 0
        self.num_pages = 0
        self._page_size = page_size
        self._by_id: dict[int, Sequence] = {}
        self._by_arrival: list[Sequence] = []
        self._by_priority: list[Sequence] = []
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._by_id)

    @property
    def oldest(self) -> Sequence:
        return self._by_arrival[0]

    def add(self, sequence: Sequence) -> None:
        self._by_id[sequence.id] = sequence
        insort(self._by_arrival, sequence, key=arrival_order)
        insort(self._by_priority, sequence, key=_priority_order)
        self._update_totals(sequence, 1)

    def remove(self, sequence_id: int) -> Sequence | None:
        if sequence := self._by_id.pop(sequence_id, None):
            del self._by_arrival[bisect_left(self._by_arrival, arrival_order(sequence), key=arrival_order)]
            del self._by_priority[bisect_left(self._by_priority, _priority_order(sequence), key=_priority_order)]
            self._update_totals(sequence, -1)
        return sequence

    def admit(self, sequence: Sequence) -> None:
        """Remove a sequence that starts running, and count it if its priority let it overtake the oldest."""
        oldest = self.oldest
        if sequence is oldest:
            self._overtakes = 0
        elif sequence.priority < oldest.priority:
            self._overtakes += 1
        self.remove(sequence.id)

    def ranked(self, count_cached_pages: Callable[[Sequence], int]) -> list[Sequence]:
        """Return the next candidates for admission, in order, after updating their `num_matched_pages`."""
        overdue = self._by_arrival[:1] if self._overtakes >= _MAX_OVERTAKES else []
        others = [sequence for sequence in self._by_priority[:_LOOKAHEAD] if sequence not in overdue]
        for sequence in (*overdue, *others):
            sequence.num_matched_pages = count_cached_pages(sequence)
        return overdue + sorted(others, key=lambda each: (each.priority, each.arrival_step - each.num_matched_pages))

    def estimate_uncached_tokens(self) -> int:
        """Estimate the tokens that need prefill, from each sequence's last prefix cache lookup."""
        matched_pages = sum(sequence.num_matched_pages for sequence in self._by_priority[:_LOOKAHEAD])
        return self.num_tokens - matched_pages * self._page_size

    def _update_totals(self, sequence: Sequence, sign: int) -> None:
        self.num_tokens += sign * len(sequence.token_ids)
        self.num_pages += sign * -(-len(sequence.token_ids) // self._page_size)
