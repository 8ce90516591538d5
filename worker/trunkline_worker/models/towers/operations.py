"""The operations that towers are written in, and their form in torch, which a GPU runs."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from trunkline_kernels.operands import Matrix, Norm


class Operations(Protocol):
    device: torch.device
    dtype: torch.dtype  # Of the activations.
    slice_flops: float  # The work that is done without a pause. It takes a few milliseconds.
    pass_patches: int  # Images and tiles are batched up to this many patches.

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def gelu_linear(self, x: Tensor, matrix: Matrix, *, is_exact: bool) -> Tensor:
        """Return the GELU of the product, or its approximation by tanh."""

    def gelu(self, x: Tensor) -> Tensor:
        """Return the approximation by tanh."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalize the last dimension."""

    def attend(self, qkv: Tensor, queries: slice) -> Tensor:
        """Attend from some patches of an image to all. qkv: [heads, patches, 3, dim]. Returns [heads, queries, dim]."""


class TorchOperations:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.slice_flops, self.pass_patches = (3e9, 1024) if device.type == "cpu" else (5e11, 16384)

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return Matrix(
            data=weight.to(self.device, self.dtype, copy=True),
            bias=None if bias is None else bias.to(self.device, self.dtype, copy=True),
            num_outputs=weight.shape[0],
            num_inputs=weight.shape[1],
        )

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.data, matrix.bias)

    def gelu_linear(self, x: Tensor, matrix: Matrix, *, is_exact: bool) -> Tensor:
        return functional.gelu(self.linear(x, matrix), approximate="none" if is_exact else "tanh")

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is None:
            return functional.rms_norm(x.float(), [x.shape[-1]], norm.weight, norm.eps).to(x.dtype)
        return functional.layer_norm(x.float(), [x.shape[-1]], norm.weight, norm.bias, norm.eps).to(x.dtype)

    def attend(self, qkv: Tensor, queries: slice) -> Tensor:
        query, key, value = qkv[None].unbind(3)
        return functional.scaled_dot_product_attention(query[:, :, queries], key, value)[0]
