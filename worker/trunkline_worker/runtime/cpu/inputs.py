"""The tensors that a forward pass on a CPU reads. They stay at fixed addresses, so that a recording can be replayed.

They are written through NumPy, whose calls cost a tenth of torch's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trunkline_kernels.operands import PAGE_SIZE, ForwardBatch
from trunkline_worker.core.step import Chunk, StepPlan
from trunkline_worker.models.cache_layout import CacheLayout
from trunkline_worker.runtime.window_tables import WindowTables

_SORTED_PAGES = 256  # How many of a sequence's leading pages decide its place in the batch.


def upload(values: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype)


class Inputs:
    def __init__(self, layout: CacheLayout, num_rows: int, max_model_len: int, max_tokens: int) -> None:
        self.token_table = torch.zeros(num_rows, max_model_len, dtype=torch.int32)
        self._page_table = torch.zeros(num_rows, -(-max_model_len // PAGE_SIZE), dtype=torch.int32)
        self._columns = torch.zeros(3, max_tokens, dtype=torch.int32)  # Each token's id, position and row.
        self._state_positions = torch.zeros(num_rows, 2, dtype=torch.int32)
        self._state_view = self._state_positions.numpy() if layout.shape.state_pages else None
        self.window_tables = WindowTables(layout, self._page_table, upload)
        self._views = self.token_table.numpy(), self._page_table.numpy(), self._columns.numpy()
        self._first_pages: list[Sequence[int]] = [()] * num_rows

    def batch(self, num_tokens: int) -> ForwardBatch:
        token_ids, positions, rows = self._columns[:, :num_tokens]
        return ForwardBatch(
            token_ids=token_ids,
            positions=positions,
            rows=rows,
            page_table=self._page_table,
            state_positions=self._state_positions,
        )

    def load(self, plan: StepPlan) -> dict[int, int]:
        """Fill the tensors for a plan. Returns where each row's tokens end in the batch."""
        tokens, pages, columns = self._views
        for sequence in plan.new_sequences:
            tokens[sequence.row, : len(sequence.token_ids)] = sequence.token_ids
        for chunk in plan.chunks:
            if chunk.tail_token_ids:
                tokens[chunk.row, chunk.end - len(chunk.tail_token_ids) : chunk.end] = chunk.tail_token_ids
            if chunk.pages is not None:
                pages[chunk.row, : len(chunk.pages)] = chunk.pages
                self._first_pages[chunk.row] = chunk.pages[:_SORTED_PAGES]
                self.window_tables.update(chunk)
            if self._state_view is not None:
                self._state_view[chunk.row] = chunk.state_positions
        positions: list[int] = []
        rows: list[int] = []
        ends = {}
        for chunk in sorted(plan.chunks, key=self._batch_order):
            positions += range(chunk.start, chunk.end)
            rows += [chunk.row] * (chunk.end - chunk.start)
            ends[chunk.row] = len(rows)
        used = columns[:, : len(rows)]
        used[1:] = positions, rows
        used[0] = tokens[used[2], used[1]]
        return ends

    def _batch_order(self, chunk: Chunk) -> tuple[bool, Sequence[int]]:
        """Sort decoding sequences by their pages: attention reads a shared prefix once if its users are adjacent."""
        return chunk.end - chunk.start > 1, self._first_pages[chunk.row]
