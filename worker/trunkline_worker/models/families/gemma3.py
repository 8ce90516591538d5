"""Gemma 3: a norm before and after each block, QK norm, and mostly sliding layers, which have a RoPE of their own."""

from dataclasses import replace

from trunkline_worker.models.blocks.rope import parse_rope
from trunkline_worker.models.config import LayerSpec, ModelConfig
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.loader import NormSpec, multiplier

# The published multimodal checkpoints leave out every key that has its default in transformers.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def parse(config: Settings) -> ModelConfig:
    config = config.with_defaults(**_DEFAULTS)
    config.require("use_bidirectional_attention", False)
    indices, period = common.layer_indices(config), config.size("sliding_window_pattern", 6)
    slides = [(index + 1) % period != 0 for index in indices]
    windows = common.layer_windows(config, config.size("sliding_window"), slides)
    (full_rope, max_positions), (sliding_rope, _) = (
        parse_rope(each, common.head_dim(config), default_positions=131072) for each in _rope_configs(config)
    )

    def norm(name: str) -> NormSpec:
        return replace(common.rms_norm(config, name), offset=1)

    def layer(index: int) -> LayerSpec:
        rope, has_bias = sliding_rope if windows[index] else full_rope, config.get("attention_bias", False)
        attention = common.attention(config, index, rope, windows[index], has_bias)
        attention = replace(
            attention,
            scale=config.positive("query_pre_attn_scalar", 256) ** -0.5,
            query_norm=norm(f"{attention.prefix}.q_norm"),
            key_norm=norm(f"{attention.prefix}.k_norm"),
        )
        mlp = common.mlp(config, index, activation=config.activation("hidden_activation", "gelu_pytorch_tanh"))
        return common.sandwich_layer(index, attention, mlp, norm, norm)

    model = common.model(config, [layer(index) for index in indices], max_positions)
    return replace(
        model,
        embedding_norm=multiplier(model.hidden_size**0.5),
        final_norm=norm("norm"),
        logit_cap=common.logit_cap(config),
        overflows_float16=True,
    )


def _rope_configs(config: Settings) -> tuple[Settings, Settings]:
    """A config with the full layers' RoPE, and one with the sliding layers'. Older files have flat keys for both."""
    by_kind = Settings(config.get("rope_parameters", {}), f"{config.source} (rope_parameters)")
    if by_kind.values.keys() - {"full_attention", "sliding_attention"}:
        raise config.refuse("rope_parameters", "expected one entry for full_attention and one for sliding_attention")

    def only(parameters: dict[str, object], theta: float) -> Settings:
        return config.with_values(rope_parameters=parameters, rope_theta=theta, rope_scaling=None)

    return (
        only(by_kind.get("full_attention", {}) | config.get("rope_scaling", {}), config.positive("rope_theta", 1e6)),
        only(by_kind.get("sliding_attention", {}), config.positive("rope_local_base_freq", 1e4)),
    )
