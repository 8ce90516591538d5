"""Continuous batching with chunked prefill, under one token budget per step.

The engine calls `schedule` to plan a step, runs the plan, and passes the result to `update`. There are no separate
prefill and decode phases: a step computes whichever tokens are still uncomputed, for running sequences first and then
for waiting ones. KV pages are allocated on demand. When they run out, a sequence is preempted, and it later recomputes
whatever the prefix cache has evicted. Batch-priority sequences use only the capacity that interactive ones leave, and
within each of the two pools, tenants share it as `pool.py` describes.
"""

from collections import deque
from collections.abc import Container, Iterator
from itertools import chain
from operator import attrgetter

from trunkline_protos.load import Load
from trunkline_worker.core.cache.kv_cache import KVCache
from trunkline_worker.core.images.scheduling import ImageScheduler
from trunkline_worker.core.masks import ComputeMasks, compute_inline
from trunkline_worker.core.scheduling.adapter_slots import AdapterSlots
from trunkline_worker.core.scheduling.limits import SchedulerConfig as SchedulerConfig
from trunkline_worker.core.scheduling.load import summarize_load, with_images
from trunkline_worker.core.scheduling.pacing import PrefillLimiter
from trunkline_worker.core.scheduling.plan_masks import collect_masks
from trunkline_worker.core.scheduling.pool import Pool
from trunkline_worker.core.scheduling.running import PlanBuilder, RunningSequence
from trunkline_worker.core.sequence import Sequence, SequenceOutput
from trunkline_worker.core.speculative.speculation import Speculator
from trunkline_worker.core.step import Chunk, Masks, StepPlan, StepResult
from trunkline_worker.core.totals import Totals


