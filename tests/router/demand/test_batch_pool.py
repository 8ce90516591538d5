"""Batch requests use only the places that interactive requests leave, through real routers and workers."""

import asyncio

import pytest

from tests.support.cluster import until
from tests.support.on_demand import add_fake_worker, ask, num_held, until_known
from trunkline_worker.service.demand import turns

pytestmark = pytest.mark.usefixtures("fast_workers")


async def test_a_batch_request_gives_way_at_once_and_waits_in_the_router_for_a_quiet_worker(cluster, monkeypatch):
    for name in ("MIN_TURN_SECONDS", "MIN_FINISH_SECONDS", "QUIET_SECONDS"):
        monkeypatch.setattr(turns, name, 1e9)
    worker = await add_fake_worker(cluster)
    router = await cluster.add_router()
    runner = worker.fakes["a"].runner
    runner.close_at = runner.num_steps + 5
    batch = asyncio.create_task(ask(cluster.client, "a", 30, pool="batch"))
    await until(lambda: runner.num_steps == runner.close_at)
    interactive = asyncio.create_task(ask(cluster.client, "b"))
    await until(lambda: worker.service.model_services[0]._counts.interrupted)
    runner.gate.set()
    await interactive
    await until_known(router, a="ASLEEP")
    await ask(cluster.client, "b")
    assert (cluster.num_waiting(), num_held(worker, 0), worker.loaded) == (1, 0, {"b"})
    monkeypatch.setattr(turns, "QUIET_SECONDS", 0)
    await batch


async def test_a_batch_request_that_a_worker_holds_moves_when_interactive_ones_take_its_place(cluster, monkeypatch):
    for name in ("MIN_TURN_SECONDS", "QUIET_SECONDS"):
        monkeypatch.setattr(turns, name, 1e9)
    first = await add_fake_worker(cluster)
    router = await cluster.add_router()
    first.fakes["a"].gate.clear()
    running = asyncio.create_task(ask(cluster.client, "a", pool="batch"))
    await until(lambda: first.service.model_services[0].num_sequences)
    held = asyncio.create_task(ask(cluster.client, "b", pool="batch"))
    await until(lambda: num_held(first, 1))
    interactive = asyncio.create_task(ask(cluster.client, "a"))
    await until(lambda: not num_held(first, 1))
    second = await add_fake_worker(cluster)
    router.add_worker(second.endpoint.grpc_address)
    assert (await held).routing.worker == second.endpoint.grpc_address
    first.fakes["a"].gate.set()
    await asyncio.gather(running, interactive)
