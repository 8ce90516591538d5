"""Qwen3-Next, and Qwen3.5 and its successors: gated DeltaNet in most layers, and gated attention in the others.

Their mixtures of experts have a shared expert with a sigmoid gate. For text, Qwen3.5's M-RoPE is plain RoPE.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from trunkline_kernels.recurrent import RecurrentShape
from trunkline_worker.models.blocks.base import BlockSpec
from trunkline_worker.models.blocks.branches import BranchesSpec, BranchSpec
from trunkline_worker.models.blocks.recurrent import CONVOLVED, Field, RecurrentSpec, StoredLayer
from trunkline_worker.models.blocks.rope import parse_rope
from trunkline_worker.models.config import LayerSpec, ModelConfig, SublayerSpec
from trunkline_worker.models.families.parsing import common, hybrid
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.weights.loader import NormSpec

_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE_DEFAULTS = {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_PROJECTIONS = (
    StoredLayer("in_proj_qkv", CONVOLVED),
    StoredLayer("in_proj_z", (Field.GATES,)),
    StoredLayer("in_proj_a", (Field.STEPS,)),
    StoredLayer("in_proj_b", (Field.BETAS,)),
)
_NEXT_PROJECTIONS = (
    StoredLayer("in_proj_qkvz", (*CONVOLVED, Field.GATES), by_key_head=True),
    StoredLayer("in_proj_ba", (Field.BETAS, Field.STEPS), by_key_head=True),
)


def parse(config: Settings) -> ModelConfig:
    return _parse(config.with_defaults(num_key_value_heads=4), _PROJECTIONS, partial(common.mlp, config))


def parse_moe(config: Settings) -> ModelConfig:
    config = config.with_defaults(**_MOE_DEFAULTS, num_experts=256, num_experts_per_tok=8)
    config.require("mlp_only_layers", [])
    config.require("decoder_sparse_step", 1)
    config.require("norm_topk_prob", True)
    return _parse(config, _PROJECTIONS, partial(_experts, config))


def parse_next(config: Settings) -> ModelConfig:
    config = config.with_defaults(**_MOE_DEFAULTS, num_experts=512, num_experts_per_tok=10)

    def mlp(index: int) -> BlockSpec:
        is_dense = index in config.get("mlp_only_layers", []) or (index + 1) % config.size("decoder_sparse_step", 1)
        return (common.mlp if is_dense or not config.get("num_experts", 0) else _experts)(config, index)

    config.get("shared_expert_intermediate_size", 0)  # It has no effect if every layer is dense.
    return _parse(config, _NEXT_PROJECTIONS, mlp)


def _parse(config: Settings, projections: tuple[StoredLayer, ...], mlp: Callable[[int], BlockSpec]) -> ModelConfig:
    config, indices = config.with_defaults(**_DEFAULTS), common.layer_indices(config)
    config.require("attn_output_gate", True)
    config.require("use_sliding_window", False)
    config.require("dual_chunk_attention_config", {})
    hybrid.require_silu(config, "hidden_act")
    hybrid.require_silu(config, "output_gate_type")
    rope, max_positions = parse_rope(config, common.head_dim(config), default_positions=32768, may_be_partial=True)
    interval = config.size("full_attention_interval", 4)
    usual = [hybrid.RECURRENT if (index + 1) % interval else hybrid.ATTENTION for index in indices]
    kinds = hybrid.layer_kinds(config, "layer_types", config.get("layer_types", usual), len(indices))

    def norm(name: str) -> NormSpec:
        return replace(common.rms_norm(config, name), offset=1)

    def mixer(index: int) -> BlockSpec:
        if kinds[index] == hybrid.RECURRENT:
            return _delta_net(config, index, projections)
        attention = common.attention(config, index, rope, has_bias=config.get("attention_bias", False))
        query_norm, key_norm = (norm(f"{attention.prefix}.{name}") for name in ("q_norm", "k_norm"))
        return replace(attention, query_norm=query_norm, key_norm=key_norm, gate_name="q_proj")

    def layer(index: int) -> LayerSpec:
        return (
            SublayerSpec(norm(f"layers.{index}.input_layernorm"), mixer(index)),
            SublayerSpec(norm(f"layers.{index}.post_attention_layernorm"), mlp(index)),
        )

    model = common.model(config, [layer(index) for index in indices], max_positions)
    return replace(model, final_norm=norm("norm"), unused_prefixes=("mtp.",))


def _delta_net(config: Settings, index: int, projections: tuple[StoredLayer, ...]) -> RecurrentSpec:
    num_key_heads, num_value_heads = hybrid.heads(config, "linear_num_key_heads", "linear_num_value_heads")
    return RecurrentSpec(
        prefix=f"layers.{index}.linear_attn",
        hidden_size=config.size("hidden_size"),
        shape=RecurrentShape(
            num_key_heads=num_key_heads,
            num_value_heads=num_value_heads,
            key_dim=config.size("linear_key_head_dim"),
            value_dim=config.size("linear_value_head_dim"),
            conv_size=config.size("linear_conv_kernel_dim"),
            delta_rule=True,
        ),
        norm_eps=common.rms_norm(config, None).eps,
        projections=projections,
    )


def _experts(config: Settings, index: int) -> BlockSpec:
    prefix, renormalizes = f"layers.{index}.mlp", config.get("norm_topk_prob", True)
    routed = common.moe(config, prefix, "num_experts", "moe_intermediate_size", renormalizes=renormalizes)
    shared_size = config.size("shared_expert_intermediate_size")
    # A sigmoid gate is the router of a single expert.
    shared = replace(
        routed,
        expert=replace(routed.expert, prefix=f"{prefix}.shared_expert", intermediate_size=shared_size),
        num_experts=1,
        top_k=1,
        is_sigmoid=True,
        renormalizes=False,
        is_plain_mlp=True,
        router_name=f"{prefix}.shared_expert_gate",
    )
    return BranchesSpec(routed.expert.hidden_size, (BranchSpec(routed), BranchSpec(shared)))
