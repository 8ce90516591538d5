"""Digests of a one-shot model's files, by which routers tell its revisions apart."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

_BLOCK_BYTES = 4096
_NUM_BLOCKS = 256


def digest(files: Iterable[Path]) -> str:
    """Hash evenly spaced blocks of each file, which is fast however large the files are."""
    return _hash(block for path in files for block in _blocks(path))


def canonical_digest(files: Iterable[Path]) -> str:
    """Like `digest`, but whitespace and the order of keys in a JSON file do not change it."""
    return _hash(block for path in files for block in _canonical_blocks(path))


def digest_values(*values: object) -> str:
    """Hash settings, given as anything that JSON can hold."""
    return _hash([json.dumps(values, sort_keys=True).encode()])


def _canonical_blocks(path: Path) -> Iterable[bytes]:
    if path.suffix == ".json":
        with contextlib.suppress(ValueError):  # A file that the model does not use may be malformed.
            return [json.dumps(json.loads(path.read_bytes()), sort_keys=True).encode()]
    return _blocks(path)


def _blocks(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(_BLOCK_BYTES, size // _NUM_BLOCKS)):
            file.seek(start)
            yield file.read(_BLOCK_BYTES)


def _hash(blocks: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for block in blocks:
        hashed.update(block)
    return hashed.hexdigest()[:16]
