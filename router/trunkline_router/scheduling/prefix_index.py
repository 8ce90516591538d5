"""The router's index of one worker's prefix cache."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from trunkline_protos.cache_shape import PLAIN, CacheShape
from trunkline_protos.cache_tiers import Prefix

_REPORTED = 1
_PENDING = 2
_TIER_SAMPLES = 32  # A tier may have gaps, so no binary search works. This bounds the cost of a long prompt instead.


class PrefixIndex:
    """The hashes of the pages that a worker reported as cached, plus those of prompts that were just sent to it.

    The keys of what its host memory and disk hold are among the reported ones.
    """

    def __init__(self, shape: CacheShape = PLAIN) -> None:
        self._shape = shape
        self.num_reported = 0
        self._pages: dict[bytes, int] = {}  # _REPORTED if it was reported, plus _PENDING for each pending request.

    def __len__(self) -> int:
        return len(self._pages)

    def update(self, stored: Iterable[bytes], evicted: Iterable[bytes] = ()) -> None:
        """Apply the cache events of one report."""
        for key in evicted:
            if self._pages.get(key, 0) & _REPORTED:
                self.num_reported -= 1
                self._decrement(key, _REPORTED)
        for key in stored:
            marks = self._pages.get(key, 0)
            self.num_reported += not marks & _REPORTED
            self._pages[key] = marks | _REPORTED

    def replace(self, snapshot: Iterable[bytes]) -> None:
        """Replace all reported pages with a snapshot. Pending pages are kept."""
        self.update(snapshot, evicted=list(self._pages))

    def add_pending(self, hashes: Iterable[bytes]) -> None:
        """Count a prompt's pages as cached before the worker reports them, so that requests sharing them follow it."""
        for key in hashes:
            self._pages[key] = self._pages.get(key, 0) + _PENDING

    def remove_pending(self, hashes: Iterable[bytes]) -> None:
        for key in hashes:
            self._decrement(key, _PENDING)

    def match(self, reversed_hashes: Sequence[bytes]) -> int:
        """Return how many of a prompt's leading pages the worker could skip, given their hashes from last to first.

        A cache never holds a page without those before it, so a binary search works, and it runs entirely in C.
        """
        index = bisect_left(reversed_hashes, True, key=self._pages.__contains__)
        matched = len(reversed_hashes) - index
        # A worker that has yet to compute a page will save the state there for a request that is waiting for it.
        if not matched or not self._shape.is_hybrid or not self._pages[reversed_hashes[index]] & _REPORTED:
            return matched
        return self._shape.usable(reversed_hashes[::-1], matched, self._pages.__contains__)

    def prefix(self, hashes: Sequence[bytes]) -> Prefix:
        """Describe what the worker has of a prompt, in its KV cache and in its tiers."""
        matched = bisect_left(hashes, True, key=lambda key: key not in self._pages)
        return Prefix(
            hashes, matched, self._shape, self._pages.__contains__, 1 + (len(hashes) - matched) // _TIER_SAMPLES
        )

    def _decrement(self, key: bytes, amount: int) -> None:
        if marks := self._pages[key] - amount:
            self._pages[key] = marks
        else:
            del self._pages[key]
