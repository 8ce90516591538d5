"""Divides a step's attention into tasks, on the GPU, so that no launch depends on the sequences' lengths.

A job is a run of adjacent tokens and a range of keys. Every sequence has a job of its own. Adjacent sequences whose
first pages are the same also have one job together, which reads those pages once for all of them (cascade attention).
A job of few tokens goes to `decode`, and any other to `prefill`.

A job's query rows are cut into tiles, and its keys into splits, and a task is one tile on one split. Each kernel has a
budget of tasks that fills the GPU, and a job gets the same share of that budget as it has of the kernel's work.

In batch-invariant mode nothing is shared, and splits end only at multiples of SEGMENT. A token's result is a fold over
its segments from left to right. One task can fold any number of segments at the start of the context, but a later
split must be a single segment. So the plan changes who computes each term, and never the order of the sum.
"""

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.primitives import Ints, advance, divide, f32, i32
from trunkline_kernels.cuda.jit.reductions import block_prefix_sum, block_sum
from trunkline_kernels.operands import PAGE_SIZE

# A task's fields. Row 0 is the first head of FIRST_TOKEN, which is at POSITION. An unused task has NUM_ROWS 0.
NUM_ROWS, FIRST_ROW, FIRST_TOKEN, POSITION, TABLE_ROW, BEGIN, END, SPLIT = range(8)
TASK_SIZE = 8
DECODE_ROWS = 16
SEGMENT = 512
INVARIANT_BUDGETS = 8  # Splits of one segment are short, so batch-invariant mode has this many times the tasks.
MAX_SHARING_TOKENS = 1024  # Only a batch's first tokens share prefixes, which bounds the partial results.
_SHARED_PAGES = 16  # Prefixes are compared, and shared, in units of this many pages.
_SHARED_KEYS = _SHARED_PAGES * PAGE_SIZE
_MIN_SAVED_KEYS = 8192  # Reading fewer keys again costs less than another task and its partial results.
_MIN_PREFILL_KEYS = 128  # In a split. With fewer, its partial results would outweigh its keys and values.

_Batch = tuple[Ints, Ints, Ints]  # positions, rows, starts
_Job = tuple[int, int, int, int, int]  # First token, number of tokens, first token's position, first key, end of keys.
_Shape = tuple[int, int, int, int]  # group, window, decode_tokens, prefill_rows


@helper
def _ceil_div(total: int, each: int) -> int:
    return i32(divide(total + each - 1, each))


@helper
def _first_key(position: int, window: int) -> int:
    """Return the start of the first page that a token sees."""
    return i32(max(position + 1 - window, 0) & -PAGE_SIZE)


@helper
def _common_keys(batch: _Batch, sequence: int, page_table: Ints, table_width: int, decode_tokens: int) -> int:
    """Return how many cached keys a sequence has in the same pages as the one before it."""
    positions, rows, starts = batch
    before, token, end = starts[sequence - 1], starts[sequence], starts[sequence + 1]
    if min(token - before, end - token) < 1 or max(token - before, end - token) > decode_tokens:
        return i32(0)
    limit = min(positions[before], positions[token]) if end <= MAX_SHARING_TOKENS else i32(0)
    left, right = advance(page_table, rows[before] * table_width), advance(page_table, rows[token] * table_width)
    keys = i32(0)
    while keys + _SHARED_KEYS <= limit:
        first, differences = divide(keys, PAGE_SIZE), i32(0)
        for i in range(_SHARED_PAGES):
            differences = i32(differences | left[first + i] ^ right[first + i])
        if differences:
            break
        keys = i32(keys + _SHARED_KEYS)
    return keys


@helper
def _joins(common: Ints, sequence: int) -> bool:
    """Whether a sequence shares with the one before it. It does not if that would halve what a neighbor shares."""
    return common[sequence] > 0 and 2 * common[sequence] > max(common[sequence - 1], common[sequence + 1])  # type: ignore[no-any-return]


@helper
def _find_sharers(starts: Ints, common: Ints, sequence: int, sharing: Ints) -> None:
    """Write the first token, the number of tokens and the number of keys of the job that a sequence shares, if any."""
    first, end, keys = i32(sequence), i32(sequence + 1), i32(1 << 30)
    while _joins(common, first):
        first, keys = i32(first - 1), min(keys, common[first])
    while _joins(common, end):
        end, keys = i32(end + 1), min(keys, common[end])
    is_worthwhile = (end - first - 1) * keys >= _MIN_SAVED_KEYS
    sharing[0] = starts[first]
    sharing[1] = starts[end] - starts[first] if is_worthwhile else 0
    sharing[2] = keys if is_worthwhile else 0


