"""The sequences in the running batch, and the step that the scheduler builds from them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trunkline_worker.core.cache.kv_cache import KVCache, PageTable
from trunkline_worker.core.images.scheduling import ImageScheduler
from trunkline_worker.core.scheduling.limits import SchedulerConfig
from trunkline_worker.core.sequence import FinishReason, Sequence, SequenceOutput
from trunkline_worker.core.speculative.speculation import DraftPlanner, Speculator
from trunkline_worker.core.step import AdapterLoad, Chunk, ChunkResult, NewSequence, StepPlan
from trunkline_worker.core.totals import Totals


@dataclass(eq=False, slots=True, kw_only=True)
class RunningSequence:
    """A sequence while it has a row and KV pages.

    A sequence gets a new one each time that it is admitted. That is how the scheduler recognises, and drops, the
    results of steps that were already in flight when the sequence was preempted.
    """

    sequence: Sequence
    row: int
    table: PageTable
    num_scheduled: int  # Positions that are computed or in flight.
    num_tokens: int  # The sequence's tokens, including those that steps in flight will sample.
    adapter_slot: int = 0
    num_unverified: int = 0  # Draft tokens in flight that those two counts assume will be accepted.
    awaits_result: bool = False  # Its next chunk cannot be planned until the result of its last one is known.
    has_late_mask: bool = False  # Its last chunk had no grammar mask, so it must sample that position again.
    last_step: int = 0  # The last step in which it had a chunk.

    @property
    def is_prefilling(self) -> bool:
        return self.num_tokens - self.num_scheduled > 1

    @property
    def awaits_mask(self) -> bool:
        return self.sequence.grammar is not None and self.sequence.grammar.is_busy

    def has_work(self) -> bool:
        """Whether it has a position to compute now. The last token of an output never goes through the model."""
        sequence, position = self.sequence, self.num_scheduled
        if self.awaits_result or position >= self.num_tokens or (sequence.grammar is not None and self.awaits_mask):
            return False
        return position < sequence.max_length - 1 or position < sequence.num_prompt_tokens

    def assume_accepted(self, num_drafts: int) -> None:
        """Plan on as if these draft tokens will be accepted, so that the next chunk need not wait for the result."""
        self.num_unverified += num_drafts
        self.num_scheduled += num_drafts
        self.num_tokens += num_drafts

    def _correct(self, num_drafts: int, num_accepted: int) -> None:
        """Replace what `assume_accepted` assumed with the result."""
        self.num_unverified -= num_drafts
        self.num_scheduled -= num_drafts - num_accepted
        self.num_tokens -= num_drafts - num_accepted

    def update(self, chunk: Chunk, result: ChunkResult, cache: KVCache, totals: Totals) -> SequenceOutput | None:
        """Append a chunk's tokens and cache the pages that it filled. A partial prefill has no output."""
        sequence = self.sequence
        if result.invalid_logits:
            failed = sequence.accept(result)
            totals.invalid_logits += failed.finish is FinishReason.INVALID_LOGITS
            return failed
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += result.prompt_logprobs
        output, num_computed = None, chunk.end
        if self.has_late_mask and chunk.samples:
            self.has_late_mask = self.awaits_result = False
            self.num_tokens = len(sequence.token_ids)
            self.num_scheduled = num_computed = self.num_tokens - 1
        elif num_computed >= len(sequence.token_ids):
            output = sequence.accept(result)
            totals.generated_tokens += (count := len(output.token_ids))
            if count:
                num_computed = len(sequence.token_ids) - 1  # The KV of rejected draft tokens will be overwritten.
            if num_drafts := chunk.num_drafts:
                totals.draft_tokens += num_drafts
                totals.accepted_draft_tokens += count - 1
            if num_drafts and not chunk.tail_token_ids:
                self._correct(num_drafts, count - 1)
            elif num_drafts or num_computed == self.num_scheduled:  # No later chunk is in flight.
                self.awaits_result = False
                self.num_scheduled = num_computed
                self.num_tokens = len(sequence.token_ids)
        if num_computed > sequence.num_ever_computed:  # `max` is slower, and this runs for every token.
            sequence.num_ever_computed = num_computed
        cache.cache_pages(self.table, num_computed)
        return output

    def next_uncached_page(self, page_size: int) -> list[tuple[int, bytes]]:
        """Return the index and hash of its first full page that is not in the prefix cache yet, if it has one."""
        index = self.table.num_shared
        return [(index, page_hash) for page_hash in self.sequence.hashes(page_size)[index : index + 1]]


