"""Small text requests share one stream to their worker, and behave as calls of their own would."""

import asyncio
from dataclasses import replace

import grpc
import pytest

from tests.router.oneshot.test_batching import waiting
from tests.support import oneshots
from tests.support.cluster import until
from tests.support.oneshots import outputs_of, request
from trunkline_protos.errors import TrunklineError
from trunkline_router.workers.infer_stream import InferStream
from trunkline_worker.oneshot.preprocessing import Preprocessor
from trunkline_worker.service import service
from trunkline_worker.service.infer import tensors


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return oneshots.load(oneshots.save_encoder(tmp_path_factory.mktemp("encoder")), max_batch_size=8)[0]


@pytest.fixture
def streamed(monkeypatch):
    """Lists the requests that are sent over a stream."""
    sent, send = [], InferStream.send
    monkeypatch.setattr(InferStream, "send", lambda self, *each: sent.append(each[0]) or send(self, *each))
    return sent


async def embed(cluster, *texts, **parameters):
    try:
        reply = await oneshots.stub(cluster).ModelInfer(request(parameters=parameters, text=list(texts)))
    except grpc.aio.AioRpcError as error:
        return error.code().name
    return outputs_of(reply)["embedding"][0].tolist()


async def held(cluster, model):
    """Serve a copy of the model, and block it in its first batch."""
    model = replace(model, backend=replace(model.backend))
    gate, sizes = oneshots.gate(model)
    cluster.stack.callback(gate.set)
    worker = await oneshots.serve(cluster, [model])
    first = asyncio.ensure_future(embed(cluster, b"mug"))
    await until(lambda: sizes)
    return worker, gate, sizes, first


async def test_bad_and_cancelled_requests_end_alone(cluster, model, streamed):
    worker, gate, sizes, first = await held(cluster, model)
    texts = b"mug", b"\xff", b"a long text", b"blue " * 40, b"blue", b"mug"
    calls = [asyncio.ensure_future(embed(cluster, text)) for text in texts]
    await until(lambda: waiting(worker) == 4)
    calls.pop(4).cancel()
    await until(lambda: waiting(worker) == 3)
    gate.set()
    same, not_text, other, too_long, again = await asyncio.gather(*calls)
    assert same == again == await first != other
    assert (not_text, too_long, sizes, len(streamed)) == ("INVALID_ARGUMENT", "INVALID_ARGUMENT", [1, 3], 7)


async def test_a_lost_workers_requests_move(cluster, model, streamed):
    worker, _, _, first = await held(cluster, model)
    calls = [asyncio.ensure_future(embed(cluster, b"mug")) for _ in range(3)]
    await until(lambda: waiting(worker) == 3)
    await worker.stack.aclose()
    cluster.router.add_worker((await oneshots.add_worker(cluster, [model])).endpoint.grpc_address)
    assert await asyncio.gather(first, *calls) == [await embed(cluster, b"mug")] * 4
    assert len(streamed) >= 9


async def test_requests_are_retried_when_the_stream_ends_with_internal(cluster, model, streamed, monkeypatch):
    """That is the status which gRPC gives a stream if the router writes to it just after the worker has died."""

    async def break_once(messages, *_):
        await anext(messages)
        monkeypatch.setattr(service, "serve_infer_stream", serve)
        raise TrunklineError(grpc.StatusCode.INTERNAL, "Internal error from Core")

    serve = service.serve_infer_stream
    monkeypatch.setattr(service, "serve_infer_stream", break_once)
    await oneshots.serve(cluster, [model])
    assert (await embed(cluster, b"mug"), len(streamed)) == (await embed(cluster, b"mug"), 2)


async def test_a_queued_request_times_out_alone_and_a_drain_finishes_the_others(cluster, model, streamed):
    worker, gate, sizes, first = await held(cluster, model)
    second = asyncio.ensure_future(embed(cluster, b"mug"))
    await until(lambda: waiting(worker) == 1)
    assert await embed(cluster, b"mug", timeout={"int64_param": 1000}) == "DEADLINE_EXCEEDED"
    drained = asyncio.ensure_future(worker.drain(60))
    await until(lambda: worker.service.draining)
    gate.set()
    await drained
    assert await first == await second
    assert (sizes, len(streamed)) == ([1, 1], 3)


async def test_an_instruction_that_many_texts_repeat_is_not_tokenized_on_the_event_loop(cluster, model, monkeypatch):
    inline, collect_now = [], Preprocessor.collect_now
    monkeypatch.setattr(Preprocessor, "collect_now", lambda *each: inline.append(each) or collect_now(*each))
    await oneshots.serve(cluster, [model])
    instruction = {"string_param": "blue" + " " * 500}
    alone = await embed(cluster, b"mug", instruction=instruction)
    inline.clear()
    assert (await embed(cluster, *[b"mug"] * 16, instruction=instruction), inline) == (alone, [])
    await embed(cluster, b"mug")
    assert len(inline) == 1


async def test_an_unexpected_exception_leaves_the_stream_open(cluster, model, monkeypatch):
    await oneshots.serve(cluster, [model])
    expected = await embed(cluster, b"mug")
    with monkeypatch.context() as patch:
        patch.setattr(tensors, "write_outputs", None)
        assert await embed(cluster, b"mug") == "INTERNAL"
    assert await embed(cluster, b"mug") == expected


async def test_large_requests_and_older_workers_get_calls_of_their_own(cluster, model, streamed):
    await oneshots.serve(cluster, [model])
    expected = await embed(cluster, b"mug")
    assert await embed(cluster, *[b"mug"] * 17) == await embed(cluster, b"mug" + b" " * 5000) == expected
    for connection in cluster.connections():
        for described in connection.one_shot_models.values():
            described.ClearField("takes_stream")
    assert (await embed(cluster, b"mug"), len(streamed)) == (expected, 1)
