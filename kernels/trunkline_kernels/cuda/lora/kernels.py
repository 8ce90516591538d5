"""LoRA's two products on tensor cores, over tiles of 16 tokens of one slot. The factors have the reference's layout.

Operands go from global memory straight to registers, since each is used once. A product's inputs may be taken in any
order if both operands agree on it, which lets each lane load adjacent ones. The order of a sum depends only on the
part's shape, so a token's bits do not depend on the batch.
"""

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.floats import fma
from trunkline_kernels.cuda.jit.pairs import store_half
from trunkline_kernels.cuda.jit.primitives import VECTOR, WARP, Floats, Halves, Ints, Registers, advance, f32
from trunkline_kernels.lora import ALIGNMENT, ENTRY_INTS, LORA_TILE, PART_INTS, RANK_UNIT, TILE_INTS

SHRINK_WARPS, EXPAND_WARPS = 16, 8
TILE_SUMS = LORA_TILE * RANK_UNIT
SHRINK_SHARED_BYTES = 4 * SHRINK_WARPS * TILE_SUMS
WARP_COLUMNS = 32


@helper
def _round_up(size: int, unit: int) -> int:
    return size + (-size & (unit - 1))


@helper
def _slot_of(tile: Ints, store: Halves, slot_units: int) -> Halves:
    return advance(store, (tile[0] - 1) * slot_units * ALIGNMENT)


@helper
def _load_or_zeros(source: Halves, index: int, is_real: bool, into: Registers) -> None:
    for i in range(4):
        into[i] = f32(0)
    if is_real:
        ptx.load_words(source, index, into)


def lora_shrink(
    tiles: Ints,
    order: Ints,
    parts: Ints,
    num_parts: int,
    store: Halves,
    slot_units: int,
    first_entry: int,
    shrunk: Floats,
    max_rank: int,
    x: Halves,
    x_width: int,
) -> None:
    """shrunk [places in `order`, parts, max_rank] = x @ A.T. The grid is (tiles, parts, max_rank / RANK_UNIT).

    The warps take turns over the inputs, and their sums are added in order.
    """
    tile, index, first_rank = advance(tiles, ptx.block_x() * TILE_INTS), ptx.block_y(), ptx.block_z() * RANK_UNIT
    first, count = tile[1], tile[2]
    if tile[0] == 0 or count == 0:
        return
    slot = _slot_of(tile, store, slot_units)
    entry, part = advance(ptx.as_ints(slot), (first_entry + index) * ENTRY_INTS), advance(parts, index * PART_INTS)
    if first_rank >= entry[0]:
        return
    thread, num_inputs = ptx.thread_index(), part[1]
    warp, row, quarter = thread >> 5, thread >> 2 & 7, thread & 3
    pitch = _round_up(num_inputs, ALIGNMENT)
    a = advance(slot, entry[2] * ALIGNMENT + (first_rank + row) * pitch)
    # Rows past the tile's end repeat its last token, and are not stored.
    upper = advance(x, order[first + min(row, count - 1)] * x_width + part[0])
    lower = advance(x, order[first + min(row + 8, count - 1)] * x_width + part[0])

    sums, x0, x1, a0, a1 = ptx.registers(8), ptx.registers(4), ptx.registers(4), ptx.registers(4), ptx.registers(4)
    for i in range(8):
        sums[i] = f32(0)
    start = warp * ALIGNMENT
    while start < num_inputs:
        k = start + quarter * VECTOR
        _load_or_zeros(upper, k, k < num_inputs, x0)
        _load_or_zeros(lower, k, k < num_inputs, x1)
        ptx.load_words(a, k, a0)
        ptx.load_words(a, 8 * pitch + k, a1)
        ptx.multiply(x, ptx.fragment_of(x0[0], x1[0], x0[1], x1[1]), ptx.fragment_of(a0[0], a0[1], a1[0], a1[1]), sums)
        ptx.multiply(x, ptx.fragment_of(x0[2], x1[2], x0[3], x1[3]), ptx.fragment_of(a0[2], a0[3], a1[2], a1[3]), sums)
        start += SHRINK_WARPS * ALIGNMENT

    for i in range(8):
        place = (row + 8 * (i >> 1 & 1)) * RANK_UNIT + 2 * quarter + (i & 1) + 8 * (i >> 2)
        ptx.store_shared(ptx.shared_memory() + 4 * (warp * TILE_SUMS + place), sums[i])
    ptx.barrier()
    if thread < count * RANK_UNIT:
        total = f32(0)
        for each in range(SHRINK_WARPS):
            total += ptx.load_shared(ptx.shared_memory() + 4 * (each * TILE_SUMS + thread))
        shrunk[((first + (thread >> 4)) * num_parts + index) * max_rank + first_rank + (thread & 15)] = total


