"""The steps of flash attention on one tile of keys and values, which prefill and decode share.

A query row is one (token, head) pair. The query heads of one KV head are adjacent rows, so they share each pass over
its pages at any GQA ratio. A warp computes one or two bands of 16 rows. With two, each key and value that it loads from
shared memory is used twice. Above a head size of 256, a band's outputs do not fit in one warp's registers, so two warps
share it: both compute all the scores, and each computes half of the output columns.

Each lane holds parts of two rows of each band, `lane // 4` and `lane // 4 + 8`, in the layout that `ptx.multiply`
describes. A row's arithmetic depends only on its own query and on the tiles, never on its place in the block, and a
tile that is masked for a row leaves it exactly as it was. Batch invariance rests on both.
"""

import math

from trunkline_kernels.cuda.attention import plan
from trunkline_kernels.cuda.attention.tiles import PADDING, row_pitch, tile_rows
from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.floats import fma
from trunkline_kernels.cuda.jit.primitives import WARP, Halves, Ints, Registers, advance, divide, f32, i32
from trunkline_kernels.cuda.jit.reductions import lanes_max

BAND = 16
_MAX_COLUMNS = 256  # The most output columns that one warp computes.
MAX_SUMS, MAX_SCORES, MAX_LANE_ROWS = _MAX_COLUMNS // 2, 64, 4  # In one lane.
INITIAL_MAX = -1e30  # It is finite so that a fully masked row does not compute inf - inf.

Layout = tuple[int, int, int, int]  # head_dim, value_dim, warp_rows, tile_keys
Reach = tuple[int, Ints, Ints]  # The window, the batch's lookahead or null, and the task.


def shared_bytes(head_dim: int, value_dim: int, block_rows: int, tile_keys: int) -> int:
    return (block_rows + (2 if value_dim < head_dim else 4) * tile_keys) * (2 * head_dim + PADDING)


def count_warps(value_dim: int, block_rows: int, warp_rows: int) -> int:
    return block_rows // warp_rows * (1 if value_dim <= _MAX_COLUMNS else 2)


@helper
def warp_columns(value_dim: int) -> int:
    """Return the number of output columns that a warp computes, which is a multiple of 16."""
    return value_dim if value_dim <= _MAX_COLUMNS else (value_dim + 16) // 32 * 16


@helper
def first_column(value_dim: int) -> int:
    return i32(((ptx.thread_index() >> 5) & 1) * (value_dim - warp_columns(value_dim)))


@helper
def owns_columns(eighth: int, value_dim: int) -> bool:
    """Whether this warp stores its columns from 8 * `eighth`. Where two warps' columns overlap, the first does."""
    overlap = 0 if value_dim <= _MAX_COLUMNS else 2 * warp_columns(value_dim) - value_dim
    return 8 * eighth >= overlap or first_column(value_dim) == 0


@helper
def first_warp_row(value_dim: int, warp_rows: int) -> int:
    return i32(divide(ptx.thread_index(), WARP if value_dim <= _MAX_COLUMNS else 2 * WARP) * warp_rows)


@helper
def own_row(index: int, value_dim: int, warp_rows: int) -> int:
    """Return the place in the block of one of this lane's rows."""
    return i32(first_warp_row(value_dim, warp_rows) + ((ptx.thread_index() & (WARP - 1)) >> 2) + 8 * index)


