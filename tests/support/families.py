"""A tiny variant of every family for each feature that it has, and their comparison with transformers."""

import torch

from tests.support import engines
from tests.support.checkpoints import reference_logprobs
from tests.support.hybrid_families import HYBRID_VARIANTS
from tests.support.latent_families import LATENT_VARIANTS
from tests.support.vocabularies import VOCAB_SIZE

TOLERANCE = 2e-4
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 4, 9.5]}
GEMMA3 = {"head_dim": 16, "query_pre_attn_scalar": 20, "sliding_window": 24, "sliding_window_pattern": 2}
MINISTRAL3 = {
    "head_dim": 16,
    "rope_parameters": {
        **YARN,
        "rope_theta": 1e6,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
MROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 1.7}
EXPERTS = {"num_experts_per_tok": 3, "intermediate_size": 40}
QWEN3_MOE = {"head_dim": 16, "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GPT_OSS = EXPERTS | {
    "num_local_experts": 5,
    "head_dim": 16,
    "sliding_window": 24,
    "rope_parameters": {**YARN, "truncate": False},
}
GLM4_MOE = {
    "head_dim": 16,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_shared_experts": 2,
    "routed_scaling_factor": 2.5,
    "attention_bias": True,
}
GEMMA4 = {
    "head_dim": 12,
    "global_head_dim": 24,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *GEMMA4["layer_types"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = GEMMA4_LARGE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
MUSE_GLIMMER = {"head_dim": 16, "sliding_window": 24, "final_logit_softcapping": 3.0, "output_multiplier": 0.7}
VARIANTS = {
    "llama 2": ("llama", {"num_key_value_heads": 4}),
    "llama 3": ("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 500000.0}, "tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"sliding_window": 24}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": YARN}),
    "tuned yarn": ("qwen2", {"rope_parameters": {**YARN, "truncate": False, "beta_fast": 8, "attention_factor": 1.3}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 24}),
    "phi4-mini": ("phi3", {"partial_rotary_factor": 0.5, "tie_word_embeddings": True}),
    "phi3 with longrope": (
        "phi3",
        {"rope_parameters": {**LONGROPE, "partial_rotary_factor": 0.5}, "original_max_position_embeddings": 200},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "smollm3 with a window and biases": (
        "smollm3",
        {
            "no_rope_layers": [0, 1],
            "use_sliding_window": True,
            "sliding_window": 24,
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "gpt2": ("gpt2", {}),
    "scaled gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 70}),
    "granite": ("granite", GRANITE | {"tie_word_embeddings": True, "rms_norm_eps": 0.01}),
    "gemma3": ("gemma3_text", GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3 with vision": ("gemma3", GEMMA3),
    "ministral3": ("ministral3", MINISTRAL3),
    "ministral3 with vision": ("mistral3", MINISTRAL3 | {"text_type": "ministral3"}),
    "mistral3": ("mistral3", {"sliding_window": None, "head_dim": 16, "tie_word_embeddings": False}),
    "qwen3-vl": ("qwen3_vl", {"head_dim": 16, "rope_parameters": MROPE}),
    "idefics3": ("idefics3", {}),
    "smolvlm": ("smolvlm", {}),
    "olmo2": ("olmo2", {}),
    "muse glimmer": ("muse_glimmer", MUSE_GLIMMER),
    "gemma4 e2b": ("gemma4_text", GEMMA4_SMALL),
    "gemma4 moe with vision": ("gemma4", GEMMA4_MOE),
    "gemma4 12b": ("gemma4_unified", GEMMA4_LARGE),
    "gemma4 12b without vision": ("gemma4_unified_text", GEMMA4),
    "qwen3-moe with a dense layer": (
        "qwen3_moe",
        QWEN3_MOE | {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 24},
    ),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-vl-moe": ("qwen3_vl_moe", QWEN3_MOE | {"rope_parameters": MROPE}),
    "mixtral": ("mixtral", EXPERTS | {"num_local_experts": 5, "sliding_window": 24}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS | {"num_local_experts": 6}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "glm4-moe without renormalizing": ("glm4_moe", GLM4_MOE | {"norm_topk_prob": False}),
    "glm4-moe with groups": ("glm4_moe", GLM4_MOE | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2}),
    "glm4-moe": ("glm4_moe", GLM4_MOE | {"use_qk_norm": True}),
    "minimax-m2": ("minimax_m2", EXPERTS | {"num_local_experts": 6, "head_dim": 16, "rotary_dim": 8}),
    **LATENT_VARIANTS,
    **HYBRID_VARIANTS,
}


def error_against(reference, folder, **options):
    engine = engines.load(folder, kv_cache_dtype="float32", max_num_batched_tokens=64, **options).engine
    prompt = engines.random_tokens(150)
    (outcome,) = engines.run(engine, engines.sequence(prompt, 12, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE))
    found = torch.tensor(
        [[value for _, value in sorted(each.top)] for each in outcome.prompt_logprobs + outcome.logprobs]
    )
    expected = reference_logprobs(reference, prompt + outcome.token_ids)[:-1]
    (hit,) = engines.run(engine, engines.sequence(prompt, 1, logprobs=VOCAB_SIZE))
    assert hit.cached == 144
    after_hit = torch.tensor([value for _, value in sorted(hit.logprobs[0].top)])
    return max((found - expected).abs().max(), (after_hit - expected[len(prompt) - 1]).abs().max())
