"""Attention on the bfloat16 and int16 dot products: in the native form where this CPU has it, else the portable one."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.test_dots import EXACT, FORMS, assert_close, relative_error
from trunkline_kernels.cases import common as cases
from trunkline_kernels.cases.attention import ATTENTION_CASES, ROTARY_CASES, PagedCase
from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.operands import AttentionSpec

# The KV cache's type, the one that the reference is given, and the relative error allowed.
KINDS = {"bf16": (torch.bfloat16, torch.bfloat16, 0.005), "int16": (torch.int16, torch.float64, 0.001)}


@pytest.fixture(scope="module")
def cpu(kernel_cache):
    return CpuKernels(3, kernel_cache, Dots(bf16=FORMS["bf16"], int16=FORMS["int16"]))


@pytest.fixture(params=KINDS.values(), ids=KINDS)
def kind(request):
    torch.manual_seed(0)
    return request.param


def attend(kernels, kv_dtype, qkv, scale):
    count, head_dim, setup = len(qkv), qkv.shape[1] // 3, Setup(kernels, torch.float32)
    spec = AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=head_dim, scale=scale)
    cache, own = kernels.kv_layer(32, 1, head_dim, kv_dtype), setup.activations(qkv.clone())
    batch = cases.make_batch(setup, [(0, 0, count)], torch.arange(32).int()[None])
    kernels.store_kv(own, spec, batch, cache)
    kernels.attend(own, spec, batch, cache, out := own.new_empty(count, head_dim))
    return out


@pytest.mark.parametrize(
    "case", [*ATTENTION_CASES, *ROTARY_CASES[::3], replace(ATTENTION_CASES[0], head_dim=7)], ids=str
)
def test_attention_loses_only_the_rounding(cpu, kind, case):
    kv_dtype, reference_dtype, allowed = kind
    found = case.run(Setup(cpu, torch.float32, kv_dtype))
    expected = case.run(Setup(EXACT, torch.float32, reference_dtype))
    assert relative_error(found, expected) < allowed
    assert_close(found, expected, tolerance=4 * allowed)


@pytest.mark.parametrize("slope", [-3.0, 0.02, 3.0])
def test_attention_follows_scores_that_keep_rising_or_falling(cpu, kind, slope):
    kv_dtype, reference_dtype, allowed = kind
    qkv, scale = torch.zeros(500, 48), torch.tensor(2.0).log().item()
    qkv[:, 0], qkv[:, 16], qkv[:, 32:] = 1, slope * torch.arange(500), torch.randn(500, 16)
    assert relative_error(attend(cpu, kv_dtype, qkv, scale), attend(EXACT, reference_dtype, qkv, scale)) < allowed


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_int16_sums_never_overflow(cpu, size):
    """Parallel queries and keys give the largest score, and equal values the largest weighted sum."""
    qkv = torch.ones(300, 3 * 128) * size
    qkv[::2, 128:256] *= -1
    assert_close(attend(cpu, torch.int16, qkv, size**-2), torch.full((300, 128), size), tolerance=0.002)


def test_an_int16_attention_sink_with_a_tiny_value_does_not_drown_the_others(cpu):
    qkv = torch.randn(200, 3 * 64, generator=torch.Generator().manual_seed(0))
    qkv[:, 0], qkv[:, 64] = 8, 0
    qkv[0, 64], qkv[0, 128:] = 14, 1e-6
    found, expected = attend(cpu, torch.int16, qkv, 1 / 8), attend(EXACT, torch.float64, qkv, 1 / 8)
    assert relative_error(found, expected) < 0.001


@pytest.mark.parametrize("column", [3, 19, 35], ids=["query", "key", "value"])
def test_a_nan_reaches_the_output(cpu, kind, column):
    qkv = torch.randn(130, 48)
    qkv[129, column] = torch.nan
    assert attend(cpu, kind[0], qkv, 1.0)[129].isnan().any()


def test_a_nan_in_an_int16_value_does_not_reach_earlier_tokens(cpu):
    qkv = torch.randn(130, 48)
    clean = attend(cpu, torch.int16, qkv, 1.0)
    qkv[20, 35] = torch.nan
    assert torch.equal(attend(cpu, torch.int16, qkv, 1.0)[:20], clean[:20])


@pytest.mark.parametrize("window", [None, 140])
@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_attention_is_the_same_in_any_chunks(cpu, kind, window, chunk):
    case = PagedCase(heads=6, kv_heads=2, head_dim=80, window=window, lengths=(300,))
    chunks = [[(0, start, min(start + chunk, 300))] for start in range(0, 300, chunk)]
    whole, parts = (case.run(Setup(cpu, torch.float32, kind[0]), steps) for steps in ([[(0, 0, 300)]], chunks))
    assert torch.equal(whole, parts)
