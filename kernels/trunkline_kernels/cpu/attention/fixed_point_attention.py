"""block.py for int16 pages, in which every key and every value has a scale.

Neither product can overflow int32. Queries and keys have Euclidean norms under 2**15, as in fixed_point.py. Values
reach 2**15, and a query's weights for one block, times their values' scales, are scaled to add up to less than that.
The scales are float32, which keeps that accuracy for vectors with norms from 1e-15 to 1e15.
"""

from typing import Any

from trunkline_kernels.cpu.attention import softmax
from trunkline_kernels.cpu.attention.block import (
    BLOCK,
    BLOCK_PAGES,
    LOG2_E,
    TILE_ROWS,
    TILE_VECTORS,
    TILE_WIDTH,
    Cache,
    Tokens,
    Work,
    locate_keys,
    score_sums,
    value_sums,
    visible_bounds,
    visible_range,
)
from trunkline_kernels.cpu.attention.softmax import STATE_FLOATS
from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import add_scaled_sums, round_to_pairs
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import load, prefetch, splat, store, sum_lanes, where_less
from trunkline_kernels.cpu.jit.tiles import load_tile, store_tile
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import coarse_exp2, load_up_to, over_rows
from trunkline_kernels.cpu.products.fixed_point import NORM, round_group
from trunkline_kernels.operations import PAGE_SIZE

_QUERY_SCALE, _WEIGHT_SCALE = 1, 2  # Spare places in a query's state.


@helper
def load_query(keys: Stored, source: Floats, head_dim: int, scale: float, query: Floats, state: Floats) -> None:
    state[_QUERY_SCALE] = round_group(keys, source, head_dim, query) * scale * LOG2_E


@helper
def _gather_scales(scales: Floats, pages: Ints, next_pages: Longs, page_stride: int, end: int, out: Floats) -> None:
    """out: [2, BLOCK], for keys and then values. Slots from `end` on may hold a NaN, so they read as 0."""
    for part in range(2):
        for i in range(0, BLOCK, LANES):
            source = scales + (pages[min(i, end - 1) // PAGE_SIZE] * page_stride + part * PAGE_SIZE + i % PAGE_SIZE)
            store(out + (part * BLOCK + i), load_up_to(source, end - i, 0.0))
        for index in range(BLOCK_PAGES):
            prefetch(scales + (next_pages[index] * page_stride + part * PAGE_SIZE))


@helper
def _score(zeros: Tile, query: int, scores: Floats, states: Floats, scales: Floats, factors: tuple[Any, ...]) -> None:
    sums, query_scales = score_sums(zeros, query, *factors), states + (query * STATE_FLOATS + _QUERY_SCALE)
    store_tile(add_scaled_sums(zeros, sums, query_scales, STATE_FLOATS, scales), scores + query * BLOCK, BLOCK)


@helper
def _weigh(values: Stored, scores: Floats, width: int, state: Floats, value_scales: Floats) -> None:
    """Replace scores in base 2 with int16 weights, which take the first half of the row."""
    base, total, scaled_total = splat(state[0]), load(state + LANES), splat(0.0)
    for i in range(0, width, LANES):
        weight = coarse_exp2(load(scores + i) - base)
        scaled = where_less(splat(0.0), weight, weight * load(value_scales + i), weight)  # Hides a masked NaN.
        store(scores + i, scaled)
        total, scaled_total = total + weight, scaled_total + scaled
    store(state + LANES, total)
    scale = sum_lanes(scaled_total) * (1 / NORM)
    inverse = 1 / scale if scale > 1e-30 else 0.0
    state[_WEIGHT_SCALE] = scale
    for i in range(0, width // 2, LANES):
        first, second = load(scores + 2 * i), load(scores + (2 * i + LANES))
        store(scores + i, round_to_pairs(values, first * inverse, second * inverse))


@helper
def _add_values(
    zeros: Tile, query: int, outputs: Floats, stride: int, states: Floats, factors: tuple[Any, ...]
) -> None:
    sums, weight_scales = value_sums(zeros, query, *factors), states + (query * STATE_FLOATS + _WEIGHT_SCALE)
    own = outputs + query * stride
    store_tile(add_scaled_sums(load_tile(zeros, own, stride), sums, weight_scales, STATE_FLOATS, None), own, stride)


_score_rows = over_rows(_score, TILE_ROWS, TILE_VECTORS)
_add_values_rows = over_rows(_add_values, TILE_ROWS, TILE_VECTORS)
_add_values_one_vector = over_rows(_add_values, 2, 1)


@helper
def attend_block(
    tokens: Tokens,
    count: int,
    group: int,
    block: int,
    window: int,
    pages: Ints,
    next_pages: Longs,
    work: Work,
    cache: Cache,
) -> None:
    queries, outputs, states, scores, offsets, block_scales = work
    keys, values, scales, num_kv_heads, head_dim, padded_dim, _ = cache
    num_queries, page_stride = count * group, num_kv_heads * PAGE_SIZE * padded_dim // 2
    first, end = visible_range(tokens, count, block, window)
    if first >= end:
        return

    _gather_scales(scales, pages, next_pages, num_kv_heads * 2 * PAGE_SIZE, end, block_scales)
    width = (end + TILE_WIDTH - 1) // TILE_WIDTH * TILE_WIDTH
    for column in range(0, width, TILE_WIDTH):
        locate_keys(pages, page_stride, column, end, offsets)
        of_scores = (queries, keys, values, offsets, (head_dim + 1) // 2, padded_dim)
        _score_rows(0, num_queries, (scores + column, states, block_scales + column, of_scores))
    for index in range(count):
        start, stop = visible_bounds(tokens, index, block, window)
        for query in range(index * group, (index + 1) * group):
            row, state = scores + query * BLOCK, states + query * STATE_FLOATS
            softmax.mask(row, width, start, stop)
            softmax.follow_peak(row, width, state, outputs + query * padded_dim, padded_dim)
            _weigh(values, row, width, state, block_scales + BLOCK)

    d, even_end = 0, end + end % 2  # An integer cannot be NaN, so a weight of 0 hides a slot that is not written.
    while d < padded_dim:
        ahead = keys + d * PAGE_SIZE // 2
        of_values = (scores, ahead, values + d, pages, next_pages, page_stride, first, even_end, padded_dim)
        if d + TILE_WIDTH <= padded_dim:
            _add_values_rows(0, num_queries, (outputs + d, padded_dim, states, of_values))
            d += TILE_WIDTH
        else:
            _add_values_one_vector(0, num_queries, (outputs + d, padded_dim, states, of_values))
            d += LANES
