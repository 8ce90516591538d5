"""Sampling and log-probabilities, without sorting the vocabulary. Each task is one row of logits.

A token's weight is its unnormalized probability, exp((logit - max logit) / temperature), so the best token has 1.
"""

import math

import numpy as np

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import float_from_bits, load, max_lanes, splat, store, sum_lanes, where_less
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs
from trunkline_kernels.cpu.jit.vectors import exp, load_up_to, maximum
from trunkline_kernels.operands import INVALID_TOKEN, NOISE_MULTIPLIERS, NOISE_STRIDE

_STRIDE = np.uint64(NOISE_STRIDE)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(np.uint64, NOISE_MULTIPLIERS)
_BITS_OF_ONE = 0x3F800000


@helper
def _max_logit(logits: Floats, vocab_size: int) -> float:
    """Return the highest logit, or NaN if the row has NaN, +inf or no finite logit."""
    highest = splat(-math.inf)
    invalid = splat(0.0)
    for i in range(0, vocab_size, LANES):
        value = load_up_to(logits + i, vocab_size - i, -math.inf)
        highest = maximum(highest, value)
        invalid = where_less(value, splat(math.inf), invalid, splat(1.0))
    max_logit: float = max_lanes(highest)
    return math.nan if max_lanes(invalid) > 0 or max_logit == -math.inf else max_logit


@helper
def _argmax(logits: Floats, vocab_size: int, max_logit: float) -> int:
    """Return the first token whose logit is `max_logit`."""
    start = 0
    while max_lanes(load_up_to(logits + start, vocab_size - start, -math.inf)) < max_logit:
        start += LANES
    while logits[start] < max_logit:
        start += 1
    return start


@helper
def _total_kept(weights: Floats, vocab_size: int, cutoff: float, by_count: bool) -> float:
    """Return the sum of the weights that are at least `cutoff`, or their count if `by_count`."""
    total = splat(0.0)
    for i in range(0, vocab_size, LANES):
        weight = load(weights + i)
        total = total + where_less(weight, splat(cutoff), splat(0.0), splat(1.0) if by_count else weight)
    kept: float = sum_lanes(total)
    return kept


@helper
def _highest_cutoff(weights: Floats, vocab_size: int, target: float, by_count: bool) -> float:
    """Return the highest cutoff that keeps a total of `target`: a count for top-k, or a mass for top-p.

    Positive floats are ordered like their bit patterns, so this is a binary search over the bits.
    """
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _total_kept(weights, vocab_size, float_from_bits(middle), by_count) >= target:
            low = middle
        else:
            high = middle - 1
    cutoff: float = float_from_bits(low)
    return cutoff


@helper
def _uniform(key: int, token: int) -> float:
    """Hash (key, token) with SplitMix64 into a uniform number in (0, 1)."""
    state = np.uint64(key) + np.uint64(token) * _STRIDE
    state = (state ^ (state >> np.uint64(30))) * _FIRST_MULTIPLIER
    state = (state ^ (state >> np.uint64(27))) * _SECOND_MULTIPLIER
    return min((float(state >> np.uint64(32)) + 0.5) * 2.0**-32, 1 - 2.0**-24)


def sample(
    task: int,
    weights: Floats,
    all_logits: Floats,
    vocab_size: int,
    temperature: Floats,
    top_k: Ints,
    top_p: Floats,
    min_p: Floats,
    noise_key: Longs,
    out: Ints,
) -> None:
    """Apply temperature, top-k, top-p and min-p, then pick the token with the highest weight / exponential noise.

    all_logits: [rows, vocab_size]. The sampling parameters and out: [rows]. weights: scratch, [vocab_size] rounded up
    to whole vectors.
    """
    logits = all_logits + task * vocab_size
    max_logit = _max_logit(logits, vocab_size)
    if math.isnan(max_logit):
        out[task] = INVALID_TOKEN
        return
    if temperature[task] == 0:
        out[task] = _argmax(logits, vocab_size, max_logit)
        return
    for i in range(0, vocab_size, LANES):
        store(weights + i, exp((load_up_to(logits + i, vocab_size - i, -math.inf) - max_logit) / temperature[task]))

    cutoff = 0.0
    if 0 < top_k[task] < vocab_size:
        cutoff = _highest_cutoff(weights, vocab_size, float(top_k[task]), True)
    if top_p[task] < 1:
        mass = float(top_p[task] * _total_kept(weights, vocab_size, cutoff, False))
        cutoff = max(cutoff, _highest_cutoff(weights, vocab_size, mass, False))
    cutoff = max(cutoff, min_p[task])

    best = 0.0
    for token in range(vocab_size):
        weight = weights[token]
        if weight >= cutoff:
            uniform = _uniform(noise_key[task], token)
            # The noise is at least `uniform`, so most tokens can be ruled out without taking a logarithm.
            if weight > best * uniform:
                ratio = weight / -math.log1p(-uniform)
                if ratio > best:
                    best = ratio
                    out[task] = token


def score(
    task: int,
    scratch: Floats,
    all_logits: Floats,
    vocab_size: int,
    token_ids: Ints,
    logprobs: Floats,
    all_top_ids: Ints,
    all_top_logprobs: Floats,
    num_top: int,
) -> None:
    """Compute the log-probabilities of each row's given token and of its `num_top` most likely tokens.

    all_logits: [rows, vocab_size]. token_ids, logprobs: [rows]. all_top_ids, all_top_logprobs: [rows, num_top], best
    first. Ties go to the lower token id.
    """
    logits = all_logits + task * vocab_size
    max_logit = _max_logit(logits, vocab_size)
    total = splat(0.0)
    for i in range(0, vocab_size, LANES):
        total = total + exp(load_up_to(logits + i, vocab_size - i, -math.inf) - max_logit)
    normalizer = max_logit + math.log(sum_lanes(total))
    logprobs[task] = logits[token_ids[task]] - normalizer
    if num_top == 0:
        return

    top_ids = all_top_ids + task * num_top
    top = all_top_logprobs + task * num_top
    for token in range(vocab_size):
        if token < num_top or logits[token] > top[num_top - 1]:
            rank = min(token, num_top - 1)
            while rank > 0 and logits[token] > top[rank - 1]:
                top[rank] = top[rank - 1]
                top_ids[rank] = top_ids[rank - 1]
                rank -= 1
            top[rank] = logits[token]
            top_ids[rank] = token
    for rank in range(num_top):
        top[rank] = top[rank] - normalizer
