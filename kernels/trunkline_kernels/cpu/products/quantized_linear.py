"""Matrix products and embedding lookups over quantized weights, which are dequantized in registers.

The columns are multiplied in runs, of which a group has one or more. Codes are [panels, runs, ...], and scales and zero
points are [panels, groups, PANEL]. Activations are first packed into records [row tiles, runs, TILE_ROWS], which
jit/quantized_primitives.py describes. Each output is the bias plus its runs in order, so the result does not depend on
which tile computes it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES, LINE_BYTES, NUM_REGISTERS
from trunkline_kernels.cpu.jit.memory import Arena
from trunkline_kernels.cpu.jit.primitives import float_from_bits, is_null, load, prefetch
from trunkline_kernels.cpu.jit.quantized_primitives import (
    add_run,
    inputs_per_lane,
    largest_input,
    record_floats,
    rotate,
    run_bytes,
    run_inputs,
    scale_bytes,
    store_inputs,
    store_total,
)
from trunkline_kernels.cpu.jit.tiles import load_tile, store_tile
from trunkline_kernels.cpu.jit.types import Bytes, Floats, Halves, Ints, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import largest_magnitude, over_rows
from trunkline_kernels.cpu.products.linear import PANEL, copy_partial_panel
from trunkline_kernels.quantized import GROUP, ROTATED_GROUP, Code, Coding, Quantized, align

_RUNS_AT_ONCE = 16
PREPARE_SCRATCH = _RUNS_AT_ONCE * (ROTATED_GROUP + 1)  # The runs, and the inverse of each one's scale.
TILE_ROWS = 6 if NUM_REGISTERS == 32 else 4
_PREFETCH_BYTES = 4096
_STEP_BITS = 32
_PREFETCH_GROUPS = 16


def pack(weight: Quantized, arena: Arena, in_quads: bool) -> tuple[Tensor, Coding]:
    """Lay out a weight's codes, scales and zero points in panels of PANEL outputs.

    A 32-bit lane gets one output's codes for four inputs if `in_quads`, and otherwise for two.
    """

    def as_panels(part: Tensor) -> Tensor:
        padding = -len(part) % PANEL
        padded = torch.nn.functional.pad(part, (0, 0, 0, padding)) if padding else part
        return torch.unflatten(padded, 0, (-1, PANEL))

    def copy_to_arena(part: Tensor) -> Tensor:
        return arena.zeros(part.shape, part.dtype).copy_(part)

    def by_group(part: Tensor) -> Tensor:
        stored = part.view(torch.uint8) if part.itemsize == 1 else part  # Not every operation takes FLOAT8.
        return copy_to_arena(as_panels(stored).transpose(1, 2)).view(part.dtype)

    if weight.is_rotated and not in_quads:
        raise ValueError("rotated weights need the int8 dot product")
    codes, coding = align(weight, ROTATED_GROUP if weight.is_rotated else GROUP)
    panels = as_panels(codes)
    if weight.code is Code.FP8:
        panels = panels.transpose(1, 2)
    elif in_quads:
        # The instruction takes unsigned weights, so flipping the sign bit gives INT8 codes a zero point of 128.
        unsigned = panels[:, :LANES] | panels[:, LANES:] << 4 if weight.code.bits == 4 else panels ^ 0x80
        panels = torch.unflatten(unsigned, 2, (-1, 4)).transpose(1, 2)
    elif weight.code.bits == 4:
        # One byte holds outputs i and LANES + i. Four consecutive bytes hold inputs 0, 2, 1 and 3.
        both = panels[:, :LANES] | panels[:, LANES:] << 4
        panels = torch.unflatten(both, 2, (-1, 2, 2)).permute(0, 2, 1, 4, 3)
    else:
        panels = torch.unflatten(panels, 2, (-1, 2)).transpose(1, 2)
    return copy_to_arena(panels), replace(
        coding,
        scales=by_group(coding.scales),
        zeros=None if coding.zeros is None else by_group(coding.zeros),
        global_scales=None if coding.global_scales is None else by_group(coding.global_scales[:, None]),
    )


def encode_group_step(runs_per_group: int) -> int:
    """1 / runs_per_group in fixed point, which spares the inner loop a division. Exact for up to 65,536 runs."""
    return -(-(1 << _STEP_BITS) // runs_per_group)


def prepare(
    task: int,
    scratch: Floats,
    x: Floats,
    records: Floats,
    order: Ints,
    num_inputs: int,
    unit_bits: int,
    codes: Stored,
    num_runs: int,
) -> None:
    """Scale the activations run by run, and pack them into `records`. Each task is one row.

    x: [rows, inputs]. scratch: [PREPARE_SCRATCH]. `codes` is not read: its type selects the format of the records.
    """
    row, size, length = x + task * num_inputs, record_floats(codes), run_inputs(codes)
    pitch, inverses = TILE_ROWS * size, scratch + _RUNS_AT_ONCE * ROTATED_GROUP
    # Each stage runs over several runs, so that one run's latencies overlap with the next run's work.
    for first in range(0, num_runs, _RUNS_AT_ONCE):
        count, source = min(_RUNS_AT_ONCE, num_runs - first), row + first * length
        own = records + ((task // TILE_ROWS * num_runs + first) * pitch + task % TILE_ROWS * size)
        if length == ROTATED_GROUP:
            for start in range(0, count * length, length):
                rotate(source + start, scratch + start)
            source = scratch
        elif not is_null(order):
            for i in range(count * length):
                index = order[first * length + i]
                scratch[i] = row[index] if index < num_inputs else 0.0
            source = scratch
        for run in range(count):
            scale = largest_magnitude(source + run * length, length) / largest_input(codes)
            inverses[run] = 1 / scale if scale > 1e-30 else 0.0
            own[run * pitch + size - 1] = scale * float_from_bits(unit_bits)
        for run in range(count):
            for i in range(0, length, LANES):
                store_inputs(codes, own + run * pitch, i, load(source + (run * length + i)) * inverses[run])
        for run in range(count):
            store_total(codes, own + run * pitch)


@helper
def _multiply(
    sums: Tile,
    row: int,
    records: Floats,
    codes: Stored,
    scales: Bytes,
    zeros: Bytes,
    global_scales: Floats,
    bias: Floats,
    out: Floats,
    num_runs: int,
    group_step: int,
    out_stride: int,
    block_rows: int,
) -> None:
    if not is_null(bias):
        sums = load_tile(sums, bias, 0)
    # When a block has several tiles, each prefetches part of the next panel, so memory reads overlap the arithmetic.
    size, num_tiles = run_bytes(codes), (block_rows + TILE_ROWS - 1) // TILE_ROWS
    step = (size + num_tiles - 1) // num_tiles
    ahead = codes + (_PREFETCH_BYTES if num_tiles == 1 else num_runs * (size + row // TILE_ROWS * step))
    for run in range(num_runs):
        group = run * group_step >> _STEP_BITS
        for line in range(0, step, LINE_BYTES):
            prefetch(ahead + (run * step + line))
        prefetch(scales + (group + _PREFETCH_GROUPS) * PANEL * scale_bytes(codes))
        prefetch(zeros + (group + _PREFETCH_GROUPS) * PANEL)
        inputs = records + (row * num_runs + run * TILE_ROWS) * record_floats(codes)
        group_scales = scales + group * PANEL * scale_bytes(codes)
        sums = add_run(sums, inputs, codes + run * size, zeros + group * PANEL, group_scales, global_scales)
    store_tile(sums, out + row * out_stride, out_stride)


_multiply_rows = over_rows(_multiply, TILE_ROWS, 2, evenly=False)  # Records are laid out in whole tiles.


def linear(
    task: int,
    scratch: Floats,
    records: Floats,
    out: Floats,
    num_rows: int,
    block_rows: int,
    codes: Stored,
    scales: Bytes,
    zeros: Bytes,
    global_scales: Floats,
    bias: Floats,
    num_runs: int,
    num_groups: int,
    group_step: int,
    num_outputs: int,
) -> None:
    """out = x @ weight.T + bias, with x read from `records`. Each task multiplies one block of rows by one panel.

    out: [rows, outputs]. scratch: [block_rows, PANEL]. If `out` is null, the task's result is left in scratch.
    """
    num_panels = (num_outputs + PANEL - 1) // PANEL
    panel, first_row = task % num_panels, task // num_panels * block_rows
    column, first_group = panel * PANEL, panel * num_groups
    height, width = min(block_rows, num_rows - first_row), min(PANEL, num_outputs - column)
    block = records + first_row * num_runs * record_floats(codes)
    weights = (
        codes + panel * num_runs * run_bytes(codes),
        scales + first_group * PANEL * scale_bytes(codes),
        zeros + first_group * PANEL,
        global_scales + column,
    )
    corner = out + (first_row * num_outputs + column)
    target, stride = (corner, num_outputs) if width == PANEL and not is_null(out) else (scratch, PANEL)
    panel_bias = bias if is_null(bias) else bias + column
    _multiply_rows(0, height, (block, *weights, panel_bias, target, num_runs, group_step, stride, height))
    if width < PANEL and not is_null(out):
        copy_partial_panel(scratch, corner, height, width, num_outputs)


def embed(
    task: int,
    scratch: Floats,
    ids: Ints,
    codes: Stored,
    out: Floats,
    width: int,
    scales: Halves,
    unit_bits: int,
    group: int,
) -> None:
    """out[i] = weight[ids[i]], for INT8 codes that are not reordered. Each task is one token. out: [tokens, width]."""
    column, length, each, row = ids[task] % PANEL, run_inputs(codes), inputs_per_lane(codes), out + task * width
    panel = codes + (ids[task] - column) * ((width + length - 1) // length * length)
    own_scales = scales + ((ids[task] - column) * ((width + group - 1) // group) + column)
    for start in range(0, width, group):
        scale = own_scales[start // group * PANEL] * float_from_bits(unit_bits)
        for k in range(start, min(start + group, width)):
            code = panel[(k // each * PANEL + column) * each + k % each]
            if each == 4:
                code += 128 if code < 0 else -128  # Undoes the flipped sign bit.
            row[k] = code * scale
    if length == ROTATED_GROUP:
        for start in range(0, width, length):
            rotate(row + start, row + start)
