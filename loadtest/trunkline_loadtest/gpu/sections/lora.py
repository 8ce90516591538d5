"""Checks LoRA's kernels, and times them beside the product that they adapt."""

from collections.abc import Iterator
from functools import partial

import torch

from trunkline_kernels.cases.common import Setup
from trunkline_kernels.cases.lora import LoraCase
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import lora_cases
from trunkline_kernels.lora import LoraPart
from trunkline_loadtest.bench.synthetic.random_models import DTYPE
from trunkline_loadtest.gpu.plan import Check, Finding, Plan, graph_seconds, measured
from trunkline_loadtest.gpu.sections.kernels import agreements

_RANKS = (16,) * 16


def checks(plan: Plan) -> Iterator[Check]:
    torch.set_num_threads(1)
    sizes, gpu = plan.sizes, plan.driver.open(0)
    kernels = CudaKernels(gpu, DTYPE, plan.cache_dir)
    hidden, inner = sizes.num_heads * sizes.head_dim, sizes.intermediate_size
    gate_and_up = LoraPart(0, hidden, 0, inner), LoraPart(0, hidden, inner, inner)

    def timed(tokens: int, parts: tuple[LoraPart, ...], name: str) -> Finding:
        case, setup = LoraCase(tokens=tokens, ranks=_RANKS, parts=parts), Setup(kernels, DTYPE)
        x, out, slots, updates = case.operands(setup)
        lora, matrix = case.store(setup, updates), kernels.matrix(x.new_zeros(out.shape[1], x.shape[1]))
        kernels.group_by_slot(setup.ints(slots), setup.ints(range(tokens)), lora.groups)
        added, base = (
            graph_seconds(gpu, kernels, each, sizes.repeats)
            for each in (partial(kernels.add_lora, x, lora, out), partial(kernels.linear, x, matrix, out))
        )
        summary = f"{1e6 * added:.0f} us, beside {1e6 * base:.0f} us for the base product"
        return measured(name, summary, seconds=added, base_seconds=base)

    yield from agreements(kernels, lora_cases())
    for count in (1, sizes.decode_batch, sizes.step_tokens):
        for label, parts in (("gate and up", gate_and_up), ("down", (LoraPart(0, inner, 0, hidden),))):
            yield f"{label}, {count} tokens over {len(_RANKS)} adapters", partial(timed, count, parts)
