"""Detects the SIMD instruction set that Numba compiles for. Its vector width decides the shape of every tile."""

import platform

from numba.core import codegen, config

_FEATURES = frozenset((config.CPU_FEATURES or codegen.get_host_cpu_features()).split(","))


def _detect() -> tuple[str | None, int, int]:
    """Return the instruction set (None if unsupported), its float32 lanes per vector, and its vector registers."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "NEON", 4, 32
    if "+avx512f" in _FEATURES:
        return "AVX-512", 16, 32
    if {"+avx2", "+fma", "+f16c"} <= _FEATURES:
        return "AVX2", 8, 16
    return None, 4, 16


INSTRUCTION_SET, LANES, NUM_REGISTERS = _detect()
LINE_BYTES = 64  # The size of a cache line.
LINE_FLOATS = LINE_BYTES // 4
# The feature that each dot-product instruction needs: vdpbf16ps, vpmaddwd, vpdpbusd (VNNI) and vpmaddubsw.
_DOT_FEATURES = {
    "AVX-512": {"bf16": "+avx512bf16", "int16": "+avx512bw", "int8": "+avx512vnni", "int4": "+avx512bw"},
    "AVX2": {"int16": "+avx2", "int8": "+avxvnni", "int4": "+avx2"},
}.get(INSTRUCTION_SET or "", {})
NATIVE_DOTS = frozenset(name for name, feature in _DOT_FEATURES.items() if feature in _FEATURES)