class PlanBuilder:
    """Collects the chunks of one step within its token budget."""

    def __init__(
        self,
        step: int,
        token_budget: int,
        limits: SchedulerConfig,
        cache: KVCache,
        waiting: Callable[[], Iterable[Sequence]],
        images: ImageScheduler,
    ) -> None:
        """An image that must be taken whole may exceed the budget, but never `limits`."""
        self.token_budget = token_budget  # What is left of it.
        self.chunks: list[tuple[RunningSequence, Chunk]] = []
        self._step = step
        self._cache = cache
        self._waiting = waiting
        self._full_budget = token_budget
        self._new_sequences: list[NewSequence] = []
        self._draft_chunks: list[tuple[int, Chunk]] = []
        self._has_grammar = False
        self._is_pipeline = limits.num_stages > 1
        self._images = images
        self._max_tokens = limits.max_num_batched_tokens

    @property
    def is_full_of_decodes(self) -> bool:
        return len(self.chunks) == self._full_budget

    def add_new_sequence(self, running: RunningSequence) -> None:
        """Tell the runner about a sequence that was just admitted, and schedule its first chunk."""
        sequence = running.sequence
        self._new_sequences.append(
            NewSequence(
                row=running.row,
                token_ids=tuple(sequence.token_ids),
                num_prompt_tokens=sequence.num_prompt_tokens,
                sampling=sequence.sampling,
                state_pages=running.table.initial_state,
                adapter_slot=running.adapter_slot,
                images=sequence.image_spans,
            )
        )
        self.add_chunk(running)

    def add_chunk(self, running: RunningSequence) -> None:
        """Schedule as many of a sequence's uncomputed tokens as the budget allows."""
        sequence = running.sequence
        start = running.num_scheduled
        end = min(running.num_tokens, start + self.token_budget)
        if running.is_prefilling:
            end = self._cache.end_of_prefill(running.table, start, end, self._waiting())
        if sequence.images and start < sequence.num_prompt_tokens:
            end = self.end_beside_images(sequence, start, end)
        if end == start:
            return
        pages, window = running.table.take_update()
        samples = end == running.num_tokens and end < sequence.max_length
        needs_mask = samples and sequence.needs_mask(end)
        num_scored = 0 if sequence.prompt_logprobs is None else max(0, min(end, sequence.num_prompt_tokens - 1) - start)
        # The first stage of a pipeline does not see what the last stage samples, so the scheduler passes it on.
        running.awaits_result = samples and self._is_pipeline
        tail_token_ids = (sequence.token_ids[-1],) if running.awaits_result else ()
        chunk = Chunk(
            row=running.row,
            start=start,
            end=end,
            pages=pages,
            samples=samples,
            num_scored=num_scored,
            tail_token_ids=tail_token_ids,
            window=window,
            # If the mask is late, the last position runs again.
            state=self._cache.plan_state(running.table, end, num_final=end - needs_mask - running.num_unverified),
            max_rejected=running.num_unverified,
        )
        self.chunks.append((running, chunk))
        self.token_budget = max(0, self.token_budget - (end - start))
        self._has_grammar |= needs_mask
        running.num_scheduled = end
        running.num_tokens += samples
        running.last_step = self._step

    def end_beside_images(self, sequence: Sequence, start: int, end: int) -> int:
        """Return where a chunk may end, which is `start` if it must wait for a later step."""
        allowed = self._images.end_of_chunk(sequence, start, end)
        if (
            allowed <= end
            or allowed - start + sum(each.end - each.start for _, each in self.chunks) <= self._max_tokens
        ):
            return allowed
        self.token_budget = 0  # Nothing more is admitted, so that the image gets its room.
        return start

    def add_decodes(self, decoding: list[RunningSequence]) -> None:
        """`add_chunk` for sequences that have one uncomputed token, as far as the budget goes.

        A full batch spends most of its scheduling time here, so the usual case skips all that it does not need.
        """
        step, is_plain = self._step, not (self._is_pipeline or self._cache.shape.state_pages)
        for running in decoding[: self.token_budget]:
            sequence, end = running.sequence, running.num_tokens
            is_usual = sequence.num_prompt_tokens < end < sequence.max_length and sequence.grammar is None
            if not (is_plain and is_usual) or running.table.changed or running.num_unverified:
                self.add_chunk(running)
                continue
            self.chunks.append((running, Chunk(running.row, end - 1, end, None, True)))
            self.token_budget -= 1
            running.num_scheduled, running.num_tokens, running.last_step = end, end + 1, step

    def remove(self, running: RunningSequence) -> None:
        """Take out a sequence that is being preempted, so that its row and pages can be used in this very step."""
        self.chunks = [entry for entry in self.chunks if entry[0] is not running]
        self.token_budget = max(0, self._full_budget - sum(chunk.end - chunk.start for _, chunk in self.chunks))
        self._new_sequences = [each for each in self._new_sequences if each.row != running.row]

    def add_drafts(self, speculator: Speculator, max_logit_rows: int) -> None:
        """Extend decode chunks with draft tokens, using only the budget, logits and pages that are left over."""

        def looks_up(running: RunningSequence) -> bool:
            """A grammar's masks depend on the draft tokens, so the host must know those."""
            return speculator.runner_looks_up and running.sequence.grammar is None

        # The host's drafts continue from the last token, so a sequence whose last token is in flight gets none.
        decoding = [
            running.sequence
            for running, chunk in self.chunks
            if chunk.samples
            and chunk.start + 1 == chunk.end
            and (chunk.end == len(running.sequence.token_ids) or looks_up(running))
        ]
        proposed = speculator.propose(
            decoding,
            num_tokens=sum(chunk.end - chunk.start for _, chunk in self.chunks),
            max_drafts=min(self.token_budget, max_logit_rows - len(self.chunks)),
        )
        for index, (running, chunk) in enumerate(self.chunks):
            on_host = not looks_up(running)
            running.awaits_result |= on_host and chunk.samples and speculator.is_active
            if not (drafts := proposed.get(running.sequence.id)):
                continue
            drafts = drafts[: min(running.table.max_end, running.sequence.max_length - 1) - chunk.end]
            if not drafts or not self._cache.grow(running.table, chunk.end + len(drafts)):
                continue
            if speculator.planner and not on_host and not self._add_draft_chunk(speculator.planner, index, len(drafts)):
                continue
            pages, window = running.table.take_update()
            extended = chunk._replace(
                end=chunk.end + len(drafts),
                pages=pages or chunk.pages,
                window=window or chunk.window,
                tail_token_ids=(*chunk.tail_token_ids, *drafts) if on_host else (),
                num_drafts=len(drafts),
            )
            self.chunks[index] = running, extended
            self._has_grammar |= running.sequence.needs_mask(extended.end)
            if not on_host:  # Only their number is used: the runner has later tokens to draft from.
                running.assume_accepted(len(drafts))

    def build(self, adapter_loads: tuple[AdapterLoad, ...]) -> StepPlan:
        chunks = tuple([chunk for _, chunk in self.chunks])
        new_sequences, draft_chunks = tuple(self._new_sequences), tuple(self._draft_chunks)
        with_images = [(running.sequence, chunk) for running, chunk in self.chunks if running.sequence.images]
        embeddings = tuple(each for entry in with_images for each in self._images.embeddings(*entry))
        return StepPlan(new_sequences, chunks, self._has_grammar, draft_chunks, adapter_loads, embeddings)

    def _add_draft_chunk(self, planner: DraftPlanner, index: int, num_drafts: int) -> bool:
        """Have the draft model catch up with a chunk. False if it has no room, or needs more steps for that."""
        running, chunk = self.chunks[index]
        num_planned_tokens = sum(each.end - each.start for _, each in self._draft_chunks)
        if (planned := planner.plan(running.sequence, chunk, num_drafts, num_planned_tokens)) is None:
            return False
        self._draft_chunks.append((index, planned))
        return planned.samples
