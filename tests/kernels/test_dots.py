"""The kernels on dot-product instructions: in the native form where this CPU has it, or else the portable one."""

from dataclasses import replace

import pytest
import torch

from trunkline_kernels.cases import common as cases
from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.cpu.jit.isa import NATIVE_DOTS
from trunkline_kernels.cpu.jit.types import Dot
from trunkline_kernels.cpu.products.linear import PANEL
from trunkline_kernels.operands import Activation
from trunkline_kernels.quantized import GROUP, MXFP4_GROUP, NVFP4_GROUP, ROTATED_GROUP, Code, align, quantize, rotate
from trunkline_kernels.reference.backend import TorchKernels

CPU = torch.device("cpu")
EXACT = TorchKernels(CPU, torch.float64)
FORMS = {name: Dot.NATIVE if name in NATIVE_DOTS else Dot.PORTABLE for name in vars(Dots())}
INT4_CASES = [case for case in cases.QUANTIZED_CASES if case.code.bits == 4]
FP4_GROUPS = {"nvfp4": NVFP4_GROUP, "mxfp4": MXFP4_GROUP}


@pytest.fixture(scope="module")
def cpu(kernel_cache):
    return CpuKernels(3, kernel_cache, Dots(bf16=FORMS["bf16"], int8=FORMS["int8"]))


@pytest.fixture(scope="module")
def older_cpu(kernel_cache):
    return CpuKernels(3, kernel_cache, Dots(int16=FORMS["int16"], int4=FORMS["int4"]))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def product(kernels, x, matrix):
    return Setup(kernels, torch.float32).output_of(
        lambda out: kernels.linear(x, matrix, out), len(x), matrix.num_outputs
    )


def assert_close(found, expected, tolerance=1e-5):
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def relative_error(found, expected):
    return (found - expected).norm() / expected.norm()


def to_8_bits(x, groups):
    """Round as the kernels do. `groups` lists the columns that share each scale."""
    rounded = x.clone()
    for columns in groups:
        scale = (x[:, columns].abs().amax(dim=1, keepdim=True).double() / 127).float()
        rounded[:, columns] = (x[:, columns] / scale).round() * scale
    return rounded


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 64), (7, 37, 5), (19, 100, 257), (300, 1600, 70)])
def test_a_bfloat16_product_is_that_of_the_rounded_activations(cpu, rows, inputs, outputs):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs)
    assert_close(product(cpu, x, cpu.matrix(weight, bias)), x.bfloat16().float() @ weight.float().T + bias)


@pytest.mark.parametrize("width", [21, 64])
def test_embed_from_pairs(cpu, width):
    table, ids = torch.randn(width, 77).bfloat16().T, torch.randperm(77).int()
    cpu.embed(ids, cpu.matrix(table), out := torch.empty(77, width))
    assert torch.equal(out, table[ids].float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 256, 64), (7, 37, 5), (19, 257, 100), (300, 1600, 70)])
def test_a_product_in_int16_is_five_times_as_exact_as_in_bfloat16(older_cpu, dtype, rows, inputs, outputs):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)
    matrix, expected = older_cpu.matrix(weight, bias), x @ weight.float().T + bias
    assert matrix.data.dtype is torch.int16
    assert relative_error(product(older_cpu, x, matrix), expected) < 3e-4  # bfloat16 gives 1.7e-3.


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("inputs", "panels"), [(37, 1), (256, 2), (257, 5), (600, 8), (64, 11)])
def test_a_single_row_in_int16_has_the_bits_of_a_batch(older_cpu, inputs, panels, has_bias):
    x, weight = torch.randn(9, inputs), torch.randn(panels * PANEL, inputs).bfloat16()
    matrix = older_cpu.matrix(weight, torch.randn(len(weight)) if has_bias else None)
    assert torch.equal(product(older_cpu, x[:1], matrix), product(older_cpu, x, matrix)[:1])


