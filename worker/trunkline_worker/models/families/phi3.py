"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Llama with fused projections, partial RoPE and LongRoPE."""

from dataclasses import replace

from trunkline_worker.models.blocks.rope import Rope, parse_longrope, parse_partial_rope, rope_settings, type_key
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings


def parse(config: Settings) -> ModelConfig:
    config = config.with_defaults(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    rope, head_dim = rope_settings(config), common.head_dim(config)
    max_positions = config.size("max_position_embeddings")
    match rope.get(type_key(rope), "default"):
        case "default":
            return _model(config, parse_partial_rope(config, head_dim), max_positions)
        case "longrope" | "su" | "yarn":  # The first Phi-3 checkpoints had other names for LongRoPE.
            short_rope, long_rope, short_positions = parse_longrope(config, head_dim)
            long_context = _model(config, long_rope, max_positions) if max_positions > short_positions else None
            return replace(_model(config, short_rope, short_positions), long_context=long_context)
    raise rope.refuse(type_key(rope), "supported for Phi-3: default, longrope")


def _model(config: Settings, rope: Rope, max_positions: int) -> ModelConfig:
    def layer(index: int) -> LayerSpec:
        attention = common.attention(config, index, rope, common.sliding_window(config))
        mlp = common.mlp(config, index)
        return common.pre_norm_layer(
            config, index, replace(attention, qkv_names=("qkv_proj",)), replace(mlp, up_names=("gate_up_proj",))
        )

    return common.model(config, [layer(index) for index in common.layer_indices(config)], max_positions)
