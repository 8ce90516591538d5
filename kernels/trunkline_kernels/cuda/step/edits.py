"""Applies masks, biases, bans and penalties to a whole batch of logits. `Rules.pack` has the layout of a row's rules.

`counts` is [rows, vocab_size]: twice the number of times that a token is in the output, plus 1 if it is in the prompt.
It covers a row's first `num_counted[row]` tokens. Draft tokens may be rejected, so they are never counted there.

Logits row i belongs to token `indices[i]` of the batch, and is for the position after it.
"""

import math

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.primitives import Floats, Ints, advance, f32, i32
from trunkline_kernels.step import (
    ALLOWED,
    BAN_WORDS,
    BIAS_WORDS,
    FREQUENCY,
    HAS_PENALTIES,
    HEADER_WORDS,
    NUM_BANS,
    NUM_BIASES,
    NUM_PROMPT_TOKENS,
    PRESENCE,
    REPETITION,
)

PART = 4096  # The logits of one block.


def count_tokens(
    indices: Ints,
    positions: Ints,
    rows: Ints,
    token_table: Ints,
    table_width: int,
    all_rules: Ints,
    rules_width: int,
    all_counts: Ints,
    num_counted: Ints,
    vocab_size: int,
    firsts: Ints,
    restarts: Ints,
) -> None:
    """Bring each sequence's counts up to its first sampled position. A block is a sequence, of 2^n threads.

    firsts: each sequence's first row of logits. restarts: whether to count its tokens from the start.
    """
    sequence, thread, stride = ptx.block_x(), ptx.thread_index(), ptx.num_threads()
    index = indices[firsts[sequence]]
    row, end = rows[index], positions[index] + 1
    rules = advance(all_rules, row * rules_width)
    if not rules[HAS_PENALTIES]:
        return
    tokens, counts = advance(token_table, row * table_width), advance(all_counts, row * vocab_size)
    position = num_counted[row]
    if restarts[sequence]:
        token = thread
        while token < vocab_size:
            counts[token] = 0
            token = i32(token + stride)
        ptx.barrier()
        position, own = min(rules[NUM_PROMPT_TOKENS], end), thread
        while own < position:
            counts[tokens[own]] = 1
            own = i32(own + stride)
    ptx.barrier()
    while position < end:
        if tokens[position] & stride - 1 == thread:  # One thread owns each count, so no atomics are needed.
            counts[tokens[position]] += 2
        position += 1
    if thread == 0:
        num_counted[row] = end


@helper
def _applies(ban: Ints, rules: Ints, tokens: Ints, position: int) -> bool:
    start = position - ban[3]
    if position >= ban[1] or start < rules[NUM_PROMPT_TOKENS]:
        return False
    matched = 0
    while matched < ban[3] and tokens[start + matched] == rules[ban[2] + matched]:
        matched += 1
    return matched == ban[3]  # type: ignore[no-any-return]


@helper
def _penalized(logit: float, count: int, rules: Ints) -> float:
    repetition = ptx.float_from_bits(rules[REPETITION])
    result: float = ptx.divide_exactly(logit, repetition) if logit > f32(0) else ptx.multiply_exactly(logit, repetition)
    if count > 1:
        by_count = ptx.multiply_exactly(f32(count >> 1), ptx.float_from_bits(rules[FREQUENCY]))
        result -= by_count + ptx.float_from_bits(rules[PRESENCE])
    return result


@helper
def _is_masked(mask: Ints, token: int) -> bool:
    return mask[token >> 5] & 1 << (token & 31) == 0  # type: ignore[no-any-return]


def edit_logits(
    indices: Ints,
    positions: Ints,
    rows: Ints,
    token_table: Ints,
    table_width: int,
    all_rules: Ints,
    rules_width: int,
    all_counts: Ints,
    num_counted: Ints,
    vocab_size: int,
    masks: Ints,
    mask_indices: Ints,
    all_logits: Floats,
) -> None:
    """The grid is (rows of logits, parts of the vocabulary). A row's grammar mask is masks[mask_indices[row]], if >= 0.

    A token is excluded by adding -inf, so that a NaN stays and is reported.
    """
    own, thread, stride = ptx.block_x(), ptx.thread_index(), ptx.num_threads()
    row, position = rows[indices[own]], positions[indices[own]] + 1
    rules, logits = advance(all_rules, row * rules_width), advance(all_logits, own * vocab_size)
    tokens, counts = advance(token_table, row * table_width), advance(all_counts, row * vocab_size)
    low = ptx.block_y() * PART
    high = min(low + PART, vocab_size)

    entry = thread
    while entry < rules[NUM_BIASES]:
        bias = advance(rules, HEADER_WORDS + BIAS_WORDS * entry)
        if low <= bias[0] < high:
            logits[bias[0]] += ptx.float_from_bits(bias[1])
        entry = i32(entry + stride)
    ptx.barrier()

    entry = thread
    while entry < rules[NUM_BANS]:
        ban = advance(rules, HEADER_WORDS + BIAS_WORDS * rules[NUM_BIASES] + BAN_WORDS * entry)
        if low <= ban[0] < high and _applies(ban, rules, tokens, position):
            logits[ban[0]] += f32(-math.inf)  # Two threads may do this to one token, with the same result.
        entry = i32(entry + stride)
    ptx.barrier()

    has_penalties, allowed, mask_index = rules[HAS_PENALTIES], rules[ALLOWED], mask_indices[own]
    if not has_penalties and not allowed and mask_index < 0:
        return
    mask, first_draft = advance(masks, mask_index * (vocab_size + 31 >> 5)), num_counted[row]
    token = i32(low + thread)
    while token < high:
        if (allowed and _is_masked(advance(rules, allowed), token)) or (mask_index >= 0 and _is_masked(mask, token)):
            logits[token] += f32(-math.inf)
        elif has_penalties:
            count, draft = counts[token], first_draft
            while draft < position:
                count += 2 if tokens[draft] == token else 0
                draft += 1
            if count:
                logits[token] = _penalized(logits[token], count, rules)
        token = i32(token + stride)
