"""gpt-oss: attention sinks, a short window on every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from trunkline_kernels.operands import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from trunkline_worker.models.blocks.rope import parse_rope
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "rope_theta": 150000,
}
_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def parse(config: Settings) -> ModelConfig:
    config, indices = config.with_defaults(**_DEFAULTS), common.layer_indices(config)
    config = config.with_values(rope_parameters=config.get("rope_parameters", _DEFAULT_ROPE))  # Also for a null.
    config.require("experts_per_token", config.size("num_experts_per_tok"))
    config.require("topk_method", "greedy")
    config.require("swiglu_alpha", SWIGLU_ALPHA)
    config.require("swiglu_limit", SWIGLU_LIMIT)
    rope, max_positions = parse_rope(config, common.head_dim(config), default_positions=131072)
    windows = common.layer_windows(config, common.sliding_window(config), [index % 2 == 0 for index in indices])

    def layer(index: int) -> LayerSpec:
        attention = common.attention(config, index, rope, windows[index], config.get("attention_bias", True))
        prefix, count_key = f"layers.{index}.mlp", common.either_key(config, "num_local_experts", "num_experts")
        moe = common.moe(config, prefix, count_key, activation=Activation.CLAMPED_SWIGLU)
        moe = replace(
            moe,
            expert=replace(moe.expert, has_bias=True),
            stacked=replace(moe.stacked, interleaved=True),
            router_name=f"{prefix}.router",
            router_bias=True,
        )
        return common.pre_norm_layer(config, index, replace(attention, sinks_name="sinks"), moe)

    return replace(common.model(config, [layer(index) for index in indices], max_positions), overflows_float16=True)
