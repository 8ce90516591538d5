"""Samples a GPU's batch with a fixed number of launches. Each row's rules and token counts stay on the device."""

from dataclasses import replace
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from trunkline_kernels.operands import ForwardBatch, SamplingBatch
from trunkline_kernels.operations import Kernels
from trunkline_kernels.step import HEADER_WORDS, Ban, LogitRows, RowTables, Rules, StepKernels, pack_masks
from trunkline_worker.core.step import Masks, NewSequence, Sampling, StepPlan
from trunkline_worker.runtime.gpu.inputs import Columns
from trunkline_worker.runtime.gpu.staging import Staging
from trunkline_worker.runtime.gpu.tables import Integers, Table, ranges
from trunkline_worker.runtime.sampler import edits_logits, noise_keys, sampling_columns

_SETTINGS = np.dtype("f4,i4,f4,f4")  # Temperature, top-k, top-p and min-p.


def rules_of(sequence: NewSequence) -> Rules:
    sampling = sequence.sampling
    until = sequence.num_prompt_tokens + sampling.min_tokens
    bans = [Ban(token, until=until) for token in sampling.suppressed_token_ids if sampling.min_tokens]
    if banned := sampling.banned:
        prefixes: list[list[int]] = [[] for _ in banned.last_ids]
        for token, word in zip(banned.token_ids, banned.words, strict=True):
            prefixes[word].append(token)
        bans += map(Ban, banned.last_ids, prefixes)
    return Rules(
        num_prompt_tokens=sequence.num_prompt_tokens,
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        biases=sampling.logit_bias,
        bans=bans,
        allowed_mask=sampling.allowed_mask,
    )


