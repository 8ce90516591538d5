"""Models that load on demand, through real routers and workers with fake runners."""

import asyncio
import json
import random
import time
from types import SimpleNamespace

import grpc
import pytest

from tests.support import vocabularies
from tests.support.cluster import collect, http_get, joined, read_metrics, until
from tests.support.on_demand import PROMPT, add_fake_worker, answer, ask, num_held, until_known
from trunkline import TrunklineError
from trunkline_protos import errors
from trunkline_protos.residency import ModelState
from trunkline_protos.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from trunkline_worker import server
from trunkline_worker.service import engine_thread
from trunkline_worker.service.demand import models, service, turns

pytestmark = pytest.mark.usefixtures("fast_workers")


def test_the_plain_states_are_the_protos():
    assert all(inference_pb2.ModelState.Name(state) == f"MODEL_STATE_{state.name}" for state in ModelState)


@pytest.mark.parametrize("max_loaded", [1, 2])
async def test_three_models_answer_every_request_of_mixed_traffic_from_two_routers(cluster, max_loaded):
    worker = await add_fake_worker(cluster, max_loaded=max_loaded)
    routers = [await cluster.add_router(), await cluster.add_router()]

    async def client(seed):
        rng = random.Random(seed)
        for _ in range(6):
            await ask(routers[seed % 2].client, rng.choice("abc"), rng.randint(1, 20), PROMPT[: rng.randint(1, 37)])

    await asyncio.gather(*map(client, range(24)))
    assert max(fake.most_loaded for fake in worker.fakes.values()) == max_loaded
    assert sum(fake.num_wakes for fake in worker.fakes.values()) < 24 * 6 / 2


async def test_a_sleeping_model_is_listed_and_tokenizes_with_its_own_tokenizer(cluster):
    worker = await add_fake_worker(cluster)
    router = await cluster.add_router()
    await ask(cluster.client, "a")
    await ask(cluster.client, "b")
    await until_known(router, a="ASLEEP")
    listed = {each.name: (each.is_sleeping, each.workers[0].state) for each in await cluster.client.list_models()}
    asleep = True, ModelState.ASLEEP
    assert listed == {"a": asleep, "b": (False, ModelState.AWAKE), "c": asleep}
    cards = json.loads((await http_get(router.endpoint.http_address, "/v1/models"))[1])["data"]
    assert [card["id"] for card in cards if card["is_sleeping"]] == ["a", "c"]
    expected = vocabularies.byte_level(["<c>"]).encode("<c><a>", add_special_tokens=False).ids
    assert (await cluster.client.tokenize("<c><a>", model="c"))[-len(expected) :] == expected
    assert worker.loaded == {"b"}

    await ask(cluster.client, "a")
    await until_known(router, b="ASLEEP")
    metrics = await read_metrics(worker.endpoint.http_address)
    names = "model_loaded", "model_wakes_total", "model_sleeps_total", "generation_tokens_total"
    assert [metrics[f"trunkline_{name}", "a"] for name in names] == [1, 2, 1, 8]
    assert [metrics[f"trunkline_{name}", "b"] for name in names] == [0, 2, 2, 4]
    assert (await read_metrics(router.endpoint.http_address))["trunkline_router_workers_loaded"] == 1
    (view,) = router.dispatcher.registry.models["b"].balancer.views
    assert len(view.index) == 0  # Its pages went with it.


async def test_the_least_useful_idle_model_makes_room(cluster):
    worker = await add_fake_worker(cluster, max_loaded=2)
    await cluster.add_router()
    for place in worker.service.on_demand.turns.models:
        place.wake_seconds = 0.01
    for name in "aaaaab":
        await ask(cluster.client, name)
    await ask(cluster.client, "c")
    assert worker.loaded == {"a", "c"}


async def test_probes_heartbeats_and_other_models_go_on_during_a_wake(cluster, monkeypatch):
    monkeypatch.setattr(server, "HEARTBEAT_SECONDS", 0.02)
    worker = await add_fake_worker(cluster, max_loaded=2)
    await cluster.add_router()
    worker.fakes["c"].may_wake.clear()
    waiting, cancelled = (asyncio.create_task(ask(cluster.client, "c")) for _ in range(2))
    await until(lambda: num_held(worker, 2) == 2 and "c" in worker.loaded)
    (stream,) = worker.service.model_services[2]._routers
    before = stream.num_heartbeats
    await until(lambda: stream.num_heartbeats > before + 2)
    assert (await http_get(worker.endpoint.http_address, "/health"))[0] == 200
    await ask(cluster.client, min(worker.loaded))
    cancelled.cancel()
    await until(lambda: num_held(worker, 2) == 1)
    worker.fakes["c"].may_wake.set()
    await waiting


