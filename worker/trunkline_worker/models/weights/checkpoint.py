"""Reads tensors from safetensors files, and checks that the model uses every one of them."""

import hashlib
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import safetensors
import torch
from torch import Tensor
from tqdm import tqdm

from trunkline_worker.config import StartupError
from trunkline_worker.models.settings import lfs_hint
from trunkline_worker.models.weights.names import text_model_name

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SAMPLES = 1024  # Values of each tensor that go into the revision. Training changes nearly all of them.
_FIRST_VALUES = 64
# A file's pages stay in this process while it is open, but opening it parses a header of up to 10,000 tensors.
_BYTES_PER_OPENING = 32 << 20

Gather = Callable[[Any], list[Any]]  # Takes this rank's value, and returns every rank's.


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def shape_of(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, *shape: int, kinds: tuple[torch.dtype, ...] = ()) -> Tensor:
        """Memory-map a tensor, checking its shape and that its type is one of `kinds` (by default, any float)."""


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"{path} cannot be read as safetensors: {error}{lfs_hint(path)}") from error


class Checkpoint:
    def __init__(
        self,
        files: list[Path],
        skips: Callable[[str], bool] | None = None,
        takes_samples: bool = True,
        is_quiet: bool = False,
    ) -> None:
        """`skips` is given for a quantized checkpoint, and names the tensors that are not needed."""
        self._takes_samples = takes_samples  # For the revision. One rank of each stage does it.
        self._progress_delay = math.inf if is_quiet else 0
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        self._unread: dict[str, int] = {}
        counts = dict.fromkeys(_DTYPES.values(), 0)
        for path in files:
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a mapping)
                    if (name := text_model_name(key)) is None or (skips and skips(key)):
                        continue
                    header = file.get_slice(key)
                    if header.get_dtype() not in _DTYPES and not skips:
                        supported = "supported: F32, F16, BF16, unless config.json has a quantization_config"
                        raise StartupError(f"{path.name}: {key} is {header.get_dtype()}; {supported}")
                    self._places[name] = path, key
                    self._shapes[name] = tuple(header.get_shape())
                    self._unread[name] = math.prod(header.get_shape())
                    if header.get_dtype() in _DTYPES:
                        counts[_DTYPES[header.get_dtype()]] += self._unread[name]
        self.dtype = max(counts, key=counts.__getitem__)
        self._progress: tqdm[Any] | None = None
        self._samples: dict[str, bytes] = {}
        self._open_files: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def fingerprint(self) -> bytes:
        """Hash each tensor's first values. It is cheap, so ranks can check that they opened the same checkpoint."""
        digest = hashlib.sha256()
        with ExitStack() as stack:
            files = {path: stack.enter_context(_open(path)) for path in {path for path, _ in self._places.values()}}
            for _, (path, key) in sorted(self._places.items()):
                digest.update(files[path].get_tensor(key).flatten()[:_FIRST_VALUES].view(torch.uint8).numpy().tobytes())
        return digest.digest()

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self._shapes:
            raise StartupError(f"the checkpoint has no tensor {name}")
        return self._shapes[name]

    def read(self, name: str, *shape: int, kinds: tuple[torch.dtype, ...] = ()) -> Tensor:
        self.shape_of(name)
        path, key = self._places[name]
        tensor = self._map(path, key)
        if tensor.shape != shape:
            raise StartupError(f"{path.name}: {key} has shape {list(tensor.shape)}; config.json implies {list(shape)}")
        if tensor.dtype not in (kinds := kinds or tuple(_DTYPES.values())):
            raise StartupError(f"{path.name}: {key} is {tensor.dtype}; expected {' or '.join(map(str, kinds))}")
        if self._progress is None and self._takes_samples:
            total, delay = sum(self._unread.values()), self._progress_delay
            self._progress = tqdm(desc="Loading weights", total=total, unit="", unit_scale=True, delay=delay)
        count = self._unread.pop(name, 0)
        if self._progress is not None and name not in self._samples:
            self._progress.update(count)
            samples = tensor.flatten()[:: tensor.numel() // _SAMPLES | 1].float()
            self._samples[name] = hashlib.sha256(samples.numpy().tobytes()).digest()
        return tensor

    def revision(self, outline: str, gather: Gather) -> str:
        """Hash the config's outline and a sample of each tensor. The split into files and ranks does not change it."""
        samples = {name: sample for each in gather(self._samples) for name, sample in each.items()}
        return hashlib.sha256(b"".join([outline.encode(), *(samples[name] for name in sorted(samples))])).hexdigest()[
            :16
        ]

    def finish(self, gather: Gather, unused_prefixes: tuple[str, ...] = ()) -> None:
        """Refuse a checkpoint with tensors that no rank read: its config does not describe it."""
        self._open_files.clear()
        if self._progress is not None:
            self._progress.total = self._progress.n  # Other ranks read the rest.
            self._progress.close()
        own = [name for name in self._unread if not name.startswith(unused_prefixes)]
        if unread := set.intersection(*map(set, gather(own))):
            names = ", ".join(sorted(unread)[:5])
            raise StartupError(f"the checkpoint has {len(unread)} tensors that config.json does not: {names}")

    def _map(self, path: Path, key: str) -> Tensor:
        if path not in self._open_files:
            self._open_files[path] = _open(path)
        tensor: Tensor = self._open_files[path].get_tensor(key)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _BYTES_PER_OPENING:
            self._open_files, self._mapped_bytes = {}, 0
        return tensor
