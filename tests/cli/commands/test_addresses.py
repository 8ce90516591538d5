"""Every client command reaches a router that needs TLS and a key, by either of its ports."""

import asyncio
import io
import json
from dataclasses import replace

import pytest

from tests.support import ROOT
from tests.support.cluster import ANY_PORTS, until
from tests.support.commands import run_command
from tests.support.connections import make_tls
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.scenarios import __main__ as scenarios
from trunkline_router.api.auth import parse_keys

KEY = "alice-key-0123456789"


@pytest.fixture(params=["{grpc_address}", "{http_address}", "https://{http_address}/v1", "https://{grpc_address}"])
async def address(request, cluster, tmp_path, monkeypatch):
    tls, _ = make_tls(tmp_path)
    monkeypatch.setattr("tests.support.cluster.ANY_PORTS", replace(ANY_PORTS, grpc_tls=tls, http_tls=tls))
    monkeypatch.setenv("TRUNKLINE_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    await cluster.start(router={"accounts": parse_keys(KEY)})
    return request.param.format(**vars(cluster.router.endpoint))


async def test_chat_batch_and_sweep_get_answers(cluster, address, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    (tmp_path / "in.txt").write_text("Hello\n")
    sweep = "--concurrency=1", "--seconds=0.1", "--prompt-tokens=4", "--output-tokens=2"
    codes = cluster.router.dispatcher.totals["fake"].codes
    for command in (
        ("chat", address, "--max-tokens=2"),
        ("batch", "in.txt", "out.csv", "--raw", "--url", address),
        ("bench", "sweep", address, *sweep),
    ):
        before = codes["OK"]
        await run_command(*command, "--tls-ca=ca")
        assert codes["OK"] > before


async def test_doctor_reads_the_metrics(address, capsys):
    await run_command("doctor", address, "--seconds=1", "--json", "--tls-ca=ca")
    assert [each["model"] for each in json.loads(capsys.readouterr().out)["models"]] == ["fake"]


async def test_tune_finds_the_served_model(address, monkeypatch):
    tuned = []
    monkeypatch.setattr("trunkline.commands.tune.tuner.tune", lambda args: tuned.append(args.model))
    await run_command("tune", address, "--tls-ca=ca")
    assert tuned == ["fake"]


async def test_the_benchmarks_that_need_real_weights_get_as_far_as_the_routers_models(cluster, address):
    cluster.router.add_worker((await cluster.add_worker(name="other")).endpoint.grpc_address)
    await until(lambda: len(cluster.connections()) == 2)
    for command, message in (
        (("bench", address), "serves fake, other"),
        (("bench", "embed", address, "--model=absent"), "NOT_FOUND"),
        (("bench", "fleet", "--against", address), "must serve one model"),
    ):
        with pytest.raises(BenchError, match=message):
            await run_command(*command, "--tls-ca=ca")


async def test_the_load_tests_get_the_grpc_address(cluster, address, monkeypatch):
    configs = []

    def ghz(config, metadata):
        configs.append(json.loads(config.read_text()) | metadata)
        raise scenarios.ToolError

    monkeypatch.setattr(scenarios, "run_ghz", ghz)
    monkeypatch.setattr("sys.argv", ["", f"--address={address}", "--cacert=ca", f"--sources={ROOT / 'loadtest'}"])
    with pytest.raises(scenarios.ToolError):
        await asyncio.to_thread(scenarios._run_all, scenarios._parse())
    found = configs[0]["host"], configs[0]["authorization"], "insecure" in configs[0]
    assert found == (cluster.router.endpoint.grpc_address, f"Bearer {KEY}", False)
