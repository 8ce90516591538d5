"""The encoder operations as calls of the Numba kernels."""

from torch import Tensor

from trunkline_kernels.cpu.arguments import checked, ints, optional, pointer_type
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.cpu.encoder import attention, gelu, products
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.thread_pool import KernelCall
from trunkline_kernels.cpu.products.linear import PANEL, rows_per_block
from trunkline_kernels.encoder.operations import BidirectionalSpec, TextBounds
from trunkline_kernels.operands import Activation, Matrix
from trunkline_kernels.quantized import Quantized


class CpuEncoderKernels(CpuKernels):
    """With the int16 dot product, 16-bit matrices take the layout of products.py, which `embed` cannot read."""

    def matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Matrix:
        if self.dots.int16 and isinstance(weight, Tensor) and weight.dtype.itemsize == 2:
            return products.pack(weight, bias, self._arena)
        return super().matrix(weight, bias)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if isinstance(matrix, products.RowScaledMatrix):
            self._multiply(x, matrix, out, applies_gelu=False)
        else:
            super().linear(x, matrix, out)

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation, product: Tensor, out: Tensor) -> None:
        self.linear(x, matrix, product)
        self.activate(product, activation, out)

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
        if matrix.num_outputs != width:
            self.linear(x, matrix, checked(product, count, 2 * width))
            self._call(gelu.gated_gelu, count, (product, checked(out, count, width), width))
        elif isinstance(matrix, products.RowScaledMatrix):
            self._multiply(x, matrix, out, applies_gelu=True)
        else:
            self._run(*self._matrices.finished_linear(x, matrix, gelu.multiply_and_gelu, out))

    def _multiply(self, x: Tensor, matrix: products.RowScaledMatrix, out: Tensor, applies_gelu: bool) -> None:
        count, (num_panels, depth, _), stored = len(x), matrix.data.shape, pointer_type(matrix.data, self.dots)
        num_tiles, block_rows = -(-count // products.TILE_ROWS), rows_per_block(count, 4 * depth, products.TILE_ROWS)
        pairs = self._matrices.converted.at_least(num_tiles * products.TILE_ROWS * (depth + 1))
        scales = pairs[num_tiles * products.TILE_ROWS * depth :]
        rounding = KernelCall(
            address=self._compiler.address(products.round_rows, stored),
            num_tasks=num_tiles,
            arguments=(checked(x, count, matrix.num_inputs), pairs, scales, None, count, matrix.num_inputs),
        )
        tensors = pairs, scales, matrix.data, matrix.scales, matrix.bias, checked(out, count, matrix.num_outputs)
        product = KernelCall(
            address=self._compiler.address(products.multiply, stored),
            num_tasks=-(-count // block_rows) * num_panels,
            arguments=(*tensors, count, block_rows, depth // LANES, matrix.num_outputs, int(applies_gelu)),
            scratch_floats=products.TILE_ROWS * PANEL,
        )
        self._run(rounding, product)
