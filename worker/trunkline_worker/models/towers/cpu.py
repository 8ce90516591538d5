"""A tower's operations on the Numba kernels. A row's bits do not depend on the other rows, or on the threads."""

import torch
from torch import Tensor

from trunkline_kernels.encoder.operations import BidirectionalSpec, EncoderKernels, TextBounds
from trunkline_kernels.operands import Activation, Matrix, Norm

_SLICE_FLOPS_PER_THREAD = 1.5e9


class CpuOperations:
    def __init__(self, kernels: EncoderKernels, weight_dtype: torch.dtype, num_threads: int) -> None:
        self.device, self.dtype = kernels.device, kernels.activation_dtype
        self.slice_flops = _SLICE_FLOPS_PER_THREAD * num_threads
        self.pass_patches = 1024
        self._kernels = kernels
        self._weight_dtype = weight_dtype

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return self._kernels.matrix(weight.to(self._weight_dtype).contiguous(), bias)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        self._kernels.linear(x.contiguous(), matrix, out := torch.empty(len(x), matrix.num_outputs))
        return out

    def gelu_linear(self, x: Tensor, matrix: Matrix, *, is_exact: bool) -> Tensor:
        if not is_exact:
            return self.gelu(self.linear(x, matrix))
        out = torch.empty(len(x), matrix.num_outputs)
        self._kernels.gelu_linear(x.contiguous(), matrix, out, out)
        return out

    def gelu(self, x: Tensor) -> Tensor:
        self._kernels.activate(x, Activation.GELU_TANH, out := torch.empty_like(x))
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        self._kernels.norm(rows, None, norm, out := torch.empty_like(rows))
        return out.view(x.shape)

    def attend(self, qkv: Tensor, queries: slice) -> Tensor:
        """The kernel takes each head as a text. A patch that is not a query becomes a text of its own, and is cheap.

        `queries` must then be whole blocks of the kernel's, in a single head.
        """
        num_heads, count, _, head_dim = qkv.shape
        starts = torch.arange(num_heads * count, dtype=torch.int32).view(num_heads, count)
        ends, firsts = starts + 1, starts[:, :1].clone()
        starts[:, queries], ends[:, queries] = firsts, firsts + count
        out = torch.empty(num_heads * count, head_dim)
        self._kernels.attend_bidirectional(
            qkv.reshape(num_heads * count, 3 * head_dim).contiguous(),
            BidirectionalSpec(num_heads=1, head_dim=head_dim),
            TextBounds(starts.flatten(), ends.flatten()),
            out,
        )
        return out.view(num_heads, count, head_dim)[:, queries]
