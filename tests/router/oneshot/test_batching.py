"""One-shot requests through a real router and workers."""

import asyncio
import copy
import random

import grpc
import numpy as np
import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support import oneshots
from tests.support.cluster import http_get, read_metrics, until
from tests.support.odd_values import ODD_VALUES, places
from tests.support.oneshots import outputs_of, request
from trunkline import TrunklineError
from trunkline_protos import errors
from trunkline_protos.kserve import kserve_pb2 as pb
from trunkline_router.api.auth import parse_keys


@pytest.fixture
def squares(tmp_path):
    return lambda **batching: oneshots.load(oneshots.save_onnx(tmp_path / "squares.onnx"), **batching)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return oneshots.save_encoder(tmp_path_factory.mktemp("encoder"))


async def outcome(call):
    try:
        return outputs_of(await call)["y"].tolist()
    except grpc.aio.AioRpcError as error:
        return errors.from_call(error)


async def held(cluster, models, **router):
    """Start a worker and block it in its first batch, so that the next requests queue up together."""
    gate, sizes = oneshots.gate(models[0])
    cluster.stack.callback(gate.set)
    worker, stub = await oneshots.serve(cluster, models, **router), oneshots.stub(cluster)
    first = stub.ModelInfer(request(x=[[0]]))
    await until(lambda: sizes)
    return worker, stub, gate, sizes, first


def waiting(worker):
    return sum(
        value
        for rows in worker.service.one_shots.metrics().values()
        for name, _, value in rows
        if name == "batcher_waiting"
    )


async def test_bad_requests_fail_alone_and_shapes_are_grouped(cluster, squares):
    worker, stub, gate, sizes, _ = await held(cluster, squares())
    good = [[[1, 2]], [[3, 4], [5, 6]], [[7, 8, 9]], [[10, 11]], [[12, 13, 14]]]
    inputs = [*good[:2], [[1, 500]], [[1.5, 2.0]], [1, 2], *good[2:]]
    calls = asyncio.gather(*(outcome(stub.ModelInfer(request(x=each))) for each in inputs))
    await until(lambda: waiting(worker) == 6)
    gate.set()
    found = await calls
    assert found[:2] + found[5:] == [np.square(each).tolist() for each in good]
    assert [each.code.name for each in found[2:5]] == ["INTERNAL", "INVALID_ARGUMENT", "INVALID_ARGUMENT"]
    assert ("500" in found[2].message, "FP64" in found[3].message, 4 in sizes) == (True, True, True)
    metrics = await read_metrics(worker.endpoint.http_address)
    assert metrics["trunkline_batcher_batch_size_sum"] == 7 > metrics["trunkline_batcher_batch_size_count"]


async def test_queue_size_timeout_priority_and_cancellation(cluster, squares):
    worker, stub, gate, sizes, _ = await held(cluster, squares(max_batch_size=1, max_queue_size=3, priority_levels=2))
    late = await outcome(stub.ModelInfer(request(x=[[1]], parameters={"timeout": {"int64_param": 1000}})))
    assert late.code is grpc.StatusCode.DEADLINE_EXCEEDED
    ended, calls = [], []
    for value, level in ((2, 0), (3, 0), (4, 1)):
        calls.append(stub.ModelInfer(request(x=[[value]], parameters={"priority": {"uint64_param": level}})))
        calls[-1].add_done_callback(lambda _, value=value: ended.append(value))
        await until(lambda: waiting(worker) == len(calls))
    full = await outcome(stub.ModelInfer(request(x=[[5]])))
    assert ("max_queue_size" in full.message, full.retry_delay) == (True, 0.1)
    calls[1].cancel()
    await until(lambda: waiting(worker) == 2)
    run = worker.service.one_shots._served["squares"][1].batcher.model.backend
    order, inner = [], run.run
    run.run = lambda payloads: (order.append(payloads[0][1][0].item()), inner(payloads))[1]
    gate.set()
    await until(lambda: len(ended) == 3)
    assert (order, len(sizes)) == ([4, 2], 3)


async def test_instances_run_at_once(cluster, squares):
    _, stub, gate, sizes, first = await held(cluster, squares(instance_count=2))
    second = stub.ModelInfer(request(x=[[3]]))
    await until(lambda: len(sizes) == 2)
    gate.set()
    assert [await outcome(first), await outcome(second)] == [[[0]], [[9]]]


async def test_admission_applies_and_a_lost_workers_requests_move_in_one_trace(cluster, squares):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    cluster.tracer = provider.get_tracer("test")
    worker, stub, _, _, first = await held(cluster, squares(max_batch_size=4), max_queued_tokens=160)
    calls = [asyncio.ensure_future(outcome(stub.ModelInfer(request(x=[[index]])))) for index in range(90)]
    await until(lambda: waiting(worker) + cluster.num_waiting() + sum(call.done() for call in calls) == 90)
    refused = [call.result() for call in calls if call.done()]
    assert {(each.code.name, each.retry_delay > 0) for each in refused} == {("RESOURCE_EXHAUSTED", True)}
    await worker.stack.aclose()
    cluster.router.add_worker((await oneshots.add_worker(cluster, squares(max_batch_size=4))).endpoint.grpc_address)
    assert await outcome(first) == [[0]]
    assert (
        sum(each == [[index**2]] for index, each in enumerate(await asyncio.gather(*calls))) == 90 - len(refused) == 68
    )
    traces = {}
    for span in exporter.get_finished_spans():
        traces.setdefault(span.context.trace_id, []).append(span.name)
    assert {"infer squares", "admission", "routing", "prepare", "worker queue", "batch"} < set(
        max(traces.values(), key=len)
    )
    assert (await read_metrics(cluster.router.endpoint.http_address))["trunkline_request_moves_total"] == 64


