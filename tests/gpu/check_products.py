"""The pipelined product and its rivals: their results, their bits across batches, and their machine code."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.gpu.resources import ARCHITECTURES, inspect
from tests.support import CACHE_DIR
from tests.support.ptx import collectives
from tests.support.ptx.machine import Order
from tests.support.ptx.program import PtxError
from tests.support.stand_in.gpu import SMALL_CARD, StandInGpu
from trunkline_kernels.cases.common import QuantizedCase, Setup
from trunkline_kernels.cases.experts import ExpertsCase
from trunkline_kernels.cases.latent import HEAD_LINEAR_CASES
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import compare
from trunkline_kernels.cuda.jit.compiler import Compiler
from trunkline_kernels.cuda.matmul import kernels as product_kernels
from trunkline_kernels.cuda.matmul.tiles import Size
from trunkline_kernels.cuda.matmul.variants import format_name, tile_of, tile_variant
from trunkline_kernels.operands import ExpertBuffers
from trunkline_kernels.quantized import FLOAT8, Code, quantize_rows

pytestmark = pytest.mark.xdist_group("products")  # They share their compilations.

INT4 = QuantizedCase(code=Code.UINT4, rows=40, inputs=416, outputs=264, has_bias=True)


class UnquantizedCase(QuantizedCase):
    def operands(self, setup):
        x, weight, bias = super().operands(setup)
        return x, setup.weights(weight.dequantize()), bias


def make_kernels(dtype=torch.bfloat16, *, batch_invariant=True, without=(), **options):
    gpu = StandInGpu(order=Order.SHUFFLED, **options)
    kernels = CudaKernels(gpu, dtype, CACHE_DIR / "kernels", batch_invariant=batch_invariant)
    kernels.disable(dict.fromkeys(without, "a test wants another"))
    return kernels, gpu


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        *((replace(INT4, code=code), torch.float16) for code in (Code.UINT4, Code.FP8)),
        (replace(INT4, group=192, skipped=96), torch.bfloat16),
        (replace(INT4, code=Code.INT8, group=416), torch.bfloat16),
        (replace(INT4, code=Code.UINT8, group=128, inputs=256), torch.bfloat16),
        (replace(INT4, code=Code.FP8, group=64, inputs=96), torch.bfloat16),
        (replace(INT4, outputs=21, inputs=160), torch.bfloat16),
        (UnquantizedCase(code=Code.INT8, rows=3, inputs=600, outputs=21, has_bias=True), torch.bfloat16),
        *((case, torch.bfloat16) for case in HEAD_LINEAR_CASES),
    ],
    ids=str,
)
def test_it_agrees_with_the_reference(case, dtype):
    kernels, gpu = make_kernels(dtype)
    assert compare(kernels, case) <= 0.5
    assert gpu.counts["linear"] == 1 or "multiples of 8" in kernels.fallbacks["head_linear"]


@pytest.mark.parametrize("rows", [2, 40])
def test_a_narrow_matrix_is_split_to_fill_the_chip(rows):
    kernels, gpu = make_kernels(batch_invariant=False)
    assert compare(kernels, replace(INT4, rows=rows, inputs=1120, outputs=24)) <= 0.5
    assert (gpu.grids["linear"][2], gpu.counts["add_splits"]) == (2, 1)


@pytest.mark.parametrize("kind", [UnquantizedCase, QuantizedCase])
def test_a_token_gets_the_same_bits_in_every_batch_row_and_tile(kind):
    """Each row's large values cancel in pairs, so that another order of summing would show even in 16 bits."""
    (kernels, gpu), grids = make_kernels(), set()
    x, weight, bias = kind(code=Code.UINT4, rows=131, inputs=288, outputs=72, group=288, has_bias=True).operands(
        Setup(kernels, torch.bfloat16)
    )
    values = weight if kind is UnquantizedCase else weight.codes
    x[:, :24] *= 2.0**18
    x[:, -24:], values[:, -24:] = -x[:, :24], values[:, :24]
    matrix = kernels.matrix(weight, bias)

    def product(rows):
        kernels.linear(rows, matrix, out := rows.new_empty(len(rows), 72))
        grids.add(gpu.grids["linear"][1])
        return out.view(torch.int16)

    together = product(x)
    for rows in ([130], [5, 77, 64], range(100, 81, -1), range(1, 131, 3)):
        assert torch.equal(product(x[list(rows)]), together[list(rows)])
    assert len(grids) == len(Size)
    if kind is UnquantizedCase:
        x, matrix = x.flip(1), kernels.matrix(weight.flip(1), bias)
        assert not torch.equal(product(x[:2]), together[:2])


