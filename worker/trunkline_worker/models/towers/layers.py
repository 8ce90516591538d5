"""The parts that several towers share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline_kernels.operands import Matrix, Norm
from trunkline_worker.config import StartupError
from trunkline_worker.models.towers.network import Shape, Tile
from trunkline_worker.models.towers.operations import Operations


def is_exact_gelu(activation: str) -> bool:
    if activation not in ("gelu", "gelu_pytorch_tanh", "gelu_new"):
        raise StartupError(f"its activation is {activation}, and only GELU is supported")
    return activation == "gelu"


def rope_of(positions: Tensor, head_dim: int, theta: float) -> Tensor:
    """Return cosines and sines as [patches, 2, axes, head_dim / 4], for positions [patches, axes]."""
    exponents = torch.arange(0, head_dim // 2, 2, device=positions.device) / (head_dim // 2)
    angles = positions[..., None] * (1 / theta**exponents)
    return torch.stack([angles.cos(), angles.sin()], 1)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Pair the two halves of the last dimension."""
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1).to(x.dtype)


def squares(x: Tensor, tile: Tile, side: int) -> Tensor:
    """Return patches that are in row order as [squares, side * side, width]."""
    by_square = x.view(tile.rows // side, side, tile.columns // side, side, -1).transpose(1, 2)
    return by_square.reshape(-1, side * side, x.shape[1])


@dataclass(frozen=True, kw_only=True)
class PlainLayer:
    """Attention and an MLP, each after a LayerNorm."""

    operations: Operations
    shape: Shape
    attention_norm: Norm
    qkv: Matrix
    output: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix
    is_exact_gelu: bool

    def project(self, x: Tensor, rope: Tensor | None) -> Tensor:
        qkv = self.operations.linear(self.operations.norm(x, self.attention_norm), self.qkv)
        qkv = qkv.view(len(x), 3, self.shape.num_heads, self.shape.head_dim)
        if rope is not None:
            qkv[:, :2] = rotate(qkv[:, :2], *rope.view(len(x), 2, 1, 1, -1).unbind(1))
        return qkv

    def finish(self, x: Tensor, heads: Tensor) -> None:
        operations = self.operations
        x += operations.linear(heads, self.output)
        inner = operations.gelu_linear(operations.norm(x, self.mlp_norm), self.up, is_exact=self.is_exact_gelu)
        x += operations.linear(inner, self.down)
