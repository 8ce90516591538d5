"""Schedules the vision tower beside the language model, within each step's token budget.

A sequence is parked, with no row or pages, until the first image after its prefix cache hit has embeddings. Once it
runs, its chunks stop before any later image that has none yet. Only those images are fetched and computed, so one that
lies in cached pages costs nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Protocol

from trunkline_worker.core.image_parts import ImageJob, ImageTotals, PlacedImage, Tower
from trunkline_worker.core.images.cache import Demand, EmbeddingCache, Urgency
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.step import Chunk, ImageEmbeddings, chunk_end


class Progress(Protocol):
    @property
    def num_scheduled(self) -> int: ...


@dataclass(slots=True)
class _Claim:
    """A sequence's need for its images."""

    sequence: Sequence
    start: int  # Where its prefix cache hit ended.
    running: Progress | None = None

    def remaining(self) -> list[PlacedImage]:
        position = self.running.num_scheduled if self.running else self.start
        images = self.sequence.images
        return [each for each in images if each.end > position] if images[-1].end > position else []


class ImageScheduler:
    """A text model's has no tower, and is never given a sequence with images."""

    def __init__(
        self, tower: Tower | None = None, cache: EmbeddingCache | None = None, *, is_bidirectional: bool = False
    ) -> None:
        self.cache = cache or EmbeddingCache(0, 0)
        self.parked: dict[int, Sequence] = {}
        self.queued_tokens = 0  # The tower's work for interactive sequences.
        self.tower = tower
        self._is_bidirectional = is_bidirectional
        self._claims: dict[int, _Claim] = {}
        self._budget: int | None = None  # What this step's plans have left for the tower.
        self._last_served: dict[str, int] = {}  # For each tenant with a claim, when an image of its last finished.

    @property
    def wanted(self) -> Mapping[bytes, int]:
        """The digests of the images whose files are needed, each with its ticket."""
        return {digest: each.ticket for digest, each in self.cache.pending.items() if each.job is None}

    def deliver(self, digest: bytes, job: ImageJob) -> None:
        if (pending := self.cache.pending.get(digest)) and pending.job is None:
            pending.job = job

    def park(self, sequence: Sequence, start: int) -> bool:
        """Take a sequence that would start at `start`, if the first image that it needs has no embeddings."""
        claim = _Claim(sequence, start)
        if not self._is_stalled(claim):
            return False
        self._claims[sequence.id], self.parked[sequence.id] = claim, sequence
        return True

    def take_ready(self) -> list[Sequence]:
        """Return the parked sequences that can start now. They keep their claim on their images while they wait."""
        ready = [each for each in self.parked if not self._is_stalled(self._claims[each])]
        return [self.parked.pop(each) for each in ready]

    def admit(self, sequence: Sequence, running: Progress, totals: ImageTotals, *, is_new: bool) -> ImageTotals:
        claim = self._claims[sequence.id] = _Claim(sequence, running.num_scheduled, running)
        count, hits = len(sequence.images), len(sequence.images) - len(claim.remaining())
        counted = replace(totals, prompt_images=totals.prompt_images + count, prefix_hits=totals.prefix_hits + hits)
        return counted if is_new else totals

    def forget(self, sequence_id: int) -> Sequence | None:
        """Drop a sequence's claim, and return the sequence if it was parked."""
        self._claims.pop(sequence_id, None)
        return self.parked.pop(sequence_id, None)

    def end_of_chunk(self, sequence: Sequence, start: int, end: int) -> int:
        """Stop before an image without embeddings. The result exceeds `end` if an image must be taken whole."""
        for each in sequence.images:
            if each.end > start and each.spans[0].start < end and each.digest not in self.cache:
                return max(start, each.spans[0].start)
        return chunk_end(sequence.image_spans, start, end) if self._is_bidirectional else end

    def embeddings(self, sequence: Sequence, chunk: Chunk) -> Iterator[ImageEmbeddings]:
        for each in sequence.images if chunk.start < sequence.images[-1].end else ():
            offset = 0
            for span in each.spans:
                if span.start < chunk.end and chunk.start < span.end:
                    values = self.cache.read(each.digest)[offset : offset + span.length]
                    yield ImageEmbeddings(chunk.row, span.start, values)
                offset += span.length

    def share_of(self, spare_tokens: int) -> int:
        """Return the tokens that prefill must leave for the tower. It also gets those that prefill does not use."""
        return max(0, spare_tokens) // 2 if any(each.job for each in self.cache.pending.values()) else 0

    def allow(self, budget: int) -> None:
        """Note what a plan has left. A step may make several plans."""
        self._budget = budget if self._budget is None else min(self._budget, budget)

    def advance(self, totals: ImageTotals | None) -> tuple[int, ImageTotals | None]:
        """Run the tower for one step. Returns its work in tokens, and new totals, because reports share the old."""
        budget, self._budget = self._budget, None
        if self.tower is None or totals is None or not (self._claims or self.cache.pending):
            self.queued_tokens = 0
            return 0, totals
        cache, totals, demands = self.cache, replace(totals), self._demands()
        cache.reserve(demands, totals)
        jobs = [each.job for digest in demands if (each := cache.pending.get(digest)) and each.job]
        # With no jobs, the tower lets go of a pass whose sequences are gone.
        spent = self.tower.advance(jobs, budget or 0)
        self._note_finished(totals)
        totals.tower_tokens += spent
        totals.cached_tokens, totals.num_pending = cache.num_cached_tokens, len(cache.pending)
        interactive = (claim.remaining() for claim in self._claims.values() if not claim.sequence.is_batch)
        lacking = {each.digest: each.image for each in chain(*interactive) if each.digest not in cache}
        self.queued_tokens = sum(map(self.tower.cost, lacking.values()))
        return spent, totals

    def _is_stalled(self, claim: _Claim) -> bool:
        return any(each.digest not in self.cache for each in claim.remaining()[:1])

    def _demands(self) -> dict[bytes, Demand]:
        """Tenants take turns, an image each, and batch work goes last. A tenant's own order is the scheduler's."""
        queues: defaultdict[tuple[bool, str], list[Demand]] = defaultdict(list)
        for claim in sorted(self._claims.values(), key=lambda each: (each.sequence.priority, each.sequence.id)):
            waiting = Urgency.NEXT_OF_WAITING_BATCH if claim.sequence.is_batch else Urgency.NEXT_OF_WAITING
            first = Urgency.NEXT_OF_RUNNING if claim.running else waiting
            queues[claim.sequence.is_batch, claim.sequence.tenant] += [
                Demand(each, Urgency.LATER if index else first) for index, each in enumerate(claim.remaining())
            ]
        self._last_served = {tenant: self._last_served.get(tenant, 0) for _, tenant in queues}
        tenants = sorted(self._last_served, key=self._last_served.__getitem__)
        demands: dict[bytes, Demand] = {}
        for is_batch in (False, True):
            for demand in filter(None, chain(*zip_longest(*(queues[is_batch, tenant] for tenant in tenants)))):
                earlier = demands.get(demand.image.digest)
                demands[demand.image.digest] = earlier if earlier and earlier.urgency > demand.urgency else demand
        return demands

    def _note_finished(self, totals: ImageTotals) -> None:
        before = set(self.cache.pending)
        self.cache.store_finished(totals)
        if finished := before - self.cache.pending.keys():
            for claim in self._claims.values():
                if any(each.digest in finished for each in claim.sequence.images):
                    self._last_served[claim.sequence.tenant] = totals.computed
