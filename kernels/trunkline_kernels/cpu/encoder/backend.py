"""The encoder operations as calls of the Numba kernels."""

from torch import Tensor

from trunkline_kernels.cpu.arguments import checked, ints, optional
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.cpu.encoder import attention, gelu
from trunkline_kernels.encoder.operations import BidirectionalSpec, TextBounds
from trunkline_kernels.operations import Matrix


class CpuEncoderKernels(CpuKernels):
    def attend_bidirectional(self, qkv: Tensor, spec: BidirectionalSpec, texts: TextBounds, out: Tensor) -> None:
        count, heads = len(qkv), (spec.num_heads, spec.head_dim)
        qkv, starts = checked(qkv, count, 3 * spec.width), ints(texts.starts, count)
        if (table := spec.rope_table) is not None:
            self._call(attention.rotate_heads, count, (qkv, starts, checked(table, len(table), spec.head_dim), *heads))
        tensors = qkv, starts, ints(texts.ends, count), checked(out, count, spec.width)
        bias = optional(spec.position_bias, spec.num_heads, spec.bias_columns), spec.bias_columns
        self._call(
            attention.attend_bidirectional,
            -(-count // attention.BLOCK_TOKENS) * spec.num_heads,
            (*tensors, count, *heads, spec.reach, *bias),
            scratch_floats=attention.scratch_floats(count, spec.head_dim),
        )

    def gelu_linear(self, x: Tensor, matrix: Matrix, product: Tensor, out: Tensor) -> None:
        count, width = out.shape
        if matrix.num_outputs == width:
            self._run(*self._matrices.finished_linear(x, matrix, gelu.multiply_and_gelu, out))
        else:
            self.linear(x, matrix, checked(product, count, 2 * width))
            self._call(gelu.gated_gelu, count, (product, checked(out, count, width), width))
