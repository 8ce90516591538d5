"""Finds a model's folder, on disk or on the Hugging Face hub."""

import contextlib
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm as hub_tqdm

from trunkline_worker.config import StartupError
from trunkline_worker.config.model_flags import HubOptions

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 5.0


class _DownloadBar(hub_tqdm):
    """A progress bar that appears only once there are bytes to download, so a cached model prints nothing."""

    def __init__(self, *args: Any, **options: Any) -> None:
        if options.get("disable") is None and not sys.stderr.isatty():
            # The hub would hide the bar here, but a long download should show in a log too.
            options.pop("disable", None)
            options["mininterval"] = _LOG_INTERVAL_SECONDS
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    @property
    def _is_downloading(self) -> bool:
        return self.unit == "B" and bool(self.total or self.n)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self._is_downloading:
            super().display(msg, pos)

    def close(self) -> None:
        if not self.disable and not self._is_downloading:
            self.leave = False  # Otherwise tqdm would end the hidden bar with an empty line.
        super().close()


def fetch(model: str, patterns: Sequence[str], hub: HubOptions | None = None, optional: Sequence[str] = ()) -> Path:
    """Returns the model's folder. For a Hugging Face id, it first downloads the files that match any pattern.

    The hub is always asked which commit a branch or tag is at. If it cannot be reached, the cached commit is used, and
    then the cache may lack the `optional` files.
    """
    path, hub = Path(os.path.expanduser(model)), hub or HubOptions()
    if path.is_dir():
        if hub.revision:
            raise StartupError(f"--revision is for a Hugging Face id, but {model} is a folder")
        return path
    if path.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise StartupError(f"{model} is not a folder; give a model's folder or its Hugging Face id")
    download = partial(
        huggingface_hub.snapshot_download,
        model,
        revision=hub.revision,
        cache_dir=hub.download_dir,
        tqdm_class=_DownloadBar,
    )
    try:
        try:
            return Path(download(allow_patterns=[*patterns, *optional]))
        except LocalEntryNotFoundError:
            if optional:
                with contextlib.suppress(LocalEntryNotFoundError):  # The first error says why the hub was not used.
                    return Path(download(allow_patterns=list(patterns), local_files_only=True))
            raise
    except Exception as error:  # The hub's errors have no common base class, and differ between its releases.
        reason = " ".join(str(error).split())
        raise StartupError(f"{model} is not a folder and could not be fetched from Hugging Face: {reason}") from error


def fetch_more(model: str, folder: Path, patterns: Sequence[str], hub: HubOptions | None = None) -> None:
    """Adds files to a folder that `fetch` returned. They come from the same commit, even if the branch has moved."""
    try:
        if commit := _commit_of(model, folder):
            fetch(model, patterns, replace(hub or HubOptions(), revision=commit))
    except StartupError as error:
        raise StartupError(f"{error} (while fetching {', '.join(patterns[:3])})") from error


def log_commit(model: str, folder: Path, hub: HubOptions | None = None) -> None:
    if commit := _commit_of(model, folder):
        logger.info("Revision %s of %s is commit %s", (hub and hub.revision) or "main", model, commit)


def _commit_of(model: str, folder: Path) -> str | None:
    """A snapshot's folder is named for its commit. A model that is itself a folder has none."""
    return None if os.path.isdir(os.path.expanduser(model)) else folder.name
