"""Real one-shot models beside a language model on one worker, against their own libraries and real clients."""

import asyncio
import io
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image

from tests.support import ROOT, oneshots
from tests.support.checkpoints import make_checkpoint
from tests.support.cluster import read_metrics
from tests.support.oneshots import image_bytes, outputs_of, request
from tests.support.processes import output_of, running, serving
from trunkline import Client
from trunkline_protos.kserve.kserve_pb2_grpc import GRPCInferenceServiceStub
from trunkline_worker.oneshot.backend import strings

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
RERANKER, RESNET = "cross-encoder/ms-marco-MiniLM-L6-v2", "microsoft/resnet-50"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["blue mug", "Paris is the capital of France.", "雨の日 🦊", "A dull film. " * 9, "A dull film. " * 9 + "Yes"]
CONFIG = """
platform: "onnxruntime_onnx"
max_batch_size: 32
input [ { name: "x", data_type: TYPE_INT64, dims: [ -1 ] } ]
output [ { name: "y", data_type: TYPE_FP32, dims: [ -1 ], label_filename: "labels.txt" } ]
dynamic_batching { max_queue_delay_microseconds: 100 }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for version in "12":
        oneshots.save_onnx(root / "squares" / version / "model.onnx")
    (root / "squares/config.pbtxt").write_text(CONFIG)
    (root / "squares/labels.txt").write_bytes(b"\xef\xbb\xbffirst\r\nmiddle\r\nlast\r\n")
    models = MINILM, MINILM_ONNX, RERANKER, SENTIMENT, RESNET, make_checkpoint(tmp_path_factory.mktemp("tiny"))
    with serving(*models, "--model-repository", root, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def library():
    """Imported late: every pytest worker collects this file, and only one runs it."""
    import sentence_transformers

    return sentence_transformers


@pytest.fixture(scope="module")
def reference(library):
    return library.SentenceTransformer(MINILM)


@pytest.fixture
def infer(server):
    with grpc.insecure_channel(server.address) as channel:
        yield lambda *arguments, **inputs: outputs_of(
            GRPCInferenceServiceStub(channel).ModelInfer(request(*arguments, **inputs))
        )


def test_they_share_one_worker_with_the_language_model(server):
    with Client(server.address) as client:
        assert client.generate("a", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
        models = client.list_models()
    assert (len(models), len({model.workers[0].address for model in models})) == (7, 1)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings_through_the_openai_sdk(server, reference, encoding):
    sdk, texts = openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="-"), [*TEXTS, "word " * 400]
    reply = sdk.embeddings.create(model=MINILM, input=texts, encoding_format=encoding, extra_body={"truncate": True})
    np.testing.assert_allclose([each.embedding for each in reply.data], reference.encode(texts), atol=2e-6)
    assert reply.usage.prompt_tokens == reference.preprocess(texts)["attention_mask"].sum()
    alone = sdk.embeddings.create(model=MINILM, input=texts[3]).data[0].embedding
    np.testing.assert_allclose(alone, reply.data[3].embedding, atol=2e-6)


def test_the_default_precision_keeps_the_cosine_and_the_bits_of_a_text(reference):
    (model,) = oneshots.load(MINILM, max_batch_size=8)
    rows = [item.payload for item in model.backend.prepare({"text": strings([*map(str.encode, TEXTS)])}, False)]
    found = np.vstack([each["embedding"] for each in model.backend.run(rows)])
    assert (found * reference.encode(TEXTS)).sum(axis=1).min() > 0.9995
    np.testing.assert_array_equal(np.vstack([model.backend.run([row])[0]["embedding"] for row in rows]), found)


def test_the_onnx_export_gives_the_same_means(server, library, reference):
    """It has no modules.json, and so no Normalize."""
    expected = library.SentenceTransformer(modules=list(reference)[:2]).encode(TEXTS)
    with Client(server.address) as client:
        reply = client.embed(TEXTS, model=MINILM_ONNX)
    np.testing.assert_allclose([each.values for each in reply.embeddings], expected, atol=2e-5)
    assert reply.batching.padding_tokens > 0


def test_reranking_over_both_fronts(server, library):
    query, sdk = (
        "What is the capital of France?",
        openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="-"),
    )
    expected = library.CrossEncoder(RERANKER).rank(query, TEXTS)
    with Client(server.address) as client:
        results = client.rerank(query, TEXTS).results
    assert [each.index for each in results] == [each["corpus_id"] for each in expected]
    assert [each.score for each in results] == pytest.approx([each["score"] for each in expected], abs=1e-4)
    (best,) = sdk.post("/rerank", body={"query": query, "documents": TEXTS, "top_n": 1}, cast_to=object)["results"]
    assert best == {
        "index": 1,
        "relevance_score": pytest.approx(results[0].score, abs=1e-5),
        "document": {"text": TEXTS[1]},
    }


def test_text_classes(infer):
    found = infer(SENTIMENT, text=[text.encode() for text in TEXTS])
    expected = transformers.pipeline("text-classification", SENTIMENT)(TEXTS)
    assert [label.decode() for label in found["label"][:, 0]] == [each["label"] for each in expected]
    assert found["probabilities"].max(1) == pytest.approx([each["score"] for each in expected], abs=1e-5)


def test_image_classes_beside_images_that_are_refused(infer):
    images = [image_bytes("JPEG"), image_bytes("PNG", (100, 300), "RGBA", 1), image_bytes("JPEG", mode="L", seed=2)]
    pixels = transformers.AutoImageProcessor.from_pretrained(RESNET)(
        [Image.open(io.BytesIO(each)).convert("RGB") for each in images], return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModelForImageClassification.from_pretrained(RESNET)(**pixels).logits
    Image.new("1", (8000, 8000)).save(huge := io.BytesIO(), "PNG")
    bad = {"cannot be decoded": images[0][:900], "not the bytes": b"GIF89a", "8000 by 8000": huge.getvalue()[:200]}
    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(infer, RESNET, image=[each]) for each in (*images, *bad.values())]
    np.testing.assert_allclose([call.result()["logits"][0] for call in calls[:3]], expected, atol=1e-3)
    for call, message in zip(calls[3:], bad, strict=True):
        assert (call.exception().code().name, message in call.exception().details()) == ("INVALID_ARGUMENT", True)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_tritonclient(server, protocol):
    address = server.address if protocol == "grpc" else server.http_address
    command = (
        ROOT / ".venv/tritonclient/bin/python",
        "-P",
        Path(__file__).with_name("triton_user.py"),
        protocol,
        address,
    )
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


def test_the_benchmark_runs(server):
    flags = "--seconds", 0.1, "--repeat", 1, "--tokens", 16
    table = output_of("bench", "embed", server.address, "--model", MINILM, *flags)
    assert "throughput over that of offline loop" in table
    assert "ONNX Runtime" in table


async def test_a_killed_worker_loses_no_request(tmp_path):
    """With an ONNX file, whose workers start without transformers."""
    flags = "--workers", 2, "--device", "cpu", "--routing-policy", "round-robin"
    with running("serve", oneshots.save_onnx(tmp_path / "squares.onnx"), *flags) as server:
        server.wait_for("Serving")
        victim, moves = server.children()[0], []
        async with grpc.aio.insecure_channel(server.address) as channel:

            async def repeat(number):
                while not any(moves) and len(moves) < 2000:
                    reply = await GRPCInferenceServiceStub(channel).ModelInfer(request(x=[[number]]))
                    assert outputs_of(reply)["y"].tolist() == [[number**2]]
                    moves.append((await read_metrics(server.http_address))["trunkline_request_moves_total"])
                    if len(moves) == 20:
                        victim.suspend()  # Frozen first, so that it surely holds requests.
                        asyncio.get_running_loop().call_later(0.5, victim.kill)

            await asyncio.gather(*map(repeat, range(16)))
    assert any(moves)
