"""Attention that is bidirectional inside an image, in the CPU kernels."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from trunkline_kernels.cases.attention import PagedCase
from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.reference.backend import TorchKernels

EXACT = TorchKernels(torch.device("cpu"), torch.float64)
# The second image spans three blocks of positions, and is longer than the window.
CASE = PagedCase(heads=6, kv_heads=2, head_dim=80, rotated=True, lengths=(300, 40), images=((3, 30), (100, 291)))


@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize(
    ("kv_dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.int8, 0.03)], ids=str
)
def test_it_matches_the_reference_and_has_the_same_bits_in_any_chunks(kernel_cache, window, kv_dtype, tolerance):
    case = replace(CASE, window=window)
    whole = case.run(Setup(CpuKernels(3, kernel_cache), torch.float32, kv_dtype))
    expected = case.run(Setup(EXACT, torch.float32, torch.float32))
    assert (whole - expected).abs().max() < tolerance * expected.abs().max()
    chunks = [[(0, *edges)] for edges in pairwise((0, 3, 30, 99, 291, 292, 300))] + [[(1, 0, 40)]]
    assert torch.equal(whole, case.run(Setup(CpuKernels(1, kernel_cache), torch.float32, kv_dtype), chunks))
