"""A KV cache that copies what it caches to the tiers, and loads a prefix back when that beats computing it.

A load belongs to the cache, not to the sequence that caused it. It holds its own pages, and ends by adding them to the
prefix cache, where the waiting sequence finds them. So cancelling, pausing and preempting need to know nothing of it.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from trunkline_protos.cache_tiers import DISK, HOST, Prefix, TierHit
from trunkline_worker.core.cache.kv_cache import KVCache, PageTable
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.step import StepPlan
from trunkline_worker.core.tiers.copies import Copier
from trunkline_worker.core.tiers.loading import PrefixLoad
from trunkline_worker.core.tiers.store import TierSizes, TierStore

_MAX_ATTEMPTS = 2  # For one admission. Loaded pages can be evicted again before their sequence gets its turn.
_MAX_EVICTIONS = 1 << 18  # About 40 MB of hashes.
_MAX_REMEMBERED = 4096  # Sequences whose attempts are counted. A cancelled one is never seen again.


@dataclass(frozen=True, slots=True, kw_only=True)
class Loading:
    load: PrefixLoad
    table: PageTable  # Locks the part of the prefix that was cached already, and holds the pages for the rest.
    depth: int
    skipped: int  # The pages that its sequence could skip without it.
    waiting: set[int]  # Sequence ids.


class TieredCache(KVCache):
    """For a model that keeps every page. Call `attach` before any other method."""

    def attach(self, sizes: TierSizes, copier: Copier, clock: Callable[[], float], max_num_seqs: int) -> None:
        self.store = TierStore(sizes, self.shape, copier, self.tree.changes, clock)
        # A tier is seen to be too small only if evictions are remembered for longer than it keeps their pages.
        self.tree.eviction_history += min(4 * max(sizes.host, sizes.disk), _MAX_EVICTIONS)
        self.loads: list[Loading] = []
        self._max_num_seqs = max_num_seqs
        self._tables: set[PageTable] = set()  # Those of the running sequences.
        self._attempts: OrderedDict[int, int] = OrderedDict()
        self._is_new = True  # The routers have not been told what the disk has.

    @property
    def is_copying(self) -> bool:
        return bool(self.loads) or self.store.is_saving or self._is_new

    def tier_page_seconds(self) -> tuple[float, float]:
        return self.store.page_seconds()

    def is_loading(self, sequence: Sequence) -> bool:
        return any(sequence.id in each.waiting for each in self.loads)

    def open(self, sequence: Sequence, limit: int, num_tokens: int) -> PageTable | None:
        if self.is_loading(sequence):
            return None
        prefix, hit = self._prefix(sequence, limit), None
        if -(-num_tokens // self.page_size) - prefix.matched > self.num_available:
            return None  # A full cache asks at every step, so this must not cost a look-up for each page.
        if self._attempts.get(sequence.id, 0) < _MAX_ATTEMPTS:
            hit = prefix.best_hit(self.speeds, self.page_size, *self.store.page_seconds())
        is_slower = hit is not None and hit.saved_seconds < 0 < hit.compute_seconds  # 0 until a step has been timed.
        if hit is not None and not is_slower:
            if self._join_load(sequence, prefix, hit) or self._start_load(sequence, prefix, hit, num_tokens):
                return None
            if self.num_available < self.num_pages:  # Others hold the room that it needs, and will give it back.
                return None
        if (table := super().open(sequence, limit, num_tokens)) is not None:
            self._tables.add(table)
            self._attempts.pop(sequence.id, None)
            self.store.totals.misses["slower"] += is_slower
            self._keep(table, 0)
        return table

    def cache_pages(self, table: PageTable, num_computed: int) -> None:
        start = table.last_node.end
        super().cache_pages(table, num_computed)
        if table.last_node.end > start:
            self._keep(table, start)

    def close(self, table: PageTable) -> None:
        if table in self._tables:
            self._tables.remove(table)
            self._keep(table, 0)
        super().close(table)

    def copy_pages(self, plan: StepPlan | None = None, *, is_idle: bool = False) -> None:
        # A step reads its snapshots without a lock, so a load may have been given their pages already.
        may_load = plan is None or not any(each.state_pages for each in plan.new_sequences)
        store, self._is_new = self.store, False
        if is_idle and self.is_copying:
            store.exchange(may_load=True, only_if_queued=True)
            store.copier.wait_for_copies()
        store.exchange(may_load=may_load, only_if_queued=plan is not None)
        for each in list(self.loads):
            each.load.advance()
            if plan is None:
                each.load.check_time()
            if each.load.is_done:
                self.loads.remove(each)
                self._finish_load(each)
        store.exchange(may_load=may_load, only_if_queued=True)

    def shut_down(self) -> None:
        while self.store.is_saving:
            self.copy_pages(is_idle=True)
        self.store.copier.close()
        self.store.totals.host.used, self.store.totals.is_disk_stalled = 0, False  # A sleeping model reports these.

    def _allocate(self, count: int) -> list[int]:
        pages = super()._allocate(count)
        self.store.will_overwrite(pages)
        return pages

    def _prefix(self, sequence: Sequence, limit: int) -> Prefix:
        hashes = sequence.hashes(self.page_size)[:limit]
        return Prefix(hashes, self.tree.match(hashes, limit), self.shape, self._has)

    def _has(self, key: bytes) -> bool:
        if key.endswith(HOST):
            return self.store.host.has(key[:-1])
        return key.endswith(DISK) and key[:-1] in self.store.on_disk

    def _keep(self, table: PageTable, start: int) -> None:
        """Offer the table's cached pages from `start` on. Offering them again restores what a tier has evicted."""
        hashes = table.sequence.hashes(self.page_size)
        self.store.keep([(hashes[index], (table.pages[index],)) for index in range(start, table.num_shared)])

    def _join_load(self, sequence: Sequence, prefix: Prefix, hit: TierHit) -> bool:
        """Wait for another sequence's load, if that brings some of the same entries."""
        keys = [key for key, _ in prefix.missing(hit.depth)] if self.loads else []
        for each in self.loads:
            if not each.load.targets.keys().isdisjoint(keys):
                each.waiting.add(sequence.id)
                return True
        return False

    def _start_load(self, sequence: Sequence, prefix: Prefix, hit: TierHit, num_tokens: int) -> bool:
        """It starts only if the whole sequence would fit, so that loads do not evict each other's pages."""
        if len(self.loads) + len(self._tables) >= self._max_num_seqs:
            return False
        missing, skipped = dict(prefix.missing(hit.depth)), self.match(list(prefix.hashes), len(prefix.hashes))
        table = KVCache._lock_prefix(self, sequence, hit.depth)
        self._lock_extras(prefix, hit.depth)
        if sum(missing.values()) + -(-num_tokens // self.page_size) - hit.depth > self.num_available:
            self._release(table, hit.depth, {key: [] for key in missing}, set())
            return False
        pages = iter(self._allocate(sum(missing.values())))
        targets = {key: [next(pages) for _ in range(count)] for key, count in missing.items()}
        table.pages += (targets[key][0] for key in prefix.hashes[len(table.pages) : hit.depth])
        load = PrefixLoad(self.store, targets, hit.compute_seconds)
        load.advance()
        self.loads.append(Loading(load=load, table=table, depth=hit.depth, skipped=skipped, waiting={sequence.id}))
        self._attempts[sequence.id] = self._attempts.get(sequence.id, 0) + 1
        if len(self._attempts) > _MAX_REMEMBERED:
            self._attempts.popitem(last=False)
        return True

    def _finish_load(self, loading: Loading) -> None:
        table, load = loading.table, loading.load
        hashes = table.sequence.hashes(self.page_size)
        count = len(list(takewhile(load.arrived.__contains__, hashes[table.num_shared : loading.depth])))
        KVCache.cache_pages(self, table, (table.num_shared + count) * self.page_size)
        self._release(table, loading.depth, load.targets, load.arrived)
        self.store.totals.hit_tokens += max(0, self.match(hashes, loading.depth) - loading.skipped) * self.page_size

    def _lock_extras(self, prefix: Prefix, depth: int) -> None:
        """Lock whatever else a hit of `depth` pages needs, and the cache has."""

    def _release(self, table: PageTable, depth: int, targets: dict[bytes, list[int]], arrived: set[bytes]) -> None:
        """Give up a load's locks, and the pages that it did not fill."""
        KVCache.close(self, table)