@pytest.mark.parametrize("code", [None, Code.UINT4])
def test_experts_agree_with_the_reference_and_keep_their_bits(code):
    case, (kernels, gpu) = ExpertsCase(tokens=37, experts=4, code=code, has_bias=True, shuffled=True), make_kernels()
    assert compare(kernels, case) <= 0.5
    x, logits, experts, buffers = case.operands(Setup(kernels, torch.bfloat16))
    kernels.mix_experts(x, logits, experts, buffers, together := torch.empty_like(x))
    few = ExpertBuffers(*(each[:2] for each in vars(buffers).values()))
    kernels.mix_experts(x[-1:], logits[-1:], experts, few, alone := torch.empty_like(x[:1]))
    assert (torch.equal(alone, together[-1:]), gpu.counts["grouped_linear"]) == (True, 6)


def test_torchs_grouped_product_shares_the_weights_with_ours():
    case = ExpertsCase(tokens=7, has_bias=True)
    kernels, gpu = make_kernels(batch_invariant=False, without=["mix_experts/numba", "mix_experts/numba-narrow"])
    assert compare(kernels, case) <= 0.5
    x, logits, experts, buffers = case.operands(Setup(kernels, torch.bfloat16))
    kernels.mix_experts(x, logits, experts, buffers, grouped := torch.empty_like(x))
    assert (len({matrix.data.untyped_storage().data_ptr() for matrix in experts.ups}), gpu.counts["expert_linear"]) == (
        1,
        0,
    )
    make_kernels()[0].mix_experts(x, logits, experts, buffers, ours := torch.empty_like(x))
    torch.testing.assert_close(ours, grouped, atol=0.02 * float(ours.abs().max()), rtol=0)


def test_the_fp8_product_takes_one_kernel_of_ours_and_one_call(monkeypatch):
    (kernels, gpu), calls, scaled_mm = make_kernels(batch_invariant=False), [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **options: calls.append(args) or scaled_mm(*args, **options))
    case = QuantizedCase(code=Code.FP8, rows=65, inputs=96, outputs=16, group=96, has_bias=True)
    compare(kernels, case)
    codes, scales = quantize_rows(case.operands(Setup(kernels, torch.bfloat16))[0], FLOAT8)
    ((found_codes, _, found_scales, _),) = calls
    assert (gpu.counts, torch.equal(found_codes.float(), codes.float())) == ({"quantize_inputs": 1}, True)
    assert torch.equal(found_scales[:, 0], scales)


def test_torchs_int4_product_gets_the_same_weights(monkeypatch):
    """Its CPU twin stands in. That packs whole codes, where the CUDA one takes two in a byte, the first on top."""

    def pack(pairs, tiles):
        return torch._convert_weight_to_int4pack_for_cpu(
            torch.stack([pairs >> 4, pairs & 15], 2).flatten(1).int(), tiles
        )

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", pack)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)
    others = [f"linear/{name}" for name in ("numba", "numba-split", "numba-narrow", "cublas")]
    kernels, gpu = make_kernels(batch_invariant=False, without=others)
    assert (compare(kernels, replace(INT4, inputs=256, outputs=64, group=64)) <= 0.5, gpu.counts) == (True, {})


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"wait_group 6", "wait_group 7", "before its copy was waited for"),
        (r"bar\.sync\s+0;", "", "race|before it was"),
    ],
)
def test_a_missing_wait_is_caught(pattern, replacement, message):
    kernels, _ = make_kernels(card=SMALL_CARD, edit=lambda binary: re.sub(pattern, replacement, binary.ptx))
    with pytest.raises(PtxError, match=message):
        compare(kernels, replace(INT4, rows=1, outputs=8))


def test_the_interpreters_fragments_are_cutes():
    """CuTe's SM80_16x8x16 traits map (lane % 4, lane // 4, the bits of a value's number) to a column-major index."""
    lanes = np.arange(32)[:, None]
    for (rows, columns), height, strides in (
        (collectives._A_PLACES, 16, (32, 1, 16, 8, 128)),
        (collectives._B_PLACES[::-1], 8, (16, 1, 8, 64)),
        (collectives._C_PLACES, 16, (32, 1, 16, 8)),
    ):
        bits = [np.arange(rows.shape[1]) >> bit & 1 for bit in range(len(strides) - 2)]
        index = sum(digit * stride for digit, stride in zip([lanes % 4, lanes // 4, *bits], strides, strict=True))
        assert (index == rows + height * columns).all()


@pytest.mark.parametrize("code", [Code.UINT4, Code.INT8, Code.UINT8], ids=format_name)
def test_the_main_loop_takes_few_instructions_a_weight(code, capsys):
    """At 64 tokens a lane's weight takes exactly one HMMA, so the HMMAs count the weights. The limit includes them."""
    assert tile_of(code, Size.LARGE).inputs.rows == 64
    ptx = Compiler(CACHE_DIR / "kernels").ptx(tile_variant(product_kernels.linear, torch.bfloat16, code, Size.LARGE))
    loops = [inspect(ptx, architecture).main_loop for architecture in ARCHITECTURES]
    worst = max(len(loop) / sum(opcode.startswith("HMMA") for opcode in loop) for loop in loops)
    with capsys.disabled():
        print(f"\n{format_name(code)}: {worst:.2f} instructions a weight", file=sys.stderr)
    assert worst <= 2.5