@helper
def _is_skipped(skipped: Ints, sequence: int) -> bool:
    return ptx.is_given(skipped) and skipped[sequence] != 0  # type: ignore[no-any-return]


@helper
def _job(batch: _Batch, sequence: int, is_own: int, sharing: Ints, window: int, max_size: int, skipped: Ints) -> _Job:
    """Return a sequence's own job, or the one that it shares. Either may have no tokens."""
    positions, _, starts = batch
    shared_keys = sharing[3 * sequence + 2]
    if not is_own:  # Its tokens all come after its keys, so one position serves for them all.
        return sharing[3 * sequence], sharing[3 * sequence + 1], shared_keys, i32(0), shared_keys
    token, size = starts[sequence], i32(starts[sequence + 1] - starts[sequence])
    size = size if size <= max_size and not _is_skipped(skipped, sequence) else i32(0)
    position = positions[token] if size else i32(0)
    return token, size, position, max(shared_keys, _first_key(position, window)), i32(position + size)


@helper
def _measure(job: _Job, shape: _Shape) -> tuple[bool, int, int]:
    """Return whether a job goes to `prefill`, its number of tiles, and about how many keys each tile reads."""
    (_, size, _, begin, end), (group, window, decode_tokens, prefill_rows) = job, shape
    is_prefill = size > decode_tokens
    tiles = _ceil_div(size * group, prefill_rows if is_prefill else DECODE_ROWS)
    return is_prefill, tiles, i32(min(end - begin, window + prefill_rows))


@helper
def _count_splits(job: _Job, shape: _Shape, rates: tuple[float, float], max_splits: int, is_invariant: int) -> int:
    """`rates` are the tasks that `decode` and `prefill` can spend on each key of a tile."""
    is_prefill, tiles, keys = _measure(job, shape)
    if not tiles:
        return i32(0)
    share = f32(keys) * (rates[1] if is_prefill else rates[0])
    if share < f32(2):
        return i32(1)
    if is_invariant:
        return min(i32(share * f32(INVARIANT_BUDGETS)), i32(_ceil_div(job[4], SEGMENT) - divide(job[3], SEGMENT)))
    return min(i32(share), min(_ceil_div(keys, _MIN_PREFILL_KEYS if is_prefill else PAGE_SIZE), max_splits))


@helper
def _split_start(begin: int, end: int, split: int, num_splits: int, tile_keys: int, is_invariant: int) -> int:
    if is_invariant:
        start = (_ceil_div(end, SEGMENT) - num_splits + split) * SEGMENT if split else 0
    else:
        start = begin + divide(_ceil_div(end - begin, tile_keys) * split, num_splits) * tile_keys
    return i32(min(max(start, begin), end))


@helper
def _write_tasks(
    task: Ints,
    job: _Job,
    shape: _Shape,
    row: int,
    splits: tuple[int, int],
    tile_keys: int,
    is_invariant: int,
    lookahead: Ints,
) -> None:
    """`splits` has the index of the job's first split among its tokens' splits, and the job's number of splits."""
    (token, size, position, begin, end), (group, window, _, prefill_rows) = job, shape
    (is_prefill, tiles, _), (first_split, num_splits) = _measure(job, shape), splits
    tile_rows, index = prefill_rows if is_prefill else DECODE_ROWS, i32(0)
    while index < tiles * num_splits:
        split = divide(index, tiles)
        first_row = ((split + 1) * tiles - 1 - index) * tile_rows  # The tiles with the most keys go first.
        low = max(begin, _first_key(position + divide(first_row, group), window))
        reach = min(_ceil_div(first_row + tile_rows, group), size)
        if ptx.is_given(lookahead):
            reach = i32(reach + lookahead[token + reach - 1])
        high = i32(min(end, position + reach))
        task[NUM_ROWS], task[FIRST_ROW], task[FIRST_TOKEN] = size * group, first_row, token
        task[POSITION], task[TABLE_ROW], task[SPLIT] = position, row, first_split + split
        task[BEGIN] = _split_start(low, high, split, num_splits, tile_keys, is_invariant)
        task[END] = _split_start(low, high, i32(split + 1), num_splits, tile_keys, is_invariant)
        task, index = advance(task, TASK_SIZE), i32(index + 1)


@helper
def _clear(table: Ints, first: int, end: int, stride: int) -> None:
    for step in range(_ceil_div(end - first, ptx.num_threads())):
        index = first + step * ptx.num_threads() + ptx.thread_index()
        if index < end:
            table[index * stride] = 0


