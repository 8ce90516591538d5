"""A sweep's results, as a table, and to and from versioned JSON."""

import json
from dataclasses import asdict
from pathlib import Path

import msgspec

from trunkline_loadtest.bench.sweep.facts import facts_of
from trunkline_loadtest.bench.sweep.load import QUANTILES, LatencyGoal, SweepPoint
from trunkline_loadtest.bench.sweep.run import SweepResult
from trunkline_loadtest.client.targets import EMBED, GENERATE, RERANK
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.tables import align, milliseconds

FORMAT_VERSION = 1
MAX_REPORT_BYTES = 16 << 20
_FORMAT = "trunkline.sweep"


def cost_per_million_tokens(point: SweepPoint, price_per_hour: float | None) -> float | None:
    return price_per_hour / 3600 * 1e6 / point.tokens_per_second if price_per_hour and point.tokens_per_second else None


def watt_hours_per_million_tokens(point: SweepPoint) -> float | None:
    return point.watts / 3600 * 1e6 / point.tokens_per_second if point.watts and point.tokens_per_second else None


def describe_goal(goal: LatencyGoal) -> str:
    parts = (("TTFT", goal.first_token), ("inter-token latency", goal.inter_token))
    return " and ".join(f"P95 {name} {1000 * seconds:g} ms" for name, seconds in parts if seconds)


def rows_of(sweep: SweepResult) -> list[tuple[str, ...]]:
    """Return the table's heading and rows, without the columns that have no measurements."""

    def number(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    first = "TTFT ms" if sweep.task == GENERATE else "latency ms"
    names = "target", "load", "requests/s", "tokens/s", "goodput tokens/s", first, "inter-token ms", "cache hit rate"
    rows: list[tuple[str, ...]] = [(*names, "rejected", "failed", "cost/M tokens", "Wh/M tokens")]
    for point in sweep.points:
        rows.append(
            (
                point.target,
                str(point.level),
                f"{point.requests_per_second:.2f}",
                f"{point.tokens_per_second:.1f}",
                number(point.tokens_per_second_within_goal if describe_goal(sweep.goal) else None, ".1f"),
                milliseconds(point.first_token_seconds),
                milliseconds(point.inter_token_seconds),
                number(point.hit_rate, ".0%"),
                str(point.refusals),
                str(point.errors),
                number(cost_per_million_tokens(point, sweep.price_per_hour), ".3g"),
                number(watt_hours_per_million_tokens(point), ".3g"),
            )
        )
    return list(zip(*(column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}), strict=True))


def notes_of(sweep: SweepResult) -> list[str]:
    counted = "output" if sweep.task == GENERATE else "input"
    notes = [
        f"{sweep.model}, workload {sweep.workload}, seed {sweep.seed}. "
        f"Throughput counts {counted} tokens. Latencies are P50 / P95 / P99."
    ]
    for target in dict.fromkeys(point.target for point in sweep.points):
        points = [point for point in sweep.points if point.target == target]
        if goal := describe_goal(sweep.goal):
            meeting = [point for point in points if point.latency_ratio(sweep.goal) <= 1]
            best = max(meeting, key=lambda point: point.tokens_per_second, default=None)
            outcome = (
                f"up to {best.tokens_per_second:.1f} tokens/s ({best.level})" if best else "at none of these loads"
            )
            notes.append(f"{target} meets {goal} {outcome}.")
        notes += [f"The first error was: {point.first_error}" for point in points if point.errors][:1]
    if not any(point.watts for point in sweep.points):
        notes.append("Energy is not reported, because no GPU's energy counter could be read.")
    return notes + ([] if sweep.complete else ["The sweep stopped early."])


def to_table(sweep: SweepResult) -> str:
    lines = [*align(rows_of(sweep)), "", *notes_of(sweep)]
    for title, facts in facts_of(sweep):
        lines += ["", title, *(f"  {line}" for line in align(facts))]
    # A server's text must not act on the terminal.
    return "\n".join("".join(each if each.isprintable() else " " for each in line) for line in lines)


def to_json(sweep: SweepResult) -> str:
    content = {"format": _FORMAT, "version": FORMAT_VERSION, "quantiles": QUANTILES, **asdict(sweep)}
    content["points"] = [
        asdict(point)
        | {
            "cost_a_million_tokens": cost_per_million_tokens(point, sweep.price_per_hour),
            "watt_hours_a_million_tokens": watt_hours_per_million_tokens(point),
        }
        for point in sweep.points
    ]
    return json.dumps(content, indent=2)


def from_json(path: Path) -> SweepResult:
    """Read what `to_json` wrote, in any release."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_REPORT_BYTES + 1)
        if len(data) > MAX_REPORT_BYTES:
            raise BenchError(f"{path} is larger than {MAX_REPORT_BYTES >> 20} MiB, so it is not a sweep's report")
        content = json.loads(data)
        kind = isinstance(content, dict) and (content.get("format"), content.get("version"))
        if kind != (_FORMAT, FORMAT_VERSION):
            raise BenchError(f"{path} is not in the format {_FORMAT}, version {FORMAT_VERSION}")
        sweep = msgspec.convert(content, SweepResult)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BenchError(f"{path} cannot be read as a sweep's report: {error}") from None
    if not sweep.points or not all(point.level.concurrency or point.level.rate for point in sweep.points):
        raise BenchError(f"{path} has no points, or a point with no load")
    if sweep.task not in (GENERATE, EMBED, RERANK):  # It decides whether the tokens are called input or output.
        raise BenchError(f"{path} has the task {sweep.task[:40]!r}; expected {GENERATE}, {EMBED} or {RERANK}")
    return sweep
