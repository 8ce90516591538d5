"""Queues a draft model's passes inside the target's step, so that the host waits for none of them.

The draft model only turns tokens into logits. It reads the target's token table, at the target's positions.
The target's sampler samples those logits, with each row's own rules and noise, and appends the drafts to that table.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trunkline_kernels.operands import ForwardBatch
from trunkline_worker.core.step import Chunk, StepPlan
from trunkline_worker.runtime.gpu.inputs import Columns
from trunkline_worker.runtime.gpu.sampler import BatchedSampler
from trunkline_worker.runtime.gpu.staging import Staging
from trunkline_worker.runtime.gpu.tables import Integers, ranges

# Writes what only the GPU knows into a batch, before its forward pass. It is told where each chunk ends in the batch.
Complete = Callable[[Columns, ForwardBatch, Integers], None]


@dataclass(frozen=True, kw_only=True)
class DraftLoop:
    run_draft_model: Callable[[StepPlan, Complete], Tensor]
    draft_staging: Staging
    draft_vocab_size: int
    # The rest are the target's.
    sampler: BatchedSampler
    staging: Staging
    token_table: Tensor
    vocab_size: int

    def run(self, plan: StepPlan, columns: Columns, batch: ForwardBatch, ends: Integers) -> None:
        """Put the draft model's tokens in the target's batch, which must have its true positions already."""
        self.draft_staging.begin_step()  # Once for all passes, because the target's wait is what frees a buffer.
        # Those with the most drafts go first, so that each pass takes the start of these lists.
        entries = sorted(plan.draft_chunks, key=lambda entry: -plan.chunks[entry[0]].num_drafts)
        own, chunks = np.array([index for index, _ in entries]), [chunk for _, chunk in entries]
        rows, starts, num_drafts = columns.rows[own], columns.starts[own], columns.sizes[own] - 1
        firsts = (ends - columns.sizes)[own]
        follow = partial(self._follow_target, batch, np.stack((firsts, starts, rows)))

        for depth in range(max(1, num_drafts[0])):
            count = np.count_nonzero(num_drafts > depth)
            if depth:
                chunks = [Chunk(each.row, each.end, each.end + 1, None, True) for each in chunks[:count]]
            logits = self.run_draft_model(StepPlan((), tuple(chunks)), follow)[:count]
            if not count:  # The draft model is still catching up.
                return
            if extra := self.vocab_size - self.draft_vocab_size:  # The two models may pad their vocabularies unequally.
                logits = torch.nn.functional.pad(logits, (0, extra), value=-math.inf)
            ones = np.ones(count, np.int64)
            sampled = Columns(
                rows=rows[:count],
                starts=starts[:count] + depth,
                sizes=ones,
                num_sampled=ones,
                max_rejected=columns.max_rejected[own[:count]],
            )
            indices = self.staging.upload(firsts[:count] + depth, torch.int32)
            self.sampler.sample(logits, indices, batch, sampled, {}, follows_drafts=depth > 0)
        cells = batch.positions.add(batch.rows, alpha=self.token_table.shape[1])
        torch.index_select(self.token_table.view(-1), 0, cells, out=batch.token_ids)

    def _follow_target(
        self, target: ForwardBatch, anchors: Integers, columns: Columns, batch: ForwardBatch, ends: Integers
    ) -> None:
        """Move the draft model's chunks back as far as the target's were, and give them the target's tokens.

        anchors: [3, chunks] of each target chunk's first token in its batch, its planned start, and its row.
        """
        sizes = columns.sizes
        firsts, starts, rows = np.repeat(anchors[:, : len(sizes)], sizes, axis=1)
        on_host = np.empty((3, len(rows)), np.int64)
        offsets = ranges(columns.starts, sizes) - starts
        on_host[:, ranges(ends - sizes, sizes)] = firsts, offsets, rows * self.token_table.shape[1]
        uploaded = self.staging.upload(on_host.ravel(), torch.int32).view(3, -1)
        positions, token_ids = batch.positions[: len(rows)], batch.token_ids[: len(rows)]
        torch.add(target.positions.index_select(0, uploaded[0]), uploaded[1], out=positions)
        tokens = self.token_table.view(-1).index_select(0, positions + uploaded[2])
        torch.clamp(tokens, max=self.draft_vocab_size - 1, out=token_ids)
