"""The compiled kernels, interpreted behind their real launch wrappers, against the reference."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.support import CACHE_DIR
from tests.support.ptx.machine import Order
from tests.support.ptx.program import PtxError
from tests.support.stand_in.gpu import SMALL_CARD, StandInGpu
from trunkline_kernels.cases.attention import PagedCase, all_options_case
from trunkline_kernels.cases.common import (
    QUANTIZED_CASES,
    ActivateCase,
    GateCase,
    MismatchError,
    NormCase,
    NormColumnsCase,
    QuantizedCase,
    SampleCase,
    Setup,
    SoftCapCase,
    make_batch,
)
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import ReplayCase, cases_for, compare
from trunkline_kernels.cuda.jit.compiler import HALVES
from trunkline_kernels.operands import Activation, AttentionSpec, Norm
from trunkline_kernels.quantized import KV_LIMITS, Code

H100 = replace(SMALL_CARD, num_multiprocessors=132)
HEAD_DIMS = (32, 64, 80, 96, 128, 256, 512)
TABLE = list(dict.fromkeys(case for size in HEAD_DIMS for case in (*cases_for(size), all_options_case(size))))
# The two types differ only in conversions and products, so one of them takes every order. Head sizes other than 64
# have the same barriers, so they take only that type's forward and shuffled orders.
RUNS = [*((torch.bfloat16, order) for order in Order), (torch.float16, Order.SHUFFLED)]
PAGED = PagedCase(heads=4, kv_heads=2, head_dim=64, window=20, rotated=True, lengths=(3, 17, 100), num_cached=30)
NORM = NormCase(4104, has_bias=True, has_delta=True)


def make_kernels(
    gpu,
    dtype=torch.bfloat16,
):
    return CudaKernels(gpu, dtype, CACHE_DIR / "kernels")


@cache
def kernels_in(order, dtype):
    # The larger card splits each context further, so the orders also cover decode with few and with many splits.
    return make_kernels(StandInGpu(card=H100 if order is Order.SHUFFLED else SMALL_CARD, order=order), dtype)


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("case", "dtype", "order"),
    [
        pytest.param(case, dtype, order, id=f"{case}-{HALVES[dtype]}-{order.value}")
        for case in TABLE
        for dtype, order in (RUNS if getattr(case, "head_dim", 64) == 64 else RUNS[::2])
    ],
)
def test_the_table(case, dtype, order):
    kernels = kernels_in(order, dtype)
    assert compare(kernels, case) <= 0.5
    assert not kernels.fallbacks


@pytest.mark.parametrize(("dtype", "order"), RUNS[1::2])
@pytest.mark.parametrize("case", QUANTIZED_CASES, ids=str)
def test_quantized_products(case, dtype, order):
    """bfloat16 takes the pipelined product, as a worker would, and float16 the narrow one."""
    kernels = make_kernels(StandInGpu(order=order), dtype)
    if dtype is torch.float16:
        kernels.disable(dict.fromkeys(["linear/numba", "linear/numba-split"], "another is being tested"))
    assert compare(kernels, case) <= 0.5
    assert not kernels.fallbacks


def test_the_native_fp8_product_is_used_only_where_cards_have_it():
    case, counts = QuantizedCase(code=Code.FP8, rows=90, inputs=160, outputs=48, group=160), []
    for architecture in (80, 89):
        compare(make_kernels(gpu := StandInGpu(card=replace(SMALL_CARD, architecture=architecture))), case)
        counts.append(gpu.counts["dequantize"])
    assert counts == [1, 0]


@pytest.mark.parametrize("kv_dtype", KV_LIMITS)
@pytest.mark.parametrize(
    ("head_dim", "dtype"), [(64, torch.float16), *((size, torch.bfloat16) for size in (64, 80, 128, 256, 512))]
)
def test_8_bit_pages(head_dim, dtype, kv_dtype):
    order = Order.BACKWARD if kv_dtype is torch.int8 else Order.SHUFFLED
    case = PagedCase(heads=6, kv_heads=2, head_dim=head_dim, window=90, lengths=(3, 17, 130), num_cached=30)
    assert compare(make_kernels(StandInGpu(order=order), dtype), case, kv_dtype) <= 0.5


@pytest.mark.parametrize("head_dim", [80, 512])
def test_8_bit_pages_with_every_option(head_dim):
    assert compare(make_kernels(StandInGpu()), all_options_case(head_dim), torch.int8) <= 0.5


@pytest.mark.parametrize(
    ("case", "on_torch", "reason"),
    [
        (NormColumnsCase(83), {"norm_columns"}, "not 83"),
        (GateCase(83, Activation.SIGMOID), {"gate"}, "not 83"),
        (SoftCapCase(83), {"soft_cap"}, "not 83"),
        (replace(all_options_case(64), rotary_dim=24), {"store_kv"}, "not 24"),
        *((all_options_case(size), {"store_kv", "attend"}, f"not {size}") for size in (16, 72, 528)),
    ],
)
def test_a_shape_with_no_kernel_runs_on_torch_and_says_why(case, on_torch, reason):
    compare(kernels := make_kernels(StandInGpu()), case)
    assert (kernels.fallbacks.keys(), kernels.can_capture) == (on_torch, "attend" not in on_torch)
    assert all(each.endswith(reason) for each in kernels.fallbacks.values())


def test_caps_and_clamps_do_not_hide_an_overflow():
    kernels, ones = make_kernels(StandInGpu()), torch.ones(1, 8).bfloat16()
    x = torch.tensor([[torch.inf, -torch.inf, torch.nan, 1e30] * 2]).bfloat16()
    kernels.soft_cap(x, 30.0)
    assert x.nan_to_num(0).tolist() == [[0, 0, 0, 30] * 2]
    for gate, up in ((x, ones), (ones, x)):
        kernels.gate(gate, Activation.CLAMPED_SWIGLU, up, out := torch.zeros_like(x))
        assert torch.equal(out.isnan(), x.isnan())


def test_a_vocabulary_that_takes_the_largest_block():
    assert compare(make_kernels(StandInGpu()), SampleCase(16_411)) == 0


@pytest.mark.parametrize(
    ("entry", "pattern", "replacement", "case", "error", "message"),
    [
        ("decode", r"cp\.async\.wait_all;", "", PAGED, PtxError, "before its copy was waited for"),
        ("decode", r"bar\.sync\s+0;", "", PAGED, PtxError, "race"),
        ("prefill", r"bar\.sync\s+0;", "", PAGED, PtxError, "before it was written"),
        ("norm", r"bar\.sync\s+0;", "", NORM, PtxError, "before it was written"),
        ("prefill", r", 16, %r\d+;", ", 16, 16;", PAGED, MismatchError, "nan"),
        ("decode", r", 16, %r\d+;", ", 16, 16;", PAGED, MismatchError, "nan"),
        ("prefill", r"\.x4\.trans", ".x4", PAGED, MismatchError, "times what is allowed"),
        ("prefill", r"0fFF800000", "0f00000000", PAGED, MismatchError, "times what is allowed"),
        ("decode", r"f32\.bf16\.bf16", "f32.f16.f16", PAGED, MismatchError, "times what is allowed"),
        (
            "quantized_linear",
            r"bar\.sync\s+0;",
            "",
            QuantizedCase(code=Code.FP4, rows=2, inputs=64, outputs=16),
            PtxError,
            "before it was written|race",
        ),
        ("merge", r"ex2\.approx\.ftz", "abs", PAGED, MismatchError, "times what is allowed"),
        ("store_kv", r"\+16\]", "+0]", PAGED, MismatchError, "times what is allowed"),
        ("store_kv", r"\+0\]", "+4]", PAGED, PtxError, "misaligned"),
        ("norm", r"(st\.global\.v4\.b32 \[%rd\d+)", r"\1+16", NORM, PtxError, "out of bounds"),
        (
            "activate",
            r"rcp\.approx",
            "rsqrt.approx",
            ActivateCase(width=8, activation=Activation.SILU, parts=2, spread=1),
            MismatchError,
            "times",
        ),
        ("merge", r"0f3FB8AA3B", "0f00000000", all_options_case(64), MismatchError, "times"),  # The sink's log2(e).
        ("prefill", r"0f3FB8AA3B", "0f00000000", all_options_case(64), MismatchError, "times"),
        ("sample", r"(shr\.u64.*), 27;", r"\1, 26;", SampleCase(53), MismatchError, "tokens differ"),
        ("sample", r"0f3F800000", "0f3F000000", SampleCase(53), MismatchError, "tokens differ"),
    ],
)
def test_a_planted_fault_is_caught(entry, pattern, replacement, case, error, message):
    def plant(binary):
        return re.sub(pattern, replacement, binary.ptx) if binary.entry == entry else binary.ptx

    with pytest.raises(error, match=message):
        compare(make_kernels(StandInGpu(edit=plant)), case)


def test_a_graph_that_drops_a_launch_is_caught():
    class Forgetful(StandInGpu):
        def capture(self, operations):
            super().capture(operations)
            return lambda: None

    with pytest.raises(MismatchError):
        compare(make_kernels(Forgetful()), ReplayCase(64))


@pytest.mark.parametrize(
    "x",
    [
        torch.zeros(2, 16),
        torch.zeros(3, 16).bfloat16(),
        torch.zeros(16, 2).bfloat16().T,
        torch.zeros(33).bfloat16()[1:].view(2, 16),
        torch.zeros(2, 16, dtype=torch.bfloat16, device="meta"),
    ],
    ids=["type", "shape", "strides", "alignment", "device"],
)
def test_a_tensor_that_a_kernel_would_misread_is_refused(x):
    with pytest.raises(ValueError, match="expected"):
        make_kernels(StandInGpu()).norm(x, None, Norm(torch.ones(16), 0.1), torch.zeros(2, 16).bfloat16())


def test_attention_needs_spans():
    kernels = make_kernels(StandInGpu())
    batch = replace(make_batch(Setup(kernels, torch.bfloat16), [(0, 0, 1)], torch.zeros(1, 1).int()), spans=None)
    qkv, cache = torch.zeros(1, 192).bfloat16(), kernels.kv_layer(1, 1, 64, torch.bfloat16)
    with pytest.raises(ValueError, match="spans"):
        kernels.attend(
            qkv, AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=64, scale=1), batch, cache, qkv[:, :64].clone()
        )
