"""Plans for machines like this one, from the ceilings that its CPU reaches on the model's own shapes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from trunkline.commands.doctor.planning.candidates import Candidate, Candidates, make_replica
from trunkline.commands.doctor.planning.cpu_ceilings import CpuCeilings, measure_cpu
from trunkline.commands.doctor.planning.question import Question
from trunkline.commands.doctor.planning.step_times import StepCosts
from trunkline.commands.doctor.sizing import size_of
from trunkline_worker import resources
from trunkline_worker.models.shard import WHOLE
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.startup.device.placement import CPU_LIMITS
from trunkline_worker.telemetry.gpu_specs import GpuSpec

# Assumed for what the scheduler, the router and a client take from the kernels' cores. `bench router` shows the scale.
_SERVING_STEP_SECONDS, _SERVING_TOKEN_SECONDS = 0.5e-3, 0.1e-3


def cpu_candidates(
    question: Question, threads: int | None, cache_dir: Path, progress: Callable[[str], None]
) -> Candidates:
    shape, scheme, found = question.shape, question.model.scheme, Candidates([], [])
    threads = threads or resources.count_threads()
    machine = GpuSpec("CPU", "", resources.available_memory() / 2**30, bytes_per_second=1, flops_per_second=1)
    for name in question.quantizations:
        precision = Precision(torch.bfloat16, name, scheme)
        size = size_of(shape, machine, precision, torch.bfloat16, WHOLE, question.longest, 1, question.tower)
        if not size.concurrent_requests:
            found.too_small.append(size)
            continue
        progress(f"Timing this CPU with {size.weights} weights; a first run also compiles the kernels")
        # Random weights are quantized as they load, so a checkpoint's scheme is timed as the nearest such format.
        nearest = name if scheme is None else "int4" if scheme.bytes_per_weight < 1 else "fp8"
        ceilings = measure_cpu(shape, nearest, threads, cache_dir)
        steps = partial(_step_seconds, ceilings, StepCosts.of(shape, precision, torch.bfloat16, question.lengths))
        replica = make_replica(question, size, steps, CPU_LIMITS, steps_in_flight=1)
        cost, assumptions = question.prices.get("CPU", 1), ceilings.describe()
        found.fitting.append(Candidate(size=size, replica=replica, cost=cost, assumptions=assumptions, threads=threads))
    return found


def _step_seconds(
    ceilings: CpuCeilings, costs: StepCosts, tokens: float, sampled: float, kv_tokens: float, pairs: float
) -> float:
    serving = _SERVING_STEP_SECONDS + sampled * _SERVING_TOKEN_SECONDS
    return serving + ceilings.seconds(costs.demand(tokens, sampled, kv_tokens, pairs))