class BatchedSampler:
    def __init__(
        self, kernels: Kernels, step_kernels: StepKernels, staging: Staging, token_table: Tensor, vocab_size: int
    ) -> None:
        num_rows, zeros = len(token_table), token_table.new_zeros
        self._kernels, self._step_kernels, self._staging, self._vocab_size = kernels, step_kernels, staging, vocab_size
        self._rules = Table(staging, zeros(num_rows, HEADER_WORDS))
        self._tables = RowTables(
            tokens=token_table,
            last_positions=zeros(num_rows),
            rules=self._rules.tensor,
            counts=zeros(num_rows, vocab_size),
            num_counted=zeros(num_rows),
        )
        self._sampling = [Sampling()] * num_rows
        self._settings = np.zeros((4, num_rows), np.int32)  # The bits of each row's `_SETTINGS`.
        self._has_edits, self._has_penalties = np.zeros((2, num_rows), bool)
        self._num_counted = np.zeros(num_rows, np.int64)  # At least the GPU's. With 0, it counts again from the start.

    def update_rows(self, plan: StepPlan) -> None:
        for sequence in plan.new_sequences:
            self._admit(sequence)
        self._rules.flush()
        for chunk in filter(attrgetter("tail_token_ids"), plan.chunks):
            # A draft model's own tokens have been counted, and the target's may replace them.
            if chunk.end - len(chunk.tail_token_ids) < self._num_counted[chunk.row]:
                self._num_counted[chunk.row] = 0

    def look_up_drafts(self, plan: StepPlan, batch: ForwardBatch, ends: Integers) -> None:
        """Complete the chunks whose positions or draft tokens only the GPU knows."""
        chunks = [
            (end - 1 - chunk.num_drafts, chunk.num_drafts, chunk.max_rejected > 0)
            for chunk, end in zip(plan.chunks, ends.tolist(), strict=True)
            if chunk.max_rejected or (chunk.num_drafts and not chunk.tail_token_ids)
        ]
        if chunks:
            uploaded = self._staging.upload(np.ravel(chunks), torch.int32)
            self._step_kernels.look_up_drafts(uploaded, batch, self._tables)

    def sample(
        self,
        logits: Tensor,
        indices: Tensor,
        batch: ForwardBatch,
        columns: Columns,
        masks: Masks,
        *,
        follows_drafts: bool = False,
    ) -> Tensor:
        """Sample each row of logits, and append the tokens that are kept. `logits` is edited in place.

        `follows_drafts` says that the chunks start at draft tokens, which must stay out of the token counts.
        """
        samples = columns.num_sampled > 0
        rows, counts = columns.rows[samples], columns.num_sampled[samples]
        first_positions = (columns.starts + columns.sizes)[samples] + 1 - counts
        row_of_logits = np.repeat(rows, counts)
        mask_indices = np.full(len(row_of_logits), -1)
        if masks:
            known = {place: index for index, place in enumerate(masks)}
            places = zip(row_of_logits.tolist(), ranges(first_positions, counts).tolist(), strict=True)
            mask_indices[:] = [known.get(place, -1) for place in places]
        bounds = np.concatenate(([0], counts.cumsum()))
        parts = *self._settings[:, row_of_logits], mask_indices, self._num_counted[rows] == 0, bounds
        uploaded = self._staging.upload(np.concatenate(parts), torch.int32).split_with_sizes(list(map(len, parts)))
        temperature, top_k, top_p, min_p, own_masks, restarts, firsts = uploaded
        logit_rows = LogitRows(batch=batch, indices=indices, firsts=firsts)

        if self._has_penalties[rows].any() and not follows_drafts:
            self._step_kernels.count_tokens(logit_rows, self._tables, restarts)
            self._num_counted[rows] = first_positions
        if masks or self._has_edits[rows].any():
            all_masks = None
            if masks:
                all_masks = self._staging.upload(pack_masks(list(masks.values()), self._vocab_size), torch.int32)
            self._step_kernels.edit_logits(logits, logit_rows, self._tables, all_masks, own_masks)
        settings = SamplingBatch(
            temperature=temperature.view(torch.float32),
            top_k=top_k,
            top_p=top_p.view(torch.float32),
            min_p=min_p.view(torch.float32),
            noise_key=self._noise_keys(logit_rows, rows, first_positions, counts, columns.max_rejected[samples]),
        )
        tokens = torch.empty_like(indices)
        self._kernels.sample(logits, settings, tokens)
        self._step_kernels.append_tokens(tokens, logit_rows, self._tables)
        return tokens

    def _noise_keys(
        self, logit_rows: LogitRows, rows: Integers, first_positions: Integers, counts: Integers, max_rejected: Integers
    ) -> Tensor:
        """Upload a key for every position that a chunk may turn out to sample. The GPU picks those that it does."""
        lowest, sizes = first_positions - max_rejected, counts + max_rejected
        row_of_key, keys = np.repeat(rows, sizes), np.zeros(sizes.sum(), np.int64)
        is_random = self._settings[0, row_of_key] != 0
        if is_random.any():
            settings = [self._sampling[row] for row in row_of_key[is_random].tolist()]
            keys[is_random] = noise_keys(settings, ranges(lowest, sizes)[is_random].tolist())
        uploaded = self._staging.upload(keys, torch.int64)
        if not max_rejected.any():
            return uploaded
        offsets = self._staging.upload(np.repeat(sizes.cumsum() - sizes - lowest + 1, counts), torch.int32)
        return uploaded.index_select(0, offsets + logit_rows.batch.positions.index_select(0, logit_rows.indices))

    def _admit(self, sequence: NewSequence) -> None:
        row, rules = sequence.row, rules_of(sequence)
        (temperature,), (top_k,), (top_p,), (min_p,), _ = sampling_columns([(sequence, 0)])
        self._settings[:, row] = np.array([(temperature, top_k, top_p, min_p)], _SETTINGS).view(np.int32)
        self._sampling[row], self._num_counted[row] = sequence.sampling, 0
        self._has_edits[row], self._has_penalties[row] = edits_logits(sequence.sampling), rules.has_penalties
        words, table = rules.pack(self._vocab_size), self._rules.tensor
        if len(words) > table.shape[1]:  # No graph reads this table, so it may move.
            self._rules.tensor = torch.nn.functional.pad(table, (0, 2 * len(words) - table.shape[1]))
            self._tables = replace(self._tables, rules=self._rules.tensor)
        self._rules.write(row, 0, words)
