"""The recurrence of gated DeltaNet and Mamba-2 on the interpreted CUDA kernels."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tests.support import CACHE_DIR
from tests.support.ptx.machine import Order
from tests.support.recurrent import assert_a_snapshot_resumes_in_another_row, assert_same_bits_in_any_passes, run_whole
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from trunkline_kernels.cases.common import MismatchError, Setup
from trunkline_kernels.cases.recurrent import (
    DELTA_NET,
    MAMBA,
    RECURRENT_CASES,
    RecurrentCase,
    RecurrentReplayCase,
    make_recurrent_batch,
)
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import compare
from trunkline_kernels.operands import Spans
from trunkline_kernels.reference.backend import TorchKernels

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)


def make_kernels(gpu=None, dtype=torch.bfloat16):
    return CudaKernels(gpu or StandInGpu(order=Order.SHUFFLED), dtype, CACHE_DIR / "kernels")


def make_setup():
    return Setup(make_kernels(), torch.bfloat16)


@pytest.mark.parametrize("case", RECURRENT_CASES, ids=lambda case: str(case.shape))
def test_the_table(case):
    kernels = make_kernels(dtype=torch.float16 if case.shape.key_dim == 32 else torch.bfloat16)
    assert compare(kernels, case) <= 0.13  # Only the output is rounded, by up to half a unit of the four allowed.
    assert (kernels.fallbacks, kernels.can_capture) == ({}, True)


def test_more_heads_than_a_warp_has_lanes():
    shape = replace(DELTA_NET, num_key_heads=2, num_value_heads=36, value_dim=8)
    assert compare(make_kernels(), RecurrentReplayCase(shape)) <= 0.13


@pytest.mark.parametrize(("shape", "capacity"), [(DELTA_NET, 16), (MAMBA, 1)])
def test_the_bits_do_not_depend_on_passes_or_neighbors(shape, capacity):
    case = RecurrentCase(shape, capacity=capacity)
    assert_same_bits_in_any_passes(case, make_setup(), make_setup(), length=24, max_size=11)


def test_a_snapshot_resumes_in_another_row():
    assert_a_snapshot_resumes_in_another_row(RecurrentCase(DELTA_NET), make_setup())


@pytest.mark.parametrize("step_bias", [-12, -4, 100])
def test_tiny_and_huge_steps_keep_their_digits(step_bias):
    results = []
    for setup in (make_setup(), Setup(REFERENCE, torch.bfloat16)):
        case = RecurrentCase(MAMBA)
        spec = replace(case.layer(setup), step_bias=torch.full((2,), step_bias * 1.0), skip=None, step_limits=(0, 1e9))
        x = setup.activations(setup.normal(3, MAMBA.input_size))
        results.append(run_whole(setup, spec, case.memory(setup)[1], x, row=1)[0].float())
    torch.testing.assert_close(*results, rtol=2**-8, atol=1e-5 * float(results[1].abs().max()))


def test_a_graph_is_captured_on_the_device():
    gpu = StandInGpu(DEVICE)
    with PretendDevice():
        assert compare(make_kernels(gpu), RecurrentReplayCase(MAMBA)) <= 0.13
    assert (gpu.counts["captures"], gpu.counts["replays"], gpu.counts["scan"]) == (1, 3, 4)


def test_empty_sequences_change_nothing_and_padding_tokens_get_zeros():
    case, outputs = RecurrentCase(DELTA_NET), []
    for num_padding in (0, 11):
        setup = make_setup()
        spec, (memory, cache), x = case.layer(setup), case.memory(setup), setup.activations(setup.normal(21, 118))
        batch = make_recurrent_batch(setup, case.passes[0])
        positions, rows = (functional.pad(each, (0, num_padding)) for each in (batch.positions, batch.rows))
        spans = Spans((), (), functional.pad(batch.spans.starts, (0, num_padding), value=10))
        out = x.new_empty(len(rows), DELTA_NET.value_size)
        setup.kernels.recur(
            x[: len(rows)], spec, replace(batch, positions=positions, rows=rows, spans=spans), cache, out
        )
        assert not out[10:].any()
        outputs.append((out[:10], memory, cache.pending))
    torch.testing.assert_close(*outputs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"key_dim": 24}, "one of (32, 64, 128, 256), not 24"),
        ({"value_dim": 20}, "multiple of 8, not 20"),
        ({"delta_rule": False}, "even number of Mamba-2 heads on each rank, not 3"),
    ],
)
def test_a_shape_with_no_kernel_falls_back_and_says_why(change, reason):
    kernels = make_kernels()
    compare(kernels, RecurrentCase(replace(DELTA_NET, **change)))
    assert reason in kernels.fallbacks["recur"]
    assert not kernels.can_capture


def test_a_wrong_reduction_is_caught():
    gpu = StandInGpu(
        edit=lambda binary: binary.ptx.replace("add.f32", "sub.f32") if binary.entry == "scan" else binary.ptx
    )
    with pytest.raises(MismatchError):
        compare(make_kernels(gpu), RecurrentCase(DELTA_NET))
