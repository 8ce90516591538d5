"""Bidirectional flash attention over packed texts, on tensor cores.

A block is one head of BLOCK_ROWS consecutive tokens, which may belong to several texts. It passes over every key that
any of them sees, and each row masks the keys of other texts and those beyond its reach. So the grid depends only on
the number of tokens, and a CUDA graph stays valid for any lengths.

Shared memory holds the queries, and two stages of keys and values: one is multiplied while the other is loaded. Each
warp computes 16 rows, and a lane holds parts of two of them, in the layout that `ptx.multiply` describes.
"""

import math

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.primitives import (
    VECTOR,
    WARP,
    Constant,
    Floats,
    Halves,
    Ints,
    Registers,
    advance,
    divide,
    f32,
    i32,
)
from trunkline_kernels.cuda.jit.reductions import lanes_max, lanes_sum

BLOCK_ROWS = 64
THREADS = BLOCK_ROWS // 16 * WARP
MAX_HEAD_DIM = 128
_TILE_KEYS = 32
_NUM_SCORES, _MAX_SUMS = _TILE_KEYS // 2, MAX_HEAD_DIM // 2  # For each lane.
_ROW_PADDING = 16  # In bytes. It spreads the rows of a matrix over the banks of shared memory.
_LOWEST = -1e30  # It is finite, so that a row whose keys are all masked so far does not compute inf - inf.
_LOG2_E = math.log2(math.e)


def shared_bytes(head_dim: int) -> int:
    return (BLOCK_ROWS + 4 * _TILE_KEYS) * (2 * head_dim + _ROW_PADDING)


