"""A mixture of experts: routing, and products that read only the chosen experts.

Each choice of each token gets a row, and the rows are sorted by expert. A block is some adjacent rows of one expert. It
goes through the same kernels as a dense product, so every weight format works, and a row's result does not depend on
the other rows. Their calls are encoded once for each expert, and a task fills in the words that depend on its block.

There are tasks for the most blocks that a step could need, so a recording stays valid whatever the tokens choose.
"""

import math

from trunkline_kernels.cpu.jit.compiler import helper
from trunkline_kernels.cpu.jit.isa import LANES
from trunkline_kernels.cpu.jit.primitives import (
    NUM_KERNEL_ARGUMENTS,
    as_longs,
    call_kernel,
    floats_at,
    fma,
    is_null,
    splat,
    store,
)
from trunkline_kernels.cpu.jit.types import Floats, Ints, Longs
from trunkline_kernels.cpu.jit.vectors import exp, largest_magnitude, load_up_to, store_up_to
from trunkline_kernels.cpu.products.gated import NO_ACTIVATION, gate_pair, multiply_pair
from trunkline_kernels.cpu.products.linear import PANEL, TILE_ROWS
from trunkline_kernels.cpu.rowwise import sigmoid_times

CALL_WORDS = 1 + NUM_KERNEL_ARGUMENTS
CALL_FLOATS = 64  # The start of scratch holds a call's words. This many keep the rest aligned.
BLOCK_INTS = 3
BLOCK_PADDING = TILE_ROWS  # Spare rows after each block's converted inputs, which may be laid out in whole tiles.
_EXPERT, _FIRST_ROW, _NUM_ROWS = range(BLOCK_INTS)
_INPUTS, _OUT, _CALL_ROWS, _CALL_BLOCK_ROWS = range(1, 5)  # The leading arguments of conversions and products.
_FLOAT_BYTES = 4


@helper
def _take_best(ranks: Floats, is_taken: Floats, count: int) -> int:
    """Take the first of the highest ranks that are left. The index is valid even if the ranks are NaN."""
    best, best_rank = -1, 0.0
    for index in range(count):
        if is_taken[index] == 0 and (best < 0 or ranks[index] > best_rank):
            best, best_rank = index, ranks[index]
    is_taken[best] = 1.0
    return best


@helper
def _limit_to_groups(ranks: Floats, group_size: int, num_groups: int, top_groups: int, scratch: Floats) -> None:
    """Rank the experts outside the best groups last. scratch: [2, groups]."""
    sums, is_taken = scratch, scratch + num_groups
    for group in range(num_groups):
        first, second = -math.inf, -math.inf
        for expert in range(group * group_size, (group + 1) * group_size):
            first, second = max(first, ranks[expert]), max(second, min(first, ranks[expert]))
        sums[group], is_taken[group] = first + second, 0.0
    for _ in range(top_groups):
        _take_best(sums, is_taken, num_groups)
    for group in range(num_groups):
        if is_taken[group] == 0:
            for expert in range(group * group_size, (group + 1) * group_size):
                ranks[expert] = -math.inf


