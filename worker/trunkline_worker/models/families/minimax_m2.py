"""MiniMax-M2: Mixtral with sigmoid routing, QK norm across all heads, and partial RoPE."""

from dataclasses import replace

from trunkline_worker.models.blocks.rope import parse_rope
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.mistral import block_sparse_moe
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings


def parse(config: Settings) -> ModelConfig:
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=8, rope_theta=5e6, num_local_experts=256, num_experts_per_tok=8
    )
    # The publisher's own code has these switches.
    config.require("scoring_func", "sigmoid")
    config.require("qk_norm_type", "per_layer")
    config.require("use_qk_norm", True)
    config.require("use_routing_bias", True)
    config.require("postnorm", False)
    for block in ("full_attention", "mlp"):
        config.require(f"layernorm_{block}_alpha", 1.0)
        config.require(f"layernorm_{block}_beta", 1.0)
    if any(kind != 1 for kind in config.get("attn_type_list", [])):
        raise config.refuse("attn_type_list", "only full attention, which is 1, is supported")
    head_dim = common.head_dim(config)
    config = config.with_defaults(partial_rotary_factor=config.size("rotary_dim", head_dim) / head_dim)
    rope, max_positions = parse_rope(config, head_dim, default_positions=196608, may_be_partial=True)
    common.refuse_window(config, max_positions)

    def layer(index: int) -> LayerSpec:
        attention = common.with_qk_norm(config, common.attention(config, index, rope), spans_heads=True)
        bias_name = f"layers.{index}.block_sparse_moe.e_score_correction_bias"
        moe = replace(block_sparse_moe(config, index), is_sigmoid=True, choice_bias_name=bias_name)
        return common.pre_norm_layer(config, index, attention, moe)

    return common.model(config, [layer(index) for index in common.layer_indices(config)], max_positions)
