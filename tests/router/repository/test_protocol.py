"""Tests ModelStreamInfer, and the parts of Triton's and KServe's protocols that their clients rely on."""

import asyncio

import grpc
import pytest

from tests.support import oneshots
from tests.support.cluster import http_get, until
from tests.support.repositories import add_worker, failure, infer, num_arrived, save_scaler, stub
from trunkline_protos.repository import to_parameter
from trunkline_router.api.kserve import stream


@pytest.fixture
async def worker(cluster, tmp_path):
    for name, factor in (("double", 2), ("triple", 3)):
        save_scaler(tmp_path / name, factor)
    return await add_worker(cluster, tmp_path)


def numbered(number, model):
    request = oneshots.request(model, x=[[number]])
    request.id = str(number)
    return request


async def test_a_stream_runs_its_requests_together_and_answers_in_order(cluster, worker):
    event, sizes = oneshots.gate(worker.service.one_shots.loaded["double"].versions[0])
    models = "double", "triple", "absent", "double", "double"
    call = stub(cluster).ModelStreamInfer(numbered(*each) for each in enumerate(models))
    await until(lambda: num_arrived(worker, "double", sizes) == 3)
    event.set()
    answers = [each async for each in call]
    assert [each.infer_response.id for each in answers] == list("01234")
    assert all(each.infer_response.parameters["triton_final_response"].bool_param for each in answers)
    assert "'absent' is not one of the served models" in answers.pop(2).error_message
    assert [oneshots.outputs_of(each.infer_response)["y"].item() for each in answers] == [0, 3, 6, 8]
    assert await call.code() is grpc.StatusCode.OK


async def test_a_stream_is_bounded_and_a_cancelled_one_releases_everything(cluster, worker, monkeypatch):
    monkeypatch.setattr(stream, "MAX_STREAM_REQUESTS", 4)
    event, _ = oneshots.gate(worker.service.one_shots.loaded["double"].versions[0])
    service, guard = stub(cluster), cluster.router.endpoint.guard
    call = service.ModelStreamInfer(numbered(number, "double") for number in range(10))
    await until(lambda: worker.service.one_shots.num_requests >= 4)
    await infer(service, "triple", x=[[1]])
    assert len(cluster.router.dispatcher.jobs) == 4
    call.cancel()
    await until(lambda: not worker.service.one_shots.num_requests and not cluster.router.dispatcher.jobs)
    event.set()
    assert (guard.request_bytes.total, guard.reply_bytes.total) == (0, 0)


async def test_a_draining_router_answers_a_streams_requests_and_then_ends_it(cluster, worker):
    event, sizes = oneshots.gate(worker.service.one_shots.loaded["double"].versions[0])
    call = stub(cluster).ModelStreamInfer()
    await call.write(numbered(4, "double"))
    await until(lambda: sizes)
    drain = asyncio.create_task(cluster.router.drain(60))
    await cluster.router.dispatcher.draining.wait()
    event.set()
    assert oneshots.outputs_of((await call.read()).infer_response)["y"].item() == 8
    assert await failure(call.read()) == "UNAVAILABLE: the router is draining; open a new stream"
    await drain


async def test_parameters_that_a_model_has_no_use_for_are_served(cluster, worker):
    given = {"triton_enable_empty_final_response": False, "timeout": 1, "priority": 9, "sequence_id": 4, "mine": 0.5}
    parameters = {name: to_parameter(value) for name, value in given.items()}
    assert await infer(stub(cluster), "double", parameters, x=[[4]]) == {"y": [[8]]}
    for name, value in (("triton_revision", "1"), ("priority", -1), ("timeout", "soon")):
        message = await failure(infer(stub(cluster), "double", {name: to_parameter(value)}, x=[[4]]))
        assert message.startswith(f"INVALID_ARGUMENT: parameters.{name}")


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        ("health/live", (200, '{"live": true}')),
        ("health/ready", (200, '{"ready": true}')),
        ("models/double/ready", (200, '{"name": "double", "ready": true}')),
        ("models/double/versions/2/ready", (400, '{"name": "double", "ready": false}')),
    ],
)
async def test_health_routes_have_kserves_bodies(cluster, worker, path, reply):
    assert await http_get(cluster.router.endpoint.http_address, f"/v2/{path}") == reply
