"""Advice as text, or as the fields that it adds to the sizing JSON."""

import textwrap
from typing import Any

import yaml

from trunkline.commands.doctor.planning.deployment import command_line, helm_values
from trunkline.commands.doctor.planning.question import Question
from trunkline.commands.doctor.planning.search import LOAD_SHARE, Advice, Plan
from trunkline_loadtest.bench.sweep.tables import describe_goal
from trunkline_loadtest.reporting.tables import align

_WIDTH = 110
_ESTIMATE = "All figures are estimates, from the real scheduler on simulated time, with no shared prefixes."
_CAVEAT = "These figures are estimates. On a GPU, they come from its data sheet: nothing has run on one."
_REMEDIES = {
    "memory": "Try --quantization int4, shorter requests, or a device with more memory.",
    "rate": "Plan for a part of the rate, and repeat that deployment.",
}
_SLOW_REMEDY = "More workers would not help. Raise the target, or try a faster device, fewer bits or a smaller model."


def to_fields(question: Question, advice: Advice) -> dict[str, Any]:
    return {
        "estimated": True,
        "traffic": {
            "requests_per_second": question.rate,
            "prompt_tokens": question.lengths.prompt,
            "output_tokens": question.lengths.output,
        },
        "goal": vars(question.goal),
        "plans": [_plan_fields(question, plan) for plan in advice.plans],
        "no_plan": None if advice.plans else {"cause": advice.cause, "message": advice.problem},
    }


def to_text(question: Question, advice: Advice) -> str:
    lengths, goal = question.lengths, describe_goal(question.goal)
    traffic = f"{question.rate:g} request{'s' * (question.rate != 1)}/s" if question.rate else "requests"
    traffic += f" of about {lengths.prompt:,} prompt and {lengths.output:,} output tokens"
    traffic += f", within {goal}" if goal else ""
    if not advice.plans:
        return _paragraphs(
            f"No plan serves {traffic}.", advice.problem, _REMEDIES.get(advice.cause, _SLOW_REMEDY), _CAVEAT
        )
    best, *others = advice.plans
    command, where = command_line(question, best)
    hints = [] if best.candidate.threads else [f"a nodeSelector for your {best.candidate.size.gpu} nodes"]
    hints += ["a modelVolume that holds the model"] * question.model.is_local
    lead = "The cheapest plan" if question.rate else "The smallest deployment"
    parts = [
        _paragraphs(f"{lead} for {traffic} (estimated):"),
        _indent([_summary(best), *align(_details(question, best))]),
        f"Run this{f' {where}' if where else ''}:\n  {command}",
        f"Or use these Helm values{', and add ' if hints else ''}{' and '.join(hints)}:\n"
        + _indent(yaml.safe_dump(helm_values(question, best), sort_keys=False).splitlines()),
    ]
    if others:
        parts.append("Alternatives:\n" + _indent(align(_alternatives(question, others))))
    return "\n\n".join([*parts, _paragraphs(*_notes(question, best))])


def _notes(question: Question, best: Plan) -> list[str]:
    size, notes = best.candidate.size, [f"{_ESTIMATE} {best.candidate.assumptions}"]
    if not question.prices and not best.candidate.threads:
        notes.append("Without --price-per-hour GPU=PRICE, a GPU is taken to cost in proportion to its peak speeds.")
    if size.weights != "16-bit" and not question.model.scheme:
        notes.append(
            "Quantizing changes the answers: check with `trunkline bench quality`, or add --quantization none."
        )
    if question.tower and size.vision_tower_bytes:
        notes.append("The traffic is taken to be text. --language-model-only frees the memory for images.")
    elif question.tower:
        notes.append("The vision tower would take most of the KV cache's memory, so this serves only text.")
    if not question.rate:
        notes.append("For a plan, add --rate, --prompt-tokens, --output-tokens, --ttft-p95 and --itl-p95.")
    return [*notes, "Confirm it with `trunkline bench sweep --rate`."]


def _summary(plan: Plan) -> str:
    size, threads = plan.candidate.size, plan.candidate.threads
    if threads:
        return f"{_count(plan.workers, 'machine')} like this one, {_count(threads, 'thread')}, {size.weights} weights"
    splits = (("TP", size.tensor_parallel_size), ("PP", size.pipeline_parallel_size))
    split = " x ".join(f"{name} {count}" for name, count in splits if count > 1)
    workers = f"{_count(plan.workers, 'worker')}{f' of {split}' if split else ''}"
    return (
        f"{plan.workers * size.num_devices} x {size.gpu}: {workers}, {size.weights} weights, {size.kv_cache_dtype} KV"
    )


