"""Gemma 4: the layers without a window have larger heads and a RoPE of their own.

The small sizes add per-layer embeddings, and their last layers reuse earlier layers' KV cache. 26B-A4B has a mixture
of experts beside each MLP.
"""

from dataclasses import replace
from functools import partial

from trunkline_kernels.operands import Activation
from trunkline_worker.models.blocks.attention import SelfAttentionSpec
from trunkline_worker.models.blocks.branches import BranchesSpec, BranchSpec
from trunkline_worker.models.blocks.layer_embedding import LayerEmbeddingSpec
from trunkline_worker.models.blocks.mlp import MlpSpec
from trunkline_worker.models.blocks.rope import Rope, parse_proportional_rope, parse_rope, type_key
from trunkline_worker.models.config import LayerSpec, ModelConfig, SublayerSpec
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.shard import Part
from trunkline_worker.models.weights.loader import NO_NORM, multiplier

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
_DEFAULT_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_KEYS_BY_LAYER = {"head_dim", "num_key_value_heads"}
_KV_TENSORS = ("k_proj", "v_proj", "k_norm", "v_norm")


def parse(config: Settings) -> ModelConfig:
    config = config.with_defaults(**_DEFAULTS)
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.refuse("use_bidirectional_attention", "only causal attention is supported for text")
    indices = common.layer_indices(config)
    windows = common.layer_windows(config, config.size("sliding_window"), [(index + 1) % 6 != 0 for index in indices])
    windows[-1] = None  # As in transformers, whatever `layer_types` says.
    kv_layers, norm = _kv_layers(config, windows), partial(common.rms_norm, config)

    def layer(index: int) -> LayerSpec:
        kv_layer, mlp = kv_layers.get(index), common.mlp(config, index, activation=_activation(config))
        attention = _attention(config, index, windows[index], shares_kv=kv_layer is not None)
        if kv_layer is not None and config.get("use_double_wide_mlp", False):
            mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
        first, second = common.sandwich_layer(index, attention, mlp, norm, norm)
        if config.get("enable_moe_block", False):
            second = replace(second, norm=NO_NORM, block=_beside_experts(config, index, mlp))
        sublayers: LayerSpec = (replace(first, kv_layer=kv_layer), second, *_layer_embedding(config, index))
        *others, last = sublayers
        return (*others, replace(last, residual_scalar_name=f"layers.{index}.layer_scalar"))

    model = common.model(config, [layer(index) for index in indices], config.size("max_position_embeddings"))
    return replace(
        model,
        embedding_norm=multiplier(model.hidden_size**0.5),
        logit_cap=common.logit_cap(config),
        overflows_float16=True,
        unused_prefixes=tuple(f"layers.{index}.self_attn.{name}." for index in kv_layers for name in _KV_TENSORS),
    )


def parse_unified(config: Settings) -> ModelConfig:
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    return parse(config.with_defaults(**defaults))


def _activation(config: Settings) -> Activation:
    return config.activation("hidden_activation", "gelu_pytorch_tanh")


def _kv_layers(config: Settings, windows: list[int | None]) -> dict[int, int]:
    """For each layer without a KV cache, the last one of its kind that has a cache."""
    num_own = len(windows) - config.get("num_kv_shared_layers", 0)
    last = {window: index for index, window in enumerate(windows[:num_own])}
    if not 0 < num_own <= len(windows) or last.keys() != set(windows):
        raise config.refuse("num_kv_shared_layers", "each kind of layer needs an earlier one with its own KV cache")
    return {index: last[windows[index]] for index in range(num_own, len(windows))}


def _attention(config: Settings, index: int, window: int | None, shares_kv: bool) -> SelfAttentionSpec:
    keys_are_values = window is None and config.get("attention_k_eq_v", False)
    config = _layer_config(config, index, window, keys_are_values)
    attention = common.attention(config, index, _rope(config, window), window, config.get("attention_bias", False))
    attention = replace(common.with_qk_norm(config, attention), scale=1)
    if shares_kv:
        return replace(attention, shares_kv=True, key_norm=None)
    names = "q_proj", "k_proj", "k_proj" if keys_are_values else "v_proj"
    return replace(attention, qkv_names=names, value_norm=common.rms_norm(config, None))


