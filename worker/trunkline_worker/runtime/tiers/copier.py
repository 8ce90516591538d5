"""Runs one rank's copies. Reads from the disk have their own thread, so that they never queue behind writes."""

import concurrent.futures
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from trunkline_worker.core.tiers.copies import Copied, Copy, Exchange
from trunkline_worker.runtime.tiers.disk import DiskTier
from trunkline_worker.runtime.tiers.host_memory import HostMemory
from trunkline_worker.runtime.tiers.lane import Lane, Outcome

SCAN_SECONDS = 0.25
CLOSE_SECONDS = 2
_WAIT_SECONDS = 0.005


class RankCopier:
    def __init__(self, host: HostMemory, disk: DiskTier | None) -> None:
        self.on_disk_change: Callable[[], None] = lambda: None  # Called on another thread.
        self._host, self._disk = host, disk
        self._running: dict[int, Future[Outcome]] = {}
        self._has_news = False  # The last exchange found a finished copy, so there may be work.
        if disk is not None:
            self._reader, self._writer = Lane("kv-read"), Lane("kv-write", partial(self._scan, disk), SCAN_SECONDS)

    def open_disk(self, seconds: float) -> None:
        """Raises OSError if the folder cannot be used, or TimeoutError, after which it goes on trying."""
        if (disk := self._disk) is not None:
            self._writer.submit(partial(_as_job, disk.open)).result(seconds)

    def exchange(self, message: Exchange) -> Sequence[Copied]:
        for copy in message.copies:
            self._running[copy.id] = self._start(copy)
        if message.awaits_saves:
            self._host.hold_steps()
        self._host.poll()
        finished = [copy_id for copy_id, future in self._running.items() if future.done()]
        self._has_news = bool(finished)
        return [Copied(copy_id, *self._running.pop(copy_id).result()) for copy_id in finished]

    def wait_for_copies(self) -> None:
        if self._has_news:
            self._has_news = False
        elif self._running:
            concurrent.futures.wait(self._running.values(), _WAIT_SECONDS, concurrent.futures.FIRST_COMPLETED)
        else:  # Another rank is still copying.
            time.sleep(_WAIT_SECONDS / 5)

    def take_disk_changes(self) -> dict[bytes, bool]:
        return self._disk.take_changes() if self._disk is not None and self._disk.has_changes else {}

    def close(self) -> None:
        self.on_disk_change = lambda: None
        if self._disk is not None:
            self._writer.submit(partial(_as_job, self._disk.close))
            self._reader.close(0)
            self._writer.close(CLOSE_SECONDS)
        self._host.close()

    def _start(self, copy: Copy) -> Future[Outcome]:
        if copy.kind in ("save", "load"):
            return self._host.start(copy)
        assert self._disk is not None
        entries = [(key, list(map(self._host.slot, slots))) for key, slots in zip(copy.keys, copy.slots, strict=True)]
        lane, action = (self._reader, self._disk.read) if copy.kind == "read" else (self._writer, self._disk.write)
        future = lane.submit(partial(action, entries))
        # An idle engine would not otherwise notice a failed write, or the end of a read that it gave up on.
        future.add_done_callback(lambda _: self.on_disk_change())
        return future

    def _scan(self, disk: DiskTier) -> None:
        disk.scan()
        if disk.has_changes:
            self.on_disk_change()


def _as_job(action: Callable[[], None]) -> int:
    action()
    return 0