async def test_a_wake_that_hangs_ends_the_worker(cluster, monkeypatch):
    monkeypatch.setattr(server, "HEARTBEAT_SECONDS", 0.02)
    worker = await add_fake_worker(cluster)
    await cluster.add_router()
    worker.fakes["b"].may_wake.clear()
    call = asyncio.create_task(ask(cluster.client, "b"))
    await until(lambda: "b" in worker.loaded)
    worker._stuck_seconds = worker.service.on_demand.turns.models[1].wake_seconds = 0.001
    with pytest.raises(server.StuckError, match="b has been waking for"):
        await worker.wait_failed()
    call.cancel()
    await cluster.stop_worker(worker)


async def test_a_model_that_cannot_wake_fails_alone_with_its_cause_and_is_tried_again(cluster, monkeypatch):
    worker = await add_fake_worker(cluster)
    router = await cluster.add_router()
    monkeypatch.setattr(turns, "RETRY_SECONDS", 1e9)
    worker.fakes["b"].error = "its files are gone"
    for _ in range(2):
        with pytest.raises(TrunklineError, match="b could not be woken: its files are gone") as failure:
            await ask(cluster.client, "b")
        assert failure.value.code == grpc.StatusCode.UNAVAILABLE
        await ask(cluster.client, "a")
    assert worker.fakes["b"].num_wakes == 2  # One was at start-up.
    assert "files are gone" in (await cluster.client.list_models())[1].workers[0].wake_error
    worker.fakes["b"].error = None
    monkeypatch.setattr(turns, "RETRY_SECONDS", 0)
    await until_known(router, b="ASLEEP")
    await ask(cluster.client, "b")


async def test_a_request_tries_each_worker_once_until_its_model_wakes(cluster, monkeypatch):
    monkeypatch.setattr(turns, "RETRY_SECONDS", 0)  # Each worker would take it again at once.
    workers = [await add_fake_worker(cluster) for _ in range(3)]
    await cluster.add_router()
    for worker in workers:
        worker.fakes["b"].error = "no memory"
    with pytest.raises(TrunklineError, match="no memory"):
        await ask(cluster.client, "b")
    assert [worker.fakes["b"].num_wakes for worker in workers] == [2, 2, 2]
    workers[1].fakes["b"].error = None
    await until_known(cluster.router, b="ASLEEP")
    assert (await ask(cluster.client, "b")).routing.worker == workers[1].endpoint.grpc_address


async def test_a_stream_fails_over_to_a_worker_where_its_model_sleeps(cluster):
    first = await add_fake_worker(cluster, "ba")
    second = await add_fake_worker(cluster, "ab")
    await cluster.add_router()
    runner = first.fakes["b"].runner
    runner.close_at = runner.num_steps + 5
    call = asyncio.create_task(collect(cluster.client.stream(PROMPT, model="b", max_tokens=20, ignore_eos=True)))
    await until(lambda: runner.num_steps == runner.close_at)
    assert second.loaded == {"a"}
    await cluster.stop_worker(first)
    deltas = await call
    assert joined(deltas) == answer("b", PROMPT, 20)
    assert (deltas[-1].routing.worker, deltas[-1].routing.moves) == (second.endpoint.grpc_address, 1)


async def test_a_draining_worker_hands_back_the_requests_that_wait_for_a_wake(cluster):
    first = await add_fake_worker(cluster)
    router = await cluster.add_router()
    first.fakes["b"].may_wake.clear()
    call = asyncio.create_task(ask(cluster.client, "b"))
    await until(lambda: num_held(first, 1))
    second = await add_fake_worker(cluster)
    router.add_worker(second.endpoint.grpc_address)
    await until(lambda: len(cluster.connections()) == 2)
    await first.drain(100)
    assert (await call).routing.worker == second.endpoint.grpc_address


