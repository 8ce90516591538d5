"""Loads, stores and asynchronous copies."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tests.support.ptx.program import Instruction, Operand, PtxError
from tests.support.ptx.warp import TYPES, Action, Warp, reader

_COPIES = (("cp.async.cg.shared.global", "16"), ("cp.async.ca.shared.global", "8"))


def address_reader(operand: str, space: str) -> Callable[[Warp], NDArray]:
    """The active lanes' addresses for an operand such as [%rd1+16]."""
    base, _, offset = operand.strip("[]").partition("+")
    read, displacement = reader(base, "s64" if space == "global" else "u32"), np.array(int(offset or 0))
    return lambda warp: warp.of_active(read(warp)).astype(np.int64, copy=False) + displacement


def decode(instruction: Instruction) -> Action:
    opcode, operands = instruction.opcode, instruction.operands
    # No kernel takes the generic address of shared memory, so a generic load is a global one.
    opcode = re.sub(r"^ld(?=\.[busf]\d+$)", "ld.global", opcode).replace("ld.volatile.shared", "ld.shared")
    if found := re.fullmatch(r"ld\.param\.([us]32|u64|f32)", opcode):
        return _load_parameter(operands[0], operands[1].strip("[]"), found[1])
    if found := re.fullmatch(r"(ld|st)\.(global|shared)(?:\.v[24])?\.([bus](?:32|64)|f32)", opcode):
        return (_load if found[1] == "ld" else _store)(*operands, *found.groups()[1:])
    if found := re.fullmatch(r"ld\.global\.u(8|16)", opcode):
        return _load_part(*operands, int(found[1]))
    if len(operands) == 4 and (opcode, operands[2]) in _COPIES:
        return _copy(operands[0], operands[1], int(operands[2]), operands[3])
    if opcode == "cp.async.wait_all":
        return partial(_wait, 0)
    if opcode == "cp.async.wait_group":
        return partial(_wait, int(operands[0]) + 1)
    if opcode == "cp.async.commit_group":
        return _commit
    if opcode == "st.global.b16":
        return _store_half(*operands)
    raise PtxError(f"{instruction.text} is not modelled")


def _names(operand: Operand) -> tuple[str, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def _extended(name: str, values: NDArray) -> NDArray:
    """A load into a wider register extends the value as its type says."""
    return values.astype(f"{values.dtype.kind}8") if name.startswith("%rd") else values


def _load_parameter(target: str, parameter: str, kind: str) -> Action:
    read = reader(parameter, kind)
    return lambda warp: warp.write(target, _extended(target, read(warp)))


def _load(targets: Operand, source: str, space: str, kind: str) -> Action:
    names, addresses, dtype = _names(targets), address_reader(source, space), TYPES[kind]
    count = len(names) * dtype.itemsize // 4

    def load(warp: Warp) -> None:
        at = addresses(warp)
        words = warp.memory.load(at, count) if space == "global" else warp.shared.load(warp.active_blocks(), at, count)
        for name, values in zip(names, words.view(dtype).T, strict=True):
            warp.write_active(name, _extended(name, values))

    return load


def _load_part(target: str, source: str, bits: int) -> Action:
    addresses, dtype = address_reader(source, "global"), np.uint16 if target.startswith("%rs") else np.uint32

    def load(warp: Warp) -> None:
        if np.count_nonzero((at := addresses(warp)) % (bits // 8)):
            raise PtxError(f"misaligned global access of {bits} bits")
        values = warp.memory.load(at & -4, 1)[:, 0] >> 8 * (at & 3) & (1 << bits) - 1
        warp.write_active(target, _extended(target, values.astype(dtype)))

    return load


def _store(target: str, sources: Operand, space: str, kind: str) -> Action:
    addresses = address_reader(target, space)
    readers = [reader(name, "u64" if name.startswith("%rd") else kind) for name in _names(sources)]

    def store(warp: Warp) -> None:
        values = warp.of_active(np.array([read(warp) for read in readers]).T.copy())
        words = values.astype(TYPES[kind], copy=False).view(np.uint32)
        if space == "global":
            warp.memory.store(addresses(warp), words)
        else:
            warp.shared.finish_store(warp.shared.start_store(warp.active_blocks(), addresses(warp), words))

    return store


def _store_half(target: str, source: str) -> Action:
    addresses, read = address_reader(target, "global"), reader(source, "b16")

    def store(warp: Warp) -> None:
        at, values = addresses(warp), warp.of_active(read(warp))
        if np.count_nonzero(at & 1):
            raise PtxError("misaligned global access of 16 bits")
        for half in np.unique(at >> 1 & 1):  # One after the other, because two lanes may share a word.
            own = at >> 1 & 1 == half
            words = warp.memory.load(at[own] & -4, 1)
            words.view(np.uint16)[:, half] = values[own]
            warp.memory.store(at[own] & -4, words)

    return store


def _copy(target: str, source: str, num_bytes: int, size: str) -> Action:
    targets, sources, sizes = address_reader(target, "shared"), address_reader(source, "global"), reader(size, "u32")

    def copy(warp: Warp) -> None:
        real_bytes = warp.of_active(sizes(warp))
        if np.count_nonzero(real_bytes) != np.count_nonzero(real_bytes == num_bytes):
            raise PtxError("a partial cp.async is not modelled")
        words = warp.memory.load(sources(warp), num_bytes // 4) * (real_bytes > 0)[:, None]
        lanes, started = warp.active.nonzero()[0], warp.shared.start_store(warp.active_blocks(), targets(warp), words)
        warp.copies.append((lanes, started, np.zeros(len(lanes), int)))

    return copy


def _commit(warp: Warp) -> None:
    for lanes, _, ages in warp.copies:
        ages += warp.active[lanes]


def _wait(min_age: int, warp: Warp) -> None:
    remaining = []
    for lanes, words, ages in warp.copies:
        waited = warp.active[lanes] & (ages >= min_age)
        warp.shared.finish_store(words[waited])
        if np.count_nonzero(waited) < len(waited):
            remaining.append((lanes[~waited], words[~waited], ages[~waited]))
    warp.copies = remaining
