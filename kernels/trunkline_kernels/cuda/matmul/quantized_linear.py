"""The narrow product, which takes every weight format, and the kernel that only dequantizes. Experts use it too.

codes: packed by `pack_codes`, in chunks of 16 bytes: [chunks, outputs] for integers, and otherwise [outputs, chunks]
scales, zeros (the zero points): [groups, outputs rounded up to 8]. 16-bit scales have the activations' type.
global_scales: [outputs]

A thread reads a run of GROUP columns at a time. A run lies within one group, except in NVFP4, where it is two groups.

`code` is UINT4, UINT8, FP8 or FP4. INT8 weights use the UINT8 kernels with a null `zeros`. FP4 weights are NVFP4 if
they have `global_scales`, and MXFP4 if that is null.
"""

from typing import NamedTuple

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.dequantize import dequantize_fp4, dequantize_fp8, dequantize_unsigned
from trunkline_kernels.cuda.jit.primitives import (
    VECTOR,
    WARP,
    Bytes,
    Constant,
    Floats,
    Halves,
    Ints,
    Registers,
    Shorts,
    advance,
    f32,
    i32,
)
from trunkline_kernels.quantized import GROUP, NVFP4_GROUP, Code

TILE = 16  # A block computes TILE tokens by TILE outputs.
WARPS = 8
SHARED_BYTES = 4 * WARPS * TILE * TILE
NO_ROW = -1
UNQUANTIZED = -1  # The `code` of 16-bit weights. Their columns are any multiple of VECTOR.
_UINT4, _FP8, _FP4 = int(Code.UINT4), int(Code.FP8), int(Code.FP4)


class Weight(NamedTuple):
    """A matrix and its `Coding`, as a kernel sees them."""

    codes: Bytes
    scales: Bytes
    zeros: Bytes
    global_scales: Floats
    unit: float
    group: int
    num_columns: int
    num_outputs: int


@helper
def padded_outputs(num_outputs: int) -> int:
    return (num_outputs + 7) & -8


@helper
def _output_scale(weight: Weight, output: int) -> float:
    """The factor that all of an output's scales share."""
    return weight.unit * (weight.global_scales[output] if ptx.is_given(weight.global_scales) else f32(1))


