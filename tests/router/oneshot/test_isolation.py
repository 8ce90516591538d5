"""What one one-shot request may cost, and that it delays no other tenant, through a real router and worker."""

import asyncio
import io
import json
import threading
import tracemalloc

import aiohttp
import grpc
import numpy as np
import pytest
import transformers
from PIL import Image

from tests.support import oneshots
from tests.support.cluster import read_metrics, until
from tests.support.oneshots import request
from trunkline_protos import tensors
from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.wire import TENANT_KEY
from trunkline_router.api.kserve.bodies import HEADER_LENGTH, MAX_JSON_VALUES
from trunkline_worker.oneshot import preprocessing
from trunkline_worker.oneshot.backend import strings
from trunkline_worker.oneshot.backends import image
from trunkline_worker.resources import count_threads

# Its output is as large as its input says.
FILL = "(int64[1] x) => (float[N] y, int64[1] z) { y = ConstantOfShape<value = float[1] {0.1}>(x)  z = Identity(x) }"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    reranker = tmp_path_factory.mktemp("reranker"), transformers.AutoModelForSequenceClassification
    return oneshots.save_encoder(tmp_path_factory.mktemp("embedder")), oneshots.save_encoder(*reranker, num_labels=1)


@pytest.fixture
def embedder(folders):
    return oneshots.load(folders[0], max_batch_size=8)


@pytest.fixture
def reranker(folders):
    return oneshots.load(folders[1], max_batch_size=8)


@pytest.fixture
def fill(tmp_path):
    return oneshots.load(oneshots.save_onnx(tmp_path / "fill.onnx", FILL))


def embed(cluster, tenant, texts):
    return cluster.stub().Embed(pb.EmbedRequest(texts=texts), metadata=[(TENANT_KEY, tenant)])


def served(worker):
    (version,) = worker.service.one_shots._all_versions()
    return version


def gate_preprocessing(cluster, model):
    """Make each item of a request with several texts wait for an event. Returns it, and the items begun so far."""
    event, begun, prepare = threading.Event(), [], model.backend.prepare_call

    def gated(inputs, call):
        for item in prepare(inputs, call):
            if len(inputs["text"]) > 1:
                begun.append(item)
                event.wait()
            yield item

    model.backend.prepare_call = gated
    cluster.stack.callback(event.set)
    return event, begun


async def test_a_single_text_does_not_wait_for_another_tenants_batches(cluster, embedder):
    gate, sizes = oneshots.gate(embedder[0])
    cluster.stack.callback(gate.set)
    worker, lengths, run = await oneshots.serve(cluster, embedder), [], embedder[0].backend.run
    embedder[0].backend.run = lambda payloads: (lengths.append(max(len(row.ids) for row in payloads)), run(payloads))[1]
    large = embed(cluster, "a", ["a"] * 200)
    await until(lambda: sizes)
    small = embed(cluster, "b", ["a long text"])
    await until(lambda: len(served(worker).batcher.queue) == 193)
    gate.set()
    await asyncio.gather(large, small)
    assert (lengths.index(5) <= 2, len(lengths)) == (True, 26)


async def test_one_tenant_cannot_hold_every_preprocessing_thread_and_its_work_ends_with_it(
    cluster, embedder, monkeypatch
):
    monkeypatch.setattr(preprocessing, "_TURN_SECONDS", 0)
    gate, begun = gate_preprocessing(cluster, embedder[0])
    worker, threads = await oneshots.serve(cluster, embedder), count_threads()
    large = [embed(cluster, "a", ["a"] * 2048) for _ in range(threads + 3)]
    await until(lambda: worker.service.one_shots.num_requests == len(large) and len(begun) >= threads)
    async with asyncio.timeout(120):
        assert len((await embed(cluster, "b", ["mug"])).embeddings) == 1
    for call in large:
        call.cancel()
    await until(lambda: not worker.service.one_shots.num_requests)
    gate.set()
    await asyncio.to_thread(served(worker).preprocessor._threads.shutdown)
    assert len(begun) == threads
    assert (await read_metrics(worker.endpoint.http_address))["trunkline_batcher_prepare_seconds_total"] > 0


async def test_the_remaining_batches_are_dropped_when_an_http_client_goes(cluster, embedder):
    gate, sizes = oneshots.gate(embedder[0])
    cluster.stack.callback(gate.set)
    worker = await oneshots.serve(cluster, embedder)
    call = asyncio.create_task(cluster.post("/v1/embeddings", {"input": ["a"] * 2048}))
    await until(lambda: sizes)
    call.cancel()
    await until(lambda: not worker.service.one_shots.num_requests)
    gate.set()
    await cluster.client.embed("mug")
    assert sizes == [8, 1]


@pytest.mark.parametrize(("query", "tokens"), [("blue " * 12, 1725), ("!" * 20, 2400)])
async def test_the_tenant_is_charged_the_query_for_each_document(cluster, reranker, query, tokens):
    """The charge is the estimate from bytes, or the real count if that is more, as for the second query."""
    await oneshots.serve(cluster, reranker)
    charges = []
    cluster.router.dispatcher._limiter.charge = lambda tenant, amount: charges.append(amount)
    await cluster.client.rerank(query, ["a"] * 100)
    assert sum(charges) == tokens


