"""LoRA on the interpreted CUDA kernels, and under graphs on the stand-in GPU."""

import pytest
import torch

from tests.kernels.test_lora import added
from tests.support import CACHE_DIR
from tests.support.ptx.machine import Order
from tests.support.stand_in.gpu import StandInGpu
from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cases.lora import LORA_CASES, LoraCase
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import compare, lora_cases


def make_kernels(gpu=None):
    return CudaKernels(gpu or StandInGpu(order=Order.SHUFFLED), torch.float16, CACHE_DIR / "kernels")


@pytest.mark.parametrize("case", LORA_CASES, ids=str)
def test_the_table(case):
    """The rehearsal of gpu-check runs it in bfloat16."""
    kernels = make_kernels()
    assert compare(kernels, case) <= 0.5
    assert set(kernels.fallbacks) == (set() if case in lora_cases() else {"add_lora"})


def test_a_token_gets_the_same_bits_in_any_batch_with_the_same_launches():
    gpu, case = StandInGpu(), LoraCase(tokens=26, run_length=19)
    setup = Setup(make_kernels(gpu), torch.float16)
    x, product, slots, updates = case.operands(setup)
    lora, base = case.store(setup, updates), [token for token, slot in enumerate(slots) if not slot]
    x[base] = torch.nan
    together = added(setup.kernels, lora, x, product, slots)
    assert gpu.counts == {"sort_choices": 1, "lora_shrink": 1, "lora_expand": 1}
    for i in (9, 18, *map(slots.index, (2, 3))):
        assert torch.equal(added(setup.kernels, lora, x[i : i + 1], product[i : i + 1], [slots[i]])[0], together[i])
    assert base
    assert torch.equal(together[base], product[base])
