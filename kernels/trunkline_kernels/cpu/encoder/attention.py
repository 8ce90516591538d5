"""Bidirectional attention over packed texts, in float32.

A task is one head of one block of tokens. For each text in the block, it copies the keys and values into panels, and
then takes TILE_ROWS queries at a time through two products and a softmax. Panels are counted from the start of the
text, and a masked key adds an exact zero, so a text's bits do not depend on where it lies in the batch.
"""

import math

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import is_null, load, max_lanes, splat, store, sum_lanes
from trunkline_kernels.cpu.jit.tiles import add_outer, load_panel_row, store_tile, zeros
from trunkline_kernels.cpu.jit.transposes import transpose_square
from trunkline_kernels.cpu.jit.types import Floats, Ints
from trunkline_kernels.cpu.jit.vectors import exp, load_up_to, maximum, store_up_to
from trunkline_kernels.cpu.products.linear import PANEL, TILE_ROWS
from trunkline_kernels.cpu.rowwise import rotate

BLOCK_TOKENS = 256


def scratch_floats(num_tokens: int, head_dim: int) -> int:
    span, padded_dim = (-(-size // PANEL) * PANEL for size in (num_tokens, head_dim))
    return 2 * span * padded_dim + TILE_ROWS * (span + LANES + padded_dim + PANEL + 1)


@helper
def _pack_keys(keys: Floats, stride: int, count: int, head_dim: int, panels: Floats) -> None:
    """panels: [count / PANEL, head_dim, PANEL], padded with zeros."""
    for first in range(0, (count + PANEL - 1) // PANEL * PANEL, LANES):
        source, target = keys + first * stride, panels + (first // PANEL * PANEL * head_dim + first % PANEL)
        transposed = head_dim // LANES * LANES if first + LANES <= count else 0
        for d in range(0, transposed, LANES):
            transpose_square(source + d, stride, target + d * PANEL, PANEL)
        for d in range(transposed, head_dim):
            store(target + d * PANEL, splat(0.0))
            for key in range(min(LANES, count - first)):
                target[d * PANEL + key] = source[key * stride + d]


@helper
def _pack_values(values: Floats, stride: int, count: int, head_dim: int, panels: Floats) -> None:
    """panels: [head_dim / PANEL, count, PANEL], padded with zeros."""
    for d in range(0, (head_dim + PANEL - 1) // PANEL * PANEL, LANES):
        target = panels + (d // PANEL * count * PANEL + d % PANEL)
        for key in range(count):
            store(target + key * PANEL, load_up_to(values + (key * stride + d), head_dim - d, 0.0))


@helper
def _multiply(rows: Floats, stride: int, panel: Floats, depth: int, out: Floats, out_stride: int) -> None:
    """out [TILE_ROWS, PANEL] = rows [TILE_ROWS, depth] @ panel [depth, PANEL]"""
    sums = zeros(TILE_ROWS, 2)
    for k in range(depth):
        sums = add_outer(sums, rows + k, stride, load_panel_row(panel + k * PANEL))
    store_tile(sums, out, out_stride)


@helper
def _add_bias(scores: Floats, bias: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store_up_to(
            scores + i, count - i, load_up_to(scores + i, count - i, 0.0) + load_up_to(bias + i, count - i, 0.0)
        )


@helper
def _softmax(scores: Floats, count: int, low: int, high: int) -> float:
    """Turn scores[low:high] into weights, and the rest of scores[:count] into zeros. Returns 1 / their sum."""
    padded = (count + LANES - 1) // LANES * LANES
    for i in range(low):
        scores[i] = -math.inf
    for i in range(high, padded):
        scores[i] = -math.inf
    largest, total = splat(-math.inf), splat(0.0)
    for i in range(0, padded, LANES):
        largest = maximum(largest, load(scores + i))
    peak = splat(max_lanes(largest))
    for i in range(0, padded, LANES):
        weights = exp(load(scores + i) - peak)
        store(scores + i, weights)
        total = total + weights
    inverse: float = 1 / sum_lanes(total)
    return inverse


@helper
def _attend_text(
    head: Floats,
    out: Floats,
    first_query: int,
    end_query: int,
    length: int,
    width: int,
    head_dim: int,
    reach: int,
    bias: Floats,
    has_bias: bool,
    scratch: Floats,
) -> None:
    """`head` and `out` point at one head of the text's first token, and `bias` at the middle of that head's row."""
    stride, padded_dim, scale = 3 * width, (head_dim + PANEL - 1) // PANEL * PANEL, 1 / math.sqrt(head_dim)
    base = max(0, first_query - reach) // PANEL * PANEL
    count = min(length, end_query + reach) - base
    span = (count + PANEL - 1) // PANEL * PANEL
    pitch = span + LANES  # Keeps the rows of scores in different cache sets.
    keys, values, scores = scratch, scratch + span * padded_dim, scratch + 2 * span * padded_dim
    queries = scores + TILE_ROWS * pitch
    sums = queries + TILE_ROWS * padded_dim
    inverses = sums + TILE_ROWS * PANEL
    _pack_keys(head + (base * stride + width), stride, count, head_dim, keys)
    _pack_values(head + (base * stride + 2 * width), stride, count, head_dim, values)

    for top in range(first_query, end_query, TILE_ROWS):
        height = min(TILE_ROWS, end_query - top)
        first = max(0, top - reach) // PANEL * PANEL
        seen = min(length, top + height + reach) - first
        for row in range(TILE_ROWS):  # A short tile repeats its last query.
            query = head + (top + min(row, height - 1)) * stride
            for d in range(0, head_dim, LANES):
                store(queries + (row * padded_dim + d), load_up_to(query + d, head_dim - d, 0.0) * scale)
        for key in range(0, seen, PANEL):
            _multiply(queries, padded_dim, keys + (first - base + key) * head_dim, head_dim, scores + key, pitch)
        for row in range(height):
            own = top + row - first
            if has_bias:
                _add_bias(scores + row * pitch, bias + -own, seen)
            inverses[row] = _softmax(scores + row * pitch, seen, max(0, own - reach), min(seen, own + reach + 1))
        for d in range(0, head_dim, PANEL):
            _multiply(scores, pitch, values + (d * count + (first - base) * PANEL), seen, sums, PANEL)
            for row in range(height):
                for i in range(0, PANEL, LANES):
                    value = load(sums + (row * PANEL + i)) * inverses[row]
                    store_up_to(out + ((top + row) * width + d + i), head_dim - d - i, value)


def attend_bidirectional(
    task: int,
    scratch: Floats,
    qkv: Floats,
    starts: Ints,
    ends: Ints,
    out: Floats,
    num_tokens: int,
    num_heads: int,
    head_dim: int,
    reach: int,
    bias: Floats,
    bias_columns: int,
) -> None:
    """qkv: [tokens, 3, heads, head_dim]. out: [tokens, heads, head_dim]. bias: [heads, bias_columns], or null."""
    head, token, width = task % num_heads, task // num_heads * BLOCK_TOKENS, num_heads * head_dim
    block_end = min(num_tokens, token + BLOCK_TOKENS)
    while token < block_end:
        start, end = starts[token], ends[token]
        _attend_text(
            qkv + (3 * start * width + head * head_dim),
            out + (start * width + head * head_dim),
            token - start,
            min(end, block_end) - start,
            end - start,
            width,
            head_dim,
            reach,
            bias + (head * bias_columns + bias_columns // 2),
            not is_null(bias),
            scratch,
        )
        token = end


def rotate_heads(
    task: int, scratch: Floats, qkv: Floats, starts: Ints, table: Floats, num_heads: int, head_dim: int
) -> None:
    """Apply RoPE to one token's queries and keys."""
    for index in range(2 * num_heads):
        head = qkv + (3 * task * num_heads + index) * head_dim
        rotate(head, table + (task - starts[task]) * head_dim, head, head_dim // 2)
