"""The benchmarks that start processes: `trunkline bench fleet` and `trunkline bench router`."""

import json

from tests.support.processes import trunkline
from trunkline_loadtest.bench.overhead.streams import StreamLoad, measure_fronts, measure_streams
from trunkline_loadtest.simulator.scenarios import SCENARIOS


def test_the_command_labels_its_figures_as_simulated():
    report = json.loads(trunkline("bench", "fleet", "--scenario", "hot-prefix", "--seeds", 1, "--json").stdout)
    assert (report["format"], report["version"]) == ("trunkline.figures", 1)
    assert all(figure["simulated"] for figure in report["figures"])
    assert 1 <= report["figures"][0]["values"][0] <= 1.5


def test_the_command_accepts_every_scenario():
    # The flags before --help are checked before it exits.
    result = trunkline("bench", "fleet", *(f"--scenario={name}" for name in SCENARIOS), "--help")
    assert result.returncode == 0, result.stderr


async def test_a_router_process_holds_two_thousand_streams():
    figures = await measure_streams(StreamLoad(4, 8, 1), StreamLoad(2000, 2, 2), print)
    assert all(min(figure.values) > 0 and not figure.simulated for figure in figures)


async def test_every_front_gets_the_right_text_and_an_idle_router_joins_no_tokens():
    figures = await measure_fronts(StreamLoad(4, 100, 1), (None, 40_000), print)
    assert len(figures) == 15
    assert all(min(figure.values) > 0 for figure in figures)
    unpaced = [each.values for each in figures if each.name == "tokens a message" and "one step" in each.scenario]
    assert unpaced == [[1.0]] * 3
