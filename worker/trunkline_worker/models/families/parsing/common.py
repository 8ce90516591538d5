"""Reads the config keys and tensor names that most families took over from Llama. A family changes what differs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from trunkline_kernels.operands import Activation
from trunkline_worker.models.blocks.attention import SelfAttentionSpec
from trunkline_worker.models.blocks.base import BlockSpec
from trunkline_worker.models.blocks.experts import MoeSpec
from trunkline_worker.models.blocks.mlp import MlpSpec
from trunkline_worker.models.blocks.rope import Rope
from trunkline_worker.models.config import LayerSpec, ModelConfig, SublayerSpec
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.loader import NormSpec
from trunkline_worker.models.weights.stacked import StackedLayout

_FULL, _SLIDING = "full_attention", "sliding_attention"
MAX_LAYERS = 4096  # Far above any real model. It keeps a typo from building specs for minutes.
_MAX_EXPERTS = 4096


def layer_indices(config: Settings, key: str = "num_hidden_layers") -> range:
    if (count := config.size(key)) > MAX_LAYERS:
        raise config.refuse(key, f"at most {MAX_LAYERS} layers are supported")
    return range(count)


def head_dim(config: Settings) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def rms_norm(config: Settings, name: str | None) -> NormSpec:
    return NormSpec(name, config.positive("rms_norm_eps", 1e-6))


def attention(
    config: Settings, index: int, rope: Rope | None, window: int | None = None, has_bias: bool = False
) -> SelfAttentionSpec:
    num_heads = config.size("num_attention_heads")
    num_kv_heads = config.size("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise config.refuse("num_key_value_heads", f"it must divide the {num_heads} attention heads")
    return SelfAttentionSpec(
        prefix=f"layers.{index}.self_attn",
        hidden_size=config.size("hidden_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim(config),
        scale=head_dim(config) ** -0.5,
        window=window,
        rope=rope,
        qkv_bias=has_bias,
        output_bias=has_bias,
    )


def with_qk_norm(config: Settings, attention: SelfAttentionSpec, spans_heads: bool = False) -> SelfAttentionSpec:
    query_norm, key_norm = (rms_norm(config, f"{attention.prefix}.{name}") for name in ("q_norm", "k_norm"))
    return replace(attention, query_norm=query_norm, key_norm=key_norm, norms_span_heads=spans_heads)


def mlp(config: Settings, index: int, has_bias: bool = False, activation: Activation | None = None) -> MlpSpec:
    return MlpSpec(
        prefix=f"layers.{index}.mlp",
        hidden_size=config.size("hidden_size"),
        intermediate_size=config.size("intermediate_size"),
        activation=config.activation("hidden_act", "silu") if activation is None else activation,
        has_bias=has_bias,
    )


def moe(
    config: Settings,
    prefix: str,
    count_key: str,
    size_key: str = "intermediate_size",
    top_k_key: str = "num_experts_per_tok",
    activation: Activation | None = None,
    renormalizes: bool | None = None,
) -> MoeSpec:
    """Softmax routing. Most families always renormalize the chosen scores, and the others pass `renormalizes`."""
    if renormalizes is None:
        config.require("norm_topk_prob", renormalizes := True)
    if (num_experts := config.size(count_key)) > _MAX_EXPERTS:
        raise config.refuse(count_key, f"at most {_MAX_EXPERTS} experts are supported")
    if (top_k := config.size(top_k_key)) > num_experts:
        raise config.refuse(top_k_key, f"there are only {num_experts} experts")
    expert = MlpSpec(
        prefix=f"{prefix}.experts",
        hidden_size=config.size("hidden_size"),
        intermediate_size=config.size(size_key),
        activation=config.activation("hidden_act", "silu") if activation is None else activation,
    )
    return MoeSpec(
        expert=expert,
        num_experts=num_experts,
        top_k=top_k,
        renormalizes=renormalizes,
        stacked=StackedLayout(expert.prefix),
        router_name=f"{prefix}.gate",
    )


def with_expert_groups(config: Settings, moe: MoeSpec) -> MoeSpec:
    """DeepSeek-V3's limit on how many groups of experts a token chooses from."""
    num_groups, top_groups = config.size("n_group", 1), config.size("topk_group", 1)
    if num_groups == 1:
        return moe
    group_size, rest = divmod(moe.num_experts, num_groups)
    if rest or group_size < 2:
        raise config.refuse("n_group", f"it must divide the {moe.num_experts} experts into groups of at least 2")
    if top_groups > num_groups or top_groups * group_size < moe.top_k:
        raise config.refuse("topk_group", f"expected at most {num_groups} groups, with {moe.top_k} experts or more")
    return replace(moe, num_groups=num_groups, top_groups=top_groups)


def either_key(config: Settings, usual: str, alias: str) -> str:
    """The name that config.json has for a setting that transformers knows by two."""
    return alias if config.values.get(alias) is not None else usual


def logit_cap(config: Settings) -> float | None:
    key = "final_logit_softcapping"
    return None if config.values.get(key) is None else config.positive(key)


def sandwich_layer(
    index: int,
    attention: BlockSpec,
    mlp: BlockSpec,
    norm: Callable[[str], NormSpec],
    post_norm: Callable[[str], NormSpec],
) -> LayerSpec:
    """A norm before and after each block."""
    prefix = f"layers.{index}"
    return (
        SublayerSpec(norm(f"{prefix}.input_layernorm"), attention, post_norm(f"{prefix}.post_attention_layernorm")),
        SublayerSpec(
            norm(f"{prefix}.pre_feedforward_layernorm"), mlp, post_norm(f"{prefix}.post_feedforward_layernorm")
        ),
    )


def pre_norm_layer(config: Settings, index: int, attention: BlockSpec, mlp: BlockSpec) -> LayerSpec:
    return (
        SublayerSpec(rms_norm(config, f"layers.{index}.input_layernorm"), attention),
        SublayerSpec(rms_norm(config, f"layers.{index}.post_attention_layernorm"), mlp),
    )


def model(config: Settings, layers: Sequence[LayerSpec], max_positions: int) -> ModelConfig:
    return ModelConfig(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_positions=max_positions,
        layers=tuple(layers),
        final_norm=rms_norm(config, "norm"),
        tied_embeddings=config.get("tie_word_embeddings", False),
    )


def sliding_window(config: Settings) -> int | None:
    return None if config.values.get("sliding_window") is None else config.size("sliding_window")


def refuse_window(config: Settings, max_positions: int) -> None:
    if 0 < config.get("sliding_window", 0) < max_positions:
        raise config.refuse("sliding_window", "this family has no sliding window")


def layer_windows(config: Settings, window: int | None, slides_by_default: Sequence[bool]) -> list[int | None]:
    """Each layer's window. `layer_types` says which layers slide, where the checkpoint has it."""
    kinds = config.get("layer_types", [_SLIDING if slides else _FULL for slides in slides_by_default])
    if len(kinds) != len(slides_by_default) or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise config.refuse(
            "layer_types", f"expected {_FULL} or {_SLIDING} for each of {len(slides_by_default)} layers"
        )
    return [window if kind == _SLIDING else None for kind in kinds]
