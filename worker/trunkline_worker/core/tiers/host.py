"""Allocates the slots of host memory, and evicts the least recently used entries."""

from collections import OrderedDict
from dataclasses import dataclass

from trunkline_protos.cache_tiers import HOST
from trunkline_worker.core.cache.radix import ChangeLog


@dataclass(eq=False, slots=True)
class HostEntry:
    key: bytes
    slots: tuple[int, ...]
    is_ready: bool = False  # Its bytes have arrived.
    num_pins: int = 1  # The copies that use its slots.


class HostTier:
    def __init__(self, num_slots: int, changes: ChangeLog) -> None:
        self.num_slots = num_slots
        self.entries: dict[bytes, HostEntry] = {}
        self.num_available = num_slots  # Free, or in an entry with no pin.
        self._free = list(range(num_slots - 1, -1, -1))
        self._evictable: OrderedDict[bytes, HostEntry] = OrderedDict()
        self._changes = changes

    @property
    def num_used(self) -> int:
        return self.num_slots - len(self._free)

    def has(self, key: bytes) -> bool:
        return (entry := self.entries.get(key)) is not None and entry.is_ready

    def reserve(self, key: bytes, count: int) -> HostEntry | None:
        """Return a new, pinned entry to copy into, or None if too many slots are pinned."""
        if count > self.num_available:
            return None
        while count > len(self._free):
            _, oldest = self._evictable.popitem(last=False)
            self._remove(oldest)
            self._changes.record([oldest.key + HOST], stored=False)
        self.num_available -= count
        entry = self.entries[key] = HostEntry(key, tuple(self._free.pop() for _ in range(count)))
        return entry

    def mark_ready(self, entry: HostEntry) -> None:
        entry.is_ready = True
        self._changes.record([entry.key + HOST], stored=True)

    def pin(self, key: bytes) -> HostEntry:
        entry = self.entries[key]
        if not entry.num_pins:
            del self._evictable[key]
            self.num_available -= len(entry.slots)
        entry.num_pins += 1
        return entry

    def unpin(self, entry: HostEntry) -> None:
        """An entry whose bytes never arrived is removed."""
        entry.num_pins -= 1
        if entry.num_pins:
            return
        self.num_available += len(entry.slots)
        if entry.is_ready:
            self._evictable[entry.key] = entry
        else:
            self._remove(entry)

    def touch(self, key: bytes) -> None:
        if key in self._evictable:
            self._evictable.move_to_end(key)

    def _remove(self, entry: HostEntry) -> None:
        del self.entries[entry.key]
        self._free += entry.slots
