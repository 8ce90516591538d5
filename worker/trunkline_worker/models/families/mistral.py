"""Mistral: Llama with a sliding window on every layer. Mixtral adds experts, and Ministral 3 scales its queries."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from trunkline_worker.models.blocks.base import BlockSpec
from trunkline_worker.models.blocks.experts import MoeSpec
from trunkline_worker.models.blocks.rope import QueryScaling, parse_rope, rope_settings
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings


def parse(config: Settings) -> ModelConfig:
    return _parse(config.with_defaults(sliding_window=4096), partial(common.mlp, config))


def parse_ministral3(config: Settings) -> ModelConfig:
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=8, rms_norm_eps=1e-5, max_position_embeddings=262144
    )
    rope, scaling = rope_settings(config), None
    if rope.values.get("llama_4_scaling_beta") != 0:
        scaling = QueryScaling(rope.positive("llama_4_scaling_beta"), rope.size("original_max_position_embeddings"))
    return _parse(config, partial(common.mlp, config), scaling)


def parse_mixtral(config: Settings) -> ModelConfig:
    config = config.with_defaults(
        num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, num_local_experts=8, num_experts_per_tok=2
    )
    return _parse(config, partial(block_sparse_moe, config))


def block_sparse_moe(config: Settings, index: int) -> MoeSpec:
    count_key = common.either_key(config, "num_local_experts", "num_experts")
    moe = common.moe(config, f"layers.{index}.block_sparse_moe", count_key)
    return replace(moe, expert=replace(moe.expert, up_names=("w1", "w3"), down_name="w2"))


def _parse(config: Settings, mlp: Callable[[int], BlockSpec], scaling: QueryScaling | None = None) -> ModelConfig:
    rope, max_positions = parse_rope(config, common.head_dim(config), default_positions=131072)

    def layer(index: int) -> LayerSpec:
        attention = common.attention(config, index, rope, common.sliding_window(config))
        return common.pre_norm_layer(config, index, replace(attention, query_scaling=scaling), mlp(index))

    return common.model(config, [layer(index) for index in common.layer_indices(config)], max_positions)
