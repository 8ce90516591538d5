"""Tracks what the tiers hold, and the copies into and out of them.

Entries are saved as soon as they are cached, so that neither an eviction nor a crash has to wait for a copy. The disk
is reached only through host memory, so a disk that hangs can hold host slots, but no page of the KV cache.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from trunkline_protos.cache_shape import STATE, WINDOW, CacheShape
from trunkline_protos.cache_tiers import DISK
from trunkline_worker.core.cache.radix import ChangeLog
from trunkline_worker.core.tiers.copies import Copied, Copier, Copy, Exchange, Kind
from trunkline_worker.core.tiers.host import HostEntry, HostTier
from trunkline_worker.core.tiers.totals import PageTime, TierTotals

_HASH_BYTES = 16


@dataclass(frozen=True, kw_only=True)
class TierSizes:
    """In pages."""

    host: int
    disk: int  # 0 if there is no disk tier.
    page_bytes: int
    is_host_a_buffer: bool = False  # Only the disk was asked for, so what it has needs no other copy.


@dataclass(frozen=True, slots=True)
class _Started:
    copy: Copy
    entries: Sequence[HostEntry]
    on_done: Callable[[Copied], None] | None


class TierStore:
    def __init__(
        self, sizes: TierSizes, shape: CacheShape, copier: Copier, changes: ChangeLog, clock: Callable[[], float]
    ) -> None:
        self.host = HostTier(sizes.host, changes)
        self.on_disk: set[bytes] = set()
        self.totals = TierTotals(page_bytes=sizes.page_bytes)
        self.totals.host.capacity, self.totals.disk.capacity = sizes.host, sizes.disk
        self.copier, self.clock = copier, clock
        self._sizes, self._shape, self._changes = sizes, shape, changes
        self._host_time, self._disk_time = PageTime(), PageTime()
        self._ids = itertools.count()
        self._started: dict[int, _Started] = {}
        self._unsent: list[Copy] = []
        self._saving: Counter[int] = Counter()  # Pages of the KV cache.
        self._awaits_saves = False
        self._writing: set[bytes] = set()
        self._num_writing = 0  # In slots.
        self._overdue: set[int] = set()  # The reads that a load has stopped waiting for.

    @property
    def is_saving(self) -> bool:
        return bool(self._saving or self._unsent)

    def page_seconds(self) -> tuple[float, float]:
        """The time to load a page from host memory, and from the disk. That is infinite if the disk cannot be used."""
        host = self._host_time.estimate(now := self.clock())
        return host, host + self._disk_time.estimate(now) if self._sizes.disk and not self._overdue else math.inf

    def keep(self, entries: Sequence[tuple[bytes, Sequence[int]]]) -> None:
        """Copy these cached keys, given with their pages, to each tier that lacks them. The first is evicted last."""
        host, saved, pages = self.host, [], list[int]()
        for key, _ in reversed(entries):
            host.touch(key)
        self._write(key for key, _ in entries if host.has(key))
        for key, ids in entries:
            if key in host.entries or (self._sizes.is_host_a_buffer and key in self.on_disk):
                continue
            if (entry := host.reserve(key, len(ids))) is None:
                self.totals.host.dropped += len(ids)
                continue
            saved.append(entry)
            pages += ids
        if saved:
            self._saving.update(pages)
            self.start("save", saved, pages)

    def will_overwrite(self, pages: Iterable[int]) -> None:
        """An evicted page keeps its bytes until a step writes to it, so only that step waits for the page's save."""
        self._awaits_saves |= bool(self._saving) and not self._saving.keys().isdisjoint(pages)

    def start(
        self,
        kind: Kind,
        entries: Sequence[HostEntry],
        pages: Sequence[int] = (),
        on_done: Callable[[Copied], None] | None = None,
    ) -> int:
        """Queue a copy, which takes over one pin on each entry. Returns its id."""
        keys, slots = tuple(each.key for each in entries), tuple(each.slots for each in entries)
        copy = Copy(next(self._ids), kind, keys, slots, tuple(pages))
        self._started[copy.id] = _Started(copy, entries, on_done)
        self._unsent.append(copy)
        return copy.id

    def mark_overdue(self, read_ids: Iterable[int]) -> None:
        """Nothing is loaded from the disk until these reads have ended."""
        self._overdue.update(read_ids)

    def exchange(self, *, may_load: bool, only_if_queued: bool = False) -> None:
        """Send the queued copies, and apply those that have finished."""
        copies = tuple(copy for copy in self._unsent if may_load or copy.kind != "load")
        if copies or self._awaits_saves or (self._started and not only_if_queued):
            message = Exchange(copies, self._awaits_saves)
            self._unsent = [] if may_load else [copy for copy in self._unsent if copy.kind == "load"]
            self._awaits_saves = False
            for result in self.copier.exchange(message):
                self._finish(self._started.pop(result.id), result)
        for key, is_stored in self.copier.take_disk_changes().items():
            self._set_on_disk(key, is_stored)
        self.totals.host.used, self.totals.is_disk_stalled = self.host.num_used, bool(self._overdue)

    def _write(self, keys: Iterable[bytes]) -> None:
        """Writes may pin half of the host's slots. What does not fit is written when it is next used."""
        entries = []
        for key in keys if self._sizes.disk else ():
            if key in self.on_disk or key in self._writing:
                continue
            count = len(self.host.entries[key].slots)
            if self._num_writing + count > self.host.num_slots // 2:
                self.totals.disk.dropped += count
                continue
            self._writing.add(key)
            self._num_writing += count
            entries.append(self.host.pin(key))
        if entries:
            self.start("write", entries)

    def _finish(self, started: _Started, result: Copied) -> None:
        copy, totals, done = started.copy, self.totals, started.entries[: result.num_entries]
        num_pages, num_asked = sum(len(each.slots) for each in done), sum(map(len, copy.slots))
        if copy.kind in ("save", "read"):
            for entry in done:
                self.host.mark_ready(entry)
        if copy.kind == "save":
            self._saving -= Counter(copy.pages)
            totals.host.stored += num_pages
            self._write(copy.keys)
        elif copy.kind == "write":
            self._writing.difference_update(copy.keys)
            self._num_writing -= num_asked
            totals.disk.stored += num_pages
            totals.disk.dropped += num_asked - num_pages
            totals.write_errors += num_pages < num_asked
        else:
            counts, time = (totals.host, self._host_time) if copy.kind == "load" else (totals.disk, self._disk_time)
            counts.loaded += num_pages
            counts.load_seconds += result.seconds
            time.observe(result.seconds, num_asked, self.clock())
            self._overdue.discard(copy.id)
            for key in copy.keys[result.num_entries :]:  # They are written again once they have been computed.
                self._set_on_disk(key, False)
        if started.on_done is not None:
            started.on_done(result)
        for entry in reversed(started.entries):
            self.host.unpin(entry)

    def _set_on_disk(self, key: bytes, is_stored: bool) -> None:
        if is_stored == (key in self.on_disk):
            return
        (self.on_disk.add if is_stored else self.on_disk.remove)(key)
        self._changes.record([key + DISK], is_stored)
        count = {STATE: self._shape.state_pages, WINDOW: self._shape.window_pages}.get(key[_HASH_BYTES:], 1)
        self.totals.disk.used += count if is_stored else -count