@helper
def row_sums(sums: Registers, index: int, value_dim: int) -> Registers:
    """Return one of this lane's rows of `sums`. Its elements 4i and 4i + 1 are among the warp's columns from 8i."""
    return advance(sums, (index >> 1) * (warp_columns(value_dim) // 2) + 2 * (index & 1))


@helper
def _row_scores(scores: Registers, index: int, tile_keys: int) -> Registers:
    return advance(scores, (index >> 1) * (tile_keys // 2) + 2 * (index & 1))


@helper
def reset_statistics(highest: Registers, totals: Registers) -> None:
    for i in range(MAX_LANE_ROWS):
        highest[i], totals[i] = f32(INITIAL_MAX), f32(0)


@helper
def reset_sums(sums: Registers, layout: Layout) -> None:
    _, value_dim, warp_rows, _ = layout
    for i in range(warp_rows * warp_columns(value_dim) // WARP):
        sums[i] = f32(0)


@helper
def score(like: Halves, tile: int, scores: Registers, layout: Layout) -> None:
    """scores = queries @ keys.T"""
    head_dim, value_dim, warp_rows, tile_keys = layout
    lane, pitch = ptx.thread_index() & (WARP - 1), row_pitch(head_dim)
    own_queries = i32(ptx.shared_memory() + (first_warp_row(value_dim, warp_rows) + (lane & 15)) * pitch + (lane & 16))
    own_keys = i32(tile + ((lane & 7) + (lane >> 4) * 8) * pitch + (lane & 8) * 2)
    for i in range(warp_rows * tile_keys // WARP):
        scores[i] = f32(0)
    for depth in range(head_dim // 16):
        upper = ptx.load_matrices(own_queries + depth * 32)
        lower = ptx.load_matrices(own_queries + BAND * pitch + depth * 32) if warp_rows > BAND else upper
        for part in range(tile_keys // 16):
            keys = ptx.load_matrices(own_keys + part * 16 * pitch + depth * 32)
            ptx.multiply(like, upper, keys, advance(scores, 8 * part))
            if warp_rows > BAND:
                ptx.multiply(like, lower, keys, advance(scores, tile_keys // 2 + 8 * part))


@helper
def mask(scores: Registers, distance: int, first_row: int, group: int, reach: Reach, layout: Layout) -> None:
    """Apply the causal and sliding-window masks. `distance` is the position of row 0 minus the tile's first."""
    (_, value_dim, warp_rows, tile_keys), (window, lookahead, task) = layout, reach
    for index in range(warp_rows // 8):
        row = i32(first_row + own_row(index, value_dim, warp_rows))
        token, nearest = divide(row, group), i32(0)
        if ptx.is_given(lookahead) and row < task[plan.NUM_ROWS]:
            nearest = i32(-lookahead[task[plan.FIRST_TOKEN] + token])
        own, own_distance = _row_scores(scores, index, tile_keys), i32(distance + token - 2 * (ptx.thread_index() & 3))
        for i in range(tile_keys // 4):
            behind = i32(own_distance - (i >> 1) * 8 - (i & 1))
            if (behind < nearest) | (behind >= window):
                own[(i >> 1) * 4 + (i & 1)] = f32(-math.inf)


@helper
def online_softmax(
    scores: Registers, sums: Registers, highest: Registers, totals: Registers, scale: float, layout: Layout
) -> None:
    """Replace scores with exp2(score * scale - running max), and rescale the earlier sums to the new maximum."""
    _, value_dim, warp_rows, tile_keys = layout
    for index in range(warp_rows // 8):
        own, own_sums, best = _row_scores(scores, index, tile_keys), row_sums(sums, index, value_dim), f32(-math.inf)
        for i in range(tile_keys // 4):
            best = max(best, own[(i >> 1) * 4 + (i & 1)])
        new_max = max(highest[index], ptx.multiply_exactly(lanes_max(best, 4), scale))
        rescale = ptx.exp2(highest[index] - new_max)
        highest[index], totals[index] = new_max, ptx.multiply_exactly(totals[index], rescale)
        for i in range(tile_keys // 4):
            at = (i >> 1) * 4 + (i & 1)
            own[at] = ptx.exp2(fma(own[at], scale, -new_max))
            totals[index] += own[at]
        for i in range(warp_columns(value_dim) // 8):
            own_sums[4 * i] *= rescale
            own_sums[4 * i + 1] *= rescale


@helper
def accumulate(like: Halves, tile: int, weights: Registers, sums: Registers, layout: Layout) -> None:
    """sums += weights @ values"""
    head_dim, value_dim, warp_rows, tile_keys = layout
    lane, pitch, columns = ptx.thread_index() & (WARP - 1), row_pitch(head_dim), warp_columns(value_dim)
    first_row = tile_rows(head_dim, value_dim, tile_keys) - tile_keys
    own_values = i32(tile + (first_row + (lane & 15)) * pitch + (lane & 16) + 2 * first_column(value_dim))
    for part in range(tile_keys // 16):
        upper = ptx.pack_fragment(like, advance(weights, 8 * part))
        lower = ptx.pack_fragment(like, advance(weights, tile_keys // 2 + 8 * part)) if warp_rows > BAND else upper
        for depth in range(columns // 16):
            values = ptx.load_matrices_transposed(own_values + part * 16 * pitch + depth * 32)
            ptx.multiply(like, upper, values, advance(sums, 8 * depth))
            if warp_rows > BAND:
                ptx.multiply(like, lower, values, advance(sums, columns // 2 + 8 * depth))
