"""Builds a decoder's parts from a checkpoint, in the kernels' layout."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from trunkline_kernels.operations import Kernels, Matrix, Norm
from trunkline_worker.models.config import ModelConfig

_HEAD = "lm_head.weight"


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...


@dataclass(frozen=True)
class Loader:
    checkpoint: Weights
    config: ModelConfig
    kernels: Kernels
    dtype: torch.dtype
    max_model_len: int

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self.kernels.matrix(weight.to(self.dtype), bias)

    def linear(self, outputs: dict[str, int], num_inputs: int, has_bias: bool) -> Matrix:
        """The named layers, with their numbers of outputs, stacked into one."""

        def stack(suffix: str, *shape: int) -> Tensor:
            parts = [self.checkpoint.read(f"{name}.{suffix}", size, *shape) for name, size in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return self.matrix(stack("weight", num_inputs), stack("bias") if has_bias else None)

    def norm(self, name: str, width: int, has_bias: bool = False) -> Norm:
        def read(suffix: str) -> Tensor:
            return self.checkpoint.read(f"{name}.{suffix}", width).to(self.kernels.device, torch.float32, copy=True)

        return Norm(read("weight"), self.config.norm_eps, read("bias") if has_bias else None)

    def embedding_and_head(self, name: str) -> tuple[Matrix, Matrix]:
        """Tied matrices may be stored under either name or both. If both are there and differ, both count."""
        names = [name, _HEAD]
        if self.config.tied_embeddings:
            names = [stored for stored in names if stored in self.checkpoint] or [name]
        weights = [self.checkpoint.read(stored, self.config.vocab_size, self.config.hidden_size) for stored in names]
        embedding = self.matrix(weights[0])
        shared = len(weights) == 1 or torch.equal(*weights)
        return embedding, embedding if shared else self.matrix(weights[1])
