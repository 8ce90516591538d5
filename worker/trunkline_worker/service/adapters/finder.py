"""Finds the files that an adapter's name stands for, and the digest of their content.

Everything here reads the disk, so none of it runs on the event loop or the engine thread.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from trunkline_protos.adapters import MAX_PATH_BYTES, is_valid_name
from trunkline_worker.core.step import PackedAdapter
from trunkline_worker.models.lora.files import (
    CONFIG_NAME,
    AdapterError,
    base_model_of,
    content_digest,
    warn_of_other_base,
    weights_path,
)
from trunkline_worker.startup.loaded import AdapterSources

MAX_LISTED = 4096
MAX_LISTED_DEPTH = 3
MAX_FILE_BYTES = 16 << 30
_SCANNED_ENTRIES = 65536
_REMEMBERED = 512
_REPLACED = "its files have been replaced or removed"
_SETTLED_NANOSECONDS = 50_000_000  # A file's times are coarse, so a second write this soon may not change them.


class MissingAdapterError(AdapterError):
    """The name stands for no adapter, or no longer for the content that was asked for."""


class ChangingFilesError(AdapterError):
    """The files changed while they were being hashed."""


class Files(NamedTuple):
    """An adapter's folder, as it was at one moment."""

    folder: Path
    stamps: tuple[tuple[int, ...], ...]  # These change when a file is written or replaced.
    num_bytes: int
    is_settled: bool


class Content(NamedTuple):
    digest: str
    base_model: str


