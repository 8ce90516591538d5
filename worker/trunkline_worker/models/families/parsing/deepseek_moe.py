"""What GLM and Kimi took over from DeepSeek-V3: sigmoid routing with a shared expert, and the layers for MTP."""

from dataclasses import replace

from trunkline_worker.models.blocks.base import BlockSpec
from trunkline_worker.models.blocks.branches import BranchesSpec, BranchSpec
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.families.parsing import common
from trunkline_worker.models.settings import Settings

# A model whose layers are all dense may still have these.
_ROUTING_KEYS = ("scoring_func", "n_group", "n_shared_experts", "routed_scaling_factor")


def feed_forward(config: Settings, index: int, is_dense: bool) -> BlockSpec:
    if is_dense:
        config.keys_read.update(_ROUTING_KEYS)
        return common.mlp(config, index)
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    prefix, count_key = f"layers.{index}.mlp", common.either_key(config, "n_routed_experts", "num_local_experts")
    routed = replace(
        common.moe(config, prefix, count_key, "moe_intermediate_size", renormalizes=config.get("norm_topk_prob", True)),
        is_sigmoid=True,
        multiplier=config.positive("routed_scaling_factor", 1),
        choice_bias_name=f"{prefix}.gate.e_score_correction_bias",
    )
    shared_size = routed.expert.intermediate_size * config.size("n_shared_experts", 1)
    shared = replace(routed.expert, prefix=f"{prefix}.shared_experts", intermediate_size=shared_size)
    return BranchesSpec(shared.hidden_size, (BranchSpec(common.with_expert_groups(config, routed)), BranchSpec(shared)))


def without_mtp_layers(config: Settings, model: ModelConfig) -> ModelConfig:
    """Layers for multi-token prediction are stored after the model's own, and are not used."""
    count = len(model.layers)
    num_extra = max(config.get("num_nextn_predict_layers", 0), config.get("num_mtp_layers", 0), 1)
    return replace(model, unused_prefixes=tuple(f"layers.{count + index}." for index in range(min(num_extra, count))))
