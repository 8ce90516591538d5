"""The tuner's search against a server with known speeds."""

import contextlib

import pytest
import yaml

from trunkline.commands.tune import outputs, search
from trunkline.commands.tune.axes import SearchSpace, language_axes
from trunkline.commands.tune.search import CLIENTS, Search, Tuning
from trunkline_loadtest.bench.sweep.load import LatencyGoal, LoadLevel, SweepPoint
from trunkline_loadtest.bench.sweep.traffic import Traffic, TrafficConfig
from trunkline_loadtest.reporting.percentiles import Percentiles


def modelled(setting, clients):
    """A smaller token budget lowers inter-token latency and raises TTFT."""
    budget = setting.get("max-num-batched-tokens", 512) / setting.get("workers", 1) ** 3
    first, gap = 0.1 + clients * 2 / budget, 0.01 + 0.001 * clients + budget / 4000
    speed = 1000 * clients / (clients + 8) * budget / (budget + 20)
    return SweepPoint(
        target="",
        level=LoadLevel(clients),
        seconds=1,
        requests=1,
        refusals=0,
        errors=0,
        first_error="",
        requests_per_second=1,
        tokens_per_second=speed,
        tokens_per_second_within_goal=0,
        first_token_seconds=Percentiles(0, first, first),
        inter_token_seconds=Percentiles(0, gap, gap),
        total_seconds=Percentiles(0, 1, 1),
        hit_rate=None,
    )


async def tune(goal, monkeypatch):
    async def measured(target, model, traffic, level, **_):
        return modelled(target, level.concurrency)

    async def nothing(*_):
        pass

    monkeypatch.setattr(search, "run_level", measured)
    monkeypatch.setattr(search, "warm_up", nothing)
    result, traffic = Tuning(model="m", goal=goal), Traffic(TrafficConfig(), "generate", print)
    tuner = Search(
        result=result,
        launch=lambda setting: contextlib.nullcontext((setting, "m")),
        traffic=traffic,
        seconds=0,
        deadline=float("inf"),
        seed=0,
        progress=print,
    )
    await tuner.run(language_axes(goal, SearchSpace(on_gpu=False, max_workers=2, has_real_text=False)))
    return result


@pytest.mark.parametrize(
    "goal", [LatencyGoal(0.5, 0.1), LatencyGoal(2, 0.05), LatencyGoal(0.15, 0.2), LatencyGoal(0.3, 0.03)], ids=str
)
async def test_the_search_comes_near_the_best_of_a_grid(goal, monkeypatch):
    settings = [{"max-num-batched-tokens": n, "workers": w} for n in (32, 64, 128, 256, 512) for w in (1, 2)]
    grid = [modelled(setting, clients) for setting in settings for clients in CLIENTS]
    winner = (await tune(goal, monkeypatch)).confirmed
    assert winner.point.latency_ratio(goal) <= 1
    assert winner.point.tokens_per_second >= 0.9 * max(
        each.tokens_per_second for each in grid if each.latency_ratio(goal) <= 1
    )
    assert winner.setting["max-num-seqs"] * winner.setting.get("workers", 1) >= winner.point.level.concurrency


async def test_an_impossible_target_gets_what_can_be_met(monkeypatch):
    result = await tune(LatencyGoal(0.05, 0.5), monkeypatch)
    assert result.confirmed is None
    assert "This is what can be met" in outputs.to_text(result)
    assert "P95 TTFT 104 ms" in outputs.to_text(result)


def helm_values(model, setting, is_local=False):
    return yaml.safe_load(outputs.to_helm_values(model, setting, False, frozenset(), is_local))["worker"]


@pytest.mark.parametrize(
    ("folder", "in_pod"),
    [("./chat/", "/models/chat"), ("~/org/chat", "/models/chat"), ("/models/org/chat", "/models/org/chat")],
)
def test_helm_values_name_a_local_model_by_its_path_in_the_pod(folder, in_pod):
    assert helm_values(folder, {}, is_local=True)["model"] == in_pod


def test_helm_values_give_the_chart_the_served_name_and_the_revision():
    values = helm_values("a/b", {"served-model-name": "a/b=chat", "revision": 1234567, "dtype": "half"})
    assert (values["model"], values["servedModelName"], values["revision"]) == ("a/b", "chat", "1234567")
    assert values["extraArgs"] == ["--dtype=half"]
