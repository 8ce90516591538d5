"""What a task of attention leaves behind, and `merge`, which joins the results of a token's splits.

slots: [tokens, 2], each token's first slot and its number of splits
partials: [slots, heads, value_dim], a split's weighted sum of values
statistics: [slots, heads, 2], its highest score and its sum of weights. A weight is exp2(score - highest score).
sinks: [heads], or null
out: [tokens, heads, value_dim]

A token with one split needs no `merge`, but gets the same bits as if it had one, because both paths use `_fold` and
`_output_factor`, in which every rounding is spelled out.
"""

import math

from trunkline_kernels.cuda.attention import flash, plan
from trunkline_kernels.cuda.attention.flash import MAX_LANE_ROWS, Layout
from trunkline_kernels.cuda.attention.tiles import remainder
from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.floats import fma
from trunkline_kernels.cuda.jit.kv_words import load_float_pair, store_float_pair
from trunkline_kernels.cuda.jit.primitives import Floats, Halves, Ints, Registers, advance, divide, f32, i32
from trunkline_kernels.cuda.jit.reductions import lanes_sum

MERGED_COLUMNS = 4  # By one thread at a time.
_MERGED_AT_ONCE = 8  # This many splits are read with no branch between them, so that their loads overlap.
_MERGED_VALUES = MERGED_COLUMNS * _MERGED_AT_ONCE
_LOG2_E = math.log2(math.e)

Owner = tuple[Ints, Ints, int, int, int]  # The task, slots, kv_head, num_kv_heads, group
Statistics = tuple[Registers, Registers]  # The highest score and the sum of weights of each of a lane's rows.


@helper
def _fold(highest: float, total: float, new_highest: float, new_total: float) -> tuple[float, float, float, float]:
    """Join two softmaxes' statistics. Returns the joint ones, and the factors for the old sums and for the new."""
    joint = max(highest, new_highest)
    old, new = ptx.exp2(highest - joint), ptx.exp2(new_highest - joint)
    return joint, _weigh(total, old, new_total, new), old, new


@helper
def _weigh(old: float, old_factor: float, new: float, new_factor: float) -> float:
    return fma(new, new_factor, ptx.multiply_exactly(old, old_factor))  # type: ignore[no-any-return]


@helper
def _output_factor(highest: float, total: float, sinks: Floats, head: int) -> float:
    """Return what turns a row's sums into its output. A sink is one last score, whose value is zero."""
    sink = ptx.multiply_exactly(sinks[head], f32(_LOG2_E)) if ptx.is_given(sinks) else f32(-math.inf)
    _, total, factor, _ = _fold(highest, total, sink, f32(1))
    return f32(0) if total == f32(0) else ptx.multiply_exactly(factor, ptx.reciprocal(total))


@helper
def _locate(owner: Owner, index: int, layout: Layout) -> tuple[int, int, int, int]:
    """Return one of this lane's rows as its token, or -1 past the last, its head, and its rows of `out` and `partials`.

    The task is read again here, so that nothing of this is held in registers through the main loop.
    """
    (task, slots, kv_head, num_kv_heads, group), (_, value_dim, warp_rows, _) = owner, layout
    row, last = i32(task[plan.FIRST_ROW] + flash.own_row(index, value_dim, warp_rows)), i32(task[plan.NUM_ROWS] - 1)
    token = task[plan.FIRST_TOKEN] + divide(min(row, last), group)
    head, num_heads = kv_head * group + remainder(row, group), num_kv_heads * group
    place = (slots[2 * token] + task[plan.SPLIT]) * num_heads + head
    return token if row <= last else -1, head, token * num_heads + head, place


@helper
def _own_column(value_dim: int) -> int:
    return flash.first_column(value_dim) + 2 * (ptx.thread_index() & 3)  # type: ignore[no-any-return]


