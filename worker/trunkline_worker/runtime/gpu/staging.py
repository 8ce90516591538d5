"""Pinned memory for what a step sends to a GPU and gets back, so that neither direction makes the host wait."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline_kernels.driver import Gpu

_BLOCK_BYTES = 1 << 20
_ALIGNMENT = 16

Values = Sequence[float] | NDArray[np.integer]


class _Block:
    """Keeps a view for each type, in torch and in NumPy. Making them takes longer than filling them."""

    def __init__(self, gpu: Gpu, num_bytes: int) -> None:
        self.num_bytes = num_bytes
        memory = gpu.pinned(num_bytes)
        views = [memory.view(dtype) for dtype in (torch.uint8, torch.int32, torch.int64, torch.float32)]
        self.views: dict[torch.dtype, tuple[Tensor, NDArray[Any]]] = {
            each.dtype: (each, each.numpy()) for each in views
        }


class Staging:
    """One buffer for each step in flight. A buffer is reused only after its step has been waited for."""

    def __init__(self, gpu: Gpu, depth: int) -> None:
        self._gpu = gpu
        self._buffers = deque([_Block(gpu, _BLOCK_BYTES)] for _ in range(depth))
        self._used = 0

    def begin_step(self) -> None:
        self._buffers.rotate()
        del self._buffers[0][:-1]  # Free the blocks that its last step outgrew.
        self._used = 0

    def upload(self, values: Values, dtype: torch.dtype) -> Tensor:
        target = torch.empty(len(values), dtype=dtype, device=self._gpu.device)
        self._gpu.copy(self._pin(values, dtype), target)
        return target

    def fill(self, target: Tensor, values: Values) -> None:
        """Set the start of a vector on the device."""
        self._gpu.copy(self._pin(values, target.dtype), target[: len(values)])

    def download(self, source: Tensor) -> Tensor:
        """A tensor on the host that holds the values once this step has been waited for."""
        span = self._reserve(source.numel(), source.dtype)
        target = self._buffers[0][-1].views[source.dtype][0][span].view(source.shape)
        self._gpu.copy(source, target)
        return target

    def _pin(self, values: Values, dtype: torch.dtype) -> Tensor:
        span = self._reserve(len(values), dtype)
        tensor, array = self._buffers[0][-1].views[dtype]
        array[span] = values
        return tensor[span]

    def _reserve(self, count: int, dtype: torch.dtype) -> slice:
        """Return the place of that many elements in the step's last block."""
        blocks, size = self._buffers[0], count * dtype.itemsize
        size += -size % _ALIGNMENT
        if self._used + size > blocks[-1].num_bytes:
            blocks.append(_Block(self._gpu, 2 * max(size, blocks[-1].num_bytes)))
            self._used = 0
        start = self._used // dtype.itemsize
        self._used += size
        return slice(start, start + count)
