"""The int16 product and the rotated int8 product for AVX-512, two panels at a time.

An Ice Lake core cannot load operands fast enough for a tile that is one panel wide. A task here takes the same panel of
each half of the matrix, which in a gated MLP are `gate` and `up`. Each output has the same sums in the same order as in
fixed_point.py or quantized_linear.py, which describe the layouts. Weights are counted in 32-bit elements.
"""

from collections.abc import Callable

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import add_scaled_sums
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import is_null, load, prefetch, prefetch_to_l2, splat, store
from trunkline_kernels.cpu.jit.quantized_primitives import count_record_floats
from trunkline_kernels.cpu.jit.tiles import (
    add_outers,
    broadcast_column,
    load_tile,
    split_columns,
    store_tile,
    tile_height,
)
from trunkline_kernels.cpu.jit.types import Dot, Floats, Halves, PointerType, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import over_rows
from trunkline_kernels.cpu.products import quantized_linear
from trunkline_kernels.cpu.products.fixed_point import GROUP_PAIRS
from trunkline_kernels.cpu.products.gated import NO_ACTIVATION
from trunkline_kernels.cpu.products.linear import PANEL
from trunkline_kernels.cpu.rowwise import gated_value
from trunkline_kernels.quantized import ROTATED_GROUP

TILE_ROWS = quantized_linear.TILE_ROWS  # Records are laid out in such tiles.
_UNROLL = 8
_RUN_QUADS = ROTATED_GROUP // 4
_RECORD_FLOATS = count_record_floats(PointerType("rotated", Dot.NATIVE))  # The inputs, their sum and their scale.
_STRETCH_QUADS = 8 * _RUN_QUADS  # A stretch is the depth that a tile adds in one call. In int16 it is one group.
_MAX_MEMORY_BOUND_ROWS = 64
_NEAR = 32 * PANEL  # The prefetch distance for a single tile.
_FAR = 160 * PANEL  # The same for a few tiles, which must reach past the stretch that they are reading.
_SCALES_AHEAD = 16 * PANEL
_RELATIVE_TIME = 0.85  # For a panel here, against a tile of one panel.

# A block's inputs, the first panel, the distance to the second, the depth, the totals, and the block's rows.
Operands = tuple[Floats, Stored, int, int, Floats, int]
Fetch = tuple[Stored, int]  # Where a tile prefetches, and how far it moves on for each element of depth.


