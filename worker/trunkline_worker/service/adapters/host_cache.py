"""Keeps up to --max-cpu-loras adapters in host memory. Only the event loop uses it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from trunkline_worker.core.step import PackedAdapter

Load = Callable[[], Awaitable[PackedAdapter]]


@dataclass(eq=False, kw_only=True)
class Lease:
    """A request's hold on an adapter, which stays in memory until `close`."""

    name: str
    digest: str
    is_batch: bool
    load: Load
    _on_close: Callable[["Lease"], None]
    _outcome: PackedAdapter | Exception | None = None
    _has_outcome: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def adapter(self) -> PackedAdapter | None:
        return self._outcome if isinstance(self._outcome, PackedAdapter) else None

    async def wait(self) -> PackedAdapter:
        """Return the adapter once it is loaded, or raise what its load raised."""
        await self._has_outcome.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome.with_traceback(None)
        assert self._outcome is not None
        return self._outcome

    def finish(self, outcome: PackedAdapter | Exception) -> None:
        self._outcome = outcome
        self._has_outcome.set()

    def close(self) -> None:
        self._on_close(self)


_Leases = dict[Lease, None]  # In the order of their arrival.


@dataclass(eq=False)
class _Entry:
    leases: _Leases
    adapter: PackedAdapter | None = None  # None while it loads.
    task: asyncio.Task[None] | None = None


class HostCache:
    """An adapter with no requests is evicted when another needs its place, the least recently used first.

    If all have requests, the others wait in turn. The least busy one then takes no new requests, so that none starves.
    """

    def __init__(self, capacity: int, on_change: Callable[[], None]) -> None:
        self._capacity = capacity
        self._on_change = on_change
        self._entries: dict[str, _Entry] = {}  # By digest. The least recently used comes first.
        self._waiting: dict[str, _Leases] = {}
        self._closed: str | None = None

    @property
    def loaded(self) -> list[PackedAdapter]:
        return [entry.adapter for entry in self._entries.values() if entry.adapter is not None]

    @property
    def in_use(self) -> dict[str, str]:
        """A name for the digest of each adapter that has requests, whether it is loaded or not."""
        groups = (*(entry.leases for entry in self._entries.values()), *self._waiting.values())
        return {lease.digest: lease.name for lease in (next(iter(leases)) for leases in groups if leases)}

    def lease(self, name: str, digest: str, load: Load, is_batch: bool = False) -> Lease:
        lease = Lease(name=name, digest=digest, is_batch=is_batch, load=load, _on_close=self._close)
        if digest in self._entries and digest != self._closed:
            self._join(digest, {lease: None})
        else:
            self._waiting.setdefault(digest, {})[lease] = None
            self._serve_waiting()
        return lease

    def evict_idle(self) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if entry.leases or not entry.adapter}
        self._on_change()

    def _join(self, digest: str, leases: _Leases) -> None:
        entry = self._entries[digest]
        if not entry.leases:
            self._on_change()
        entry.leases |= leases
        if entry.adapter is not None:
            for lease in leases:
                lease.finish(entry.adapter)

    def _close(self, lease: Lease) -> None:
        digest = lease.digest
        if lease in (waiting := self._waiting.get(digest, {})):
            del waiting[lease]
            if not waiting:
                del self._waiting[digest]
                self._serve_waiting()
        elif (entry := self._entries.get(digest)) is not None and lease in entry.leases:
            del entry.leases[lease]
            if not entry.leases:
                self._entries[digest] = self._entries.pop(digest)
                self._serve_waiting()

    def _serve_waiting(self) -> None:
        self._on_change()
        while self._waiting:
            digest = next(iter(self._waiting))
            if digest not in self._entries:
                if len(self._entries) >= self._capacity and not self._evict():
                    return
                entry = self._entries[digest] = _Entry({})
                entry.task = asyncio.create_task(self._load(digest, entry, next(iter(self._waiting[digest])).load))
            self._join(digest, self._waiting.pop(digest))
            self._reopen()
        self._reopen()

    def _evict(self) -> bool:
        """Make room for one adapter now, or else close one so that there will be room."""
        entries = self._entries
        if idle := next((key for key, entry in entries.items() if entry.adapter and not entry.leases), None):
            del entries[idle]
            return True
        if self._closed not in entries:  # A batch-priority request may not run for a long time.
            self._closed = min(entries, key=lambda key: sum(1 + 1000 * each.is_batch for each in entries[key].leases))
        return False

    def _reopen(self) -> None:
        closed, self._closed = self._closed, None
        if closed in self._entries and closed in self._waiting:
            self._join(closed, self._waiting.pop(closed))

    async def _load(self, digest: str, entry: _Entry, load: Load) -> None:
        outcome: PackedAdapter | Exception
        try:
            outcome = entry.adapter = await load()
        except Exception as error:
            outcome = error
            del self._entries[digest]
        for lease in entry.leases:
            lease.finish(outcome)
        entry.task = None
        self._serve_waiting()
