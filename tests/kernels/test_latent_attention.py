"""Latent attention on the CPU kernels against the reference, which test_families.py compares with transformers."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.test_dots import EXACT, FORMS, relative_error
from trunkline_kernels.cases.attention import Leftovers
from trunkline_kernels.cases.common import Setup, make_batch
from trunkline_kernels.cases.latent import HEAD_LINEAR_CASES, LATENT_CASES, LatentCase
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.quantized import FLOAT8

# The relative error allowed. bfloat16 pages are multiplied in pairs, which rounds the queries and the weights too.
KV_TYPES = {torch.float32: 1e-5, torch.float16: 1e-5, torch.bfloat16: 0.006, torch.int8: 1e-3, FLOAT8: 1e-3}


@pytest.fixture(scope="module")
def cpu(kernel_cache):
    return CpuKernels(3, kernel_cache, Dots(bf16=FORMS["bf16"]))


@pytest.fixture(scope="module")
def one_thread(kernel_cache):
    return CpuKernels(1, kernel_cache, Dots(bf16=FORMS["bf16"]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", HEAD_LINEAR_CASES, ids=str)
def test_head_linear(cpu, dtype, case):
    assert relative_error(case.run(Setup(cpu, dtype)), case.run(Setup(EXACT, dtype))) < 1e-6


@pytest.mark.parametrize("kv_dtype", KV_TYPES, ids=str)
@pytest.mark.parametrize("case", LATENT_CASES, ids=str)
def test_latent_attention(cpu, kv_dtype, case):
    case = replace(case, is_exact=kv_dtype is not torch.float32)
    found, expected = (case.run(Setup(kernels, torch.float32, kv_dtype)) for kernels in (cpu, EXACT))
    assert relative_error(found, expected) < KV_TYPES[kv_dtype]


def test_a_large_rope_key_does_not_cost_the_latent_its_8_bits(cpu):
    found, expected = (LATENT_CASES[1].run(Setup(cpu, torch.float32, each)) for each in (torch.int8, torch.float32))
    assert relative_error(found, expected) < 0.03


@pytest.mark.parametrize("kv_dtype", KV_TYPES, ids=str)
@pytest.mark.parametrize(("chunk", "leftovers"), [(1, Leftovers.NAN), (7, Leftovers.RANDOM), (50, Leftovers.NAN)])
def test_the_bits_do_not_depend_on_chunks_threads_or_leftovers(cpu, one_thread, kv_dtype, chunk, leftovers):
    case = LatentCase(heads=12, rank=37, rope_dim=6, lengths=(270,), leftovers=Leftovers.NONE)
    chunks = [[(0, start, min(start + chunk, 270))] for start in range(0, 270, chunk)]
    whole = case.run(Setup(one_thread, torch.float32, kv_dtype), [[(0, 0, 270)]])
    assert torch.equal(whole, replace(case, leftovers=leftovers).run(Setup(cpu, torch.float32, kv_dtype), chunks))


def test_sequences_that_share_pages_get_the_same_bits_together_as_alone(one_thread):
    setup, table = Setup(one_thread, torch.float32), torch.arange(6 * 20).view(6, 20).int()
    table[:, :9] = table[0, :9]
    spec = LatentCase(heads=4, rank=32, rope_dim=16, lengths=(320,)).spec(setup)
    cache = one_thread.kv_layer(table.numel(), 1, 48, torch.float32, 32)
    cache.keys.copy_(setup.normal(*cache.keys.shape))
    step, queries = [(row, 300 - 29 * row, 301 - 29 * row) for row in range(6)], setup.normal(6, spec.query_size)

    def attend(rows):
        batch, own = make_batch(setup, step[rows], table), queries[rows]
        return setup.output_of(lambda out: one_thread.attend(own, spec, batch, cache, out), len(own), 128)

    assert torch.equal(attend(slice(6)), torch.cat([attend(slice(row, row + 1)) for row in range(6)]))


@pytest.mark.parametrize("kv_dtype", KV_TYPES, ids=str)
def test_a_page_holds_one_copy_of_each_token(cpu, kv_dtype):
    for kernels in (cpu, EXACT):
        cache = kernels.kv_layer(3, 1, 576, kv_dtype, 512)
        held = sum(each.nbytes for each in (cache.keys, cache.values, cache.scales) if each is not None)
        token_bytes = 576 * kv_dtype.itemsize + (8 if kv_dtype.itemsize == 1 else 0)
        assert held == 3 * kernels.kv_page_bytes(1, 576, kv_dtype, 512) == 3 * 16 * token_bytes


def test_an_option_that_the_kernels_would_ignore_is_refused(cpu):
    with pytest.raises(ValueError, match="no other option"):
        replace(LATENT_CASES[0].spec(Setup(cpu, torch.float32)), window=8)
