import os
import platform
import re
import subprocess
import sys

import pytest
from numba.core.codegen import get_host_cpu_features

from tests.support import ROOT
from trunkline_kernels.cpu.jit.isa import INSTRUCTION_SET


def run_as(cpu, features, *arguments):
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    return subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.skipif(INSTRUCTION_SET != "AVX-512", reason="the other tests already run on this host's only tiles")
def test_the_operations_also_pass_with_avx2_tiles():
    tests = "tests/kernels/test_operations.py"
    result = run_as("haswell", "+avx,+avx2,+fma,+f16c", "-m", "pytest", "-q", tests, "-k", "not dtype1 or linear")
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(INSTRUCTION_SET != "AVX-512", reason="the other tests already run on this host's only tiles")
def test_the_integer_dot_products_also_pass_with_avx2_tiles():
    features = "+avx,+avx2,+fma,+f16c" + ",+avxvnni" * ("+avxvnni" in get_host_cpu_features().split(","))
    files = "tests/kernels/test_dots.py", "tests/kernels/test_dot_check.py", "tests/kernels/test_dot_attention.py"
    chosen = "a_rotated_product or five_times or single_row or largest_sum or portable_forms or (attention and int16)"
    result = run_as("haswell", features, "-m", "pytest", "-q", *files, "-k", chosen)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has CPUs that are too old")
def test_a_cpu_without_avx2_is_refused():
    code = "from trunkline_kernels.cpu.backend import CpuKernels; CpuKernels(1, None)"
    assert "need AVX2" in run_as("nehalem", "+sse4.2", "-c", code).stderr


PRINT_INT16_PRODUCT = """
import numba
from trunkline_kernels.cpu.jit.types import Dot, PointerType
from trunkline_kernels.cpu.probe import _multiply

x, n, weights = PointerType("float32"), numba.int64, PointerType("int16-pairs", Dot.NATIVE)
print(numba.cfunc(numba.void(n, x, weights, x, x, n))(_multiply)._library.get_asm_str())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="VNNI is an x86 extension")
@pytest.mark.parametrize(
    ("cpu", "features", "instruction"),
    [
        ("icelake-server", "+avx512f,+avx512bw,+avx512vnni", r"\tvpdpwssd\t%zmm"),
        ("alderlake", "+avx2,+fma,+f16c,+avxvnni", r"\{vex\}\tvpdpwssd\t%ymm"),
    ],
)
def test_the_int16_product_is_one_instruction_with_vnni(cpu, features, instruction):
    result = run_as(cpu, features, "-c", PRINT_INT16_PRODUCT)
    assert re.search(instruction, result.stdout), result.stderr
    assert "vpmaddwd" not in result.stdout
