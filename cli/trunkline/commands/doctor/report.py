"""Concludes and prints the diagnosis of a Trunkline deployment."""

import json
from dataclasses import asdict, dataclass
from statistics import fmean

from trunkline.commands.doctor.findings import diagnose
from trunkline.commands.doctor.measures import ModelMeasures, measure, router_load
from trunkline.commands.doctor.verdicts import (
    Finding,
    counted,
    finding_lines,
    joined,
    latency_row,
    listed,
    section,
    to_terminal,
)
from trunkline.commands.doctor.workers import Verdict, verdicts
from trunkline_loadtest.client.scrape import Scrape

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    seconds: float
    router_load: float
    models: list[ModelMeasures]
    findings: list[Finding]
    workers: list[Verdict]
    unread_workers: dict[str, str]  # The error for each worker whose metrics could not be read.


def conclude(scrapes: list[Scrape]) -> Diagnosis:
    models, load = measure(scrapes), router_load(scrapes)
    findings = diagnose(models, load)
    unread = {worker.address: worker.error for worker in scrapes[-1].workers if worker.error}
    return Diagnosis(
        seconds=scrapes[-1].at - scrapes[0].at,
        router_load=load,
        models=models,
        findings=findings,
        workers=verdicts(models, findings),
        unread_workers=unread,
    )


def to_json(diagnosis: Diagnosis) -> str:
    return json.dumps({"format": "trunkline.doctor", "version": FORMAT_VERSION, **asdict(diagnosis)}, indent=2)


def to_text(diagnosis: Diagnosis) -> str:
    lines = []
    for model in diagnosis.models:
        heading = f"{model.model}: {counted(len(model.workers), 'worker')}, {counted(model.requests, 'request')}"
        lines += section(f"{heading} in {diagnosis.seconds:.0f} s", _rows(model))
    rows = [(each.address, f"{each.busy:.0%} busy", each.verdict, listed(each.models)) for each in diagnosis.workers]
    lines += section("Workers", rows) if rows else []
    lines += [
        f"The metrics of {address} could not be read: {error}" for address, error in diagnosis.unread_workers.items()
    ]
    return to_terminal(lines + finding_lines(diagnosis.findings, name_models=len(diagnosis.models) > 1))


def _rows(model: ModelMeasures) -> list[tuple[str, str]]:
    def share(name: str, of_what: str) -> str:
        values = [value for worker in model.workers if (value := getattr(worker, name)) is not None]
        return f"{fmean(values):.0%} {of_what}" if values else ""

    is_language = model.generates
    bandwidth = f"{sum(worker.bytes_per_second for worker in model.workers) / 1e9:.1f} GB/s" if is_language else ""
    speed = f"{model.tokens_per_second:.1f} {'tokens' if is_language else 'requests'}/s"
    hits = f"{model.hit_rate:.0%} of prompt tokens cached" if is_language and model.hit_rate is not None else ""
    latencies = (
        {"TTFT": model.first_token_seconds, "Inter-token latency": model.inter_token_seconds} if is_language else {}
    )
    latencies["End-to-end latency"] = model.total_seconds
    return [
        (
            "Utilization",
            joined(share("busy", "of the time running steps"), share("gpu_utilization", "as reported by the GPU")),
        ),
        ("Memory bandwidth", joined(bandwidth, share("bandwidth_share", "of the peak"))),
        ("Throughput", joined(speed, share("limit_share", "of the roofline for these batches"), hits)),
        *(latency_row(name, times) for name, times in latencies.items()),
    ]
