"""Checks the recurrent kernels, and times a Qwen3.5 with random weights, which has gated DeltaNet in most layers."""

from collections.abc import Iterator
from functools import partial

from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import recurrent_cases
from trunkline_loadtest.bench.synthetic.random_models import DTYPE, load_random
from trunkline_loadtest.gpu.engines import time_model
from trunkline_loadtest.gpu.plan import Check, Plan
from trunkline_loadtest.gpu.sections.kernels import agreements
from trunkline_worker.models.shard import WHOLE


def checks(plan: Plan) -> Iterator[Check]:
    sizes, gpu = plan.sizes, plan.driver.open(0)
    kernels, num_layers = CudaKernels(gpu, DTYPE, plan.cache_dir), max(2, sizes.num_layers)
    config = sizes.config(
        "qwen3_5_text",
        num_hidden_layers=num_layers,
        full_attention_interval=min(4, num_layers),
        linear_num_key_heads=sizes.num_heads // 2,
        linear_num_value_heads=sizes.num_heads,
        linear_key_head_dim=sizes.recurrent_head_dim,
        linear_value_head_dim=sizes.recurrent_head_dim,
    )
    model = load_random(config, kernels)
    shape = model.config.blocks[0].costs(WHOLE).state
    assert shape is not None
    yield from agreements(kernels, recurrent_cases(shape))
    yield f"a model of {num_layers} layers", partial(time_model, plan, gpu, lambda: model)