def is_faster(num_outputs: int, num_inputs: int, num_threads: int) -> bool:
    """Whether the shape fits, and the threads would end sooner with half as many tasks."""
    if num_outputs % (2 * PANEL) or num_inputs % (2 * _UNROLL):
        return False
    num_panels = num_outputs // PANEL
    return 2 * -(-num_panels // (2 * num_threads)) * _RELATIVE_TIME <= -(-num_panels // num_threads)


def int8_sizes(num_inputs: int) -> tuple[int, int]:
    """The depth of a rotated int8 matrix, and the floats that one row's records take."""
    return num_inputs // 4, num_inputs // ROTATED_GROUP * _RECORD_FLOATS


@helper
def _add_products(sums: Tile, inputs: Floats, stride: int, k: int, operands: Operands, fetch: Fetch) -> Tile:
    """Add inputs @ weights to `sums`, for the _UNROLL rows of both panels that start at row k."""
    _, panel, gap, _, _, height = operands
    ahead, step = fetch
    if tile_height(sums) == height:
        for line in range(0, _UNROLL * PANEL, LANES):
            prefetch(ahead + (k * PANEL + line))
            prefetch(ahead + (k * PANEL + line + gap))
    else:
        for line in range(k * step, (k + _UNROLL) * step, LANES):
            prefetch_to_l2(ahead + line)
            prefetch_to_l2(ahead + (line + gap))
    first_row = panel, panel + LANES, panel + gap, panel + (gap + LANES)
    return add_outers(sums, inputs, stride, first_row, k, PANEL, _UNROLL)


@helper
def _add_to_totals(
    sums: Tile, row: int, input_scales: Floats, stride: int, scales: Stored, gap: int, operands: Operands
) -> None:
    totals, height = operands[4:]
    for side, half in enumerate(split_columns(sums)):
        own = totals + (side * height + row) * PANEL
        scaled = add_scaled_sums(load_tile(half, own, PANEL), half, input_scales, stride, scales + side * gap)
        store_tile(scaled, own, PANEL)


@helper
def _add_int16_group(sums: Tile, row: int, start: int, operands: Operands, fetch: Fetch, _: Halves) -> None:
    x, panel, gap, depth = operands[:4]
    inputs, end = x + row * depth, min(start + GROUP_PAIRS, depth - 1)
    for k in range(start, end, _UNROLL):
        sums = _add_products(sums, inputs + k, depth, k, operands, fetch)
    _add_to_totals(sums, row, inputs + end, depth, panel + end * PANEL, gap, operands)


@helper
def _add_int8_runs(like: Tile, row: int, start: int, operands: Operands, fetch: Fetch, scales: Halves) -> None:
    records, _, gap, depth = operands[:4]
    for run in range(start // _RUN_QUADS, min(start + _STRETCH_QUADS, depth) // _RUN_QUADS):
        inputs = records + (row * (depth // _RUN_QUADS) + run * TILE_ROWS) * _RECORD_FLOATS
        own_scales, scales_gap = scales + run * PANEL, gap // _RUN_QUADS
        prefetch(own_scales + _SCALES_AHEAD)
        prefetch(own_scales + (_SCALES_AHEAD + scales_gap))
        sums = broadcast_column(like, inputs + _RUN_QUADS, _RECORD_FLOATS)
        for k in range(0, _RUN_QUADS, _UNROLL):
            sums = _add_products(sums, inputs + k, _RECORD_FLOATS, run * _RUN_QUADS + k, operands, fetch)
        _add_to_totals(sums, row, inputs + (_RUN_QUADS + 1), _RECORD_FLOATS, own_scales, scales_gap, operands)


@helper
def _begin_row(totals: Floats, up_totals: Floats, bias: Floats, out: Floats, width: int, activation: int) -> None:
    """Start the totals at the bias, and fetch the lines that the results will be written to."""
    for i in range(0, PANEL, LANES):
        store(totals + i, splat(0.0) if is_null(bias) else load(bias + i))
        store(up_totals + i, splat(0.0) if is_null(bias) else load(bias + (width + i)))
        if not is_null(out):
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


def _over_tiles(add_stretch: Callable[..., None], stretch: int, evenly: bool) -> Callable[..., None]:
    """Build `multiply`, which multiplies a block of rows by two panels, one tile of rows at a time.

    `add_stretch` adds one tile's products with `stretch` rows of the panels to that tile's totals.
    """
    add_stretch_to_rows = over_rows(add_stretch, TILE_ROWS, 4, evenly=False)

    @helper
    def multiply(operands: Operands, scales: Halves, bias: Floats, out: Floats, width: int, activation: int) -> None:
        _, panel, _, depth, totals, height = operands
        up_totals, stride = totals + height * PANEL, 2 * width if activation == NO_ACTIVATION else width
        num_tiles = (height + TILE_ROWS - 1) // TILE_ROWS
        tile_rows, taller_tiles = divmod(height, num_tiles) if evenly else (TILE_ROWS, 0)
        # A few tiles take turns on one stretch of weights while the next is fetched. With many rows, each tile runs
        # through the whole panel, and fetches its part of the next one.
        span, step = stretch if height <= _MAX_MEMORY_BOUND_ROWS else depth, (PANEL + num_tiles - 1) // num_tiles
        lead = _NEAR if num_tiles == 1 else max(_FAR, span * PANEL)
        for begin in range(0, depth, span):
            end, top = min(begin + span, depth), 0
            for tile in range(num_tiles):
                bottom = min(height, top + tile_rows + (tile < taller_tiles))
                for row in range(top, bottom if begin == 0 else 0):
                    _begin_row(
                        totals + row * PANEL, up_totals + row * PANEL, bias, out + row * stride, width, activation
                    )
                fetch = panel + (lead + begin * (PANEL - step) + tile * (end - begin) * step), step
                for start in range(begin, end, stretch):
                    add_stretch_to_rows(top, bottom, (start, operands, fetch, scales))
                for row in range(top, bottom if end == depth and not is_null(out) else 0):
                    _end_row(totals + row * PANEL, up_totals + row * PANEL, out + row * stride, width, activation)
                top = bottom

    return multiply


def _over_panels(multiply: Callable[..., None]) -> Callable[..., None]:
    def wide_linear(
        task: int,
        scratch: Floats,
        x: Floats,
        out: Floats,
        num_rows: int,
        block_rows: int,
        panels: Stored,
        scales: Halves,
        bias: Floats,
        depth: int,
        row_floats: int,
        num_outputs: int,
        activation: int,
    ) -> None:
        """out = x @ weight.T + bias, or f(gate) * up with an activation. scratch: [2, the block's height, PANEL].

        If `out` is null, the results stay in scratch, which makes this a paired product (gated.py).
        """
        width = num_outputs // 2
        block, panel = divmod(task, width // PANEL)
        first_row, column = block * block_rows, panel * PANEL
        height, stride = min(block_rows, num_rows - first_row), num_outputs if activation == NO_ACTIVATION else width
        operands = x + first_row * row_floats, panels + column * depth, width * depth, depth, scratch, height
        corner = out if is_null(out) else out + (first_row * stride + column)
        own_scales, own_bias = scales + column * depth // _RUN_QUADS, bias if is_null(bias) else bias + column
        multiply(operands, own_scales, own_bias, corner, width, activation)

    return wide_linear


linear_in_int16 = _over_panels(_over_tiles(_add_int16_group, GROUP_PAIRS + 1, evenly=True))
linear_in_int8 = _over_panels(_over_tiles(_add_int8_runs, _STRETCH_QUADS, evenly=False))