def lora_look_up(
    tiles: Ints,
    order: Ints,
    parts: Ints,
    num_parts: int,
    store: Halves,
    slot_units: int,
    first_entry: int,
    shrunk: Floats,
    max_rank: int,
    ids: Ints,
) -> None:
    """`lora_shrink` for an embedding, whose inputs are token ids. Each of TILE_SUMS threads copies one value of A."""
    tile, index = advance(tiles, ptx.block_x() * TILE_INTS), ptx.block_y()
    row, rank = ptx.thread_index() >> 4, ptx.block_z() * RANK_UNIT + (ptx.thread_index() & 15)
    if tile[0] == 0 or row >= tile[2]:
        return
    slot, place = _slot_of(tile, store, slot_units), tile[1] + row
    entry = advance(ptx.as_ints(slot), (first_entry + index) * ENTRY_INTS)
    if rank < _round_up(entry[0], RANK_UNIT):
        own = entry[2] * ALIGNMENT + rank * _round_up(parts[index * PART_INTS + 1], ALIGNMENT) + ids[order[place]]
        shrunk[(place * num_parts + index) * max_rank + rank] = ptx.load_half(store, slot, own)


@helper
def _add_to_row(out: Halves, sums: Registers, half: int, scale: float, width: int, is_aligned: int) -> None:
    """out[:width] += scale * the lane's sums of the tile's upper or lower half. `width` may exceed VECTOR."""
    values = ptx.registers(VECTOR)
    if is_aligned:
        ptx.load_vector(out, 0, values)
        for i in range(VECTOR):
            values[i] = fma(scale, sums[4 * (i >> 1) + 2 * half + (i & 1)], values[i])
        ptx.store_vector(out, 0, values)
    else:
        for i in range(VECTOR):
            if i < width:
                store_half(out, i, fma(scale, sums[4 * (i >> 1) + 2 * half + (i & 1)], ptx.load_half(out, out, i)))


def lora_expand(
    tiles: Ints,
    order: Ints,
    parts: Ints,
    num_parts: int,
    store: Halves,
    slot_units: int,
    first_entry: int,
    shrunk: Floats,
    max_rank: int,
    out: Halves,
    out_width: int,
    is_aligned: int,
) -> None:
    """out += scale * shrunk @ B.T. The grid is (tiles, parts, blocks of columns), and a warp takes WARP_COLUMNS.

    B's rows are taken in an order that leaves each lane with eight adjacent outputs of two tokens. With `is_aligned`,
    those are one 128-bit vector.
    """
    tile, index = advance(tiles, ptx.block_x() * TILE_INTS), ptx.block_y()
    first, count = tile[1], tile[2]
    if tile[0] == 0 or count == 0:
        return
    slot, thread = _slot_of(tile, store, slot_units), ptx.thread_index()
    entry, part = advance(ptx.as_ints(slot), (first_entry + index) * ENTRY_INTS), advance(parts, index * PART_INTS)
    column, depth = (ptx.block_z() * EXPAND_WARPS + (thread >> 5)) * WARP_COLUMNS, _round_up(entry[0], RANK_UNIT)
    if depth == 0 or column >= part[3]:
        return
    row, quarter = (thread & (WARP - 1)) >> 2, thread & 3
    upper = advance(shrunk, ((first + min(row, count - 1)) * num_parts + index) * max_rank + 4 * quarter)
    lower = advance(shrunk, ((first + min(row + 8, count - 1)) * num_parts + index) * max_rank + 4 * quarter)
    b = advance(slot, entry[3] * ALIGNMENT + (column + 8 * (row >> 1) + (row & 1)) * depth + 4 * quarter)

    sums, inputs, x0, x1 = ptx.registers(16), ptx.registers(8), ptx.registers(4), ptx.registers(4)
    for i in range(16):
        sums[i] = f32(0)
    rank = 0
    while rank < depth:
        ptx.load_words(upper, rank, x0)
        ptx.load_words(lower, rank, x1)
        for i in range(4):
            inputs[4 * (i >> 1) + (i & 1)], inputs[4 * (i >> 1) + 2 + (i & 1)] = x0[i], x1[i]
        left = ptx.pack_fragment(out, inputs)
        for i in range(2):
            b0 = ptx.as_floats(advance(b, 4 * i * depth + rank))
            b1 = ptx.as_floats(advance(b, (4 * i + 2) * depth + rank))
            ptx.multiply(out, left, ptx.fragment_of(b0[0], b0[1], b1[0], b1[1]), advance(sums, 8 * i))
        rank += RANK_UNIT

    column += VECTOR * quarter
    for half in range(2):
        if row + 8 * half < count and column < part[3]:
            own = advance(out, order[first + row + 8 * half] * out_width + part[2] + column)
            _add_to_row(own, sums, half, ptx.float_from_bits(entry[1]), part[3] - column, is_aligned)
