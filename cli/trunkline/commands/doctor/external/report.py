"""Prints the diagnosis of another server."""

import json
from dataclasses import asdict
from statistics import fmean

from trunkline.commands.doctor.external.diagnosis import Diagnosis
from trunkline.commands.doctor.external.gpus import Gpu
from trunkline.commands.doctor.external.language import LanguageModel
from trunkline.commands.doctor.external.triton import BatchedModel
from trunkline.commands.doctor.verdicts import counted, finding_lines, joined, latency_row, section, to_terminal

FORMAT_VERSION = 1


def to_json(diagnosis: Diagnosis) -> str:
    return json.dumps({"format": "trunkline.doctor.external", "version": FORMAT_VERSION, **asdict(diagnosis)}, indent=2)


def to_text(diagnosis: Diagnosis) -> str:
    lines, watched = [], f"in {diagnosis.seconds:.0f} s"
    for model in diagnosis.language_models:
        heading = f"{model.model} on {diagnosis.server}: {counted(model.requests, 'request')} {watched}"
        lines += section(heading, _language_rows(model, diagnosis.seconds))
    if models := diagnosis.batched_models:
        used = [model for model in models if model.requests]
        columns = "Model", "Requests", "Batch size", "Queue ms", "Compute ms", "Total ms", "Busy instances"
        heading = f"{diagnosis.server}: {len(used)} of {counted(len(models), 'model')} finished requests {watched}"
        lines += section(heading, [columns, *map(_batched_row, used)] if used else [])
    if diagnosis.gpus:
        lines += section("GPUs", map(_gpu_row, diagnosis.gpus))
    lines += finding_lines(diagnosis.findings, name_models=len(diagnosis.language_models) > 1 or bool(models))
    if diagnosis.unseen:
        lines += ["What doctor cannot see:", *(f"  {line}" for line in diagnosis.unseen)]
    return to_terminal(lines)


def _if_known(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)


def _language_rows(model: LanguageModel, seconds: float) -> list[tuple[str, str]]:
    rows = [("Utilization", f"{fmean(each.busy for each in model.engines):.0%} of the time with requests in flight")]
    for each in model.engines:
        load = joined(
            f"{each.running:.1f} running (peak {each.peak_running}{_if_known(model.max_num_seqs, ', limit {}')})",
            f"{each.waiting:.1f} waiting",
            f"KV cache {each.kv_usage:.0%} full",
        )
        rows.append((f"Engine {each.name}" if len(model.engines) > 1 else "Load", load))
    if model.prompt_tokens is None or model.generated_tokens is None:
        return rows
    speeds = f"{model.generated_tokens / seconds:.1f} tokens/s", f"{model.prompt_tokens / seconds:.1f} prompt tokens/s"
    return [
        *rows,
        ("Throughput", joined(*speeds, _if_known(model.hit_rate, "{:.0%} of them cached"))),
        latency_row("TTFT", model.first_token_seconds),
        latency_row("Inter-token latency", model.inter_token_seconds),
        latency_row("End-to-end latency", model.total_seconds),
    ]


def _batched_row(model: BatchedModel) -> tuple[str, ...]:
    times = model.queue_seconds, model.compute_seconds, model.total_seconds
    return (
        model.model,
        f"{model.requests:,.0f}",
        _if_known(model.batch_size, "{:.1f}") or "-",
        *("-" if each is None else f"{1000 * each:.1f}" for each in times),
        (_if_known(model.busy_instances, "{:.2f}") or "-") + _if_known(model.instances, " of {}"),
    )


def _gpu_row(gpu: Gpu) -> tuple[str, str]:
    return f"{gpu.index} {gpu.name}".strip(), joined(
        _if_known(gpu.utilization, "{:.0%} busy"),
        _if_known(gpu.tensor_active, "tensor cores {:.0%}"),
        _if_known(gpu.memory_active, "memory bandwidth {:.0%}"),
        _if_known(gpu.used_bytes and gpu.used_bytes / (1 << 30), "{:.1f} GiB used"),
    )
