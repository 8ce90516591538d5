"""Models with latent attention: DeepSeek-V3 and R1, Kimi K2, which has the same layers, and GLM-4.7-Flash."""

from collections.abc import Sequence
from dataclasses import replace

from trunkline_worker.models.blocks.latent_attention import LatentAttentionSpec
from trunkline_worker.models.blocks.rope import parse_rope, yarn_score_factor
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common, deepseek_moe
from trunkline_worker.models.families.parsing.multimodal import text_model
from trunkline_worker.models.settings import Settings

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
_GLM_DEFAULTS = _DEFAULTS | {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}


def parse(config: Settings) -> ModelConfig:
    num_dense = config.get("first_k_dense_replace", 3)
    return _model(config.with_defaults(**_DEFAULTS), [index < num_dense for index in common.layer_indices(config)])


def parse_glm4_moe_lite(config: Settings) -> ModelConfig:
    """The publisher counts the dense layers, and transformers lists each layer's kind."""
    num_dense = config.get("first_k_dense_replace", 1)
    counted = ["dense" if index < num_dense else "sparse" for index in common.layer_indices(config)]
    kinds = config.get("mlp_layer_types", counted)
    if len(kinds) != len(counted) or any(kind not in ("dense", "sparse") for kind in kinds):
        raise config.refuse("mlp_layer_types", f"expected dense or sparse for each of {len(counted)} layers")
    if kinds != counted and config.values.get("first_k_dense_replace") is not None:
        raise config.refuse("first_k_dense_replace", "it contradicts mlp_layer_types")
    return _model(config.with_defaults(**_GLM_DEFAULTS), [kind == "dense" for kind in kinds])


def parse_kimi_k25(config: Settings) -> ModelConfig:
    model = text_model(is_tied=True, deepseek_v3=parse, kimi_k2=parse)(config)
    return replace(model, unused_prefixes=(*model.unused_prefixes, "mm_projector."))


def _model(config: Settings, are_dense: Sequence[bool]) -> ModelConfig:
    if (rope_dim := config.size("qk_rope_head_dim")) % 2:
        raise config.refuse("qk_rope_head_dim", "RoPE needs an even size")
    rope, max_positions = parse_rope(config, rope_dim, default_positions=0)
    common.refuse_window(config, max_positions)
    nope_dim = config.size("qk_nope_head_dim")

    def layer(index: int, is_dense: bool) -> LayerSpec:
        attention = LatentAttentionSpec(
            prefix=f"layers.{index}.self_attn",
            hidden_size=config.size("hidden_size"),
            num_heads=config.size("num_attention_heads"),
            query_rank=None if config.values["q_lora_rank"] is None else config.size("q_lora_rank"),
            kv_rank=config.size("kv_lora_rank"),
            nope_dim=nope_dim,
            rope_dim=rope_dim,
            value_dim=config.size("v_head_dim"),
            scale=(nope_dim + rope_dim) ** -0.5 * yarn_score_factor(config),
            rope=rope,
            rope_interleaved=config.get("rope_interleave", False),
            has_bias=config.get("attention_bias", False),
        )
        return common.pre_norm_layer(config, index, attention, deepseek_moe.feed_forward(config, index, is_dense))

    layers = [layer(index, is_dense) for index, is_dense in enumerate(are_dense)]
    return deepseek_moe.without_mtp_layers(config, common.model(config, layers, max_positions))
