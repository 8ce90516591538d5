"""`trunkline doctor --model` predicts what a worker really allocates."""

import random

import pytest
import torch

from tests.support import CACHE_DIR, SMOLLM
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import load
from tests.support.plans import TINY, doctor
from trunkline.commands.doctor.sizing import size_of
from trunkline_worker.idle_experts import IdleExperts
from trunkline_worker.models.families.registry import parse_config
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.shard import WHOLE
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.telemetry.gpu_specs import GPU_SPECS


@pytest.mark.parametrize(("quantization", "kv"), [("", torch.bfloat16), ("fp8", torch.bfloat16), ("int4", torch.int8)])
def test_sizing_is_what_a_worker_allocates(tmp_path, quantization, kv):
    shape = {"hidden_size": 256, "intermediate_size": 512}
    name = SMOLLM if not quantization else make_checkpoint(tmp_path, "qwen2", torch.bfloat16, **shape)
    model = load(name, quantization=quantization or None, kv_cache_dtype=str(kv).removeprefix("torch."))
    size = size_of(model.decoder.config, GPU_SPECS[0], Precision(torch.bfloat16, quantization), kv, WHOLE, 256, 0.9)
    tensors = [tensor for cache in model.kv_pool.caches if cache for tensor in (cache.keys, cache.values, cache.scales)]
    allocated = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    assert size.weight_bytes_a_card == pytest.approx(model.weight_bytes, rel=0.02)  # A CPU may add 1% of scales.
    assert size.kv_bytes_a_token_a_card * model.kv_cache_tokens == pytest.approx(allocated, rel=0.01)


def test_all_experts_count_for_memory_and_the_active_ones_for_speed(tmp_path):
    def size(num_experts, top_k):
        shape = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": num_experts}
        folder = make_checkpoint(
            tmp_path / f"{num_experts}", "mixtral", torch.bfloat16, **shape, num_experts_per_tok=top_k
        )
        model = load(folder)
        found = size_of(model.decoder.config, GPU_SPECS[0], Precision(torch.bfloat16), torch.bfloat16, WHOLE, 16, 0.9)
        assert found.weight_bytes_a_card == pytest.approx(model.weight_bytes, rel=0.03)
        return found

    few, many = size(2, 2), size(16, 2)
    assert many.weight_bytes_a_card > 6 * few.weight_bytes_a_card
    assert many.one_stream_tokens_per_second == pytest.approx(few.one_stream_tokens_per_second, rel=0.01)
    assert many.full_batch_tokens_per_second < few.full_batch_tokens_per_second / 2


@pytest.mark.parametrize("num_tokens", [1, 2, 9, 200])
def test_the_experts_that_a_batch_is_expected_to_read(num_tokens):
    rng = random.Random(0)
    counts = [len({each for _ in range(num_tokens) for each in rng.sample(range(32), 4)}) for _ in range(200)]
    expected = 4 + IdleExperts(num_bytes=28, chosen_share=4 / 32).bytes_read(num_tokens)
    assert sum(counts) / len(counts) == pytest.approx(expected, rel=0.02)


def test_a_sliding_window_bounds_what_a_step_reads():
    def speed(window, context):
        shape = {"vocab_size": 8, "hidden_size": 1024, "intermediate_size": 8, "num_attention_heads": 8}
        shape |= {"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": window}
        model, precision = parse_config(Settings(shape, "config.json")), Precision(torch.bfloat16)
        return size_of(model, GPU_SPECS[0], precision, torch.bfloat16, WHOLE, context, 0.9).one_stream_tokens_per_second

    assert speed(512, 16384) == pytest.approx(speed(None, 1024))
    assert speed(None, 16384) < speed(None, 1024) / 2


def test_a_cpu_plan_times_the_kernels_and_gives_a_command(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUNKLINE_CACHE_DIR", str(CACHE_DIR))
    flags = "--device cpu --threads 1 --rate 0.001 --prompt-tokens 4 --output-tokens 2 --price-per-hour 2 --json"
    (best,) = doctor(tmp_path, TINY, flags)[1]["plans"]
    assert (best["workers"], best["cost_an_hour"], "GFLOP/s" in best["assumptions"]) == (1, 2, True)
    assert best["command"].endswith("--device cpu --threads 1")
