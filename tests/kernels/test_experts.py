"""Mixtures of experts on the CPU kernels, against the torch reference."""

from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHTopkRouter

from tests.kernels.test_dots import FORMS, relative_error
from tests.support.routing import TIED_GROUPS
from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cases.experts import EXPERT_CASES, ExpertsCase
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.operands import Activation, ExpertBuffers, Routing
from trunkline_kernels.quantized import Code
from trunkline_kernels.reference.backend import TorchKernels, route

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)
# The dot product, the type of the weights, and their code.
KINDS = {
    "float32": (None, torch.float32, None),
    "bf16": ("bf16", torch.bfloat16, None),
    "int16": ("int16", torch.float16, None),
    "int4": ("int8", torch.float32, Code.UINT4),
    "fp4": ("int4", torch.float32, Code.FP4),
}


def setup_for(kind, threads, kernel_cache):
    dot, dtype, _ = KINDS[kind]
    return Setup(CpuKernels(threads, kernel_cache, Dots(**{dot: FORMS[dot]} if dot else {})), dtype)


@pytest.mark.parametrize("case", EXPERT_CASES, ids=str)
def test_the_table(kernel_cache, case):
    found, expected = (case.run(Setup(kernels, torch.float32)) for kernels in (CpuKernels(3, kernel_cache), REFERENCE))
    assert relative_error(found, expected) < (1e-6 if case.code is None else 2e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_gets_the_same_bits_in_any_batch_on_any_threads(kernel_cache, kind):
    """The tokens are so many, and so wide, that the busiest expert's rows take several blocks."""
    case = ExpertsCase(tokens=150, hidden=4096, inner=32, code=KINDS[kind][2], has_bias=True)
    whole, alone = case.run(setup_for(kind, 3, kernel_cache)), setup_for(kind, 1, kernel_cache)
    assert relative_error(whole, case.run(Setup(REFERENCE, KINDS[kind][1]))) < 0.02
    x, logits, experts, buffers = case.operands(alone)
    for count in (1, 2, 7, 33):
        own = ExpertBuffers(*(each[: count * case.top_k] for each in vars(buffers).values()))
        alone.kernels.mix_experts(x[-count:], logits[-count:], experts, own, out := torch.empty(count, case.hidden))
        assert torch.equal(out, whole[-count:])


@pytest.mark.parametrize("routing", [{}, {"is_sigmoid": True}, {"is_sigmoid": True, "num_groups": 2}], ids=str)
def test_a_replay_routes_anew_and_a_bad_logit_spoils_only_its_token(kernel_cache, routing):
    case, cpu = replace(EXPERT_CASES[0], tokens=9, **routing), CpuKernels(2, kernel_cache)
    (x, logits, *own), (_, _, *reference) = (case.operands(Setup(each, torch.float32)) for each in (cpu, REFERENCE))
    found, expected, generator = torch.empty_like(x), torch.empty_like(x), torch.Generator().manual_seed(0)
    replay = cpu.record(lambda: cpu.mix_experts(x, logits, *own, found))
    for bad in (torch.nan, torch.inf, -torch.inf):
        logits.normal_(generator=generator)[0, 0] = bad
        replay()
        REFERENCE.mix_experts(x, logits, *reference, expected)
        assert found[0].isnan().all()
        torch.testing.assert_close(found, expected, equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("router_type", "config_type", "num_experts", "routing"),
    [
        (DeepseekV3TopkRouter, transformers.DeepseekV3Config, 256, Routing(top_k=8, num_groups=8, top_groups=4)),
        (NemotronHTopkRouter, transformers.NemotronHConfig, 512, Routing(top_k=22)),
        (NemotronHTopkRouter, transformers.NemotronHConfig, 12, Routing(top_k=3, num_groups=4, renormalizes=False)),
    ],
)
def test_the_reference_routes_as_transformers_does(router_type, config_type, num_experts, routing):
    config = config_type(
        n_routed_experts=num_experts,
        num_experts_per_tok=routing.top_k,
        n_group=routing.num_groups,
        topk_group=routing.top_groups,
        norm_topk_prob=routing.renormalizes,
        routed_scaling_factor=2.5,
    )
    router, normal = router_type(config).requires_grad_(False), Setup(REFERENCE, torch.float32).normal
    router.weight.copy_(normal(*router.weight.shape) / 64)
    bias = router.e_score_correction_bias.copy_(normal(num_experts) * 0.3 - 2)  # So that no rank beats a mask of zeros.
    logits, expected, indices = router(normal(50, config.hidden_size))
    scales = torch.full_like(bias, 2.5)
    chosen, weights = route(logits, replace(routing, is_sigmoid=True, choice_bias=bias, scales=scales))
    blank = torch.zeros_like(logits)
    torch.testing.assert_close(blank.scatter(1, chosen, weights), blank.scatter(1, indices, expected))


def test_ties_go_to_the_lower_group(kernel_cache):
    found, expected = (TIED_GROUPS.run(Setup(each, torch.float32)) for each in (CpuKernels(1, kernel_cache), REFERENCE))
    assert relative_error(found, expected) < 1e-6


def test_squared_relu_keeps_nan(kernel_cache):
    x, out = torch.tensor([[torch.nan, -torch.inf, torch.inf, -2, 3]]), torch.empty(1, 5)
    CpuKernels(1, kernel_cache).activate(x, Activation.SQUARED_RELU, out)
    assert out.nan_to_num(nan=-1, posinf=-2).tolist() == [[-1, 0, -2, 0, 9]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 7}, "not 7 from 6"),
        ({"num_groups": 3, "top_k": 3}, "not 3 from 2"),
        ({"num_groups": 4}, "4 equal groups"),
        ({"num_groups": 6, "top_groups": 3}, "2 or more experts"),
        ({"num_groups": 2, "top_groups": 3}, "top_groups from 1 to 2"),
        ({"num_groups": 2, "is_sigmoid": False}, "sigmoid scores"),
    ],
)
def test_a_routing_that_cannot_be_obeyed_is_refused(kernel_cache, changes, message):
    with pytest.raises(ValueError, match=message):
        replace(ExpertsCase(is_sigmoid=True), **changes).run(Setup(CpuKernels(1, kernel_cache), torch.float32))


def test_experts_with_and_without_a_gate_cannot_be_mixed(kernel_cache):
    setup = Setup(CpuKernels(1, kernel_cache), torch.float32)
    x, logits, experts, buffers = ExpertsCase().operands(setup)
    mixed = replace(experts, ups=(*experts.ups[1:], setup.kernels.matrix(setup.normal(64, 96))))
    with pytest.raises(ValueError, match="all with a gate or all without"):
        setup.kernels.mix_experts(x, logits, mixed, buffers, torch.empty_like(x))
