"""A matrix product for each head, over linear.py's panels. The weights are converted to float32 in registers."""

import torch
from torch import Tensor

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.memory import Arena
from trunkline_kernels.cpu.jit.primitives import prefetch
from trunkline_kernels.cpu.jit.tiles import add_outer, load_panel_row, store_tile
from trunkline_kernels.cpu.jit.types import Floats, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import over_rows
from trunkline_kernels.cpu.products import linear
from trunkline_kernels.cpu.products.linear import PANEL, TILE_ROWS, copy_partial_panel

BLOCK_ROWS = 8 * TILE_ROWS
_PREFETCH_DISTANCE = 1024


def pack(weight: Tensor, arena: Arena) -> Tensor:
    """Lay out a weight [heads, outputs, inputs] as panels [heads, outputs / PANEL, inputs, PANEL]."""
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -weight.shape[1] % PANEL))
    return torch.unflatten(linear.pack(padded.flatten(0, 1), arena), 0, (len(weight), -1))


@helper
def _multiply(sums: Tile, row: int, x: Floats, panel: Stored, num_inputs: int, out: Floats) -> None:
    for k in range(num_inputs):
        prefetch(panel + (k * PANEL + _PREFETCH_DISTANCE))
        sums = add_outer(sums, x + (row * num_inputs + k), num_inputs, load_panel_row(panel + k * PANEL))
    store_tile(sums, out + row * PANEL, PANEL)


_multiply_rows = over_rows(_multiply, TILE_ROWS, 2)


def multiply(
    task: int,
    scratch: Floats,
    x: Floats,
    x_dim: int,
    out: Floats,
    out_dim: int,
    num_rows: int,
    num_heads: int,
    panels: Stored,
    num_inputs: int,
    num_outputs: int,
) -> None:
    """x: [rows, heads, x_dim]. out: [rows, heads, out_dim]. A task is one head for one block of rows.

    scratch: [BLOCK_ROWS, PANEL + inputs]. The block's inputs are copied there, since rows of x may be a power of two
    apart and would then compete for one cache set.
    """
    head, first_row = task % num_heads, task // num_heads * BLOCK_ROWS
    height, first = min(BLOCK_ROWS, num_rows - first_row), first_row * num_heads + head
    inputs, padded_outputs = scratch + BLOCK_ROWS * PANEL, (num_outputs + PANEL - 1) // PANEL * PANEL
    for row in range(height):
        for k in range(num_inputs):
            inputs[row * num_inputs + k] = x[(first + row * num_heads) * x_dim + k]
    for column in range(0, num_outputs, PANEL):
        panel = panels + (head * padded_outputs + column) * num_inputs
        _multiply_rows(0, height, (inputs, panel, num_inputs, scratch))
        corner = out + (first * out_dim + column)
        copy_partial_panel(scratch, corner, height, min(PANEL, num_outputs - column), num_heads * out_dim)
