"""Copies one step of the pipelined product to shared memory. Four adjacent lanes copy 64 adjacent bytes.

An address is made from step 0's in one multiply-add. Advancing it from step to step would take more instructions.
"""

from typing import NamedTuple

from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit import stages
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.primitives import VECTOR, Halves, Ints, Registers, advance, i32
from trunkline_kernels.cuda.matmul.quantized_linear import UNQUANTIZED, Weight, padded_outputs
from trunkline_kernels.cuda.matmul.tiles import CHUNK, ROW, Operand, Tile

_AHEAD = 128  # A chunk-major address is this many outputs ahead, because a copy's offset has 12 bits and a sign.


class Tokens(NamedTuple):
    """A block's `count` tokens. Token i writes row `first + i`, or row `rows[first + i]` if `rows` is not null.

    It reads that row, divided by `rows_per_input`, of x [inputs, row_size].
    """

    x: Halves
    row_size: int
    rows: Ints
    rows_per_input: int
    first: int
    count: int  # type: ignore[assignment]


class _Rows(NamedTuple):
    """What one thread copies of the inputs, or of the weights."""

    addresses: Registers  # Of its first chunk in each of its rows, in step 0.
    target: int  # Where the first of them goes in a stage.
    skipped: int  # The chunks of step 0 that lie before the start of a row.
    chunk_stride: int  # The chunks from one of a row's to the next.
    step_bytes: int
    num_real: int  # The tokens that a small tile has.


class _Groups(NamedTuple):
    """One thread copies the scales and zero points of eight outputs, for one of a step's runs."""

    addresses: Registers  # Of its scales and of its zero points, in step 0.
    target: int
    num_skipped: int  # In step 0, how far its scales would lie before the first group.
    is_skipped: bool
    step_bytes: tuple[int, int]  # Of the scales and of the zero points.


Sources = tuple[_Rows, _Rows, _Groups]


@helper
def row_of(tokens: Tokens, token: int) -> int:
    return i32(tokens.rows[tokens.first + token] if ptx.is_given(tokens.rows) else tokens.first + token)


@helper
def _slot(output: int, tile: Tile) -> int:
    """An output's row in a stage. Every lane's first output comes first, then every lane's second, and so on."""
    return (output & (tile.lane_outputs - 1)) * 8 * tile.output_warps + i32(ptx.divide(output, tile.lane_outputs))


@helper
def _target(slot: int, operand: Operand) -> int:
    lane = ptx.thread_index() & 3
    chunk = (lane & (operand.planes - 1)) * operand.plane_bytes + ptx.divide(lane, operand.planes) * CHUNK
    return i32(operand.start + slot * ROW + chunk)


@helper
def _keep(address: int) -> int:
    """Like `stages.keep`, through shared memory, because two shuffles would not leave it in a pair of registers."""
    scratch = ptx.shared_memory() + 8 * ptx.thread_index()
    stages.store_address(scratch, address)
    ptx.barrier()
    kept: int = stages.load_address(scratch)
    ptx.barrier()
    return kept


@helper
def _find_inputs(tokens: Tokens, skipped: int, addresses: Registers, tile: Tile) -> _Rows:
    own, rows_at_once = ptx.thread_index() >> 2, tile.threads >> 2
    column = (ptx.thread_index() & 3) * VECTOR - skipped
    for i in range(8):
        if i * rows_at_once < tile.inputs.rows:
            row = ptx.divide(row_of(tokens, i32(min(own + i * rows_at_once, tokens.count - 1))), tokens.rows_per_input)
            addresses[i] = _keep(stages.address_of(advance(tokens.x, row * tokens.row_size + column)))
    target, step_bytes = stages.keep(_target(own, tile.inputs)), tile.inputs.planes * ROW
    return _Rows(addresses, target, skipped >> 3, 1, step_bytes, tokens.count)


