"""What a report says about the conditions of a sweep, as labeled lines that also name what is unknown."""

from collections.abc import Mapping

from trunkline_loadtest.bench.sweep.load import TokenCounts
from trunkline_loadtest.bench.sweep.run import SweepResult
from trunkline_loadtest.bench.sweep.setup import ServerSetup

Facts = list[tuple[str, str]]
_NOT_RECORDED, _NOT_REPORTED = "not recorded in this report", "unknown; the server does not report it"


def facts_of(sweep: SweepResult) -> list[tuple[str, Facts]]:
    """One group for the run, and one for each target."""
    run = [("Date", sweep.date or _NOT_RECORDED), ("Prompt tokens", _lengths(sweep, "prompt_tokens"))]
    if any(point.output_tokens for point in sweep.points):
        run.append(("Output tokens", _lengths(sweep, "output_tokens")))
    if sweep.seconds_a_level:
        run.append(("Each load", f"{sweep.seconds_a_level:g} s"))
    client = sweep.client
    run.append(("Load generator", f"{client.hardware}; {_pairs(client.versions)}" if client else _NOT_RECORDED))
    if not sweep.servers:
        run.append(("Servers", _NOT_RECORDED))
    return [("Run", run), *((f"Server {each.target}", _server_facts(each)) for each in sweep.servers)]


def _server_facts(setup: ServerSetup) -> Facts:
    version = setup.version or "(version unknown)"
    context = f", context limit {setup.max_model_len}" if setup.max_model_len else ""
    facts = [("Software", f"{setup.server or 'unknown server'} {version}"), ("Model", setup.model + context)]
    for workers in setup.workers:
        facts += [
            ("Workers", str(workers.count)),
            ("Hardware", workers.hardware or _NOT_REPORTED),
            ("Versions", _pairs(workers.versions) or _NOT_REPORTED),
            ("Settings", _pairs(workers.settings) or _NOT_REPORTED),
        ]
    return facts if setup.workers else [*facts, ("Hardware", _NOT_REPORTED), ("Settings", _NOT_REPORTED)]


def _lengths(sweep: SweepResult, name: str) -> str:
    """Servers may count the same prompts differently, so each target's counts are given if they differ."""
    texts = {}
    for target in dict.fromkeys(point.target for point in sweep.points):
        points = [point for point in sweep.points if point.target == target and getattr(point, name)]
        counts: list[TokenCounts] = [getattr(point, name) for point in points]
        if total := sum(point.requests for point in points):
            mean = sum(each.mean * point.requests for each, point in zip(counts, points, strict=True)) / total
            low, high = min(each.min for each in counts), max(each.max for each in counts)
            texts[target] = f"mean {mean:,.0f}, from {low:,} to {high:,}"
    if len(set(texts.values())) > 1:
        return "; ".join(f"{text} at {target}" for target, text in texts.items())
    return next(iter(texts.values()), _NOT_REPORTED if sweep.date else _NOT_RECORDED)


def _pairs(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())