async def test_a_stream_that_outlasts_its_turn_resumes_with_the_same_tokens(cluster, monkeypatch):
    for name in ("MIN_TURN_SECONDS", "MIN_FINISH_SECONDS", "TURN_WAKES"):
        monkeypatch.setattr(turns, name, 0)
    worker = await add_fake_worker(cluster)
    await cluster.add_router()
    runner = worker.fakes["a"].runner
    runner.close_at = runner.num_steps + 5
    long = asyncio.create_task(ask(cluster.client, "a", 30))
    await until(lambda: runner.num_steps == runner.close_at)
    short = asyncio.create_task(ask(cluster.client, "b", 1))
    await until(lambda: worker.service.model_services[0]._counts.interrupted)
    runner.gate.set()
    await asyncio.gather(long, short)
    assert worker.fakes["a"].num_wakes == 2


async def test_the_calibration_at_start_up_is_not_part_of_the_wake_time(cluster, monkeypatch):
    calibrate, delays = engine_thread.calibrate, []
    monkeypatch.setattr(engine_thread, "calibrate", lambda *arguments: delays.append(1000) or calibrate(*arguments))
    for module in (models, service):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(delays)))
    await add_fake_worker(cluster, "ab")
    await cluster.add_router()
    assert len(delays) == 2
    assert all(0 < model.workers[0].wake_seconds < 1000 for model in await cluster.client.list_models())


async def test_a_deadline_shorter_than_a_wake_is_refused_but_wakes_the_model(cluster):
    worker = await add_fake_worker(cluster)
    worker.service.on_demand.turns.models[1].wake_seconds = 500
    await cluster.add_router()
    with pytest.raises(TrunklineError, match="its model is asleep, and takes 500 s to wake"):
        await ask(cluster.client, "b", timeout=100)
    await until_known(cluster.router, b="AWAKE")
    await ask(cluster.client, "b", timeout=100)


async def test_requests_past_the_limit_wait_in_the_router(cluster, monkeypatch):
    monkeypatch.setattr(service, "MAX_HELD_REQUESTS", 2)
    worker = await add_fake_worker(cluster)
    await cluster.add_router()
    worker.fakes["b"].may_wake.clear()
    calls = [asyncio.create_task(ask(cluster.client, "b")) for _ in range(5)]
    await until(lambda: num_held(worker, 1) == 2 and cluster.num_waiting() == 3)
    worker.fakes["b"].may_wake.set()
    await asyncio.gather(*calls)


async def test_a_worker_that_always_has_the_model_spares_the_others(cluster):
    on_demand = await add_fake_worker(cluster, "ab")
    on_demand.fakes["b"].error = "it must not be woken"
    fixed = await cluster.add_worker(
        lambda context, _: answer("b", context, 1)[0], name="b", tokenizer=vocabularies.byte_level(["<b>"]), eos=()
    )
    await cluster.add_router()
    assert (await ask(cluster.client, "b")).routing.worker == fixed.endpoint.grpc_address
    assert on_demand.fakes["b"].num_wakes == 1


async def test_a_stream_without_an_index_gets_the_first_model_and_errors_that_end_a_request(cluster):
    """That is how a router of an earlier release connects. It would resend a request for ever if told to retry."""
    worker = await add_fake_worker(cluster)
    await cluster.add_router()
    await ask(cluster.client, "b")
    worker.fakes["a"].error = "its files are gone"
    async with grpc.aio.insecure_channel(worker.endpoint.grpc_address) as channel:
        stub = worker_pb2_grpc.WorkerServiceStub(channel)
        call = stub.Connect()
        assert (await call.read()).hello.language_model.name == "a"
        submit = {"prompt_token_ids": PROMPT, "sampling": {"max_tokens": 1}, "choices": [{}]}
        await call.write(worker_pb2.RouterMessage(commands=[{"request_id": 1, "submit": submit}]))
        while not (message := await call.read()).step.outputs:
            assert not message.HasField("residency")
        (output,) = message.step.outputs
        assert errors.from_proto(output.error).retry_delay is None
        call.cancel()
        with pytest.raises(grpc.aio.AioRpcError, match="x-model-index must be below 3"):
            await stub.Connect(metadata=[("x-model-index", "-1")]).read()
