"""Sampling without sorting the vocabulary. Each block is one row of logits.

A token's weight is its unnormalized probability, exp((logit - max logit) / temperature), so the best token has 1.
"""

import math

import numpy as np

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.primitives import Floats, Ints, Longs, Registers, advance, f32, i32
from trunkline_kernels.cuda.jit.reductions import block_max, block_sum
from trunkline_kernels.operands import INVALID_TOKEN, NOISE_MULTIPLIERS, NOISE_STRIDE

MAX_VOCAB_SIZE = 1 << 24  # Token ids and counts are reduced as float32.
LOADS = 8  # The loads that each thread keeps in flight.
_STRIDE = np.uint64(NOISE_STRIDE)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(np.uint64, NOISE_MULTIPLIERS)
_LOG2_E = math.log2(math.e)
_DIGIT_BITS = 3
_DIGITS = 1 << _DIGIT_BITS
_WEIGHT_BITS = 30  # A float32 between 0 and 1 uses only its low 30 bits.


@helper
def _count_steps(vocab_size: int) -> int:
    return i32(ptx.divide(vocab_size - 1, LOADS * ptx.num_threads()) + 1)


@helper
def _token(step: int, i: int) -> int:
    return i32((step * LOADS + i) * ptx.num_threads() + ptx.thread_index())


@helper
def _load(logits: Floats, vocab_size: int, step: int, into: Registers) -> None:
    for i in range(LOADS):
        into[i] = logits[_token(step, i)] if _token(step, i) < vocab_size else f32(-math.inf)


@helper
def _block_argmax(value: float, token: int) -> tuple[float, int]:
    """Return the block's highest value, and the lowest token id that has it."""
    highest = block_max(value)
    return highest, i32(-block_max(-f32(token) if value == highest else f32(-MAX_VOCAB_SIZE)))


@helper
def _argmax(logits: Floats, vocab_size: int) -> tuple[float, int]:
    """Return the highest logit and its token. NaN counts as +inf, so the row is valid if that logit is finite."""
    values, best, best_token = ptx.registers(LOADS), f32(-math.inf), i32(0)
    for step in range(_count_steps(vocab_size)):
        _load(logits, vocab_size, step, values)
        for i in range(LOADS):
            value = values[i] if values[i] < f32(math.inf) else f32(math.inf)
            if value > best:
                best, best_token = value, _token(step, i)
    return _block_argmax(best, best_token)


@helper
def _mass(logits: Floats, vocab_size: int, max_logit: float, scale: float, cutoff: float) -> float:
    """Return the sum of the weights that are at least `cutoff`."""
    values, total = ptx.registers(LOADS), f32(0)
    for step in range(_count_steps(vocab_size)):
        _load(logits, vocab_size, step, values)
        for i in range(LOADS):
            weight = ptx.exp2((values[i] - max_logit) * scale)
            total += weight if weight >= cutoff else f32(0)
    return block_sum(total)


@helper
def _highest_cutoff(
    logits: Floats, vocab_size: int, max_logit: float, scale: float, target: float, by_count: bool
) -> float:
    """Return the highest cutoff that keeps a total of `target`: a count for top-k, or a mass for top-p.

    Positive floats are ordered like their bit patterns, so this is a radix search that finds three bits per pass.
    """
    values, kept = ptx.registers(LOADS), ptx.registers(_DIGITS)
    bits, shift = i32(0), i32(_WEIGHT_BITS)
    while shift > 0:
        shift = i32(shift - _DIGIT_BITS)
        for digit in range(1, _DIGITS):
            kept[digit] = f32(0)
        for step in range(_count_steps(vocab_size)):
            _load(logits, vocab_size, step, values)
            for i in range(LOADS):
                weight = ptx.exp2((values[i] - max_logit) * scale)
                # After the first pass, this skips nearly every token.
                if weight < ptx.float_from_bits(bits + (1 << shift)):
                    continue
                amount = f32(1) if by_count else weight
                for digit in range(1, _DIGITS):
                    kept[digit] += amount if weight >= ptx.float_from_bits(bits + (digit << shift)) else f32(0)
        highest = 0
        for digit in range(1, _DIGITS):
            if block_sum(kept[digit]) >= target:
                highest = digit
        bits = i32(bits + (highest << shift))
    return min(f32(ptx.float_from_bits(bits)), f32(1))


