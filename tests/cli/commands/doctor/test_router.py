"""Each bottleneck is set up on a real router and worker, and doctor must name it.

The tests choose when to scrape, and the model is a fake whose steps they control, so no result depends on how fast
the machine is. tests/e2e/test_serve.py checks a real model.
"""

import asyncio
import contextlib
import itertools
import json
import time
from dataclasses import replace

import pytest

from tests.support.cluster import until
from tests.support.engines import random_tokens
from tests.support.fakes import instant
from trunkline.commands.doctor import polling
from trunkline.commands.doctor.external.source import Options
from trunkline.commands.doctor.findings import diagnose
from trunkline.commands.doctor.measures import measure
from trunkline.commands.doctor.watch import Watch
from trunkline_loadtest.client.http import HttpServer
from trunkline_loadtest.client.scrape import scrape
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials
from trunkline_router.telemetry import metrics as router_metrics

_seeds = itertools.count()


async def scrape_once(cluster):
    async with contextlib.aclosing(HttpServer(cluster.router.endpoint.http_address, Credentials())) as server:
        return await scrape(server)


def bottlenecks(*scrapes):
    """The router shares its event loop with the test, so its load is left out."""
    return [finding.bottleneck for finding in diagnose(measure(list(scrapes)), router_load=0)]


def ask(cluster, prompt_tokens, max_tokens, seed=None):
    prompt = random_tokens(prompt_tokens, next(_seeds) if seed is None else seed)
    return asyncio.create_task(cluster.client.generate(prompt, max_tokens=max_tokens, ignore_eos=True))


async def bottlenecks_while_paused(cluster, *, num_requests, prompt_tokens):
    """Pauses the engine while it decodes the first request, and scrapes while the others wait."""
    runner = cluster.worker.runner
    runner.close_at = 20
    requests = [ask(cluster, prompt_tokens, 30)]
    await until(lambda: runner.num_steps == 20)
    requests += [ask(cluster, prompt_tokens, 30) for _ in range(num_requests - 1)]
    await until(cluster.num_waiting)
    found = bottlenecks(await scrape_once(cluster), await scrape_once(cluster))
    runner.gate.set()
    await asyncio.gather(*requests)
    return found


async def test_too_little_traffic(cluster):
    await cluster.start()
    assert bottlenecks(await scrape_once(cluster), await scrape_once(cluster)) == ["too little traffic"]


async def test_batch_cap(cluster):
    await cluster.start(instant, max_num_seqs=1)
    assert await bottlenecks_while_paused(cluster, num_requests=8, prompt_tokens=2) == ["batch cap"]


async def test_kv_pressure(cluster):
    await cluster.start(instant, num_pages=64, max_model_len=1000)
    assert await bottlenecks_while_paused(cluster, num_requests=5, prompt_tokens=600) == ["KV pressure"]


async def test_prefill_stalls(cluster, monkeypatch):
    await cluster.start(instant)
    runner, launch = cluster.worker.runner, cluster.worker.runner.launch

    def launch_with_slow_prefill(plan):
        """The prefill takes as long as all the steps before it, however slow those were."""
        launch(plan)
        if len(plan.chunks) > 1:
            time.sleep(max(1, time.monotonic() - began))  # The last five tokens may share one wait.

    monkeypatch.setattr(runner, "launch", launch_with_slow_prefill)
    before, runner.close_at = await scrape_once(cluster), 45
    began, decoding = time.monotonic(), ask(cluster, 4, 50)
    await until(lambda: runner.num_steps == 45)
    prefilling = ask(cluster, 250, 1)
    await until(lambda: not cluster.worker.service.engine._inbox.empty())  # The router's sending it is not enough.
    runner.gate.set()
    await asyncio.gather(decoding, prefilling)
    assert bottlenecks(before, await scrape_once(cluster)) == ["prefill stalls"]


async def test_cache_misses(cluster):
    await cluster.start(instant, num_pages=64, max_model_len=1000)
    before = await scrape_once(cluster)
    for document in (-1, -2, -3, -1, -2, -3, -1):
        await ask(cluster, 400, 1, seed=document)
    assert bottlenecks(before, await scrape_once(cluster)) == ["cache misses"]


async def test_an_uneven_fleet(cluster):
    """Round-robin sends every long request to one worker, and every short one to the other."""
    await cluster.start(instant, workers=2, step_seconds=0.1, router={"routing_policy": "round-robin"})
    async with contextlib.AsyncExitStack() as streams:
        for _ in range(3):
            stream = cluster.client.stream(random_tokens(4, next(_seeds)), max_tokens=2000, ignore_eos=True)
            await anext(await streams.enter_async_context(contextlib.aclosing(stream)))
            await ask(cluster, 4, 1)
        loaded = max((worker.runner for worker in cluster.workers), key=lambda runner: runner.num_steps)
        before, first_step = await scrape_once(cluster), loaded.num_steps
        await until(lambda: loaded.num_steps >= first_step + 5)
        after = replace(await scrape_once(cluster), at=before.at + 5 * 0.1)  # A stall here must not count as idle time.
        assert "uneven fleet" in bottlenecks(before, after)


async def test_the_routers_loop_time_includes_the_cpu_time_that_it_used(cluster):
    await cluster.start()
    before, until_used = await scrape_once(cluster), time.thread_time() + 0.05
    while time.thread_time() < until_used:
        pass
    key = "router_loop_seconds_total", "", ""
    assert (await scrape_once(cluster)).router[key] - before.router[key] >= 0.05


async def test_a_cpu_bound_router(cluster, monkeypatch):
    """The loop's clock is a fake that gains an hour at each scrape, since a real load depends on the machine."""
    monkeypatch.setattr(router_metrics, "_runnable_seconds", itertools.count(step=3600).__next__)
    monkeypatch.setattr(polling, "_INTERVAL_SECONDS", 0.1)
    await cluster.start()
    watch = Watch(cluster.router.endpoint.http_address, Credentials(), Options())
    await watch.run(0.2, print)
    findings = json.loads(watch.report(as_json=True))["findings"]
    assert [finding["bottleneck"] for finding in findings] == ["CPU-bound router"]
    assert "Bottleneck: CPU-bound router" in watch.report(as_json=False)


async def test_a_grpc_address_is_enough(cluster):
    await cluster.start()
    watch = Watch(cluster.router.endpoint.grpc_address, Credentials(), Options())
    await watch.run(0.01, print)
    (worker,) = json.loads(watch.report(as_json=True))["workers"]
    assert (worker["address"], worker["models"]) == (cluster.worker.endpoint.grpc_address, ["fake"])


async def test_a_worker_port_and_another_servers_flags_are_refused(cluster):
    await cluster.start()
    router, worker = cluster.router.endpoint.http_address, cluster.worker.endpoint.http_address
    with pytest.raises(BenchError, match="not a Trunkline router's HTTP port"):
        await Watch(worker, Credentials(), Options()).run(1, print)
    with pytest.raises(BenchError, match="--dcgm-url are for other servers"):
        await Watch(router, Credentials(), Options(dcgm_url=worker)).run(1, print)
