"""Hands the LoRA adapters that an `LLM`'s calls name to its server, which reads them only from one folder."""

import hashlib
import shutil
import tempfile
import threading
from pathlib import Path

from trunkline.llm.params import LoRARequest

_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


class AdapterFolder:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="trunkline-adapters-"))
        self._lock = threading.Lock()

    def add(self, request: LoRARequest) -> str:
        """Returns the model name to ask for. An adapter that has been saved again gets a new one."""
        source = Path(request.lora_path).expanduser()
        if not source.exists():
            source = _download(str(request.lora_path))
        files = [source / name for name in _FILES if (source / name).is_file()]
        if not files:
            raise ValueError(f"lora_path: {source} has no {_FILES[0]}")
        versions = [(str(each.resolve()), each.stat().st_mtime_ns, each.stat().st_size) for each in files]
        name = f"adapter-{hashlib.sha256(repr(versions).encode()).hexdigest()[:16]}"
        with self._lock:
            if not (self.path / name).exists():
                partial = Path(tempfile.mkdtemp(dir=self.path))
                for each in files:
                    shutil.copyfile(each, partial / each.name)
                partial.rename(self.path / name)
        return name


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=list(_FILES)))
    except (OSError, ValueError) as error:
        raise ValueError(f"lora_path: {repository} is neither a folder nor an adapter on the Hub") from error
