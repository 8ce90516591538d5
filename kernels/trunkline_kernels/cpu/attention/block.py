"""Attention of several queries over one block of positions: scores, softmax, and the weighted sum of the values.

paged.py has the layout of the pages. Strides and offsets into them count elements, and a pair is one element.
"""

import math
from typing import Any

from trunkline_kernels.cpu.attention import softmax
from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.dots import drop_seconds, round_to_pairs, values_per_element
from trunkline_kernels.cpu.jit.isa import LANES, LINE_BYTES, NUM_REGISTERS
from trunkline_kernels.cpu.jit.primitives import is_null, load, prefetch, splat, store
from trunkline_kernels.cpu.jit.tiles import add_outer, load_row, load_scattered_row, load_tile, store_tile
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs, Stored, Tile
from trunkline_kernels.cpu.jit.vectors import load_two, load_up_to, over_rows
from trunkline_kernels.operands import PAGE_SIZE

BLOCK = 128
BLOCK_PAGES = BLOCK // PAGE_SIZE
TILE_ROWS = 6
TILE_VECTORS = NUM_REGISTERS // 8
TILE_WIDTH = TILE_VECTORS * LANES
LOG2_E = math.log2(math.e)

Tokens = tuple[Ints, Ints]  # Each token's position, and its lookahead, which may be null.
Work = tuple[Floats, Floats, Floats, Floats, Longs, Floats]  # Queries, outputs, states, and three kinds of scratch.
# A head's keys, values and scales, the number of KV heads, and the sizes of a key, a padded key and a value.
Cache = tuple[Stored, Stored, Floats, int, int, int, int]


