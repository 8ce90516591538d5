"""Quantized weights and 8-bit pages: the fits, and each implementation against plain arithmetic."""

import pytest
import torch

from trunkline_kernels.cases import common as cases
from trunkline_kernels.cases.attention import ATTENTION_CASES
from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.quantized import FLOAT8, KV_LIMITS, Code, Quantized, quantize, stack
from trunkline_kernels.reference.backend import TorchKernels

CPU = torch.device("cpu")
REFERENCE = TorchKernels(CPU, torch.float32)


@pytest.fixture(scope="module")
def cpu(kernel_cache):
    torch.manual_seed(0)
    return CpuKernels(3, kernel_cache)


def product(kernels, x, matrix):
    setup = Setup(kernels, torch.float32)
    return setup.output_of(lambda out: kernels.linear(x, matrix, out), len(x), matrix.num_outputs)


@pytest.mark.parametrize("case", cases.QUANTIZED_CASES, ids=str)
def test_a_product_equals_that_of_the_dequantized_weights(cpu, case):
    x, weight, bias = case.operands(Setup(REFERENCE, torch.float32))
    expected = torch.nn.functional.linear(x, weight.dequantize(), bias)
    for kernels in (cpu, REFERENCE):
        assert (case.run(Setup(kernels, torch.float32)) - expected).abs().max() <= 5e-5 * expected.abs().max()


@pytest.mark.parametrize("code", Code)
def test_a_row_is_the_same_in_any_batch_and_a_nan_stays_in_its_own(cpu, code):
    x, weight, _ = cases.QuantizedCase(code=code, rows=40, inputs=200, outputs=150).operands(Setup(cpu, torch.float32))
    x[0, 70], x[1, 5], x[2] = torch.nan, torch.inf, 0
    matrix = cpu.matrix(weight)
    whole = product(cpu, x, matrix)
    assert whole[:2].isnan().all()
    assert not whole[2].any()
    for count in range(1, 20):
        assert torch.equal(product(cpu, x[3 : 3 + count], matrix), whole[3 : 3 + count])


def test_the_largest_codes_and_inputs_do_not_overflow(cpu):
    weight = cases.QuantizedCase(code=Code.UINT8, rows=1, inputs=64, outputs=32).operands(Setup(cpu, torch.float32))[1]
    weight.codes.fill_(255)
    weight.zeros.zero_()
    x = torch.full((1, 64), 1e20)
    torch.testing.assert_close(product(cpu, x, cpu.matrix(weight)), x @ weight.dequantize().T, rtol=1e-4, atol=0)


def test_embed(cpu):
    table, ids = quantize(torch.randn(77, 70), Code.INT8, CPU), torch.randperm(77).int()
    for kernels in (cpu, REFERENCE):
        kernels.embed(ids, kernels.matrix(table), out := torch.empty(77, 70))
        assert torch.equal(out, table.dequantize()[ids])


def test_embed_with_a_scale_for_several_runs(cpu):
    case = cases.QuantizedCase(code=Code.INT8, rows=1, inputs=150, outputs=77, group=64)
    table, ids = case.operands(Setup(cpu, torch.float32))[1], torch.randperm(77).int()
    for kernels in (cpu, REFERENCE):
        kernels.embed(ids, kernels.matrix(table), out := torch.empty(77, 150))
        assert torch.equal(out, table.dequantize()[ids])


def fp4_weight(scales, group, global_scale=None):
    """Each row has every code, and its own scale."""
    return Quantized(
        code=Code.FP4,
        codes=torch.arange(32).byte().expand(len(scales), 32) % 16,
        scales=scales[:, None].repeat(1, 32 // group),
        zeros=None,
        groups=torch.arange(32) // group,
        global_scales=None if global_scale is None else torch.full((len(scales),), global_scale),
    )


def test_fp4_keeps_scales_of_any_size_and_each_stacked_global_scale(cpu):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6] * 2)
    exponents, e4m3, global_scales = torch.arange(30, 250), torch.arange(127).byte().view(FLOAT8), (1e-9 / 3, 77.7)
    for weight, scales in (
        (fp4_weight(exponents.byte(), 32), 2.0 ** (exponents - 127)),
        (
            stack([fp4_weight(e4m3, 16, each) for each in global_scales]),
            torch.cat([e4m3.float() * each for each in global_scales]),
        ),
    ):
        expected = values[:, None] * scales
        assert torch.equal(product(REFERENCE, torch.eye(32), REFERENCE.matrix(weight)), expected)
        torch.testing.assert_close(product(cpu, torch.eye(32), cpu.matrix(weight)), expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("code", "group", "bits"),
    [(Code.FP4, 32, 4.25), (Code.FP4, 16, 4.5 + 32 / 512), (Code.UINT4, 128, 4.1875), (Code.FP8, 512, 8 + 16 / 512)],
)
def test_scales_are_held_once_for_each_group(cpu, code, group, bits):
    case = cases.QuantizedCase(code=code, rows=1, inputs=512, outputs=64, group=group)
    weight = case.operands(Setup(cpu, torch.float32))[1]
    for kernels in (cpu, REFERENCE):
        assert 8 * kernels.matrix(weight).num_bytes == bits * 512 * 64


def round_to_nearest(weight, bits, symmetric):
    groups = weight.view(-1, 32)
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    step = high.maximum(-low) / (2 ** (bits - 1) - 1) if symmetric else (high - low) / (2**bits - 1)
    return ((groups / step).round() * step).view_as(weight)


@pytest.mark.parametrize(("code", "symmetric"), [(Code.INT8, True), (Code.UINT4, True), (Code.UINT4, False)])
def test_a_fit_is_closer_than_rounding_to_nearest(code, symmetric):
    weight = torch.randn(600, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 0, 600)[:, None]
    ours, plain = quantize(weight, code, CPU).dequantize(), round_to_nearest(weight, code.bits, symmetric)
    assert ((ours - weight).norm(dim=1) / (plain - weight).norm(dim=1)).mean() < 0.95


@pytest.mark.parametrize("code", [Code.INT8, Code.UINT4, Code.FP8])
def test_flat_groups_survive_and_nan_is_not_hidden(code):
    weight = torch.tensor([0.0, 3.0, -0.5, torch.nan])[:, None].expand(4, 40)
    torch.testing.assert_close(quantize(weight, code, CPU).dequantize(), weight, rtol=0.01, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", KV_LIMITS)
@pytest.mark.parametrize("case", ATTENTION_CASES[::3], ids=str)
def test_attention_over_8_bit_pages(cpu, dtype, case):
    found, expected = (case.run(Setup(kernels, torch.float32, dtype)) for kernels in (cpu, REFERENCE))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    exact = case.run(Setup(REFERENCE, torch.float32))
    assert 0 < (found - exact).norm() / exact.norm() < (0.02 if dtype is torch.int8 else 0.08)
