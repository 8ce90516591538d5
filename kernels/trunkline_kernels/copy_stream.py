"""A second stream on a GPU, for large copies that must not delay the steps. Tests replace it, as they do the driver."""

from collections.abc import Callable
from typing import Any, Protocol

import torch


class Queued(Protocol):
    """Work on the copy stream."""

    def seconds(self) -> float | None:
        """How long it ran, or None if it has not finished. This never waits."""

    def hold_steps(self) -> None:
        """Make the GPU's main stream wait for it. The host goes on."""

    def wait(self) -> None:
        """Make the host wait for it."""


class CopyStream(Protocol):
    def queue(self, operations: Callable[[], None]) -> Queued:
        """Run the launches and copies of `operations` after all that is queued on either stream so far."""


class TorchCopyStream:
    def __init__(self, device: torch.device) -> None:
        self._cuda: Any = torch.cuda
        self._device, self._stream = device, self._cuda.Stream(device)

    def queue(self, operations: Callable[[], None]) -> Queued:
        main = self._cuda.current_stream(self._device)
        start, end = (self._cuda.Event(enable_timing=True) for _ in range(2))
        self._stream.wait_stream(main)
        # torch reuses a freed tensor's memory only on the stream that allocated it, so temporaries are safe here.
        with self._cuda.stream(self._stream):
            start.record()
            operations()
            end.record()
        return _TorchQueued(main, start, end)


class _TorchQueued:
    def __init__(self, main: Any, start: Any, end: Any) -> None:
        self._main, self._start, self._end = main, start, end

    def seconds(self) -> float | None:
        return float(self._start.elapsed_time(self._end)) / 1000 if self._end.query() else None

    def hold_steps(self) -> None:
        self._main.wait_event(self._end)

    def wait(self) -> None:
        self._end.synchronize()
