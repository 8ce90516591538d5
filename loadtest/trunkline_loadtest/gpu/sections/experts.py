"""Checks the kernels for mixtures of experts, times a layer against the torch reference, and then times a model."""

from collections.abc import Iterator
from functools import cache, partial

import torch

from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import expert_cases
from trunkline_kernels.operands import Activation, ExpertBuffers, Experts, Matrix, Routing
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_loadtest.bench.synthetic.random_models import DTYPE, load_random
from trunkline_loadtest.gpu.engines import Chooser, time_model
from trunkline_loadtest.gpu.plan import Check, Finding, Plan, measured, seconds_each
from trunkline_loadtest.gpu.sections.kernels import agreements

_MAX_REPEATS = 10  # The reference launches several kernels for each expert.
_MAX_LAYERS = 4  # At the default sizes, each has 4.8 GB of weights.


def checks(plan: Plan) -> Iterator[Check]:
    torch.set_num_threads(1)
    sizes, gpu = plan.sizes, plan.driver.open(0)
    make_kernels = partial(CudaKernels, gpu, DTYPE, plan.cache_dir)
    kernels, reference = make_kernels(), TorchKernels(gpu.device, DTYPE)
    hidden, inner, top_k = sizes.num_heads * sizes.head_dim, sizes.expert_size, sizes.experts_per_token
    normal, choose = partial(torch.randn, dtype=DTYPE, device=gpu.device), Chooser(plan, kernels)

    def matrices(outputs: int, inputs: int) -> tuple[Matrix, ...]:
        return tuple(kernels.matrix(normal(outputs, inputs) * inputs**-0.5) for _ in range(sizes.num_experts))

    @cache
    def layer() -> Experts:
        ups, downs = matrices(2 * inner, hidden), matrices(hidden, inner)
        return Experts(ups=ups, activation=Activation.SILU, downs=downs, routing=Routing(top_k=top_k))

    def timed(tokens: int, name: str) -> Finding:
        buffers = ExpertBuffers(*(normal(tokens * top_k, width) for width in (2 * inner, inner, hidden)))
        operands = normal(tokens, hidden), normal(tokens, sizes.num_experts), layer(), buffers, normal(tokens, hidden)
        kernels.mix_experts(*operands)
        choose()
        replay = kernels.record(partial(kernels.mix_experts, *operands))
        ours, theirs = (
            seconds_each(gpu, each, min(sizes.repeats, _MAX_REPEATS))
            for each in (replay, partial(reference.mix_experts, *operands))
        )
        return measured(
            name, f"{1e6 * ours:.0f} us; on torch, {1e6 * theirs:.0f} us", seconds=ours, torch_seconds=theirs
        )

    yield from agreements(make_kernels(), expert_cases(is_quantized=True))
    for count in (1, sizes.decode_batch, sizes.prefill_tokens):
        yield f"a layer, {count} tokens", partial(timed, count)
    layer.cache_clear()
    config = sizes.config(
        "qwen3_moe",
        num_hidden_layers=(num_layers := min(sizes.num_layers, _MAX_LAYERS)),
        num_experts=sizes.num_experts,
        num_experts_per_tok=top_k,
        moe_intermediate_size=inner,
    )
    yield f"a model of {num_layers} layers", partial(time_model, plan, gpu, lambda: load_random(config, make_kernels()))