def _layer_config(config: Settings, index: int, window: int | None, keys_are_values: bool) -> Settings:
    """The config with one layer's sizes. Published files have `global_` keys, and newly saved ones list the layers."""
    if "per_layer_config" not in config.values:
        if window is None:
            config = config.with_values(head_dim=config.size("global_head_dim", 512))
        if keys_are_values:
            num_heads = config.size("num_global_key_value_heads", config.size("num_key_value_heads"))
            config = config.with_values(num_key_value_heads=num_heads)
        return config
    for key, values in config.get("per_layer_config", {}).items():
        if not key.isdecimal() or not isinstance(values, dict) or values.keys() - _KEYS_BY_LAYER:
            raise config.refuse("per_layer_config", "expected layer numbers, each with head_dim or num_key_value_heads")
        if key.lstrip("0") == str(index).lstrip("0"):
            config = config.with_values(**values)
    return config


def _rope(config: Settings, window: int | None) -> Rope:
    kind, head_dim = "full_attention" if window is None else "sliding_attention", common.head_dim(config)
    if config.get("rope_scaling", {}):
        raise config.refuse("rope_scaling", "Gemma 4 has rope_parameters for each kind of layer")
    by_kind = Settings(config.get("rope_parameters", _DEFAULT_ROPES), f"{config.source} (rope_parameters)")
    if not (parameters := by_kind.get(kind, {})):
        raise by_kind.refuse(kind, "expected the RoPE of these layers")
    rope = Settings(parameters, f"{by_kind.source} ({kind})")
    if rope.get(type_key(rope), "") == "proportional" and head_dim % 2 == 0:
        return parse_proportional_rope(rope, head_dim)
    return parse_rope(config.with_values(rope_parameters=parameters), head_dim, default_positions=0)[0]


def _beside_experts(config: Settings, index: int, mlp: MlpSpec) -> BranchesSpec:
    prefix = f"layers.{index}"
    before, before_2, after_1, after_2, router_norm = (
        common.rms_norm(config, f"{prefix}.{name}")
        for name in (
            "pre_feedforward_layernorm",
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_1",
            "post_feedforward_layernorm_2",
            "router",
        )
    )
    moe = replace(
        common.moe(config, prefix, "num_experts", "moe_intermediate_size", "top_k_experts", mlp.activation),
        router_name=f"{prefix}.router.proj",
        router_norm=replace(router_norm, weight_name="scale", multiplier=mlp.hidden_size**-0.5),
        expert_scales_name=f"{prefix}.router.per_expert_scale",
        input_norm=before_2,
    )
    return BranchesSpec(mlp.hidden_size, (BranchSpec(mlp, before, after_1), BranchSpec(moe, post_norm=after_2)))


def _layer_embedding(config: Settings, index: int) -> LayerSpec:
    if config.values.get("hidden_size_per_layer_input", 256) in (0, None):
        return ()
    size, prefix = config.size("hidden_size_per_layer_input", 256), f"layers.{index}"
    if (num_rows := config.size("vocab_size_per_layer_input", 262144)) < config.size("vocab_size"):
        raise config.refuse("vocab_size_per_layer_input", "it must cover the whole vocabulary")
    post_norm = common.rms_norm(config, f"{prefix}.post_per_layer_input_norm")
    block = LayerEmbeddingSpec(
        hidden_size=config.size("hidden_size"),
        vocab_size=num_rows,
        own=Part(config.size("num_hidden_layers") * size, index * size, (index + 1) * size),
        activation=_activation(config),
        eps=post_norm.eps,
        prefix=prefix,
    )
    return (SublayerSpec(NO_NORM, block, post_norm),)
