"""The results of `trunkline bench`, as a table or as versioned JSON."""

import json
from dataclasses import asdict, dataclass

from trunkline_loadtest.bench.baselines.roofline import Ceilings
from trunkline_loadtest.bench.driver import Run
from trunkline_loadtest.reporting.tables import align, milliseconds

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Result:
    workload: str
    target: str
    median: Run  # The run with the median throughput.
    runs: list[Run]
    limit_tokens_per_second: float | None  # The roofline. None unless the server runs on this machine's CPU.
    num_adapters: int = 0  # The LoRA adapters that the requests were spread over.
    share_of_base: float | None = None  # With adapters, the median of each run's speed over the base model's before it.


@dataclass(frozen=True, kw_only=True)
class Report:
    checkpoint: str
    seed: int
    ceilings: Ceilings | None
    results: list[Result]


def to_json(report: Report) -> str:
    return json.dumps({"format": "trunkline.bench", "version": FORMAT_VERSION, **asdict(report)}, indent=2)


def to_table(report: Report) -> str:
    rows = [("workload", "target", "tokens/s", "TTFT ms", "inter-token ms", "cache hit rate", "of roofline")]
    for result in report.results:
        run, most = result.median, result.limit_tokens_per_second
        latencies = milliseconds(run.first_token_seconds), milliseconds(run.inter_token_seconds)
        hit_rate = "-" if run.hit_rate is None else f"{run.hit_rate:.0%}"
        share = "-" if most is None else f"{run.tokens_per_second / most:.0%} of {most:.0f}"
        name = f"{result.workload}, {result.num_adapters} adapters" if result.num_adapters else result.workload
        rows.append((name, result.target, f"{run.tokens_per_second:.1f}", *latencies, hit_rate, share))
    lines = align(rows)
    lines.append(f"\n{report.checkpoint}, seed {report.seed}. Latencies are P50 / P95 / P99.")
    for result in report.results:
        if (kept := result.share_of_base) is not None:
            lines.append(
                f"With adapters, {result.workload} on {result.target} keeps {kept:.0%} of the base model's speed."
            )
    if ceilings := report.ceilings:
        speeds = f"{ceilings.bytes_per_second / 1e9:.1f} GB/s and {ceilings.flops_per_second / 1e9:.0f} GFLOP/s"
        if ceilings.integer_ops_per_second:
            speeds += f" ({ceilings.integer_ops_per_second / 1e9:.0f} GOP/s for integer weights)"
        lines.append(f"The roofline assumes this CPU's {speeds} on {ceilings.threads} threads.")
        lines.append("It assumes 16-bit weights, unless a gRPC target reports that they are quantized.")
    else:
        lines.append("The roofline is only computed for a server that runs on this machine's CPU.")
    return "\n".join(lines)
