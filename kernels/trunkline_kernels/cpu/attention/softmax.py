"""The online softmax of attention, which turns one query's scores into weights, a block of positions at a time.

A query's state is two vectors. The first starts with the score that its weights are relative to. The second holds the
sum of its weights, lane by lane.
"""

import math

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import add_pairs, round_to_pairs
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import (
    any_above,
    lane_numbers,
    load,
    max_lanes,
    splat,
    store,
    sum_lanes,
    where_less,
)
from trunkline_kernels.cpu.jit.types import Floats, Stored, Vector
from trunkline_kernels.cpu.jit.vectors import coarse_exp2, exp, maximum

STATE_FLOATS = 2 * LANES
_MASKED = -math.inf
_LOWEST = -1e30  # Finite, so that a fully masked block gives 0 and not NaN.
_HEADROOM = 8.0  # Weights may reach 2**8 before the sums are rescaled.


@helper
def reset(state: Floats) -> None:
    store(state, splat(_LOWEST))
    store(state + LANES, splat(0.0))


@helper
def add_sink(state: Floats, score: float) -> None:
    """Start a new state as if it had seen one position, whose value is zero."""
    state[0], state[LANES] = max(score, _LOWEST), 1.0


@helper
def total_weight(state: Floats) -> float:
    total: float = sum_lanes(load(state + LANES))
    return total


@helper
def mask(scores: Floats, width: int, first: int, end: int) -> None:
    """Hide every score but those at first..end."""
    for i in range(0 if first > 0 else max(end, 0) & -LANES, width, LANES):
        position = lane_numbers() + i
        visible = where_less(position, splat(end), load(scores + i), splat(_MASKED))
        store(scores + i, where_less(position, splat(first), splat(_MASKED), visible))


@helper
def _highest(scores: Floats, width: int) -> Vector:
    highest = splat(_LOWEST)
    for i in range(0, width, 2 * LANES):
        highest = maximum(highest, maximum(load(scores + i), load(scores + (i + LANES))))
    return highest


@helper
def _shrink(state: Floats, output: Floats, padded_dim: int, factor: Vector) -> None:
    store(state + LANES, load(state + LANES) * factor)
    for d in range(0, padded_dim, LANES):
        store(output + d, load(output + d) * factor)


@helper
def weigh(scores: Floats, width: int, state: Floats, output: Floats, padded_dim: int) -> None:
    """Replace the scores with float32 weights, relative to the highest score so far."""
    peak = max_lanes(_highest(scores, width))
    if peak > state[0]:
        _shrink(state, output, padded_dim, exp(splat(state[0] - peak)))
        state[0] = peak
    base, total = splat(state[0]), load(state + LANES)
    for i in range(0, width, LANES):
        weight = exp(load(scores + i) - base)
        store(scores + i, weight)
        total = total + weight
    store(state + LANES, total)


@helper
def follow_peak(scores: Floats, width: int, state: Floats, output: Floats, padded_dim: int) -> None:
    """Raise the base of scores in base 2, but only once they pass it by _HEADROOM. That spares most a reduction."""
    highest = _highest(scores, width)
    if any_above(highest, state[0] + _HEADROOM):
        peak = max_lanes(highest)
        _shrink(state, output, padded_dim, coarse_exp2(splat(state[0] - peak)))
        state[0] = peak


@helper
def weigh_in_pairs(values: Stored, scores: Floats, width: int, state: Floats, output: Floats, padded_dim: int) -> None:
    """Replace scores in base 2 with bfloat16 weights, which take the first half of the row.

    The rounded weights are the ones summed, so their rounding errors cancel on average.
    """
    follow_peak(scores, width, state, output, padded_dim)
    base, total = splat(state[0]), load(state + LANES)
    for i in range(0, width // 2, LANES):
        first, second = load(scores + 2 * i), load(scores + (2 * i + LANES))
        weights = round_to_pairs(values, coarse_exp2(first - base), coarse_exp2(second - base))
        store(scores + i, weights)
        total = add_pairs(values, total, weights)
    store(state + LANES, total)
