"""Paged attention: `decode` and `prefill` run the tasks that attention_plan.py lists, and `merge` joins their splits.

qkv: [tokens, qkv_heads, head_dim], queries first
keys, values: [pages, PAGE_SIZE, kv_heads, head_dim]
sinks: [heads], or null
out: [tokens, heads, value_dim], where value_dim is head_dim except in latent attention, which does not read `values`
slots: [tokens, 2], each token's first slot and its number of splits
partials: [slots, heads, value_dim], a split's weighted sum of values
statistics: [slots, heads, 2], its highest score and its sum of weights. A weight is exp2(score - highest score).

`group` is the number of query heads per KV head. A token with one split needs no `merge`, but gets the same bits as if
it had one, because both paths use `_fold` and `_output_factor`, in which every rounding is spelled out.
"""

import math
from collections.abc import Callable
from types import FunctionType

from trunkline_kernels.cuda import attention_plan as plan
from trunkline_kernels.cuda import flash
from trunkline_kernels.cuda.flash import MAX_LANE_ROWS, MAX_SCORES, MAX_SUMS
from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.floats import fma
from trunkline_kernels.cuda.jit.kv_words import load_float_pair, store_float_pair
from trunkline_kernels.cuda.jit.primitives import Constant, Floats, Halves, Ints, Registers, advance, divide, f32, i32
from trunkline_kernels.cuda.jit.reductions import lanes_sum
from trunkline_kernels.cuda.tiles import fetch_queries, fetch_tile, remainder, row_pitch, tile_bytes, widen_tile

