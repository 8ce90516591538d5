"""One block's part of out = x @ weight.T + bias, with several steps of columns in flight. tiles.py has the layouts.

The weights are the tensor cores' left operand, so a product takes 16 outputs and as few as 8 tokens. Each output is one
float32 sum over the steps in order, and a column has the same place in the operands in every size of tile. So a token's
bits depend on neither the tile nor its row in it.

The steps are counted back from the last column. Only the first can be partial, so the main loop checks no bounds.
"""

from typing import NamedTuple

from trunkline_kernels.cuda.jit import pairs, stages
from trunkline_kernels.cuda.jit import primitives as ptx
from trunkline_kernels.cuda.jit.compiler import helper
from trunkline_kernels.cuda.jit.floats import fma, store_floats
from trunkline_kernels.cuda.jit.primitives import WARP, Floats, Halves, Registers, Shorts, advance, f32, i32
from trunkline_kernels.cuda.matmul.fetch import Sources, Tokens, fetch, find_sources, row_of
from trunkline_kernels.cuda.matmul.quantized_linear import UNQUANTIZED, Weight
from trunkline_kernels.cuda.matmul.tiles import CHUNK, ROW, Tile
from trunkline_kernels.cuda.matmul.widen import FACTORS, copy_pair, make_factors, widen


class Target(NamedTuple):
    """out [rows, row_size] gets sums * factor + bias. If `partials` is not null, that gets them instead, in float32."""

    out: Halves
    partials: Floats
    row_size: int
    bias: Shorts
    factor: float


class _Reads(NamedTuple):
    """Where a lane's first inputs, weights and scales are, within their parts of a stage."""

    inputs: int
    weights: int
    scales: int


@helper
def _warp_place(tile: Tile) -> tuple[int, int]:
    """This warp's first token and first output in the tile."""
    warp = ptx.thread_index() >> 5
    token = 0 if tile.warp_tokens == tile.inputs.rows else ptx.divide(warp, tile.output_warps) * tile.warp_tokens
    return i32(token), i32((warp & (tile.output_warps - 1)) * 8 * tile.lane_outputs)


@helper
def _find_reads(tile: Tile) -> _Reads:
    lane, (token, output) = ptx.thread_index() & (WARP - 1), _warp_place(tile)
    index = (lane & 3) * tile.weights.rows + output + (lane >> 2) * tile.lane_outputs
    inputs = stages.keep(token * ROW + lane * CHUNK)
    thread = (
        ptx.thread_index()
        if tile.output_warps * WARP == tile.threads
        else ptx.thread_index() & (tile.output_warps * WARP - 1)
    )
    weights = stages.keep(thread * CHUNK)
    return _Reads(inputs, weights, stages.keep(2 * index))


@helper
def _load_factors(like: Halves, reads: _Reads, stage: int, factors: Registers, tile: Tile) -> None:
    scales, zeros = pairs.words(4), pairs.words(2)
    is_wide, zeros[0], zeros[1] = tile.lane_outputs == 8, 0, 0
    scales_at = i32(stage + reads.scales) + tile.scales
    zeros_at = (scales_at if is_wide else scales_at & -16 | scales_at >> 1 & 4) + 8 * tile.weights.rows
    if is_wide:
        stages.load_four_words(scales_at, scales)
    else:
        stages.load_word(scales_at, scales)
    if tile.has_zeros:
        if is_wide:
            stages.load_two_words(zeros_at, zeros)
        else:
            stages.load_word(zeros_at, zeros)
    for i in range(4):
        if 2 * i < tile.lane_outputs:
            first_zero = 2 * (i & 1) if is_wide else reads.scales >> 1 & 2
            make_factors(like, scales[i], zeros[i >> 1], first_zero, advance(factors, FACTORS * i), tile.code)


@helper
def _multiply_part(
    like: Halves,
    reads: _Reads,
    stage: int,
    part: int,
    codes: Registers,
    factors: Registers,
    sums: Registers,
    tile: Tile,
) -> None:
    """Multiply a lane's eight columns in plane `part` of the inputs. `codes` keeps a chunk of each of its outputs."""
    inputs_at = i32(stage + reads.inputs) + part * tile.inputs.plane_bytes
    weights_at = i32(stage + reads.weights) + tile.weights.start
    parts_per_chunk, weights, inputs = tile.inputs.planes // tile.weights.planes, pairs.words(32), pairs.words(4)
    place = part % parts_per_chunk
    for i in range(8):
        if i < tile.lane_outputs:
            chunk = advance(codes, 4 * i)
            chunk_at = weights_at + part // parts_per_chunk * tile.weights.plane_bytes + 8 * tile.output_warps * i * ROW
            if i < tile.whole_chunks:
                if place == 0:
                    stages.load_four_words(chunk_at, chunk)
            elif 2 * place % parts_per_chunk == 0:
                half = 2 * place // parts_per_chunk
                stages.load_two_words(chunk_at + 8 * half, advance(chunk, 2 * half))
            for pair in range(4):
                if tile.code == UNQUANTIZED:
                    word = copy_pair(like, chunk[pair])
                else:
                    word = widen(
                        like, chunk, 4 * place + pair, advance(factors, FACTORS * (i >> 1)), i & 1 == 1, tile.code
                    )
                weights[8 * (i >> 1) + 2 * pair + (i & 1)] = word
    for eight in range(8):
        if 8 * eight < tile.warp_tokens:
            stages.load_four_words(inputs_at + 8 * eight * ROW, inputs)
            for i in range(8):
                if 2 * (i & 3) < tile.lane_outputs:
                    left, right = advance(weights, 8 * (i & 3) + 4 * (i >> 2)), advance(inputs, 2 * (i >> 2))
                    pairs.multiply_words(like, left, right, advance(sums, 16 * eight + 4 * (i & 3)))


