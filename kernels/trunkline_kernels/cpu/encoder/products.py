"""Matrix products in int16 for many rows at a time, where arithmetic is the limit and memory is not.

Unlike fixed_point.py, a whole row of weights or inputs has one scale, which brings its Euclidean norm to NORM. So an
output is one exact int32 sum, and every register can hold one. A typical value keeps 9 to 11 bits.

A chunk is LANES pairs of inputs. Weights are [outputs / PANEL, chunks, LANES, PANEL] pairs, and inputs are
[rows / TILE_ROWS, chunks, TILE_ROWS, LANES], so that the inner loop reads both at constant offsets.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from trunkline_kernels.cpu.encoder.gelu import gelu
from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import add_scaled_sums, round_to_pairs
from trunkline_kernels.cpu.jit.isa import LANES, LINE_FLOATS, NUM_REGISTERS
from trunkline_kernels.cpu.jit.memory import Arena
from trunkline_kernels.cpu.jit.primitives import load, prefetch, store
from trunkline_kernels.cpu.jit.tiles import add_outer, load_panel_row, load_tile, store_tile, zeros
from trunkline_kernels.cpu.jit.types import Floats, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import euclidean_norm, load_two, store_up_to
from trunkline_kernels.cpu.products.fixed_point import NORM
from trunkline_kernels.cpu.products.linear import PANEL
from trunkline_kernels.operands import Matrix

TILE_ROWS = 12 if NUM_REGISTERS == 32 else 6
_THIRD, _TWO_THIRDS = TILE_ROWS // 3, 2 * TILE_ROWS // 3  # The heights of a last tile that is not full.
_CHUNK_INPUTS = 2 * LANES
_CHUNK_WEIGHTS = LANES * PANEL  # In pairs.


@dataclass(frozen=True, kw_only=True)
class RowScaledMatrix(Matrix):
    scales: Tensor


def pack(weight: Tensor, bias: Tensor | None, arena: Arena) -> RowScaledMatrix:
    num_outputs, num_inputs = weight.shape
    rows = pad(weight.float(), (0, -num_inputs % _CHUNK_INPUTS, 0, -num_outputs % PANEL))
    scales = torch.linalg.vector_norm(rows, dim=1).clamp(min=1e-20) / NORM
    pairs = (rows / scales[:, None]).round_().to(torch.int16).view(torch.int32)
    panels = pairs.view(-1, PANEL, pairs.shape[1]).transpose(1, 2)
    return RowScaledMatrix(
        data=arena.zeros(panels.shape, torch.int32).copy_(panels).view(torch.int16),
        bias=torch.zeros(len(rows)) if bias is None else pad(bias.float(), (0, len(rows) - num_outputs)).clone(),
        scales=scales,
        num_outputs=num_outputs,
        num_inputs=num_inputs,
    )


def round_rows(
    task: int, scratch: Floats, x: Floats, pairs: Floats, scales: Floats, like: Stored, num_rows: int, width: int
) -> None:
    """Encode one tile of x [rows, width], and write each row's scale. Only the type of `like` is used."""
    top, num_chunks = task * TILE_ROWS, (width + _CHUNK_INPUTS - 1) // _CHUNK_INPUTS
    height = min(TILE_ROWS, num_rows - top)
    for row in range(TILE_ROWS):
        scales[top + row] = euclidean_norm(x + (top + row) * width, width) / NORM if row < height else 0.0
    for row in range(height):
        source, target = x + (top + row) * width, pairs + (top * num_chunks + row) * LANES
        inverse = 1 / scales[top + row] if scales[top + row] > 1e-20 else 0.0
        for chunk in range(num_chunks):
            first, second = load_two(source + chunk * _CHUNK_INPUTS, width - chunk * _CHUNK_INPUTS)
            store(target + chunk * TILE_ROWS * LANES, round_to_pairs(like, first * inverse, second * inverse))


@helper
def _sum_tile(sums: Tile, inputs: Floats, panel: Stored, num_chunks: int, ahead: Stored, step: int) -> Tile:
    for chunk in range(num_chunks):
        for line in range(0, step, LINE_FLOATS):
            prefetch(ahead + (chunk * step + line))
        for k in range(LANES):
            weights = load_panel_row(panel + (chunk * _CHUNK_WEIGHTS + k * PANEL))
            sums = add_outer(sums, inputs + (chunk * TILE_ROWS * LANES + k), LANES, weights)
    return sums


@helper
def _store_scaled(sums: Tile, row_scales: Floats, column_scales: Floats, bias: Floats, out: Floats) -> None:
    store_tile(add_scaled_sums(load_tile(sums, bias, 0), sums, row_scales, 1, column_scales), out, PANEL)


def multiply(
    task: int,
    scratch: Floats,
    pairs: Floats,
    row_scales: Floats,
    panels: Stored,
    column_scales: Floats,
    bias: Floats,
    out: Floats,
    num_rows: int,
    block_rows: int,
    num_chunks: int,
    width: int,
    applies_gelu: int,
) -> None:
    """out [rows, width] = x @ weight.T + bias. A task is a block of rows by a panel. scratch: [TILE_ROWS, PANEL]."""
    num_panels = (width + PANEL - 1) // PANEL
    first, column = task // num_panels * block_rows, task % num_panels * PANEL
    end, panel = min(num_rows, first + block_rows), panels + column * num_chunks * LANES
    # Each tile prefetches its part of the next panel, so that memory reads overlap the arithmetic.
    num_tiles, ahead = (end - first + TILE_ROWS - 1) // TILE_ROWS, panel + num_chunks * _CHUNK_WEIGHTS
    step = (_CHUNK_WEIGHTS // LINE_FLOATS + num_tiles - 1) // num_tiles * LINE_FLOATS
    for top in range(first, end, TILE_ROWS):
        factors = pairs + top * num_chunks * LANES, panel, num_chunks, ahead, step
        finish = row_scales + top, column_scales + column, bias + column, scratch
        if end - top > _TWO_THIRDS:
            _store_scaled(_sum_tile(zeros(TILE_ROWS, 2), *factors), *finish)
        elif end - top > _THIRD:
            _store_scaled(_sum_tile(zeros(_TWO_THIRDS, 2), *factors), *finish)
        else:
            _store_scaled(_sum_tile(zeros(_THIRD, 2), *factors), *finish)
        for row in range(min(TILE_ROWS, end - top)):
            low, high = load(scratch + row * PANEL), load(scratch + (row * PANEL + LANES))
            if applies_gelu:
                low, high = gelu(low), gelu(high)
            store_up_to(out + ((top + row) * width + column), width - column, low)
            store_up_to(out + ((top + row) * width + column + LANES), width - column - LANES, high)
        ahead = ahead + num_chunks * step
