"""One level of load: what the closed and open loops count, and from when."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import pytest

from tests.support.cluster import until
from trunkline_loadtest.bench.sweep import load
from trunkline_loadtest.bench.sweep.load import LatencyGoal, LoadLevel, run_level
from trunkline_loadtest.bench.sweep.traffic import Traffic, TrafficConfig
from trunkline_loadtest.client.targets import RequestResult, open_target
from trunkline_protos.transport.channels import Credentials


async def test_a_closed_loop_counts_no_ramp_and_holds_its_load_to_the_end(monkeypatch):
    now, in_flight = [0.0], []

    async def steady(model, spec):
        """Twenty tokens a second for every stream, on a clock that jumps to the next answer."""
        in_flight.append(ends := now[0] + spec.max_tokens / 20)
        while len(in_flight) < 32 or ends > min(in_flight):
            await asyncio.sleep(0)
        now[0] = ends
        in_flight.remove(ends)
        return RequestResult(arrivals=[(ends, 1)], completion_tokens=spec.max_tokens)

    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(load, "_RAMP", 0)
    target, traffic = SimpleNamespace(name="", send=steady), Traffic(TrafficConfig(), "generate", print)
    point = await run_level(target, "", traffic, LoadLevel(32), seconds=6, goal=LatencyGoal(), seed=0)
    assert point.tokens_per_second == pytest.approx(640)


async def test_an_open_loop_times_from_when_it_meant_to_send():
    async def blocking(model, spec):
        time.sleep(0.05)
        return RequestResult(arrivals=[(time.perf_counter(), 1)], completion_tokens=1)

    target, traffic = SimpleNamespace(name="", send=blocking), Traffic(TrafficConfig(), "generate", print)
    point = await run_level(target, "", traffic, LoadLevel(rate=100), seconds=0.1, goal=LatencyGoal(), seed=0)
    assert point.first_token_quantiles[-1] >= 10 * 0.05 - 0.1


async def test_an_open_loop_counts_the_time_of_requests_that_outlast_it(monkeypatch):
    now = [0.0]

    async def slow(model, spec):
        now[0] = 10.0
        return RequestResult(arrivals=[(now[0], 1)], completion_tokens=100)

    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    target, traffic = SimpleNamespace(name="", send=slow), Traffic(TrafficConfig(), "generate", print)
    point = await run_level(target, "", traffic, LoadLevel(rate=100), seconds=0.01, goal=LatencyGoal(), seed=0)
    assert point.tokens_per_second == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("front", ["http", "grpc"])
async def test_rejections_are_counted_and_late_answers_are_not_goodput(cluster, front):
    await cluster.start(step_seconds=0.02, max_num_seqs=1, router={"max_queued_tokens": 100})
    endpoint, gate = cluster.router.endpoint, cluster.worker.runner.gate
    address = f"http://{endpoint.http_address}" if front == "http" else endpoint.grpc_address
    traffic = Traffic(TrafficConfig(prompt_tokens=8, output_tokens=2), "generate", print)
    async with contextlib.aclosing(open_target(address, Credentials())) as target:
        gate.clear()  # The worker takes no step until the queue has overflowed.
        running = asyncio.create_task(
            run_level(target, "fake", traffic, LoadLevel(rate=100), seconds=0.3, goal=LatencyGoal(0.01), seed=1)
        )
        await until(lambda: any(cluster.router.dispatcher.totals["fake"].refusals.values()))
        gate.set()
        point = await running
    assert (point.requests + point.refusals, point.errors, point.tokens_per_second_within_goal) == (30, 0, 0)
    assert point.refusals > 0 < point.tokens_per_second
