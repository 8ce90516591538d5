"""The product that takes two panels at once must have the bits of the one that takes one, on any instruction set."""

import pytest
import torch

from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cases.lora import LoraCase
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.cpu.jit.isa import NATIVE_DOTS
from trunkline_kernels.cpu.jit.types import Dot
from trunkline_kernels.cpu.products import matrices, wide
from trunkline_kernels.cpu.products.linear import PANEL
from trunkline_kernels.lora import LoraPart
from trunkline_kernels.operands import Activation
from trunkline_kernels.quantized import Code, quantize

OUTPUTS = 12 * PANEL
each_kind = pytest.mark.parametrize("kind", ["int16", "int8"])


@pytest.fixture(scope="module")
def cpu(kernel_cache):
    forms = {name: Dot.NATIVE if name in NATIVE_DOTS else Dot.PORTABLE for name in ("int16", "int8")}
    return CpuKernels(3, kernel_cache, Dots(**forms))


@pytest.fixture
def assert_same_bits(cpu, monkeypatch):
    """Run `operation(out)` on each tile, with a row after `out` that must stay untouched."""
    torch.manual_seed(0)
    kernels, address = set(), cpu._matrices._address
    monkeypatch.setattr(
        cpu._matrices, "_address", lambda kernel, *types: kernels.add(kernel) or address(kernel, *types)
    )

    def check(operation, rows, width):
        results, were_wide = torch.full((2, rows + 1, width), 7.0), []
        for out, instruction_set in zip(results, ("AVX-512", "other"), strict=True):
            monkeypatch.setattr(matrices, "INSTRUCTION_SET", instruction_set)
            kernels.clear()
            operation(out[:rows])
            were_wide.append(bool(kernels & {wide.linear_in_int16, wide.linear_in_int8}))
        assert were_wide == [True, False]
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
        assert (results[0, rows] == 7).all()
        return results[0, :rows]

    return check


def matrix_of(cpu, kind, inputs, has_bias=True):
    assert wide.is_faster(OUTPUTS, inputs, 3)
    weight = torch.randn(OUTPUTS, inputs) / inputs**0.5
    stored = weight.bfloat16() if kind == "int16" else quantize(weight, Code.INT8, cpu.device, may_rotate=True)
    return cpu.matrix(stored, torch.randn(OUTPUTS) if has_bias else None)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("kind", "inputs"), [("int16", 16), ("int16", 512), ("int16", 592), ("int8", 64), ("int8", 512), ("int8", 1088)]
)
def test_a_product_of_any_number_of_rows(cpu, assert_same_bits, kind, inputs, has_bias):
    matrix = matrix_of(cpu, kind, inputs, has_bias)
    for rows in (*range(1, 15), 32, 64, 65, 700):
        x = torch.randn(rows, inputs)
        x[rows // 2, -1] = torch.nan if rows > 1 else 0
        found = assert_same_bits(lambda out, x=x: cpu.linear(x, matrix, out), rows, OUTPUTS)
        assert found.isfinite().all(1).tolist() == x.isfinite().all(1).tolist()


@each_kind
@pytest.mark.parametrize("activation", Activation)
def test_a_gated_product(cpu, assert_same_bits, kind, activation):
    matrix, product = matrix_of(cpu, kind, 1088), torch.empty(0)
    for x in (torch.randn(rows, 1088) for rows in (1, 20, 200)):
        assert_same_bits(
            lambda out, x=x: cpu.activated_linear(x, matrix, activation, product, out), len(x), OUTPUTS // 2
        )


@each_kind
def test_a_gated_product_that_adds_adapters(cpu, assert_same_bits, kind):
    """The inputs are so wide that the tokens take several blocks."""
    width, setup = OUTPUTS // 2, Setup(cpu, torch.bfloat16)
    case = LoraCase(tokens=150, run_length=90, parts=(LoraPart(0, 1536, 0, width), LoraPart(0, 1536, width, width)))
    x, product, slots, updates = case.operands(setup)
    lora, matrix = case.store(setup, updates), matrix_of(cpu, kind, 1536)
    cpu.group_by_slot(torch.tensor(slots, dtype=torch.int32), torch.arange(len(x), dtype=torch.int32), lora.groups)
    assert_same_bits(lambda out: cpu.activated_lora_linear(x, matrix, lora, Activation.SILU, product, out), 150, width)


@pytest.mark.parametrize(
    ("panels", "inputs", "threads", "expected"),
    [(18, 576, 2, True), (18, 576, 18, False), (128, 4096, 32, True), (17, 576, 1, False), (18, 584, 1, False)],
)
def test_it_is_chosen_only_if_the_shape_fits_and_its_fewer_tasks_end_sooner(panels, inputs, threads, expected):
    assert wide.is_faster(panels * PANEL, inputs, threads) == expected
