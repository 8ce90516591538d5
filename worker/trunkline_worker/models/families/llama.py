"""Llama 2 and 3, and the many models that are saved as Llama, such as SmolLM2."""

from collections.abc import Callable

from trunkline_worker.models.blocks.base import BlockSpec
from trunkline_worker.models.blocks.rope import parse_rope
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings


def parse(config: Settings, moe: Callable[[int], BlockSpec] | None = None) -> ModelConfig:
    rope, max_positions = parse_rope(config, common.head_dim(config), default_positions=2048)
    if 0 < config.get("sliding_window", 0) < max_positions:
        raise config.refuse("sliding_window", "Llama has no sliding window; such a model's model_type is mistral")

    def layer(index: int) -> LayerSpec:
        attention = common.attention(config, index, rope, has_bias=config.get("attention_bias", False))
        mlp = moe(index) if moe else common.mlp(config, index, has_bias=config.get("mlp_bias", False))
        return common.pre_norm_layer(config, index, attention, mlp)

    return common.model(config, [layer(index) for index in common.layer_indices(config)], max_positions)