@helper
def _noise(key: int, token: int) -> float:
    """Hash (key, token) with SplitMix64 into exponentially distributed noise."""
    state = np.uint64(key) + np.uint64(token) * _STRIDE
    state = (state ^ (state >> np.uint64(30))) * _FIRST_MULTIPLIER
    state = (state ^ (state >> np.uint64(27))) * _SECOND_MULTIPLIER
    uniform = (np.float32(np.uint32(state >> np.uint64(32))) + f32(0.5)) * f32(2.0**-32)
    return -math.log1p(-min(uniform, np.float32(1 - 2.0**-24)))


@helper
def _draw(logits: Floats, vocab_size: int, max_logit: float, scale: float, cutoff: float, key: int) -> int:
    """Sample among the tokens that reach `cutoff`, by taking the highest weight / exponential noise."""
    values, best, best_token = ptx.registers(LOADS), f32(0), i32(0)
    for step in range(_count_steps(vocab_size)):
        _load(logits, vocab_size, step, values)
        for i in range(LOADS):
            weight = ptx.exp2((values[i] - max_logit) * scale)
            if weight >= cutoff:
                ratio = weight * ptx.reciprocal(_noise(key, _token(step, i)))
                if ratio > best:
                    best, best_token = ratio, _token(step, i)
    return _block_argmax(best, best_token)[1]


def sample(
    all_logits: Floats,
    vocab_size: int,
    temperature: Floats,
    top_k: Ints,
    top_p: Floats,
    min_p: Floats,
    noise_key: Longs,
    out: Ints,
) -> None:
    """Apply temperature, top-k, top-p and min-p, and sample one token per row.

    all_logits: [rows, vocab_size]. The sampling parameters and out: [rows].
    """
    row = ptx.block_x()
    logits = advance(all_logits, row * vocab_size)
    max_logit, token = _argmax(logits, vocab_size)
    if not abs(max_logit) < f32(math.inf):
        token = i32(INVALID_TOKEN)
    elif temperature[row] > f32(0):
        scale = f32(_LOG2_E) * ptx.reciprocal(temperature[row])
        cutoff = f32(0)
        if 0 < top_k[row] < vocab_size:
            cutoff = _highest_cutoff(logits, vocab_size, max_logit, scale, f32(top_k[row]), True)
        if top_p[row] < f32(1):
            target = top_p[row] * _mass(logits, vocab_size, max_logit, scale, cutoff)
            cutoff = max(cutoff, _highest_cutoff(logits, vocab_size, max_logit, scale, target, False))
        token = _draw(logits, vocab_size, max_logit, scale, max(cutoff, min_p[row]), noise_key[row])
    if ptx.thread_index() == 0:
        out[row] = token


@helper
def _next_best(logits: Floats, vocab_size: int, last: float, last_token: int) -> tuple[float, int]:
    """Return the logit and token that come after `last`, in order of falling logit and then of rising token id."""
    values, best, best_token = ptx.registers(LOADS), f32(-math.inf), i32(0)
    for step in range(_count_steps(vocab_size)):
        _load(logits, vocab_size, step, values)
        for i in range(LOADS):
            is_later = values[i] < last or (values[i] == last and _token(step, i) > last_token)
            if is_later and values[i] > best:
                best, best_token = values[i], _token(step, i)
    return _block_argmax(best, best_token)


def score(
    all_logits: Floats,
    vocab_size: int,
    token_ids: Ints,
    logprobs: Floats,
    num_top: int,
    top_ids: Ints,
    top_logprobs: Floats,
) -> None:
    """Read each row's log-softmax at its token, and at its `num_top` best tokens, which take one pass each.

    all_logits: [rows, vocab_size]. token_ids and logprobs: [rows]. top_ids and top_logprobs: [rows, num_top].
    """
    row = ptx.block_x()
    logits = advance(all_logits, row * vocab_size)
    max_logit, token = _argmax(logits, vocab_size)
    mass = _mass(logits, vocab_size, max_logit, f32(_LOG2_E), f32(0))
    log_mass = ptx.multiply_exactly(ptx.log2(mass), f32(1 / _LOG2_E))
    if not abs(max_logit) < f32(math.inf):
        log_mass = f32(math.nan)
    if ptx.thread_index() == 0:
        logprobs[row] = logits[token_ids[row]] - max_logit - log_mass
    logit, rank = max_logit, 0
    while rank < num_top:
        if rank:
            logit, token = _next_best(logits, vocab_size, logit, token)
        if ptx.thread_index() == 0:
            top_ids[row * num_top + rank], top_logprobs[row * num_top + rank] = token, logit - max_logit - log_mass
        rank += 1
