"""Launches the pipelined product."""

import torch
from torch import Tensor

from trunkline_kernels.cuda.jit.primitives import VECTOR
from trunkline_kernels.cuda.launcher import Launcher, ceil_div
from trunkline_kernels.cuda.matmul import kernels
from trunkline_kernels.cuda.matmul.layout import coding_of, count_columns
from trunkline_kernels.cuda.matmul.tiles import Size
from trunkline_kernels.cuda.matmul.variants import add_splits_variant, size_for, tile_of, tile_variant
from trunkline_kernels.cuda.matmul.widen import output_factor
from trunkline_kernels.driver import Argument
from trunkline_kernels.operands import Matrix

_SPLIT_WARPS = 8  # The columns are split until each multiprocessor has about this many warps.
_MIN_SPLIT_STEPS = 4


def weight_arguments(matrix: Matrix, factor: float) -> tuple[Argument, ...]:
    """The fields of the kernels' `Weight`."""
    if (coding := coding_of(matrix)) is None:
        return matrix.data, None, None, None, factor, 0, matrix.num_inputs, matrix.num_outputs
    return *coding.buffers, coding.global_scales, factor, coding.group, coding.num_columns, matrix.num_outputs


def factor_of(matrix: Matrix, dtype: torch.dtype) -> float:
    """What the pipelined product multiplies its sums by."""
    return matrix.coding.unit * output_factor(matrix.coding.code, dtype) if matrix.coding else 1.0


def multiply(launcher: Launcher, x: Tensor, matrix: Matrix, out: Tensor, *, may_split: bool = False) -> None:
    """With `may_split`, several blocks share an output's columns to fill the chip, so the order of the sum varies."""
    count, num_outputs, num_columns = len(x), matrix.num_outputs, count_columns(matrix)
    code, multiprocessors = matrix.coding.code if matrix.coding else None, launcher.gpu.card.num_multiprocessors
    size = size_for(count, num_outputs)
    tile = tile_of(code, size)
    num_blocks = ceil_div(count, tile.inputs.rows) * ceil_div(num_outputs, tile.weights.rows)
    num_steps, num_splits = ceil_div(num_columns, tile.columns), 1
    if may_split and num_outputs % VECTOR == 0:
        wanted = _SPLIT_WARPS * 32 * multiprocessors // (num_blocks * tile.threads)
        num_splits = max(1, min(wanted, num_steps // _MIN_SPLIT_STEPS))
    if size is Size.LARGE and 2 * num_blocks * num_splits < multiprocessors:
        size, tile = Size.MEDIUM, tile_of(code, Size.MEDIUM)
    split_steps = ceil_div(num_steps, num_splits)
    num_splits = ceil_div(num_steps, split_steps)

    x, out = launcher.vectors(x, count, num_columns), launcher.checked(out, launcher.dtype, count, num_outputs)
    partials = x.new_empty(num_splits, count, num_outputs, dtype=torch.float32) if num_splits > 1 else None
    if size is Size.LARGE or partials is not None:
        launcher.vectors(out, count, num_outputs)
    weight = weight_arguments(matrix, factor_of(matrix, launcher.dtype))
    target = matrix.bias if partials is None else None, out, partials
    arguments = x, *weight, *target, count, split_steps, 1, num_columns, num_outputs
    grid = ceil_div(count, tile.inputs.rows), ceil_div(num_outputs, tile.weights.rows), num_splits
    launcher.launch(tile_variant(kernels.linear, launcher.dtype, code, size), grid, arguments)
    if partials is not None:
        variant = add_splits_variant(launcher.dtype)
        grid = count, ceil_div(num_outputs // VECTOR, variant.threads), 1
        launcher.launch(
            variant, grid, (partials, num_splits, matrix.bias, out, count, num_outputs), num_outputs // VECTOR
        )


def multiply_heads(launcher: Launcher, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    """`head_linear`. The inputs and each head's share of both rows must be multiples of VECTOR."""
    count, num_heads, size = len(x), len(matrix.data), size_for(len(x), matrix.num_outputs)
    x, out = (launcher.vectors(each, *each.shape) for each in (x, out))
    sizes = x.shape[1] // num_heads, out.shape[1] // num_heads
    arguments = x, *weight_arguments(matrix, 1.0), None, out, None, count, matrix.num_inputs, num_heads, *sizes
    tile = tile_of(None, size)
    grid = ceil_div(count, tile.inputs.rows), ceil_div(matrix.num_outputs, tile.weights.rows), num_heads
    launcher.launch(tile_variant(kernels.linear, launcher.dtype, None, size), grid, arguments)
