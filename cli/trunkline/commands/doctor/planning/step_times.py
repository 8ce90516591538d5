"""What a step reads and computes, and how long that is assumed to take on a GPU."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from trunkline_kernels.operands import PAGE_SIZE
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_loadtest.simulator.replica import Lengths
from trunkline_worker.idle_experts import IdleExperts
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.costs import model_costs
from trunkline_worker.models.shard import Shard
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.telemetry.gpu_specs import GpuSpec

# Shares of the data sheet's peaks, and fixed costs. They are assumptions: no GPU has confirmed them.
_BANDWIDTH_SHARE, _PRODUCT_SHARE, _ATTENTION_SHARE, _LINK_SHARE = 0.75, 0.6, 0.35, 0.6
_BLOCK_SECONDS = 15e-6  # To start the kernels of one attention or MLP block.
_NVLINK_SECONDS, _PCIE_SECONDS = 10e-6, 30e-6  # To start one all-reduce.
# The host's part of a step, which overlaps the GPU's. `trunkline bench gpu-step` measures 2.2 ms at batch 256.
_HOST_STEP_SECONDS, _HOST_SEQUENCE_SECONDS = 0.5e-3, 7e-6

GPU_ASSUMPTIONS = (
    f"Nothing has run on a GPU. Step times assume {_BANDWIDTH_SHARE:.0%} of the data sheet's memory bandwidth, "
    f"{_PRODUCT_SHARE:.0%} of its 16-bit FLOPs in products, {_ATTENTION_SHARE:.0%} in attention, and "
    f"{_LINK_SHARE:.0%} of the link between GPUs."
)


class Demand(NamedTuple):
    weight_bytes: float  # With recurrent state.
    product_flops: float
    kv_bytes: float
    attention_flops: float


@dataclass(frozen=True, kw_only=True)
class StepCosts:
    """The part of one tensor-parallel rank, through all layers."""

    step_bytes: int
    idle_experts: IdleExperts
    state_bytes: int
    token_flops: int
    sample_flops: int
    kv_token_bytes: float
    pair_flops: float

    @classmethod
    def of(
        cls, shape: ModelConfig, precision: Precision, kv_dtype: torch.dtype, lengths: Lengths, tensor_size: int = 1
    ) -> "StepCosts":
        """Sliding windows count as they do for an average decode's reads, and for an average prompt token's FLOPs."""
        costs, position = model_costs(shape, Shard(tensor_size=tensor_size)), lengths.prompt / 2
        page_bytes = costs.page_bytes(TorchKernels(torch.device("cpu"), precision.dtype), kv_dtype)
        return cls(
            step_bytes=costs.step_bytes(precision),
            idle_experts=costs.idle_experts(precision),
            state_bytes=costs.state_bytes,
            token_flops=costs.token_flops,
            sample_flops=costs.sample_flops,
            kv_token_bytes=page_bytes / PAGE_SIZE * costs.kv_share_read(lengths.context),
            pair_flops=costs.attention_flops(position) / position,
        )

    def demand(self, tokens: float, sampled: float, kv_tokens: float, pairs: float) -> Demand:
        return Demand(
            self.step_bytes + self.idle_experts.bytes_read(tokens) + 2 * sampled * self.state_bytes,
            tokens * self.token_flops + sampled * self.sample_flops,
            kv_tokens * self.kv_token_bytes,
            pairs * self.pair_flops,
        )


class GpuSteps:
    """Products and attention run one after the other, and each takes the longer of its memory and compute times."""

    def __init__(self, shape: ModelConfig, costs: StepCosts, card: GpuSpec, split: Shard) -> None:
        self._costs, self._stages = costs, split.num_stages
        self._bandwidth, self._flops = card.bytes_per_second * _BANDWIDTH_SHARE, card.flops_per_second
        # Each block ends in a ring all-reduce of its 16-bit output, and the head gathers every rank's logits.
        blocks, others = len(shape.blocks), 1 - 1 / split.tensor_size
        link = card.link_bytes_per_second * _LINK_SHARE
        exchanges = blocks * (split.tensor_size > 1) + split.num_stages - 1
        self._fixed = blocks * _BLOCK_SECONDS + exchanges * (_NVLINK_SECONDS if card.has_nvlink else _PCIE_SECONDS)
        self._token_seconds = (2 * others * blocks + split.num_stages - 1) * 2 * shape.hidden_size / link
        self._sample_seconds = others * 2 * shape.vocab_size / link

    def __call__(self, tokens: float, sampled: float, kv_tokens: float, pairs: float) -> float:
        demand = self._costs.demand(tokens, sampled, kv_tokens, pairs)
        products = max(demand.weight_bytes / self._bandwidth, demand.product_flops / (self._flops * _PRODUCT_SHARE))
        attention = max(demand.kv_bytes / self._bandwidth, demand.attention_flops / (self._flops * _ATTENTION_SHARE))
        exchanges = tokens * self._token_seconds + sampled * self._sample_seconds
        host = self._stages * (_HOST_STEP_SECONDS + sampled * _HOST_SEQUENCE_SECONDS)
        return max(host, self._fixed + products + attention + exchanges)
