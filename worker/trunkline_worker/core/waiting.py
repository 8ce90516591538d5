"""The order in which waiting sequences are offered a place."""

from bisect import bisect_left, insort
from collections.abc import Callable

from trunkline_worker.core.sequence import Sequence

_LOOKAHEAD = 64  # Sequences considered in a step, so that its cost does not grow with the queue.
_MAX_OVERTAKES = 8


def arrival_order(sequence: Sequence) -> tuple[int, int]:
    return sequence.arrival_step, sequence.id


def _priority_order(sequence: Sequence) -> tuple[int, int, int]:
    return sequence.priority, sequence.arrival_step, sequence.id


class WaitingQueue:
    """By priority, then by age and length of cached prefix: a page is worth a step of waiting.

    Once better priorities have overtaken the oldest sequence a few times, it goes first, so nothing starves.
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

    def add(self, sequence: Sequence) -> None:
        self._by_id[sequence.id] = sequence
        insort(self._by_arrival, sequence, key=arrival_order)
        insort(self._by_priority, sequence, key=_priority_order)
        self._count(sequence, 1)

    def remove(self, sequence_id: int) -> Sequence | None:
        if sequence := self._by_id.pop(sequence_id, None):
            del self._by_arrival[bisect_left(self._by_arrival, arrival_order(sequence), key=arrival_order)]
            del self._by_priority[bisect_left(self._by_priority, _priority_order(sequence), key=_priority_order)]
            self._count(sequence, -1)
        return sequence

    def admit(self, sequence: Sequence) -> None:
        oldest = self._by_arrival[0]
        self._overtakes = 0 if sequence is oldest else self._overtakes + (sequence.priority < oldest.priority)
        self.remove(sequence.id)

    def ranked(self, match: Callable[[Sequence], int]) -> list[Sequence]:
        """The first few, best first, with `num_matched_pages` brought up to date."""
        overdue = self._by_arrival[:1] if self._overtakes >= _MAX_OVERTAKES else []
        others = [sequence for sequence in self._by_priority[:_LOOKAHEAD] if sequence not in overdue]
        for sequence in (*overdue, *others):
            sequence.num_matched_pages = match(sequence)
        return overdue + sorted(others, key=lambda each: (each.priority, each.arrival_step - each.num_matched_pages))

    def estimate_uncached_tokens(self) -> int:
        matched_pages = sum(sequence.num_matched_pages for sequence in self._by_priority[:_LOOKAHEAD])
        return self.num_tokens - matched_pages * self._page_size

    def _count(self, sequence: Sequence, sign: int) -> None:
        self.num_tokens += sign * len(sequence.token_ids)
        self.num_pages += sign * -(-len(sequence.token_ids) // self._page_size)
