"""What a forward pass on a GPU reads. A batch of a given size is always at the same addresses, as graphs need.

A step's chunks are handled as NumPy columns, because a Python loop over 256 of them takes as long as a small model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from trunkline_kernels.operands import PAGE_SIZE, ForwardBatch, Spans
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.core.speculative.speculation import MAX_DRAFTS
from trunkline_worker.core.step import Chunk, StepPlan
from trunkline_worker.models.cache_layout import CacheLayout
from trunkline_worker.runtime.gpu.staging import Staging
from trunkline_worker.runtime.gpu.tables import Integers, Table, ranges
from trunkline_worker.runtime.window_tables import WindowTables

_NUMBERS = attrgetter("row", "start", "end", "samples", "num_drafts", "max_rejected")
# A page id names its whole prefix. Sequences are sorted by the ids at these places.
_PREFIX_PAGES = (15, 63, 255, 1023)
_PREFIX_UNIT = 16  # Those places are each the last of this many pages.


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The fields of a plan's chunks, in the plan's order."""

    rows: Integers
    starts: Integers
    sizes: Integers
    num_sampled: Integers  # Its rows of logits: one for each draft token, and one for the position after them.
    max_rejected: Integers

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "Columns":
        numbers = np.fromiter(chain.from_iterable(map(_NUMBERS, chunks)), np.int64, 6 * len(chunks))
        rows, starts, ends, samples, num_drafts, max_rejected = numbers.reshape(-1, 6).T
        return cls(
            rows=rows, starts=starts, sizes=ends - starts, num_sampled=samples + num_drafts, max_rejected=max_rejected
        )


class GpuInputs:
    def __init__(
        self, staging: Staging, device: torch.device, layout: CacheLayout, limits: SchedulerConfig, max_model_len: int
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        num_rows, num_pages = limits.max_num_seqs + 1, -(-max_model_len // PAGE_SIZE)
        self._staging = staging
        self._max_num_seqs = limits.max_num_seqs
        self._tokens = Table(staging, zeros(num_rows, max_model_len))
        self.token_table = self._tokens.tensor
        self._token_ids = zeros(limits.max_num_batched_tokens)
        # Positions, rows, cells of the token table, and the sequences' starts.
        self._places = zeros(4 * limits.max_num_batched_tokens + 1)
        self._state_positions = zeros(num_rows, 2)
        self._has_state = bool(layout.shape.state_pages)

        # Sliding windows' page tables are worked out on the host. Of every table, only the changes are uploaded.
        self._plain = torch.zeros(num_rows, num_pages, dtype=torch.int32)
        self._windows = WindowTables(layout, self._plain, lambda values, dtype: torch.tensor(values, dtype=dtype))
        on_host = {id(table): table for table in (self._plain, *self._windows.by_block)}
        self._host_tables = [table.numpy() for table in on_host.values()]
        self._pages = Table(staging, zeros(len(on_host) * num_rows, num_pages))
        on_device = dict(zip(on_host, torch.split(self._pages.tensor, num_rows), strict=True))
        self._page_table = on_device[id(self._plain)]
        self.page_tables = [on_device[id(table)] for table in self._windows.by_block]
        self._known_pages: list[Sequence[int]] = [()] * num_rows
        self._prefixes = np.zeros((len(_PREFIX_PAGES), num_rows), np.int64)

    def update_rows(self, plan: StepPlan) -> None:
        """Upload the plan's new tokens, pages and state positions."""
        for sequence in plan.new_sequences:
            self._tokens.write(sequence.row, 0, sequence.token_ids)
        self._tokens.flush()
        for chunk in plan.chunks:
            if chunk.tail_token_ids:
                self._tokens.write(chunk.row, chunk.end - len(chunk.tail_token_ids), chunk.tail_token_ids)
            if chunk.pages is not None:
                self._update_pages(chunk, chunk.pages)
        self._tokens.flush()
        self._pages.flush()
        if self._has_state:
            by_row = [0] * self._state_positions.numel()
            for chunk in plan.chunks:
                by_row[2 * chunk.row : 2 * chunk.row + 2] = chunk.state_positions
            self._staging.fill(self._state_positions.view(-1), by_row)

    def order(self, columns: Columns, *, by_prefix: bool) -> Integers:
        """Decoding sequences go first. Our attention reads a shared prefix once for neighbors; torch's pads least when
        they are in order of length.
        """
        if by_prefix:
            return np.lexsort((*self._prefixes[::-1, columns.rows], columns.sizes > 1 + MAX_DRAFTS))
        return np.lexsort((columns.starts + columns.sizes, columns.sizes > 1))

    def load(self, columns: Columns, order: Integers, bucket: int | None) -> tuple[ForwardBatch, Integers]:
        """Return the batch, padded to `bucket` tokens, and where each of the plan's chunks ends in it.

        Token ids come from a table on the GPU, so the host need not wait for the previous step's samples.
        """
        starts, sizes = columns.starts[order], columns.sizes[order]
        ends = sizes.cumsum()
        num_real = int(ends[-1])
        count, num_sequences = (bucket, min(bucket, self._max_num_seqs)) if bucket else (num_real, len(order))

        # Padding tokens are at position 0 of row 0, and padding sequences are empty.
        on_host = np.zeros(3 * count + 1 + num_sequences, np.int64)
        positions, rows, cells = on_host[: 3 * count].reshape(3, count)[:, :num_real]
        positions[:], rows[:] = ranges(starts, sizes), np.repeat(columns.rows[order], sizes)
        cells[:] = rows * self.token_table.shape[1] + positions
        on_host[3 * count + 1 :] = num_real
        on_host[3 * count + 1 :][: len(ends)] = ends
        self._staging.fill(self._places, on_host)

        places, token_ids = self._places[: 3 * count].view(3, count), self._token_ids[:count]
        torch.index_select(self.token_table.view(-1), 0, places[2], out=token_ids)
        spans = Spans(tuple(sizes.tolist()), tuple((starts + sizes).tolist()), self._places[3 * count : len(on_host)])
        batch = ForwardBatch(
            token_ids=token_ids,
            positions=places[0],
            rows=places[1],
            page_table=self._page_table,
            spans=spans,
            state_positions=self._state_positions,
        )
        return batch, ends[order.argsort()]

    def _update_pages(self, chunk: Chunk, pages: Sequence[int]) -> None:
        row, known = chunk.row, self._known_pages[chunk.row]
        start = len(known) if pages[: len(known)] == known else 0  # Comparing is ten times as fast as converting.
        self._known_pages[row] = pages
        if start < len(pages):
            self._pages.write(row, start, pages[start:])
        if not start or len(pages) % _PREFIX_UNIT == 0:
            self._prefixes[:, row] = [pages[index] if index < len(pages) else 0 for index in _PREFIX_PAGES]
        if len(self._host_tables) == 1:
            return
        plain, *derived = (table[row] for table in self._host_tables)
        plain[start : len(pages)], before = pages[start:], [each.copy() for each in derived]
        self._windows.update(chunk)
        for index, (old, new) in enumerate(zip(before, derived, strict=True), start=1):
            if len(changed := (old != new).nonzero()[0]):
                self._pages.write(index * len(self._plain) + row, changed[0], new[changed[0] : changed[-1] + 1])
