"""Matrix products and embedding lookups over packed weights.

A weight [outputs, inputs] is stored in its own dtype as panels [outputs / PANEL, inputs, PANEL], and is converted to
float32 in registers. Each output is the bias plus its products in input order, so the result does not depend on which
tile computes it.

For the bfloat16 dot product, the panels hold pairs of inputs, and the activations are first rounded to pairs. The same
loops then run over half as many elements.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import round_to_pairs, values_per_element
from trunkline_kernels.cpu.jit.isa import LANES, NUM_REGISTERS
from trunkline_kernels.cpu.jit.memory import Arena
from trunkline_kernels.cpu.jit.primitives import is_null, prefetch
from trunkline_kernels.cpu.jit.tiles import add_outer, load_panel_row, load_tile, store_tile
from trunkline_kernels.cpu.jit.types import Floats, Ints, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import load_two, over_rows, store_up_to

PANEL = 2 * LANES
TILE_ROWS = 8 if NUM_REGISTERS == 32 else 6
_BLOCK_BYTES = 384 << 10
_PREFETCH_DISTANCE = 2048


def pack(weight: Tensor, arena: Arena) -> Tensor:
    """Lay out a weight [outputs, inputs] as panels [outputs / PANEL, inputs, PANEL], padding the last with zeros."""
    panels = arena.zeros((-(-len(weight) // PANEL), weight.shape[1], PANEL), weight.dtype)
    fill_panels(panels, weight)
    return panels


def fill_panels(panels: Tensor, weight: Tensor) -> None:
    num_whole, rest = divmod(len(weight), PANEL)
    # In bfloat16, outputs i and LANES + i share a 32-bit lane: a shift and a mask convert both to float32.
    order = (0, 3, 2, 1) if weight.dtype is torch.bfloat16 else (0, 3, 1, 2)

    def fill(target: Tensor, rows: Tensor) -> None:
        source = torch.unflatten(rows, 0, (len(target), 2, LANES)).permute(order)
        target.view(source.shape).copy_(source)

    fill(panels[:num_whole], weight[: num_whole * PANEL])
    if rest:
        fill(panels[num_whole:], torch.nn.functional.pad(weight[-rest:], (0, 0, 0, PANEL - rest)))


def pack_pairs(weight: Tensor, arena: Arena) -> Tensor:
    """Lay out a bfloat16 weight as panels [outputs / PANEL, inputs / 2, PANEL, 2], padded with zeros."""
    if weight.shape[1] % 2:
        weight = torch.nn.functional.pad(weight, (0, 1))
    pairs = weight.contiguous().view(-1).view(torch.int32).view(len(weight), -1)
    return pack(pairs, arena)[..., None].view(torch.bfloat16)


def rows_per_block(num_rows: int, row_bytes: int, tile_rows: int) -> int:
    """Choose a block size that splits the rows evenly and keeps a block in L2 while every panel passes over it."""
    max_tiles = max(8, _BLOCK_BYTES // (row_bytes * tile_rows))
    num_tiles = -(-num_rows // tile_rows)
    num_blocks = -(-num_tiles // max_tiles)
    return -(-num_tiles // num_blocks) * tile_rows


@helper
def plan_prefetch(panel: Stored, row: int, num_inputs: int, block_rows: int) -> tuple[Stored, int]:
    """Return where the tile at `row` starts to prefetch, and how far it moves on for each input.

    When a block has several tiles, each prefetches part of the next panel, so memory reads overlap the arithmetic.
    """
    distance = _PREFETCH_DISTANCE if block_rows <= TILE_ROWS else (block_rows + row) * PANEL * num_inputs // block_rows
    return panel + distance, min(PANEL, (PANEL * TILE_ROWS + block_rows - 1) // block_rows)


@helper
def _multiply(
    sums: Tile,
    row: int,
    x: Floats,
    panel: Stored,
    bias: Floats,
    out: Floats,
    num_inputs: int,
    out_stride: int,
    block_rows: int,
) -> None:
    if not is_null(bias):
        sums = load_tile(sums, bias, 0)
    inputs = x + row * num_inputs
    ahead, step = plan_prefetch(panel, row, num_inputs, block_rows)
    for k in range(num_inputs):
        prefetch(ahead + k * step)
        if values_per_element(panel) == 2 and step > LANES:
            prefetch(ahead + (k * step + LANES))
        weights = load_panel_row(panel + k * PANEL)
        sums = add_outer(sums, inputs + k, num_inputs, weights)
    store_tile(sums, out + row * out_stride, out_stride)


@helper
def copy_partial_panel(source: Floats, target: Floats, height: int, width: int, stride: int) -> None:
    for row in range(height):
        for i in range(width):
            target[row * stride + i] = source[row * PANEL + i]


def over_panels(multiply_rows: Callable[..., None]) -> Callable[..., None]:
    """Build the kernel that covers a product with `multiply_rows`, a result of `over_rows`."""

    def linear(
        task: int,
        scratch: Floats,
        x: Floats,
        out: Floats,
        num_rows: int,
        block_rows: int,
        panels: Stored,
        bias: Floats,
        num_inputs: int,
        num_outputs: int,
    ) -> None:
        """out = x @ weight.T + bias. Each task multiplies one block of rows by one panel.

        x: [rows, inputs]. panels: [outputs / PANEL, inputs, PANEL]. out: [rows, outputs]. scratch: [block_rows, PANEL].
        If `out` is null, the task's result is left in scratch.
        """
        num_panels = (num_outputs + PANEL - 1) // PANEL
        column = task % num_panels * PANEL
        first_row = task // num_panels * block_rows
        height = min(block_rows, num_rows - first_row)
        width = min(PANEL, num_outputs - column)
        block = x + first_row * num_inputs
        panel = panels + column * num_inputs
        panel_bias = bias if is_null(bias) else bias + column
        corner = out + (first_row * num_outputs + column)
        # A partial last panel would write past the end of each row, so it goes through scratch.
        target, stride = (corner, num_outputs) if width == PANEL and not is_null(out) else (scratch, PANEL)
        multiply_rows(0, height, (block, panel, panel_bias, target, num_inputs, stride, height))
        if width < PANEL and not is_null(out):
            copy_partial_panel(scratch, corner, height, width, num_outputs)

    return linear


multiply = over_panels(over_rows(_multiply, TILE_ROWS, 2))


def copy_inputs(task: int, scratch: Floats, x: Floats, copy: Floats, width: int) -> None:
    """Stands in for a conversion, where the inputs of a float32 product have to be gathered."""
    for i in range(task * width, (task + 1) * width):
        copy[i] = x[i]


def round_inputs(task: int, scratch: Floats, x: Floats, pairs: Floats, panels: Stored, width: int) -> None:
    """Round x [rows, width] to pairs [rows, width / 2]. Each task is one row. Only the type of `panels` is used."""
    num_pairs = (width + 1) // 2
    source, target = x + task * width, pairs + task * num_pairs
    for i in range(0, num_pairs, LANES):
        first, second = load_two(source + 2 * i, width - 2 * i)
        store_up_to(target + i, num_pairs - i, round_to_pairs(panels, first, second))


def embed_pairs(task: int, scratch: Floats, ids: Ints, panels: Stored, out: Floats, width: int) -> None:
    """As `embed`, for a table from `pack_pairs`. `panels` points at its single values."""
    column = ids[task] % PANEL
    panel = panels + (ids[task] - column) * (width + width % 2)
    for k in range(width):
        out[task * width + k] = panel[(k // 2 * PANEL + column) * 2 + k % 2]


def embed(task: int, scratch: Floats, ids: Ints, panels: Stored, out: Floats, width: int) -> None:
    """out[i] = weight[ids[i]]. Each task is one token. out: [tokens, width]. scratch: [PANEL].

    The table is in the panel layout, so that a tied LM head can share it.
    """
    column = ids[task] % PANEL
    panel = panels + (ids[task] - column) * width
    for k in range(width):
        store_tile(load_panel_row(panel + k * PANEL), scratch, 0)
        out[task * width + k] = scratch[column]
