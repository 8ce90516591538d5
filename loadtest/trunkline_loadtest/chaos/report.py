"""What happened in a chaos run, its verdict, and both as text or as versioned JSON."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field

from trunkline_loadtest.chaos.answers import ONE_SHOT_TOLERANCE, Answer
from trunkline_loadtest.chaos.requests import Request
from trunkline_loadtest.chaos.variants.base import Setup
from trunkline_loadtest.reporting import figures
from trunkline_loadtest.reporting.tables import align

OUTCOMES = ("same", "hung up", "failed", "changed")
_KEPT_INCIDENTS = 50


@dataclass(frozen=True, kw_only=True)
class Settings:
    models: dict[str, str]  # By task.
    seed: int
    seconds: float
    rounds: int | None
    workers: int
    max_tokens: int
    setup: Setup | None = None  # Given with --variant.


@dataclass(frozen=True, kw_only=True)
class Call:
    request: Request
    router: int
    tenant: str
    streamed: bool


@dataclass(frozen=True, kw_only=True)
class Incident:
    """A request that failed, or whose answer changed. Times are seconds since the load began."""

    outcome: str
    problem: str
    sent_at: float
    ended_at: float
    call: Call
    expected: Answer
    actual: Answer | None


@dataclass(kw_only=True)
class Fault:
    kind: str
    target: str
    at: float
    failovers: int = 0


@dataclass(kw_only=True)
class Report:
    settings: Settings
    outcomes: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # By request kind.
    faults: list[Fault] = field(default_factory=list)
    failovers: Counter[str] = field(default_factory=Counter)  # By the routers' reason.
    incidents: list[Incident] = field(default_factory=list)
    fleet_problems: list[str] = field(default_factory=list)

    def add_incident(self, incident: Incident) -> None:
        if sum(each.outcome == incident.outcome for each in self.incidents) < _KEPT_INCIDENTS:
            self.incidents.append(incident)

    @property
    def totals(self) -> Counter[str]:
        return sum(self.outcomes.values(), Counter())

    @property
    def tally(self) -> str:
        totals = self.totals
        return f"{totals.total():,} requests, {totals['failed']} failed, {totals['changed']} changed"

    @property
    def problems(self) -> list[str]:
        """Why the run fails. It passes if there is none."""
        totals = self.totals
        found = [f"{outcome} requests: {totals[outcome]}" for outcome in ("failed", "changed") if totals[outcome]]
        if not any(fault.failovers for fault in self.faults):
            found.append("no fault made a running request fail over, so the run shows nothing")
        return found + self.fleet_problems


def to_json(report: Report) -> str:
    """The counts are figures. The further keys hold what is needed to reproduce a failure."""
    counts = [(f"requests: {kind}", name, found[name]) for kind, found in report.outcomes.items() for name in OUTCOMES]
    for kind, number, failovers in _faults_by_kind(report):
        counts += [(f"faults: {kind}", "faults", number), (f"faults: {kind}", "failovers", failovers)]
    counts += [("failovers", reason, number) for reason, number in report.failovers.items()]
    measured = [figures.Figure.measured(scenario, name, [number]) for scenario, name, number in counts]
    details = {
        "settings": asdict(report.settings),
        "problems": report.problems,
        "faults": list(map(asdict, report.faults)),
        "incidents": list(map(asdict, report.incidents)),
    }
    return json.dumps(json.loads(figures.to_json(measured)) | details, indent=2)


def to_text(report: Report) -> str:
    by_kind = [*sorted(report.outcomes.items()), ("all", report.totals)]
    requests = [(kind, *(f"{found[name]:,}" for name in OUTCOMES)) for kind, found in by_kind]
    faults = [(kind, str(number), str(failovers)) for kind, number, failovers in _faults_by_kind(report)]
    reasons = ", ".join(f"{number} after a {reason}" for reason, number in sorted(report.failovers.items()))
    lines = [*align([("request", *OUTCOMES), *requests]), "", *align([("fault", "count", "failovers"), *faults]), ""]
    lines.append(f"Failovers as the routers count them: {reasons or 'none'}.")
    lines.append("Generated tokens, text, tool calls and logprobs are compared to the bit.")
    if len(report.settings.models) > 1:
        lines.append(f"Embeddings and scores depend on their batch, so they may differ by {ONE_SHOT_TOLERANCE:g}.")
    for incident in report.incidents:
        during = [each for each in report.faults if each.at <= incident.ended_at][-3:]
        lines += [
            f"\n{incident.outcome}, between {incident.sent_at:.1f} s and {incident.ended_at:.1f} s: {incident.problem}",
            f"  call: {json.dumps(asdict(incident.call))}",
            f"  last faults: {', '.join(f'{each.kind} of {each.target} at {each.at:.1f} s' for each in during)}",
        ]
    verdict = "FAILED" if report.problems else "Passed"
    lines.append(f"\n{verdict} with seed {report.settings.seed}: {report.tally}, {len(report.faults)} faults.")
    return "\n".join(lines + [f"  {problem}" for problem in report.problems])


def _faults_by_kind(report: Report) -> list[tuple[str, int, int]]:
    counts = Counter(fault.kind for fault in report.faults)
    return [
        (kind, number, sum(fault.failovers for fault in report.faults if fault.kind == kind))
        for kind, number in sorted(counts.items())
    ]