@helper
def _save(partial: Floats, sums: Registers, value_dim: int) -> None:
    for i in range(flash.warp_columns(value_dim) // 8):
        if flash.owns_columns(i, value_dim):
            store_float_pair(partial, _own_column(value_dim) + 8 * i, sums[4 * i], sums[4 * i + 1])


@helper
def gather_totals(totals: Registers, layout: Layout) -> None:
    """Four lanes share each row, and each has summed its own weights."""
    for i in range(layout[2] // 8):
        totals[i] = lanes_sum(totals[i], 4)


@helper
def fold_segment(
    owner: Owner,
    partials: Floats,
    sums: Registers,
    current: Statistics,
    saved: Statistics,
    has_saved: bool,
    layout: Layout,
) -> None:
    """Fold the earlier segments into the current one. Both kinds of statistics become the joint ones."""
    value_dim, olds, news = layout[1], ptx.registers(MAX_LANE_ROWS), ptx.registers(MAX_LANE_ROWS)
    for i in range(layout[2] // 8):
        saved[0][i], saved[1][i], olds[i], news[i] = _fold(saved[0][i], saved[1][i], current[0][i], current[1][i])
        current[0][i], current[1][i] = saved[0][i], saved[1][i]
    if has_saved:
        for i in range(layout[2] // 8):
            token, _, _, place = _locate(owner, i, layout)
            partial, own = (
                advance(partials, place * value_dim + _own_column(value_dim)),
                flash.row_sums(sums, i, value_dim),
            )
            if token >= 0:
                for j in range(flash.warp_columns(value_dim) // 8):
                    if flash.owns_columns(j, value_dim):
                        low, high = load_float_pair(partial, 8 * j)
                        own[4 * j] = _weigh(low, olds[i], own[4 * j], news[i])
                        own[4 * j + 1] = _weigh(high, olds[i], own[4 * j + 1], news[i])


@helper
def save_sums(owner: Owner, partials: Floats, sums: Registers, layout: Layout) -> None:
    """Keep the sums in the rows' slots until the next segment ends. Each lane reads back only what it wrote."""
    value_dim = layout[1]
    for i in range(layout[2] // 8):
        token, _, _, place = _locate(owner, i, layout)
        if token >= 0:
            _save(advance(partials, place * value_dim), flash.row_sums(sums, i, value_dim), value_dim)


@helper
def finish_task(
    owner: Owner, targets: tuple[Floats, Floats, Floats, Halves], sums: Registers, current: Statistics, layout: Layout
) -> None:
    """Write a row's output if its token has one split, and otherwise its partial result."""
    (partials, statistics, sinks, out), slots, value_dim = targets, owner[1], layout[1]
    for i in range(layout[2] // 8):
        token, head, row, place = _locate(owner, i, layout)
        own, column = flash.row_sums(sums, i, value_dim), _own_column(value_dim)
        if token >= 0 and slots[2 * token + 1] == 1:
            target, factor = (
                advance(out, row * value_dim + column),
                _output_factor(current[0][i], current[1][i], sinks, head),
            )
            for j in range(flash.warp_columns(value_dim) // 8):
                if flash.owns_columns(j, value_dim):
                    ptx.store_pair(target, 8 * j, own[4 * j] * factor, own[4 * j + 1] * factor)
        elif token >= 0:
            _save(advance(partials, place * value_dim), own, value_dim)
            if column == 0:
                store_float_pair(statistics, 2 * place, current[0][i], current[1][i])


def merge(
    slots: Ints,
    partials: Floats,
    statistics: Floats,
    sinks: Floats,
    out: Halves,
    num_heads: int,
    value_dim: int,
    stride: int,
) -> None:
    """Fold each token's splits in order, and give a padding token zeros.

    The grid is (tokens, chunks of a row of `out`). A token's blocks cover `stride` columns at a time.
    """
    token, width = ptx.block_x(), i32(num_heads * value_dim)
    first_slot, num_splits = slots[2 * token], slots[2 * token + 1]
    column = i32((ptx.block_y() * ptx.num_threads() + ptx.thread_index()) * MERGED_COLUMNS)
    sums, loaded = ptx.registers(MERGED_COLUMNS), ptx.registers(_MERGED_VALUES)
    new_highest, new_totals = ptx.registers(_MERGED_AT_ONCE), ptx.registers(_MERGED_AT_ONCE)
    while num_splits != 1 and column < width:
        head, highest, total, done = divide(column, value_dim), f32(flash.INITIAL_MAX), f32(0), i32(0)
        for j in range(MERGED_COLUMNS):
            sums[j] = f32(0)
        while done < num_splits:
            for i in range(_MERGED_AT_ONCE):
                slot = i32(first_slot + min(done + i, num_splits - 1))
                new_highest[i], new_totals[i] = load_float_pair(statistics, 2 * (slot * num_heads + head))
                ptx.load_words(partials, slot * width + column, advance(loaded, MERGED_COLUMNS * i))
            for i in range(_MERGED_AT_ONCE):
                score = new_highest[i] if done + i < num_splits else f32(-math.inf)
                highest, total, old, new = _fold(highest, total, score, new_totals[i])
                for j in range(MERGED_COLUMNS):
                    sums[j] = _weigh(sums[j], old, loaded[MERGED_COLUMNS * i + j], new)
            done = i32(done + _MERGED_AT_ONCE)
        factor = _output_factor(highest, total, sinks, head)
        for j in range(MERGED_COLUMNS // 2):
            ptx.store_pair(out, token * width + column + 2 * j, sums[2 * j] * factor, sums[2 * j + 1] * factor)
        column = i32(column + stride)