@pytest.mark.parametrize("activation", Activation)
def test_a_single_row_in_int16_is_gated_with_the_bits_of_a_batch(older_cpu, activation):
    x, matrix = torch.randn(9, 300), older_cpu.matrix(torch.randn(6 * PANEL, 300).bfloat16())
    alone, together = torch.empty(1, 3 * PANEL), torch.empty(9, 3 * PANEL)
    for out in (alone, together):
        older_cpu.activated_linear(x[: len(out)], matrix, activation, torch.empty(len(out), 6 * PANEL), out)
    assert torch.equal(alone, together[:1])


@pytest.mark.parametrize("size", [1e-12, 1 - 2**-8, 1.0, 1e12])
def test_an_int16_sum_never_overflows(older_cpu, size):
    rows = torch.cat([torch.ones(1, 512), torch.eye(512)[:1], torch.randn(6, 512).bfloat16().float()])
    weight = (torch.cat([rows, -rows]) * size).bfloat16()
    found = product(older_cpu, weight.float(), older_cpu.matrix(weight))
    assert_close(found, weight.float() @ weight.float().T, tolerance=3e-4)
    assert_close(found[1, 1], weight[1, 0].float() ** 2)


@pytest.mark.parametrize(("size", "weight_size"), [(1000, 1), (50, 1 / 50)])
def test_int16_loses_less_than_bfloat16_to_an_outlier_that_counts_or_a_modest_one(older_cpu, size, weight_size):
    x, weight = torch.randn(8, 1024), torch.randn(64, 1024).bfloat16()
    x[:, 5] *= size
    weight[:, 5] *= weight_size
    expected = x @ weight.float().T
    found, halved = product(older_cpu, x, older_cpu.matrix(weight)), x.bfloat16().float() @ weight.float().T
    assert relative_error(found, expected) < relative_error(halved, expected) / 2


def test_a_weight_that_is_not_finite_spoils_only_its_own_output(older_cpu):
    weight = torch.randn(20, 300).bfloat16()
    weight[0, 3], weight[1, 290], weight[2] = torch.nan, torch.inf, 0
    [found] = product(older_cpu, torch.randn(1, 300), older_cpu.matrix(weight))
    assert found.isfinite().tolist() == [False, False] + [True] * 18
    assert found[2] == 0


@pytest.mark.parametrize("width", [21, 256, 577])
def test_embed_from_int16(older_cpu, width):
    table, ids = torch.randn(width, 77).bfloat16().T, torch.randperm(77).int()
    older_cpu.embed(ids, older_cpu.matrix(table), out := torch.empty(77, width))
    assert (out == table[ids]).float().mean() > 0.9
    assert relative_error(out, table[ids].float()) < 1e-4


@pytest.mark.parametrize("case", INT4_CASES, ids=str)
def test_the_int4_dot_product_has_the_bits_of_the_int8_one(cpu, older_cpu, case):
    assert torch.equal(*(case.run(Setup(kernels, torch.float32)) for kernels in (cpu, older_cpu)))


def test_the_int4_dot_product_holds_the_largest_sum(older_cpu):
    weight = replace(quantize(torch.rand(4, 64), Code.UINT4, CPU), codes=torch.full((4, 64), 15, dtype=torch.uint8))
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 64)
    assert_close(product(older_cpu, x, older_cpu.matrix(weight)), x @ weight.dequantize().T)


@pytest.mark.parametrize("kind", FP4_GROUPS)
@pytest.mark.parametrize("code", [7, 15], ids=["6", "-6"])
def test_the_int4_dot_product_holds_the_largest_sum_of_fp4_values(older_cpu, kind, code):
    weight = replace(weight_of(kind, 4, 64), codes=torch.full((4, 64), code, dtype=torch.uint8))
    x = torch.tensor([[1.0, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1]]).repeat(1, 16)
    assert_close(product(older_cpu, x, older_cpu.matrix(weight)), x @ weight.dequantize().T)


@pytest.mark.parametrize("case", INT4_CASES, ids=str)
def test_a_4_bit_product_is_that_of_the_activations_in_8_bits(cpu, case):
    x, weight, bias = case.operands(Setup(cpu, torch.float32))
    groups = [run for group in weight.groups.unique() for run in (weight.groups == group).nonzero()[:, 0].split(GROUP)]
    expected = torch.nn.functional.linear(to_8_bits(x, groups), weight.dequantize(), bias)
    assert relative_error(case.run(Setup(cpu, torch.float32)), expected) < 2e-4  # 8 bits alone cost 5e-3.


