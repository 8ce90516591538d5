"""What every diagnosis shares, whichever server it is of: findings, thresholds, and how they are printed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from trunkline_loadtest.reporting.percentiles import Percentiles
from trunkline_loadtest.reporting.tables import align, milliseconds

IDLE = 0.5  # A server that is busy for less than this fraction of the time is underused.
LOW_FLOPS = 0.1  # A fraction of the device's peak FLOP/s.
COMPUTE_BOUND = 0.6  # Likewise.
OFTEN = 0.5  # A fraction of the scrapes.
NEARLY_ALWAYS = 0.8
NEARLY_FULL = 0.9
_PREEMPTIONS_PER_REQUEST = 0.1
_STALLED = 0.25  # The fraction of decode time that is spent in steps with prefill.
_STALL_FACTOR = 6  # P99 inter-token latency over P50.
_STALL_SECONDS = 0.15


@dataclass(frozen=True, kw_only=True)
class Finding:
    bottleneck: str  # Scripts read this name from the JSON output, so it must not change.
    model: str
    evidence: str
    change: str
    workers: tuple[str, ...] = ()  # The addresses of the Trunkline workers that it is about.


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def is_pool_full(running: float, kv_usage: float) -> bool:
    """Whether one more sequence of the same size would not fit in the KV cache."""
    return running > 0 and kv_usage + kv_usage / running > NEARLY_FULL


def has_kv_pressure(pool_full_share: float, preemptions: float, requests: float) -> bool:
    return pool_full_share >= OFTEN or preemptions > max(1, _PREEMPTIONS_PER_REQUEST * requests)


def has_stalls(latency: Percentiles, stalled_share: float) -> bool:
    return stalled_share > _STALLED and latency.p99 > max(_STALL_FACTOR * latency.p50, _STALL_SECONDS)


def percentiles(counts: Mapping[float, float]) -> Percentiles | None:
    """Takes a histogram's cumulative counts by upper bound, and interpolates within a bucket as Prometheus does."""
    if not (total := max(counts.values(), default=0)):
        return None

    def at(share: float) -> float:
        steps = pairwise([(0.0, 0.0), *sorted(counts.items())])
        (low, below), (high, reached) = next(step for step in steps if step[1][1] >= share * total)
        return low if high == float("inf") else low + (high - low) * (share * total - below) / (reached - below)

    return Percentiles(at(0.5), at(0.95), at(0.99))


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (round(count) != 1)}"


def listed(names: Iterable[str], most: int = 4) -> str:
    """Joins names for a sentence, and only counts those past the first few."""
    words = list(names)
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def joined(*parts: str) -> str:
    return ", ".join(filter(None, parts)) or "unknown"


def latency_row(name: str, times: Percentiles | None) -> tuple[str, str]:
    return name, f"{milliseconds(times)} ms at P50 / P95 / P99" if times else "none"


def section(heading: str, rows: Iterable[tuple[str, ...]]) -> list[str]:
    return [heading, *(f"  {line}" for line in align(list(rows))), ""]


def finding_lines(findings: list[Finding], *, name_models: bool) -> list[str]:
    lines = []
    for finding in findings:
        subject = f" ({finding.model})" if finding.model and name_models else ""
        lines += [f"Bottleneck: {finding.bottleneck}{subject}", f"  {finding.evidence}", f"  {finding.change}", ""]
    return lines or ["No bottleneck was found.", ""]


def to_terminal(lines: Iterable[str]) -> str:
    """Names come from the server, so their newlines and escape sequences are spelled out."""
    escaped = ("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) for line in lines)
    return "\n".join(escaped).rstrip()
