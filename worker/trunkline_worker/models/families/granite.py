"""Granite: Llama with constant multipliers on the embedding, the attention scores, each block and the logits.

GraniteMoE has the same multipliers, and a mixture of experts for each MLP. Granite 4 has Mamba-2 in most layers or in
none, RoPE only if it says so, and a shared MLP with or without experts beside it.
"""

from dataclasses import replace
from functools import partial

from trunkline_kernels.recurrent import RecurrentShape
from trunkline_worker.models.blocks.attention import SelfAttentionSpec
from trunkline_worker.models.blocks.base import BlockSpec
from trunkline_worker.models.blocks.branches import BranchesSpec, BranchSpec
from trunkline_worker.models.blocks.experts import MoeSpec
from trunkline_worker.models.blocks.mlp import MlpSpec
from trunkline_worker.models.blocks.rope import parse_rope
from trunkline_worker.models.config import ModelConfig, SublayerSpec
from trunkline_worker.models.families import llama
from trunkline_worker.models.families.parsing import common, hybrid
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.loader import multiplier
from trunkline_worker.models.weights.stacked import StackedLayout

_HYBRID_DEFAULTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "mamba_n_heads": 128, "mamba_n_groups": 1}


def parse(config: Settings) -> ModelConfig:
    config.require("position_embedding_type", "rope")
    return _with_multipliers(config, llama.parse(config))


def parse_moe(config: Settings) -> ModelConfig:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    config.require("position_embedding_type", "rope")
    return _with_multipliers(config, llama.parse(config, partial(_moe, config)))


def parse_hybrid(config: Settings) -> ModelConfig:
    config, indices = config.with_defaults(**_HYBRID_DEFAULTS), common.layer_indices(config)
    config.require("normalization_function", "rmsnorm")
    rope, max_positions = None, config.size("max_position_embeddings", 2048)
    if (positions := config.get("position_embedding_type", "nope")) == "rope":
        rope, max_positions = parse_rope(config, common.head_dim(config), default_positions=2048)
    elif positions != "nope":
        raise config.refuse("position_embedding_type", "supported: rope, nope")
    common.refuse_window(config, max_positions)
    key = common.either_key(config, "layer_types", "layers_block_type")
    kinds = hybrid.layer_kinds(config, key, config.get(key, [hybrid.RECURRENT] * len(indices)), len(indices))

    def mixer(index: int) -> BlockSpec:
        if kinds[index] == hybrid.RECURRENT:
            return _mamba(config, index)
        return common.attention(config, index, rope, has_bias=config.get("attention_bias", False))

    layers = [
        common.pre_norm_layer(config, index, mixer(index), _shared_mlp_and_moe(config, index)) for index in indices
    ]
    return _with_multipliers(config, common.model(config, layers, max_positions))


def _moe(config: Settings, index: int) -> MoeSpec:
    prefix = f"layers.{index}.block_sparse_moe"
    return replace(
        common.moe(config, prefix, "num_local_experts"),
        stacked=StackedLayout(prefix, "input_linear.weight", "output_linear.weight"),
        router_name=f"{prefix}.router.layer",
    )


def _shared_mlp_and_moe(config: Settings, index: int) -> BlockSpec:
    shared = MlpSpec(
        prefix=f"layers.{index}.shared_mlp",
        hidden_size=config.size("hidden_size"),
        intermediate_size=config.size("shared_intermediate_size", 1024),
        activation=config.activation("hidden_act", "silu"),
        up_names=("input_linear",),
        down_name="output_linear",
    )
    if not config.get("num_local_experts", 0):
        return shared
    return BranchesSpec(shared.hidden_size, (BranchSpec(_moe(config, index)), BranchSpec(shared)))


def _mamba(config: Settings, index: int) -> BlockSpec:
    hybrid.require_silu(config, "hidden_act")
    num_groups, num_heads = hybrid.heads(config, "mamba_n_groups", "mamba_n_heads")
    width = config.size("mamba_expand", 2) * config.size("hidden_size")
    if width % num_heads:
        raise config.refuse("mamba_n_heads", f"it must divide mamba_expand * hidden_size, which is {width}")
    if config.values.get("mamba_d_head") != "auto":
        config.require("mamba_d_head", width // num_heads)
    shape = RecurrentShape(
        num_key_heads=num_groups,
        num_value_heads=num_heads,
        key_dim=config.size("mamba_d_state", 256),
        value_dim=width // num_heads,
        conv_size=config.size("mamba_d_conv", 4),
        delta_rule=False,
    )
    return replace(
        hybrid.mamba(config, f"layers.{index}.mamba", shape, common.rms_norm(config, None).eps, "time_step_limit"),
        has_bias=config.get("mamba_proj_bias", False),
        conv_bias=config.get("mamba_conv_bias", True),
    )


def _with_multipliers(config: Settings, model: ModelConfig) -> ModelConfig:
    scale = config.positive("attention_multiplier", 1)

    def multiplied(sublayer: SublayerSpec) -> SublayerSpec:
        block = sublayer.block
        if isinstance(block, SelfAttentionSpec):
            block = replace(block, scale=scale)
        return replace(sublayer, block=block, multiplier=config.positive("residual_multiplier", 1))

    return replace(
        model,
        embedding_norm=multiplier(config.positive("embedding_multiplier", 1)),
        layers=tuple(tuple(map(multiplied, layer)) for layer in model.layers),
        final_norm=replace(model.final_norm, multiplier=1 / config.positive("logits_scaling", 1)),
    )
