"""Pinned memory for what a step sends to a GPU and gets back, so that neither direction makes the host wait."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline_kernels.driver import Gpu

_BLOCK_BYTES = 1 << 20
_ALIGNMENT = 16

Values = Sequence[float] | NDArray[np.integer]


class Staging:
    """One buffer for each step in flight. A buffer is reused only after its step has been waited for."""

    def __init__(self, gpu: Gpu, depth: int) -> None:
        self._gpu = gpu
        self._buffers = deque([gpu.pinned(_BLOCK_BYTES)] for _ in range(depth))
        self._used = 0

    def begin_step(self) -> None:
        self._buffers.rotate()
        del self._buffers[0][:-1]  # Free the blocks that its last step outgrew.
        self._used = 0

    def upload(self, values: Values, dtype: torch.dtype) -> Tensor:
        target = torch.empty(len(values), dtype=dtype, device=self._gpu.device)
        self.fill(target, values)
        return target

    def fill(self, target: Tensor, values: Values) -> None:
        """Set the start of a vector on the device."""
        source = self._take(len(values), target.dtype)
        source.numpy()[:] = values
        self._gpu.copy(source, target[: len(values)])

    def download(self, source: Tensor) -> Tensor:
        """A tensor on the host that holds the values once this step has been waited for."""
        target = self._take(source.numel(), source.dtype).view(source.shape)
        self._gpu.copy(source, target)
        return target

    def _take(self, count: int, dtype: torch.dtype) -> Tensor:
        blocks, size = self._buffers[0], count * dtype.itemsize
        if self._used + size > len(blocks[-1]):
            blocks.append(self._gpu.pinned(2 * max(size, len(blocks[-1]))))
            self._used = 0
        start = self._used
        self._used += size + -size % _ALIGNMENT
        return blocks[-1][start : start + size].view(dtype)
