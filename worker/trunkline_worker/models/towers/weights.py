"""Reads a vision tower's tensors from a checkpoint."""

import hashlib
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from trunkline_kernels.operands import Matrix, Norm
from trunkline_worker.config import StartupError
from trunkline_worker.models.towers.operations import Operations

# The prefixes depend on the family, and on the version of transformers that saved the checkpoint.
_NAME = re.compile(
    r"(?:model\.)?(?:(?:vision_tower\.(?:vision_model\.)?|vision_model\.|visual\.)(.+)"
    r"|((?:connector|multi_modal_projector|embed_vision)\..+))"
)
_FLOATS = ("F32", "F16", "BF16")
_SAMPLES = 64


def tower_name(key: str) -> str | None:
    """Return None for a tensor of another part of the model."""
    return (match[1] or match[2]) if (match := _NAME.fullmatch(key)) else None


class TowerFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.num_values = 0
        self._places: dict[str, tuple[Path, str]] = {}
        samples = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is not iterable)
                    if (name := tower_name(key)) is None or name.endswith("_ids"):
                        continue
                    if (header := file.get_slice(key)).get_dtype() not in _FLOATS:
                        raise StartupError(f"{key} is {header.get_dtype()}, and a quantized tower is not supported")
                    self._places[name] = path, key
                    self.num_values += (count := math.prod(header.get_shape()))
                    samples[name] = file.get_tensor(key).flatten()[:: count // _SAMPLES | 1].float().numpy().tobytes()
        if not self._places:
            raise StartupError("the checkpoint has no weights for it")
        self.digest = hashlib.sha256(b"".join(samples[name] for name in sorted(samples))).hexdigest()[:16]

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str) -> Tensor:
        if name not in self._places:
            raise StartupError(f"the checkpoint lacks its tensor {name}")
        path, key = self._places[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor


class TowerWeights:
    """Puts tensors on the device, and checks their shapes against config.json."""

    def __init__(self, files: TowerFiles, operations: Operations) -> None:
        self.files = files
        self.operations = operations

    def read(self, name: str, *shape: int) -> Tensor:
        """A convolution over whole patches is read as a matrix."""
        tensor = self.files.read(name)
        if (found := tensor.flatten(1) if tensor.ndim > 3 else tensor).shape != shape:
            raise StartupError(f"{name} has shape {list(tensor.shape)}; config.json implies {list(shape)}")
        return found

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.read(name, *shape).to(self.operations.device, torch.float32, copy=True)

    def matrix(self, *modules: str, outputs: int, inputs: int) -> Matrix:
        """Stack the modules, which have `outputs` in all."""
        each = outputs // len(modules)
        weight = torch.cat([self.read(f"{module}.weight", each, inputs) for module in modules])
        has_bias = f"{modules[0]}.bias" in self.files
        bias = torch.cat([self.read(f"{module}.bias", each) for module in modules]) if has_bias else None
        return self.operations.matrix(weight, bias)

    def layer_norm(self, module: str, width: int, eps: float) -> Norm:
        return Norm(self.floats(f"{module}.weight", width), eps, self.floats(f"{module}.bias", width))

    def rms_norm(self, module: str | None, width: int, eps: float) -> Norm:
        """With no module, it has no scale."""
        ones = torch.ones(width, device=self.operations.device)
        return Norm(self.floats(f"{module}.weight", width) if module else ones, eps)
