"""The files of a PEFT adapter's folder, and the digest that names their content."""

import contextlib
import hashlib
import json
import logging
import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

logger = logging.getLogger(__name__)

CONFIG_NAME = "adapter_config.json"
WEIGHT_NAMES = "adapter_model.safetensors", "adapter_model.bin"  # The first that exists is used.
MAX_ADAPTER_CONFIG_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20


class AdapterError(ValueError):
    """An adapter cannot be served. The text may go to a client, so it has no paths."""


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG_NAME).is_file()


def base_model_of(folder: Path) -> str | None:
    name = parse_config(read_file(folder / CONFIG_NAME, MAX_ADAPTER_CONFIG_BYTES)).get("base_model_name_or_path")
    return name if isinstance(name, str) and name else None


def warn_of_other_base(name: str, base: str, model_names: Collection[str]) -> None:
    """Copies of a model differ in their owner or folder, so only the last parts of the names are compared."""

    def last_part(model: str) -> str:
        return re.split(r"[/\\]|--", re.sub(r"[/\\]snapshots[/\\].*", "", model).rstrip("/\\"))[-1].casefold()

    if base and last_part(base) not in map(last_part, model_names):
        problem = "The adapter %a was made for %.256a, but is served on %s. If those differ, its answers will be wrong"
        logger.warning(problem, name, base, " or ".join(sorted(model_names)))


def content_digest(folder: Path) -> str:
    """The digest that the adapter will have when it is read, without holding its weights in memory."""
    digest = start_digest(read_file(folder / CONFIG_NAME, MAX_ADAPTER_CONFIG_BYTES))
    with _opened(weights_path(folder)) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def start_digest(config: bytes) -> "hashlib._Hash":
    """A hash that still lacks the bytes of the weights file."""
    return hashlib.sha256(hashlib.sha256(config).digest())


def weights_path(folder: Path) -> Path:
    for name in WEIGHT_NAMES:
        if os.path.lexists(folder / name):
            return folder / name
    raise AdapterError(f"the adapter has no {' or '.join(WEIGHT_NAMES)}")


def read_file(path: Path, max_bytes: int, hint: str = "") -> bytes:
    with _opened(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > max_bytes:
            raise AdapterError(f"{path.name} has {size:,} bytes; the limit is {max_bytes:,}{hint}")
        return file.read(size)


def parse_config(content: bytes) -> dict[str, Any]:
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{CONFIG_NAME} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise AdapterError(f"{CONFIG_NAME} is not a JSON object")
    return values


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise AdapterError(f"{path.name} is not a regular file")
            yield file
    except OSError as error:
        raise AdapterError(f"{path.name} cannot be read: {error.strerror}") from error
