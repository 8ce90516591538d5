"""Muse Glimmer: gated attention, norms before and after each block, and no RoPE on the layers without a window."""

from dataclasses import replace

from trunkline_worker.models.blocks.rope import parse_rope, rope_settings
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.loader import NormSpec

_DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
    "final_logit_softcapping": 20,
}


def parse(config: Settings) -> ModelConfig:
    config, indices = config.with_defaults(**_DEFAULTS), common.layer_indices(config)
    rope, max_positions = parse_rope(config, common.head_dim(config), default_positions=131072)
    slides = [(len(indices) - 1 - index) % 4 != 0 for index in indices]
    windows = common.layer_windows(config, common.sliding_window(config), slides)
    theta = rope_settings(config).positive("rope_theta", 10000)
    thetas = config.get("layer_rope_theta", [theta * each for each in slides])
    if len(thetas) != len(indices) or any(each not in (0, theta) for each in thetas):
        raise config.refuse("layer_rope_theta", f"expected 0 or {theta:g} for each of {len(indices)} layers")
    unweighted = common.rms_norm(config, None)

    def layer(index: int) -> LayerSpec:
        own_rope, has_bias = rope if thetas[index] else None, config.get("attention_bias", False)
        attention = common.attention(config, index, own_rope, windows[index], has_bias)
        scale = attention.scale * config.positive("qk_scale_factor", 3.87)
        return common.sandwich_layer(
            index,
            replace(attention, scale=scale, query_norm=unweighted, key_norm=unweighted, gate_name="gate_proj"),
            common.mlp(config, index, activation=config.activation("hidden_activation", "silu")),
            norm=lambda name: NormSpec(name, unweighted.eps, offset=1),
            post_norm=lambda name: NormSpec(name, config.positive("post_norm_eps", 1e-8), offset=1),
        )

    model = common.model(config, [layer(index) for index in indices], max_positions)
    return replace(
        model,
        embedding_norm=unweighted,
        final_norm=replace(model.final_norm, multiplier=config.positive("output_multiplier", 26**-0.5)),
        logit_cap=common.logit_cap(config),
    )
