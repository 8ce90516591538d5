"""What attention's main loops cost, counted in the machine code."""

import pytest
import torch

from tests.gpu.resources import ARCHITECTURES, inspect
from trunkline_kernels.cuda.attention.variants import attention_variants
from trunkline_kernels.cuda.jit.compiler import Compiler


def main_loop(kernel_cache, variant, architecture):
    """Its opcodes, without their modifiers."""
    return [opcode.partition(".")[0] for opcode in inspect(Compiler(kernel_cache).ptx(variant), architecture).main_loop]


def count_float32(loop):
    return sum(map(loop.count, ("FADD", "FMUL", "FFMA", "I2F")))


@pytest.mark.parametrize(("architecture", "is_invariant"), [*((each, False) for each in ARCHITECTURES), (90, True)])
def test_prefill_uses_each_key_and_value_for_32_rows(kernel_cache, capsys, architecture, is_invariant):
    variant = attention_variants(torch.bfloat16, 128, is_invariant=is_invariant).prefill
    loop = main_loop(kernel_cache, variant, architecture)
    loads, products = loop.count("LDSM"), loop.count("HMMA")
    with capsys.disabled():
        print(f"\n{variant.name}, sm_{architecture}: {loads} LDSM for {products} HMMA", end="")
    assert products == 128
    assert loads <= 48  # With 16 rows a warp it would be 80.


@pytest.mark.parametrize("kernel", ["decode", "prefill"])
def test_8_bit_pages_are_fetched_first_and_widened_in_16_bits(kernel_cache, kernel):
    plain, loop = (
        main_loop(kernel_cache, getattr(attention_variants(torch.bfloat16, 128, quantized_kv), kernel), 90)
        for quantized_kv in (False, True)
    )
    assert "LDGSTS" in loop[: loop.index("STS")]
    assert "LDGSTS" not in loop[loop.index("STS") :]
    # A store holds eight widened values, and the only float32 arithmetic for them is on their scale.
    assert count_float32(loop) - count_float32(plain) <= loop.count("STS")
