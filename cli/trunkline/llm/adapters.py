"""Hands the LoRA adapters that an `LLM`'s calls name to its server, which reads them only from one folder."""

import contextlib
import hashlib
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from trunkline.llm.params import LoRARequest

MAX_IDLE_COPIES = 16  # A training loop names a new adapter at every step, which would fill the disk.
_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class AdapterFolder:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="trunkline-adapters-"))
        self._lock = threading.Lock()
        self._users: dict[str, int] = {}  # How many calls use each copy. The least recently used is first.

    @contextlib.contextmanager
    def copy(self, request: LoRARequest) -> Iterator[str]:
        """Yields the model name to ask for. An adapter that has been saved again gets a new one."""
        files = _files(request)
        stamps = [(each.st_dev, each.st_ino, each.st_size, each.st_ctime_ns) for each in map(Path.stat, files)]
        name = f"adapter-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]}"
        with self._lock:
            if name not in self._users:
                (self.path / name).mkdir(exist_ok=True)
                for each in files:
                    shutil.copyfile(each, self.path / name / each.name)
            self._users[name] = self._users.pop(name, 0) + 1
        try:
            yield name
        finally:
            with self._lock:
                self._users[name] -= 1
                for old in [each for each, count in self._users.items() if not count][:-MAX_IDLE_COPIES]:
                    del self._users[old]
                    shutil.rmtree(self.path / old, ignore_errors=True)


def _files(request: LoRARequest) -> list[Path]:
    source = Path(request.lora_path).expanduser()
    if not source.exists():
        source = _download(str(request.lora_path))
    files = []
    for names in ((_CONFIG,), _WEIGHTS):
        if not (found := [source / name for name in names if (source / name).is_file()]):
            raise ValueError(f"lora_path: {source} is not a folder with {' or '.join(names)}")
        files.append(found[0])
    return files


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=[_CONFIG, *_WEIGHTS]))
    except (OSError, ValueError) as error:
        raise ValueError(f"lora_path: {repository} is neither a folder nor an adapter on the Hub") from error
