"""Keeps up to --max-cpu-loras adapters in host memory. Only the event loop uses it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from trunkline_worker.core.step import PackedAdapter

Load = Callable[[], Awaitable[PackedAdapter]]


@dataclass(eq=False, kw_only=True)
class Lease:
    """A request's hold on an adapter, which stays in memory until `close`."""

    name: str
    digest: str
    tenant: str | None  # None for batch priority.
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


@dataclass(eq=False)
class _Group:
    """One tenant's interactive requests, or all batch-priority ones. Adapters are known by their digests."""

    tenant: str | None
    held: Counter[str] = field(default_factory=Counter)
    waiting: dict[str, _Leases] = field(default_factory=dict)
    closed: str | None = None  # The adapter that this group is giving up, for the first one that waits.


class HostCache:
    """An adapter with no requests is evicted when another needs its place, the least recently used first.

    If all have requests, the others wait in turn. The least busy one then takes no new requests, so that none starves.
    Nothing is preempted, so one group may hold only `group_limit` places, which leaves some for the others.
    """

    def __init__(self, capacity: int, group_limit: int, on_change: Callable[[], None]) -> None:
        self._capacity, self._group_limit = capacity, group_limit
        self._on_change = on_change
        self._entries: dict[str, _Entry] = {}  # By digest. The least recently used comes first.
        self._groups: dict[str | None, _Group] = {}  # The one that was served last comes last.
        self._closed: str | None = None  # To every group.

    @property
    def loaded(self) -> list[PackedAdapter]:
        return [entry.adapter for entry in self._entries.values() if entry.adapter is not None]

    @property
    def in_use(self) -> dict[str, str]:
        """A name for the digest of each adapter that has requests, whether it is loaded or not."""
        held = (entry.leases for entry in self._entries.values())
        waiting = (leases for group in self._groups.values() for leases in group.waiting.values())
        return {lease.digest: lease.name for lease in (next(iter(leases)) for leases in (*held, *waiting) if leases)}

    def lease(self, name: str, digest: str, load: Load, tenant: str | None) -> Lease:
        lease = Lease(name=name, digest=digest, tenant=tenant, load=load, _on_close=self._close)
        group = self._groups.setdefault(tenant, _Group(tenant))
        if self._may_join(group, digest):
            self._join(group, digest, {lease: None})
        else:
            group.waiting.setdefault(digest, {})[lease] = None
            self._serve_waiting()
        return lease

    def evict_idle(self) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if entry.leases or not entry.adapter}
        self._on_change()

    def _may_join(self, group: _Group, digest: str) -> bool:
        """Whether a request may overtake its group's queue. It must leave a place for the first in that queue."""
        is_open = digest in self._entries and digest not in (self._closed, group.closed)
        return is_open and (digest in group.held or len(group.held) + bool(group.waiting) < self._group_limit)

    def _join(self, group: _Group, digest: str, leases: _Leases) -> None:
        entry = self._entries[digest]
        if not entry.leases:
            self._on_change()
        entry.leases |= leases
        group.held[digest] += len(leases)
        if entry.adapter is not None:
            for lease in leases:
                lease.finish(entry.adapter)

    def _close(self, lease: Lease) -> None:
        digest = lease.digest
        if (group := self._groups.get(lease.tenant)) is None:
            return
        if lease in (waiting := group.waiting.get(digest, {})):
            del waiting[lease]
            if not waiting:
                del group.waiting[digest]
                self._serve_waiting()
        elif (entry := self._entries.get(digest)) is not None and lease in entry.leases:
            del entry.leases[lease]
            group.held[digest] -= 1
            if not group.held[digest]:
                del group.held[digest]
                if not entry.leases:
                    self._entries[digest] = self._entries.pop(digest)
                self._serve_waiting()

    def _serve_waiting(self) -> None:
        self._on_change()
        self._groups = {tenant: group for tenant, group in self._groups.items() if group.held or group.waiting}
        while (served := self._next_in_turn()) is not None:
            digest = next(iter(served.waiting))
            if digest not in self._entries:
                entry = self._entries[digest] = _Entry({})
                entry.task = asyncio.create_task(self._load(digest, entry, next(iter(served.waiting[digest])).load))
            self._join(served, digest, served.waiting.pop(digest))
            self._groups[served.tenant] = self._groups.pop(served.tenant)
        for group in self._groups.values():
            for digest in self._entries if group.waiting else ():
                if digest in group.waiting and self._may_join(group, digest):
                    self._join(group, digest, group.waiting.pop(digest))

    def _next_in_turn(self) -> _Group | None:
        """Return a group whose first waiting adapter has a place now, or else close adapters so that there will be."""

        def turn(group: _Group) -> tuple[bool, bool, int]:
            # Those that need a place come first, since they decide what is closed to the rest.
            return group.tenant is None, next(iter(group.waiting)) in self._entries, len(group.held)

        self._closed = None
        for group in self._groups.values():
            group.closed = None
        for group in sorted((each for each in self._groups.values() if each.waiting), key=turn):
            digest = next(iter(group.waiting))
            is_at_limit = digest not in group.held and len(group.held) >= self._group_limit
            if not is_at_limit and digest != self._closed and self._make_place(digest):
                return group
            if is_at_limit or group.tenant is None:  # Interactive requests never wait for the sake of batch ones.
                group.closed = min(group.held, key=group.held.__getitem__, default=None)
            elif self._closed is None:
                self._closed = min(self._entries, key=self._busyness)
        return None

    def _make_place(self, digest: str) -> bool:
        entries = self._entries
        if digest in entries or len(entries) < self._capacity:
            return True
        if idle := next((key for key, entry in entries.items() if entry.adapter and not entry.leases), None):
            del entries[idle]
        return idle is not None

    def _busyness(self, digest: str) -> tuple[int, int]:
        """A batch-priority request may not run for a long time, so those count first."""
        batch = self._groups.get(None)
        return batch.held[digest] if batch else 0, len(self._entries[digest].leases)

    async def _load(self, digest: str, entry: _Entry, load: Load) -> None:
        outcome: PackedAdapter | Exception
        try:
            outcome = entry.adapter = await load()
        except Exception as error:
            outcome = error
            del self._entries[digest]
            for group in self._groups.values():
                del group.held[digest]
        for lease in entry.leases:
            lease.finish(outcome)
        entry.task = None
        self._serve_waiting()
