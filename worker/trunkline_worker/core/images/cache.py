"""The embeddings of images by digest, and the images that are on their way to it."""

import itertools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from trunkline_worker.core.image_parts import ImageJob, ImageTotals, PlacedImage


class Urgency(IntEnum):
    """An image may evict only less urgent ones. Those that running sequences need next are soon used and let go."""

    UNUSED = 0
    LATER = 1
    NEXT_OF_WAITING_BATCH = 2  # It may wait for as long as interactive sequences take every row.
    NEXT_OF_WAITING = 3
    NEXT_OF_RUNNING = 4


class Demand(NamedTuple):
    image: PlacedImage
    urgency: Urgency


@dataclass(eq=False, slots=True, kw_only=True)
class PendingImage:
    ticket: int  # It is new each time that an image must be fetched.
    num_tokens: int
    job: ImageJob | None = None  # None until its file has been fetched and decoded.


class EmbeddingCache:
    """Sizes are in image tokens. A plan refers to its own embeddings, so they may be evicted while it is in flight."""

    def __init__(self, capacity: int, max_pending_tokens: int) -> None:
        """Both must fit the largest image. `max_pending_tokens` bounds the files and pixels in memory."""
        self.capacity = capacity
        self.pending: dict[bytes, PendingImage] = {}
        self.num_cached_tokens = 0
        self._max_pending_tokens = min(capacity, max_pending_tokens)
        self._embeddings: OrderedDict[bytes, Any] = OrderedDict()  # The least recently used is first.
        self._tickets = itertools.count()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._embeddings

    def read(self, digest: bytes) -> Any:
        self._embeddings.move_to_end(digest)
        return self._embeddings[digest]

    def reserve(self, demands: Mapping[bytes, Demand], totals: ImageTotals) -> None:
        """Drop the pending images that nobody wants now, and make room for wanted ones in order."""
        self.pending = {digest: each for digest, each in self.pending.items() if digest in demands}
        num_pending_tokens = sum(each.num_tokens for each in self.pending.values())
        refused = Urgency.UNUSED  # Small images must not keep a large one out, unless they are more urgent.
        for digest, (image, urgency) in demands.items():
            if urgency <= refused or digest in self.pending or digest in self._embeddings:
                continue
            needed = num_pending_tokens + image.num_tokens
            if needed <= self._max_pending_tokens and self._evict(needed, urgency, demands, totals):
                self.pending[digest] = PendingImage(ticket=next(self._tickets), num_tokens=image.num_tokens)
                num_pending_tokens = needed
            else:
                refused = urgency

    def store_finished(self, totals: ImageTotals) -> None:
        for digest, each in list(self.pending.items()):
            if each.job is not None and each.job.embeddings is not None:
                del self.pending[digest]
                self._embeddings[digest] = each.job.embeddings
                self.num_cached_tokens += each.num_tokens
                totals.computed += 1

    def _evict(self, needed: int, urgency: Urgency, demands: Mapping[bytes, Demand], totals: ImageTotals) -> bool:
        """Leave room for `needed` tokens beside the cached ones, or else evict nothing and return False."""
        if (excess := self.num_cached_tokens + needed - self.capacity) <= 0:
            return True
        unused = (digest for digest in self._embeddings if digest not in demands)
        wanted = [digest for digest in reversed(list(demands)) if digest in self and demands[digest].urgency < urgency]
        victims = []
        for digest in itertools.chain(unused, sorted(wanted, key=lambda digest: demands[digest].urgency)):
            victims.append(digest)
            if (excess := excess - len(self._embeddings[digest])) <= 0:
                break
        else:
            return False
        self.num_cached_tokens -= sum(len(self._embeddings.pop(digest)) for digest in victims)
        totals.evictions += len(victims)
        return True
