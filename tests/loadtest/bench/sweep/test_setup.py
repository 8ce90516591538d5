"""What a sweep's report records about its servers, and what it must leave out."""

import json
import platform
from datetime import datetime
from importlib import metadata

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support import ROOT
from trunkline.main import parse_arguments
from trunkline_loadtest.bench.sweep import page, setup, tables
from trunkline_loadtest.bench.sweep.load import LatencyGoal, LoadLevel
from trunkline_loadtest.bench.sweep.run import SweepConfig, SweepResult, sweep
from trunkline_loadtest.bench.sweep.traffic import TrafficConfig
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials
from trunkline_worker.service import model_service

RELEASED = ROOT / "tests/compat/releases/0.1.0/formats/sweep.json"
CHUNK = {"choices": [{"text": "a"}], "usage": {"prompt_tokens": 7, "completion_tokens": 1}}


@pytest.fixture(autouse=True)
def two_machines(monkeypatch):
    monkeypatch.setattr(setup, "describe_hardware", lambda: "the laptop")
    monkeypatch.setattr(model_service, "describe_hardware", lambda _: "the rack")


async def measure(*targets, key=None):
    result = SweepResult(goal=LatencyGoal(), seed=0, price_per_hour=None)
    traffic = TrafficConfig(prompt_tokens=8, output_tokens=2)
    config = SweepConfig(
        targets=list(targets), levels=[LoadLevel(rate=30)], traffic=traffic, seconds=0.1, credentials=Credentials(key)
    )
    await sweep(config, result, print)
    return result, tables.to_json(result) + tables.to_table(result) + page.to_html(result)


def other_server(pages):
    """Its second completion fails, and quotes the request's key."""
    requests = []

    async def complete(request):
        requests.append(request)
        if len(requests) == 2:
            return web.Response(status=500, text=f"bad key {request.headers['Authorization']}")
        return web.Response(text=f"data: {json.dumps(CHUNK)}\n\n")

    async def get(request):
        return web.json_response(pages.get(request.path), status=200 if request.path in pages else 404)

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/{path:.*}", get)])
    return TestServer(app, host="127.0.0.1")


async def test_both_fronts_report_the_workers_own_hardware_versions_and_settings(cluster, tmp_path):
    await cluster.start(max_num_seqs=5, budget=77)
    endpoint = cluster.router.endpoint
    result, _ = await measure(f"http://{endpoint.http_address}", endpoint.grpc_address)
    assert (len(result.servers), result.client.hardware) == (2, "the laptop")
    for server in result.servers:
        (workers,) = server.workers
        assert (server.server, server.version) == ("trunkline", metadata.version("trunkline"))
        assert (workers.hardware, workers.versions["python"]) == ("the rack", platform.python_version())
        assert (workers.settings["max_num_seqs"], workers.settings["max_num_batched_tokens"]) == ("5", "77")
    assert datetime.fromisoformat(result.date).utcoffset().total_seconds() == 0
    (path := tmp_path / "report.json").write_text(tables.to_json(result))
    assert tables.from_json(path) == result


async def test_another_servers_hardware_is_unknown_and_the_key_is_left_out():
    card = {"id": "m", "owned_by": "<i>vllm\x1b", "max_model_len": 99, "api_key": "sk-secret"}
    async with other_server({"/v1/models": {"data": [card]}, "/version": ["odd"]}) as server:
        result, reports = await measure(f"http://127.0.0.1:{server.port}", key="sk-secret")
    assert ("sk-secret" in reports, "bad key Bearer ***" in reports) == (False, True)
    facts = tables.to_table(result).partition("\nServer ")[2]
    assert ("Hardware  unknown" in facts, "version unknown" in facts) == (True, True)
    assert ("laptop" in facts, "\x1b" in facts, "<i>" in page.to_html(result)) == (False, False, False)
    assert "mean 7, from 7 to 7" in reports


async def test_an_older_router_gives_only_its_limits_and_a_urls_password_is_left_out():
    workers = [{"metrics": f'trunkline_max_num_seqs{{model_name="{name}"}} 64.0\n'} for name in ("m", "m", "other")]
    async with other_server(
        {"/v1/models": {"data": [{"id": "m"}]}, "/metrics/workers": {"workers": workers}}
    ) as server:
        result, reports = await measure(f"http://user:hunter2@127.0.0.1:{server.port}")
    assert result.servers[0].workers == [setup.Machines(count=2, settings={"max_num_seqs": "64"})]
    assert "hunter2" not in reports


def test_a_released_report_opens(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("trunkline.commands.bench.sweep.set_up_tool", lambda: None)
    args = parse_arguments(["bench", "sweep", "--from-json", str(RELEASED), "--html", str(tmp_path / "page.html")])
    args.run(args)
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert ("24.2 / 24.5 / 24.6" in text, "not recorded" in text, "laptop" in text) == (True, True, False)
    args.rate = [1]
    with pytest.raises(BenchError, match="--rate does not apply"):
        args.run(args)


@pytest.mark.parametrize(
    "change", [{"format": "trunkline.tune"}, {"version": 2}, {"points": []}, {"seed": "x"}, {"task": "Generate"}]
)
def test_another_file_is_refused_by_name(tmp_path, change):
    (path := tmp_path / "other.json").write_text(json.dumps(json.loads(RELEASED.read_text()) | change))
    with pytest.raises(BenchError, match=r"other\.json"):
        tables.from_json(path)
