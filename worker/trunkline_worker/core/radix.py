"""A radix tree of cached pages, keyed by their chained hashes, with least-recently-used eviction."""

from collections import OrderedDict
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Node:
    """A run of pages. Holding a node locks every page from the root to its end."""

    parent: "Node | None" = None
    hashes: list[bytes] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    end: int = 0  # Pages from the root to the end of this node.
    num_locks: int = 0
    children: dict[bytes, "Node"] = field(default_factory=dict)

    def path(self) -> list["Node"]:
        """This node and its ancestors, without the root."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes


class RadixTree:
    def __init__(self, num_remembered: int = 0) -> None:
        """The last `num_remembered` evicted hashes are kept, to tell what a larger pool would have saved."""
        self._num_remembered = num_remembered
        self._evicted: OrderedDict[bytes, None] = OrderedDict()
        self.root = Node()
        self.num_pages = 0
        self.num_evictable = 0
        # Unlocked nodes, oldest first. A path is unlocked from its leaf up, so the first one is always a leaf.
        self._evictable: OrderedDict[Node, None] = OrderedDict()
        self._changes: dict[bytes, bool] = {}

    def match(self, hashes: list[bytes], limit: int) -> int:
        """How many of the first `limit` pages are cached."""
        return self._descend(self.root, hashes, limit)[1]

    def count_evicted(self, hashes: list[bytes], start: int, limit: int) -> int:
        return next((index for index in range(start, limit) if hashes[index] not in self._evicted), limit) - start

    def extend(self, held: Node, hashes: list[bytes], limit: int) -> tuple[Node, list[int]]:
        """Move a hold down over cached pages, up to `limit` from the root. Returns it and the pages passed."""
        node, depth = self._descend(held, hashes, limit)
        if depth < node.end:
            node = self._split(node, depth)
        runs = []
        passed = node
        while passed is not held and passed.parent is not None:
            if passed.num_locks == 0:
                del self._evictable[passed]
                self.num_evictable -= len(passed.pages)
            passed.num_locks += 1
            runs.append(passed.pages)
            passed = passed.parent
        return node, [page for run in reversed(runs) for page in run]

    def append(self, held: Node, hashes: list[bytes], pages: list[int]) -> Node:
        """Cache pages right after a hold, where `extend` found none. Returns the hold, moved over them."""
        if held is self.root or held.children or held.num_locks > 1:
            child = Node(held, end=held.end, num_locks=1)
            held.children[hashes[0]] = child
            held = child
        held.hashes += hashes
        held.pages += pages
        held.end += len(pages)
        self.num_pages += len(pages)
        self._note(hashes, stored=True)
        return held

    def release(self, held: Node) -> None:
        for node in held.path():
            node.num_locks -= 1
            if node.num_locks == 0:
                self._evictable[node] = None
                self.num_evictable += len(node.pages)

    def evict(self, count: int) -> list[int]:
        """Remove `count` evictable pages, from the ends of the least recently used branches."""
        freed: list[int] = []
        while len(freed) < count:
            leaf = next(iter(self._evictable))
            keep = max(0, len(leaf.pages) - (count - len(freed)))
            if keep == 0 and leaf.parent is not None:
                del self._evictable[leaf], leaf.parent.children[leaf.hashes[0]]
            freed += leaf.pages[keep:]
            self._note(leaf.hashes[keep:], stored=False)
            leaf.end -= len(leaf.pages) - keep
            del leaf.pages[keep:], leaf.hashes[keep:]
        self.num_pages -= count
        self.num_evictable -= count
        return freed

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes stored and evicted since the last call. Changes that undo each other are left out."""
        changes, self._changes = self._changes, {}
        return [key for key, stored in changes.items() if stored], [
            key for key, stored in changes.items() if not stored
        ]

    def _note(self, hashes: list[bytes], stored: bool) -> None:
        for key in hashes:
            if self._changes.pop(key, None) is None:
                self._changes[key] = stored
            if stored:
                self._evicted.pop(key, None)
            else:
                self._evicted[key] = None
        while len(self._evicted) > self._num_remembered:
            self._evicted.popitem(last=False)

    def _descend(self, node: Node, hashes: list[bytes], limit: int) -> tuple[Node, int]:
        """The deepest node that the hashes enter, and how many pages from the root match."""
        depth = node.end
        while depth == node.end and depth < limit and (child := node.children.get(hashes[depth])):
            # A hash covers all before it, so the matching pages are a prefix and bisection finds its end.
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
        """Cut a node in two and return the head. The tail keeps its identity, so existing holds stay valid."""
        assert tail.parent is not None
        cut = len(tail.pages) - (tail.end - depth)
        head = Node(tail.parent, tail.hashes[:cut], tail.pages[:cut], depth, tail.num_locks, {tail.hashes[cut]: tail})
        tail.parent.children[head.hashes[0]] = head
        tail.parent = head
        del tail.hashes[:cut], tail.pages[:cut]
        if head.num_locks == 0:
            self._evictable[head] = None
        return head