@helper
def _find_weights(weight: Weight, first_output: int, skipped: int, addresses: Registers, tile: Tile) -> _Rows:
    own, rows_at_once, each = ptx.thread_index() >> 2, tile.threads >> 2, tile.lane_outputs
    own = own & -2 * each | (own & 1) * each | own >> 1 & (each - 1)  # Adjacent threads then write to different banks.
    chunk_columns = tile.columns // (4 * tile.weights.planes)
    stride = weight.num_outputs if tile.is_chunk_major else 1
    num_skipped = i32(skipped // chunk_columns)
    chunk = (ptx.thread_index() & 3) - num_skipped
    for i in range(8):
        if i * rows_at_once < tile.weights.rows and (i == 0 or not tile.is_chunk_major):
            output = first_output + own + _AHEAD
            if not tile.is_chunk_major:
                output = min(first_output + own + i * rows_at_once, weight.num_outputs - 1) * ptx.divide(
                    weight.num_columns, chunk_columns
                )
            addresses[i] = _keep(stages.address_of(weight.codes) + (output + chunk * stride) * CHUNK)
    target = stages.keep(_target(_slot(own, tile), tile.weights))
    return _Rows(addresses, target, num_skipped, stride, stages.keep(stride * tile.weights.planes * ROW), i32(0))


@helper
def _find_groups(weight: Weight, first_output: int, skipped: int, addresses: Registers, tile: Tile) -> _Groups:
    """A step has a whole number of groups, unless one group is as wide as the matrix."""
    thread, row_size = ptx.thread_index(), padded_outputs(weight.num_outputs)
    per_step = 0 if weight.group >= weight.num_columns else ptx.divide(tile.columns, max(weight.group, 1))
    run = ptx.divide(8 * thread, tile.weights.rows) - (skipped >> 5)
    output = min(first_output + (8 * thread & (tile.weights.rows - 1)), row_size - 8)
    index = (run * per_step >> 2) * row_size + output
    if tile.code != UNQUANTIZED:
        addresses[0] = _keep(stages.address_of(weight.scales) + 2 * index)
    if tile.has_zeros:
        addresses[1] = _keep(stages.address_of(weight.zeros) + index)
    return _Groups(
        addresses,
        stages.keep(CHUNK * thread),
        max(-(run * per_step >> 2), 0) * row_size,
        run < 0,
        (stages.keep(2 * per_step * row_size), stages.keep(per_step * row_size)),
    )


@helper
def find_sources(tokens: Tokens, weight: Weight, first_output: int, addresses: Registers, tile: Tile) -> Sources:
    """`addresses` has room for 18."""
    skipped = -weight.num_columns & (tile.columns - 1)
    return (
        _find_inputs(tokens, skipped, addresses, tile),
        _find_weights(weight, first_output, skipped, advance(addresses, 8), tile),
        _find_groups(weight, first_output, skipped, advance(addresses, 16), tile),
    )


@helper
def _fetch_rows(rows: _Rows, step: int, stage: int, is_step_0: bool, is_weights: bool, tile: Tile) -> None:
    """The skipped chunks become zeros. So do a small tile's missing tokens, which in others repeat the last."""
    thread, operand, rows_at_once = ptx.thread_index(), tile.weights if is_weights else tile.inputs, tile.threads >> 2
    skipped, target = rows.skipped if is_step_0 else 0, i32(stage + rows.target)
    for i in range(8):
        first_row = i * rows_at_once
        # Chunk-major rows are a constant apart, so one address does for all. They may pass the matrix's last output.
        own, distance = (0, (first_row - _AHEAD) * CHUNK) if is_weights and tile.is_chunk_major else (i, 0)
        source = ptx.as_bytes(stages.add_product(rows.addresses[own], step, rows.step_bytes))
        for part in range(4):
            if first_row < operand.rows and part < operand.planes:
                is_inside = skipped == 0 or 4 * part + (thread & 3) >= skipped
                is_real = is_inside and (operand.rows > 16 or first_row + (thread >> 2) < rows.num_real)
                offset = (4 * part if is_inside else skipped - (thread & 3)) * rows.chunk_stride * CHUNK + distance
                place = (_slot(first_row, tile) if is_weights else first_row) * ROW + part * ROW // operand.planes
                ptx.copy_async(target + place, source, offset, is_real)


@helper
def _fetch_groups(groups: _Groups, step: int, stage: int, is_step_0: bool, tile: Tile) -> None:
    outputs, is_real = tile.weights.rows, not (is_step_0 and groups.is_skipped)
    if outputs == 2 * tile.threads or ptx.thread_index() < outputs >> 1:
        ahead, start = 0 if is_real else groups.num_skipped, i32(stage + groups.target) + tile.scales
        scales = stages.add_product(groups.addresses[0], step, groups.step_bytes[0])
        ptx.copy_async(start, ptx.as_shorts(scales), ahead, is_real)
        if tile.has_zeros:
            zeros = stages.add_product(groups.addresses[1], step, groups.step_bytes[1])
            ptx.copy_pair_async(start + 8 * outputs, ptx.as_bytes(zeros), ahead, is_real)


@helper
def fetch(sources: Sources, step: int, stage: int, is_step_0: bool, tile: Tile) -> None:
    """Start copying `step` to the shared address `stage`. A constant `is_step_0` removes the checks of bounds."""
    _fetch_rows(sources[0], step, stage, is_step_0, False, tile)
    _fetch_rows(sources[1], step, stage, is_step_0, True, tile)
    if tile.code != UNQUANTIZED:
        _fetch_groups(sources[2], step, stage, is_step_0, tile)
