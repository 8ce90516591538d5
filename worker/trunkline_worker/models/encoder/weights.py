"""Reads an encoder's modules from a checkpoint, and puts them on the kernels' device."""

from pathlib import Path

import torch
from torch import Tensor

from trunkline_kernels.operands import Matrix, Norm
from trunkline_kernels.operations import Kernels
from trunkline_kernels.quantized import Code, quantize
from trunkline_worker.models.encoder.config import EncoderConfig
from trunkline_worker.models.weights.checkpoint import Checkpoint
from trunkline_worker.models.weights.names import text_model_name
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.models.weights.source import ModelSource


def open_checkpoint(folder: Path) -> Checkpoint:
    return Checkpoint(
        ModelSource(str(folder)).weight_files(), skips=lambda key: key.endswith("_ids"), takes_samples=False
    )


class EncoderWeights:
    def __init__(self, checkpoint: Checkpoint, config: EncoderConfig, kernels: Kernels, precision: Precision) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._kernels = kernels
        self._precision = precision

    def read(self, name: str, *shape: int) -> Tensor:
        """The name may have the family's prefix in the checkpoint. Old ones call a norm's tensors gamma and beta."""
        older = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        keys = (text_model_name(prefix + each) for prefix in (self._config.prefix, "") for each in (name, older))
        return self._checkpoint.read(next((key for key in keys if key and key in self._checkpoint), name), *shape)

    def floats(self, values: Tensor) -> Tensor:
        return values.to(self._kernels.device, torch.float32, copy=True).contiguous()

    def table(self, values: Tensor) -> Tensor:
        """Rows for `gather`, which reads one far faster than `embed` does from a packed matrix."""
        return values.to(self._kernels.device, self._kernels.activation_dtype, copy=True)

    def norm(self, module: str) -> Norm:
        config, width = self._config, self._config.hidden_size
        bias = self.read(f"{module}.bias", width) if config.has_norm_bias else torch.zeros(width)
        return Norm(self.floats(self.read(f"{module}.weight", width)), config.eps, self.floats(bias))

    def matrix(self, *modules: str, outputs: int, inputs: int, has_bias: bool, may_quantize: bool = True) -> Matrix:
        """Stack the modules, which have `outputs` in all."""
        each, precision = outputs // len(modules), self._precision
        weight = torch.cat([self.read(f"{module}.weight", each, inputs) for module in modules])
        bias = torch.cat([self.read(f"{module}.bias", each) for module in modules]) if has_bias else None
        if may_quantize and precision.quantization:
            return self._kernels.matrix(quantize(weight, Code.INT8, weight.device, precision.may_rotate), bias)
        return self._kernels.matrix(weight.to(precision.dtype), bias)
