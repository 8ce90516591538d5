"""One prefix on its way from the tiers into pages of the KV cache."""

from collections.abc import Sequence
from functools import partial

from trunkline_worker.core.tiers.copies import Copied
from trunkline_worker.core.tiers.store import TierStore

MIN_PATIENCE_SECONDS = 1
_READ_BYTES = 32 << 20  # Reads of this size overlap with the loads of those before them.
_READS_AHEAD = 8
_MIN_POLLS = 4  # Results are collected between steps, so a long step must not look like a hung disk.


class PrefixLoad:
    """Loads entries from host memory, and reads the others from the disk as slots become free.

    It gives up on a disk that takes longer than the prefill would. What has arrived by then is still used.
    """

    def __init__(self, store: TierStore, targets: dict[bytes, list[int]], compute_seconds: float) -> None:
        """`targets` has the pages for each key, in the order of the prefix."""
        self.targets = targets
        self.arrived: set[bytes] = set()
        self._store = store
        self._unstarted = list(targets)
        self._reads: set[int] = set()
        self._num_loading = 0
        self._has_failed = False
        self._patience = max(MIN_PATIENCE_SECONDS, compute_seconds)
        self._read_seconds = 0.0
        self._progress_at, self._num_polls = store.clock(), 0

    @property
    def is_done(self) -> bool:
        return not (self._unstarted or self._reads or self._num_loading)

    def advance(self) -> None:
        """Start whatever can start."""
        self._load([key for key in self._unstarted if self._store.host.has(key)])
        self._unstarted = [key for key in self._unstarted if not self._store.host.has(key)]
        while len(self._reads) < _READS_AHEAD and self._start_read():
            pass

    def check_time(self) -> None:
        self._num_polls += 1
        is_silent = self._num_polls > _MIN_POLLS and self._store.clock() - self._progress_at > self._patience
        if (self._reads or self._unstarted) and (is_silent or self._read_seconds > self._patience):
            self._store.mark_overdue(self._reads)
            self._reads.clear()
            self._fail("timeout")

    def _start_read(self) -> bool:
        store, entries, num_bytes, is_lost = self._store, [], 0, False
        for key in self._unstarted:
            is_coming = key in store.host.entries
            is_lost = not is_coming and key not in store.on_disk
            if is_lost or is_coming or num_bytes >= _READ_BYTES:
                break
            if (entry := store.host.reserve(key, len(self.targets[key]))) is None:
                break
            entries.append(entry)
            num_bytes += len(entry.slots) * store.totals.page_bytes
        if entries:
            del self._unstarted[: len(entries)]
            keys = [entry.key for entry in entries]
            self._reads.add(store.start("read", entries, on_done=partial(self._on_read, keys)))
        if is_lost:
            self._fail("unreadable")
        return bool(entries)

    def _on_read(self, keys: list[bytes], result: Copied) -> None:
        if result.id not in self._reads:  # It came too late, and the pages may have another use by now.
            return
        self._reads.remove(result.id)
        self._read_seconds += result.seconds
        self._note_progress()
        self._load(keys[: result.num_entries])
        if result.num_entries < len(keys):
            self._fail("unreadable")

    def _load(self, keys: Sequence[bytes]) -> None:
        if keys:
            entries = [self._store.host.pin(key) for key in keys]
            pages = [page for key in keys for page in self.targets[key]]
            self._store.start("load", entries, pages, partial(self._on_loaded, keys))
            self._num_loading += 1

    def _on_loaded(self, keys: Sequence[bytes], result: Copied) -> None:
        self.arrived.update(keys)
        self._num_loading -= 1
        self._note_progress()

    def _note_progress(self) -> None:
        self._progress_at, self._num_polls = self._store.clock(), 0

    def _fail(self, reason: str) -> None:
        self._store.totals.misses[reason] += not self._has_failed
        self._has_failed, self._unstarted = True, []
