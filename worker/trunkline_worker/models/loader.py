"""Builds a decoder's parts from a checkpoint, in the kernels' layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline_kernels.operations import Kernels, Matrix, Norm
from trunkline_kernels.quantized import Code, Quantized, quantize, stack
from trunkline_worker.config import StartupError
from trunkline_worker.models.checkpoint import Part, Weights
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.precision import Precision

_HEAD = "lm_head"


@dataclass(frozen=True)
class Loader:
    checkpoint: Weights
    config: ModelConfig
    kernels: Kernels
    precision: Precision
    max_model_len: int

    def matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None, code: Code | None = None) -> Matrix:
        if isinstance(weight, Tensor):
            weight = weight.to(self.precision.dtype) if code is None else quantize(weight, code, self.kernels.device)
        return self.kernels.matrix(weight, bias)

    def linear(self, layers: dict[str, int], num_inputs: int, has_bias: bool, transposed: bool = False) -> Matrix:
        """The named layers, with their numbers of outputs, stacked into one."""
        parts, inputs = [(name, Part.whole(size)) for name, size in layers.items()], Part.whole(num_inputs)
        weight = _stack(list(layers), [self._weight(name, outputs, inputs, transposed) for name, outputs in parts])
        # AutoGPTQ gives every layer a bias, mostly of zeros.
        is_stray = self.precision.published is not None and f"{parts[0][0]}.bias" in self.checkpoint
        bias = None
        if has_bias or is_stray:
            bias = torch.cat([self.checkpoint.read(f"{name}.bias", part.total)[part.span] for name, part in parts])
            bias = bias if has_bias or bias.any() else None
        return self.matrix(weight, bias, None if self.precision.published else self.precision.layer_code)

    def norm(self, name: str, width: int, has_bias: bool = False) -> Norm:
        def read(suffix: str) -> Tensor:
            return self.checkpoint.read(f"{name}.{suffix}", width).to(self.kernels.device, torch.float32, copy=True)

        return Norm(read("weight"), self.config.norm_eps, read("bias") if has_bias else None)

    def embedding_and_head(self, name: str) -> tuple[Matrix, Matrix]:
        """Tied matrices may be stored under either name or both. If both are there and differ, both count."""
        names, code = [name, _HEAD], self.precision.table_code
        if self.config.tied_embeddings:
            names = [stored for stored in names if f"{stored}.weight" in self.checkpoint] or [name]
        vocabulary, hidden = Part.whole(self.config.vocab_size), Part.whole(self.config.hidden_size)
        table = self.checkpoint.read(f"{names[0]}.weight", vocabulary.total, hidden.total)
        embedding = self.matrix(table, code=code)
        head = table if len(names) == 1 else self._weight(_HEAD, vocabulary, hidden)
        is_shared = head is table or (isinstance(head, Tensor) and torch.equal(head, table))
        return embedding, embedding if is_shared else self.matrix(head, code=code)

    def _weight(self, name: str, outputs: Part, inputs: Part, transposed: bool = False) -> Tensor | Quantized:
        scheme = self.precision.published
        if scheme and (weight := scheme.read(self.checkpoint, name, outputs, inputs)) is not None:
            return weight
        if transposed:
            return self.checkpoint.read(f"{name}.weight", inputs.total, outputs.total)[inputs.span, outputs.span].T
        return self.checkpoint.read(f"{name}.weight", outputs.total, inputs.total)[outputs.span, inputs.span]


def _stack(names: list[str], weights: list[Tensor | Quantized]) -> Tensor | Quantized:
    if len(weights) == 1:
        return weights[0]
    if not (narrow := [weight for weight in weights if isinstance(weight, Quantized)]):
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    first = narrow[0]
    if len(narrow) < len(weights) or any(
        each.code is not first.code or not each.groups.equal(first.groups) for each in narrow
    ):
        raise StartupError(f"{', '.join(names)} run as one product, so they must be quantised alike")
    return stack(narrow)
