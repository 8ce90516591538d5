"""Tables on a GPU that have a row for each running sequence, and are changed by one upload however many rows change."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from trunkline_worker.runtime.gpu.staging import Staging

Integers = NDArray[np.int64]


def ranges(starts: Integers, sizes: Integers) -> Integers:
    """range(start, start + size) for each pair, one after another."""
    ends = sizes.cumsum()
    values: Integers = np.repeat(starts - (ends - sizes), sizes) + np.arange(ends[-1])
    return values


class Table:
    def __init__(self, staging: Staging, tensor: torch.Tensor) -> None:
        self.tensor = tensor  # int32 [rows, width]
        self._staging = staging
        self._writes: list[tuple[int, int, NDArray[np.int32]]] = []

    def write(self, row: int, column: int, values: Sequence[int] | NDArray[np.int32]) -> None:
        """Set a run of cells at the next `flush`. Runs must not overlap until then."""
        self._writes.append((row, column, np.asarray(values, np.int32)))

    def flush(self) -> None:
        if not self._writes:
            return
        rows, columns, values = zip(*self._writes, strict=True)
        self._writes.clear()
        if len(rows) == 1:  # Such as a new prompt, which then needs no index for each token.
            self._staging.fill(self.tensor[rows[0], columns[0] :], values[0])
            return
        cells = ranges(np.array(rows) * self.tensor.shape[1] + columns, np.array([len(each) for each in values]))
        upload = self._staging.upload
        self.tensor.put_(upload(cells, torch.int64), upload(np.concatenate(values), torch.int32))