async def test_one_setting_bounds_messages_both_ways(cluster, tmp_path):
    twice = oneshots.save_onnx(
        tmp_path / "twice.onnx", "(float[1, N, 640, 640] x) => (float[1, M, 640, 640] y) { y = Concat<axis=1>(x, x) }"
    )
    await oneshots.serve(cluster, oneshots.load(twice), max_message_mib=12)
    stub, image = oneshots.stub(cluster), np.random.default_rng(0).random((1, 3, 640, 640), np.float32)
    assert (await stub.ModelInfer(request(x=image))).raw_output_contents[0] == 2 * image.tobytes()
    for channels, message in ((5, "the reply has"), (8, "larger than max")):
        error = await outcome(stub.ModelInfer(request(x=np.zeros((1, channels, 640, 640), np.float32))))
        assert (error.code.name, message in error.message, error.retry_delay) == ("RESOURCE_EXHAUSTED", True, None)


async def test_typed_tensors_and_keys(cluster, squares):
    await oneshots.serve(cluster, squares(), accounts=parse_keys("the-one-and-only-key"))
    stub, address = oneshots.stub(cluster), cluster.router.endpoint.http_address
    typed = pb.ModelInferRequest(
        inputs=[{"name": "x", "datatype": "INT64", "shape": [1, 2], "contents": {"int64_contents": [2, 3]}}]
    )
    assert await outcome(stub.ModelInfer(typed, metadata=[("authorization", "Bearer the-one-and-only-key")])) == [
        [4, 9]
    ]
    assert (await outcome(stub.ModelInfer(typed))).code is grpc.StatusCode.UNAUTHENTICATED
    assert (await stub.ServerReady(pb.ServerReadyRequest())).ready
    assert [(await http_get(address, path))[0] for path in ("/v2/health/ready", "/v2/models/squares/config")] == [
        200,
        401,
    ]
    for path in ("/v2/models/squares/infer", "/v1/embeddings", "/v1/rerank"):
        assert (await cluster.post(path, {}))[0] == 401


async def test_long_texts_and_the_right_model_for_each_call(cluster, encoder):
    await cluster.add_worker()
    await oneshots.serve(cluster, oneshots.load(encoder, name="tiny"))
    client, sdk = cluster.client, cluster.sdk()
    assert (await client.generate("a", max_tokens=1)).model == "fake"
    with pytest.raises(TrunklineError, match=r"INVALID_ARGUMENT: texts\[1\]: it has 33 tokens"):
        await client.embed(["a", "a " * 31])
    cut, whole = await client.embed(["a " * 31, "a " * 9999], truncate=True), await client.embed("a " * 30)
    assert (cut.usage.prompt_tokens, cut.model) == (64, "tiny")
    assert list(cut.embeddings[1].values) == pytest.approx(list(whole.embeddings[0].values), abs=1e-5)
    for call, message in (
        (client.embed("a", model="fake"), "task is generate"),
        (client.rerank("a", ["b"]), "NOT_FOUND"),
    ):
        with pytest.raises(TrunklineError, match=message):
            await call
    for options, param in (
        ({"input": ["a " * 31]}, "input[0]"),
        ({"input": [[1]]}, "input"),
        ({"input": "a", "dimensions": 25}, "dimensions"),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            await sdk.embeddings.create(model="tiny", **options)
        assert caught.value.param == param


async def test_odd_values_are_never_the_servers_fault(cluster, encoder):
    await oneshots.serve(cluster, oneshots.load(encoder, name="a/b"))
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [["mug"]], "parameters": {}}
    outputs = [{"name": "embedding", "parameters": {"classification": 2, "binary_data": False}}]
    bodies = {
        "/v2/models/a/b/versions/1/infer": {
            "id": "a",
            "inputs": [tensor],
            "outputs": outputs,
            "parameters": {"truncate": True, "timeout": 0},
        },
        "/v1/embeddings": {
            "input": ["mug"],
            "model": "a/b",
            "encoding_format": "base64",
            "dimensions": 24,
            "priority_level": 0,
        },
    }
    rng = random.Random(0)
    for path, body in bodies.items():
        assert (await cluster.post(path, body))[0] == 200
        for _ in range(300):
            parent, key = rng.choice(list(places(changed := copy.deepcopy(body))))
            parent[key] = rng.choice([each for each in ODD_VALUES if not (key == "binary_data" and each)])
            assert (await cluster.post(path, changed))[0] in (200, 400, 404), (key, parent[key])


async def test_the_queue_timeout_covers_the_wait_in_the_router(cluster, squares):
    worker, stub, gate, _, _ = await held(cluster, squares(max_batch_size=4))
    calls = [stub.ModelInfer(request(x=[[1]])) for _ in range(63)]
    await until(lambda: waiting(worker) == 63)
    late = await outcome(stub.ModelInfer(request(x=[[1]], parameters={"timeout": {"int64_param": 1000}})))
    assert (late.code.name, "router's queue" in late.message) == ("DEADLINE_EXCEEDED", True)
    gate.set()
    await asyncio.gather(*calls)
