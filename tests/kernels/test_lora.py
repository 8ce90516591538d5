"""LoRA on the CPU kernels and the torch reference, against the formula."""

from dataclasses import replace

import pytest
import torch

from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cases.lora import LORA_CASES, LoraCase
from trunkline_kernels.cpu.backend import CpuKernels
from trunkline_kernels.lora import LoraPart
from trunkline_kernels.operands import Activation
from trunkline_kernels.reference.backend import TorchKernels

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)


def by_formula(case, dtype):
    """One token at a time, in float64, from the factors before they are packed."""
    x, product, slots, updates = case.operands(Setup(REFERENCE, dtype))
    rows = torch.eye(case.parts[0].num_inputs)[x] if case.is_lookup else x
    out = product.double()
    for token, slot in enumerate(slots):
        for part, update in zip(case.parts, updates[slot - 1] if slot else (), strict=False):
            if update:
                scale, a, b = update
                inputs = rows[token, part.input_start :][: part.num_inputs].double()
                out[token, part.output_start :][: part.num_outputs] += scale * b.double() @ a.double() @ inputs
    return out.float()


def added(kernels, lora, x, product, slots):
    kernels.group_by_slot(torch.tensor(slots, dtype=torch.int32), torch.arange(len(x), dtype=torch.int32), lora.groups)
    kernels.add_lora(x, lora, out := product.clone())
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", LORA_CASES, ids=str)
def test_the_table(kernel_cache, case, dtype):
    expected = by_formula(case, dtype)
    for kernels in (REFERENCE, CpuKernels(3, kernel_cache)):
        torch.testing.assert_close(case.run(Setup(kernels, dtype)), expected, atol=2e-5, rtol=1e-5)


def test_a_token_gets_the_same_bits_in_any_batch_and_the_base_models_are_not_touched(kernel_cache):
    case = LoraCase(tokens=90, run_length=37, parts=(LoraPart(0, 75, 0, 64), LoraPart(0, 75, 64, 803)))
    setup = Setup(CpuKernels(3, kernel_cache), torch.bfloat16)
    x, product, slots, updates = case.operands(setup)
    lora, base = case.store(setup, updates), [token for token, slot in enumerate(slots) if not slot]
    x[base] = torch.nan
    together = added(setup.kernels, lora, x, product, slots)
    alone = [added(setup.kernels, lora, x[i : i + 1], product[i : i + 1], slots[i : i + 1]) for i in range(len(x))]
    assert torch.equal(together, torch.cat(alone))
    assert base
    assert torch.equal(together[base], product[base])


def test_expanding_inside_a_gated_product_gives_the_same_bits(kernel_cache):
    """The inputs are so wide that the tokens take several blocks."""
    case = LoraCase(tokens=150, run_length=90, parts=(LoraPart(0, 1500, 0, 96), LoraPart(0, 1500, 96, 96)))
    setup = Setup(kernels := CpuKernels(3, kernel_cache), torch.bfloat16)
    x, product, slots, updates = case.operands(setup)
    lora, matrix = case.store(setup, updates), kernels.matrix(setup.normal(192, 1500) / 40)
    kernels.linear(x, matrix, product)
    kernels.activate(added(kernels, lora, x, product, slots), Activation.SILU, expected := torch.empty(150, 96))
    kernels.activated_lora_linear(x, matrix, lora, Activation.SILU, product.fill_(7), found := torch.empty(150, 96))
    assert torch.equal(found, expected)
    assert (product == 7).all()


def test_tensors_that_are_too_small_are_refused(kernel_cache):
    case, setup = LoraCase(), Setup(CpuKernels(1, kernel_cache), torch.float32)
    x, product, _, updates = case.operands(setup)
    lora = case.store(setup, updates)
    for each in ((x[:, :8], lora, product), (x, lora, product[:, :8]), (x, replace(lora, shrunk=x[0]), product)):
        with pytest.raises(ValueError, match="expected room"):
            setup.kernels.add_lora(*each)
