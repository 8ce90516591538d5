"""Paged causal attention, for prefill and decode alike, reading pages in place.

Keys are [pages, kv_heads, padded_dim, PAGE_SIZE], so that a vector holds one dimension of adjacent positions.
Values are [pages, kv_heads, PAGE_SIZE, padded_dim]: head_dim, padded to whole vectors. Both products are then
sums of outer products in a fixed order. The running softmax moves in blocks fixed by absolute position, and a
hidden position adds an exact zero, so a query's result does not depend on which queries share its task.
"""

import math

from trunkline_kernels.cpu.compiler import helper
from trunkline_kernels.cpu.host import LANES, NUM_REGISTERS
from trunkline_kernels.cpu.primitives import (
    add_outer,
    as_longs,
    float_from_bits,
    lane_numbers,
    load,
    load_row,
    load_scattered_row,
    load_tile,
    max_lanes,
    prefetch,
    splat,
    store,
    store_tile,
    sum_lanes,
    where_less,
)
from trunkline_kernels.cpu.types import Floats, Ints, Longs, Stored, Tile
from trunkline_kernels.cpu.vectors import exp, load_up_to, maximum, over_rows, store_up_to
from trunkline_kernels.operations import PAGE_SIZE

_BLOCK = 128
_TILE_ROWS = 6
_TILE_VECTORS = NUM_REGISTERS // 8
_TILE_WIDTH = _TILE_VECTORS * LANES
_QUERIES_PER_TASK = 96
_HIDDEN = -math.inf
_LOWEST = -1e30  # The first running maximum. Finite, so that a hidden block gives 0 and not NaN.
_OFFSET_FLOATS = 16