def _details(question: Question, plan: Plan) -> list[tuple[str, str]]:
    assert plan.capacity is not None
    service, size = plan.service, plan.candidate.size
    load = f"{plan.rate / plan.capacity:.0%} of capacity" if question.rate else f"at {LOAD_SHARE:.0%} of capacity"
    running = f"runs {service.mean_running:.1f} of {plan.candidate.replica.limits.max_num_seqs} sequences"
    tokens = plan.capacity * question.lengths.output
    cost = f"{_number(_token_cost(question, plan))}{'' if question.prices else _hours(plan)} per million output tokens"
    hourly = _hourly_cost(question, plan)
    cache = "" if plan.candidate.threads else f", and a KV cache of {size.kv_cache_tokens:,} tokens a worker"
    tower = f", {size.vision_tower_bytes / 2**30:.1f} GiB for images" if size.vision_tower_bytes else ""
    return [
        ("Capacity", f"{_number(plan.capacity)} requests/s, or {_number(tokens)} output tokens/s"),
        ("Utilization", f"{load}; a worker is busy {service.busy_share:.0%} of the time, and {running}"),
        ("Latency", f"P95 TTFT {_ms(service.first_token_p95)}, P95 inter-token latency {_ms(service.inter_token_p95)}"),
        ("Cost", cost + (f", and {hourly:,.2f} an hour" if hourly else "")),
        ("Memory", f"{size.weight_bytes_a_card / 2**30:.1f} GiB of weights on each {size.gpu}{tower}{cache}"),
    ]


def _alternatives(question: Question, plans: list[Plan]) -> list[tuple[str, ...]]:
    unit = "cost" if question.prices else _hours(plans[0]).strip()
    rows: list[tuple[str, ...]] = [("plan", "requests/s", "P95 TTFT", "P95 ITL", f"{unit}/M tokens")]
    for plan in plans:
        latencies = _ms(plan.service.first_token_p95), _ms(plan.service.inter_token_p95)
        rows.append((_summary(plan), _number(plan.rate), *latencies, _number(_token_cost(question, plan))))
    return rows


def _plan_fields(question: Question, plan: Plan) -> dict[str, Any]:
    size, service, hourly = plan.candidate.size, plan.service, _hourly_cost(question, plan)
    command, where = command_line(question, plan)
    return {
        "device": size.gpu,
        "devices": plan.workers * size.num_devices,
        "workers": plan.workers,
        "weights": size.weights,
        "kv_cache_dtype": size.kv_cache_dtype,
        "tensor_parallel_size": size.tensor_parallel_size,
        "pipeline_parallel_size": size.pipeline_parallel_size,
        "requests_per_second": plan.rate,
        "capacity_requests_per_second": plan.capacity,
        "saturation_requests_per_second": plan.workers * plan.candidate.replica.max_rate,
        "busy_share": service.busy_share,
        "running_sequences": service.mean_running,
        "first_token_p95_seconds": service.first_token_p95,
        "inter_token_p95_seconds": service.inter_token_p95,
        "device_hours_a_million_tokens": _device_hours(question, plan),
        "cost_an_hour": hourly,
        "cost_a_million_tokens": hourly and _token_cost(question, plan),
        "command": command,
        "command_runs": where or "on one machine",
        "helm_values": helm_values(question, plan),
        "assumptions": plan.candidate.assumptions,
    }


def _hourly_cost(question: Question, plan: Plan) -> float | None:
    return plan.workers * plan.candidate.cost if question.prices else None


def _device_hours(question: Question, plan: Plan) -> float:
    """For a million output tokens."""
    return plan.workers * plan.candidate.size.num_devices * 1e6 / (3600 * plan.rate * question.lengths.output)


def _token_cost(question: Question, plan: Plan) -> float:
    return _device_hours(question, plan) * question.prices.get(plan.candidate.size.gpu, 1)


def _hours(plan: Plan) -> str:
    return " machine-hours" if plan.candidate.threads else " GPU-hours"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ms(seconds: float) -> str:
    return f"{_number(1000 * seconds)} ms"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _indent(lines: list[str]) -> str:
    return "\n".join(f"  {line}" for line in lines)


def _paragraphs(*texts: str) -> str:
    return "\n".join(textwrap.fill(text, _WIDTH, break_on_hyphens=False) for text in texts)
