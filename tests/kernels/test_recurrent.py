"""The recurrence of gated DeltaNet and Mamba-2 on the CPU kernels."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tests.kernels.test_dots import relative_error
from tests.support.recurrent import assert_a_snapshot_resumes_in_another_row, assert_same_bits_in_any_passes, run_whole
from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cases.recurrent import DELTA_NET, MAMBA, RECURRENT_CASES, RecurrentCase
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.reference.backend import TorchKernels

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)
ODD_SHAPES = (
    replace(DELTA_NET, num_key_heads=2, num_value_heads=12, key_dim=12, value_dim=20),
    replace(DELTA_NET, key_dim=41, value_dim=67, conv_size=1),
    replace(MAMBA, num_key_heads=1, num_value_heads=8, key_dim=20, value_dim=44, conv_size=5),
)


@pytest.mark.parametrize("case", [*RECURRENT_CASES, *map(RecurrentCase, ODD_SHAPES)], ids=lambda case: str(case.shape))
def test_the_table(kernel_cache, case):
    found, expected = (case.run(Setup(kernels, torch.float32)) for kernels in (CpuKernels(3, kernel_cache), REFERENCE))
    assert relative_error(found, expected) < 2e-6


@pytest.mark.parametrize("capacity", [1, 3, 16])
@pytest.mark.parametrize("shape", [*ODD_SHAPES, replace(DELTA_NET, value_dim=64, conv_size=2)], ids=str)
def test_the_bits_do_not_depend_on_passes_neighbors_or_threads(kernel_cache, shape, capacity):
    whole, pieces = (Setup(CpuKernels(threads, kernel_cache), torch.float32) for threads in (1, 3))
    assert_same_bits_in_any_passes(RecurrentCase(shape, capacity=capacity), whole, pieces, length=120, max_size=20)


def test_a_snapshot_resumes_in_another_row(kernel_cache):
    setup = Setup(CpuKernels(2, kernel_cache), torch.float32)
    assert_a_snapshot_resumes_in_another_row(RecurrentCase(DELTA_NET), setup)


@pytest.mark.parametrize("step_bias", [-12, 100])
def test_tiny_and_huge_steps_keep_their_digits(kernel_cache, step_bias):
    results = []
    for kernels in (CpuKernels(1, kernel_cache), REFERENCE):
        setup, case = Setup(kernels, torch.float32), RecurrentCase(MAMBA)
        spec = replace(case.layer(setup), step_bias=torch.full((2,), step_bias * 1.0), skip=None, step_limits=(0, 1e9))
        results.append(run_whole(setup, spec, case.memory(setup)[1], setup.normal(9, MAMBA.input_size), row=1)[0])
    assert relative_error(*results) < 2e-6


@pytest.mark.parametrize("delta_rule", [False, True])
def test_the_reference_matches_transformers(delta_rule):
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    shape, setup = replace(ODD_SHAPES[0], delta_rule=delta_rule), Setup(REFERENCE, torch.float32)
    spec, x = (case := RecurrentCase(shape)).layer(setup), setup.normal(11, shape.input_size)
    channels, heads = shape.conv_channels, shape.num_value_heads
    padded = functional.pad(x[:, :channels].T, (shape.conv_size - 1, 0))
    mixed = functional.silu(functional.conv1d(padded, spec.conv_weight.T[:, None], spec.conv_bias, groups=channels)).T
    queries, keys, values = mixed.split([shape.key_size, shape.key_size, shape.value_size], dim=1)
    queries, keys = (each.reshape(1, len(x), -1, shape.key_dim) for each in (queries, keys))
    values, steps = values.reshape(1, len(x), heads, -1), x[None, :, channels : channels + heads]
    if delta_rule:
        gates = -spec.rates * functional.softplus(steps + spec.step_bias), x[None, :, -heads:].sigmoid()
        expected = torch_recurrent_gated_delta_rule(queries, keys, values, *gates, use_qk_l2norm_in_kernel=True)[0]
    else:
        options = {"D": spec.skip, "dt_bias": spec.step_bias, "dt_softplus": True, "dt_limit": spec.step_limits}
        expected = mamba2_chunk_scan(values, steps, -spec.rates, keys, queries, chunk_size=4, **options)
    found, _ = run_whole(setup, spec, case.memory(setup)[1], x, row=1)
    assert relative_error(found, expected.reshape(found.shape)) < 2e-6
