"""The kernels of a mixture of experts. Their grids depend on the number of tokens, and never on the routing.

Token t's choice k is choice `t * top_k + k`, and that is its row in every buffer. `route` makes the choices,
`sort_choices` packs them into tiles of one expert each, `expert_linear` multiplies the tiles, and `combine` adds up
each token's rows. No sum is shared between blocks, so a token's result does not depend on the rest of its batch.

Each expert's matrix is an allocation of its own, which the kernels find through three tables:

addresses: int64 [experts, ADDRESSES]: those of the codes, scales, zeros, global scales, bias and order, or null
units: [experts]
sizes: [experts, 2]: the columns in a group, and in all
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
    Longs,
    Shorts,
    advance,
    f32,
    i32,
)
from trunkline_kernels.cuda.jit.reductions import lanes_max, lanes_sum
from trunkline_kernels.cuda.matmul.quantized_linear import NO_ROW, TILE, Weight, multiply_tile

ADDRESSES = 6
_CODES, _SCALES, _ZEROS, _GLOBAL_SCALES, _BIAS, _ORDER = range(ADDRESSES)
TILE_INTS = 3  # A tile's expert, its first place in the sorted choices, and its number of choices, which may be 0.
MAX_GROUPS = WARP  # Each lane scores one group of experts.
_LOG2_E = math.log2(math.e)


def count_tiles(num_choices: int, num_experts: int, tile_bits: int) -> int:
    """Enough tiles for any routing: only an expert's last tile can be partial, and no choice needs more than one."""
    return min((num_choices >> tile_bits) + num_experts, num_choices)


_count_tiles = helper(count_tiles)


@helper
def _exp(x: float) -> float:
    return ptx.exp2(x * f32(_LOG2_E))  # type: ignore[no-any-return]


@helper
def _score(logit: float, largest: float, total: float, is_sigmoid: int) -> float:
    if is_sigmoid:
        return ptx.reciprocal(f32(1) + _exp(-logit))  # type: ignore[no-any-return]
    return _exp(logit - largest) * ptx.reciprocal(total)  # type: ignore[no-any-return]


@helper
def _first_best(rank: float, index: int) -> tuple[float, int]:
    """The warp's highest rank, and the lowest index that has it."""
    best_rank = lanes_max(rank, WARP)
    return best_rank, i32(-lanes_max(-f32(index) if rank == best_rank else f32(-math.inf), WARP))


@helper
def _choose_groups(row: Halves, choice_bias: Floats, group_size: int, num_groups: int, top_groups: int) -> int:
    """A bit for each group that the experts may come from. Scores are sigmoids."""
    lane, lowest = ptx.thread_index(), f32(-math.inf)
    first, second = lowest, lowest
    if lane < num_groups:
        for expert in range(lane * group_size, (lane + 1) * group_size):
            rank = _score(ptx.load_half(row, row, expert), f32(0), f32(1), 1) + choice_bias[expert]
            first, second = max(first, rank), max(second, min(first, rank))
    total, groups = first + second if first + second > lowest else lowest, i32(0)
    for _ in range(top_groups):
        is_taken = groups >> lane & 1
        best = _first_best(lowest if is_taken else total, i32(WARP if is_taken else lane))[1]
        groups = i32(groups | 1 << best)
    return groups


