"""Packs weights for the CPU kernels, and plans the kernel calls that multiply by them or look rows up in them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trunkline_kernels.cpu.arguments import checked, ints, pointer_type
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.cpu.jit.codes import run_length
from trunkline_kernels.cpu.jit.compiler import Compiler
from trunkline_kernels.cpu.jit.isa import INSTRUCTION_SET
from trunkline_kernels.cpu.jit.memory import Arena, SharedBuffer
from trunkline_kernels.cpu.jit.thread_pool import Argument, KernelCall
from trunkline_kernels.cpu.jit.types import Dot, PointerType
from trunkline_kernels.cpu.products import fixed_point, gated, head_linear, linear, quantized_linear, single_row, wide
from trunkline_kernels.cpu.products.linear import PANEL
from trunkline_kernels.operands import Activation, Matrix
from trunkline_kernels.quantized import GROUP, NVFP4_GROUP, Code, Coding, Quantized

_CODE_ELEMENTS = {Code.INT8: "int8", Code.UINT8: "uint8", Code.UINT4: "uint4", Code.FP8: "float8"}
CONVERSION_SCRATCH = quantized_linear.PREPARE_SCRATCH  # No other conversion needs more.
_PACKED_AT_ONCE = 1 << 20  # Weights. They are widened to float32 first.


@dataclass(frozen=True, kw_only=True)
class ProductPlan:
    """The two kernels that multiply by one matrix, and their arguments after those that depend on the step.

    A conversion starts with (x, converted), and each of its tasks is a row. A product starts with (converted, out,
    num_rows, block_rows).
    """

    conversion: int  # 0 if the product reads float32 inputs as they are.
    conversion_arguments: tuple[Argument, ...]
    product: tuple[Callable[..., None], PointerType]  # Not yet compiled, since another kernel may take its place.
    product_arguments: tuple[Argument, ...]
    row_floats: int  # The room that one converted row needs.
    row_bytes: int  # About what it takes in the cache.
    tile_rows: int
    task_panels: int = 1  # The panels that one task of the product multiplies by.


@dataclass(frozen=True, kw_only=True)
class ProductCall(KernelCall):
    block_rows: int  # The rows that one task multiplies. The last block may have fewer.


class Matrices:
    def __init__(
        self, compiler: Compiler, arena: Arena, dots: Dots, num_threads: int, run: Callable[[KernelCall], None]
    ) -> None:
        self._num_threads = num_threads
        self._run = run
        self._address = compiler.address
        self._arena = arena
        self._dots = dots
        self.converted = SharedBuffer()  # A product's inputs, in the type that its weights are multiplied by.

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None) -> Matrix:
        if bias is not None:
            bias = torch.nn.functional.pad(bias.to(torch.float32, copy=True), (0, -len(bias) % PANEL))
        coding = None
        if isinstance(weight, Quantized):
            data, coding = quantized_linear.pack(weight, self._arena, in_quads=self._int8_dot(weight) is not None)
        elif pointer_type(weight, self._dots).dot:
            data = linear.pack_pairs(weight, self._arena)
        elif self._dots.int16 and weight.dtype.itemsize == 2:
            data = self._pack_in_int16(weight)
        else:
            data = linear.pack(weight, self._arena)
        return Matrix(data=data, bias=bias, num_outputs=weight.shape[0], num_inputs=weight.shape[1], coding=coding)

    def pack_heads(self, weight: Tensor) -> Matrix:
        data = head_linear.pack(weight, self._arena)
        return Matrix(data=data, bias=None, num_outputs=weight.shape[1], num_inputs=weight.shape[2])

    def head_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> KernelCall:
        def heads(tensor: Tensor, min_size: int) -> tuple[Tensor, int]:
            size = max(tensor.shape[1] // num_heads, min_size)
            return checked(tensor, len(x), num_heads * size), size

        num_heads, sizes = len(matrix.data), (matrix.num_inputs, matrix.num_outputs)
        return KernelCall(
            address=self._address(head_linear.multiply, pointer_type(matrix.data)),
            num_tasks=-(-len(x) // head_linear.BLOCK_ROWS) * num_heads,
            arguments=(*heads(x, sizes[0]), *heads(out, sizes[1]), len(x), num_heads, matrix.data, *sizes),
            scratch_floats=head_linear.BLOCK_ROWS * (PANEL + matrix.num_inputs),
        )

    def embed(self, ids: Tensor, table: Matrix, out: Tensor) -> KernelCall:
        width, coding = table.num_inputs, table.coding
        arguments = ints(ids, len(ids)), table.data, checked(out, len(ids), width), width
        if table.data.dtype is torch.int16:
            address = self._address(fixed_point.embed)
            return KernelCall(address=address, num_tasks=len(ids), arguments=(*arguments, table.data))
        if coding is None:
            kernel = linear.embed_pairs if pointer_type(table.data, self._dots).dot else linear.embed
            address = self._address(kernel, pointer_type(table.data))
            return KernelCall(address=address, num_tasks=len(ids), arguments=arguments, scratch_floats=PANEL)
        if coding.code is not Code.INT8:
            raise ValueError(f"an embedding cannot be {coding.code.name}")
        address = self._address(quantized_linear.embed, self._code_type(coding))
        scaling = coding.scales, coding.unit, coding.group
        return KernelCall(address=address, num_tasks=len(ids), arguments=(*arguments, *scaling))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> list[KernelCall]:
        checked(out, len(x), matrix.num_outputs)
        plan = self._wide_plan(matrix, gated.NO_ACTIVATION) if self._is_wide(matrix) else self.plan(matrix)
        conversion, product = self._product(x, matrix, out, plan)
        if not self.is_single_row(x, matrix):
            return [*conversion, product]
        converted, _, _, _, *weights = product.arguments
        streams = KernelCall(
            address=self._address(single_row.multiply, pointer_type(matrix.data, self._dots)),
            num_tasks=-(-product.num_tasks // single_row.NUM_STREAMS),
            arguments=(converted, out, *weights),
            scratch_floats=single_row.NUM_STREAMS * PANEL,
        )
        return [*conversion, streams]

    def is_single_row(self, x: Tensor, matrix: Matrix) -> bool:
        """Whether `linear` takes single_row.py's kernel. That is known to be faster only with AVX2."""
        is_suited = matrix.data.dtype is torch.int16 and matrix.num_outputs % PANEL == 0
        return len(x) == 1 and is_suited and INSTRUCTION_SET == "AVX2"

    def gated_linear(
        self,
        x: Tensor,
        matrix: Matrix,
        activation: Activation,
        out: Tensor,
        wrap: Callable[[ProductCall], ProductCall] | None = None,
    ) -> list[KernelCall]:
        """out = f(gate) * up, where the matrix gives [gate, up]. Each half must be a whole number of panels.

        `wrap` replaces the paired product's call with one that also changes the results before they are gated.
        """
        width = matrix.num_outputs // 2
        checked(out, len(x), width)
        if self._is_wide(matrix) and wrap is None:
            conversion, product = self._product(x, matrix, out, self._wide_plan(matrix, int(activation)))
            return [*conversion, product]
        conversion, paired = self._paired_product(x, matrix)
        paired = wrap(paired) if wrap else paired
        gate = self._address(gated.multiply_and_gate)
        return [*conversion, paired.wrapped_in(gate, int(activation), out, len(x), width, paired.block_rows)]

    def finished_linear(self, x: Tensor, matrix: Matrix, finish: Callable[..., None], out: Tensor) -> list[KernelCall]:
        """A product whose tasks the kernel `finish` runs, so that it can change each panel on its way to `out`."""
        conversion, product = self._product(x, matrix, None, self.plan(matrix))
        shape = len(x), matrix.num_outputs
        arguments = checked(out, *shape), *shape, product.block_rows
        return [*conversion, product.wrapped_in(self._address(finish), *arguments)]

    def plan(self, matrix: Matrix, must_copy: bool = False) -> ProductPlan:
        """With `must_copy`, there is a conversion even if it changes nothing."""
        if matrix.coding is not None:
            return self._quantized_plan(matrix, matrix.coding)
        depth, stored = matrix.data.shape[1], pointer_type(matrix.data, self._dots)
        if matrix.data.dtype is torch.int16:
            round_inputs, multiply = fixed_point.round_inputs, fixed_point.multiply
        else:
            round_inputs, multiply = linear.round_inputs, linear.multiply
        copy = self._address(linear.copy_inputs) if must_copy and not stored.dot else 0
        return ProductPlan(
            conversion=self._address(round_inputs, stored) if stored.dot else copy,
            conversion_arguments=(matrix.data, matrix.num_inputs) if stored.dot else (matrix.num_inputs,),
            product=(multiply, stored),
            product_arguments=(matrix.data, matrix.bias, depth, matrix.num_outputs),
            row_floats=depth,
            row_bytes=4 * depth,
            tile_rows=linear.TILE_ROWS,
        )

    def _pack_in_int16(self, weight: Tensor) -> Tensor:
        """Lay out a weight as int16 panels [outputs / PANEL, pairs and scales, PANEL, 2], padded with zeros."""
        num_outputs, width = weight.shape
        depth, count = fixed_point.depth_of(width), max(1, _PACKED_AT_ONCE // (PANEL * width))
        panels = self._arena.zeros((-(-num_outputs // PANEL), depth, PANEL, 2), torch.int16)
        address = self._address(fixed_point.pack_panel, pointer_type(panels, self._dots))
        for target, rows in zip(torch.split(panels, count), torch.split(weight, count * PANEL), strict=True):
            floats = rows.to(torch.float32, memory_format=torch.contiguous_format)
            arguments = floats, len(rows), width, target, target, depth
            scratch = fixed_point.GROUP_PAIRS + 1
            self._run(KernelCall(address=address, num_tasks=len(target), arguments=arguments, scratch_floats=scratch))
        return panels

    def _quantized_plan(self, matrix: Matrix, coding: Coding) -> ProductPlan:
        stored, num_columns = self._code_type(coding), matrix.num_inputs if coding.order is None else len(coding.order)
        run = run_length(stored)
        num_runs, group_step = num_columns // run, quantized_linear.encode_group_step(coding.group // run)
        unit = coding.unit / 2 if coding.code is Code.FP4 else coding.unit  # The kernels double FP4 values.
        weights = matrix.data, coding.scales, coding.zeros, coding.global_scales, matrix.bias
        return ProductPlan(
            conversion=self._address(quantized_linear.prepare, stored),
            conversion_arguments=(coding.order, matrix.num_inputs, unit, matrix.data, num_runs),
            product=(quantized_linear.linear, stored),
            product_arguments=(*weights, num_runs, coding.scales.shape[1], group_step, matrix.num_outputs),
            row_floats=num_runs * (min(run, GROUP) + 2),
            row_bytes=(2 if stored.dot else 4) * matrix.num_inputs,
            tile_rows=quantized_linear.TILE_ROWS,
        )

    def _is_wide(self, matrix: Matrix) -> bool:
        """It does not depend on the rows, so that warm-up compiles every kernel that a step can need."""
        is_suited = matrix.coding.is_rotated if matrix.coding else matrix.data.dtype is torch.int16
        is_faster = wide.is_faster(matrix.num_outputs, matrix.num_inputs, self._num_threads)
        return is_suited and is_faster and INSTRUCTION_SET == "AVX-512"

    def _wide_plan(self, matrix: Matrix, activation: int) -> ProductPlan:
        if matrix.coding is None:
            product = wide.linear_in_int16, pointer_type(matrix.data, self._dots)
            scales, sizes = None, (matrix.data.shape[1],) * 2
        else:
            product = wide.linear_in_int8, PointerType("int8-quads", self._dots.int8)
            scales, sizes = matrix.coding.scales, wide.int8_sizes(matrix.num_inputs)
        return replace(
            self.plan(matrix),
            product=product,
            product_arguments=(matrix.data, scales, matrix.bias, *sizes, matrix.num_outputs, activation),
            tile_rows=wide.TILE_ROWS,
            task_panels=2,
        )

    def _paired_product(self, x: Tensor, matrix: Matrix) -> tuple[list[KernelCall], ProductCall]:
        """As `_product`, but for a paired product, which gated.py defines."""
        if self._is_wide(matrix):
            return self._product(x, matrix, None, self._wide_plan(matrix, gated.NO_ACTIVATION))
        conversion, product = self._product(x, matrix, None, self.plan(matrix))
        address = self._address(gated.multiply_in_pairs)
        paired = product.wrapped_in(address, len(x), product.block_rows, len(matrix.data) // 2)
        return conversion, replace(paired, num_tasks=product.num_tasks // 2, scratch_floats=2 * product.scratch_floats)

    def _product(
        self, x: Tensor, matrix: Matrix, out: Tensor | None, plan: ProductPlan
    ) -> tuple[list[KernelCall], ProductCall]:
        """The call that converts the inputs, if one is needed, and the product's."""
        num_rows, calls = len(x), []
        checked(x, num_rows, matrix.num_inputs)
        if plan.conversion:
            converted = self.converted.at_least((num_rows + plan.tile_rows) * plan.row_floats)
            conversion = KernelCall(
                address=plan.conversion,
                num_tasks=num_rows,
                arguments=(x, converted, *plan.conversion_arguments),
                scratch_floats=CONVERSION_SCRATCH,
            )
            x, calls = converted, [conversion]
        block_rows = linear.rows_per_block(num_rows, plan.row_bytes, plan.tile_rows)
        return calls, ProductCall(
            address=self._address(*plan.product),
            num_tasks=-(-num_rows // block_rows) * len(matrix.data) // plan.task_panels,
            arguments=(x, out, num_rows, block_rows, *plan.product_arguments),
            scratch_floats=plan.task_panels * block_rows * PANEL,
            block_rows=block_rows,
        )

    def _code_type(self, coding: Coding) -> PointerType:
        if coding.code is Code.FP4:
            element = "nvfp4" if coding.group == NVFP4_GROUP else "mxfp4"
            return PointerType(f"{element}-nibbles" if self._dots.int4 else element, self._int8_dot(coding))
        if coding.code is Code.UINT4 and self._dots.int4:
            return PointerType("nibbles", self._dots.int4)
        element = "rotated" if coding.is_rotated else _CODE_ELEMENTS[coding.code]
        return PointerType(element, self._int8_dot(coding))

    def _int8_dot(self, weight: Quantized | Coding) -> Dot | None:
        """8-bit activations would lose three times as much as 8-bit weights do, unless both are rotated."""
        if weight.code.bits == 4:
            return self._dots.int4 or self._dots.int8
        return self._dots.int8 if weight.is_rotated else None
