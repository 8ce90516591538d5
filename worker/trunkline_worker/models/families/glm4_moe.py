"""GLM-4.5 to 4.7: partial RoPE, and after a few dense layers, sigmoid routing with a shared expert."""

from dataclasses import replace

from trunkline_worker.models.blocks.rope import parse_rope
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common, deepseek_moe
from trunkline_worker.models.settings import Settings

_DEFAULTS = {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
}


def parse(config: Settings) -> ModelConfig:
    config, indices = config.with_defaults(**_DEFAULTS), common.layer_indices(config)
    rope, max_positions = parse_rope(config, common.head_dim(config), default_positions=131072, may_be_partial=True)
    common.refuse_window(config, max_positions)

    def layer(index: int) -> LayerSpec:
        attention = replace(common.attention(config, index, rope), qkv_bias=config.get("attention_bias", False))
        if config.get("use_qk_norm", False):
            attention = common.with_qk_norm(config, attention)
        is_dense = index < config.get("first_k_dense_replace", 1)
        return common.pre_norm_layer(config, index, attention, deepseek_moe.feed_forward(config, index, is_dense))

    model = common.model(config, [layer(index) for index in indices], max_positions)
    return deepseek_moe.without_mtp_layers(config, model)
