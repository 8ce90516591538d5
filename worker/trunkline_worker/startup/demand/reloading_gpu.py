"""A real GPU for models that come and go. `TorchGpu` assumes that what it loads stays until the process ends."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from trunkline_kernels.driver import Binary, Driver, Launch, TorchGpu, load_function

_cuda: Any = torch.cuda


class ReloadingGpu(TorchGpu):
    """Each load of a model opens one, and its graphs end with it."""

    _capture_stream: Any = None

    def load(self, binary: Binary) -> Launch:
        return _load_once(self.device, binary)

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        """cuBLAS has a workspace for each stream, which is freed with a graph. So models must not share a stream."""
        if self._capture_stream is None:
            unused = _unused_streams(self.device)
            self._capture_stream = unused.pop() if unused else _cuda.Stream(self.device)
            weakref.finalize(self, unused.append, self._capture_stream)
        _cuda.graph.default_capture_stream = self._capture_stream
        return super().capture(operations)


def for_reloading(driver: Driver) -> Driver:
    return replace(driver, open=ReloadingGpu) if driver.open is TorchGpu else driver


@cache
def _load_once(device: torch.device, binary: Binary) -> Launch:
    """A module stays in the GPU's memory, so every wake would otherwise add a copy of each kernel."""
    return load_function(binary, lambda: _cuda.current_stream(device).cuda_stream)


@cache
def _unused_streams(device: torch.device) -> list[Any]:
    """They are reused, because torch has only 32 and then hands out the first again."""
    return []