@helper
def _step(
    like: Halves,
    sources: Sources,
    reads: _Reads,
    places: tuple[int, int],
    step: int,
    end: int,
    sums: Registers,
    tile: Tile,
) -> None:
    """Multiply the stage at the first of `places`, while `step` is copied to the second, where the last one was."""
    (stage, free), codes, factors = places, pairs.words(32), pairs.words(12)
    stages.wait_for_groups(tile.stages - 2)
    ptx.barrier()
    if step < end:
        fetch(sources, step, free, False, tile)
    stages.commit_copies()
    if tile.code != UNQUANTIZED:
        _load_factors(like, reads, stage, factors, tile)
    _multiply_part(like, reads, stage, 0, codes, factors, sums, tile)
    _multiply_part(like, reads, stage, 1, codes, factors, sums, tile)
    if tile.inputs.planes == 4:
        _multiply_part(like, reads, stage, 2, codes, factors, sums, tile)
        _multiply_part(like, reads, stage, 3, codes, factors, sums, tile)


@helper
def _store_row(target: Target, index: int, values: Registers, num_left: int, tile: Tile) -> None:
    """Tiles with eight outputs a lane, and partial sums, need rows of a multiple of eight outputs."""
    if tile.lane_outputs == 8:
        if ptx.is_given(target.partials):
            store_floats(target.partials, index, values)
            store_floats(target.partials, index + 4, advance(values, 4))
        else:
            ptx.store_vector(target.out, index, values)
    elif ptx.is_given(target.partials):
        ptx.store_words(target.partials, index, ptx.bits_of(values[0]), ptx.bits_of(values[1]))
    else:
        pairs.store_half(target.out, index, values[0])
        if num_left > 1:
            pairs.store_half(target.out, index + 1, values[1])


@helper
def _store(tokens: Tokens, weight: Weight, target: Target, first_output: int, sums: Registers, tile: Tile) -> None:
    lane, (first_token, output) = ptx.thread_index() & (WARP - 1), _warp_place(tile)
    output = i32(first_output + output + (lane >> 2) * tile.lane_outputs)
    factors, biases, values = ptx.registers(8), ptx.registers(8), ptx.registers(8)
    for i in range(8):
        if i < tile.lane_outputs:
            own = min(output + i, weight.num_outputs - 1)
            factors[i] = target.factor * (weight.global_scales[own] if ptx.is_given(weight.global_scales) else f32(1))
            biases[i] = ptx.load_half(target.out, target.bias, own) if ptx.is_given(target.bias) else f32(0)
    for eight in range(8):
        for second in range(2):
            token = i32(first_token + 8 * eight + 2 * (lane & 3) + second)
            if 8 * eight < tile.warp_tokens and token < tokens.count and output < weight.num_outputs:
                for i in range(8):
                    if i < tile.lane_outputs:
                        values[i] = fma(sums[16 * eight + 2 * i + second], factors[i], biases[i])
                _store_row(
                    target, row_of(tokens, token) * target.row_size + output, values, weight.num_outputs - output, tile
                )


@helper
def multiply_block(
    tokens: Tokens, weight: Weight, target: Target, first_output: int, first_step: int, max_steps: int, tile: Tile
) -> None:
    """Sum up to `max_steps` steps from `first_step` on, for the tile's outputs from `first_output` on."""
    end = i32(min(first_step + max_steps, ptx.divide(weight.num_columns + tile.columns - 1, tile.columns)))
    addresses, sums = pairs.addresses(18), ptx.registers(128)
    sources = find_sources(tokens, weight, first_output, addresses, tile)
    reads = _find_reads(tile)
    for i in range(128):
        sums[i] = f32(0)

    start, step = ptx.shared_memory(), i32(first_step)  # The next step to fetch, which runs on past the end.
    filled, last = start, i32(start + (tile.stages - 1) * tile.stage_bytes)
    while filled != last:
        if step < end:
            fetch(sources, step, filled, step == 0, tile)
        stages.commit_copies()
        step, filled = i32(step + 1), i32(filled + tile.stage_bytes)

    stage = start
    while True:
        _step(tokens.x, sources, reads, (stage, filled), step, end, sums, tile)
        if step >= i32(end + tile.stages - 2):
            break
        step = i32(step + 1)
        if tile.stages == 2:  # With both stages in one trip, their addresses are constants.
            _step(tokens.x, sources, reads, (filled, stage), step, end, sums, tile)
            if step >= end:
                break
            step = i32(step + 1)
        else:
            filled, stage = stage, start if stage == last else i32(stage + tile.stage_bytes)
    _store(tokens, weight, target, first_output, sums, tile)
