"""When a prefix is loaded from host memory or disk. Workers decide by this rule, and routers predict them by it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from trunkline_protos.cache_shape import STATE, WINDOW, CacheShape
from trunkline_protos.load import Speeds

# A key of the prefix cache with one of these appended says that a tier has a copy.
HOST, DISK = b"h", b"d"


class TierHit(NamedTuple):
    depth: int  # The pages that a sequence skips after the load.
    load_seconds: float
    compute_seconds: float  # Of the prefill that the load replaces.

    @property
    def saved_seconds(self) -> float:
        return self.compute_seconds - self.load_seconds


class Prefix(NamedTuple):
    """The pages that a sequence could reuse, and what a worker has of them."""

    hashes: Sequence[bytes]
    matched: int  # The KV cache has this many of them.
    shape: CacheShape
    is_cached: Callable[[bytes], bool]  # For any key but a bare hash.
    stride: int = 1  # Above 1, only a sample of the pages is looked up, so the results are estimates.

    def missing(self, depth: int) -> Iterator[tuple[bytes, int]]:
        """Yield each key that the KV cache lacks for a hit of `depth` pages, and the pages that it takes."""
        shape, hashes, stride = self.shape, self.hashes, self.stride
        yield from ((hashes[index], min(stride, depth - index)) for index in range(self.matched, depth, stride))
        others = [(key + WINDOW, shape.window_pages) for key in hashes[max(0, depth - shape.window_span) : depth]]
        others += [(hashes[depth - 1] + STATE, shape.state_pages)] if shape.state_pages else []
        yield from ((key, count) for key, count in others if not self.is_cached(key))

    def reach(self, tiers: Sequence[bytes]) -> int:
        """How many leading pages are in the KV cache or in one of `tiers`."""
        hashes, found, end = self.hashes, self.matched, len(self.hashes)
        for index in range(self.matched, end, self.stride):
            if not self._is_in(tiers, hashes[index]):
                end = index
                break
            found = index + 1
        return bisect_left(hashes, True, found, end, key=lambda key: not self._is_in(tiers, key))

    def best_hit(self, speeds: Speeds, page_size: int, host_seconds: float, disk_seconds: float) -> TierHit | None:
        """Return the load that saves the most time, even if that is negative. The seconds are for one page."""
        skipped, hits = self.shape.usable(self.hashes, self.matched, self.is_cached), []
        for tiers in [(HOST,)] if disk_seconds == math.inf else [(HOST,), (HOST, DISK)]:
            if (depth := self._usable(tiers)) > skipped:
                copying = sum(
                    count * (host_seconds if self.is_cached(key + HOST) else disk_seconds)
                    for key, count in self.missing(depth)
                )
                computing = speeds.prefill_seconds((depth - skipped) * page_size, depth * page_size)
                hits.append(TierHit(depth, speeds.step_seconds + copying, computing))  # A load sits out one step.
        return max(hits, key=lambda hit: (hit.saved_seconds, hit.depth), default=None)

    def _usable(self, tiers: Sequence[bytes]) -> int:
        return self.shape.usable(
            self.hashes, self.reach(tiers), lambda key: self.is_cached(key) or self._is_in(tiers, key)
        )

    def _is_in(self, tiers: Sequence[bytes], key: bytes) -> bool:
        return any(self.is_cached(key + tier) for tier in tiers)
