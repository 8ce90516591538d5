"""Tiers for a model with recurrent state or sliding windows. They keep the state and the window of each checkpoint."""

from trunkline_protos.cache_shape import STATE, WINDOW
from trunkline_protos.cache_tiers import DISK, HOST, Prefix
from trunkline_worker.core.cache import placement
from trunkline_worker.core.cache.checkpoints import Checkpoint, Reason
from trunkline_worker.core.cache.hybrid import HybridCache, HybridTable
from trunkline_worker.core.cache.kv_cache import PageTable
from trunkline_worker.core.cache.windows import WindowPage
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.tiers.cache import TieredCache

ANSWER_CHECKPOINT_PAGES = 32  # A stream that moves to another worker computes at most this much of its answer again.


class TieredHybridCache(TieredCache, HybridCache):
    def close(self, table: PageTable) -> None:
        assert isinstance(table, HybridTable)
        for checkpoint in (table.resumed, table.latest) if table in self._tables else ():
            if checkpoint is not None and checkpoint.entry:
                self._keep_checkpoint(table, checkpoint)
        super().close(table)

    def _add_checkpoint(self, table: HybridTable, checkpoint: Checkpoint) -> None:
        """Decode replaces its checkpoint at every page, so `close` keeps the last, and the disk only a few others."""
        super()._add_checkpoint(table, checkpoint)
        is_in_answer = checkpoint.depth * self.page_size > table.sequence.num_prompt_tokens
        is_due = is_in_answer and self.store.totals.disk.capacity and checkpoint.depth % ANSWER_CHECKPOINT_PAGES == 0
        if is_due or checkpoint.reason is not Reason.LATEST:
            self._keep_checkpoint(table, self.checkpoints.by_hash[checkpoint.page_hash])

    def _lock_prefix(self, sequence: Sequence, limit: int) -> HybridTable:
        """A sequence that parts from a prefix in the tiers leaves a checkpoint there, as if it had been cached."""
        table = super()._lock_prefix(sequence, limit)
        if (reach := self._prefix(sequence, limit).reach((HOST, DISK))) > table.num_matched:
            table.planned |= placement.planned_depths(sequence, table.num_shared, reach, self.page_size)
        return table

    def _has(self, key: bytes) -> bool:
        return self._is_cached(key) if key.endswith((STATE, WINDOW)) else super()._has(key)

    def _keep_checkpoint(self, table: HybridTable, checkpoint: Checkpoint) -> None:
        keys = [each + WINDOW for each in self._window_hashes(table, checkpoint.depth)]
        entries = [(key, self.windows.cached[key].ids) for key in keys]
        if checkpoint.state_pages:
            entries.append((checkpoint.page_hash + STATE, checkpoint.state_pages))
        self.store.keep(entries)

    def _window_hashes(self, table: PageTable, depth: int) -> list[bytes]:
        return table.sequence.hashes(self.page_size)[max(0, depth - self.shape.window_span) : depth]

    def _lock_extras(self, prefix: Prefix, depth: int) -> None:
        for page_hash in prefix.hashes[max(0, depth - self.shape.window_span) : depth]:
            if self._is_cached(page_hash + WINDOW):
                self.windows.lock(page_hash)

    def _release(self, table: PageTable, depth: int, targets: dict[bytes, list[int]], arrived: set[bytes]) -> None:
        window = []
        for page_hash in self._window_hashes(table, depth):
            if (key := page_hash + WINDOW) not in targets:
                window.append(self.windows.cached[key])
            elif key not in arrived:
                self._free_pages += targets[key]
            else:
                window.append(self.windows.store(page_hash, own := WindowPage(targets[key])))
                self._free_pages += [] if window[-1] is own else own.ids
        last_hash = table.sequence.hashes(self.page_size)[depth - 1]
        state_pages = targets.get(last_hash + STATE, [])
        if arrived and len(arrived) == len(targets) and last_hash not in self.checkpoints.by_hash:
            checkpoint = Checkpoint(
                node=table.last_node,
                depth=depth,
                reason=Reason.PROMPT_END,
                state_pages=state_pages,
                page_hash=last_hash,
            )
            self.checkpoints.add(checkpoint)
            self._record(checkpoint, stored=True)
        else:
            self._free_pages += state_pages
        for page in window:
            self.windows.unlock(page)
        super()._release(table, depth, targets, arrived)
        self._note_dead_end(table.last_node)
