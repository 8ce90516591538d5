"""How layers share the pool's pages, and what that saves."""

import random
from collections import Counter

import pytest
import torch

from tests.support.checkpoints import make_checkpoint
from tests.support.engines import load, sequence
from tests.support.fakes import FakeRunner, fake_engine, instant
from tests.support.families import VARIANTS
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.config import ProcessSlot, StartupError
from trunkline_worker.models.cache_layout import plan_layout
from trunkline_worker.models.families.registry import parse_config
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.shard import WHOLE, Shard
from trunkline_worker.runtime.kv_pool import KVPool

KERNELS = TorchKernels(torch.device("cpu"), torch.bfloat16)
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4_31B = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "layer_types": ([SLIDING] * 5 + [FULL]) * 10,
    "sliding_window": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}


def test_gemma_4s_windows_let_a_pool_hold_several_times_the_long_sequences():
    """The real scheduler admits sequences of 32,768 tokens into 60 GiB, until one has to wait."""

    def most_running(context):
        layout = plan_layout(
            parse_config(Settings(GEMMA4_31B, "config")), WHOLE, KERNELS, torch.bfloat16, context=context
        )
        runner = FakeRunner(16, instant, depth=2)
        runner.shape, runner.max_pending, runner._slots = layout.shape, 1, Forgetful()
        engine, most = fake_engine(runner, (60 << 30) // layout.page_bytes, max_num_seqs=256, budget=2048), 0
        for index in range(20):
            engine.scheduler.add(sequence([index] * 32368, 400))
        while not any(output.finish for output in engine.step().outputs):
            most = max(most, sum(not each.is_prefilling for each in engine.scheduler.running.values()))
        assert not engine.scheduler.totals.preemptions
        return most

    assert (most_running(0), most_running(32768)) == (2, 17)


class Forgetful(dict):
    def __setitem__(self, key, value):
        pass


@pytest.mark.parametrize("seed", range(20))
def test_no_two_layers_or_pages_overlap_on_any_stage(seed):
    rng = random.Random(seed)
    layer_types = [*rng.choices([SLIDING, SLIDING, SLIDING, FULL], k=rng.randint(3, 30)), FULL]
    heads = {
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "head_dim": 8,
        "global_head_dim": rng.choice([8, 16, 32]),
    }
    model = parse_config(
        Settings(GEMMA4_31B | heads | {"layer_types": layer_types, "num_hidden_layers": len(layer_types)}, "config")
    )
    num_stages, dtype, shapes = rng.randint(1, 3), rng.choice([torch.int8, torch.float32]), set()
    for rank in range(num_stages):
        layout = plan_layout(model, Shard(num_stages=num_stages, rank=rank), KERNELS, dtype, context=4096)
        pool = KVPool(KERNELS, layout, num_pages=layout.shape.width, num_rows=1, weights_id="")
        shapes.add(layout.shape)
        assert pool.read_pages([1]).shape[1] == layout.page_bytes
        parts = [
            tensor[(1 + place.group) * place.ratio]
            for place, cache in zip(layout.places, pool.caches, strict=True)
            if place
            for tensor in (cache.keys, cache.values, cache.scales)
            if tensor is not None
        ]
        for index, part in enumerate(parts):
            part.fill_(index)
        assert Counter(int(part.min()) if part.min() == part.max() else None for part in parts) == Counter(
            range(len(parts))
        )
    assert len(shapes) == 1


def test_recurrent_states_count_against_the_memory_budget(tmp_path):
    model_type, overrides = VARIANTS["qwen3.5"]
    folder, slot = make_checkpoint(tmp_path, model_type, **overrides), ProcessSlot(memory_bytes=1 << 20)
    model = load(folder, slot=slot, kv_cache_tokens=None)
    assert 1 < model.max_num_seqs < 64
    assert model.weight_bytes + model.state_bytes + model.kv_cache_bytes < 1 << 20
    with pytest.raises(StartupError, match=r"--max-num-seqs 500 needs .* of recurrent state"):
        load(folder, slot=slot, max_num_seqs=500)
