"""Hashes whole weight files. A revision only samples them, so it can miss a change to a few tokens' embeddings."""

import contextlib
import hashlib
import logging
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

logger = logging.getLogger(__name__)

SETTLE_SECONDS = 3  # File times can be this coarse, so a newer file could change again and keep its times.
_SHA256 = re.compile(r"[0-9a-f]{64}")


def weight_digests(files: Sequence[Path], cache_dir: Path, threads: int) -> list[str]:
    """Return each file's SHA-256. It is kept in `cache_dir`, so that a restart or a wake need not read the file."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(partial(_digest, cache_dir / "weight-digests"), map(Path.resolve, files)))


def _digest(folder: Path, path: Path) -> str:
    if path.parent.name == "blobs" and _SHA256.fullmatch(path.name):  # Hugging Face's cache names a file by it.
        return path.name
    status, note = path.stat(), folder / hashlib.sha256(os.fsencode(path)).hexdigest()
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    is_settled = time.time() - status.st_ctime > SETTLE_SECONDS
    with contextlib.suppress(OSError):
        known_stamp, _, digest = note.read_text(errors="replace").rpartition(" ")
        if known_stamp == stamp and _SHA256.fullmatch(digest):
            return digest
    logger.info("Hashing %s, to tell which files of --kv-offloading-dir are this model's", path.name)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled:
        with contextlib.suppress(OSError):  # The folder may be read-only.
            folder.mkdir(parents=True, exist_ok=True)
            note.write_text(f"{stamp} {digest}")
    return digest