class Scheduler:
    """Decides which tokens each step computes. Every unfinished sequence is waiting, running or paused."""

    def __init__(self, config: SchedulerConfig, cache: KVCache) -> None:
        self.config = config
        self.cache = cache
        self.totals = Totals()
        self.adapters = AdapterSlots(0)
        self.images = ImageScheduler()
        self.running: dict[int, RunningSequence] = {}
        self.paused: dict[int, Sequence] = {}
        self.speculator: Speculator | None = None
        self.prefill_limiter: PrefillLimiter | None = None
        self.compute_masks: ComputeMasks = compute_inline
        self.added_ids: list[int] = []  # The engine takes these two lists after each step.
        self.admitted_ids: list[int] = []
        self._interactive, self._batch = Pool(cache.page_size), Pool(cache.page_size)
        self._free_rows = list(range(config.max_num_seqs, 0, -1))  # Row 0 is reserved for padding.
        self._in_flight: deque[list[tuple[RunningSequence, Chunk]]] = deque()
        self._step = 0

    @property
    def num_waiting(self) -> int:
        return len(self._interactive.waiting) + len(self._batch.waiting) + len(self.images.parked)

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > (capacity := self.cache.max_length):
            raise ValueError(f"a sequence of {sequence.max_length} tokens can never fit a KV cache of {capacity}")
        sequence.arrival_step, sequence.adapter = self._step, sequence.adapter or self.adapters.default
        self.added_ids.append(sequence.id)
        self._pool_of(sequence).enqueue(sequence)

    def cancel(self, sequence_id: int) -> None:
        if (sequence := self._remove(sequence_id)) and sequence.grammar is not None:
            sequence.grammar.close()

    def pause(self, sequence_id: int) -> None:
        """Release a sequence's row and pages, and do not schedule it until `resume`."""
        if sequence := self._remove(sequence_id):
            self.paused[sequence_id] = sequence

    def resume(self, sequence_id: int) -> None:
        if sequence := self.paused.pop(sequence_id, None):
            self._pool_of(sequence).enqueue(sequence)

    def schedule(self) -> StepPlan | None:
        """Plan a step, or return None if nothing can run. Earlier steps may still be in flight."""
        self._step += 1
        for sequence in self.images.take_ready():
            self._pool_of(sequence).enqueue(sequence)
        budget = self._token_budget()
        for_tower = self.images.share_of(budget - len(self.running))
        plan = PlanBuilder(self._step, budget - for_tower, self.config, self.cache, self._waiting, self.images)
        may_admit = self._allocate_pages()
        # A pipeline splits the running sequences over as many steps as it has stages, to keep every stage busy.
        max_running = -(-len(self.running) // self.config.num_stages)
        # Whoever has waited longest goes first, so that none starves when a step cannot take them all.
        ready = sorted([each for each in self.running.values() if each.has_work()], key=attrgetter("last_step"))
        interactive = [each for each in ready if not each.sequence.is_batch][:max_running]
        may_admit = self._schedule_pool(plan, self._interactive, interactive, may_admit)
        batch = [each for each in ready if each.sequence.is_batch and self._is_running(each)]
        self._schedule_pool(plan, self._batch, batch[: max_running - len(interactive)], may_admit)
        self.images.allow(for_tower + plan.token_budget)
        if not plan.chunks:
            return None
        if self.speculator is not None:
            plan.add_drafts(self.speculator, self.config.max_logit_rows)
        self._in_flight.append(plan.chunks)
        return plan.build(self.adapters.take_loads())

    def grammar_masks(self) -> Masks:
        """Get the masks for the newest plan. Its sequences must have received all their earlier tokens."""
        chunks = (entry for entry in self._in_flight[-1] if self._is_running(entry[0]))
        return collect_masks(chunks, self.compute_masks, self.totals)

    def update(self, result: StepResult) -> list[SequenceOutput]:
        """Apply the result of the oldest plan in flight, and release the sequences that it finished."""
        outputs, current = [], set(self.running.values())
        learner = self.speculator if self.speculator and self.speculator.planner else None
        for (running, chunk), chunk_result in zip(self._in_flight.popleft(), result.chunks, strict=True):
            if running in current and (output := running.update(chunk, chunk_result, self.cache, self.totals)):
                outputs.append(output)
                if learner and chunk.num_drafts and not chunk.tail_token_ids:
                    learner.observe_verdicts(running.sequence, chunk.num_drafts, len(chunk_result.token_ids) - 1)
                if output.finish is not None:
                    self._release(running)
        return outputs

    def load(self) -> Load:
        """Summarise the queues and the KV cache, for the routers' load balancing."""
        load = summarize_load(self.cache, self.running.values(), self._interactive, self._batch, len(self.paused))
        return with_images(load, self.images, self.cache)

    def _token_budget(self) -> int:
        """Return `max_num_batched_tokens`, or less if prefill would slow the decoding sequences past `--itl-p95`."""
        budget = self.config.max_num_batched_tokens
        if self.prefill_limiter is None:
            return budget
        running = self.running.values()
        decode_lengths = [each.num_tokens for each in running if not each.is_prefilling]
        prefill_positions = [each.num_scheduled for each in running if each.is_prefilling]
        num_decoding = len(decode_lengths)
        if not 0 < num_decoding < budget or not (prefill_positions or self.num_waiting):
            return budget
        return num_decoding + self.prefill_limiter.prefill_budget(
            num_decoding=num_decoding,
            context_tokens=sum(decode_lengths),
            position=max(prefill_positions, default=0),
            limit=budget - num_decoding,
        )

    def _allocate_pages(self) -> bool:
        """Give each running sequence KV space for its next token. False if an interactive sequence was preempted."""
        may_admit = True
        for running in [each for each in self.running.values() if each.num_tokens > each.table.num_slots]:
            while self._is_running(running) and running.has_work():
                if self.cache.grow(running.table, running.num_tokens):
                    break
                victim = (self._batch if self._batch.num_running else self._interactive).victim()
                self._preempt(victim)
                may_admit &= victim.sequence.is_batch
        return may_admit

    def _schedule_pool(self, plan: PlanBuilder, pool: Pool, ready: list[RunningSequence], may_admit: bool) -> bool:
        """Add a pool's decodes, then its prefills, then its waiting sequences. Returns whether more may be admitted."""
        prefills = [each for each in ready if each.is_prefilling]
        plan.add_decodes([each for each in ready if not each.is_prefilling] if prefills else ready)
        # Other tenants get every second step, so that a long prompt does not keep them out for its whole prefill.
        if may_admit and pool.waiting and prefills and prefills[0].last_step == self._step - 1:
            may_admit = self._schedule_waiting(plan, pool, skipped={each.sequence.tenant for each in prefills})
        for running in prefills:
            if plan.token_budget > 0 and self._is_running(running):
                plan.add_chunk(running)
        return may_admit and (not pool.waiting or self._schedule_waiting(plan, pool, skipped=()))

    def _schedule_waiting(self, plan: PlanBuilder, pool: Pool, skipped: Container[str]) -> bool:
        """Admit a pool's sequences, except for the `skipped` tenants. False if one lacks budget, a row or pages."""
        is_batch, page_size = pool is self._batch, self.cache.page_size
        may_preempt = pool.is_shared or (not is_batch and self._batch.num_running)
        if not may_preempt and not (plan.token_budget and self._free_rows):
            return False
        # A batch-priority sequence may stall at any time, so an interactive one never waits for its pages.
        producers = [
            each
            for each in self.running.values()
            if len(each.sequence.token_ids) >= each.table.last_node.end * page_size + page_size
            and (is_batch or not each.sequence.is_batch)
        ]
        being_computed = {page for each in producers for page in each.next_uncached_page(page_size)}
        for sequence in pool.candidates(self._count_cached_pages, skipped):
            hashes = sequence.hashes(page_size)
            lacks = range(sequence.num_matched_pages, sequence.num_reusable_pages(page_size))
            if any(index in lacks and hashes[index] == page_hash for index, page_hash in being_computed):
                continue  # Another sequence is computing the same prefix, so wait and take it from the cache.
            if sequence.adapter is not None:
                for victim in self.adapters.displaced_by(sequence, self.running.values()) if may_preempt else ():
                    self._displace(plan, pool, victim)
                if not self.adapters.may_admit(sequence, self._step):
                    continue
            while not plan.token_budget or (running := self._admit(plan, sequence)) is None:
                if self.cache.is_loading(sequence) or sequence.id in self.images.parked:
                    break  # Its prefix is on the way from a tier, or its image from the tower, so others may go first.
                if not self._make_room(plan, pool, sequence):
                    return False
            else:
                plan.add_new_sequence(running)
                being_computed.update(running.next_uncached_page(page_size))
        return True

    def _make_room(self, plan: PlanBuilder, pool: Pool, sequence: Sequence) -> bool:
        """Preempt one sequence that has less right to its place than this waiting one. False if there is none."""
        if not plan.token_budget and not plan.is_full_of_decodes:
            return False  # Prefill has taken the budget, and will soon give it back.
        takes_batch = plan.token_budget and pool is self._interactive and self._batch.num_running
        lacks_pages = bool(plan.token_budget and self._free_rows)
        if victim := self._batch.victim() if takes_batch else pool.displaced_by(sequence, lacks_pages):
            self._displace(plan, pool, victim)
        return victim is not None

    def _displace(self, plan: PlanBuilder, pool: Pool, victim: RunningSequence) -> None:
        plan.remove(victim)
        self._preempt(victim)
        self.totals.tenant_preemptions += self._pool_of(victim.sequence) is pool
        self.totals.admission_preemptions += self._pool_of(victim.sequence) is not pool

    def _count_cached_pages(self, sequence: Sequence) -> int:
        page_size = self.cache.page_size
        return self.cache.match(sequence.hashes(page_size), sequence.num_reusable_pages(page_size))

    def _admit(self, plan: PlanBuilder, sequence: Sequence) -> RunningSequence | None:
        """Give a waiting sequence a row and pages for all its tokens, or return None if it does not fit."""
        page_size, num_tokens, totals = self.cache.page_size, len(sequence.token_ids), self.totals
        hashes, limit = sequence.hashes(page_size), sequence.num_reusable_pages(page_size)
        if not self._free_rows or (table := self.cache.open(sequence, limit, num_tokens)) is None:
            return None
        num_cached = table.num_shared * page_size
        if sequence.images and not self._may_start(plan, sequence, num_cached):
            self.cache.close(table)
            return None
        if is_new := sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(num_cached, sequence.num_prompt_tokens)
            totals.prompt_tokens += sequence.num_prompt_tokens
            totals.cached_tokens += sequence.num_cached_tokens
            totals.evicted_miss_tokens += self.cache.tree.count_evicted(hashes, table.num_matched, limit) * page_size
            totals.stateless_miss_tokens += table.num_matched * page_size - num_cached
        totals.recomputed_tokens += max(0, sequence.num_ever_computed - num_cached)
        if sequence.prompt_logprobs:
            sequence.prompt_logprobs.clear()  # It was preempted during prefill, which now starts again.
        self.admitted_ids.append(sequence.id)
        running = self.running[sequence.id] = RunningSequence(
            sequence=sequence, row=self._free_rows.pop(), table=table, num_scheduled=num_cached, num_tokens=num_tokens
        )
        running.adapter_slot = self.adapters.take(sequence, totals)
        if sequence.images and totals.images:
            totals.images = self.images.admit(sequence, running, totals.images, is_new=is_new)
        self._pool_of(sequence).start(running)
        return running

    def _may_start(self, plan: PlanBuilder, sequence: Sequence, start: int) -> bool:
        """A sequence is admitted only with a first chunk. It leaves its queue if that must wait for an image."""
        if self.images.park(sequence, start):
            self.adapters.withdraw(sequence.id)
            self._pool_of(sequence).dequeue(sequence.id)
            return False
        return plan.end_beside_images(sequence, start, start + 1) > start

    def _preempt(self, victim: RunningSequence) -> None:
        self._pool_of(victim.sequence).enqueue(victim.sequence)
        self._release(victim)
        self.totals.preemptions += 1

    def _is_running(self, running: RunningSequence) -> bool:
        """False once it has been released, even if its sequence has been admitted again since."""
        return self.running.get(running.sequence.id) is running

    def _waiting(self) -> Iterator[Sequence]:
        return chain(self._interactive.waiting.values(), self._batch.waiting.values())

    def _pool_of(self, sequence: Sequence) -> Pool:
        return self._batch if sequence.is_batch else self._interactive

    def _remove(self, sequence_id: int) -> Sequence | None:
        """Take a sequence out of the scheduler, whether it is running, waiting or paused."""
        if running := self.running.get(sequence_id):
            self._release(running)
            return running.sequence
        self.adapters.withdraw(sequence_id)
        waiting = self._interactive.dequeue(sequence_id) or self._batch.dequeue(sequence_id)
        return self.images.forget(sequence_id) or waiting or self.paused.pop(sequence_id, None)

    def _release(self, running: RunningSequence) -> None:
        """Free a sequence's row and pages. Finishing, cancelling, pausing and preemption all go through here."""
        del self.running[running.sequence.id]
        self._pool_of(running.sequence).stop(running)
        self._free_rows.append(running.row)
        self.adapters.release(running)
        self.images.forget(running.sequence.id)
        self.cache.close(running.table)
        if self.speculator is not None:
            self.speculator.forget(running.sequence)
