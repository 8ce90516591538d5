"""A plan as command lines and as Helm values."""

import math
import shlex
from pathlib import Path
from typing import Any

import yaml

from trunkline.commands.doctor.planning.question import Question
from trunkline.commands.doctor.planning.search import Plan
from trunkline.commands.tune.outputs import to_helm_values
from trunkline_worker.config import EngineConfig
from trunkline_worker.models.costs import model_costs
from trunkline_worker.startup.device.placement import CPU_LIMITS, GPU_LIMITS

GPUS_PER_MACHINE = 8
_PROCESS_BYTES = 1 << 30  # A CPU worker's memory, apart from its weights and cache.


def worker_flags(question: Question, plan: Plan) -> dict[str, Any]:
    """Only those that differ from the defaults. Each is also one of the chart's `worker.options`."""
    model, candidate = question.model, plan.candidate
    size, replica, defaults = candidate.size, candidate.replica, CPU_LIMITS if candidate.threads else GPU_LIMITS
    flags = {
        "dtype": not model.is_16_bit and "bfloat16",
        "quantization": not model.scheme and size.weights != "16-bit" and size.weights,
        "kv-cache-dtype": size.kv_cache_dtype == "8-bit" and "int8",
        "tensor-parallel-size": size.tensor_parallel_size > 1 and size.tensor_parallel_size,
        "pipeline-parallel-size": size.pipeline_parallel_size > 1 and size.pipeline_parallel_size,
        "threads": candidate.threads,
        "max-model-len": question.shape is not model.shape and question.longest,  # It selects LongRoPE's long factors.
        "max-num-seqs": replica.limits.max_num_seqs < defaults.max_num_seqs and replica.limits.max_num_seqs,
        "itl-p95": replica.itl_p95 and f"{1000 * replica.itl_p95:.1f}".removesuffix(".0") + "ms",
        "gpu-memory-utilization": question.memory_share != EngineConfig.gpu_memory_utilization
        and question.memory_share,
    }
    return {name: value for name, value in flags.items() if value}


def command_line(question: Question, plan: Plan) -> tuple[str, str]:
    """Returns the command, and where to run it if the plan needs several machines."""
    devices, flags = plan.candidate.size.num_devices, worker_flags(question, plan)
    flags = {"device": "cpu" if plan.candidate.threads else "cuda"} | flags
    command, where = "serve", ""
    if (nodes := _nodes(plan)) > 1:
        command, flags = "worker", flags | {"host": "0.0.0.0", "nnodes": nodes, "master-addr": "NODE0", "node-rank": 0}
        where = f"on each of a worker's {nodes} machines, with its own --node-rank, behind `trunkline router`"
    else:
        machines = plan.workers if plan.candidate.threads else math.ceil(plan.workers / (GPUS_PER_MACHINE // devices))
        if (each := math.ceil(plan.workers / machines)) > 1:
            flags["workers"] = each
        where = f"on each of {machines} machines" if machines > 1 else ""
        where += f", though {plan.workers} workers in all are enough" if each * machines > plan.workers else ""
    words = [str(word) for name, value in flags.items() for word in (f"--{name}", value)]
    name = question.model.name
    return shlex.join(["trunkline", command, str(Path(name).expanduser()) if name[0] == "~" else name, *words]), where


def helm_values(question: Question, plan: Plan) -> dict[str, Any]:
    model, candidate, flags = question.model, plan.candidate, worker_flags(question, plan)
    setting = flags | {"workers": plan.workers}
    text = to_helm_values(model.name, setting, not candidate.threads, frozenset(flags), model.is_local)
    worker = {key: value for key, value in yaml.safe_load(text)["worker"].items() if value}
    if candidate.threads:
        size, sequences = candidate.size, candidate.replica.limits.max_num_seqs
        each = question.longest * size.kv_bytes_a_token_a_card + 2 * model_costs(question.shape).state_bytes
        # A CPU worker gives its cache half of the memory that the weights leave.
        memory = _PROCESS_BYTES + size.weight_bytes_a_card + size.vision_tower_bytes + 2 * sequences * each
        worker["resources"] = {"requests": {"cpu": str(candidate.threads), "memory": f"{math.ceil(memory / 2**30)}Gi"}}
    if (nodes := _nodes(plan)) == 1:
        return {"worker": worker}
    # In the chart, a group that spans machines runs a single worker.
    groups: dict[str, Any] = {f"w{index}": {} for index in range(plan.workers)}
    return {"worker": worker | {"replicas": 1, "nodes": nodes}, "workerGroups": groups}


def _nodes(plan: Plan) -> int:
    return math.ceil(plan.candidate.size.num_devices / GPUS_PER_MACHINE)
