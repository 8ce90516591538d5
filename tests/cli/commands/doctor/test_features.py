"""Adapters, models on demand and cache tiers on real routers and workers, so that doctor reads their real metrics."""

import contextlib
from dataclasses import replace

import pytest

from tests.support.cluster import GatedRunner, fake_model, until
from tests.support.engines import random_tokens
from tests.support.fake_adapters import add_lora_worker, write_adapter
from tests.support.fakes import instant
from tests.support.on_demand import add_fake_worker, start_worker
from tests.support.tiers import FakeCopier, tiered_engine
from trunkline.commands.doctor.findings import diagnose
from trunkline.commands.doctor.measures import measure
from trunkline_loadtest.client.http import HttpServer
from trunkline_loadtest.client.scrape import scrape
from trunkline_protos.transport.channels import Credentials
from trunkline_worker.startup.loaded import Models


async def findings_for(cluster, requests, seconds=3600):
    """Sends each (model, prompt) in turn. The watch is said to last `seconds`, since real times vary."""
    async with contextlib.aclosing(HttpServer(cluster.router.endpoint.http_address, Credentials())) as server:
        before = await scrape(server)
        for model, prompt in requests:
            await cluster.client.generate(prompt, model=model, max_tokens=1)
        await until(cluster.is_idle)
        after = replace(await scrape(server), at=before.at + seconds)
    return diagnose(measure([before, after]), router_load=0)


@pytest.mark.parametrize(("num_adapters", "expected"), [(2, "too little traffic"), (5, "adapter slots")])
async def test_adapter_slots(cluster, tmp_path, num_adapters, expected):
    names = [write_adapter(tmp_path / f"a{index}", str(index)).name for index in range(num_adapters)]
    await add_lora_worker(cluster, tmp_path, slots=2, host=2)
    await cluster.add_router()
    (finding,) = await findings_for(cluster, [(name, [5, 6]) for name in names * 4])
    assert finding.bottleneck == expected
    assert ("--max-cpu-loras" in finding.change) == (expected == "adapter slots")


async def test_model_swapping(cluster):
    await add_fake_worker(cluster, names="ab")
    await cluster.add_router()
    (finding,) = await findings_for(cluster, [(name, [5, 6]) for name in "ababa"], seconds=1e-6)
    assert (finding.bottleneck, "--max-loaded-models from 1 to 2" in finding.change) == ("model swapping", True)


async def test_a_tier_that_is_too_small_although_much_larger_than_the_pool(cluster):
    runner = GatedRunner(instant)
    engine = tiered_engine(runner, FakeCopier(runner), num_pages=16, host=80)
    await start_worker(cluster, lambda: Models(replace(fake_model(runner, max_model_len=200), engine=engine)))
    await cluster.add_router()
    documents = [("fake", random_tokens(161, seed)) for seed in range(14)]  # Ten pages each.
    (finding,) = await findings_for(cluster, documents * 2)
    assert (finding.bottleneck, "--kv-offloading-size to 2" in finding.change) == ("small cache tier", True)


async def test_two_idle_workers_should_be_one(cluster):
    for name in "ab":
        await cluster.add_worker(name=name)
    await cluster.add_router()
    findings = await findings_for(cluster, [])
    assert [each.change.startswith("Serve a and b from one worker") for each in findings] == [True, True]
