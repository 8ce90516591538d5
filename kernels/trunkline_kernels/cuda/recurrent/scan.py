"""The recurrence of gated DeltaNet and Mamba-2, one token at a time. The package's recurrent.py has the formulas.

Value columns do not affect one another, so even one sequence spreads over hundreds of warps. A few adjacent lanes share
two columns. Each keeps its part of their key dimensions in registers from the first token to the last. The matrices are
stored as the lanes hold them, [warps, registers / 4, WARP, 4], so every access is coalesced.

Shared memory has two tiles of tokens, and one is fetched while the other is used. A token there is its query, its key,
and then (value, value, decay, gain) for each pair of the block's columns.
"""

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.floats import fma, store_floats
from trunkline_kernels.cuda.jit.primitives import WARP, Constant, Floats, Halves, Ints, Registers, advance, f32
from trunkline_kernels.cuda.jit.reductions import lanes_sum

MAX_THREADS = 4 * WARP
_MIN_LANES = 8
_TILE = 8  # Tokens.
_PAIR_BYTES = 16 * MAX_THREADS // _MIN_LANES


def lanes_per_pair(key_dim: int) -> int:
    """The lanes that share two columns. Each has at most 16 key dimensions."""
    return max(_MIN_LANES, key_dim // 16)


def shared_bytes(key_dim: int) -> int:
    return 2 * _TILE * (8 * key_dim + _PAIR_BYTES)


@helper
def _token_address(index: int, key_dim: int) -> int:
    return ptx.shared_memory() + (index & 2 * _TILE - 1) * (8 * key_dim + _PAIR_BYTES)  # type: ignore[no-any-return]


@helper
def _fetch(address: int, source: Floats, offsets: tuple[int, int, int, int], key_dim: int, lanes: int) -> None:
    """Start copying the block's part of one row of `prepared`."""
    (query, key, values, gates), thread = offsets, ptx.thread_index()
    first = 4 * thread
    while first < 2 * key_dim:
        ptx.copy_async(address + 4 * first, source, first + (query if first < key_dim else key - key_dim), True)
        first += 4 * ptx.num_threads()
    place = thread & lanes - 1
    if place < 2:
        target = address + 8 * key_dim + 16 * ptx.divide(thread, lanes) + 8 * place
        ptx.copy_pair_async(target, source, gates if place else values, True)


@helper
def _load_part(address: int, into: Registers, count: int, lanes: int) -> None:
    """Load a lane's dimensions of a query or key. Lanes take turns, four at a time, to avoid bank conflicts."""
    for i in range(count // 4):
        ptx.load_shared_words(address + 16 * (i * lanes + (ptx.thread_index() & lanes - 1)), advance(into, 4 * i))


@helper
def _dots(vector: Registers, left: Registers, right: Registers, count: int, lanes: int) -> tuple[float, float]:
    """Return vector @ each of the two columns."""
    low, high = f32(0), f32(0)
    for i in range(count):
        low, high = fma(vector[i], left[i], low), fma(vector[i], right[i], high)
    return lanes_sum(low, lanes), lanes_sum(high, lanes)


@helper
def _update(
    left: Registers, right: Registers, key: Registers, own: Registers, delta_rule: int, count: int, lanes: int
) -> None:
    """Take two columns through one token. `own` is their values, and the decay and gain."""
    low, high, decay, gain = own[0], own[1], own[2], own[3]
    for i in range(count):
        left[i], right[i] = ptx.multiply_exactly(left[i], decay), ptx.multiply_exactly(right[i], decay)
    if delta_rule:
        recalled = _dots(key, left, right, count, lanes)
        low, high = low - recalled[0], high - recalled[1]
    low, high = low * gain, high * gain
    for i in range(count):
        left[i], right[i] = fma(key[i], low, left[i]), fma(key[i], high, right[i])


def scan(
    prepared: Floats,
    row_size: int,
    positions: Ints,
    rows: Ints,
    starts: Ints,
    state_positions: Ints,
    state: Floats,
    state_stride: int,
    capacity: int,
    skip: Floats,
    num_key_heads: int,
    num_heads: int,
    value_dim: int,
    delta_rule: int,
    num_tokens: int,
    num_sequences: int,
    out: Halves,
    key_dim: Constant,
    lanes: Constant,
    count: Constant,
) -> None:
    """out: [tokens, heads, value_dim]. It leaves the matrices at `commit`. inputs.py explains `prepared`.

    The grid is (blocks of columns, sequences + 1), and a block's columns have one key head. A lane has `count`
    dimensions. The blocks after the last sequence's give the padding tokens zeros.
    """
    sequence, thread = ptx.block_y(), ptx.block_x() * ptx.num_threads() + ptx.thread_index()
    token, column = starts[sequence], 2 * ptx.divide(thread, lanes)
    key_size, value_size = num_key_heads * key_dim, num_heads * value_dim
    if sequence == num_sequences:
        padding = token + (thread & lanes - 1)
        while padding < num_tokens:
            ptx.store_pair(out, padding * value_size + column, f32(0), f32(0))
            padding += lanes
        return
    if token == starts[sequence + 1]:  # A graph's batch is padded with empty sequences.
        return
    row, head = rows[token], ptx.divide(column, value_dim)
    stored, commit = state_positions[2 * row], state_positions[2 * row + 1]
    num_replayed = positions[token] - stored
    total = num_replayed + starts[sequence + 1] - token
    query = ptx.divide(head * num_key_heads, num_heads) * key_dim
    offsets = query, key_size + query, 2 * key_size + column, 2 * key_size + value_size + 2 * head
    skip_weight = skip[head] if ptx.is_given(skip) else f32(0)

    left, right = ptx.registers(count), ptx.registers(count)
    vector, own = ptx.registers(count), ptx.registers(4)
    matrix = advance(state, row * state_stride + (thread >> 5) * WARP * 2 * count + 4 * (thread & WARP - 1))
    for i in range(count):
        left[i] = right[i] = f32(0)
    if stored:
        for i in range(count // 4):
            ptx.load_words(matrix, 8 * i * WARP, advance(left, 4 * i))
            ptx.load_words(matrix, (8 * i + 4) * WARP, advance(right, 4 * i))

    index, fetched = 0, 0
    while index < total:  # The first round only fetches.
        ready = fetched
        while fetched < min(total, ready + _TILE):
            slot = fetched + (num_tokens + sequence * capacity if fetched < num_replayed else token - num_replayed)
            _fetch(_token_address(fetched, key_dim), advance(prepared, slot * row_size), offsets, key_dim, lanes)
            fetched += 1
        while index < ready:
            address = _token_address(index, key_dim)
            ptx.load_shared_words(address + 8 * key_dim + 16 * ptx.divide(ptx.thread_index(), lanes), own)
            _load_part(address + 4 * key_dim, vector, count, lanes)
            _update(left, right, vector, own, delta_rule, count, lanes)
            _load_part(address, vector, count, lanes)
            low, high = _dots(vector, left, right, count, lanes)
            low, high = fma(skip_weight, own[0], low), fma(skip_weight, own[1], high)
            if index >= num_replayed and thread & lanes - 1 == 0:
                ptx.store_pair(out, (token + index - num_replayed) * value_size + column, low, high)
            index += 1
            if stored + index == commit:
                for i in range(count // 4):
                    store_floats(matrix, 8 * i * WARP, advance(left, 4 * i))
                    store_floats(matrix, (8 * i + 4) * WARP, advance(right, 4 * i))
        ptx.wait_for_copies()
        ptx.barrier()
