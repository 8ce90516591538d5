"""LoRA on the interpreted CUDA kernels, and under graphs on the stand-in GPU."""

from functools import partial

import pytest
import torch

from tests.kernels.test_lora import added
from tests.support import CACHE_DIR
from tests.support.adapters import adapted, make_adapter, peft_logprobs
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import random_tokens, run
from tests.support.ptx.machine import Order
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on, logprobs_of
from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cases.lora import LORA_CASES, LoraCase
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import compare, lora_cases
from trunkline_kernels.cuda.choosing.blame import Investigation
from trunkline_worker.startup.device import self_check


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


def test_a_model_under_graphs_matches_peft_and_keeps_its_bits_in_a_batch(tmp_path, monkeypatch):
    """There are two slots for three adapters, so one is replaced under graphs that were captured with none."""
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    base = make_checkpoint(tmp_path / "base", dtype=torch.bfloat16, hidden_size=32, intermediate_size=32, **shape)
    options = {"r": 16}, {"r": 2}, {"target_modules": ["v_proj", "embed_tokens", "lm_head"]}
    folders = [make_adapter(base, tmp_path / str(seed), seed, **each) for seed, each in enumerate(options)]
    gpu, prompt = StandInGpu(DEVICE), random_tokens(5)
    settings = {"device": "cuda", "batch_invariant": True, "max_num_batched_tokens": 16}
    with PretendDevice() as device:
        model = load_on(gpu, base, enable_lora=True, max_loras=2, **settings)
        adapters = [None, *map(model.read_adapter, folders)]
        device.waits.clear()
        before = gpu.counts.copy()
        together = run(model.engine, *(adapted(each, prompt, 2, logprobs=1) for each in adapters))
        counts = gpu.counts - before
        assert not device.waits
        assert run(model.engine, adapted(adapters[2], prompt, 2, logprobs=1)) == together[2:3]
        assert run(load_on(gpu, base, **settings).engine, adapted(None, prompt, 2, logprobs=1)) == together[:1]
    assert (model.kernel_fallback, counts["replays"]) == ("", counts["marks"])
    assert model.engine.scheduler.totals.adapter_evictions > 0
    for folder, outcome in zip(folders, together[1:], strict=True):
        expected = peft_logprobs(base, folder, prompt + outcome.token_ids)[[4, 5], outcome.token_ids]
        torch.testing.assert_close(logprobs_of([outcome]), expected, atol=0.04, rtol=0)


def test_a_wrong_kernel_is_found_at_the_start():
    def subtract(binary):
        return binary.ptx.replace("add.f32", "sub.f32") if binary.entry == "lora_shrink" else binary.ptx

    shape = self_check.CheckedShape(dtype=torch.float16, kv_dtype=torch.float16, vocab_size=8, has_lora=True)
    assert set(lora_cases()) <= set(self_check._cases(shape))
    investigation = Investigation(partial(make_kernels, StandInGpu(edit=subtract)), torch.float16, {}, len)
    assert investigation.check(lora_cases()[0])
    assert set(investigation.faults) == {"add_lora"}
