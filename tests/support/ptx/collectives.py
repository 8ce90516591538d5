"""Instructions that a whole warp executes together.

The layouts follow the formulas of the PTX ISA ("Matrix Fragments for mma.m16n8k16 with floating point type", and
"ldmatrix"), and share nothing with the kernels.
"""

import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tests.support.ptx.arithmetic import widen
from tests.support.ptx.program import Instruction, PtxError
from tests.support.ptx.transfers import address_reader
from tests.support.ptx.warp import LANES, Action, Warp, reader

_LANE = np.arange(LANES)[:, None]
_GROUP, _IN_GROUP = _LANE >> 2, _LANE % 4
_A, _B, _C = np.arange(8), np.arange(4), np.arange(4)
# The (row, column) of each [lane, element].
_A_PLACES = (
    _GROUP + np.where((_A < 2) | ((_A >= 4) & (_A < 6)), 0, 8),
    _IN_GROUP * 2 + (_A & 1) + np.where(_A < 4, 0, 8),
)
_B_PLACES = _IN_GROUP * 2 + (_B & 1) + np.where(_B < 2, 0, 8), _GROUP + 0 * _B
_C_PLACES = _GROUP + np.where(_C < 2, 0, 8), _IN_GROUP * 2 + (_C & 1)


def _flat_places(places: tuple[NDArray, NDArray], columns: int, per_register: int) -> NDArray:
    """The index in the flattened matrix of each [register, lane, element of the register]."""
    rows, across = places
    return (rows * columns + across).reshape(LANES, -1, per_register).swapaxes(0, 1).ravel()


_A_SOURCES = np.argsort(_flat_places(_A_PLACES, 16, 2)).reshape(16, 16)
_B_SOURCES = np.argsort(_flat_places(_B_PLACES, 8, 2)).reshape(16, 8)
_C_TARGETS = _flat_places(_C_PLACES, 8, 1)


def decode(instruction: Instruction) -> Action:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode == "shfl.sync.bfly.b32" and operands[3:] == ("31", "-1") and "|" not in operands[0]:
        return _shuffle(*operands[:3])
    if opcode == "shfl.sync.idx.b32" and operands[2:] == ("0", "31", "-1") and "|" not in operands[0]:
        values = reader(operands[1], "b32")
        return lambda warp: warp.write(operands[0], values(warp)[::LANES].repeat(LANES))
    if found := re.fullmatch(r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16", opcode):
        return _load_matrices(*operands, transposed=bool(found[1]))
    if found := re.fullmatch(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(bf16|f16)\.\1\.f32", opcode):
        return _multiply(*operands, half=found[1])
    raise PtxError(f"{instruction.text} is not modelled")


def _shuffle(target: str, source: str, mask: str) -> Action:
    values, masks = reader(source, "b32"), reader(mask, "s32")
    return lambda warp: warp.write(target, values(warp)[np.arange(warp.size) ^ (masks(warp) & 31)])


def _load_matrices(targets: tuple[str, ...], source: str, transposed: bool) -> Action:
    addresses = address_reader(source, "shared")

    def load(warp: Warp) -> None:
        matrices = warp.shared.load(warp.active_blocks(), addresses(warp), 4).view(np.uint16).reshape(-1, 4, 8, 8)
        if transposed:
            matrices = np.ascontiguousarray(matrices.swapaxes(2, 3))
        # Four consecutive lanes receive one row, two elements each.
        words = matrices.view(np.uint32).reshape(-1, 4, LANES)
        for index, name in enumerate(targets):
            warp.write_active(name, words[:, index].ravel())

    return load


def _multiply(d: tuple[str, ...], a: tuple[str, ...], b: tuple[str, ...], c: tuple[str, ...], half: str) -> Action:
    read_a, read_b, read_c = ([reader(name, "b32") for name in names] for names in (a, b, c))

    def fragment(warp: Warp, readers: list[Callable[[Warp], NDArray]]) -> NDArray:
        """[active warps, registers * lanes] words."""
        words = np.concatenate([read(warp).reshape(-1, LANES) for read in readers], axis=1)
        return words if warp.all_active else words.compress(warp.active[::LANES], axis=0)

    def matrix(words: NDArray, sources: NDArray) -> NDArray:
        return widen(words.view(np.uint16).take(sources, axis=1), half)

    def multiply(warp: Warp) -> None:
        product = matrix(fragment(warp, read_a), _A_SOURCES) @ matrix(fragment(warp, read_b), _B_SOURCES)
        sums = product.reshape(-1, 16 * 8).take(_C_TARGETS, axis=1) + fragment(warp, read_c).view(np.float32)
        for name, values in zip(d, sums.reshape(-1, len(d), LANES).swapaxes(0, 1), strict=True):
            warp.write_active(name, values.ravel())

    return multiply
