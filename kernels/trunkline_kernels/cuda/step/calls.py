"""Launches the kernels around a forward pass. The number of launches never depends on the batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trunkline_kernels.cuda import sampling
from trunkline_kernels.cuda.jit import reductions
from trunkline_kernels.cuda.jit.compiler import Variant
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.cuda.step import drafts, edits, snapshots
from trunkline_kernels.driver import Argument
from trunkline_kernels.operands import ForwardBatch, Scores
from trunkline_kernels.step import LogitRows, RowTables

_COUNT = Variant(kernel=edits.count_tokens, threads=256)
_EDIT = Variant(kernel=edits.edit_logits, threads=512)
_LOOK_UP = Variant(kernel=drafts.look_up_drafts, shared_bytes=reductions.SHARED_BYTES)
_APPEND = Variant(kernel=drafts.append_tokens, threads=32)
_COPY = Variant(kernel=snapshots.copy_snapshots, threads=512)
_SCORE = Variant(kernel=sampling.score, shared_bytes=reductions.SHARED_BYTES)
STEP_VARIANTS = (_COUNT, _EDIT, _LOOK_UP, _APPEND, _COPY, _SCORE)
_ITEMS_PER_THREAD = 8


class CudaStepKernels:
    """Implements `StepKernels`."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        launcher.load(STEP_VARIANTS)

    def look_up_drafts(self, chunks: Tensor, batch: ForwardBatch, tables: RowTables) -> None:
        inputs = self._ints(chunks, batch.positions, batch.rows, batch.token_ids)
        arguments = *inputs, *self._table(tables.tokens), tables.last_positions
        threads = ceil_div(tables.tokens.shape[1], _ITEMS_PER_THREAD)
        self._launcher.launch(_LOOK_UP, (chunks.numel() // 3, 1, 1), arguments, threads)

    def count_tokens(self, rows: LogitRows, tables: RowTables, restarts: Tensor) -> None:
        arguments = *self._edit_arguments(rows, tables), *self._ints(rows.firsts, restarts)
        threads = 1 << (tables.counts.shape[1] // _ITEMS_PER_THREAD).bit_length()
        self._launcher.launch(_COUNT, (len(restarts), 1, 1), arguments, threads)

    def edit_logits(
        self, logits: Tensor, rows: LogitRows, tables: RowTables, masks: Tensor | None, mask_indices: Tensor
    ) -> None:
        count, vocab_size = len(rows.indices), tables.counts.shape[1]
        logits = self._launcher.checked(logits, torch.float32, count, vocab_size)
        arguments = *self._edit_arguments(rows, tables), masks, *self._ints(mask_indices), logits
        grid = count, ceil_div(vocab_size, edits.PART), 1
        self._launcher.launch(_EDIT, grid, arguments, ceil_div(vocab_size, _ITEMS_PER_THREAD))

    def append_tokens(self, sampled: Tensor, rows: LogitRows, tables: RowTables) -> None:
        count = len(rows.firsts) - 1
        arguments = *self._places(rows, tables), tables.last_positions, rows.firsts, count, *self._ints(sampled)
        self._launcher.launch(_APPEND, (ceil_div(count, _APPEND.threads), 1, 1), arguments)

    def score(self, logits: Tensor, token_ids: Tensor, out: Scores) -> None:
        (count, vocab_size), num_top, checked = logits.shape, out.top_ids.shape[1], self._launcher.checked
        arguments = (
            checked(logits, torch.float32, count, vocab_size),
            vocab_size,
            checked(token_ids, torch.int32, count),
            checked(out.logprobs, torch.float32, count),
            num_top,
            checked(out.top_ids, torch.int32, count, num_top) if num_top else None,
            checked(out.top_logprobs, torch.float32, count, num_top) if num_top else None,
        )
        self._launcher.launch(_SCORE, (count, 1, 1), arguments, ceil_div(vocab_size, 2 * sampling.LOADS))

    def copy_snapshots(self, tensors: Sequence[Tensor], states: Tensor, wanted: Tensor, *, saves: bool) -> None:
        offset, num_pages, (wanted,) = 0, wanted.shape[1] - 1, self._ints(wanted)
        for pages in tensors:
            words = pages.shape[1]
            arguments = pages, words, states, states.shape[1], offset, wanted, num_pages, int(saves)
            grid = len(wanted) * num_pages, ceil_div(words, snapshots.PART), 1
            self._launcher.launch(_COPY, grid, arguments, ceil_div(words, _ITEMS_PER_THREAD))
            offset += num_pages * words

    def _edit_arguments(self, rows: LogitRows, tables: RowTables) -> tuple[Argument, ...]:
        counts = tables.counts, tables.num_counted, tables.counts.shape[1]
        return *self._places(rows, tables), *self._table(tables.rules), *counts

    def _places(self, rows: LogitRows, tables: RowTables) -> tuple[Argument, ...]:
        return *self._ints(rows.indices, rows.batch.positions, rows.batch.rows), *self._table(tables.tokens)

    def _table(self, table: Tensor) -> tuple[Argument, ...]:
        return *self._ints(table), table.shape[1]

    def _ints(self, *tensors: Tensor) -> list[Tensor]:
        return [self._launcher.checked(tensor, torch.int32, *tensor.shape) for tensor in tensors]
