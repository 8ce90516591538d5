"""The shapes of the pipelined product's blocks, and the layout of one stage in shared memory.

A stage holds one step's columns: the inputs of the block's tokens, the weights of its outputs, and for quantized
weights each run's scales and zero points. Four adjacent lanes share a row, and each takes a quarter of the step's
columns, in chunks of 16 bytes. Every lane's first chunk is in one plane [rows, 4 chunks], its second in the next, and
so on, so that a warp always reads 512 adjacent bytes.
"""

from enum import IntEnum
from typing import NamedTuple

from trunkline_kernels.cuda.jit.primitives import WARP
from trunkline_kernels.cuda.matmul.quantized_linear import UNQUANTIZED
from trunkline_kernels.quantized import GROUP, Code

CHUNK = 16  # Bytes.
ROW = 4 * CHUNK  # The bytes of a row in one plane.
INTEGERS = (Code.INT8, Code.UINT8, Code.UINT4)
CODES = (None, *INTEGERS, Code.FP8)  # None is 16-bit weights.


class Size(IntEnum):
    SMALL = 0
    MEDIUM = 1
    LARGE = 2


class Operand(NamedTuple):
    """The inputs or the weights in a stage."""

    start: int
    rows: int
    planes: int
    plane_bytes: int  # With padding, which puts the chunks that four lanes copy in different banks.


class Tile(NamedTuple):
    code: int
    is_chunk_major: bool  # The codes are [chunks, outputs, CHUNK], and not [outputs, chunks, CHUNK].
    has_zeros: bool
    columns: int  # In a step.
    threads: int
    output_warps: int  # The warps side by side along the outputs. Any others take further tokens.
    warp_tokens: int
    lane_outputs: int  # A lane has this many adjacent outputs, and a warp eight times as many.
    whole_chunks: int  # For this many of them, the registers hold a whole chunk. The rest are loaded by halves.
    stages: int
    stage_bytes: int
    scales: int  # Where the scales [4 runs, outputs] start. Zero points follow, eight in each chunk.
    inputs: Operand
    weights: Operand


def _tile(code: Code | None, size: Size) -> Tile:
    # Warps along the tokens and along the outputs, tokens of a warp, outputs of a lane, and stages. A large tile's step
    # is longer than the memory's latency, so it needs few stages. Each fits the 99 KiB that sm_89 gives a block.
    if size is Size.SMALL:
        shape = 1, 2, 16, 2, 8
    elif size is Size.MEDIUM:
        shape = 1, 4, 32, 2, 4
    else:
        shape = (2, 2, 64, 8, 3) if code is None else (1, 16 // code.bits, 64, 8, 2)
    token_warps, output_warps, warp_tokens, lane_outputs, stages = shape
    whole_chunks = {None: 8, Code.FP8: 0}.get(code, 2) if size is Size.LARGE else lane_outputs
    has_zeros = code in (Code.UINT8, Code.UINT4)
    columns = 64 if code is None else 4 * GROUP

    def operand(start: int, rows: int, bits: int) -> Operand:
        planes = columns * bits // 8 // ROW
        return Operand(start=start, rows=rows, planes=planes, plane_bytes=rows * ROW + ROW // planes)

    inputs = operand(0, token_warps * warp_tokens, 16)
    outputs = 8 * lane_outputs * output_warps
    weights = operand(inputs.planes * inputs.plane_bytes, outputs, 16 if code is None else code.bits)
    scales = weights.start + weights.planes * weights.plane_bytes
    return Tile(
        code=UNQUANTIZED if code is None else int(code),
        is_chunk_major=code in INTEGERS,
        has_zeros=has_zeros,
        columns=columns,
        threads=token_warps * output_warps * WARP,
        output_warps=output_warps,
        warp_tokens=warp_tokens,
        lane_outputs=lane_outputs,
        whole_chunks=whole_chunks,
        stages=stages,
        stage_bytes=scales + (0 if code is None else 4 * outputs * (4 if has_zeros else 2)),
        scales=scales,
        inputs=inputs,
        weights=weights,
    )


def tile_index(code: Code | None, size: Size) -> int:
    return CODES.index(code) * len(Size) + size


TILES = tuple(_tile(code, size) for code in CODES for size in Size)
