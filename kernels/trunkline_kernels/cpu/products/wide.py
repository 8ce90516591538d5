"""fixed_point.py's product for AVX-512, two panels at a time.

Intel's cores cannot load operands fast enough for a tile that is one panel wide. A task here takes the same panel of
each half of the matrix, which in a gated MLP are `gate` and `up`. Each output has the same sums in the same order as in
fixed_point.py.
"""

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import add_scaled_sums
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import is_null, load, prefetch, prefetch_to_l2, splat, store
from trunkline_kernels.cpu.jit.tiles import add_outers, load_tile, split_columns, store_tile, tile_height
from trunkline_kernels.cpu.jit.types import Floats, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import over_rows
from trunkline_kernels.cpu.products.fixed_point import GROUP_PAIRS
from trunkline_kernels.cpu.products.linear import PANEL
from trunkline_kernels.cpu.rowwise import gated_value

TILE_ROWS = 6
NO_ACTIVATION = -1
_UNROLL = 8
_MAX_MEMORY_BOUND_ROWS = 64
_NEAR, _FAR = 32 * PANEL, 160 * PANEL  # Prefetch distances for a single tile, and for a few. _FAR is over one group.
_RELATIVE_TIME = 0.85  # For a panel here, against fixed_point.py.


def is_faster(num_outputs: int, num_inputs: int, num_threads: int) -> bool:
    """Whether the shape fits, and half as many tasks still keep the threads busy enough."""
    if num_outputs % (2 * PANEL) or num_inputs % (2 * _UNROLL):
        return False
    num_panels = num_outputs // PANEL
    return 2 * -(-num_panels // (2 * num_threads)) * _RELATIVE_TIME <= -(-num_panels // num_threads)


@helper
def _add_group(
    sums: Tile,
    row: int,
    x: Floats,
    depth: int,
    weights: Stored,
    gap: int,
    num_pairs: int,
    totals: Floats,
    height: int,
    ahead: Stored,
    step: int,
) -> None:
    """Add one group's products to the totals. `gap` leads from the first panel to the second."""
    inputs, first_row = x + row * depth, (weights, weights + LANES, weights + gap, weights + (gap + LANES))
    for k in range(0, num_pairs, _UNROLL):
        if tile_height(sums) == height:
            for line in range(0, _UNROLL * PANEL, LANES):
                prefetch(ahead + (k * PANEL + line))
                prefetch(ahead + (k * PANEL + line + gap))
        else:
            for line in range(k * step, (k + _UNROLL) * step, LANES):
                prefetch_to_l2(ahead + line)
                prefetch_to_l2(ahead + (line + gap))
        sums = add_outers(sums, inputs + k, depth, first_row, k, PANEL, _UNROLL)
    for side, half in enumerate(split_columns(sums)):
        own, scales = totals + (side * height + row) * PANEL, weights + (num_pairs * PANEL + side * gap)
        store_tile(add_scaled_sums(load_tile(half, own, PANEL), half, inputs + num_pairs, depth, scales), own, PANEL)


_add_group_rows = over_rows(_add_group, TILE_ROWS, 4, evenly=False)


@helper
def _begin_row(totals: Floats, up_totals: Floats, bias: Floats, out: Floats, width: int, activation: int) -> None:
    """Start the totals at the bias, and fetch the lines that the results will be written to."""
    for i in range(0, PANEL, LANES):
        store(totals + i, splat(0.0) if is_null(bias) else load(bias + i))
        store(up_totals + i, splat(0.0) if is_null(bias) else load(bias + (width + i)))
        prefetch_to_l2(out + i)
        prefetch_to_l2(out + (i + width if activation == NO_ACTIVATION else i))


@helper
def _end_row(totals: Floats, up_totals: Floats, out: Floats, width: int, activation: int) -> None:
    for i in range(0, PANEL, LANES):
        if activation == NO_ACTIVATION:
            store(out + i, load(totals + i))
            store(out + (width + i), load(up_totals + i))
        else:
            store(out + i, gated_value(load(totals + i), load(up_totals + i), activation))


def multiply_wide(
    task: int,
    scratch: Floats,
    x: Floats,
    out: Floats,
    num_rows: int,
    block_rows: int,
    panels: Stored,
    bias: Floats,
    depth: int,
    num_outputs: int,
    activation: int,
) -> None:
    """out = x @ weight.T + bias, or f(gate) * up with an activation. scratch: [2, block_rows, PANEL].

    If `out` is null, this stands in for the product of gated.gate_panel, which has a task for every panel. The task of
    a gate's panel leaves both results in scratch, so the task of `up` has nothing to do.
    """
    width = num_outputs // 2
    tasks_per_block = (num_outputs if is_null(out) else width) // PANEL
    column, first_row = task % tasks_per_block * PANEL, task // tasks_per_block * block_rows
    if column >= width:
        return
    height, out_stride = min(block_rows, num_rows - first_row), num_outputs if activation == NO_ACTIVATION else width
    inputs, panel, corner = x + first_row * depth, panels + column * depth, out + (first_row * out_stride + column)
    own_bias, up_totals = bias if is_null(bias) else bias + column, scratch + height * PANEL
    num_tiles = (height + TILE_ROWS - 1) // TILE_ROWS
    tile_rows, taller_tiles, step = height // num_tiles, height % num_tiles, (PANEL + num_tiles - 1) // num_tiles
    # A few tiles take turns on one group of weights while the next is fetched. With many rows, each tile runs through
    # the whole panel, and fetches its part of the next one.
    span = GROUP_PAIRS + 1 if height <= _MAX_MEMORY_BOUND_ROWS else depth
    lead = _NEAR if num_tiles == 1 else max(_FAR, span * PANEL)
    for begin in range(0, depth, span):
        end, top = min(begin + span, depth), 0
        for tile in range(num_tiles):
            bottom = top + tile_rows + (tile < taller_tiles)
            for row in range(top, bottom if begin == 0 else 0):
                totals = scratch + row * PANEL, up_totals + row * PANEL
                _begin_row(*totals, own_bias, corner + row * out_stride, width, activation)
            ahead = panel + (begin * PANEL + lead + tile * (end - begin) * step)
            for start in range(begin, end, GROUP_PAIRS + 1):
                num_pairs = min(GROUP_PAIRS, depth - 1 - start)
                group = inputs + start, depth, panel + start * PANEL, width * depth, num_pairs
                _add_group_rows(top, bottom, (*group, scratch, height, ahead + (start - begin) * step, step))
            for row in range(top, bottom if end == depth and not is_null(out) else 0):
                _end_row(scratch + row * PANEL, up_totals + row * PANEL, corner + row * out_stride, width, activation)
            top = bottom
