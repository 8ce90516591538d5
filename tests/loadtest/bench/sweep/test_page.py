"""A sweep's HTML page, and its cost and energy figures."""

import re
from html.parser import HTMLParser

import pytest

from trunkline_loadtest.bench.sweep import page, tables
from trunkline_loadtest.bench.sweep.load import QUANTILES, LatencyGoal, LoadLevel, SweepPoint
from trunkline_loadtest.bench.sweep.run import SweepResult
from trunkline_loadtest.reporting.percentiles import Percentiles


def point(target, concurrency):
    times, quantiles = Percentiles(p50=0.01, p95=0.02, p99=0.03), [0.01] * len(QUANTILES)
    return SweepPoint(
        target=target,
        level=LoadLevel(concurrency),
        seconds=1,
        requests=10,
        refusals=0,
        errors=0,
        first_error="",
        requests_per_second=10,
        tokens_per_second=1000 * concurrency,
        tokens_per_second_within_goal=0,
        first_token_seconds=times,
        inter_token_seconds=times,
        total_seconds=times,
        hit_rate=0.5,
        first_token_quantiles=quantiles,
        inter_token_quantiles=quantiles,
        watts=360,
    )


def test_the_page_draws_every_chart_and_escapes_the_users_text():
    markup = '</pre><script>alert("&amp;")</script>'
    result = SweepResult(
        goal=LatencyGoal(),
        seed=0,
        price_per_hour=3.6,
        model="<i>model",
        task="generate",
        workload="<b>.json",
        examples=[markup],
        points=[point(target, concurrency) for concurrency in (1, 2) for target in ("<b>first", "second")],
    )
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page.to_html(result))
    assert (markup in texts, {"script", "i", "b"} & set(tags), tags.count("svg")) == (True, set(), 9)


def test_cost_and_energy_are_per_million_tokens():
    assert tables.cost_per_million_tokens(point("", 1), 3.6) == pytest.approx(1)
    assert tables.watt_hours_per_million_tokens(point("", 1)) == pytest.approx(100)


def test_narrow_tables_hold_every_cell():
    result = SweepResult(goal=LatencyGoal(1), seed=0, price_per_hour=1, task="generate", points=[point("a", 1)])
    found = {}
    for table in re.findall("<table>(.*?)</table>", page.to_html(result)):
        names, values = (re.findall(f"<{tag}>(.*?)</{tag}>", table) for tag in ("th", "td"))
        assert len(names) <= 4
        found |= zip(names, values, strict=True)
    assert {"target": "a", **found} == dict(zip(*tables.rows_of(result), strict=True))
