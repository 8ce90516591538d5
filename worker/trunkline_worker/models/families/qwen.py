"""Qwen2 (biased queries, keys and values), Qwen3 (QK norm) and Qwen3-MoE. All can have a sliding window."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from trunkline_worker.models.blocks.attention import SelfAttentionSpec
from trunkline_worker.models.blocks.base import BlockSpec
from trunkline_worker.models.blocks.rope import parse_rope
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings


def parse_qwen2(config: Settings) -> ModelConfig:
    return _parse(config, lambda attention: replace(attention, qkv_bias=True), partial(common.mlp, config))


def parse_qwen3(config: Settings) -> ModelConfig:
    config = config.with_values(head_dim=config.size("head_dim", 128))  # Not the hidden size over the heads.
    return _parse(config, partial(_qwen3_attention, config), partial(common.mlp, config))


def parse_qwen3_moe(config: Settings) -> ModelConfig:
    config = config.with_defaults(num_key_value_heads=4, num_experts=128, num_experts_per_tok=8)
    config = config.with_values(max_window_layers=0)  # A window applies to every layer.
    config.require("qkv_bias", config.get("attention_bias", False))
    config.require("use_qk_norm", True)

    config.require("dual_chunk_attention_config", {})
    config.require("rotary_dim", common.head_dim(config))

    def mlp(index: int) -> BlockSpec:
        if index in config.get("mlp_only_layers", []) or (index + 1) % config.size("decoder_sparse_step", 1):
            return common.mlp(config, index)
        count_key = common.either_key(config, "num_experts", "num_local_experts")
        renormalizes = config.get("norm_topk_prob", False)
        return common.moe(config, f"layers.{index}.mlp", count_key, "moe_intermediate_size", renormalizes=renormalizes)

    if config.get("use_sliding_window", False) and "full_attention" in config.get("layer_types", []):
        raise config.refuse("layer_types", "in this family, a window applies to every layer")
    return _parse(config, partial(_qwen3_attention, config), mlp)


def parse_qwen3_vl(config: Settings) -> ModelConfig:
    return parse_qwen3(_text_of_vl(config).with_defaults(num_key_value_heads=32))


def parse_qwen3_vl_moe(config: Settings) -> ModelConfig:
    config.require("norm_topk_prob", True)
    config = config.with_defaults(num_key_value_heads=16, num_experts=60, num_experts_per_tok=4)
    return parse_qwen3_moe(_text_of_vl(config).with_values(norm_topk_prob=True))


def _text_of_vl(config: Settings) -> Settings:
    """Text has the same position on all three axes of M-RoPE, which makes that plain RoPE."""
    return config.with_defaults(rope_theta=5e5, max_position_embeddings=128000).with_values(use_sliding_window=False)


def _qwen3_attention(config: Settings, attention: SelfAttentionSpec) -> SelfAttentionSpec:
    has_bias = config.get("attention_bias", False)
    return replace(common.with_qk_norm(config, attention), qkv_bias=has_bias, output_bias=has_bias)


def _parse(
    config: Settings, adjust: Callable[[SelfAttentionSpec], SelfAttentionSpec], mlp: Callable[[int], BlockSpec]
) -> ModelConfig:
    config, indices = config.with_defaults(sliding_window=4096), common.layer_indices(config)
    rope, max_positions = parse_rope(config, common.head_dim(config), default_positions=32768)
    window = common.sliding_window(config) if config.get("use_sliding_window", False) else None
    windows = common.layer_windows(config, window, [index >= config.get("max_window_layers", 28) for index in indices])

    def layer(index: int) -> LayerSpec:
        attention = adjust(common.attention(config, index, rope, windows[index]))
        return common.pre_norm_layer(config, index, attention, mlp(index))

    return common.model(config, [layer(index) for index in indices], max_positions)
