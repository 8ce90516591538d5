"""The ways to run one worker: a device, a precision and a parallel size, each with the batch that its memory holds."""

import math
from dataclasses import dataclass, replace

import torch

from trunkline.commands.doctor.planning.question import Question
from trunkline.commands.doctor.planning.step_times import GPU_ASSUMPTIONS, GpuSteps, StepCosts
from trunkline.commands.doctor.sizing import Size, size_of, splits_of
from trunkline_loadtest.simulator.replica import Replica, StepSeconds
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.startup.device.placement import GPU_LIMITS
from trunkline_worker.telemetry.gpu_specs import GpuSpec

# --itl-p95 lets one limited step in twenty be late, so a worker is given a little less than the target.
PACING_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class Candidate:
    size: Size
    replica: Replica
    cost: float  # Of one worker: its price, or else the geometric mean of its peak bandwidth and FLOPs.
    assumptions: str
    threads: int = 0  # Only on a CPU.


@dataclass(frozen=True)
class Candidates:
    """Those that fit, in order of preference when their costs are equal."""

    fitting: list[Candidate]
    too_small: list[Size]


def gpu_candidates(question: Question, cards: list[GpuSpec]) -> Candidates:
    shape, found = question.shape, Candidates([], [])
    for name in question.quantizations:
        precision = Precision(torch.bfloat16, name, question.model.scheme)
        for kv_dtype in (torch.bfloat16, torch.int8) if name else (torch.bfloat16,):
            for split in splits_of(shape):
                costs = StepCosts.of(shape, precision, kv_dtype, question.lengths, split.tensor_size)
                for card in cards:
                    size = size_of(
                        shape, card, precision, kv_dtype, split, question.longest, question.memory_share, question.tower
                    )
                    if not size.concurrent_requests:
                        found.too_small.append(size)
                        continue
                    steps, stages = GpuSteps(shape, costs, card, split), split.num_stages
                    replica = make_replica(question, size, steps, GPU_LIMITS, steps_in_flight=max(2, stages))
                    hardware = math.sqrt(card.bytes_per_second * card.flops_per_second)
                    cost = size.num_devices * question.prices.get(card.name, hardware)
                    found.fitting.append(Candidate(size=size, replica=replica, cost=cost, assumptions=GPU_ASSUMPTIONS))
    return found


def make_replica(
    question: Question, size: Size, steps: StepSeconds, defaults: SchedulerConfig, steps_in_flight: int
) -> Replica:
    """The batch is only as large as the KV cache allows when every sequence is at its longest."""
    stages, target = size.pipeline_parallel_size, question.goal.inter_token
    return Replica(
        step_seconds=steps,
        limits=replace(defaults, max_num_seqs=min(defaults.max_num_seqs, size.concurrent_requests), num_stages=stages),
        lengths=question.lengths,
        steps_in_flight=steps_in_flight,
        # A worker paces single steps, and a token takes one in each stage.
        itl_p95=target and max(1e-4, round(PACING_SHARE * target / stages, 4)),
    )
