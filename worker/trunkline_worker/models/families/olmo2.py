"""OLMo 2: the norms come after the blocks instead of before, and QK norm spans all heads."""

from trunkline_worker.models.blocks.rope import parse_rope
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.loader import NO_NORM


def parse(config: Settings) -> ModelConfig:
    config = config.with_defaults(rms_norm_eps=1e-5)
    rope, max_positions = parse_rope(config, common.head_dim(config), default_positions=2048)
    common.refuse_window(config, max_positions)

    def layer(index: int) -> LayerSpec:
        attention = common.attention(config, index, rope, has_bias=config.get("attention_bias", False))
        return common.sandwich_layer(
            index,
            common.with_qk_norm(config, attention, spans_heads=True),
            common.mlp(config, index),
            norm=lambda _: NO_NORM,
            post_norm=lambda name: common.rms_norm(config, name),
        )

    return common.model(config, [layer(index) for index in common.layer_indices(config)], max_positions)
