"""The messages between the cache tiers and what copies their bytes. Like a step's, they are sent to every rank.

An entry is what one key of the prefix cache names: a page, a page's sliding-window layers, or a recurrent state. It
takes one or more pages of the KV cache, and as many slots of host memory.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

# save: pages to slots. load: slots to pages. write: slots to disk. read: disk to slots.
Kind = Literal["save", "load", "write", "read"]


class Copy(NamedTuple):
    id: int
    kind: Kind
    keys: tuple[bytes, ...]
    slots: tuple[tuple[int, ...], ...]  # For each key.
    pages: tuple[int, ...] = ()  # For all keys together. Empty for the disk.


class Copied(NamedTuple):
    id: int
    num_entries: int  # The leading entries that were copied. Only the disk can fall short.
    seconds: float


class Exchange(NamedTuple):
    """Starts copies. Saves and loads run in order, after the steps that were launched before them."""

    copies: tuple[Copy, ...]
    awaits_saves: bool  # The next step overwrites a page that is being saved.


class Copier(Protocol):
    def exchange(self, message: Exchange) -> Sequence[Copied]:
        """Return the copies that have finished since the last call. It never waits for the disk."""

    def wait_for_copies(self) -> None:
        """Wait a few milliseconds, or until a copy finishes."""

    def take_disk_changes(self) -> dict[bytes, bool]:
        """Return the keys that any worker stored on the disk (True) or removed from it since the last call."""

    def close(self) -> None:
        """Finish the copies, unless the disk takes too long, and free the host memory."""
