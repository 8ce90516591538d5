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
    visible_bounds,
    visible_range,
)
from trunkline_kernels.cpu.attention.softmax import STATE_FLOATS
from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import add_scaled_sums, round_to_pairs
from trunkline_kernels.cpu.jit.isa import LANES, LINE_FLOATS
from trunkline_kernels.cpu.jit.primitives import load, prefetch, splat, store, sum_lanes, where_less
from trunkline_kernels.cpu.jit.tiles import add_outers, load_tile, locate_row, store_tile
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import coarse_exp2, load_up_to, over_rows
from trunkline_kernels.cpu.products.fixed_point import NORM, round_group
from trunkline_kernels.operands import PAGE_SIZE

_QUERY_SCALE, _WEIGHT_SCALE, _WEIGHT_INVERSE = 1, 2, 3  # Spare places in a query's state.
_UNROLL = 2  # It divides the pairs in a padded key, and those in a page of values.
_PAGE_PAIRS = PAGE_SIZE // 2
SPARE_FLOATS = 2 * BLOCK + TILE_ROWS * LANES  # A block's scales, and a vector for each row of a tile.

Turn = tuple[int, int]  # The part of the next block's keys that a tile fetches, as a range within 0..BLOCK.


@helper
def load_query(keys: Stored, source: Floats, head_dim: int, scale: float, query: Floats, state: Floats) -> None:
    state[_QUERY_SCALE] = round_group(keys, source, head_dim, query) * scale * LOG2_E
    for i in range((head_dim + 1) // 2, (head_dim + 2 * _UNROLL - 1) // (2 * _UNROLL) * _UNROLL):
        query[i] = 0.0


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
def _score(
    zeros: Tile,
    query: int,
    work: Work,
    top: int,
    column: int,
    keys: Stored,
    values: Stored,
    depth: int,
    stride: int,
) -> None:
    """Multiply queries by the keys at the offsets. The first tile also fetches the values there."""
    queries, _, states, scores, offsets, scales = work
    sums, key_row, ahead = zeros, locate_row(zeros, keys, offsets), locate_row(zeros, values, offsets)
    for d in range(0, depth, _UNROLL):
        if query == 0:
            for vector in range(TILE_VECTORS):
                for line in range(_UNROLL):
                    prefetch(ahead[vector] + (d + line) * PAGE_SIZE)
        sums = add_outers(sums, queries + (query * stride + d), stride, key_row, d, PAGE_SIZE, _UNROLL)
    query_scales, own = states + (query * STATE_FLOATS + _QUERY_SCALE), scores + ((query - top) * BLOCK + column)
    store_tile(add_scaled_sums(zeros, sums, query_scales, STATE_FLOATS, scales + column), own, BLOCK)


@helper
def _weigh(scores: Floats, width: int, state: Floats, value_scales: Floats, sums: Floats) -> None:
    """Replace scores in base 2 with weights times their values' scales. `sums` gets their sum in each lane."""
    base, total, scaled_total = splat(state[0]), load(state + LANES), splat(0.0)
    for i in range(0, width, LANES):
        weight = coarse_exp2(load(scores + i) - base)
        scaled = where_less(splat(0.0), weight, weight * load(value_scales + i), weight)  # Hides a masked NaN.
        store(scores + i, scaled)
        total, scaled_total = total + weight, scaled_total + scaled
    store(state + LANES, total)
    store(sums, scaled_total)


@helper
def _choose_scale(sums: Floats, state: Floats) -> None:
    state[_WEIGHT_SCALE] = scale = sum_lanes(load(sums)) * (1 / NORM)
    state[_WEIGHT_INVERSE] = 1 / scale if scale > 1e-30 else 0.0


@helper
def _round_weights(values: Stored, weights: Floats, width: int, state: Floats) -> None:
    """The int16 weights take the first half of the row."""
    inverse = splat(state[_WEIGHT_INVERSE])
    for i in range(0, width // 2, LANES):
        first, second = load(weights + 2 * i), load(weights + (2 * i + LANES))
        store(weights + i, round_to_pairs(values, first * inverse, second * inverse))


@helper
def _add_values(
    zeros: Tile, query: int, work: Work, top: int, d: int, cache: Cache, places: tuple[Any, ...], turn: Turn
) -> None:
    """Add weighted values to the outputs from dimension d on, and fetch a matching part of the next keys."""
    _, outputs, states, weights, _, _ = work
    keys, values, _, _, _, stride, _ = cache
    pages, next_pages, page_stride, first, end = places
    sums = zeros
    # An integer cannot be NaN, so a weight of 0 hides a slot that is not written.
    for pair in range(first // PAGE_SIZE * _PAGE_PAIRS, (end + 1) // 2, _UNROLL):
        index, slot = pair // _PAGE_PAIRS, pair % _PAGE_PAIRS
        if turn[0] <= 2 * pair < turn[1]:
            ahead = keys + (next_pages[index] * page_stride + d * _PAGE_PAIRS + slot * TILE_WIDTH)
            for line in range(0, _UNROLL * TILE_WIDTH, LINE_FLOATS):
                prefetch(ahead + line)
        value_row = locate_row(zeros, values + (pages[index] * page_stride + d), None)
        sums = add_outers(sums, weights + ((query - top) * BLOCK + pair), BLOCK, value_row, slot, stride, _UNROLL)
    own, weight_scales = outputs + (query * stride + d), states + (query * STATE_FLOATS + _WEIGHT_SCALE)
    store_tile(add_scaled_sums(load_tile(zeros, own, stride), sums, weight_scales, STATE_FLOATS, None), own, stride)


_score_rows = over_rows(_score, TILE_ROWS, TILE_VECTORS, evenly=False)
_add_values_rows = over_rows(_add_values, TILE_ROWS, TILE_VECTORS, evenly=False)
_add_values_one_vector = over_rows(_add_values, 2, 1, evenly=False)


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
    """Each tile of queries goes through both products before the next, so that its scores stay in the L1 cache."""
    _, outputs, states, scores, offsets, block_scales = work
    keys, values, scales, num_kv_heads, head_dim, padded_dim, _ = cache
    num_queries, page_stride = count * group, num_kv_heads * PAGE_SIZE * padded_dim // 2
    first, end = visible_range(tokens, count, block, window)
    if first >= end:
        return

    _gather_scales(scales, pages, next_pages, num_kv_heads * 2 * PAGE_SIZE, end, block_scales)
    width = (end + TILE_WIDTH - 1) // TILE_WIDTH * TILE_WIDTH
    num_tiles, top, token, head = (num_queries + TILE_ROWS - 1) // TILE_ROWS, 0, 0, 0
    height, taller_tiles = divmod(num_queries, num_tiles)
    share, sums = (BLOCK + num_tiles - 1) // num_tiles, block_scales + 2 * BLOCK
    for tile in range(num_tiles):
        bottom, turn = top + height + (tile < taller_tiles), (tile * share, (tile + 1) * share)
        for column in range(0, width, TILE_WIDTH):
            locate_keys(pages, page_stride, column, end, offsets)
            _score_rows(top, bottom, (work, top, column, keys, values, (head_dim + 1) // 2, padded_dim))
        # Each stage runs over all of the rows, so that one row's latencies overlap with the next row's work.
        for query in range(top, bottom):
            row, state = scores + (query - top) * BLOCK, states + query * STATE_FLOATS
            softmax.mask(row, width, *visible_bounds(tokens, token, block, window))
            softmax.follow_peak(row, width, state, outputs + query * padded_dim, padded_dim)
            token, head = (token + 1, 0) if head + 1 == group else (token, head + 1)
        for query in range(top, bottom):
            row, state = scores + (query - top) * BLOCK, states + query * STATE_FLOATS
            if width == BLOCK:  # A constant width unrolls the loop.
                _weigh(row, BLOCK, state, block_scales + BLOCK, sums + (query - top) * LANES)
            else:
                _weigh(row, width, state, block_scales + BLOCK, sums + (query - top) * LANES)
        for query in range(top, bottom):
            _choose_scale(sums + (query - top) * LANES, states + query * STATE_FLOATS)
        for query in range(top, bottom):
            _round_weights(values, scores + (query - top) * BLOCK, width, states + query * STATE_FLOATS)

        d, places = 0, (pages, next_pages, page_stride, first, end)
        while d < padded_dim:
            if d + TILE_WIDTH <= padded_dim:
                _add_values_rows(top, bottom, (work, top, d, cache, places, turn))
                d += TILE_WIDTH
            else:
                _add_values_one_vector(top, bottom, (work, top, d, cache, places, turn))
                d += LANES
        top = bottom