async def test_what_the_router_can_tell_is_refused_before_a_worker_sees_it(cluster, embedder, reranker):
    worker = await oneshots.serve(cluster, embedder + reranker, max_message_mib=1)
    embedder_name = embedder[0].config.name
    config = cluster.router.dispatcher.registry.find_one_shot(embedder_name).version("")[1]
    config.output[0].dims[0] = 200  # As a wider model would declare.
    texts = {"name": "text", "datatype": "BYTES", "shape": [2048], "data": ["a"] * 2048}
    classes = [{"name": "embedding", "parameters": {"classification": 1000}}]
    infer = f"/v2/models/{embedder_name}/infer"
    for path, body, message in (
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input: expected 1 to 2048"),
        ("/v1/embeddings", {"input": ["a"] * 2048}, "the reply has at least 1638400 bytes"),
        ("/v1/embeddings", {"input": "a", "dimensions": 201}, "have 200 dimensions"),
        ("/v1/rerank", {"query": "a", "documents": [1] * 2049}, "documents: expected 1 to 2048"),
        ("/v1/rerank", {"query": "漢" * 400, "documents": ["a"] * 1000}, "repeated once for each document"),
        (infer, {"inputs": [texts], "outputs": classes}, "409600 classes"),
        (infer, {"inputs": [texts | {"shape": [-1] * 33}]}, "up to 32 dimensions"),
    ):
        status, reply = await cluster.post(path, body)
        assert (status in (400, 413, 429), message in str(reply)) == (True, True), reply
    many = request(embedder_name, text=[b"a"])
    many.outputs.extend([type(many).InferRequestedOutputTensor()] * 1025)
    with pytest.raises(grpc.aio.AioRpcError, match="1025 entries exceed the limit of 1024"):
        await oneshots.stub(cluster).ModelInfer(many)
    statistics = [each.inference_stats for each in worker.service.one_shots.statistics()]
    assert sum(each.success.count + each.fail.count for each in statistics) == 0


async def test_a_query_that_is_too_long_is_named(cluster, reranker):
    await oneshots.serve(cluster, reranker)
    status, reply = await cluster.post("/v1/rerank", {"query": "a " * 4000, "documents": ["mug"] * 200})
    assert (status, reply["error"]["param"], "it has at least" in reply["error"]["message"]) == (400, "query", True)


async def test_the_worker_refuses_outputs_that_only_it_can_measure(cluster, fill):
    await oneshots.serve(cluster, fill, max_message_mib=2)
    for size, count, message in ((600_000, 0, "at least 2400000 bytes"), (300_000, 2**40, "300000 classes")):
        call = request(x=[size])
        call.outputs.add(name="y").parameters["classification"].int64_param = count
        with pytest.raises(grpc.aio.AioRpcError, match=message):
            await oneshots.stub(cluster).ModelInfer(call)


async def test_a_large_json_reply_is_never_whole_in_memory(cluster, fill):
    await oneshots.serve(cluster, fill)
    size, num_bytes = 100_000, 0
    body = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [size]}]}
    url = f"http://{cluster.router.endpoint.http_address}/v2/models/fill/infer"
    _, reply = await cluster.post("/v2/models/fill/infer", body)
    assert reply["outputs"][0]["data"] == [float(np.float32(0.1))] * size
    async with aiohttp.ClientSession() as session:
        tracemalloc.start()
        try:
            async with session.post(url, json=body) as response:
                async for chunk in response.content.iter_any():
                    num_bytes += len(chunk)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert (num_bytes > 20 * size, peak < 2 * num_bytes) == (True, True), peak

        body["outputs"] = [{"name": "y"}, {"name": "z", "parameters": {"binary_data": True}}]
        async with session.post(url, json=body) as response:
            data, length = await response.read(), int(response.headers[HEADER_LENGTH])
        assert (json.loads(data[:length])["outputs"][0], data[length:]) == (
            reply["outputs"][0],
            tensors.pack("INT64", [size]),
        )
    body["inputs"][0]["data"] = [MAX_JSON_VALUES + 1]
    status, reply = await cluster.post("/v2/models/fill/infer", body)
    assert (status, "ask for binary_data" in reply["error"]) == (400, True)


async def test_large_embeddings_and_documents_arrive_whole(cluster, embedder, reranker):
    await oneshots.serve(cluster, embedder + reranker)
    _, reply = await cluster.post("/v1/embeddings", {"input": ["mug"] * 700})
    assert [(each["index"], len(each["embedding"])) for each in reply["data"]] == [(index, 24) for index in range(700)]
    documents = ['é"\x7f😀 ' * 20_000, "mug"]
    _, reply = await cluster.post("/v1/rerank", {"query": "a", "documents": documents, "truncate": True})
    assert {each["index"]: each["document"]["text"] for each in reply["results"]} == dict(enumerate(documents))


def test_every_images_header_is_checked_before_any_is_decoded():
    Image.new("1", (7000, 7000)).save(large := io.BytesIO(), "PNG")
    jpeg = oneshots.image_bytes("JPEG")
    backend = image.ImageBackend(processor=None, forward=None, context=None)  # Decoding an image would fail on these.
    for files, message in (
        ([large.getvalue()] * 11, "539000000 pixels in all"),
        ([jpeg, b"text"], r"image\[1\]: it is not the bytes"),
        ([jpeg, jpeg[:-2] + jpeg[jpeg.index(b"\xff\xda") :][:20] * 1000], "more than 1000 scans"),
    ):
        with pytest.raises(TrunklineError, match=message):
            list(backend.prepare({"image": strings(files)}, truncate=False))