@pytest.mark.parametrize("inputs", [320, 2368])  # The second is rounded in three parts, of which the last is short.
def test_a_rotated_product_is_that_of_the_rotated_activations_in_8_bits(cpu, inputs):
    torch.manual_seed(0)
    x, weight = torch.randn(19, inputs), quantize(torch.randn(70, inputs), Code.INT8, CPU, may_rotate=True)
    rounded = rotate(to_8_bits(rotate(x), torch.arange(inputs).split(ROTATED_GROUP)))
    assert relative_error(product(cpu, x, cpu.matrix(weight)), rounded @ weight.dequantize().T) < 2e-4


def test_8_bit_weights_that_are_not_rotated_keep_16_bit_activations(cpu):
    x, weight = torch.randn(19, 320), quantize(torch.randn(70, 320), Code.INT8, CPU)
    assert relative_error(product(cpu, x, cpu.matrix(weight)), x @ weight.dequantize().T) < 1e-4


@pytest.mark.parametrize(("width", "is_rotated"), [(70, False), (128, True)], ids=["plain", "rotated"])
def test_embed_from_int8(cpu, width, is_rotated):
    table, ids = quantize(weight := torch.randn(77, width), Code.INT8, CPU, may_rotate=True), torch.randperm(77).int()
    cpu.embed(ids, cpu.matrix(table), out := torch.empty(77, width))
    assert table.is_rotated == is_rotated
    assert_close(out, table.dequantize()[ids])
    assert relative_error(out, weight[ids]) < 0.01


def test_kernels_that_cannot_read_rotated_weights_refuse_them(kernel_cache):
    weight = quantize(torch.randn(4, 64), Code.INT8, CPU, may_rotate=True)
    for pack in (align, EXACT.matrix, CpuKernels(1, kernel_cache).matrix):
        with pytest.raises(ValueError, match="rotated weights"):
            pack(weight)


def weight_of(kind, outputs, inputs):
    if kind in FP4_GROUPS:
        case = cases.QuantizedCase(code=Code.FP4, rows=1, inputs=inputs, outputs=outputs, group=FP4_GROUPS[kind])
        return case.operands(Setup(EXACT, torch.float32))[1]
    weight = torch.randn(outputs, inputs)
    return (
        weight.bfloat16()
        if kind == "bfloat16"
        else quantize(weight, Code[kind.upper().replace("ROTATED", "INT8")], CPU, kind == "rotated")
    )


each_product = pytest.mark.parametrize(
    ("kernels", "kind"),
    [
        ("cpu", "rotated"),
        *((each, kind) for each in ("cpu", "older_cpu") for kind in ("bfloat16", "uint4", *FP4_GROUPS)),
    ],
)


@each_product
def test_a_row_is_the_same_in_any_batch_and_a_nan_stays_in_its_own(request, kernels, kind):
    cpu = request.getfixturevalue(kernels)
    x, matrix = torch.randn(40, 192), cpu.matrix(weight_of(kind, 150, 192))
    x[0, 70], x[1, 5], x[2] = torch.nan, torch.inf, 0
    whole = product(cpu, x, matrix)
    assert not whole[:2].isfinite().any()
    assert not whole[2].any()
    for count in range(1, 20):
        assert torch.equal(product(cpu, x[3 : 3 + count], matrix), whole[3 : 3 + count])


@each_product
def test_a_recorded_gated_product_has_the_bits_of_its_two_steps(request, kernels, kind):
    cpu = request.getfixturevalue(kernels)
    x, matrix = torch.randn(200, 2048), cpu.matrix(weight_of(kind, 192, 2048))
    fused, apart = torch.empty(2, 200, 96)
    replay = cpu.record(lambda: cpu.activated_linear(x, matrix, Activation.SILU, torch.empty(200, 192), fused))
    cpu.activate(product(cpu, x.normal_(), matrix), Activation.SILU, apart)
    replay()
    assert torch.equal(fused, apart)
