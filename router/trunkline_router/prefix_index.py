"""What a router knows of one worker's cache."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence


class PrefixIndex:
    """The pages that the worker reported, and those of the prompts that were just sent to it."""

    def __init__(self) -> None:
        self._cached: set[bytes] = set()
        self._booked: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._cached) + len(self._booked)

    def update(self, stored: Iterable[bytes], evicted: Iterable[bytes] = ()) -> None:
        self._cached.difference_update(evicted)
        self._cached.update(stored)

    def book(self, hashes: Iterable[bytes]) -> None:
        for key in hashes:
            self._booked[key] = self._booked.get(key, 0) + 1

    def unbook(self, hashes: Iterable[bytes]) -> None:
        for key in hashes:
            self._booked[key] -= 1
            if not self._booked[key]:
                del self._booked[key]

    def match(self, hashes: Sequence[bytes]) -> int:
        """How many leading pages it has. A cache never holds a page without those before it, so bisect."""
        return bisect_left(hashes, True, key=lambda key: key not in self._cached and key not in self._booked)