def choose(
    task: int,
    scratch: Floats,
    logits: Floats,
    num_experts: int,
    top_k: int,
    num_groups: int,
    top_groups: int,
    is_sigmoid: int,
    renormalizes: int,
    choice_bias: Floats,
    scales: Floats,
    chosen: Ints,
    weights: Floats,
) -> None:
    """logits: [tokens, experts]. chosen, weights: [tokens, top_k]. scratch: [4 * experts + LANES]."""
    row, scores, ranks = logits + task * num_experts, scratch, scratch + (num_experts + LANES)
    is_taken = ranks + num_experts
    peak, total = row[0], 0.0
    for expert in range(num_experts):
        peak, is_taken[expert] = max(peak, row[expert]), 0.0
    for i in range(0, num_experts, LANES):
        logit = load_up_to(row + i, num_experts - i, 0.0)
        store(scores + i, sigmoid_times(splat(1.0), logit) if is_sigmoid else exp(logit - peak))

    for expert in range(num_experts):
        ranks[expert] = row[expert] if is_null(choice_bias) else scores[expert] + choice_bias[expert]
    if num_groups > 1:
        _limit_to_groups(ranks, num_experts // num_groups, num_groups, top_groups, is_taken + num_experts)
    for choice in range(task * top_k, (task + 1) * top_k):
        chosen[choice] = _take_best(ranks, is_taken, num_experts)

    for expert in range(num_experts):
        total += scores[expert] * (is_taken[expert] if renormalizes else 1.0)
    factor = 1 / (total + 1e-20) if renormalizes or not is_sigmoid else 1.0
    factor += 0 * largest_magnitude(row, num_experts)
    for choice in range(task * top_k, (task + 1) * top_k):
        weights[choice] = scores[chosen[choice]] * factor * (1.0 if is_null(scales) else scales[chosen[choice]])


def sort_by_expert(
    task: int,
    scratch: Floats,
    chosen: Ints,
    num_rows: int,
    top_k: int,
    num_experts: int,
    block_rows: int,
    max_blocks: int,
    blocks: Ints,
    row_blocks: Ints,
    row_tokens: Ints,
    choice_rows: Ints,
) -> None:
    """One task. blocks: [max_blocks, BLOCK_INTS]. The other arrays are [rows]. scratch: an int64 for each expert."""
    counts, num_blocks = as_longs(scratch), 0
    for expert in range(num_experts):
        counts[expert] = 0
    for choice in range(num_rows):
        num_blocks += counts[chosen[choice]] % block_rows == 0
        counts[chosen[choice]] += 1
    for index in range(max_blocks):
        blocks[index * BLOCK_INTS + _NUM_ROWS] = 0

    next_rows, start, num_made = counts, 0, 0
    for expert in range(num_experts):
        end = start + counts[expert]
        for first in range(start, end, block_rows):
            index = num_made * max_blocks // num_blocks  # Empty blocks are spread out, so threads get even shares.
            block, height = blocks + index * BLOCK_INTS, min(block_rows, end - first)
            block[_EXPERT], block[_FIRST_ROW], block[_NUM_ROWS] = expert, first, height
            for row in range(first, first + height):
                row_blocks[row] = index
            num_made += 1
        next_rows[expert], start = start, end
    for choice in range(num_rows):
        row = next_rows[chosen[choice]]
        choice_rows[choice], row_tokens[row], next_rows[chosen[choice]] = row, choice // top_k, row + 1


@helper
def _copy_call(calls: Longs, block: Ints, scratch: Floats) -> Longs:
    words = as_longs(scratch)
    for i in range(CALL_WORDS):
        words[i] = calls[block[_EXPERT] * CALL_WORDS + i]
    return words


@helper
def _converted_offset(blocks: Ints, index: int, row_floats: int) -> int:
    offset: int = (blocks[index * BLOCK_INTS + _FIRST_ROW] + index * BLOCK_PADDING) * row_floats * _FLOAT_BYTES
    return offset


def convert(
    task: int,
    scratch: Floats,
    calls: Longs,
    blocks: Ints,
    converted: int,
    row_floats: int,
    row_blocks: Ints,
    x: int,
    width: int,
    sources: Ints,
) -> None:
    """Convert one row's inputs for its expert. They are x[sources[row]], or x[row] if `sources` is null."""
    block = blocks + row_blocks[task] * BLOCK_INTS
    call, own_task = _copy_call(calls, block, scratch), task - block[_FIRST_ROW]
    call[_INPUTS] = x + ((task if is_null(sources) else sources[task]) - own_task) * width * _FLOAT_BYTES
    call[_OUT] = converted + _converted_offset(blocks, row_blocks[task], row_floats)
    call_kernel(call, own_task, scratch + CALL_FLOATS)


def multiply(
    task: int,
    scratch: Floats,
    calls: Longs,
    blocks: Ints,
    converted: int,
    row_floats: int,
    activation: int,
    out: int,
    width: int,
) -> None:
    """Multiply one block by one panel of its expert, or with an activation by that panel of both gate and up."""
    num_panels = (width + PANEL - 1) // PANEL
    index, panel = task // num_panels, task % num_panels
    block = blocks + index * BLOCK_INTS
    if block[_NUM_ROWS] == 0:
        return
    call, rows = _copy_call(calls, block, scratch), out + block[_FIRST_ROW] * width * _FLOAT_BYTES
    call[_INPUTS] = converted + _converted_offset(blocks, index, row_floats)
    call[_CALL_ROWS] = call[_CALL_BLOCK_ROWS] = block[_NUM_ROWS]
    if activation == NO_ACTIVATION:
        call[_OUT] = rows
        call_kernel(call, panel, scratch + CALL_FLOATS)
    else:
        multiply_pair(call, panel, scratch + CALL_FLOATS, block[_NUM_ROWS], num_panels)
        gate_pair(scratch + CALL_FLOATS, activation, floats_at(rows) + panel * PANEL, block[_NUM_ROWS], width)


def combine(
    task: int, scratch: Floats, outputs: Floats, choice_rows: Ints, weights: Floats, top_k: int, out: Floats, width: int
) -> None:
    """Sum one token's rows of `outputs` [rows, width] in the order of its choices."""
    for i in range(0, width, LANES):
        total = splat(0.0)
        for choice in range(task * top_k, (task + 1) * top_k):
            row = load_up_to(outputs + (choice_rows[choice] * width + i), width - i, 0.0)
            total = fma(row, splat(weights[choice]), total)
        store_up_to(out + (task * width + i), width - i, total)
