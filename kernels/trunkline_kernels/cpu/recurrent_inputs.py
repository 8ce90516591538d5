"""Finds, convolves and saves the inputs of a recurrent layer.

A sequence's inputs are in three places: this pass's in x, those to replay in `pending`, and the few before those in its
state's history. The history is a ring, with position p at index p % (conv_size - 1), so a decode writes one input.
"""

from typing import Any

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import floats_at, fma, load, prefetch, splat, store
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs
from trunkline_kernels.cpu.jit.vectors import load_up_to, store_up_to
from trunkline_kernels.cpu.rowwise import sigmoid_times

# The int64 words that describe a layer. Floats are float32 bits, and tensors are addresses.
KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, CONV_SIZE, DELTA_RULE, CHANNELS, INPUT_SIZE, MATRIX_SIZE = range(9)
CONV_WEIGHT, CONV_BIAS, RATES, STEP_BIAS, SKIP, MIN_STEP, MAX_STEP = range(9, 16)

_TOKENS_AHEAD = 4

Inputs = tuple[Any, ...]  # One sequence's (own inputs, pending, history, capacity, stored, start).


@helper
def continues(token: int, positions: Ints, rows: Ints, num_tokens: int) -> bool:
    """Whether a token is in the same sequence as the one before it."""
    return 0 < token < num_tokens and rows[token] == rows[token - 1] and positions[token] == positions[token - 1] + 1


@helper
def sequence_size(first: int, positions: Ints, rows: Ints, num_tokens: int) -> int:
    size = 1
    while continues(first + size, positions, rows, num_tokens):
        size += 1
    return size


@helper
def input_at(inputs: Inputs, spec: Longs, position: int) -> Floats:
    own, pending, history, capacity, stored, start = inputs
    if position >= start:
        return own + (position - start) * spec[INPUT_SIZE]
    if position >= stored:
        return pending + position % capacity * spec[INPUT_SIZE]
    return history + position % (spec[CONV_SIZE] - 1) * spec[CHANNELS]


@helper
def convolve(inputs: Inputs, spec: Longs, position: int, channel: int, count: int, out: Floats) -> None:
    """out = SiLU of the convolution of `count` channels at one position, padded with zeros to whole vectors."""
    conv_size, bias = spec[CONV_SIZE], floats_at(spec[CONV_BIAS]) + channel
    for i in range(0, count, LANES):
        store(out + i, load_up_to(bias + i, count - i, 0.0))
    for tap in range(max(0, conv_size - 1 - position), conv_size):
        source = input_at(inputs, spec, position - (conv_size - 1) + tap) + channel
        weight = floats_at(spec[CONV_WEIGHT]) + (tap * spec[CHANNELS] + channel)
        for i in range(0, count, LANES):
            factors = load_up_to(weight + i, count - i, 0.0), load_up_to(source + i, count - i, 0.0)
            store(out + i, fma(factors[0], factors[1], load(out + i)))
    # Tokens are too far apart for the hardware to see the pattern.
    ahead = input_at(inputs, spec, position + _TOKENS_AHEAD) + channel
    for i in range(0, count, LANES):
        prefetch(ahead + i)
        store(out + i, sigmoid_times(load(out + i), load(out + i)))


@helper
def copy(source: Floats, target: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store_up_to(target + i, count - i, load_up_to(source + i, count - i, 0.0))


@helper
def clear(target: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store_up_to(target + i, count - i, splat(0.0))


def save_inputs(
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
) -> None:
    """Bring the history up to `commit`, and leave the later inputs pending, for the sequences that begin in a task.

    This overwrites inputs that several tasks of `scan` read, so it is a call of its own, after that one.
    """
    channels, input_size, history_size = spec[CHANNELS], spec[INPUT_SIZE], spec[CONV_SIZE] - 1
    for token in range(task * tokens_per_task, min(num_tokens, (task + 1) * tokens_per_task)):
        if continues(token, positions, rows, num_tokens):
            continue
        row, start = rows[token], positions[token]
        stored, commit = state_positions[2 * row], state_positions[2 * row + 1]
        ring, history = pending + row * capacity * input_size, state + (row * state_stride + spec[MATRIX_SIZE])
        inputs = (x + token * input_size, ring, history, capacity, stored, start)
        if stored == 0:
            clear(history, history_size * channels)
        for position in range(max(stored, commit - history_size), commit):
            copy(input_at(inputs, spec, position), history + position % history_size * channels, channels)
        for position in range(max(start, commit), start + sequence_size(token, positions, rows, num_tokens)):
            copy(input_at(inputs, spec, position), ring + position % capacity * input_size, input_size)
