"""Matrix products of 16-bit weights on the int16 dot product, for a CPU that has no fast bfloat16 one.

A row of weights or activations is cut into groups of GROUP_PAIRS pairs of int16 values, each followed by its float32
scale. The scale keeps the group's Euclidean norm under 2**15, so no sum over a group can overflow. That leaves a
typical value 11 bits, where bfloat16 has 8. Weights go into linear.py's panels, with a pair or a scale as the element.
"""

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import add_scaled_sums, round_to_pairs
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import as_longs, float_from_bits, is_null, prefetch
from trunkline_kernels.cpu.jit.tiles import add_outer, load_panel_row, load_tile, store_tile
from trunkline_kernels.cpu.jit.types import Floats, Ints, Shorts, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import euclidean_norm, load_two, over_rows, store_up_to
from trunkline_kernels.cpu.products.linear import PANEL, TILE_ROWS, over_panels, plan_prefetch
from trunkline_kernels.quantized import INT16_GROUP

GROUP_PAIRS = INT16_GROUP // 2
NORM = 32_760.0  # What a group's Euclidean norm is scaled to.
_AVX2_PREFETCH_DISTANCE = 256  # In pairs. On Zen 3, one row runs 6% faster with this than with the usual distance.
_EXPONENT_BITS = 0x7F800000


def depth_of(num_inputs: int) -> int:
    """The pairs and scales in a row."""
    return -(-num_inputs // 2) + -(-num_inputs // INT16_GROUP)


@helper
def _round_by(like: Stored, group: Floats, count: int, scale: float, pairs: Floats) -> None:
    inverse, num_pairs = 1 / scale if scale > 1e-20 else 0.0, (count + 1) // 2
    for i in range(0, num_pairs, LANES):
        first, second = load_two(group + 2 * i, count - 2 * i)
        store_up_to(pairs + i, num_pairs - i, round_to_pairs(like, first * inverse, second * inverse))


def pack_panel(
    task: int, scratch: Floats, rows: Floats, num_rows: int, width: int, like: Stored, panels: Floats, depth: int
) -> None:
    """rows: [num_rows, width]. panels: [num_rows / PANEL, depth, PANEL]. scratch: one group's pairs and scale.

    The scales are powers of two, so most weights stay exact.
    """
    for row in range(task * PANEL, min(num_rows, (task + 1) * PANEL)):
        column = panels + (task * depth * PANEL + row % PANEL)
        for start in range(0, width, INT16_GROUP):
            group, count = rows + (row * width + start), min(INT16_GROUP, width - start)
            scratch[0] = norm = euclidean_norm(group, count)
            # A weight that is not finite makes its scale NaN.
            scale = float_from_bits(as_longs(scratch)[0] & _EXPONENT_BITS) * 2.0**-14 + 0 * norm
            _round_by(like, group, count, scale, scratch)
            num_pairs = (count + 1) // 2
            scratch[num_pairs] = scale
            for i in range(num_pairs + 1):
                column[i * PANEL] = scratch[i]
            column = column + (num_pairs + 1) * PANEL


@helper
def round_group(like: Stored, group: Floats, count: int, pairs: Floats) -> float:
    """Write `count` floats as int16 pairs, and return their scale."""
    scale: float = euclidean_norm(group, count) / NORM
    _round_by(like, group, count, scale, pairs)
    return scale


def round_inputs(task: int, scratch: Floats, x: Floats, pairs: Floats, panels: Stored, width: int) -> None:
    """Encode x [rows, width] as `pairs` [rows, pairs and scales]. Each task is one row."""
    source, target = x + task * width, pairs + task * ((width + 1) // 2 + (width + INT16_GROUP - 1) // INT16_GROUP)
    for start in range(0, width, INT16_GROUP):
        count = min(INT16_GROUP, width - start)
        target[(count + 1) // 2] = round_group(panels, source + start, count, target)
        target = target + (GROUP_PAIRS + 1)


@helper
def _multiply(
    zeros: Tile,
    row: int,
    x: Floats,
    panel: Stored,
    bias: Floats,
    out: Floats,
    depth: int,
    out_stride: int,
    block_rows: int,
) -> None:
    totals = zeros if is_null(bias) else load_tile(zeros, bias, 0)
    inputs = x + row * depth
    ahead, step = plan_prefetch(panel, row, depth, block_rows)
    if LANES == 8 and block_rows <= TILE_ROWS:
        ahead = panel + _AVX2_PREFETCH_DISTANCE
    for start in range(0, depth, GROUP_PAIRS + 1):
        sums, end = zeros, min(start + GROUP_PAIRS, depth - 1)
        for k in range(start, end):
            prefetch(ahead + k * step)
            if LANES > 8 and step > LANES:
                prefetch(ahead + (k * step + LANES))
            sums = add_outer(sums, inputs + k, depth, load_panel_row(panel + k * PANEL))
        prefetch(ahead + end * step)
        totals = add_scaled_sums(totals, sums, inputs + end, depth, panel + end * PANEL)
    store_tile(totals, out + row * out_stride, out_stride)


multiply = over_panels(over_rows(_multiply, TILE_ROWS, 2))


def embed(task: int, scratch: Floats, ids: Ints, codes: Shorts, out: Floats, width: int, scales: Floats) -> None:
    """As linear.embed. `codes` and `scales` both point at the table."""
    column, depth = ids[task] % PANEL, (width + 1) // 2 + (width + INT16_GROUP - 1) // INT16_GROUP
    first = (ids[task] - column) * depth + column
    for k in range(width):
        start = k // INT16_GROUP * (GROUP_PAIRS + 1)
        scale = scales[first + min(start + GROUP_PAIRS, depth - 1) * PANEL]
        out[task * width + k] = codes[2 * (first + (start + k % INT16_GROUP // 2) * PANEL) + k % 2] * scale
