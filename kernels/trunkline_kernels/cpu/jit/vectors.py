"""Vector maths that several kernels share, built on the primitives."""

import math
from collections.abc import Callable
from typing import Any

from numba import literal_unroll

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES, LINE_FLOATS
from trunkline_kernels.cpu.jit.primitives import (
    fma,
    load,
    load_masked,
    low_bits_as_exponent,
    max_lanes,
    prefetch_to_l2,
    splat,
    store,
    store_masked,
    sum_lanes,
    where_less,
)
from trunkline_kernels.cpu.jit.tiles import tile_height, zeros_of_each_height
from trunkline_kernels.cpu.jit.types import Floats, Vector

_LOG2_E = math.log2(math.e)
_LN2_HIGH = 0.693359375  # It has so few bits that its product with a small integer is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves round(x) + the exponent bias in the low bits.


@helper
def load_up_to(source: Floats, count: int, fill: float) -> Vector:
    return load(source) if count >= LANES else load_masked(source, count, fill)


@helper
def load_two(source: Floats, count: int) -> tuple[Vector, Vector]:
    """Load two vectors from up to `count` floats, and fill the rest with zeros."""
    return load_up_to(source, count, 0.0), load_up_to(source + LANES, count - LANES, 0.0)


@helper
def store_up_to(target: Floats, count: int, vector: Vector) -> None:
    if count >= LANES:
        store(target, vector)
    else:
        store_masked(target, count, vector)


@helper
def prefetch_floats(first: Floats, count: int) -> None:
    for i in range(0, count, LINE_FLOATS):
        prefetch_to_l2(first + i)


@helper
def maximum(x: Vector, y: Vector) -> Vector:
    return where_less(x, y, y, x)


@helper
def largest_magnitude(x: Floats, count: int) -> float:
    """Return max(abs(x[:count])), or NaN if any element is not finite."""
    largest, invalid = splat(0.0), splat(0.0)
    for i in range(0, count, LANES):
        value = load_up_to(x + i, count - i, 0.0)
        largest = maximum(largest, maximum(value, 0.0 - value))
        invalid = invalid + value * 0.0
    result: float = max_lanes(largest) + sum_lanes(invalid)
    return result


@helper
def euclidean_norm(x: Floats, count: int) -> float:
    squares = splat(0.0)
    for i in range(0, count, 2 * LANES):
        first, second = load_two(x + i, count - i)
        squares = squares + fma(first, first, second * second)
    return math.sqrt(sum_lanes(squares))


@helper
def exp(x: Vector) -> Vector:
    """Compute e**x to about one ulp, as 2**n * e**r.

    The result is exactly 1 at 0. It is 0 below -80, because subnormals would slow down the sums that follow.
    """
    bounded = where_less(splat(88.0), x, splat(88.0), x)
    rounded = fma(bounded, splat(_LOG2_E), splat(_ROUNDER))
    n = rounded - _ROUNDER
    r = fma(n, splat(-_LN2_HIGH), bounded)
    r = fma(n, splat(-_LN2_LOW), r)
    series = fma(r, splat(1 / 5040), splat(1 / 720))
    series = fma(r, series, splat(1 / 120))
    series = fma(r, series, splat(1 / 24))
    series = fma(r, series, splat(1 / 6))
    series = fma(r, series, splat(1 / 2))
    series = fma(r, series, splat(1.0))
    series = fma(r, series, splat(1.0))
    return where_less(x, splat(-80.0), splat(0.0), series * low_bits_as_exponent(rounded))


@helper
def coarse_exp2(x: Vector) -> Vector:
    """Compute 2**x for x below 127, to a twentieth of bfloat16's rounding error. It is 0 below -60."""
    bounded = where_less(x, splat(-60.0), splat(-127.0), x)
    rounded = bounded + _ROUNDER
    r = bounded - (rounded - _ROUNDER)
    series = fma(r, splat(0.05500893), splat(0.24221096))  # The minimax cubic on [-0.5, 0.5] that is 1 at 0.
    series = fma(r, series, splat(0.69328293))
    return fma(r, series, splat(1.0)) * low_bits_as_exponent(rounded)


def over_rows(body: Callable[..., None], height: int, vectors: int, evenly: bool = True) -> Callable[..., None]:
    """Build `cover(first, end, arguments)`, which calls `body(tile, row, *arguments)` over rows first..end.

    Each tile starts as zeros and has at most `height` rows. Every height is compiled separately, so that its tile stays
    in registers. A short tile has too few accumulators to keep a core busy, so with `evenly` the rows are spread evenly
    over the tiles. Without it, every tile but the last is full.
    """

    @helper
    def cover(first: int, end: int, arguments: tuple[Any, ...]) -> None:
        row, tiles = first, zeros_of_each_height(height, vectors)
        while row < end:
            num_tiles = (end - row + height - 1) // height
            count = min(height, (end - row + num_tiles - 1) // num_tiles if evenly else end - row)
            for tile in literal_unroll(tiles):
                if tile_height(tile) == count:
                    body(tile, row, *arguments)
            row += count

    return cover
