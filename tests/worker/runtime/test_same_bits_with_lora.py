"""On the CPU kernels, a request's bits do not depend on its neighbors' adapters, its slot, or its path."""

import pytest
import torch

from tests.support.adapters import adapted, make_adapter
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import always_speculate, load, random_tokens, run
from tests.support.families import VARIANTS

ADAPTERS = {"r": 16}, {"r": 3}, {"r": 20, "target_modules": ["v_proj", "down_proj", "embed_tokens", "lm_head"]}


def requests(adapters):
    """Each adapter and the base model get the same two prompts."""
    prompts = random_tokens(37), random_tokens(20) + [5, 6] * 9
    settings = {"logprobs": 3, "logit_bias": ((5, 6.0), (6, 6.0)), "temperature": 0.8}
    return [adapted(adapter, prompt, 12, **settings) for prompt in prompts for adapter in (None, *adapters)]


@pytest.mark.parametrize(("name", "quantization"), [("llama 3", None), ("llama 3", "int4"), ("qwen3.5", "int8")])
def test_alone_batched_chunked_cached_preempted_and_speculated(tmp_path, name, quantization):
    model_type, overrides = VARIANTS[name]
    base = make_checkpoint(tmp_path / "base", model_type, torch.bfloat16, **overrides | {"intermediate_size": 96})
    options = {"enable_lora": True, "max_lora_rank": 20, "quantization": quantization}
    single = load(base, max_loras=1, threads=1, **options)
    adapters = [
        single.read_adapter(make_adapter(base, tmp_path / str(i), i, **each)) for i, each in enumerate(ADAPTERS)
    ]
    alone = [run(single.engine, each)[0] for each in requests(adapters)]
    assert len({tuple(each.logprobs) for each in alone}) == len(alone)
    assert run(load(base, quantization=quantization).engine, *requests([])) == alone[::4]

    engine = load(base, max_loras=3, threads=3, **options).engine
    assert run(engine, *requests(adapters)[::-1]) == alone[::-1]
    assert run(engine, *requests(adapters)) == alone
    assert engine.scheduler.totals.cached_tokens > 0

    speculative = str(base) if quantization is None else "ngram"
    engine = load(base, max_loras=2, max_num_batched_tokens=11, kv_cache_tokens=96, speculative=speculative, **options)
    always_speculate(engine.engine)
    assert run(engine.engine, *requests(adapters)) == alone
    totals = engine.engine.scheduler.totals
    assert min(totals.draft_tokens, totals.adapter_evictions) > 0
    assert name == "qwen3.5" or min(totals.preemptions, totals.accepted_draft_tokens) > 0
