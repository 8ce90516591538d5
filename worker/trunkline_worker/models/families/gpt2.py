"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and weights stored as [inputs, outputs]."""

from trunkline_worker.models.blocks.attention import SelfAttentionSpec
from trunkline_worker.models.blocks.mlp import MlpSpec
from trunkline_worker.models.config import LayerSpec, ModelConfig, SublayerSpec
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.loader import NormSpec


def parse(config: Settings) -> ModelConfig:
    hidden_size, num_heads = config.size("n_embd"), config.size("n_head")
    if hidden_size % num_heads:
        raise config.refuse("n_head", f"it must divide n_embd, {hidden_size}")
    head_dim = hidden_size // num_heads
    scale = head_dim**-0.5 if config.get("scale_attn_weights", True) else 1.0

    def layer_norm(name: str) -> NormSpec:
        return NormSpec(name, config.positive("layer_norm_epsilon", 1e-5), has_bias=True)

    def layer(index: int) -> LayerSpec:
        attention = SelfAttentionSpec(
            hidden_size=hidden_size,
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_dim=head_dim,
            scale=scale / (index + 1) if config.get("scale_attn_by_inverse_layer_idx", False) else scale,
            prefix=f"h.{index}.attn",
            qkv_names=("c_attn",),
            output_name="c_proj",
            qkv_bias=True,
            output_bias=True,
            transposed=True,
        )
        mlp = MlpSpec(
            hidden_size=hidden_size,
            intermediate_size=config.size("n_inner", 4 * hidden_size),
            activation=config.activation("activation_function", "gelu_new"),
            gated=False,
            prefix=f"h.{index}.mlp",
            up_names=("c_fc",),
            down_name="c_proj",
            has_bias=True,
            transposed=True,
        )
        return SublayerSpec(layer_norm(f"h.{index}.ln_1"), attention), SublayerSpec(layer_norm(f"h.{index}.ln_2"), mlp)

    return ModelConfig(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        max_positions=config.size("n_positions", 1024),
        layers=tuple(layer(index) for index in common.layer_indices(config, "n_layer")),
        final_norm=layer_norm("ln_f"),
        tied_embeddings=config.get("tie_word_embeddings", True),
        embedding_name="wte",
        position_embedding_name="wpe",
    )
