"""Attention does not depend on what a page held before, or on the pages that the table lists behind a window."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.test_dots import FORMS
from trunkline_kernels.cases.attention import Leftovers, PagedCase
from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.quantized import FLOAT8
from trunkline_kernels.reference.backend import TorchKernels

CASES = [
    PagedCase(heads=4, kv_heads=2, head_dim=7, lengths=(1, 16, 17, 131), num_cached=9),  # It has padded dimensions.
    # The unrelated sequences decode in shared tasks, because their tables all start with a block of zeros.
    PagedCase(heads=4, kv_heads=2, head_dim=24, window=37, lengths=(300, 181, 420, 293, 308, 40), num_cached=170),
    PagedCase(heads=2, kv_heads=1, head_dim=64, window=150, lengths=(310, 421, 294, 295), num_cached=280),
]


def assert_leftovers_change_no_bit(kernels, kv_dtype, case):
    clean, *others = (
        replace(case, leftovers=leftovers).run(Setup(kernels, torch.float32, kv_dtype)).view(torch.int32)
        for leftovers in (Leftovers.NONE, Leftovers.NAN, Leftovers.RANDOM)
    )
    assert all(torch.equal(clean, other) for other in others)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.bfloat16, torch.int16, torch.int8, FLOAT8], ids=str)
def test_on_the_cpu_kernels(kernel_cache, kv_dtype, case):
    kernels = CpuKernels(1, kernel_cache, Dots(bf16=FORMS["bf16"], int16=FORMS["int16"]))
    assert_leftovers_change_no_bit(kernels, kv_dtype, case)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.int8, FLOAT8], ids=str)
def test_on_the_reference(kv_dtype, case):
    assert_leftovers_change_no_bit(TorchKernels(torch.device("cpu"), torch.float32), kv_dtype, case)
