"""fixed_point.py's product for one row, which is bound by memory bandwidth.

A core's hardware prefetcher runs only a little ahead of each sequential stream, so a task reads four panels at once, a
quarter of the matrix apart. Each output has the same sums in the same order as in fixed_point.py.
"""

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import add_scaled_sums
from trunkline_kernels.cpu.jit.primitives import is_null, prefetch
from trunkline_kernels.cpu.jit.tiles import add_outer, load_panel_row, load_tile, store_tile, zeros
from trunkline_kernels.cpu.jit.types import Floats, Stored, Tile
from trunkline_kernels.cpu.products.fixed_point import GROUP_PAIRS
from trunkline_kernels.cpu.products.linear import PANEL

NUM_STREAMS = 4
_PREFETCH_DISTANCE = 8 * PANEL


@helper
def _add_pair(sums: Tile, pair: Floats, weights: Stored) -> Tile:
    prefetch(weights + _PREFETCH_DISTANCE)
    return add_outer(sums, pair, 0, load_panel_row(weights))


@helper
def _add_group(sums: Tile, input_scale: Floats, weight_scales: Stored, out: Floats) -> None:
    prefetch(weight_scales + _PREFETCH_DISTANCE)
    store_tile(add_scaled_sums(load_tile(sums, out, 0), sums, input_scale, 0, weight_scales), out, 0)


def multiply(
    task: int, scratch: Floats, x: Floats, out: Floats, panels: Stored, bias: Floats, depth: int, num_outputs: int
) -> None:
    """out = x @ weight.T + bias. x: [depth]. panels: [outputs / PANEL, depth, PANEL]. scratch: [NUM_STREAMS, PANEL]."""
    empty, last = zeros(1, 2), num_outputs - PANEL
    first, step = task * PANEL, (num_outputs // PANEL + NUM_STREAMS - 1) // NUM_STREAMS * PANEL
    # A stream that would start past the end repeats the last panel, and stores nothing.
    columns = first, min(first + step, last), min(first + 2 * step, last), min(first + 3 * step, last)
    for i in range(NUM_STREAMS):
        store_tile(empty if is_null(bias) else load_tile(empty, bias + columns[i], 0), scratch + i * PANEL, 0)
    for start in range(0, depth, GROUP_PAIRS + 1):
        a = b = c = d = empty
        end = min(start + GROUP_PAIRS, depth - 1)
        for k in range(start, end):
            a = _add_pair(a, x + k, panels + (columns[0] * depth + k * PANEL))
            b = _add_pair(b, x + k, panels + (columns[1] * depth + k * PANEL))
            c = _add_pair(c, x + k, panels + (columns[2] * depth + k * PANEL))
            d = _add_pair(d, x + k, panels + (columns[3] * depth + k * PANEL))
        for i, sums in enumerate((a, b, c, d)):
            _add_group(sums, x + end, panels + (columns[i] * depth + end * PANEL), scratch + i * PANEL)
    for i in range(NUM_STREAMS):
        if first + i * step <= last:
            store_tile(load_tile(empty, scratch + i * PANEL, 0), out + columns[i], 0)
