"""Mixtures of experts on the interpreted CUDA kernels, against the reference."""

import re
import shutil
from dataclasses import dataclass, replace

import pytest
import torch

from tests.support import CACHE_DIR
from tests.support.checkpoints import make_checkpoint, reference_logprobs
from tests.support.engines import random_tokens, run, sequence
from tests.support.ptx.machine import Order
from tests.support.routing import TIED_GROUPS
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on, logprobs_of
from trunkline_kernels.cases.common import MismatchError, Setup
from trunkline_kernels.cases.experts import EXPERT_CASES, ExpertsCase
from trunkline_kernels.cuda import checks
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import compare, expert_cases
from trunkline_kernels.cuda.jit.compiler import Compiler
from trunkline_kernels.operands import Activation, ExpertBuffers
from trunkline_kernels.quantized import Code, quantize
from trunkline_kernels.reference.backend import TorchKernels, route
from trunkline_worker.startup.device import self_check

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)
TABLE = expert_cases(is_quantized=True)
PLAIN = ExpertsCase()


def make_kernels(gpu=None, dtype=torch.float16):
    return CudaKernels(gpu or StandInGpu(order=Order.SHUFFLED), dtype, CACHE_DIR / "kernels")


def mixed(kernels, x, logits, experts, buffers):
    own = ExpertBuffers(*(each[: len(x) * experts.routing.top_k].fill_(torch.nan) for each in vars(buffers).values()))
    kernels.mix_experts(x, logits, experts, own, out := torch.empty_like(x))
    return out


@pytest.mark.parametrize("case", TABLE, ids=str)
def test_the_table(case):
    """The rehearsal of gpu-check runs it in bfloat16, with the warps in another order."""
    kernels = make_kernels()
    assert compare(kernels, case) <= 0.5
    assert (kernels.fallbacks, kernels.can_capture) == ({}, True)


@dataclass(frozen=True, kw_only=True)
class OneQuantized(ExpertsCase):
    def operands(self, setup):
        x, logits, experts, buffers = super().operands(setup)
        odd = setup.kernels.matrix(quantize(setup.normal(self.hidden, self.inner) / 4, Code.INT8, x.device))
        return x, logits, replace(experts, downs=(odd, *experts.downs[1:])), buffers


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        *((case, f"multiples of 8, not {case.hidden}") for case in EXPERT_CASES if case not in TABLE),
        (replace(PLAIN, inner=20), "multiples of 8, not 20"),
        (replace(PLAIN, experts=66, num_groups=33, is_sigmoid=True), "at most 32 groups of experts, not 33"),
        (OneQuantized(), "one format, not 16-bit and INT8"),
    ],
)
def test_experts_with_no_kernel_fall_back_and_say_why(case, reason):
    kernels = make_kernels()
    compare(kernels, case)
    assert reason in kernels.fallbacks["mix_experts"]
    assert not kernels.can_capture


