"""Nemotron-H and Nemotron 3: each layer is one block, which is Mamba-2, attention without RoPE, an MLP or experts.

MLPs and experts have a squared ReLU and no gate. In the larger models, the experts work in a narrower space.
"""

from dataclasses import replace

from trunkline_kernels.operands import Activation
from trunkline_kernels.recurrent import RecurrentShape
from trunkline_worker.models.blocks.base import BlockSpec
from trunkline_worker.models.blocks.branches import BranchesSpec, BranchSpec
from trunkline_worker.models.blocks.experts import LatentSpec
from trunkline_worker.models.blocks.mlp import MlpSpec
from trunkline_worker.models.config import LayerSpec, ModelConfig, SublayerSpec
from trunkline_worker.models.families.parsing import common, hybrid
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.loader import NormSpec
from trunkline_worker.models.weights.stacked import StackedLayout

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}
_MLP, _MOE = "mlp", "moe"
_NAMES = hybrid.LAYER_KINDS | {_MLP: _MLP, _MOE: _MOE}
_LETTERS = {"M": hybrid.RECURRENT, "*": hybrid.ATTENTION, "-": _MLP, "E": _MOE}
_ROUTING_KEYS = ("n_group", "n_shared_experts", "routed_scaling_factor")  # A model without experts may have these too.


def parse(config: Settings) -> ModelConfig:
    config = config.with_defaults(**_DEFAULTS)
    config.require("mlp_hidden_act", "relu2")
    config.require("attention_bias", False)
    config.keys_read.update(_ROUTING_KEYS)
    common.refuse_window(config, max_positions := config.size("max_position_embeddings", 4096))
    eps = config.positive("layer_norm_epsilon", 1e-5)

    def block(index: int, kind: str) -> BlockSpec:
        prefix = f"layers.{index}.mixer"
        if kind == hybrid.RECURRENT:
            return _mamba(config, prefix, eps)
        if kind == hybrid.ATTENTION:
            return replace(common.attention(config, index, rope=None), prefix=prefix)
        return _experts(config, prefix) if kind == _MOE else _mlp(config, prefix, "intermediate_size")

    def layer(index: int, kind: str) -> LayerSpec:
        return (SublayerSpec(NormSpec(f"layers.{index}.norm", eps), block(index, kind)),)

    model = common.model(config, [layer(*each) for each in enumerate(_layer_kinds(config))], max_positions)
    return replace(model, embedding_name="embeddings", final_norm=NormSpec("norm_f", eps), unused_prefixes=("mtp.",))


def _layer_kinds(config: Settings) -> list[str]:
    """A list of names, or in older checkpoints a string of letters. As in transformers, it decides the depth."""
    key = common.either_key(config, "layers_block_type", "layer_types")
    found, names = config.get(key, []), _NAMES
    if not found and "hybrid_override_pattern" in config.values:
        found, names = list(config.get(key := "hybrid_override_pattern", "")), _LETTERS
    if not 0 < len(found) <= common.MAX_LAYERS:
        raise config.refuse(key, f"expected the kinds of 1 to {common.MAX_LAYERS} layers")
    return hybrid.layer_kinds(config, key, found, len(found), names)


def _mamba(config: Settings, prefix: str, eps: float) -> BlockSpec:
    hybrid.require_silu(config, "mamba_hidden_act")
    num_groups, num_heads = hybrid.heads(
        config, common.either_key(config, "n_groups", "mamba_n_groups"), "mamba_num_heads"
    )
    shape = RecurrentShape(
        num_key_heads=num_groups,
        num_value_heads=num_heads,
        key_dim=config.size("ssm_state_size", 128),
        value_dim=config.size("mamba_head_dim"),
        conv_size=config.size(common.either_key(config, "conv_kernel", "mamba_d_conv"), 4),
        delta_rule=False,
    )
    return replace(
        hybrid.mamba(config, prefix, shape, eps, common.either_key(config, "time_step_limit", "mamba_dt_limit")),
        has_bias=config.get("use_bias", False),
        conv_bias=config.get(common.either_key(config, "use_conv_bias", "mamba_conv_bias"), True),
    )


def _mlp(config: Settings, prefix: str, size_key: str) -> MlpSpec:
    return MlpSpec(
        prefix=prefix,
        hidden_size=config.size("hidden_size"),
        intermediate_size=config.size(size_key),
        activation=Activation.SQUARED_RELU,
        gated=False,
        up_names=("up_proj",),
        has_bias=config.get("mlp_bias", False),
    )


def _experts(config: Settings, prefix: str) -> BlockSpec:
    config.require("n_shared_experts", 1)
    shared = _mlp(config, f"{prefix}.shared_experts", "moe_shared_expert_intermediate_size")
    expert, latent = replace(_mlp(config, f"{prefix}.experts", "moe_intermediate_size"), has_bias=False), None
    if config.values.get("moe_latent_size") is not None:
        expert = replace(expert, hidden_size=config.size("moe_latent_size"))
        latent = LatentSpec(
            hidden_size=shared.hidden_size,
            input_name=f"{prefix}.fc1_latent_proj",
            output_name=f"{prefix}.fc2_latent_proj",
            has_bias=shared.has_bias,
        )
    count_key = common.either_key(config, "n_routed_experts", "num_local_experts")
    routed = replace(
        common.moe(config, prefix, count_key, "moe_intermediate_size", renormalizes=config.get("norm_topk_prob", True)),
        expert=expert,
        latent=latent,
        is_sigmoid=True,
        multiplier=config.positive("routed_scaling_factor", 1),
        stacked=StackedLayout(expert.prefix, up_name="up_proj"),
        choice_bias_name=f"{prefix}.gate.e_score_correction_bias",
    )
    return BranchesSpec(shared.hidden_size, (BranchSpec(common.with_expert_groups(config, routed)), BranchSpec(shared)))
