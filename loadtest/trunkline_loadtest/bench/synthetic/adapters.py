"""Writes LoRA adapters with random factors in PEFT's format, for benchmarks and chaos runs. It does not need peft."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from trunkline_kernels.operands import Matrix
from trunkline_kernels.quantized import Quantized
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.decoder import load_decoder
from trunkline_worker.models.lora.files import CONFIG_NAME, WEIGHT_NAMES
from trunkline_worker.models.weights.loader import HEAD, Loader
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.models.weights.targets import Targets, Use

_DTYPE = torch.bfloat16
_UPDATE_SIZE = 0.02  # Of an output, for inputs of size 1. It changes tokens, and overflows nothing.


class _BlankWeights:
    """Tensors of any shape that take no memory."""

    def __contains__(self, name: str) -> bool:
        return False

    def shape_of(self, name: str) -> tuple[int, ...]:
        raise KeyError(name)

    def read(self, name: str, *shape: int, kinds: tuple[torch.dtype, ...] = ()) -> Tensor:
        return torch.zeros((), dtype=_DTYPE).expand(shape)


class _ShapesOnly(TorchKernels):
    def matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Matrix:
        return Matrix(data=torch.empty(0), bias=None, num_outputs=weight.shape[0], num_inputs=weight.shape[1])


def linear_modules(model: ModelConfig) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each linear layer that takes LoRA, without the head."""
    kernels, targets = _ShapesOnly(torch.device("cpu"), _DTYPE), Targets()
    precision = Precision(_DTYPE)
    load_decoder(
        model,
        Loader(checkpoint=_BlankWeights(), kernels=kernels, precision=precision, max_model_len=1, targets=targets),
    )
    pieces = (piece for target in targets.found for piece in target.pieces)
    linear = (piece for piece in pieces if piece.use is not Use.LOOKUP and piece.module != HEAD)
    return {piece.module: (piece.outputs.total, piece.inputs.total) for piece in linear}


def write_random_adapter(
    model: ModelConfig, folder: Path, *, rank: int, seed: int, modules: dict[str, tuple[int, int]] | None = None
) -> Path:
    """It adapts every linear layer. To write many, pass `linear_modules(model)` as `modules`."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (outputs, inputs) in (modules or linear_modules(model)).items():
        a = torch.randn(rank, inputs, generator=generator) * inputs**-0.5
        b = torch.randn(outputs, rank, generator=generator) * rank**-0.5 * _UPDATE_SIZE
        for factor, values in (("A", a), ("B", b)):
            tensors[f"base_model.model.model.{name}.lora_{factor}.weight"] = values
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHT_NAMES[0])
    (folder / CONFIG_NAME).write_text(json.dumps(config | {"target_modules": "all-linear"}))
    return folder