def route(
    logits: Halves,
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
    """Choose and weigh each token's experts, as `Routing` says. logits: [tokens, experts]. chosen, weights: [choices].

    A block is one warp, and takes one token. Experts are ordered by rank and then by index, and each round finds the
    first that comes after the last round's. A logit that is not finite makes the weights NaN, but the experts valid.
    """
    lane, first = ptx.thread_index(), ptx.block_x() * top_k
    row, lowest = advance(logits, ptx.block_x() * num_experts), f32(-math.inf)
    largest, total = lowest, f32(0)
    for expert in range(lane, num_experts, WARP):
        largest = max(largest, ptx.load_half(row, row, expert))
    largest = lanes_max(largest, WARP)
    for expert in range(lane, num_experts, WARP):
        logit = ptx.load_half(row, row, expert)
        total += _exp(logit - largest) + logit * f32(0)
    total = lanes_sum(total, WARP)

    group_size, groups = ptx.divide(num_experts, num_groups), i32(1)
    if num_groups > 1:
        groups = _choose_groups(row, choice_bias, group_size, num_groups, top_groups)

    last_rank, last, chosen_total = f32(math.inf), i32(-1), f32(0)
    for k in range(top_k):
        best_rank, best = lowest, num_experts
        for expert in range(lane, num_experts, WARP):
            rank = ptx.load_half(row, row, expert)
            if ptx.is_given(choice_bias):
                rank = _score(rank, largest, total, is_sigmoid) + choice_bias[expert]
            rank = rank if rank > lowest else lowest  # NaN has no place in an order.
            if num_groups > 1 and groups >> ptx.divide(expert, group_size) & 1 == 0:
                rank = lowest
            is_left = rank < last_rank or (rank == last_rank and expert > last)
            if is_left and (rank > best_rank or best == num_experts):
                best_rank, best = rank, i32(expert)
        last_rank, last = _first_best(best_rank, best)
        score = _score(ptx.load_half(row, row, last), largest, total, is_sigmoid) + total * f32(0)
        chosen_total += score
        if lane == 0:
            chosen[first + k], weights[first + k] = last, score

    if lane == 0:
        factor = ptx.reciprocal(chosen_total + f32(1e-20)) if renormalizes else f32(1)
        for choice in range(first, first + top_k):
            weights[choice] *= factor * (scales[chosen[choice]] if ptx.is_given(scales) else f32(1))


def sort_choices(chosen: Ints, num_choices: int, bits: int, sorted_choices: Ints, tiles: Ints) -> None:
    """List the choices by expert, and cut each expert's into tiles of 2**bits. tiles: [count_tiles(...), TILE_INTS].

    A block is one warp, and takes one expert. Its tiles start after as many as the lower experts could need, whatever
    their routing, so it only has to count their choices. Counts are summed as floats, which is exact below 2**24.
    """
    lane, expert = ptx.thread_index(), ptx.block_x()
    lower, own = f32(0), f32(0)
    for choice in range(lane, num_choices, WARP):
        lower += f32(1) if chosen[choice] < expert else f32(0)
        own += f32(1) if chosen[choice] == expert else f32(0)
    in_lower_lanes = f32(0)
    for step in range(5):
        other = ptx.shuffle_xor(own, 1 << step)
        in_lower_lanes += other if lane >> step & 1 else f32(0)
        own += other
    start = i32(lanes_sum(lower, WARP))
    place, end = start + i32(in_lower_lanes), start + i32(own)

    for choice in range(lane, num_choices, WARP):
        if chosen[choice] == expert:
            sorted_choices[place] = choice
            place += 1
    first_tile = _count_tiles(start, expert, bits)
    for index in range(first_tile + lane, _count_tiles(end, expert + 1, bits), WARP):
        tile, first = advance(tiles, index * TILE_INTS), start + (index - first_tile << bits)
        tile[0], tile[1], tile[2] = expert, first, max(min(end - first, 1 << bits), 0)


def order_inputs(
    x: Shorts,
    num_inputs: int,
    choices_per_row: int,
    chosen: Ints,
    addresses: Longs,
    sizes: Ints,
    out: Ints,
    row_size: int,
) -> None:
    """Copy each choice's inputs to the columns of its expert's matrix, for act-order and for padded groups.

    x: [choices / choices_per_row, inputs]. out: 16-bit [choices, row_size], of which each thread writes one pair.
    The grid is (choices, chunks of pairs).
    """
    choice, column = ptx.block_x(), 2 * (ptx.block_y() * ptx.num_threads() + ptx.thread_index())
    expert = chosen[choice]
    if column >= sizes[2 * expert + 1]:
        return
    row = advance(x, ptx.divide(choice, choices_per_row) * num_inputs)
    order, pair = ptx.as_ints(addresses[expert * ADDRESSES + _ORDER]), i32(0)
    for i in range(2):
        source = order[column + i] if ptx.is_given(order) else column + i
        if source < num_inputs:
            pair = i32(pair | i32(row[source]) << 16 * i)
    out[(choice * row_size + column) >> 1] = pair


@helper
def expert_weight(addresses: Longs, units: Floats, sizes: Ints, expert: int, num_outputs: int) -> Weight:
    parts = advance(addresses, expert * ADDRESSES)
    return Weight(
        ptx.as_bytes(parts[_CODES]),
        ptx.as_bytes(parts[_SCALES]),
        ptx.as_bytes(parts[_ZEROS]),
        ptx.as_floats(parts[_GLOBAL_SCALES]),
        units[expert],
        sizes[2 * expert],
        sizes[2 * expert + 1],
        num_outputs,
    )


@helper
def expert_bias(addresses: Longs, expert: int) -> Shorts:
    return ptx.as_shorts(addresses[expert * ADDRESSES + _BIAS])


def expert_linear(
    x: Halves,
    row_size: int,
    choices_per_row: int,
    sorted_choices: Ints,
    tiles: Ints,
    addresses: Longs,
    units: Floats,
    sizes: Ints,
    out: Halves,
    num_outputs: int,
    code: Constant,
) -> None:
    """out[choice] = x[choice // choices_per_row] @ weight.T + bias, with the matrix of the choice's expert.

    x: [choices / choices_per_row, row_size]. out: [choices, outputs]. The grid is (tiles of choices, tiles of outputs).
    """
    tile = advance(tiles, ptx.block_x() * TILE_INTS)
    expert, choices, count = tile[0], advance(sorted_choices, tile[1]), tile[2]
    if count == 0:
        return
    weight = expert_weight(addresses, units, sizes, expert, num_outputs)
    place = (ptx.thread_index() & (WARP - 1)) >> 2
    low, high = choices[min(place, count - 1)], choices[min(place + 8, count - 1)]
    tokens = (
        advance(x, ptx.divide(low, choices_per_row) * row_size),
        advance(x, ptx.divide(high, choices_per_row) * row_size),
    )
    rows = i32(low if place < count else NO_ROW), i32(high if place + 8 < count else NO_ROW)
    multiply_tile(tokens, weight, expert_bias(addresses, expert), out, rows, i32(ptx.block_y() * TILE), code)


def combine(outputs: Halves, weights: Floats, top_k: int, out: Halves, width: int) -> None:
    """out[t] = the sum of weights[choice] * outputs[choice] over token t's choices, in order.

    outputs: [choices, width]. out: [tokens, width]. The grid is (tokens, chunks of vectors).
    """
    token, column = ptx.block_x(), VECTOR * (ptx.block_y() * ptx.num_threads() + ptx.thread_index())
    if column >= width:
        return
    sums, values = ptx.registers(VECTOR), ptx.registers(VECTOR)
    for i in range(VECTOR):
        sums[i] = f32(0)
    for choice in range(token * top_k, (token + 1) * top_k):
        weight = weights[choice]
        ptx.load_vector(outputs, choice * width + column, values)
        for i in range(VECTOR):
            sums[i] += weight * values[i]
    ptx.store_vector(out, token * width + column, sums)
