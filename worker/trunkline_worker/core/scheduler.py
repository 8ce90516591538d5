"""Continuous batching under one token budget.

There are no prefill and decode phases. Each step closes the gap between the tokens that a sequence has and those
computed: running sequences first, then waiting ones. Pages are taken as needed; when they run out, the newest
sequence is preempted, and later recomputes whatever the cache has lost.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from trunkline_worker.core.kv_cache import KVCache, PageTable
from trunkline_worker.core.sequence import Output, Sequence
from trunkline_worker.core.step import Admission, Chunk, ChunkResult, StepPlan, StepResult

_LOOKAHEAD = 64  # Waiting sequences considered in a step, so that its cost does not grow with the queue.


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int


@dataclass(slots=True)
class Totals:
    """Since the start. A sequence's prompt counts once, however often it is preempted."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    invalid_logits: int = 0


@dataclass(eq=False, slots=True)
class _Seat:
    """One stay of a sequence in the batch. Results that arrive after it has left are dropped."""

    sequence: Sequence
    row: int
    table: PageTable
    num_scheduled: int  # Positions computed or in flight.
    num_tokens: int  # The sequence's tokens, and those being sampled for it.


class Scheduler:
    def __init__(self, config: SchedulerConfig, cache: KVCache) -> None:
        self.cache = cache
        self.totals = Totals()
        self.running: dict[int, _Seat] = {}
        self.waiting: dict[int, Sequence] = {}
        self.paused: dict[int, Sequence] = {}
        self._config = config
        self._free_rows = list(range(config.max_num_seqs, 0, -1))  # Row 0 is padding.
        self._in_flight: deque[list[tuple[_Seat, Chunk]]] = deque()
        self._step = 0

    def add(self, sequence: Sequence) -> None:
        capacity = self.cache.num_pages * self.cache.page_size
        if sequence.max_length > capacity:
            raise ValueError(f"a sequence of {sequence.max_length} tokens can never fit a pool of {capacity}")
        sequence.arrival_step = self._step
        self.waiting[sequence.id] = sequence

    def cancel(self, sequence_id: int) -> None:
        self._withdraw(sequence_id)

    def pause(self, sequence_id: int) -> None:
        if sequence := self._withdraw(sequence_id):
            self.paused[sequence_id] = sequence

    def resume(self, sequence_id: int) -> None:
        if sequence := self.paused.pop(sequence_id, None):
            self._requeue(sequence)

    def schedule(self) -> StepPlan | None:
        """Plan a step. It may be called again before `update` has that step's result."""
        self._step += 1
        budget = self._config.max_num_batched_tokens
        preemptions = self.totals.preemptions
        batch: list[tuple[_Seat, Chunk]] = []
        for seat in list(self.running.values()):
            if budget > 0 and self._is_seated(seat) and self._has_work(seat) and self._make_room(seat):
                budget -= self._take_chunk(seat, budget, batch)

        admissions = []
        if self.waiting and budget > 0 and self._free_rows and preemptions == self.totals.preemptions:
            computing = {self._page_being_computed(seat) for seat in self.running.values()}
            for sequence, first_miss in self._candidates():
                if first_miss is not None and first_miss in computing:
                    continue  # It will find that page in the cache once the other has written it.
                if budget == 0 or not self._free_rows or (admitted := self._admit(sequence)) is None:
                    break
                token_ids = tuple(sequence.token_ids)
                admissions.append(Admission(admitted.row, token_ids, sequence.num_prompt_tokens, sequence.sampling))
                budget -= self._take_chunk(admitted, budget, batch)
                computing.add(self._page_being_computed(admitted))

        if not batch:
            return None
        self._in_flight.append(batch)
        return StepPlan(tuple(admissions), tuple(chunk for _, chunk in batch))

    def update(self, result: StepResult) -> list[Output]:
        """Apply the result of the oldest plan."""
        outputs = []
        for (seat, chunk), chunk_result in zip(self._in_flight.popleft(), result.chunks, strict=True):
            if self._is_seated(seat) and (output := self._apply(seat, chunk, chunk_result)):
                outputs.append(output)
                if output.finish is not None:
                    self._release(seat)
        return outputs

    def _is_seated(self, seat: _Seat) -> bool:
        return self.running.get(seat.sequence.id) is seat

    def _has_work(self, seat: _Seat) -> bool:
        # The last token of an answer is never fed back.
        sequence = seat.sequence
        return seat.num_scheduled < min(seat.num_tokens, max(sequence.max_length - 1, sequence.num_prompt_tokens))

    def _make_room(self, seat: _Seat) -> bool:
        while not self.cache.grow(seat.table, seat.num_tokens):
            victim = next(reversed(self.running.values()))
            self._release(victim)
            self._requeue(victim.sequence)
            self.totals.preemptions += 1
            if victim is seat:
                return False
        return True

    def _take_chunk(self, seat: _Seat, budget: int, batch: list[tuple[_Seat, Chunk]]) -> int:
        sequence, table, start = seat.sequence, seat.table, seat.num_scheduled
        end = min(seat.num_tokens, start + budget)
        samples = end == seat.num_tokens and end < sequence.max_length
        num_scored = 0 if sequence.prompt_logprobs is None else max(0, min(end, sequence.num_prompt_tokens - 1) - start)
        batch.append(
            (seat, Chunk(seat.row, start, end, tuple(table.pages) if table.changed else None, samples, num_scored))
        )
        table.changed = False
        seat.num_scheduled = end
        seat.num_tokens += samples
        return end - start

    def _reusable_pages(self, sequence: Sequence) -> int:
        """The last token is always computed, for its logits; so is a whole prompt that owes logprobs."""
        return 0 if sequence.prompt_logprobs is not None else (len(sequence.token_ids) - 1) // self.cache.page_size

    def _page_being_computed(self, seat: _Seat) -> bytes | None:
        hashes = seat.sequence.hashes(self.cache.page_size)
        return hashes[seat.table.num_shared] if seat.table.num_shared < len(hashes) else None

    def _candidates(self) -> list[tuple[Sequence, bytes | None]]:
        """Waiting sequences, best first, each with the first page that it could reuse but does not find.

        A cached page is worth one step of waiting, so longer matches go first and nothing starves.
        """
        ranked = []
        for sequence in islice(self.waiting.values(), _LOOKAHEAD):
            hashes, limit = sequence.hashes(self.cache.page_size), self._reusable_pages(sequence)
            matched = self.cache.tree.match(hashes, limit)
            ranked.append((sequence.arrival_step - matched, sequence, hashes[matched] if matched < limit else None))
        return [(sequence, first_miss) for _, sequence, first_miss in sorted(ranked, key=lambda entry: entry[0])]

    def _admit(self, sequence: Sequence) -> _Seat | None:
        page_size, num_tokens = self.cache.page_size, len(sequence.token_ids)
        table = self.cache.open(sequence.hashes(page_size), self._reusable_pages(sequence), num_tokens)
        if table is None:
            return None
        num_cached = table.num_shared * page_size
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(num_cached, sequence.num_prompt_tokens)
            self.totals.prompt_tokens += sequence.num_prompt_tokens
            self.totals.cached_tokens += sequence.num_cached_tokens
        self.totals.recomputed_tokens += max(0, sequence.num_ever_computed - num_cached)
        if sequence.prompt_logprobs:
            sequence.prompt_logprobs.clear()
        del self.waiting[sequence.id]
        seat = self.running[sequence.id] = _Seat(sequence, self._free_rows.pop(), table, num_cached, num_tokens)
        return seat

    def _apply(self, seat: _Seat, chunk: Chunk, result: ChunkResult) -> Output | None:
        sequence = seat.sequence
        sequence.num_ever_computed = max(sequence.num_ever_computed, chunk.end)
        if result.invalid_logits:
            self.totals.invalid_logits += 1
            return sequence.accept(result)
        if (num_full := chunk.end // self.cache.page_size) > seat.table.num_shared:
            self.cache.publish(seat.table, sequence.hashes(self.cache.page_size), num_full)
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += result.prompt_logprobs
        if chunk.end < len(sequence.token_ids):
            return None
        output = sequence.accept(result)
        self.totals.generated_tokens += len(output.token_ids)
        return output

    def _withdraw(self, sequence_id: int) -> Sequence | None:
        if seat := self.running.get(sequence_id):
            self._release(seat)
            return seat.sequence
        return self.waiting.pop(sequence_id, None) or self.paused.pop(sequence_id, None)

    def _requeue(self, sequence: Sequence) -> None:
        self.waiting = {sequence.id: sequence, **self.waiting}

    def _release(self, seat: _Seat) -> None:
        """The one way out of the batch: finishing, cancelling, pausing and preemption all come here."""
        del self.running[seat.sequence.id]
        self._free_rows.append(seat.row)
        self.cache.close(seat.table)