def padded_head_dim(head_dim: int) -> int:
    return -(-head_dim // LANES) * LANES


def tokens_per_task(group: int) -> int:
    return max(1, _QUERIES_PER_TASK // group)


def scratch_floats(group: int, head_dim: int) -> int:
    return _OFFSET_FLOATS + tokens_per_task(group) * group * (2 * padded_head_dim(head_dim) + _BLOCK + 2 * LANES)


@helper
def _score(
    sums: Tile,
    query: int,
    queries: Floats,
    keys: Stored,
    values: Stored,
    offsets: Longs,
    scores: Floats,
    head_dim: int,
    stride: int,
) -> None:
    """Multiply queries by the keys at `offsets`, and start fetching the values at the same places."""
    for d in range(head_dim):
        if query == 0:
            for vector in range(_TILE_VECTORS):
                prefetch(values + (offsets[vector] + d * PAGE_SIZE))
        key_row = load_scattered_row(sums, keys + d * PAGE_SIZE, offsets)
        sums = add_outer(sums, queries + (query * stride + d), stride, key_row)
    store_tile(sums, scores + query * _BLOCK, _BLOCK)


@helper
def _weigh(
    sums: Tile,
    query: int,
    weights: Floats,
    keys: Stored,
    values: Stored,
    pages: Ints,
    last_page: int,
    page_stride: int,
    first: int,
    end: int,
    outputs: Floats,
    stride: int,
) -> None:
    """Add weights[query, i] * value[i] to the outputs for positions first..end. Fetch the next block's keys."""
    sums = load_tile(sums, outputs + query * stride, stride)
    for index in range(first // PAGE_SIZE, (end + PAGE_SIZE - 1) // PAGE_SIZE):
        start = index * PAGE_SIZE
        page = values + pages[index] * page_stride
        next_keys = keys + pages[min(index + _BLOCK // PAGE_SIZE, last_page)] * page_stride
        for slot in range(max(first - start, 0), min(end - start, PAGE_SIZE)):
            prefetch(next_keys + slot * stride)
            prefetch(next_keys + (slot * stride + _TILE_WIDTH // 2))
            value_row = load_row(sums, page + slot * stride)
            sums = add_outer(sums, weights + (query * _BLOCK + start + slot), _BLOCK, value_row)
    store_tile(sums, outputs + query * stride, stride)


_score_rows = over_rows(_score, _TILE_ROWS, _TILE_VECTORS)
_weigh_rows = over_rows(_weigh, _TILE_ROWS, _TILE_VECTORS)
_weigh_narrow_rows = over_rows(_weigh, 2, 1)


@helper
def _soften(scores: Floats, width: int, first: int, end: int, state: Floats, output: Floats, padded_dim: int) -> None:
    """Turn one query's scores into weights, hiding all but first..end. state: its maximum, then its lane sums."""
    if first > 0 or end < width:
        for i in range(0, width, LANES):
            position = lane_numbers() + i
            visible = where_less(position, splat(end), load(scores + i), splat(_HIDDEN))
            store(scores + i, where_less(position, splat(first), splat(_HIDDEN), visible))
    highest = splat(state[0])
    for i in range(0, width, LANES):
        highest = maximum(highest, load(scores + i))
    peak = max_lanes(highest)
    total = load(state + LANES)
    if peak > state[0]:
        shrink = exp(splat(state[0] - peak))
        total = total * shrink
        for d in range(0, padded_dim, LANES):
            store(output + d, load(output + d) * shrink)
        state[0] = peak
    for i in range(0, width, LANES):
        weight = exp(load(scores + i) - peak)
        store(scores + i, weight)
        total = total + weight
    store(state + LANES, total)


def attend(
    task: int,
    scratch: Floats,
    qkv: Floats,
    positions: Ints,
    rows: Ints,
    page_table: Ints,
    table_width: int,
    keys: Stored,
    values: Stored,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    padded_dim: int,
    num_tokens: int,
    run_length: int,
    scale_bits: int,
    window: int,
    out: Floats,
) -> None:
    """out: [tokens, heads, head_dim]. A task is one KV head for a run of up to `run_length` tokens of a sequence.

    There is a task for every token, so that their number does not depend on what the batch holds. Those that do
    not begin a run return at once.
    """
    kv_head = task // num_tokens
    token = task % num_tokens
    row = rows[token]
    position = positions[token]
    if token > 0 and rows[token - 1] == row and position % run_length != 0:
        return
    count = 1
    while token + count < num_tokens and rows[token + count] == row and (position + count) % run_length != 0:
        count += 1

    group = num_heads // num_kv_heads
    num_queries = count * group
    offsets = as_longs(scratch)
    queries = scratch + _OFFSET_FLOATS
    outputs = queries + num_queries * padded_dim
    scores = outputs + num_queries * padded_dim
    states = scores + num_queries * _BLOCK
    scale = float_from_bits(scale_bits)
    for query in range(num_queries):
        head = (token + query // group) * (num_heads + 2 * num_kv_heads) + kv_head * group + query % group
        for d in range(0, head_dim, LANES):
            store(
                queries + (query * padded_dim + d), load_up_to(qkv + (head * head_dim + d), head_dim - d, 0.0) * scale
            )
            store(outputs + (query * padded_dim + d), splat(0.0))
        states[query * 2 * LANES] = _LOWEST
        store(states + (query * 2 + 1) * LANES, splat(0.0))

    head_keys = keys + kv_head * PAGE_SIZE * padded_dim
    head_values = values + kv_head * PAGE_SIZE * padded_dim
    page_stride = num_kv_heads * PAGE_SIZE * padded_dim
    oldest = max(0, position + 1 - window)
    for block in range(oldest // _BLOCK * _BLOCK, position + count, _BLOCK):
        pages = page_table + (row * table_width + block // PAGE_SIZE)
        first = max(oldest - block, 0)
        end = min(position + count - block, _BLOCK)
        width = (end + _TILE_WIDTH - 1) // _TILE_WIDTH * _TILE_WIDTH
        for column in range(0, width, _TILE_WIDTH):
            for vector in range(_TILE_VECTORS):
                # Past the end, read the last position's vector again: those scores are hidden.
                start = min(column + vector * LANES, (end - 1) // LANES * LANES)
                offsets[vector] = pages[start // PAGE_SIZE] * page_stride + start % PAGE_SIZE
            _score_rows(
                0, num_queries, (queries, head_keys, head_values, offsets, scores + column, head_dim, padded_dim)
            )
        for index in range(count):
            stop = position + index + 1 - block
            for query in range(index * group, (index + 1) * group):
                state = states + query * 2 * LANES
                _soften(
                    scores + query * _BLOCK, width, stop - window, stop, state, outputs + query * padded_dim, padded_dim
                )
        d = 0
        while d < padded_dim:
            source = (head_keys + d, head_values + d, pages, (position + count - 1 - block) // PAGE_SIZE, page_stride)
            arguments = (scores, *source, first, end, outputs + d, padded_dim)
            if d + _TILE_WIDTH <= padded_dim:
                _weigh_rows(0, num_queries, arguments)
                d += _TILE_WIDTH
            else:
                _weigh_narrow_rows(0, num_queries, arguments)
                d += LANES

    for query in range(num_queries):
        head = (token + query // group) * num_heads + kv_head * group + query % group
        total = sum_lanes(load(states + (query * 2 + 1) * LANES))
        for d in range(0, head_dim, LANES):
            store_up_to(out + (head * head_dim + d), head_dim - d, load(outputs + (query * padded_dim + d)) / total)
