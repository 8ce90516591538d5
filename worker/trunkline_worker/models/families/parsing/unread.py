"""Refuses a config.json that asks for maths that its family does not have.

Some checkpoints borrow a family's `model_type` and add settings for their own code. Those without tensors would change
the answer unnoticed. The loader would refuse those with tensors, but only after the download.
"""

from collections.abc import Callable

from trunkline_worker.models.blocks.attention import SelfAttentionSpec
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.settings import Settings

# Each key with the value that changes nothing. Null never does.
_NEUTRAL: dict[str, object] = {
    "alibi": False,
    "attention_chunk_size": 0,
    "attention_logit_cap": 0,
    "attention_multiplier": None,
    "attn_logit_softcapping": 0,
    "attn_temperature_tuning": False,
    "attn_window_size": None,
    "clip_qkv": 0,
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "kv_lora_rank": 0,
    "layer_rope_theta": None,
    "llama_4_scaling": None,
    "logit_scale": 1,
    "logits_scaling": 1,
    "logits_soft_cap": 0,
    "moe_layer_freq": 1,
    "n_group": 1,
    "n_shared_experts": 0,
    "no_rope_layers": [],
    "num_kv_shared_layers": 0,
    "output_multiplier": 1,
    "parallel_attn": False,
    "per_layer_config": {},
    "qk_layernorm": False,
    "qk_scale_factor": 1,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleave": False,
    "rope_interleaved": False,
    "rope_local_base_freq": None,
    "rotary_pct": 1,
    "routed_scaling_factor": 1,
    "router_logit_softcapping": 0,
    "scale_depth": None,
    "scale_emb": 1,
    "score_func": "softmax",
    "scoring_func": "softmax",
    "shared_expert_intermediate_size": 0,
    "shared_intermediate_size": 0,
    "swiglu_limit": 0,
    "use_alibi": False,
    "use_parallel_residual": False,
}
_NEUTRAL_IN_ROPE: dict[str, object] = {"alpha": 1, "llama_4_scaling_beta": 0}
# In these, an indexer chooses the positions that a query attends to. Each is the start of some `model_type` names.
_SPARSE_TYPES = (
    "axk2",
    "deepseek_v32",
    "deepseek_v4",
    "dots3_note",
    "glm5_next",
    "glm_moe_dsa",
    "hy_v4",
    "kolibri1_1",
    "minimax_m3",
    "mistral_large4",
    "qwen4",
)
_SPARSE_KEYS = ("index_topk", "index_topk_blocks", "indexer_budget")


def refuse_sparse_attention(config: Settings) -> None:
    for each in (config, Settings(config.get("text_config", {}), f"{config.source} (text_config)")):
        keys = ["model_type"] if each.get("model_type", "").startswith(_SPARSE_TYPES) else []
        if keys := keys or [key for key in _SPARSE_KEYS if each.values.get(key) is not None]:
            raise each.refuse(keys[0], "sparse attention is not supported")


def parse_strictly(parse: Callable[[Settings], ModelConfig], config: Settings) -> ModelConfig:
    if not config.get("is_causal", True):
        raise config.refuse("is_causal", "only causal attention is supported")
    model = parse(config)
    _refuse_unread(config, _NEUTRAL, config.keys_read)
    if "layer_types" not in config.keys_read:
        _check_layer_types(config, model)
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.get(key, {})
        for values in (rope, *(each for each in rope.values() if isinstance(each, dict))):  # One for each layer type.
            _refuse_unread(Settings(values, f"{config.source} ({key})"), _NEUTRAL_IN_ROPE, config.keys_read)
    return model


def _check_layer_types(config: Settings, model: ModelConfig) -> None:
    """For a family whose layers are all alike. Without a window, a sliding layer is a full one."""
    has_window = any(isinstance(block, SelfAttentionSpec) and block.window for block in model.blocks)
    kinds = ["sliding_attention"] if has_window else ["full_attention", "sliding_attention"]
    if any(kind not in kinds for kind in config.get("layer_types", [])):
        raise config.refuse("layer_types", f"in this family, every layer must have {kinds[0]}")


def _refuse_unread(config: Settings, neutral_values: dict[str, object], keys_read: set[str]) -> None:
    for key, neutral in neutral_values.items():
        if key not in keys_read and config.values.get(key) not in (None, neutral):
            raise config.refuse(key, "it would change the output, and this family does not support it")