MERGED_COLUMNS = 4  # By one thread at a time.
_MERGED_AT_ONCE = 8  # This many splits are read with no branch between them, so that their loads overlap.
_MERGED_VALUES = MERGED_COLUMNS * _MERGED_AT_ONCE
_LOG2_E = math.log2(math.e)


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
def _add_saved(partial: Floats, sums: Registers, old: float, new: float, value_dim: int) -> None:
    for i in range(flash.warp_columns(value_dim) // 8):
        if flash.owns_columns(i, value_dim):
            low, high = load_float_pair(partial, 8 * i)
            sums[4 * i], sums[4 * i + 1] = _weigh(low, old, sums[4 * i], new), _weigh(high, old, sums[4 * i + 1], new)


@helper
def _save(partial: Floats, sums: Registers, value_dim: int) -> None:
    for i in range(flash.warp_columns(value_dim) // 8):
        if flash.owns_columns(i, value_dim):
            store_float_pair(partial, 8 * i, sums[4 * i], sums[4 * i + 1])


@helper
def _store_output(out: Halves, sums: Registers, factor: float, value_dim: int) -> None:
    for i in range(flash.warp_columns(value_dim) // 8):
        if flash.owns_columns(i, value_dim):
            ptx.store_pair(out, 8 * i, sums[4 * i] * factor, sums[4 * i + 1] * factor)


def _run_task(
    qkv: Halves,
    qkv_heads: int,
    page_table: Ints,
    table_width: int,
    keys: Halves,
    values: Halves,
    scales: Floats,
    is_fp8: int,
    num_kv_heads: int,
    group: int,
    scale: float,
    window: int,
    tasks: Ints,
    slots: Ints,
    partials: Floats,
    statistics: Floats,
    sinks: Floats,
    out: Halves,
    head_dim: Constant,
    value_dim: Constant,
    is_quantized: Constant,
    is_invariant: Constant,
    warps: Constant,
    block_rows: Constant,
    warp_rows: Constant,
    tile_keys: Constant,
) -> None:
    """Compute one task for one KV head. The grid is tasks * kv_heads. `scale` is positive and includes log2(e).

    Shared memory holds the block's queries, and then two tiles of keys and values: one is multiplied while the next
    is fetched. With 8-bit pages, the second tile's space holds two tiles of codes, which are widened into the first.
    """
    task_index = divide(ptx.block_x(), num_kv_heads)
    task, kv_head = advance(tasks, task_index * plan.TASK_SIZE), i32(ptx.block_x() - task_index * num_kv_heads)
    num_rows, first_row, position = task[plan.NUM_ROWS], task[plan.FIRST_ROW], task[plan.POSITION]
    begin, end = task[plan.BEGIN], task[plan.END]
    if not num_rows:
        return
    shape, layout = (head_dim, value_dim, warps, tile_keys), (head_dim, value_dim, warp_rows, tile_keys)
    cache = (
        advance(keys, kv_head * head_dim >> is_quantized),
        advance(values, kv_head * head_dim >> is_quantized),
        advance(scales, 2 * kv_head),
        advance(page_table, task[plan.TABLE_ROW] * table_width),
        num_kv_heads,
    )
    # Batch-invariant tiles start at multiples of their size, so the first may reach back before the window's pages.
    start = i32(begin & -tile_keys) if is_invariant and begin < end else begin
    bounds = begin if is_invariant else i32(-(1 << 31)), end
    earliest = i32(position + divide(first_row, group))
    latest = i32(position + divide(first_row + block_rows - 1, group))
    has_rows = block_rows == warp_rows or first_row + flash.first_warp_row(value_dim, warp_rows) < num_rows

    size = tile_bytes(head_dim, value_dim, tile_keys)
    first_tile = i32(ptx.shared_memory() + block_rows * row_pitch(head_dim))
    arriving = i32(first_tile + size * is_quantized)
    spare = i32(first_tile + size + size // 2 * is_quantized)
    if start < end:
        queries = advance(qkv, (task[plan.FIRST_TOKEN] * qkv_heads + kv_head * group) * head_dim)
        fetch_queries(queries, qkv_heads * head_dim, group, first_row, num_rows, head_dim, warps, block_rows)
        fetch_tile(arriving, cache, start, bounds, shape, is_quantized)

    sums, scores = ptx.registers(MAX_SUMS), ptx.registers(MAX_SCORES)
    highest, totals = ptx.registers(MAX_LANE_ROWS), ptx.registers(MAX_LANE_ROWS)
    saved_highest, saved_totals = ptx.registers(MAX_LANE_ROWS), ptx.registers(MAX_LANE_ROWS)
    flash.reset_statistics(saved_highest, saved_totals)
    has_saved = False
    while True:  # Once for each segment in batch-invariant mode, and otherwise once.
        flash.reset_statistics(highest, totals)
        flash.reset_sums(sums, layout)
        stop = i32(min(end, (start | plan.SEGMENT - 1) + 1)) if is_invariant else end
        while start < stop:
            next_start = i32(start + tile_keys)
            ptx.wait_for_copies()
            ptx.barrier()  # This tile has arrived, and every warp has finished with the one before.
            if next_start < end:
                fetch_tile(spare, cache, next_start, bounds, shape, is_quantized)
            if is_quantized:
                widen_tile(keys, arriving, first_tile, is_fp8, shape)
                ptx.barrier()
            if has_rows:
                tile = first_tile if is_quantized else arriving
                flash.score(keys, tile, scores, layout)
                if (next_start > earliest) | (i32(latest - start) >= window):
                    flash.mask(scores, i32(position - start), first_row, group, window, layout)
                flash.online_softmax(scores, sums, highest, totals, scale, layout)
                flash.accumulate(keys, tile, scores, sums, layout)
            start, arriving, spare = next_start, spare, arriving

        is_last = not is_invariant or start >= end
        column = flash.first_column(value_dim) + 2 * (ptx.thread_index() & 3)
        for i in range(warp_rows // 8):
            row_highest, total, old, new = highest[i], lanes_sum(totals[i], 4), f32(0), f32(1)
            if is_invariant:
                row_highest, total, old, new = _fold(saved_highest[i], saved_totals[i], row_highest, total)
                saved_highest[i], saved_totals[i] = row_highest, total
            row = i32(first_row + flash.own_row(i, value_dim, warp_rows))
            if row < num_rows:
                token, head = task[plan.FIRST_TOKEN] + divide(row, group), kv_head * group + remainder(row, group)
                place = (slots[2 * token] + task[plan.SPLIT]) * num_kv_heads * group + head
                partial, own = advance(partials, place * value_dim + column), flash.row_sums(sums, i, value_dim)
                if is_invariant and has_saved:
                    _add_saved(partial, own, old, new, value_dim)
                if is_last and slots[2 * token + 1] == 1:
                    target = advance(out, (token * num_kv_heads * group + head) * value_dim + column)
                    _store_output(target, own, _output_factor(row_highest, total, sinks, head), value_dim)
                else:
                    _save(partial, own, value_dim)
                    if column == 0:
                        store_float_pair(statistics, 2 * place, row_highest, total)
        if is_last:
            return
        has_saved = True


def _named(name: str) -> Callable[..., None]:
    """Copy `_run_task` under another name, so that profiles and errors tell its two block shapes apart."""
    kernel = FunctionType(_run_task.__code__, globals(), name)
    kernel.__qualname__, kernel.__annotations__ = name, _run_task.__annotations__
    return kernel


decode, prefill = _named("decode"), _named("prefill")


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
