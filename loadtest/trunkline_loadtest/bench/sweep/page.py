"""A sweep's results as one self-contained HTML file, with no scripts or external resources."""

from collections.abc import Callable, Iterable, Iterator
from html import escape
from itertools import groupby
from operator import attrgetter

from trunkline_loadtest.bench.sweep.chart import Mark, Series, draw
from trunkline_loadtest.bench.sweep.facts import facts_of
from trunkline_loadtest.bench.sweep.load import QUANTILES, SweepPoint
from trunkline_loadtest.bench.sweep.run import SweepResult
from trunkline_loadtest.bench.sweep.tables import (
    cost_per_million_tokens,
    notes_of,
    rows_of,
    watt_hours_per_million_tokens,
)
from trunkline_loadtest.client.targets import GENERATE

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 sans-serif; color: #222; background: white; max-width: 1180px; margin: 2em auto; padding: 0 1em }
h1, h3, p, pre, dd { overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em } h3 { font-size: 1em; margin-bottom: 0.4em }
h2, h3 { break-after: avoid }
figure { display: inline-block; vertical-align: top; box-sizing: border-box; width: 580px; max-width: 100% }
figure { margin: 0 0 1.2em; padding-right: 1em }
svg { width: 100%; height: auto }
table { width: 100%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 4px; text-align: right; border-bottom: 1px solid #e4e4e4 }
th:first-child, td:first-child { text-align: left }
tr { break-inside: avoid }
dl { margin: 0; font-size: 13px } dt { float: left; clear: left; color: #666 } dd { margin-left: 8.5em }
pre { white-space: pre-wrap; background: #f5f5f5; padding: 0.7em }
@media (max-width: 400px) { table { font-size: 11px } figure { padding: 0 } }
@page { margin: 15mm }
@media print {
  body { font-size: 12px; margin: 0; padding: 0 } table, dl { font-size: 10px }
  section figure { width: 50% } div figure { display: block; width: 100% }
}
</style>"""
_THROUGHPUT = "Tokens per second"
_COLUMNS = 3  # In one table, beside the load.


def to_html(sweep: SweepResult) -> str:
    by_target: dict[str, list[SweepPoint]] = {}
    for point in sweep.points:
        by_target.setdefault(point.target, []).append(point)
    first = "TTFT" if sweep.task == GENERATE else "Latency"
    latencies = (
        (first, "first_token", sweep.goal.first_token),
        ("Inter-token latency", "inter_token", sweep.goal.inter_token),
    )

    def against_throughput(read: Callable[[SweepPoint], float | None]) -> list[Series]:
        def marks(points: list[SweepPoint]) -> list[Mark]:
            values = zip(points, map(read, points), strict=True)
            return [
                Mark(p.tokens_per_second, y, f"{p.level.concurrency or p.level.rate:g}")
                for p, y in values
                if y is not None
            ]

        return [Series(target, marks(points)) for target, points in by_target.items()]

    def latency_curve(title: str, kind: str, limit: float | None) -> str:
        read = attrgetter(f"{kind}_seconds")
        series = against_throughput(lambda point: read(point) and 1000 * read(point).p95)
        return draw(f"{title}, P95", _THROUGHPUT, "Milliseconds", series, is_log=True, limit=limit and 1000 * limit)

    def distribution(target: str, title: str, kind: str, limit: float | None) -> str:
        read = attrgetter(f"{kind}_quantiles")
        series = [
            Series(
                str(point.level),
                [Mark(share, 1000 * seconds) for share, seconds in zip(QUANTILES, read(point), strict=False)],
            )
            for point in by_target[target]
        ]
        return draw(
            f"{title}: {target}", "Percentile", "Milliseconds", series, is_log=True, limit=limit and 1000 * limit
        )

    others: list[tuple[str, str, Callable[[SweepPoint], float | None]]] = [
        ("Prefix cache hit rate", "Percent of prompt tokens", lambda point: point.hit_rate and 100 * point.hit_rate),
        (
            "Cost per million tokens",
            "Currency of --price-per-hour",
            lambda point: cost_per_million_tokens(point, sweep.price_per_hour),
        ),
        ("Energy per million tokens", "Watt-hours", watt_hours_per_million_tokens),
    ]
    sections = {
        "Latency and throughput": [latency_curve(*each) for each in latencies],
        "Latency distributions": [distribution(target, *each) for target in by_target for each in latencies],
        "Cache, cost and energy": [
            draw(title, _THROUGHPUT, unit, against_throughput(read)) for title, unit, read in others
        ],
    }
    load = "concurrency" if sweep.points[0].level.rate is None else "arrivals per second"
    return "\n".join(
        [
            _HEAD,
            f"<title>{escape(sweep.model)}: trunkline bench sweep</title><h1>{escape(sweep.model)} under load</h1>",
            *(f"<p>{escape(note)}</p>" for note in [*notes_of(sweep), f"Each point is labelled with its {load}."]),
            "<h2>Conditions</h2>",
            *_conditions(sweep),
            *(
                f"<h2>{name}</h2><section>{_figures(charts)}</section>"
                for name, charts in sections.items()
                if any(charts)
            ),
            "<h2>All measurements</h2>",
            *_tables(sweep),
            "<h2>Sample prompts</h2>",
            *(f"<pre>{escape(text)}</pre>" for text in sweep.examples),
            "</html>\n",
        ]
    )


def _conditions(sweep: SweepResult) -> Iterator[str]:
    for title, facts in facts_of(sweep):
        items = "".join(f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in facts)
        yield f"<h3>{escape(title)}</h3><dl>{items}</dl>"


def _tables(sweep: SweepResult) -> Iterator[str]:
    """Each target's columns are split over a few tables, so that none is wider than a phone or a sheet of paper."""
    heading, *rows = rows_of(sweep)
    kinds = ["rate" if name.endswith("/s") else "time" if name.endswith(" ms") else "" for name in heading]
    groups = [[1, *columns] for _, columns in groupby(range(2, len(heading)), kinds.__getitem__)]
    groups = [[1, *group[at : at + _COLUMNS]] for group in groups for at in range(1, len(group), _COLUMNS)]
    for target in dict.fromkeys(row[0] for row in rows):
        lines = [("th", heading), *(("td", row) for row in rows if row[0] == target)]
        tables = ("".join(_cells(tag, [row[index] for index in group]) for tag, row in lines) for group in groups)
        yield f"<h3>{escape(target)}</h3><div>{_figures(f'<table>{table}</table>' for table in tables)}</div>"


def _figures(contents: Iterable[str]) -> str:
    return "".join(f"<figure>{content}</figure>" for content in contents if content)


def _cells(tag: str, row: list[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>"
