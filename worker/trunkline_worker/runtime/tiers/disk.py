"""The disk tier: a folder of segments, which workers share without locks, so that a frozen one holds up no other.

Each worker appends to a segment of its own, and finds the others' entries by reading their tables. A worker that starts
a segment first deletes the least recently used ones, of any worker or model, to keep the folder within its size.
"""

import contextlib
import errno
import logging
import os
import re
import secrets
import stat
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from trunkline_worker.runtime.tiers.segment import Record, Segment, SegmentFormat

logger = logging.getLogger(__name__)

Entries = Sequence[tuple[bytes, Sequence[memoryview]]]  # Each key, with its pages in host memory.

_NUM_SEGMENTS = 128
_NAME = re.compile(r"[0-9a-f]{24}-[0-9a-f]{32}\.kv")  # The time of creation and a random part, then the identity.
_SETTLE_SECONDS = 3  # Modification times can be this coarse, so a changed segment is read again for this long.
_WARNING_SECONDS = 60


class DiskTier:
    """One thread may call `read`, while another calls `write`, `scan` and `close`. Any may call `take_changes`."""

    def __init__(self, parent: Path, form: SegmentFormat, *, max_bytes: int, max_entry_pages: int) -> None:
        self.folder = parent / f"trunkline-kv-{os.geteuid()}"
        self._form, self._max_bytes = form, max_bytes
        self._capacity = max(max_entry_pages, form.capacity_within(max_bytes // _NUM_SEGMENTS))
        self._suffix = f"-{form.identity.hex()}.kv"
        self._segments: dict[str, Segment] = {}
        self._modified: dict[str, tuple[int, float]] = {}  # Each segment's modification time, and when it was seen.
        self._own: Segment | None = None
        self._lock = threading.Lock()  # For these two. It is never held during I/O.
        self._index: dict[bytes, tuple[Segment, Record]] = {}
        self._changes: dict[bytes, bool] = {}
        self._next_warning = 0.0

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def open(self) -> None:
        """Raises OSError if the folder cannot be used."""
        self._make_folder()
        if not os.access(self.folder, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, f"{self.folder} is not writable")
        self._shrink_to(self._max_bytes)
        self.scan()

    def take_changes(self) -> dict[bytes, bool]:
        with self._lock:
            changes, self._changes = self._changes, {}
        return changes

    def scan(self) -> None:
        """Find what other workers have written and deleted."""
        try:
            files = {name: status for name, status in self._list().items() if name.endswith(self._suffix)}
        except OSError:
            files = {}
        for name in self._segments.keys() - files.keys():
            self._drop(name)
        now = time.monotonic()
        for name, status in sorted(files.items()):  # A key's newest record wins.
            modified, seen = self._modified.get(name, (None, now))
            if modified != status.st_mtime_ns:
                self._modified[name] = status.st_mtime_ns, now
            elif now - seen > _SETTLE_SECONDS:
                continue
            with contextlib.suppress(OSError):  # Its header may not have been written yet.
                self._read_table(self._segments.setdefault(name, Segment(self.folder / name, self._form)))

    def read(self, entries: Entries) -> int:
        """Return how many leading entries were read and found intact. The rest are forgotten, to be written again."""
        used = set()
        for count, (key, pages) in enumerate(entries):
            try:
                if (place := self._index.get(key)) is None:
                    raise FileNotFoundError
                place[0].read(place[1], pages)
                if place[0] not in used:
                    used.add(place[0])
                    with contextlib.suppress(OSError):  # A disk that has become read-only still serves hits.
                        os.utime(place[0].path)
            except OSError as error:
                if not isinstance(error, FileNotFoundError):  # That is only an eviction by another worker.
                    self._warn("read from", error)
                self._forget([key for key, _ in entries[count:]])
                return count
        return len(entries)

    def write(self, entries: Entries) -> int:
        """Return how many leading entries are now on the disk."""
        count = 0
        try:
            for key, pages in entries:
                if key not in self._index:
                    self._append(key, pages)
                else:  # Rank 0 has forgotten it, because another rank had lost its part.
                    with self._lock:
                        self._changes[key] = key in self._index
                count += 1
            if self._own is not None:
                self._read_table(self._own)
        except OSError as error:
            self._warn("write to", error)
            self._recover(error)
        return count

    def close(self) -> None:
        own, self._own = self._own, None
        if own is not None:
            with contextlib.suppress(OSError):
                own.trim()

    def _append(self, key: bytes, pages: Sequence[memoryview]) -> None:
        if self._own is not None and self._own.has_room(len(pages)):
            with contextlib.suppress(FileNotFoundError):  # Another worker has evicted it.
                return self._own.append(key, pages)
        if self._own is not None:
            with contextlib.suppress(FileNotFoundError):
                self._read_table(self._own)
        self.close()
        self._make_folder()
        name = f"{time.time_ns():016x}{secrets.token_hex(4)}{self._suffix}"
        self._shrink_to(self._max_bytes - self._form.file_bytes(self._capacity))
        segment = self._segments[name] = Segment(self.folder / name, self._form)
        try:
            segment.create(self._capacity)
        except OSError:
            self._delete(name)
            raise
        self._own = segment
        self._shrink_to(self._max_bytes)  # Other workers may have started segments at the same time.
        return segment.append(key, pages)

    def _recover(self, error: OSError) -> None:
        """On a full disk, new entries replace the oldest ones, as they do in a full folder."""
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            self.close()
            return
        with contextlib.suppress(OSError):
            files = self._list()
            if others := [name for name in files if self._own is None or name != self._own.path.name]:
                self._delete(min(others, key=lambda name: files[name].st_mtime_ns))

    def _make_folder(self) -> None:
        """Pages reveal their prompts, so nobody else may read them."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self.folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, f"{self.folder} is a link, or belongs to another user")
        if status.st_mode & 0o077:  # Kubernetes gives a volume's files to the pod's group at each mount.
            self.folder.chmod(0o700)

    def _list(self) -> dict[str, os.stat_result]:
        """Files with other names are neither counted nor deleted."""
        files = {}
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        files[entry.name] = entry.stat(follow_symlinks=False)
        return files

    def _shrink_to(self, num_bytes: int) -> None:
        files = self._list()
        excess = sum(status.st_size for status in files.values()) - num_bytes
        for name in sorted(files, key=lambda name: (files[name].st_mtime_ns, name)):
            if excess <= 0:
                break
            self._delete(name)
            excess -= files[name].st_size

    def _delete(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        self._drop(name)

    def _read_table(self, segment: Segment) -> None:
        records = segment.read_new_records()
        with self._lock:
            self._index.update((record.key, (segment, record)) for record in records)
            self._changes.update((record.key, True) for record in records)

    def _drop(self, name: str) -> None:
        self._modified.pop(name, None)
        if (segment := self._segments.pop(name, None)) is not None:
            self._forget([each.key for each in segment.records if self._index.get(each.key) == (segment, each)])
            self._own = None if segment is self._own else self._own

    def _forget(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            self._changes.update((key, False) for key in keys if self._index.pop(key, None))

    def _warn(self, action: str, error: OSError) -> None:
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            logger.warning("Cannot %s --kv-offloading-dir, so some prefixes will be computed again: %s", action, error)