def plan_attention(
    positions: Ints,
    rows: Ints,
    starts: Ints,
    num_tokens: int,
    num_sequences: int,
    max_size: int,
    skipped: Ints,
    page_table: Ints,
    table_width: int,
    group: int,
    window: int,
    lookahead: Ints,
    decode_tokens: int,
    prefill_rows: int,
    prefill_keys: int,
    decode_budget: int,
    prefill_budget: int,
    max_splits: int,
    is_invariant: int,
    common: Ints,
    sharing: Ints,
    decode_tasks: Ints,
    num_decode_tasks: int,
    prefill_tasks: Ints,
    num_prefill_tasks: int,
    slots: Ints,
) -> None:
    """Fill both lists of tasks, and slots [tokens, 2]: each token's first slot of partial results, and its splits.

    A padding token has no splits. A sequence gets no tasks, and `merge` leaves it alone, if it has more than `max_size`
    tokens or a nonzero entry in `skipped`, which may be null. Nothing is shared if `page_table` is null.
    common [sequences + 1] and sharing [sequences, 3] are scratch memory. The grid is one block, and each thread takes a
    run of adjacent sequences.
    """
    batch, shape = (positions, rows, starts), (group, window, decode_tokens, prefill_rows)
    each = _ceil_div(num_sequences, ptx.num_threads())
    first = ptx.thread_index() * each
    end = min(first + each, num_sequences)

    for sequence in range(first, end):
        may_share = ptx.is_given(page_table) and sequence > 0
        may_share = may_share and not (_is_skipped(skipped, sequence) or _is_skipped(skipped, sequence - 1))
        common[sequence] = _common_keys(batch, sequence, page_table, table_width, decode_tokens) if may_share else 0
    if first == 0:
        common[num_sequences] = 0
    ptx.barrier()

    decode_work, prefill_work = f32(0), f32(0)
    for sequence in range(first, end):
        _find_sharers(starts, common, sequence, advance(sharing, 3 * sequence))
        for is_own in range(2):
            job = _job(batch, sequence, is_own, sharing, window, max_size, skipped)
            is_prefill, tiles, keys = _measure(job, shape)
            work = f32(tiles) * f32(keys) if job[0] == starts[sequence] else f32(0)  # A shared job counts once.
            decode_work += f32(0) if is_prefill else work
            prefill_work += work if is_prefill else f32(0)
    rates = (
        ptx.divide_exactly(f32(decode_budget), block_sum(decode_work)),
        ptx.divide_exactly(f32(prefill_budget), block_sum(prefill_work)),
    )

    # The first pass counts each thread's tasks and slots, and the second writes them after those of earlier threads.
    next_decode, next_prefill, next_slot = i32(0), i32(0), i32(0)
    for is_writing in range(2):
        for sequence in range(first, end):
            token_splits = i32(0)
            for is_own in range(2):
                job = _job(batch, sequence, is_own, sharing, window, max_size, skipped)
                num_splits = _count_splits(job, shape, rates, max_splits, is_invariant)
                if num_splits and job[0] == starts[sequence]:
                    is_prefill, tiles, _ = _measure(job, shape)
                    if is_prefill:
                        task, tile_keys = advance(prefill_tasks, next_prefill * TASK_SIZE), prefill_keys
                        next_prefill = i32(next_prefill + tiles * num_splits)
                    else:
                        task, tile_keys = advance(decode_tasks, next_decode * TASK_SIZE), i32(PAGE_SIZE)
                        next_decode = i32(next_decode + tiles * num_splits)
                    if is_writing:
                        splits = token_splits, num_splits
                        _write_tasks(task, job, shape, rows[job[0]], splits, tile_keys, is_invariant, lookahead)
                token_splits = i32(token_splits + num_splits)
            # In batch-invariant mode, even a lone task keeps its running sums in a slot.
            token_slots = token_splits if token_splits > 1 or is_invariant else i32(0)
            token = starts[sequence]
            while is_writing and token < starts[sequence + 1]:
                slots[2 * token] = next_slot + (token - starts[sequence]) * token_slots
                slots[2 * token + 1] = max(token_splits, 1)
                token = i32(token + 1)
            next_slot = i32(next_slot + (starts[sequence + 1] - starts[sequence]) * token_slots)
        if not is_writing:
            next_decode, num_used = block_prefix_sum(next_decode)
            _clear(decode_tasks, num_used, num_decode_tasks, TASK_SIZE)
            next_prefill, num_used = block_prefix_sum(next_prefill)
            _clear(prefill_tasks, num_used, num_prefill_tasks, TASK_SIZE)
            next_slot = block_prefix_sum(next_slot)[0]
    _clear(advance(slots, 1), starts[num_sequences], num_tokens, 2)