class AdapterFinder:
    """The adapters of one model. Only --lora-modules may be outside --lora-dir."""

    def __init__(self, sources: AdapterSources) -> None:
        self.sources = sources
        self._lock = threading.Lock()
        self._contents: dict[object, Content] = {}  # By the files' stamps.
        self._failures: dict[object, str] = {}  # By digest, so that a bad adapter is read only once.
        self._seen_bases: dict[object, str] = {}  # The first adapter that named each, so that it is logged once.

    def locate(self, name: str, path: str) -> Files:
        """`path` is from a run-time load. A path that leads outside the folder is reported like one that is missing."""
        module = None if path else self.sources.modules.get(name)
        folder = module or self._inside(self._relative(path) if path else name)
        if not os.path.lexists(folder / CONFIG_NAME):
            raise MissingAdapterError(f"its folder has no {CONFIG_NAME}")
        stats = []
        for file in (folder / CONFIG_NAME, weights_path(folder)):
            if module is None and not Path(os.path.realpath(file)).is_relative_to(self._root()):
                raise AdapterError(f"{file.name} is a link to a file outside --lora-dir")
            try:
                stats.append(file.stat())
            except OSError as error:
                raise AdapterError(f"{file.name} cannot be read: {error.strerror}") from None
        if (num_bytes := sum(each.st_size for each in stats)) > MAX_FILE_BYTES:
            raise AdapterError(f"its files have {num_bytes:,} bytes; the limit is {MAX_FILE_BYTES >> 30} GiB")
        stamps = tuple((each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats)
        age = time.time_ns() - max(each.st_ctime_ns for each in stats)
        return Files(folder, stamps, num_bytes, is_settled=abs(age) > _SETTLED_NANOSECONDS)

    def recall(self, files: Files) -> Content | None:
        with self._lock:
            if (content := self._contents.pop(files.stamps, None)) is not None:
                self._contents[files.stamps] = content
            return content

    def identify(self, name: str, path: str) -> Content:
        """Hash the adapter's files, unless they have not changed since the last time."""
        files = self.locate(name, path)
        if (content := self.recall(files)) is None:
            content = Content(content_digest(files.folder), (base_model_of(files.folder) or "")[:MAX_PATH_BYTES])
            # Looking again also catches a link that was pointed outside the folder meanwhile.
            if self.locate(name, path).stamps != files.stamps:
                raise ChangingFilesError("its files are being written")
            if files.is_settled:
                with self._lock:
                    self._contents[files.stamps] = content
                    _forget_oldest(self._contents)
        return content

    def known_failure(self, digest: str) -> str | None:
        return self._failures.get(digest)

    def read(self, name: str, path: str, digest: str, read: Callable[[Path], PackedAdapter]) -> PackedAdapter:
        """Load the adapter, if its files still have this digest."""
        try:
            adapter = read((files := self.locate(name, path)).folder)
        except AdapterError as error:
            if not self._has_digest(name, path, digest):
                raise MissingAdapterError(_REPLACED) from None
            if not isinstance(error.__cause__, OSError):  # That may pass.
                with self._lock:
                    self._failures[digest] = str(error)[:MAX_PATH_BYTES]
                    _forget_oldest(self._failures)
            raise
        if adapter.digest != digest:
            raise MissingAdapterError(_REPLACED)
        if path or name not in self.sources.modules:  # Those were checked at start-up.
            self._check_base(name, files.folder)
        return adapter

    def names_model(self, name: str, base_model: str) -> bool:
        return name in self.sources.own_modules or base_model.rstrip("/") in self.sources.model_names

    def names_other_model(self, name: str, base_model: str) -> bool:
        return name not in self.sources.own_modules and base_model.rstrip("/") in self.sources.other_models

    def list_adapters(self) -> Iterator[tuple[str, bool]]:
        """Yield each adapter's name, and whether it names this model as its base. No weights are read."""
        for name, folder in (*self.sources.modules.items(), *self._scan()):
            with contextlib.suppress(AdapterError):
                if not self.names_other_model(name, base_model := base_model_of(folder) or ""):
                    yield name, self.names_model(name, base_model)

    def _check_base(self, name: str, folder: Path) -> None:
        with contextlib.suppress(AdapterError):
            if (base := (base_model_of(folder) or "")[:MAX_PATH_BYTES]) not in self._seen_bases:
                self._seen_bases[base] = name
                _forget_oldest(self._seen_bases)
                warn_of_other_base(name, base, self.sources.model_names)

    def _has_digest(self, name: str, path: str, digest: str) -> bool:
        try:
            return self.identify(name, path).digest == digest
        except AdapterError:
            return False

    def _scan(self) -> Iterator[tuple[str, Path]]:
        pending = deque([""] if self.sources.folder else [])
        num_entries = num_found = 0
        while pending:
            prefix = pending.popleft()
            with contextlib.suppress(OSError), os.scandir(self._root() / prefix) as entries:
                for entry in entries:
                    if (num_entries := num_entries + 1) > _SCANNED_ENTRIES or num_found == MAX_LISTED:
                        return
                    name = prefix + entry.name
                    try:
                        if entry.is_dir() and is_valid_name(name) and name not in self.sources.modules:
                            yield name, self.locate(name, "").folder
                            num_found += 1
                    except AdapterError:
                        is_hidden = entry.name.startswith(".")
                        if not (is_hidden or entry.is_symlink()) and name.count("/") + 1 < MAX_LISTED_DEPTH:
                            pending.append(f"{name}/")

    def _root(self) -> Path:
        if self.sources.folder is None:
            raise MissingAdapterError("the worker has no --lora-dir")
        return Path(os.path.realpath(self.sources.folder))

    def _relative(self, path: str) -> str:
        """A run-time load may give a whole path, as in vLLM."""
        for root in (str(self._root()), os.path.abspath(self.sources.folder or "")):
            if path.startswith(f"{root}/"):
                return path[len(root) + 1 :].rstrip("/")
        return path.removeprefix("./").rstrip("/")

    def _inside(self, relative: str) -> Path:
        root, parts = self._root(), relative.split("/")
        if is_valid_name(relative, MAX_PATH_BYTES) and all(part and not part.startswith(".") for part in parts):
            folder = Path(os.path.realpath(root / relative))
            if folder.is_relative_to(root) and os.path.isdir(folder):
                return folder
        raise MissingAdapterError("there is no such folder inside --lora-dir")


def _forget_oldest(remembered: dict[object, Content] | dict[object, str]) -> None:
    if len(remembered) > _REMEMBERED:
        del remembered[next(iter(remembered))]