@helper
def load_query(keys: Stored, source: Floats, head_dim: int, scale: float, query: Floats, state: Floats) -> None:
    """Scale a query, and give it the type of the keys. Scores of pairs are in base 2."""
    if values_per_element(keys) == 2:
        for d in range(0, head_dim, 2 * LANES):
            first, second = load_two(source + d, head_dim - d)
            store(query + d // 2, round_to_pairs(keys, first * (scale * LOG2_E), second * (scale * LOG2_E)))
    else:
        for d in range(0, head_dim, LANES):
            store(query + d, load_up_to(source + d, head_dim - d, 0.0) * scale)


@helper
def score_sums(
    sums: Tile, query: int, queries: Floats, keys: Stored, values: Stored, offsets: Longs, depth: int, stride: int
) -> Tile:
    """Multiply queries by the keys at `offsets`, and start fetching the values at the same places."""
    for d in range(depth):
        if query == 0:
            for vector in range(TILE_VECTORS):
                prefetch(values + (offsets[vector] + d * PAGE_SIZE))
        key_row = load_scattered_row(sums, keys + d * PAGE_SIZE, offsets)
        sums = add_outer(sums, queries + (query * stride + d), stride, key_row)
    return sums


@helper
def value_sums(
    sums: Tile,
    query: int,
    weights: Floats,
    keys: Stored,
    values: Stored,
    pages: Ints,
    next_pages: Longs,
    page_stride: int,
    first: int,
    end: int,
    stride: int,
) -> Tile:
    """Add weights[query, i] * value[i] to the sums for positions first..end. Fetch the keys in `next_pages`."""
    per_element = values_per_element(values)
    slots, stop = PAGE_SIZE // per_element, end // per_element
    for index in range(first // PAGE_SIZE, (end + PAGE_SIZE - 1) // PAGE_SIZE):
        start = index * slots
        page, next_keys = values + pages[index] * page_stride, keys + next_pages[index] * page_stride
        for slot in range(max(first // per_element - start, 0), min(stop - start, slots)):
            if query == 0:
                for line in range(0, TILE_WIDTH, LINE_BYTES // (2 * per_element)):
                    prefetch(next_keys + (slot * TILE_WIDTH + line))
            value_row = load_row(sums, page + slot * stride)
            sums = add_outer(sums, weights + (query * BLOCK + start + slot), BLOCK, value_row)
    return sums


@helper
def visible_bounds(tokens: Tokens, index: int, block: int, window: int) -> tuple[int, int]:
    """The positions that a token attends to, counted from the start of a block."""
    positions, lookahead = tokens
    stop = positions[index] + 1 - block
    return stop - window, stop if is_null(lookahead) else stop + lookahead[index]


@helper
def visible_range(tokens: Tokens, count: int, block: int, window: int) -> tuple[int, int]:
    """The part of a block that any of `count` tokens attends to."""
    first, end = BLOCK, 0
    for index in range(count):
        start, stop = visible_bounds(tokens, index, block, window)
        first, end = min(first, max(start, 0)), max(end, min(stop, BLOCK))
    return first, end


@helper
def locate_keys(pages: Ints, page_stride: int, column: int, end: int, offsets: Longs) -> None:
    """Find the keys of a tile's columns. Past the end it repeats the last vector, whose scores will be masked."""
    for vector in range(TILE_VECTORS):
        start = min(column + vector * LANES, (end - 1) // LANES * LANES)
        offsets[vector] = pages[start // PAGE_SIZE] * page_stride + start % PAGE_SIZE


@helper
def _score(zeros: Tile, query: int, scores: Floats, factors: tuple[Any, ...]) -> None:
    store_tile(score_sums(zeros, query, *factors), scores + query * BLOCK, BLOCK)


@helper
def _add_values(like: Tile, query: int, outputs: Floats, stride: int, factors: tuple[Any, ...]) -> None:
    own = outputs + query * stride
    store_tile(value_sums(load_tile(like, own, stride), query, *factors), own, stride)


score_rows = over_rows(_score, TILE_ROWS, TILE_VECTORS)
_add_values_rows = over_rows(_add_values, TILE_ROWS, TILE_VECTORS)
_add_values_one_vector = over_rows(_add_values, 2, 1)


@helper
def _add_unpaired(weights: Floats, num_queries: int, row: Stored, outputs: Floats, padded_dim: int) -> None:
    """Add a last value that has no partner yet. The partner's place may hold a NaN, which no weight would hide."""
    for d in range(0, padded_dim, LANES):
        value = drop_seconds(load_row(splat(0.0), row + d))
        for query in range(num_queries):
            output = outputs + (query * padded_dim + d)
            store(output, add_outer(load(output), weights + query * BLOCK, 0, value))


@helper
def rescale(scores: Floats, num_queries: int, scales: Floats, pages: Ints, page_stride: int, end: int) -> None:
    """Multiply each of a block's columns by the scale of its 8-bit key or value."""
    for i in range(0, end, LANES):
        factor = load(scales + (pages[i // PAGE_SIZE] * page_stride + i % PAGE_SIZE))
        for query in range(num_queries):
            store(scores + (query * BLOCK + i), load(scores + (query * BLOCK + i)) * factor)


@helper
def weigh_block(
    values: Stored,
    tokens: Tokens,
    count: int,
    group: int,
    block: int,
    window: int,
    width: int,
    scores: Floats,
    states: Floats,
    outputs: Floats,
    padded_dim: int,
) -> None:
    """Mask the scores of `count` tokens, and replace them with weights of the type that `values` are multiplied by."""
    for index in range(count):
        start, stop = visible_bounds(tokens, index, block, window)
        for query in range(index * group, (index + 1) * group):
            row, output = scores + query * BLOCK, outputs + query * padded_dim
            softmax.mask(row, width, start, stop)
            if values_per_element(values) == 2:
                softmax.weigh_in_pairs(values, row, width, states + query * softmax.STATE_FLOATS, output, padded_dim)
            else:
                softmax.weigh(row, width, states + query * softmax.STATE_FLOATS, output, padded_dim)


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
    """Carry the running softmax of `count` tokens through one block of positions, which they all read from `pages`."""
    queries, outputs, states, scores, offsets, _ = work
    keys, values, scales, num_kv_heads, head_dim, padded_dim, _ = cache
    per_element = values_per_element(keys)
    num_queries, page_stride = count * group, num_kv_heads * PAGE_SIZE * padded_dim // per_element
    first, end = visible_range(tokens, count, block, window)
    if first >= end:
        return

    width, depth = (end + TILE_WIDTH - 1) // TILE_WIDTH * TILE_WIDTH, (head_dim + per_element - 1) // per_element
    for column in range(0, width, TILE_WIDTH):
        locate_keys(pages, page_stride, column, end, offsets)
        score_rows(0, num_queries, (scores + column, (queries, keys, values, offsets, depth, padded_dim)))
    if not is_null(scales):
        rescale(scores, num_queries, scales, pages, num_kv_heads * 2 * PAGE_SIZE, end)
    weigh_block(values, tokens, count, group, block, window, width, scores, states, outputs, padded_dim)
    if not is_null(scales):
        rescale(scores, num_queries, scales + PAGE_SIZE, pages, num_kv_heads * 2 * PAGE_SIZE, end)

    d = 0
    while d < padded_dim:
        ahead = keys + d * PAGE_SIZE // per_element  # Each pass fetches its part of every page.
        factors = (scores, ahead, values + d, pages, next_pages, page_stride, first, end, padded_dim)
        if d + TILE_WIDTH <= padded_dim:
            _add_values_rows(0, num_queries, (outputs + d, padded_dim, factors))
            d += TILE_WIDTH
        else:
            _add_values_one_vector(0, num_queries, (outputs + d, padded_dim, factors))
            d += LANES
    if end % per_element:
        last_row = values + (pages[end // PAGE_SIZE] * page_stride + end % PAGE_SIZE // 2 * padded_dim)
        _add_unpaired(scores + end // 2, num_queries, last_row, outputs, padded_dim)
