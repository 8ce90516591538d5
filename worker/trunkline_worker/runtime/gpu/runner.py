"""Runs step plans on a GPU. `launch` only queues work, so the next step is planned and queued while this one runs."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline_kernels.driver import Gpu
from trunkline_kernels.operands import ForwardBatch, Scores
from trunkline_kernels.step import StepKernels
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.core.step import (
    Chunk,
    ChunkResult,
    Logprob,
    Masks,
    NewSequence,
    StepPlan,
    StepResult,
    verify_drafts,
)
from trunkline_worker.models.decoder import Decoder, Workspace
from trunkline_worker.runtime.gpu.drafting import Complete, DraftLoop
from trunkline_worker.runtime.gpu.inputs import Columns, GpuInputs
from trunkline_worker.runtime.gpu.sampler import BatchedSampler
from trunkline_worker.runtime.gpu.staging import Staging
from trunkline_worker.runtime.gpu.tables import Integers, ranges
from trunkline_worker.runtime.images.inputs import ImageInputs
from trunkline_worker.runtime.kv_pool import KVPool
from trunkline_worker.runtime.lora.slots import update_slots
from trunkline_worker.runtime.sampler import Sampler, compute_ranks, compute_scores, read_scores
from trunkline_worker.runtime.snapshots import restore_states, save_states

_SCORED_PER_SLICE = 256
_PADDING = Chunk(row=0, start=0, end=1, pages=None, samples=False)

_Scoring = Callable[[], list[Logprob]]  # Reads downloaded scores, once their step has been waited for.


@dataclass(frozen=True, kw_only=True)
class _Step:
    """A forward pass that is queued on the GPU."""

    plan: StepPlan
    columns: Columns
    batch: ForwardBatch
    ends: Integers  # Where each of the plan's chunks ends in the batch.


@dataclass(frozen=True, kw_only=True)
class _Launched:
    """A whole step that is queued on the GPU. Its downloads may be read only after `wait`."""

    step: _Step
    hidden_sums: Tensor | None  # For each token of the batch.
    prompt_scores: list[_Scoring]  # For all the chunks' scored positions, in order.
    tokens: Tensor | None  # For each sampled position.
    scores: _Scoring | None  # The same, if any sequence wants logprobs.
    wants_logprobs: NDArray[np.bool_]  # For each chunk.
    wait: Callable[[], None]


class GpuRunner:
    depth = 2

    def __init__(
        self,
        gpu: Gpu,
        model: Decoder,
        kv_pool: KVPool,
        limits: SchedulerConfig,
        max_model_len: int,
        *,
        step_kernels: StepKernels | None = None,
        is_invariant: bool = False,
    ) -> None:
        """Without `step_kernels`, torch edits logits and copies snapshots, one sequence at a time."""
        self._gpu = gpu
        self._model = model
        self._kv_pool = kv_pool
        self._step_kernels = step_kernels
        self._staging = Staging(gpu, self.depth)
        self._inputs = GpuInputs(self._staging, gpu.device, kv_pool.layout, limits, max_model_len)
        self._images = ImageInputs(model, limits.max_num_batched_tokens, self._staging.fill)
        self._space = Workspace(model, limits.max_num_batched_tokens)
        tables, token_table = self._inputs.page_tables, self._inputs.token_table
        self._forward = partial(model.forward, caches=kv_pool.caches, space=self._space, page_tables=tables)
        self._torch_sampler = Sampler(model.kernels, token_table, self._staging.upload)
        self._sampler: BatchedSampler | None = None
        if step_kernels is not None and model.head is not None:
            vocab_size = model.config.vocab_size
            self._sampler = BatchedSampler(model.kernels, step_kernels, self._staging, token_table, vocab_size)
        self._score_kernel = step_kernels.score if step_kernels and is_invariant else model.kernels.score
        self._draft_loop: DraftLoop | None = None
        self._graphs: dict[int, Callable[[], None]] = {}
        self._buckets: list[int] = []
        self._rows: dict[int, NewSequence] = {}
        self._num_top = np.full(limits.max_num_seqs + 1, -1)  # Each row's `logprobs`, or -1 for None.
        self._newest: _Step | None = None
        self._launched: deque[_Launched] = deque()

    def capture(self, buckets: Sequence[int]) -> None:
        """Capture a CUDA graph for each number of tokens. The largest goes first, so that the rest reuse its memory."""
        for size in sorted(buckets, reverse=True):
            self._staging.begin_step()
            self._inputs.update_rows(StepPlan((), (_PADDING,)))
            batch, _ = self._inputs.load(Columns.of([_PADDING]), np.arange(1), size)
            batch = self._images.extend(batch, has_images=False)
            self._graphs[size] = self._model.kernels.record(partial(self._forward, batch))
            self._gpu.mark()()
        self._buckets = sorted(self._graphs)

    def draft_with(self, draft: "GpuRunner") -> None:
        """Run the plans' `draft_chunks` on another model's runner, which must be on the same GPU."""
        assert self._sampler is not None
        self._draft_loop = DraftLoop(
            run_draft_model=draft._queue_logits,
            draft_staging=draft._staging,
            draft_vocab_size=draft._model.config.vocab_size,
            sampler=self._sampler,
            staging=self._staging,
            token_table=self._inputs.token_table,
            vocab_size=self._model.config.vocab_size,
        )

    def launch(self, plan: StepPlan) -> None:
        if len(self._launched) == self.depth:
            raise RuntimeError("every staging buffer is in use; wait for a step first")
        self._staging.begin_step()
        for sequence in plan.new_sequences:
            self._rows[sequence.row] = sequence
            self._num_top[sequence.row] = -1 if sequence.sampling.logprobs is None else sequence.sampling.logprobs
        self._inputs.update_rows(plan)
        if self._model.adapters is not None:
            update_slots(self._model.adapters, plan, self._staging.fill)
        self._copy_snapshots(plan, saves=False)
        self._newest = self._run_forward(plan, partial(self._complete_batch, plan))
        self._copy_snapshots(plan, saves=True)
        if not plan.has_grammar:
            self.sample_tokens({})

    def sample_tokens(self, masks: Masks) -> None:
        step = self._newest
        assert step is not None
        hidden_sums, prompt_scores = self._sum_hidden(step), self._score_prompts(step)
        tokens, scores = self._sample(step, masks) if step.columns.num_sampled.any() else (None, None)
        self._launched.append(
            _Launched(
                step=step,
                hidden_sums=hidden_sums,
                prompt_scores=prompt_scores,
                tokens=tokens,
                scores=scores,
                wants_logprobs=self._num_top[step.columns.rows] >= 0,
                wait=self._gpu.mark(),
            )
        )

    def wait(self) -> StepResult:
        launched = self._launched.popleft()
        launched.wait()
        tokens = np.zeros(0, np.int32) if launched.tokens is None else launched.tokens.numpy()
        logprobs = launched.scores() if launched.scores else []
        prompt_scores = (entry for read in launched.prompt_scores for entry in read())
        nan_rows, counts = _find_nan_rows(launched.step, launched.hidden_sums), launched.step.columns.num_sampled
        firsts = counts.cumsum() - counts
        first_tokens = np.append(tokens, -1)[firsts]
        # Nearly every chunk has one valid token and nothing else, so only the others are looked at one by one.
        results = list(map(ChunkResult, zip(first_tokens.tolist())))
        has_more = (counts != 1) | (first_tokens < 0) | launched.wants_logprobs
        for index in np.flatnonzero(has_more | bool(launched.prompt_scores or nan_rows)).tolist():
            chunk, own = launched.step.plan.chunks[index], slice(firsts[index], firsts[index] + counts[index])
            wanted = logprobs[own] if launched.wants_logprobs[index] else ()
            scored = tuple(islice(prompt_scores, chunk.num_scored))
            results[index] = verify_drafts(chunk, tokens[own].tolist(), wanted, scored, chunk.row in nan_rows)
        return StepResult(tuple(results))

    def final_states(self, rows: Sequence[int]) -> Tensor:
        """The hidden state of each row's last token in the newest plan. Call it with no step in flight."""
        assert self._newest is not None
        ends = dict(zip(self._newest.columns.rows.tolist(), self._newest.ends.tolist(), strict=True))
        return self._space.hidden[[ends[row] - 1 for row in rows]]

    def _run_forward(self, plan: StepPlan, complete: Complete) -> _Step:
        columns = Columns.of(plan.chunks)
        index = bisect_left(self._buckets, int(columns.sizes.sum()))
        # The graphs have no image work, so that text does not pay for it.
        bucket = self._buckets[index] if index < len(self._buckets) and not plan.image_embeddings else None
        batch, ends = self._inputs.load(columns, self._inputs.order(columns, by_prefix=bool(self._graphs)), bucket)
        complete(columns, batch, ends)
        self._images.load(plan, ends)
        if bucket is None:
            images = self._images.tokens if self._images.tokens.runs else None
            extended = self._images.extend(batch, has_images=images is not None)
            forward: Callable[[], None] = partial(self._forward, extended, images=images)
        else:
            forward = self._graphs[bucket]
        self._model.run_stage(forward, self._space, len(batch.token_ids))
        return _Step(plan=plan, columns=columns, batch=batch, ends=ends)

    def _complete_batch(self, plan: StepPlan, columns: Columns, batch: ForwardBatch, ends: Integers) -> None:
        if self._sampler is not None:
            self._sampler.update_rows(plan)
            if columns.max_rejected.any() or columns.num_sampled.max() > 1:
                self._sampler.look_up_drafts(plan, batch, ends)
        if self._draft_loop is not None and plan.draft_chunks:
            self._draft_loop.run(plan, columns, batch, ends)

    def _queue_logits(self, plan: StepPlan, complete: Complete) -> Tensor:
        """As a draft model, queue a pass that nobody waits for. Returns the logits that follow each chunk."""
        self._inputs.update_rows(plan)
        return self._compute_logits(self._staging.upload(self._run_forward(plan, complete).ends - 1, torch.int32))

    def _copy_snapshots(self, plan: StepPlan, *, saves: bool) -> None:
        if not self._kv_pool.layout.snapshot_pages:
            return
        if self._step_kernels is None:
            (save_states if saves else restore_states)(plan, self._kv_pool, self._staging.upload)
            return
        if saves:
            wanted = [(each.row, each.state.save_pages) for each in plan.chunks if each.state]
        else:
            wanted = [(each.row, each.state_pages) for each in plan.new_sequences]
        count = self._kv_pool.layout.snapshot_pages
        if table := [(row, *pages[:count]) for row, pages in wanted if pages]:
            uploaded = self._staging.upload(np.ravel(table), torch.int32).view(len(table), -1)
            self._step_kernels.copy_snapshots(*self._kv_pool.snapshot_tensors(), uploaded, saves=saves)

    def _sum_hidden(self, step: _Step) -> Tensor | None:
        if (step.columns.sizes == 1).all() and step.columns.num_sampled.all():  # Sampling reports NaN itself.
            return None
        return self._staging.download(self._space.hidden[: step.ends.max()].sum(dim=1, dtype=torch.float32))

    def _sample(self, step: _Step, masks: Masks) -> tuple[Tensor, _Scoring | None]:
        counts = step.columns.num_sampled
        indices = self._staging.upload(ranges(step.ends - counts, counts), torch.int32)
        logits = self._compute_logits(indices)
        num_top = np.repeat(self._num_top[step.columns.rows], counts)
        wants_logprobs = num_top.max() >= 0
        if self._sampler is not None:
            # Logprobs must come from the unedited logits.
            edited = logits.clone() if wants_logprobs else logits
            tokens = self._sampler.sample(edited, indices, step.batch, step.columns, masks)
        else:
            targets = [(self._rows[chunk.row], at) for chunk in step.plan.chunks for at in chunk.sampled_positions]
            tokens = self._torch_sampler.sample(logits, targets, masks)
        scores = self._score(logits, tokens, num_top.clip(min=0).tolist()) if wants_logprobs else None
        return self._staging.download(tokens), scores

    def _score_prompts(self, step: _Step) -> list[_Scoring]:
        """Compute prompt logprobs in slices, so that their logits are never all in memory at once."""
        places: list[tuple[int, int, int, int]] = []  # The batch's token, the next one's cell, `num_top`, and ranks.
        table = self._inputs.token_table
        for index, chunk in enumerate(step.plan.chunks):
            if chunk.num_scored:
                sampling, first = self._rows[chunk.row].sampling, step.ends[index] - (chunk.end - chunk.start)
                cell, options = chunk.row * table.shape[1] + chunk.start + 1, sampling.prompt_logprobs or 0
                places += ((first + i, cell + i, options, sampling.prompt_ranks) for i in range(chunk.num_scored))
        slices, upload = [], self._staging.upload
        for start in range(0, len(places), _SCORED_PER_SLICE):
            indices, cells, num_top, has_rank = zip(*places[start : start + _SCORED_PER_SLICE], strict=True)
            logits, token_ids = (
                self._compute_logits(upload(indices, torch.int32)),
                table.take(upload(cells, torch.int64)),
            )
            ranks = compute_ranks(logits, token_ids) * upload(has_rank, torch.int32) if any(has_rank) else None
            slices.append(self._score(logits, token_ids, num_top, ranks))
            del logits  # Otherwise it would be held beside the next slice.
        return slices

    def _score(
        self, logits: Tensor, token_ids: Tensor, num_top: Sequence[int], ranks: Tensor | None = None
    ) -> _Scoring:
        scores, download = compute_scores(self._score_kernel, logits, token_ids, max(num_top)), self._staging.download
        on_host = Scores(download(scores.logprobs), download(scores.top_ids), download(scores.top_logprobs))
        return partial(read_scores, download(token_ids), on_host, num_top, None if ranks is None else download(ranks))

    def _compute_logits(self, indices: Tensor) -> Tensor:
        logits = self._space.hidden.new_empty(len(indices), self._model.config.vocab_size)
        self._model.logits(indices, self._space, logits)
        return logits.float()


def _find_nan_rows(step: _Step, hidden_sums: Tensor | None) -> set[int]:
    """A NaN spreads to earlier positions of its chunk (0 x NaN in attention), so no page of it may be cached."""
    if hidden_sums is None or (is_finite := np.isfinite(hidden_sums.numpy())).all():
        return set()
    chunks = zip(step.columns.rows.tolist(), step.columns.sizes, step.ends, strict=True)
    return {row for row, size, end in chunks if not is_finite[end - size : end].all()}
