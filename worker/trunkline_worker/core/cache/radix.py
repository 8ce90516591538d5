"""The prefix cache: a radix tree of KV pages with least-recently-used eviction.

Pages are keyed by chained hashes, so a page's hash identifies all the tokens up to the end of that page.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True, kw_only=True)
class Node:
    """A run of consecutive pages. Locking a node also locks its ancestors, and locked pages cannot be evicted."""

    parent: "Node | None" = None
    hashes: list[bytes] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    end: int = 0  # The number of pages from the root to the end of this node.
    num_locks: int = 0
    children: dict[bytes, "Node"] = field(default_factory=dict)

    def path(self) -> list["Node"]:
        """Return this node and its ancestors, without the root."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes

    def holder_of(self, depth: int) -> "Node":
        """Return this node or the ancestor that has the page which ends at `depth`. This one may have been evicted."""
        node = self
        while node.parent is not None and node.end - len(node.pages) >= depth:
            node = node.parent
        return node

    def hashes_before(self, depth: int) -> Iterator[bytes]:
        """Yield the hashes of the first `depth` pages on its path, from last to first."""
        for node in self.holder_of(depth).path():
            count = min(depth, node.end) - (node.end - len(node.hashes))
            yield from map(node.hashes.__getitem__, reversed(range(count)))


class ChangeLog:
    """The keys that entered and left the prefix cache, for the routers' prefix indexes."""

    def __init__(self) -> None:
        self.num_stored = 0
        self._changes: dict[bytes, bool] = {}  # True for a key that was stored, and False for one that was evicted.

    def record(self, keys: list[bytes], stored: bool) -> None:
        self.num_stored += len(keys) if stored else -len(keys)
        for key in keys:
            if self._changes.pop(key, None) is None:
                self._changes[key] = stored

    def take(self) -> tuple[list[bytes], list[bytes]]:
        """Return the keys stored and those evicted since the last call, without changes that cancel out."""
        changes, self._changes = self._changes, {}
        stored = [key for key, is_stored in changes.items() if is_stored]
        evicted = [key for key, is_stored in changes.items() if not is_stored]
        return stored, evicted


class RadixTree:
    """Finds, locks, stores and evicts cached pages."""

    def __init__(self, eviction_history: int = 0) -> None:
        """The last `eviction_history` evicted hashes are kept, to count the misses that a larger cache would avoid."""
        self.eviction_history = eviction_history
        self._evicted: OrderedDict[bytes, None] = OrderedDict()
        self.root = Node()
        self.changes = ChangeLog()
        self.num_evictable = 0
        # Unlocked nodes, oldest first. A path is unlocked from its leaf up, so the first one is always a leaf.
        self._evictable: OrderedDict[Node, None] = OrderedDict()

    def match(self, hashes: list[bytes], limit: int) -> int:
        """Return the length, in pages, of the longest cached prefix of `hashes[:limit]`."""
        return self._descend(self.root, hashes, limit)[1]

    def count_evicted(self, hashes: list[bytes], start: int, limit: int) -> int:
        """Count the consecutive pages of `hashes[start:limit]`, from its beginning, that were recently evicted."""
        return next((index for index in range(start, limit) if hashes[index] not in self._evicted), limit) - start

    def lock_prefix(self, locked: Node, hashes: list[bytes], limit: int) -> tuple[Node, list[int]]:
        """Extend a lock from the node `locked` over the cached prefix of `hashes[:limit]`.

        Returns the node that the caller now has locked, and the pages that the lock gained.
        """
        node, depth = self._descend(locked, hashes, limit)
        if depth < node.end:
            node = self._split(node, depth)
        runs = []
        ancestor = node
        while ancestor is not locked and ancestor.parent is not None:
            if ancestor.num_locks == 0:
                del self._evictable[ancestor]
                self.num_evictable -= len(ancestor.pages)
            ancestor.num_locks += 1
            runs.append(ancestor.pages)
            ancestor = ancestor.parent
        return node, [page for run in reversed(runs) for page in run]

    def append(self, locked: Node, hashes: list[bytes], pages: list[int]) -> Node:
        """Store pages after the node `locked`, where `lock_prefix` found none. Returns the node now locked."""
        if locked is self.root or locked.children or locked.num_locks > 1:
            child = Node(parent=locked, end=locked.end, num_locks=1)
            locked.children[hashes[0]] = child
            locked = child
        locked.hashes += hashes
        locked.pages += pages
        locked.end += len(pages)
        self._log_change(hashes, stored=True)
        return locked

    def unlock(self, locked: Node) -> None:
        """Release one lock on a node and its ancestors. Those with no lock left become evictable."""
        for node in locked.path():
            node.num_locks -= 1
            if node.num_locks == 0:
                self._evictable[node] = None
                self.num_evictable += len(node.pages)

    def evict(self, count: int) -> list[int]:
        """Remove `count` evictable pages, from the ends of the least recently used branches."""
        freed: list[int] = []
        while len(freed) < count:
            leaf = next(iter(self._evictable))
            freed += self.trim(leaf, min(len(leaf.pages), count - len(freed)))
        return freed

    def trim(self, leaf: Node, count: int) -> list[int]:
        """Remove the last `count` pages of an unlocked leaf, and return them."""
        keep = len(leaf.pages) - count
        if keep == 0 and leaf.parent is not None:
            del self._evictable[leaf], leaf.parent.children[leaf.hashes[0]]
        freed = leaf.pages[keep:]
        self._log_change(leaf.hashes[keep:], stored=False)
        del leaf.pages[keep:], leaf.hashes[keep:]
        leaf.end -= count
        self.num_evictable -= count
        return freed

    def _log_change(self, hashes: list[bytes], stored: bool) -> None:
        self.changes.record(hashes, stored)
        for key in hashes:
            if stored:
                self._evicted.pop(key, None)
            else:
                self._evicted[key] = None
        while len(self._evicted) > self.eviction_history:
            self._evicted.popitem(last=False)

    def _descend(self, node: Node, hashes: list[bytes], limit: int) -> tuple[Node, int]:
        """Return the deepest node that `hashes[:limit]` reaches into, and how many pages from the root match."""
        depth = node.end
        while depth == node.end and depth < limit and (child := node.children.get(hashes[depth])):
            # If a chained hash matches, so do all before it. So a binary search finds the end of the match.
            low, high = 1, min(len(child.hashes), limit - depth)
            while low < high:
                middle = (low + high + 1) // 2
                if child.hashes[middle - 1] == hashes[depth + middle - 1]:
                    low = middle
                else:
                    high = middle - 1
            node, depth = child, depth + low
        return node, depth

    def _split(self, tail: Node, depth: int) -> Node:
        """Split a node at `depth` and return the head. The tail stays the same object, so locks on it stay valid."""
        assert tail.parent is not None
        cut = len(tail.pages) - (tail.end - depth)
        head = Node(
            parent=tail.parent,
            hashes=tail.hashes[:cut],
            pages=tail.pages[:cut],
            end=depth,
            num_locks=tail.num_locks,
            children={tail.hashes[cut]: tail},
        )
        tail.parent.children[head.hashes[0]] = head
        tail.parent = head
        del tail.hashes[:cut], tail.pages[:cut]
        if head.num_locks == 0:
            self._evictable[head] = None
        return head
