"""The recurrence of gated DeltaNet and Mamba-2, one token at a time. The package's recurrent.py has the formulas.

A head's matrix is stored as strips of value columns, each [key_dim, STRIP]. The last may be narrower. Columns do not
affect one another, so a strip stays in L1 for all of a sequence's tokens, and is read from memory and written once.
Every token goes through the same operations in the same order, wherever a pass begins or ends.
"""

import math

from trunkline_kernels.cpu import recurrent_inputs as word
from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES, LINE_FLOATS
from trunkline_kernels.cpu.jit.primitives import (
    float_from_bits,
    floats_at,
    fma,
    is_null,
    load,
    prefetch,
    splat,
    store,
    sum_lanes,
)
from trunkline_kernels.cpu.jit.tiles import add_outer, load_tile, scale_tile, store_tile, zeros
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs, Tile
from trunkline_kernels.cpu.recurrent_inputs import (
    Inputs,
    clear,
    continues,
    convolve,
    copy,
    input_at,
    sequence_size,
)
from trunkline_kernels.recurrent import L2_EPS, RecurrentShape

STRIP = 2 * LINE_FLOATS
_VECTORS = STRIP // LANES
_DECAY, _MINUS_DECAY, _GAIN, _GATE_FLOATS = range(4)


def scratch_floats(shape: RecurrentShape, max_tokens: int) -> int:
    """Two strips and one row of a strip, and then each token's query, key, values and gates."""
    key_floats, value_floats = (-(-size // STRIP) * STRIP for size in (shape.key_dim, shape.value_dim))
    return (2 * shape.key_dim + 1) * STRIP + max_tokens * (2 * key_floats + value_floats + _GATE_FLOATS)


@helper
def _padded(size: int) -> int:
    return (size + STRIP - 1) // STRIP * STRIP


@helper
def _normalize(x: Floats, count: int, divisor: int) -> None:
    """x /= sqrt((its sum of squares + L2_EPS) * divisor)"""
    squares = splat(0.0)
    for i in range(0, count, LANES):
        squares = fma(load(x + i), load(x + i), squares)
    scale = 1 / math.sqrt((sum_lanes(squares) + L2_EPS) * divisor)
    for i in range(0, count, LANES):
        store(x + i, load(x + i) * scale)


@helper
def _prepare_keys(inputs: Inputs, spec: Longs, key_head: int, stored: int, end: int, out: Floats) -> None:
    """out: [tokens, 2, padded key_dim], each token's query and key."""
    key_dim = spec[word.KEY_DIM]
    for index in range(2 * (end - stored)):
        is_key, target = index % 2, out + index * _padded(key_dim)
        channel = (is_key * spec[word.KEY_HEADS] + key_head) * key_dim
        convolve(inputs, spec, stored + index // 2, channel, key_dim, target)
        if spec[word.DELTA_RULE]:
            _normalize(target, key_dim, 1 if is_key else key_dim)


@helper
def _prepare_head(inputs: Inputs, spec: Longs, head: int, stored: int, end: int, values: Floats, gates: Floats) -> None:
    """values: [tokens, padded value_dim]. gates: [tokens, _GATE_FLOATS]."""
    value_dim, channel = spec[word.VALUE_DIM], 2 * spec[word.KEY_HEADS] * spec[word.KEY_DIM]
    low, high = float_from_bits(spec[word.MIN_STEP]), float_from_bits(spec[word.MAX_STEP])
    for token in range(end - stored):
        target = values + token * _padded(value_dim)
        clear(target + value_dim, _padded(value_dim) - value_dim)
        convolve(inputs, spec, stored + token, channel + head * value_dim, value_dim, target)
        raw, own = input_at(inputs, spec, stored + token) + (spec[word.CHANNELS] + head), gates + token * _GATE_FLOATS
        step = 1.0 * raw[0] + floats_at(spec[word.STEP_BIAS])[head]  # In float64, where 1 + exp(step) keeps its digits.
        step = step if step > 20 else math.log(1 + math.exp(step))
        step = low if step < low else high if step > high else step
        exponent = -floats_at(spec[word.RATES])[head] * step
        own[_DECAY] = 0.0 if exponent < -60 else math.exp(exponent)  # Subnormal products would be slow.
        own[_MINUS_DECAY] = -own[_DECAY]
        own[_GAIN] = 1 / (1 + math.exp(-raw[spec[word.VALUE_HEADS]])) if spec[word.DELTA_RULE] else step


@helper
def _recall(strip: Floats, key: Floats, key_dim: int, ahead: Floats) -> Tile:
    """Return key @ strip, and prefetch half a strip."""
    recalled = zeros(1, _VECTORS)
    for i in range(key_dim):
        prefetch(ahead + i * LINE_FLOATS)
        recalled = add_outer(recalled, key + i, 0, load_tile(recalled, strip + i * STRIP, 0))
    return recalled


@helper
def _step(
    strips: tuple[Floats, Floats],
    vectors: tuple[Floats, Floats, Floats],
    key_dim: int,
    decay: float,
    update: Tile,
    recalls: bool,
    ahead: Floats,
    lines: int,
) -> tuple[Tile, Tile]:
    """target = decay * source + outer(key, update). Return query @ target, and next_key @ target if it `recalls`.

    Each row prefetches `lines` lines. That and `recalls` are constants, so that each use gets a loop without branches.
    """
    (source, target), (query, key, next_key) = strips, vectors
    result, recalled = zeros(1, _VECTORS), zeros(1, _VECTORS)
    for i in range(key_dim):
        for line in range(lines):
            prefetch(ahead + (i * lines + line) * LINE_FLOATS)
        row = add_outer(scale_tile(load_tile(update, source + i * STRIP, 0), decay), key + i, 0, update)
        store_tile(row, target + i * STRIP, 0)
        result = add_outer(result, query + i, 0, row)
        if recalls:
            recalled = add_outer(recalled, next_key + i, 0, row)
    return result, recalled


@helper
def _scan_strip(
    strip: Floats,
    spec: Longs,
    prepared: tuple[Floats, Floats, Floats, Floats],
    counts: tuple[int, int, int],
    scratch: Floats,
    out: Floats,
    width: int,
    ahead: Floats,
) -> None:
    """Take a strip through a sequence's tokens. Those that are not committed go on in a copy, in `scratch`."""
    (keys, values, gates, skip), (num_replayed, num_committed, count) = prepared, counts
    key_dim, value_dim, delta_rule = spec[word.KEY_DIM], spec[word.VALUE_DIM], spec[word.DELTA_RULE] != 0
    key_floats, source, recalled = _padded(key_dim), strip, zeros(1, _VECTORS)
    if delta_rule:
        recalled = _recall(strip, keys + key_floats, key_dim, ahead)
    for token in range(count):
        query, own = keys + 2 * token * key_floats, gates + token * _GATE_FLOATS
        value = load_tile(recalled, values + token * _padded(value_dim), 0)
        update = scale_tile(add_outer(value, own + _MINUS_DECAY, 0, recalled) if delta_rule else value, own[_GAIN])
        target = strip if token < num_committed else scratch
        output = out + max(0, token - num_replayed) * spec[word.VALUE_HEADS] * value_dim
        prefetch(output)
        prefetch(output + LINE_FLOATS)
        operands = (source, target), (query, query + key_floats, query + 3 * key_floats), key_dim, own[_DECAY], update
        if token + 1 < count and delta_rule:
            result, recalled = _step(*operands, True, ahead, 0)
        elif token + 1 < count:
            result, _ = _step(*operands, False, ahead, 0)
        elif delta_rule:
            result, _ = _step(*operands, False, ahead + key_dim * LINE_FLOATS, 1)
        else:
            result, _ = _step(*operands, False, ahead, 2)
        source = target
        if token >= num_replayed:
            if not is_null(skip):
                result = add_outer(result, skip, 0, value)
            store_tile(result, scratch + key_dim * STRIP, 0)
            copy(scratch + key_dim * STRIP, output, width)


@helper
def _scan_head(
    matrix: Floats,
    spec: Longs,
    prepared: tuple[Floats, Floats, Floats, Floats],
    counts: tuple[int, int, int],
    scratch: Floats,
    out: Floats,
    following: Floats,
) -> None:
    """`following` is the matrix that this thread will probably read next."""
    keys, values, gates, skip = prepared
    key_dim, value_dim = spec[word.KEY_DIM], spec[word.VALUE_DIM]
    for column in range(0, value_dim, STRIP):
        strip, width = matrix + column * key_dim, min(STRIP, value_dim - column)
        ahead = strip + STRIP * key_dim if column + STRIP < value_dim else following
        if width < STRIP:  # A narrow strip is widened with zeros.
            clear(scratch, key_dim * STRIP)
            for i in range(key_dim):
                copy(strip + i * width, scratch + i * STRIP, width)
        wide, own = strip if width == STRIP else scratch, (keys, values + column, gates, skip)
        _scan_strip(wide, spec, own, counts, scratch + key_dim * STRIP, out + column, width, ahead)
        if width < STRIP:
            for i in range(key_dim):
                copy(scratch + i * STRIP, strip + i * width, width)


def scan(
    task: int,
    scratch: Floats,
    x: Floats,
    positions: Ints,
    rows: Ints,
    state_positions: Ints,
    state: Floats,
    state_stride: int,
    pending: Floats,
    capacity: int,
    spec: Longs,
    num_tokens: int,
    tokens_per_task: int,
    heads_per_task: int,
    out: Floats,
) -> None:
    """out: [tokens, value heads, value_dim]. It leaves the matrices at `commit`.

    A task is some value heads of one key head, for the sequences that begin in a range of tokens. So the number of
    tasks does not depend on what the batch holds.
    """
    num_heads, key_dim, value_dim = spec[word.VALUE_HEADS], spec[word.KEY_DIM], spec[word.VALUE_DIM]
    input_size, head_size = spec[word.INPUT_SIZE], key_dim * value_dim
    num_ranges = (num_tokens + tokens_per_task - 1) // tokens_per_task
    first_head, first_token = task // num_ranges * heads_per_task, task % num_ranges * tokens_per_task
    end_head = first_head + heads_per_task
    for token in range(first_token, min(num_tokens, first_token + tokens_per_task)):
        if continues(token, positions, rows, num_tokens):
            continue
        row, start, size = rows[token], positions[token], sequence_size(token, positions, rows, num_tokens)
        stored, commit, end = state_positions[2 * row], state_positions[2 * row + 1], start + size
        matrices, ring = state + row * state_stride, pending + row * capacity * input_size
        inputs = (x + token * input_size, ring, matrices + spec[word.MATRIX_SIZE], capacity, stored, start)
        keys = scratch + (2 * key_dim + 1) * STRIP
        values = keys + (end - stored) * 2 * _padded(key_dim)
        gates = values + (end - stored) * _padded(value_dim)
        next_token, next_head = (token + size, first_head) if token + size < num_tokens else (0, end_head)
        next_task = state + (rows[next_token] * state_stride + next_head * head_size)

        _prepare_keys(inputs, spec, first_head * spec[word.KEY_HEADS] // num_heads, stored, end, keys)
        for head in range(first_head, end_head):
            _prepare_head(inputs, spec, head, stored, end, values, gates)
            matrix, skip = matrices + head * head_size, floats_at(spec[word.SKIP])
            if stored == 0:
                clear(matrix, head_size)
            prepared = keys, values, gates, skip if is_null(skip) else skip + head
            counts = start - stored, commit - stored, end - stored
            following = matrix + head_size if head + 1 < end_head else next_task
            _scan_head(matrix, spec, prepared, counts, scratch, out + (token * num_heads + head) * value_dim, following)
