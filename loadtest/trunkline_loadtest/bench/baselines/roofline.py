"""The roofline model: a step takes as long as its memory traffic or its arithmetic, whichever is slower."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trunkline_loadtest.bench.synthetic.workloads import Workload
from trunkline_worker.idle_experts import NO_EXPERTS, IdleExperts

if TYPE_CHECKING:
    from trunkline_worker.models.config import ModelConfig
    from trunkline_worker.models.weights.precision import Precision

_VALUE_BYTES = 2  # 16-bit KV, and weights unless they are quantized.


@dataclass(frozen=True)
class Ceilings:
    threads: int
    bytes_per_second: float
    flops_per_second: float
    integer_ops_per_second: float | None = None  # For integer weights. A report has the last such server's.


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """A model's sizes as plain numbers, so that the simulator needs no checkpoint and no torch."""

    step_weights: int  # The weights that every step reads.
    kv_values_per_token: int
    token_flops: int
    sample_flops: int
    attention_pair_flops: int
    weight_bytes: float = _VALUE_BYTES  # For each of `step_weights`.
    has_integer_weights: bool = False
    idle_experts: IdleExperts = NO_EXPERTS
    state_bytes: int = 0  # One sequence's recurrent state, which each step reads and writes.

    @classmethod
    def of(cls, model: "ModelConfig", precision: "Precision | None" = None) -> "ModelSize":
        from trunkline_worker.models.costs import model_costs

        costs = model_costs(model)
        step_weights = costs.active_layer_weights + costs.head_weights
        return cls(
            step_weights=step_weights,
            weight_bytes=costs.step_bytes(precision) / step_weights if precision else _VALUE_BYTES,
            has_integer_weights=bool(precision and precision.has_integer_layers),
            idle_experts=costs.idle_experts(precision) if precision else NO_EXPERTS,
            kv_values_per_token=costs.kv_values_per_token,
            state_bytes=costs.state_bytes,
            token_flops=costs.token_flops,
            sample_flops=costs.sample_flops,
            attention_pair_flops=costs.attention_pair_flops,
        )


@dataclass(frozen=True)
class Roofline:
    model: ModelSize
    ceilings: Ceilings

    def step_seconds(self, tokens: float, sampled: float, kv_tokens: float, attention_pairs: float) -> float:
        model, ceilings = self.model, self.ceilings
        num_bytes = model.step_weights * model.weight_bytes + kv_tokens * model.kv_values_per_token * _VALUE_BYTES
        num_bytes += model.idle_experts.bytes_read(tokens) + 2 * sampled * model.state_bytes
        products = tokens * model.token_flops + sampled * model.sample_flops
        if model.has_integer_weights and ceilings.integer_ops_per_second:
            products *= ceilings.flops_per_second / ceilings.integer_ops_per_second
        flops = products + attention_pairs * model.attention_pair_flops
        return max(num_bytes / ceilings.bytes_per_second, flops / ceilings.flops_per_second)

    def limit(self, workload: Workload) -> float:
        """The most output tokens a second that the ceilings allow.

        Requests run in waves of `concurrency`: one step for all their prompts, then one for each further token. A
        shared prefix is computed once, and read once a step.
        """
        prefix, own = workload.prefix_tokens, workload.own_tokens
        seconds = 0.0
        for first in range(0, workload.num_requests, workload.concurrency):
            count = min(workload.concurrency, workload.num_requests - first)
            prefix_tokens = workload.num_prefixes * prefix if first == 0 else 0
            pairs = prefix_tokens * prefix / 2 + count * own * (prefix + own / 2)
            seconds += self.step_seconds(prefix_tokens + count * own, count, 0, pairs)
            for length in range(own + 1, own + workload.output_tokens):
                kv_tokens = min(count, workload.num_prefixes) * prefix + count * length
                seconds += self.step_seconds(count, count, kv_tokens, count * (prefix + length))
        return workload.num_requests * workload.output_tokens / seconds
