"""Owns the page ids. Every page is free, cached in the radix tree, or private to one sequence."""

from dataclasses import dataclass

from trunkline_worker.core.radix import Node, RadixTree


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages. The first `num_shared` are in the tree, locked by `hold`; the rest are private."""

    pages: list[int]
    hold: Node
    changed: bool = True

    @property
    def num_shared(self) -> int:
        return self.hold.end


class KVCache:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.tree = RadixTree(4 * num_pages)
        self._free = list(range(num_pages, 0, -1))  # Page 0 is padding.

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_available(self) -> int:
        return len(self._free) + self.tree.num_evictable

    def open(self, hashes: list[bytes], limit: int, num_tokens: int) -> PageTable | None:
        """A table for `num_tokens` that reuses up to `limit` cached pages, or None if the rest do not fit."""
        # Lock first: the matched pages must not be counted as room for the others.
        hold, pages = self.tree.extend(self.tree.root, hashes, limit)
        table = PageTable(pages, hold)
        if self.grow(table, num_tokens):
            return table
        self.close(table)
        return None

    def grow(self, table: PageTable, num_tokens: int) -> bool:
        count = -(-num_tokens // self.page_size) - len(table.pages)
        if count > self.num_available:
            return False
        if count > 0:
            if count > len(self._free):
                self._free += reversed(self.tree.evict(count - len(self._free)))
            table.pages += reversed(self._free[-count:])
            table.changed = True
            del self._free[-count:]
        return True

    def publish(self, table: PageTable, hashes: list[bytes], count: int) -> None:
        """Share the table's first `count` pages. Where the tree has them already, its pages replace the table's."""
        start = table.num_shared
        table.hold, existing = self.tree.extend(table.hold, hashes, count)
        end = table.num_shared
        if existing:
            copies, table.pages[start:end] = table.pages[start:end], existing
            table.changed = True
            self._free += copies
        if end < count:
            table.hold = self.tree.append(table.hold, hashes[end:count], table.pages[end:count])

    def close(self, table: PageTable) -> None:
        self._free += reversed(table.pages[table.num_shared :])
        self.tree.release(table.hold)
