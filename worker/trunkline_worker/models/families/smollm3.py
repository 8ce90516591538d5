"""SmolLM3: Llama without RoPE on some layers (NoPE), by default every fourth."""

from trunkline_worker.models.blocks.rope import parse_rope
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings


def parse(config: Settings) -> ModelConfig:
    config = config.with_defaults(rope_theta=2e6, num_key_value_heads=4, tie_word_embeddings=True)
    indices, interval = common.layer_indices(config), config.size("no_rope_layer_interval", 4)
    rope, max_positions = parse_rope(config, common.head_dim(config), default_positions=32768)

    # Despite its name, `no_rope_layers` has 1 for a layer that uses RoPE.
    has_rope = config.get("no_rope_layers", [(index + 1) % interval != 0 for index in indices])
    if len(has_rope) < len(indices) or any(each not in (0, 1) for each in has_rope):
        raise config.refuse("no_rope_layers", f"expected 0 or 1 for each of {len(indices)} layers")
    slides = [config.get("use_sliding_window", False) and not has_rope[index] for index in indices]
    windows = common.layer_windows(config, common.sliding_window(config), slides)

    def layer(index: int) -> LayerSpec:
        own_rope, has_bias = rope if has_rope[index] else None, config.get("attention_bias", False)
        attention = common.attention(config, index, own_rope, windows[index], has_bias)
        mlp = common.mlp(config, index, has_bias=config.get("mlp_bias", False))
        return common.pre_norm_layer(config, index, attention, mlp)

    return common.model(config, [layer(index) for index in indices], max_positions)
