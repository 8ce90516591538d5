"""Decides whether this CPU's dot-product instructions are worth using.

An instruction must give the results of its portable form, and must make products faster than what it replaces: on some
Intel cores, vdpbf16ps is no faster than float32. The verdict is kept with the compiled kernels, so every worker on a
machine makes the same choice and computes the same bits.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from trunkline_kernels.cpu.jit.compiler import shared_compiler
from trunkline_kernels.cpu.jit.isa import NATIVE_DOTS
from trunkline_kernels.cpu.jit.types import Dot, PointerType
from trunkline_kernels.cpu.probe import Probe

logger = logging.getLogger(__name__)

_TRIALS, _TRIAL_SECONDS = 10, 0.005
_FLOAT32, _INT16 = PointerType("float32"), PointerType("int16-pairs")


class _Instruction(NamedTuple):
    element: str  # Of the weights that name it to `Probe`.
    replaces: PointerType
    min_speedup: float = 1.4  # An instruction is either about as fast as what it replaces, or twice as fast.


_INSTRUCTIONS = {
    "bf16": _Instruction("pairs", _FLOAT32),
    # It wins even at float32's rate, because its weights need no conversion.
    "int16": _Instruction("int16-pairs", _FLOAT32, min_speedup=0.7),
    "int8": _Instruction("int8", _INT16),
    "int4": _Instruction("nibbles", _INT16),
}


@dataclass(frozen=True, kw_only=True)
class Dots:
    """The dot-product instructions that kernels use. Each rounds the activations to its own type."""

    bf16: Dot | None = None  # For bfloat16 weights and KV cache.
    int16: Dot | None = None  # For other 16-bit weights, and an int16 KV cache. Without it products are float32.
    int8: Dot | None = None  # For 4-bit and rotated 8-bit weights.
    int4: Dot | None = None  # For 4-bit weights, by int8 activations. Other integer weights are multiplied in int16.

    def instruction(self, for_integers: bool) -> PointerType:
        """What the weights of a precision are multiplied with, as `Probe` names it."""
        for name in ("int8", "int4") if for_integers else ("bf16", "int16"):
            if dot := getattr(self, name):
                return PointerType(_INSTRUCTIONS[name].element, dot)
        return _INT16 if for_integers else _FLOAT32


def choose_dots(cache_dir: Path, wanted: Collection[str]) -> Dots:
    """Of the instructions that are wanted, return those that this CPU has and that pass the check.

    int16 only stands in for bf16, and int4 for int8.
    """

    def choose(name: str) -> Dot | None:
        def measure() -> bytes:
            return b"%.2f" % measure_speedup(Probe(1, cache_dir), name)

        if name not in wanted or name not in NATIVE_DOTS:
            return None
        speedup = float(shared_compiler(cache_dir).cache.get(f"{name}-dot-speedup", measure))
        if speedup >= _INSTRUCTIONS[name].min_speedup:
            return Dot.NATIVE
        if speedup == 0:
            logger.warning("This CPU's %s dot product gives unexpected results, so it is not used", name)
        else:
            logger.info("This CPU's %s dot product is only %.2f times as fast, so it is not used", name, speedup)
        return None

    bf16, int8 = choose("bf16"), choose("int8")
    return Dots(bf16=bf16, int16=None if bf16 else choose("int16"), int8=int8, int4=None if int8 else choose("int4"))


def measure_speedup(probe: Probe, name: str) -> float:
    """Return the native instruction's rate over that of the one it replaces, or 0 if its results are wrong."""
    element, replaced, _ = _INSTRUCTIONS[name]
    native, portable = (PointerType(element, dot) for dot in Dot)
    tolerance = 1e-5 if name == "bf16" else 0  # Makers may round a pair's two steps differently.
    if not torch.allclose(probe.results(native), probe.results(portable), rtol=tolerance, atol=tolerance):
        return 0.0
    # They take turns, so that a busy moment slows both.
    rates = [[probe.rate(each, _TRIAL_SECONDS) for each in (native, replaced)] for _ in range(_TRIALS)]
    after, before = (float(max(column)) for column in zip(*rates, strict=True))
    return after / before
