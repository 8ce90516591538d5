"""Tiny models on the interpreted kernels against transformers, one for each feature that has its own kernel code."""

import pytest
import torch

from tests.support import families
from tests.support.checkpoints import edit_weights, make_checkpoint, reference_logprobs
from tests.support.engines import random_tokens, run, sequence
from tests.support.latent_families import DEEPSEEK_V3
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on
from tests.support.vocabularies import VOCAB_SIZE
from trunkline_worker.startup.device import self_check

pytestmark = pytest.mark.xdist_group("families")  # One process imports transformers' models.

TOLERANCE = 0.06  # For the root mean square error of each position's logprobs, in bfloat16.
SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 12}
ONE_LAYER = {"num_hidden_layers": 1, "sliding_window": None}
QUERY_SCALING = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 8, "factor": 32.0}
MODELS = {
    # Every token takes both experts, so that rounding cannot change the choice.
    "sinks and clamped SwiGLU": (
        "gpt_oss",
        families.GPT_OSS | SHAPE | {"head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "two head sizes, shared KV, value norm and soft cap": (
        "gemma4_text",
        families.GEMMA4_SMALL
        | SHAPE
        | {"head_dim": 80, "global_head_dim": 512, "num_hidden_layers": 3, "num_kv_shared_layers": 1}
        | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    ),
    "gated heads and QK norm without RoPE": (
        "muse_glimmer",
        families.MUSE_GLIMMER | SHAPE | {"head_dim": 32, "qk_scale_factor": 1.0},
    ),
    "QK norm across heads": ("olmo2", SHAPE | ONE_LAYER | {"hidden_size": 64}),
    "query scales": (
        "ministral3",
        SHAPE | ONE_LAYER | {"head_dim": 32, "rope_parameters": families.MINISTRAL3["rope_parameters"] | QUERY_SCALING},
    ),
    "partial RoPE": ("phi3", SHAPE | {"num_hidden_layers": 1, "head_dim": 96, "partial_rotary_factor": 0.5}),
    "latent attention": (
        "deepseek_v3",
        DEEPSEEK_V3
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "first_k_dense_replace": 2}
        | {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 8},
    ),
}


def tame(tensors):
    """Gemma 4 does not scale its scores, and those of wide random heads would magnify bfloat16's rounding."""
    for name, tensor in tensors.items():
        if name.endswith("q_norm.weight"):
            tensor *= len(tensor) ** -0.5


def error_of(outcome, folder, prompt):
    entries = outcome.prompt_logprobs + outcome.logprobs
    found = torch.tensor([[value for _, value in sorted(each.top)] for each in entries])
    expected = reference_logprobs(folder, prompt + outcome.token_ids)[-len(found) - 1 : -1]
    return float((found - expected).square().mean(dim=1).sqrt().max())


@pytest.mark.parametrize(("model_type", "settings"), MODELS.values(), ids=MODELS)
def test_a_model_matches_transformers_past_its_window_and_after_a_cache_hit(
    tmp_path, monkeypatch, model_type, settings
):
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)  # check_operations.py runs its cases.
    folder, gpu = make_checkpoint(tmp_path, model_type, torch.bfloat16, **settings), StandInGpu(DEVICE)
    if model_type == "gemma4_text":
        edit_weights(folder, tame)
    first, second = random_tokens(31), random_tokens(16) + random_tokens(5, seed=1)
    with PretendDevice() as device:
        model = load_on(gpu, folder, max_num_seqs=1, max_model_len=48)
        gpu.counts.clear()
        device.waits.clear()
        (fresh,) = run(model.engine, sequence(first, 3, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE))
        (reused,) = run(model.engine, sequence(second, 2, logprobs=VOCAB_SIZE))

    assert (model.kernels, reused.cached) == ("numba (sm_90)", 16)
    assert max(error_of(fresh, folder, first), error_of(reused, folder, second)) < TOLERANCE
    assert (model.kernel_fallback, device.waits, gpu.counts["replays"]) == ("", [], gpu.counts["waits"])