@helper
def _load_run(like: Halves, weight: Weight, output: int, run: int, factor: float, into: Registers, code: int) -> None:
    """Load a run's codes to into[:8], or to into[:4] if they have 4 bits, and its scale times `factor` to into[8].

    into[9] gets the zero point. FP4 has none, and keeps the scale of the run's second half there.
    """
    index = output * (weight.num_columns // GROUP) + run
    if code == _FP4:
        ptx.load_words(weight.codes, 16 * index, into)
    elif code == _UINT4:
        ptx.load_words(weight.codes, 16 * (run * weight.num_outputs + output), into)
    else:
        chunk = 2 * index if code == _FP8 else 2 * run * weight.num_outputs + output
        ptx.load_words(weight.codes, 16 * chunk, into)
        ptx.load_words(weight.codes, 16 * (chunk + (1 if code == _FP8 else weight.num_outputs)), advance(into, 4))

    row_size = padded_outputs(weight.num_outputs)
    index = ptx.divide(run * GROUP, weight.group) * row_size + output
    if code != _FP4:
        into[8] = ptx.load_half(like, ptx.as_shorts(weight.scales), index) * factor
        into[9] = f32(weight.zeros[index]) if ptx.is_given(weight.zeros) else f32(128)
    elif ptx.is_given(weight.global_scales):
        into[8] = dequantize_fp8(i32(weight.scales[index]), 0, factor)
        into[9] = dequantize_fp8(i32(weight.scales[index + row_size]), 0, factor)
    else:
        into[8] = into[9] = ptx.float_from_bits(i32(weight.scales[index]) << 23) * factor


@helper
def _dequantize_weight(run: Registers, k: int, code: int) -> float:
    nibble = (k & 7) >> 1 | (k & 1) << 2
    if code == _FP4:
        return dequantize_fp4(ptx.bits_of(run[k >> 3]), nibble, run[8] if k < NVFP4_GROUP else run[9])
    if code == _UINT4:
        return dequantize_unsigned(i32(ptx.bits_of(run[k >> 3]) >> 4 * nibble << 4) & 0xF0, run[9], run[8])
    word = ptx.bits_of(run[k >> 2])
    if code == _FP8:
        return dequantize_fp8(word, k & 3, run[8])
    return dequantize_unsigned(i32(word >> 8 * (k & 3)) & 0xFF, run[9], run[8])


@helper
def _input_fragment(inputs: Registers, step: int) -> Registers:
    """inputs[:4] and inputs[4:] hold eight columns of two tokens. Each step multiplies four of the columns."""
    return ptx.fragment_of(inputs[2 * step], inputs[2 * step + 4], inputs[2 * step + 1], inputs[2 * step + 5])


@helper
def _sum_quantized(
    tokens: tuple[Halves, Halves], weight: Weight, outputs: tuple[int, int], sums: Registers, code: int
) -> None:
    """Each of four adjacent lanes takes a whole run, and dequantizes it in registers."""
    quarter, num_runs = ptx.thread_index() & 3, i32(weight.num_columns // GROUP)
    factors = _output_scale(weight, outputs[0]), _output_scale(weight, outputs[1])
    runs, inputs, weights = ptx.registers(20), ptx.registers(8), ptx.registers(8)

    first = i32(4 * (ptx.thread_index() >> 5))
    while first < num_runs:
        run, is_real = i32(min(first + quarter, num_runs - 1)), first + quarter < num_runs
        _load_run(tokens[0], weight, outputs[0], run, factors[0] if is_real else f32(0), runs, code)
        _load_run(tokens[0], weight, outputs[1], run, factors[1] if is_real else f32(0), advance(runs, 10), code)
        for part in range(GROUP // VECTOR):
            ptx.load_words(tokens[0], run * GROUP + part * VECTOR, inputs)
            ptx.load_words(tokens[1], run * GROUP + part * VECTOR, advance(inputs, 4))
            for step in range(2):
                for i in range(8):
                    k = VECTOR * part + 4 * step + (i & 3)
                    weights[i] = _dequantize_weight(advance(runs, 10 * (i >> 2)), k, code)
                ptx.multiply(tokens[0], _input_fragment(inputs, step), ptx.pack_fragment(tokens[0], weights), sums)
        first = i32(first + 4 * WARPS)


@helper
def _sum_unquantized(tokens: tuple[Halves, Halves], weight: Weight, outputs: tuple[int, int], sums: Registers) -> None:
    """Four adjacent lanes read 64 adjacent bytes of a row at a time."""
    quarter, num_columns = ptx.thread_index() & 3, weight.num_columns
    data, inputs, weights = ptx.as_shorts(weight.codes), ptx.registers(8), ptx.registers(8)

    first = i32(4 * GROUP * (ptx.thread_index() >> 5))
    while first < num_columns:
        for part in range(4):
            wanted = i32(first + part * GROUP + quarter * VECTOR)
            column = i32(min(wanted, num_columns - VECTOR))
            ptx.load_words(tokens[0], column, inputs)
            ptx.load_words(tokens[1], column, advance(inputs, 4))
            ptx.load_words(data, outputs[0] * num_columns + column, weights)
            ptx.load_words(data, outputs[1] * num_columns + column, advance(weights, 4))
            for i in range(8):
                weights[i] = weights[i] if wanted < num_columns else f32(0)
            for step in range(2):
                own = advance(weights, 2 * step)
                right = ptx.fragment_of(own[0], own[1], own[4], own[5])
                ptx.multiply(tokens[0], _input_fragment(inputs, step), right, sums)
        first = i32(first + 4 * GROUP * WARPS)


@helper
def multiply_tile(
    tokens: tuple[Halves, Halves],
    weight: Weight,
    bias: Shorts,
    out: Halves,
    rows: tuple[int, int],
    first_output: int,
    code: int,
) -> None:
    """A block's TILE tokens by TILE outputs of out = x @ weight.T + bias. out: [rows, outputs], with even outputs.

    A lane passes the inputs of the tile's tokens `lane // 4` and `lane // 4 + 8`, and the `rows` of `out` that they go
    to, or NO_ROW. The warps divide the columns among them. A dot product can take its columns in any order, so what a
    lane loads for two tokens and two outputs is already its part of both tensor core operands, and needs no shuffle.
    """
    lane, warp = ptx.thread_index() & (WARP - 1), ptx.thread_index() >> 5
    num_outputs = weight.num_outputs
    output, last = first_output + (lane >> 2), num_outputs - 1
    outputs, sums = (i32(min(output, last)), i32(min(output + 8, last))), ptx.registers(8)
    for i in range(8):
        sums[i] = f32(0)
    if code == UNQUANTIZED:
        _sum_unquantized(tokens, weight, outputs, sums)
    else:
        _sum_quantized(tokens, weight, outputs, sums, code)

    for i in range(8):
        ptx.store_shared(ptx.shared_memory() + 4 * ((8 * warp + i) * WARP + lane), sums[i])
    ptx.barrier()
    row, column = rows[1] if warp & 1 else rows[0], first_output + 2 * (lane & 3) + 8 * (warp >> 1)
    # The first four warps each add up two of a lane's eight sums across all warps.
    if warp < 4 and row != NO_ROW and column < num_outputs:
        low, high = f32(0), f32(0)
        if ptx.is_given(bias):
            low, high = ptx.load_half(out, bias, column), ptx.load_half(out, bias, column + 1)
        for other in range(WARPS):
            address = ptx.shared_memory() + 4 * ((8 * other + 2 * warp) * WARP + lane)
            low += ptx.load_shared(address)
            high += ptx.load_shared(address + 4 * WARP)
        ptx.store_pair(out, row * num_outputs + column, low, high)


def quantized_linear(
    x: Halves,
    codes: Bytes,
    scales: Bytes,
    zeros: Bytes,
    global_scales: Floats,
    unit: float,
    group: int,
    num_columns: int,
    num_outputs: int,
    bias: Shorts,
    out: Halves,
    num_rows: int,
    code: Constant,
) -> None:
    """out = x @ weight.T + bias. x: [rows, columns]. The grid is (tiles of outputs, tiles of rows)."""
    weight = Weight(codes, scales, zeros, global_scales, unit, group, num_columns, num_outputs)
    row, last = ptx.block_y() * TILE + ((ptx.thread_index() & (WARP - 1)) >> 2), num_rows - 1
    tokens = advance(x, min(row, last) * num_columns), advance(x, min(row + 8, last) * num_columns)
    rows = i32(row if row <= last else NO_ROW), i32(row + 8 if row + 8 <= last else NO_ROW)
    multiply_tile(tokens, weight, bias, out, rows, i32(ptx.block_x() * TILE), code)


def dequantize(
    codes: Bytes,
    scales: Bytes,
    zeros: Bytes,
    global_scales: Floats,
    unit: float,
    group: int,
    num_columns: int,
    num_outputs: int,
    ids: Ints,
    first: int,
    out: Halves,
    code: Constant,
) -> None:
    """Dequantize rows of a weight: out[i] = weight[ids[i]], or weight[first + i] when `ids` is null.

    out: [rows, columns]. The grid is (rows, chunks of runs), and each thread dequantizes one run.
    """
    weight = Weight(codes, scales, zeros, global_scales, unit, group, num_columns, num_outputs)
    row, run = ptx.block_x(), i32(ptx.block_y() * ptx.num_threads() + ptx.thread_index())
    if run * GROUP >= num_columns:
        return
    output = i32(ids[row] if ptx.is_given(ids) else first + row)
    loaded, weights = ptx.registers(10), ptx.registers(VECTOR)
    _load_run(out, weight, output, run, _output_scale(weight, output), loaded, code)
    for part in range(GROUP // VECTOR):
        for i in range(VECTOR):
            weights[i] = _dequantize_weight(loaded, part * VECTOR + i, code)
        ptx.store_vector(out, row * num_columns + run * GROUP + part * VECTOR, weights)
