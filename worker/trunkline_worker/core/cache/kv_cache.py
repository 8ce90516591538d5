"""Allocates the KV cache's pages, by id. The tensors themselves belong to the runtime."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trunkline_protos.cache_shape import PLAIN, CacheShape
from trunkline_protos.load import Speeds
from trunkline_worker.core.cache.radix import Node, RadixTree
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.step import StatePlan, StepPlan, WindowTable


@dataclass(eq=False, slots=True, kw_only=True)
class PageTable:
    """One sequence's pages. The first `num_shared` are in the prefix cache, and the rest are private to it."""

    sequence: Sequence
    pages: list[int]
    last_node: Node  # The radix node at which the shared pages end. The table holds a lock on it.
    num_matched: int  # The pages that the prefix cache had when it was opened. A hybrid model may skip fewer.
    num_slots: int = 0  # The tokens that every layer has room for.
    max_end: int = sys.maxsize  # How far draft tokens may extend the chunk that was planned last.
    initial_state: tuple[int, ...] = ()  # The pages of the snapshot that it starts from.
    changed: bool = True  # The runner has not been sent the current pages.

    @property
    def num_shared(self) -> int:
        return self.last_node.end

    def take_update(self) -> tuple[tuple[int, ...] | None, WindowTable | None]:
        """Return a chunk's `pages` and `window`, which are None if they have not changed since the last call."""
        if not self.changed:
            return None, None
        self.changed = False
        return tuple(self.pages), self._window_table()

    def _window_table(self) -> WindowTable | None:
        return None


class KVCache:
    """A page allocator with prefix caching. Every page is free, in the radix tree, or private to one sequence.

    This class serves models that keep every page. `HybridCache` adds recurrent state and sliding windows, and
    `TieredCache` adds host memory and disk.
    """

    shape: CacheShape = PLAIN

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.max_length = num_pages * page_size  # Of a sequence that has the cache to itself.
        self.tree = RadixTree(eviction_history=4 * num_pages)
        self._free_pages = list(range(num_pages, 0, -1))  # Page 0 is reserved for padding.
        self.speeds = Speeds()  # The engine's, to compare a load from a tier with a prefill.
        self.wake: Callable[[], None] = lambda: None  # Makes an idle engine step. Any thread may call it.

    @property
    def num_free(self) -> int:
        return len(self._free_pages)

    @property
    def num_available(self) -> int:
        """The pages that can be allocated: the free ones, and the cached ones that no sequence is using."""
        return len(self._free_pages) + self.tree.num_evictable

    @property
    def is_copying(self) -> bool:
        """Whether `copy_pages` has work, even if no sequence has."""
        return False

    def emptied(self) -> "KVCache":
        """Return a new cache with the same settings, but no tiers."""
        return KVCache(self.num_pages, self.page_size)

    def match(self, hashes: list[bytes], limit: int) -> int:
        """Return how many pages of `hashes[:limit]` a sequence would not have to compute."""
        return self.tree.match(hashes, limit)

    def open(self, sequence: Sequence, limit: int, num_tokens: int) -> PageTable | None:
        """Return a table for `num_tokens` that reuses up to `limit` cached pages, or None if the rest do not fit."""
        # Lock the cached prefix first, so that its pages are not evicted to make room for the rest.
        table = self._lock_prefix(sequence, limit)
        if self.grow(table, num_tokens):
            return table
        self.close(table)
        return None

    def grow(self, table: PageTable, num_tokens: int) -> bool:
        """Add pages until the table holds `num_tokens`, evicting if needed. Returns False if there are too few."""
        count = -(-num_tokens // self.page_size) - len(table.pages)
        if count > self.num_available:
            return False
        if count > 0:
            table.pages += self._allocate(count)
            table.changed = True
        table.num_slots = len(table.pages) * self.page_size
        return True

    def end_of_prefill(self, table: PageTable, start: int, end: int, waiting: Iterable[Sequence]) -> int:
        """Return where a prefill chunk must stop, at most `end`. `waiting` has sequences that may share its prefix."""
        return end

    def plan_state(self, table: PageTable, end: int, num_final: int) -> StatePlan | None:
        """Plan the recurrent state for a chunk. Positions from `num_final` on may be computed again later."""
        return None

    def cache_pages(self, table: PageTable, num_computed: int) -> None:
        """Put the full pages among the table's first `num_computed` positions in the prefix cache.

        If another sequence has cached some of them already, the table switches to those and frees its duplicates.
        """
        if (count := num_computed // self.page_size) <= (start := table.last_node.end):
            return
        hashes = table.sequence.hashes(self.page_size)
        table.last_node, existing = self.tree.lock_prefix(table.last_node, hashes, count)
        end = table.num_shared
        if existing:
            self._free_pages += table.pages[start:end]
            table.pages[start:end] = existing
            table.changed = True
        if end < count:
            table.last_node = self.tree.append(table.last_node, hashes[end:count], table.pages[end:count])

    def close(self, table: PageTable) -> None:
        """Free the table's private pages. Its shared pages stay cached until they are evicted."""
        self._free_pages += reversed(table.pages[table.num_shared :])
        self.tree.unlock(table.last_node)

    def is_loading(self, sequence: Sequence) -> bool:
        """Whether `open` gave this sequence no table only because its prefix is on the way from a tier."""
        return False

    def copy_pages(self, plan: StepPlan | None = None, *, is_idle: bool = False) -> None:
        """Start and finish copies to and from the tiers. It must be called with each plan, before its launch.

        With `is_idle`, it may wait a few milliseconds for a copy.
        """

    def tier_page_seconds(self) -> tuple[float, float]:
        """The time to load a page from host memory, and from disk. Both are 0 if there are no tiers."""
        return 0.0, 0.0

    def shut_down(self) -> None:
        """Finish saving to the tiers, and release their memory and threads. The cache cannot be used afterwards."""

    def _lock_prefix(self, sequence: Sequence, limit: int) -> PageTable:
        last_node, pages = self.tree.lock_prefix(self.tree.root, sequence.hashes(self.page_size), limit)
        return PageTable(sequence=sequence, pages=pages, last_node=last_node, num_matched=len(pages))

    def _allocate(self, count: int) -> list[int]:
        if count > len(self._free_pages):
            self._evict(count)
        pages = self._free_pages[: -count - 1 : -1]
        del self._free_pages[-count:]
        return pages

    def _evict(self, count: int) -> None:
        """Evict until `count` pages are free."""
        self._free_pages += reversed(self.tree.evict(count - len(self._free_pages)))
