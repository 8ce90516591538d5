"""The state that instructions work on: the same warp of every block, side by side in one array.

The arrays are small, so the time goes into the number of NumPy calls. No array is changed once a register holds it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tests.support.ptx.memory import SHARED_BASE, GlobalMemory, SharedMemory
from tests.support.ptx.program import PtxError

LANES = 32
TYPES = {"pred": np.dtype(bool), "f32": np.dtype("f4")} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}") for letter, kind in ("bu", "uu", "si") for size in (2, 4, 8)
}
_REGISTER = re.compile(r"%(p|f|r|rs|rd)\d+|[a-z]+")


@dataclass(kw_only=True, slots=True)
class Warp:
    size: int  # LANES for each block.
    registers: dict[str, NDArray]  # Parameters and special registers too.
    memory: GlobalMemory
    shared: SharedMemory
    temporaries: frozenset[str]  # Registers whose inactive lanes need not be kept.
    active: NDArray
    all_active: bool = True
    converged: bool = True  # Every lane that has not exited is active.
    # The copies in flight: their lanes, their shared words, and how many groups each lane has committed since.
    copies: list[tuple[NDArray, NDArray, NDArray]] = field(default_factory=list)

    def write(self, name: str, value: NDArray) -> None:
        if not self.converged and (old := self._to_keep(name)) is not None:
            value = np.where(self.active, value, old.view(value.dtype))
        self.registers[name] = value

    def write_active(self, name: str, values: NDArray) -> None:
        """From one value for each active lane."""
        if self.all_active:
            self.registers[name] = np.ascontiguousarray(values)
            return
        old = self._to_keep(name)
        spread = np.zeros(self.size, values.dtype) if old is None else old.view(values.dtype).copy()
        spread[self.active] = values
        self.registers[name] = spread

    def _to_keep(self, name: str) -> NDArray | None:
        """The register's old values, if its inactive lanes may still read them."""
        return None if self.converged or name in self.temporaries else self.registers.get(name)

    def of_active(self, values: NDArray) -> NDArray:
        return values if self.all_active else values[self.active]

    def active_blocks(self) -> NDArray:
        return self.of_active(_blocks(self.size))


@cache
def _blocks(size: int) -> NDArray:
    return np.arange(size) // LANES


Action = Callable[[Warp], None]


def reader(operand: str, kind: str) -> Callable[[Warp], NDArray]:
    """Reads a register or a constant as the given PTX type."""
    dtype = TYPES[kind]
    if operand == "shared_memory":
        constant = np.array(SHARED_BASE, dtype)
    elif re.fullmatch(r"0[fF][0-9A-Fa-f]{8}", operand):
        constant = np.array(int(operand[2:], 16), np.uint32).view(dtype)
    elif re.fullmatch(r"-?\d+|0x[0-9A-Fa-f]+", operand) and dtype.kind != "f":
        constant = np.array(int(operand, 0) % 2**64, np.uint64).astype(dtype)
    else:
        return _register_reader(operand, dtype)
    filled = _filler(constant.tobytes(), dtype)
    return lambda warp: filled(warp.size)


@cache
def _filler(constant: bytes, dtype: np.dtype) -> Callable[[int], NDArray]:
    return cache(lambda size: np.frombuffer(constant * size, dtype))


def _register_reader(name: str, dtype: np.dtype) -> Callable[[Warp], NDArray]:
    def read(warp: Warp) -> NDArray:
        value = warp.registers.get(name)
        if value is not None and value.dtype is dtype:
            return value
        if value is None:
            return _undefined(name, warp.size, dtype)
        if value.itemsize != dtype.itemsize:
            raise PtxError(f"reading {name} at another width is not modelled")
        return value.view(dtype)

    return read


def _undefined(name: str, size: int, dtype: np.dtype) -> NDArray:
    """NaN, or a wild index."""
    if not _REGISTER.fullmatch(name):
        raise PtxError(f"the operand {name} is not modelled")
    return np.full(size, -1).astype(f"i{dtype.itemsize}").view(dtype)