@helper
def _fetch(target: int, head: Halves, stride: int, first: int, end: int, num_rows: int, head_dim: int) -> None:
    """Start copying one head of `num_rows` tokens from `first`. Those from `end` on become zeros."""
    vectors = head_dim // VECTOR
    for step in range((num_rows * vectors + THREADS - 1) // THREADS):
        index = i32(ptx.thread_index() + step * THREADS)
        row = divide(index, vectors)
        column, token = i32((index - row * vectors) * VECTOR), i32(first + row)
        if row < num_rows:
            address = target + row * (2 * head_dim + _ROW_PADDING) + 2 * column
            ptx.copy_async(address, head, min(token, i32(end - 1)) * stride + column, token < end)


@helper
def _fetch_stage(stage: int, head: Halves, width: int, first: int, end: int, head_dim: int) -> None:
    values = stage + _TILE_KEYS * (2 * head_dim + _ROW_PADDING)
    _fetch(stage, advance(head, width), 3 * width, first, end, _TILE_KEYS, head_dim)
    _fetch(values, advance(head, 2 * width), 3 * width, first, end, _TILE_KEYS, head_dim)


@helper
def _score(like: Halves, stage: int, scores: Registers, head_dim: int) -> None:
    lane, pitch = ptx.thread_index() & (WARP - 1), 2 * head_dim + _ROW_PADDING
    queries = i32(ptx.shared_memory() + ((ptx.thread_index() >> 5) * 16 + (lane & 15)) * pitch + (lane & 16))
    keys = i32(stage + ((lane & 7) + (lane >> 4) * 8) * pitch + (lane & 8) * 2)
    for i in range(_NUM_SCORES):
        scores[i] = f32(0)
    for depth in range(head_dim // 16):
        left = ptx.load_matrices(queries + depth * 32)
        for part in range(_TILE_KEYS // 16):
            right = ptx.load_matrices(keys + part * 16 * pitch + depth * 32)
            ptx.multiply(like, left, right, advance(scores, 8 * part))


@helper
def _adjust(
    scores: Registers, half: int, first: int, low: int, high: int, scale: float, bias: Floats, bias_index: int
) -> None:
    """Scale one row's scores to base 2, add bias[bias_index + key], and mask the keys outside low..high."""
    for i in range(_TILE_KEYS // 4):
        key, at = i32(first + 2 * (ptx.thread_index() & 3) + (i >> 1) * 8 + (i & 1)), (i >> 1) * 4 + 2 * half + (i & 1)
        is_seen, score = (key >= low) & (key < high), scores[at] * scale
        if is_seen & ptx.is_given(bias):
            score += bias[bias_index + key] * f32(_LOG2_E)
        scores[at] = score if is_seen else f32(-math.inf)


@helper
def _weigh(scores: Registers, half: int, peaks: Registers, totals: Registers, sums: Registers, head_dim: int) -> None:
    """One row's step of the online softmax: its scores become weights, and its sums move to the new maximum."""
    peak = peaks[half]
    for part in range(_TILE_KEYS // 8):
        peak = max(peak, max(scores[4 * part + 2 * half], scores[4 * part + 2 * half + 1]))
    peak = lanes_max(peak, 4)
    shrink, total = ptx.exp2(peaks[half] - peak), f32(0)
    for i in range(_TILE_KEYS // 4):
        at = (i >> 1) * 4 + 2 * half + (i & 1)
        scores[at] = ptx.exp2(scores[at] - peak)
        total += scores[at]
    peaks[half], totals[half] = peak, totals[half] * shrink + total
    for i in range(head_dim // 4):
        sums[(i >> 1) * 4 + 2 * half + (i & 1)] *= shrink


@helper
def _add_values(like: Halves, stage: int, weights: Registers, sums: Registers, head_dim: int) -> None:
    lane, pitch = ptx.thread_index() & (WARP - 1), 2 * head_dim + _ROW_PADDING
    values = i32(stage + (_TILE_KEYS + (lane & 15)) * pitch + (lane & 16))
    for part in range(_TILE_KEYS // 16):
        left = ptx.pack_fragment(like, advance(weights, 8 * part))
        for depth in range(head_dim // 16):
            right = ptx.load_matrices_transposed(values + part * 16 * pitch + depth * 32)
            ptx.multiply(like, left, right, advance(sums, 8 * depth))


@helper
def _seen_keys(starts: Ints, ends: Ints, token: int, reach: int) -> tuple[int, int]:
    return max(starts[token], i32(token - reach)), min(ends[token], i32(token + reach + 1))


def attend_bidirectional(
    qkv: Halves,
    starts: Ints,
    ends: Ints,
    out: Halves,
    num_tokens: int,
    width: int,
    scale: float,
    reach: int,
    bias: Floats,
    bias_columns: int,
    head_dim: Constant,
) -> None:
    """The grid is (blocks of tokens, heads). `scale` includes log2(e).

    qkv: [tokens, 3, width]. out: [tokens, width]. bias: [heads, bias_columns], or null.
    """
    scores, sums = ptx.registers(_NUM_SCORES), ptx.registers(_MAX_SUMS)
    peaks, totals = ptx.registers(2), ptx.registers(2)
    for i in range(head_dim // 2):
        sums[i] = f32(0)
    for half in range(2):
        peaks[half], totals[half] = f32(_LOWEST), f32(0)
    top, last, head = i32(ptx.block_x() * BLOCK_ROWS), i32(num_tokens - 1), advance(qkv, ptx.block_y() * head_dim)
    own = i32(top + (ptx.thread_index() >> 5) * 16 + ((ptx.thread_index() & (WARP - 1)) >> 2))
    tokens = min(own, last), min(i32(own + 8), last)  # Rows past the end repeat the last token's bounds.
    bounds = _seen_keys(starts, ends, tokens[0], reach), _seen_keys(starts, ends, tokens[1], reach)
    first = _seen_keys(starts, ends, top, reach)[0]
    end = _seen_keys(starts, ends, min(i32(top + BLOCK_ROWS - 1), last), reach)[1]
    middle = i32(ptx.block_y() * bias_columns + (bias_columns >> 1))
    pitch = 2 * head_dim + _ROW_PADDING
    stage = i32(ptx.shared_memory() + BLOCK_ROWS * pitch)
    other = i32(stage + 2 * _TILE_KEYS * pitch)

    _fetch(ptx.shared_memory(), head, 3 * width, top, num_tokens, BLOCK_ROWS, head_dim)
    _fetch_stage(stage, head, width, first, end, head_dim)
    while first < end:
        following = i32(first + _TILE_KEYS)
        ptx.wait_for_copies()
        ptx.barrier()  # This stage has arrived, and every warp has finished with the other.
        if following < end:
            _fetch_stage(other, head, width, following, end, head_dim)
        _score(qkv, stage, scores, head_dim)
        _adjust(scores, 0, first, bounds[0][0], bounds[0][1], scale, bias, i32(middle - tokens[0]))
        _adjust(scores, 1, first, bounds[1][0], bounds[1][1], scale, bias, i32(middle - tokens[1]))
        _weigh(scores, 0, peaks, totals, sums, head_dim)
        _weigh(scores, 1, peaks, totals, sums, head_dim)
        _add_values(qkv, stage, scores, sums, head_dim)
        stage, other, first = other, stage, following

    inverses = ptx.reciprocal(lanes_sum(totals[0], 4)), ptx.reciprocal(lanes_sum(totals[1], 4))
    corner = advance(out, own * width + ptx.block_y() * head_dim + 2 * (ptx.thread_index() & 3))
    if own <= last:
        _store(corner, sums, inverses[0], head_dim)
    if own + 8 <= last:
        _store(advance(corner, 8 * width), advance(sums, 2), inverses[1], head_dim)


@helper
def _store(out: Halves, sums: Registers, inverse: float, head_dim: int) -> None:
    for i in range(head_dim // 8):
        ptx.store_pair(out, 8 * i, sums[4 * i] * inverse, sums[4 * i + 1] * inverse)