@pytest.mark.parametrize("per_expert", [(33, 0, 0, 0), (0, 0, 0, 32), (17, 17, 17, 1), (15, 16, 0, 1), (1, 0, 1, 1)])
def test_the_tiles_suffice_for_any_routing_and_other_experts_are_not_read(per_expert):
    case, gpu = ExpertsCase(tokens=sum(per_expert), experts=4, top_k=1, hidden=16, inner=8), StandInGpu()
    logits, kernels = torch.eye(4).repeat_interleave(torch.tensor(per_expert), dim=0).flip(0), make_kernels(gpu)
    (x, _, *own), (wide_x, _, *wide) = (case.operands(Setup(each, torch.float16)) for each in (kernels, REFERENCE))
    for up, down, count in zip(own[0].ups, own[0].downs, per_expert, strict=True):
        if count == 0:  # The interpreter refuses a read past the end of a tensor.
            up.data.resize_(2)
            down.data.resize_(2)
    found, expected = mixed(kernels, x, logits.half(), *own), mixed(REFERENCE, wide_x, logits, *wide)
    torch.testing.assert_close(found.float(), expected, atol=0.004 * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize("routing", [{}, {"is_sigmoid": True}, {"is_sigmoid": True, "num_groups": 2}], ids=str)
def test_a_token_gets_the_same_bits_beside_other_tokens_and_invalid_ones(routing):
    case, kernels = replace(PLAIN, tokens=24, **routing), make_kernels()
    x, logits, *rest = case.operands(Setup(kernels, torch.float16))
    alone = mixed(kernels, x[-3:], logits[-3:], *rest)
    logits[0, 0], logits[1, 2], logits[2, 4], logits[3], x[4] = torch.nan, torch.inf, -torch.inf, torch.nan, torch.inf
    found = mixed(kernels, x, logits, *rest)
    assert found[:5].isnan().all()
    assert found[5:].isfinite().all()
    assert torch.equal(found[-3:], alone)


def test_ties_go_to_the_lower_expert_within_a_lane_and_across_lanes():
    @dataclass(frozen=True, kw_only=True)
    class Tied(ExpertsCase):
        def operands(self, setup):
            x, logits, experts, buffers = super().operands(setup)
            logits.zero_()[0, [3, 34, 35, 66, 67]] = 1
            assert route(logits, experts.routing)[0].tolist() == [[3, 34, 35], [0, 1, 2]]
            return x, logits, experts, buffers

    assert compare(make_kernels(), Tied(tokens=2, experts=70, top_k=3, hidden=8, inner=8)) <= 0.5


def test_ties_go_to_the_lower_group():
    kernels = make_kernels()
    assert compare(kernels, TIED_GROUPS) <= 0.5
    assert not kernels.fallbacks


def test_squared_relu_keeps_nan():
    x = torch.tensor([[torch.nan, -torch.inf, torch.inf, -2, 3, 0, 0, 0]]).half()
    make_kernels().activate(x, Activation.SQUARED_RELU, out := torch.empty_like(x))
    assert out.nan_to_num(nan=-1, posinf=-2).tolist() == [[-1, 0, -2, 0, 9, 0, 0, 0]]


def test_a_graph_that_keeps_its_first_routing_is_caught():
    class Stale(StandInGpu):
        def capture(self, operations):
            return lambda: None

    (case,) = (case for case in TABLE if case.is_replayed)
    with pytest.raises(MismatchError):
        compare(make_kernels(Stale()), case)


def test_a_wrong_fp4_exponent_is_caught():
    gpu = StandInGpu(edit=lambda binary: re.sub("0f7E800000", "0f7E000000", binary.ptx))
    with pytest.raises(MismatchError):
        compare(make_kernels(gpu), replace(PLAIN, code=Code.FP4))


def test_more_choices_than_experts_are_refused():
    with pytest.raises(ValueError, match="at least top_k"):
        replace(PLAIN, top_k=7).run(Setup(make_kernels(), torch.float16))


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """Besides experts, it has their biases, the clamped SwiGLU, sinks and a window."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "sliding_window": 8}
    experts = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}
    return make_checkpoint(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss", torch.float16, **heads, **experts)


@pytest.mark.xdist_group("families")
def test_a_model_matches_transformers_with_graphs_and_no_wait(gpt_oss, monkeypatch):
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)
    gpu, prompt = StandInGpu(DEVICE), random_tokens(14)
    with PretendDevice() as device:
        model = load_on(gpu, gpt_oss, max_num_seqs=1, max_num_batched_tokens=16, max_model_len=32)
        gpu.counts.clear()
        device.waits.clear()
        found = run(model.engine, sequence(prompt, 4, logprobs=0, prompt_logprobs=0))
    assert (model.kernels, model.kernel_fallback, device.waits) == ("numba (sm_90)", "", [])
    assert (gpu.counts["replays"], gpu.counts["expert_linear"]) == (4, 4 * 2 * 2)  # Steps, layers and products.
    tokens = prompt + found[0].token_ids
    expected = reference_logprobs(gpt_oss, tokens)[range(len(tokens) - 1), tokens[1:]]
    torch.testing.assert_close(logprobs_of(found), expected, atol=0.08, rtol=0)  # In float16, torch is off by 0.06.


@pytest.mark.xdist_group("families")
def test_the_first_start_finds_a_fault_in_the_expert_kernels(gpt_oss, monkeypatch, tmp_path):
    """It runs in this process and leaves out the other kernels' cases, to save time."""
    monkeypatch.setattr(self_check, "call_isolated", lambda work, _seconds: work())
    monkeypatch.setattr(checks, "model_cases", lambda **_: [])
    compiled = Compiler(CACHE_DIR / "kernels").cache.folder
    shutil.copytree(compiled, tmp_path / "kernels" / compiled.name, ignore=shutil.ignore_patterns("*.json", "*.tmp"))
    gpu = StandInGpu(edit=lambda binary: binary.ptx.replace("ex2", "lg2") if binary.entry == "route" else binary.ptx)
    assert "mismatch in ExpertsCase" in load_on(gpu, gpt_oss, tmp_path).kernel_fallback
