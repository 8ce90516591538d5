"""The kernels around `multiply_block`, and the one that quantizes the inputs of torch's FP8 product."""

import math

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.dequantize import quantize_word
from trunkline_kernels.cuda.jit.primitives import (
    VECTOR,
    Bytes,
    Constant,
    Floats,
    Halves,
    Ints,
    Longs,
    Shorts,
    advance,
    f32,
    i32,
)
from trunkline_kernels.cuda.jit.reductions import block_max
from trunkline_kernels.cuda.matmul.block import Target, multiply_block
from trunkline_kernels.cuda.matmul.experts import TILE_INTS, expert_bias, expert_weight
from trunkline_kernels.cuda.matmul.fetch import Tokens
from trunkline_kernels.cuda.matmul.quantized_linear import Weight
from trunkline_kernels.cuda.matmul.tiles import TILES
from trunkline_kernels.quantized import FLOAT8, KV_LIMITS

QUANTIZING_THREADS = 512  # A narrower block must have a thread for each vector.
_FP8_LIMIT = KV_LIMITS[FLOAT8]


def linear(
    x: Halves,
    codes: Bytes,
    scales: Bytes,
    zeros: Bytes,
    global_scales: Floats,
    factor: float,
    group: int,
    num_columns: int,
    num_outputs: int,
    bias: Shorts,
    out: Halves,
    partials: Floats,
    num_rows: int,
    split_steps: int,
    num_heads: int,
    input_size: int,
    output_size: int,
    index: Constant,
) -> None:
    """out[:, h, :outputs] = x[:, h, :columns] @ weight[h].T + bias. Only 16-bit weights have several heads.

    x: [rows, heads, input_size]. out: [rows, heads, output_size]. The grid is (tiles of rows, tiles of outputs, heads).

    With `partials` [splits, rows, outputs], the grid has splits in place of heads, and each sums `split_steps` steps.
    """
    tile, is_split = TILES[index], ptx.is_given(partials)
    head, split = (i32(0), ptx.block_z()) if is_split else (ptx.block_z(), i32(0))
    first = i32(ptx.block_x() * tile.inputs.rows)
    count = i32(min(num_rows - first, tile.inputs.rows))
    tokens = Tokens(advance(x, head * input_size), i32(num_heads * input_size), ptx.as_ints(0), i32(1), first, count)
    codes = advance(codes, 2 * head * num_outputs * num_columns)
    weight = Weight(codes, scales, zeros, global_scales, factor, group, num_columns, num_outputs)
    partials = advance(partials, split * num_rows * num_outputs)
    target = Target(advance(out, head * output_size), partials, i32(num_heads * output_size), bias, factor)
    first_output = i32(ptx.block_y() * tile.weights.rows)
    multiply_block(tokens, weight, target, first_output, i32(split * split_steps), split_steps, tile)


def grouped_linear(
    x: Halves,
    row_size: int,
    choices_per_row: int,
    sorted_choices: Ints,
    tiles: Ints,
    addresses: Longs,
    factors: Floats,
    sizes: Ints,
    out: Halves,
    num_outputs: int,
    index: Constant,
) -> None:
    """The same as `expert_linear`, for tiles of as many choices as the block has tokens."""
    tile, own = TILES[index], advance(tiles, ptx.block_x() * TILE_INTS)
    expert, first, count = own[0], own[1], own[2]
    if count == 0:
        return
    tokens = Tokens(x, row_size, sorted_choices, choices_per_row, first, count)
    weight = expert_weight(addresses, factors, sizes, expert, num_outputs)
    target = Target(out, ptx.as_floats(0), num_outputs, expert_bias(addresses, expert), weight.unit)
    first_output = i32(ptx.block_y() * tile.weights.rows)
    multiply_block(tokens, weight, target, first_output, i32(0), weight.num_columns, tile)


def add_splits(partials: Floats, num_splits: int, bias: Shorts, out: Halves, num_rows: int, width: int) -> None:
    """out = the sum of partials [splits, rows, width], plus the bias. The grid is (rows, chunks of vectors)."""
    row, column = ptx.block_x(), VECTOR * (ptx.block_y() * ptx.num_threads() + ptx.thread_index())
    if column >= width:
        return
    sums, values = ptx.registers(VECTOR), ptx.registers(VECTOR)
    for i in range(VECTOR):
        sums[i] = ptx.load_half(out, bias, column + i) if ptx.is_given(bias) else f32(0)
    for split in range(num_splits):
        ptx.load_vector(partials, (split * num_rows + row) * width + column, values)
        for i in range(VECTOR):
            sums[i] += values[i]
    ptx.store_vector(out, row * width + column, sums)


def quantize_inputs(x: Halves, codes: Bytes, scales: Floats, width: int) -> None:
    """Quantize each row of x to FP8 with its own scale, as `quantize_rows` does. A block takes a row."""
    first = VECTOR * ptx.thread_index()
    row, values, largest = ptx.block_x(), ptx.registers(VECTOR), f32(0)
    for column in range(first, width, VECTOR * QUANTIZING_THREADS):
        ptx.load_vector(x, row * width + column, values)
        for i in range(VECTOR):
            largest = max(largest, abs(values[i]) if values[i] == values[i] else f32(math.inf))  # NaN must show.
    scale = ptx.divide_exactly(block_max(largest), f32(_FP8_LIMIT))
    inverse = f32(0) if scale == 0 else ptx.divide_exactly(f32(1), scale)
    if ptx.thread_index() == 0:
        scales[row] = scale
    for column in range(first, width, VECTOR * QUANTIZING_THREADS):
        ptx.load_vector(x, row * width + column, values)
        low, high = quantize_word(values, inverse, 1), quantize_word(advance(values, 4), inverse, 1)
        ptx.store_words(codes, row * width + column, low, high)
