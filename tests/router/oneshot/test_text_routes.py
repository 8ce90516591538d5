"""Calls tiny text models through every route, and compares the answers with their own libraries'."""

import asyncio
import base64
import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support import oneshots
from tests.support.cluster import until
from tests.support.saved_models import load
from trunkline_loadtest.bench.isolation.requests import Target
from trunkline_loadtest.bench.isolation.shapes import NEAR, PAST, select_shapes
from trunkline_loadtest.client.http import HttpServer
from trunkline_protos.errors import TrunklineError
from trunkline_protos.transport.channels import Credentials
from trunkline_worker.oneshot.backend import OneShotModel

TEXTS = ["blue mug", "a long text", "mug : a blue long mug text"]
LONG = "a long text " * 20 + "blue mug"
TAGS = ["O", "B-CUP", "I-CUP", "B-HUE"]
APPROX = {"abs": 1e-4}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, classifier = tmp_path_factory.mktemp("texts"), transformers.AutoModelForSequenceClassification
    parts = [modules.Transformer(str(oneshots.save_encoder(root / "base"))), modules.Pooling(24), modules.Normalize()]
    prompts = {"query": "query : ", "document": "text : "}
    SentenceTransformer(modules=parts, prompts=prompts).save(str(root / "embedder"), create_model_card=False)
    oneshots.save_encoder(root / "reranker", classifier, num_labels=1)
    oneshots.save_encoder(root / "classifier", classifier, id2label={0: "cup", 1: "hue", 2: "other"})
    oneshots.save_encoder(root / "tagger", transformers.AutoModelForTokenClassification, id2label=dict(enumerate(TAGS)))
    return {name: root / name for name in ("embedder", "reranker", "classifier", "tagger")}


@pytest.fixture(scope="module")
def models(folders):
    return [load(path, name=name) for name, path in folders.items()]


@pytest.fixture(scope="module")
def embedder(folders):
    return SentenceTransformer(str(folders["embedder"]))


@pytest.fixture(scope="module")
def reranker(folders):
    return CrossEncoder(str(folders["reranker"]))


@pytest.fixture
async def post(cluster, models):
    await oneshots.serve(cluster, models)

    async def post(path, **body):
        status, reply = await cluster.post(path, body)
        assert status == 200, reply
        return reply

    return post


def vectors(reply):
    return np.array([each["embedding"] for each in reply["data"]])


def scores(reply):
    return [each["relevance_score"] for each in sorted(reply["results"], key=lambda each: each["index"])]


async def test_prompts_and_dimensions(cluster, post, embedder):
    queries, documents = embedder.encode_query(TEXTS), embedder.encode_document(TEXTS)
    shorter = embedder.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    for fields, expected in [
        ({"prompt_name": "query"}, queries),
        ({"input_type": "passage"}, documents),
        ({"task": "retrieval.query"}, queries),
        ({"input_type": "clustering", "dimensions": 24}, embedder.encode(TEXTS)),
        ({"dimensions": 8}, shorter),
        ({"use_activation": False}, SentenceTransformer(modules=list(embedder)[:2]).encode(TEXTS)),
        (
            {"add_special_tokens": False},
            embedder.encode(TEXTS, processing_kwargs={"text": {"add_special_tokens": False}}),
        ),
    ]:
        assert vectors(await post("/v1/embeddings", input=TEXTS, **fields)) == pytest.approx(expected, **APPROX), fields
    reply = await cluster.client.embed(TEXTS, input_type="query", dimensions=8)
    expected = embedder.encode_query(TEXTS, truncate_dim=8, normalize_embeddings=True)
    assert np.array([each.values for each in reply.embeddings]) == pytest.approx(expected, **APPROX)
    request = oneshots.request("embedder", {"prompt_name": {"string_param": "query"}}, text=[TEXTS[0].encode()])
    outputs = oneshots.outputs_of(await oneshots.stub(cluster).ModelInfer(request))
    assert outputs["embedding"] == pytest.approx(queries[:1], **APPROX)


async def test_dimensions_equal_to_a_saved_truncate_dim_normalizes_again(cluster, tmp_path, embedder):
    theirs = SentenceTransformer(modules=list(embedder), truncate_dim=8)
    theirs.save(str(tmp_path), create_model_card=False)
    await oneshots.serve(cluster, [load(tmp_path)])
    (found,) = (await cluster.client.embed("mug", dimensions=8)).embeddings
    assert found.values == pytest.approx(theirs.encode("mug", normalize_embeddings=True), **APPROX)


async def test_each_text_is_charged_for_the_instruction(cluster, folders):
    event, sizes = oneshots.gate(model := load(folders["embedder"]))
    await oneshots.serve(cluster, [model])
    embedding = asyncio.create_task(cluster.client.embed(["a"] * 10, instruction="a long text " * 5))
    await until(lambda: sizes)
    (charge,) = (job.ticket.charge for job in cluster.router.dispatcher.jobs)
    event.set()
    assert charge == pytest.approx((await embedding).usage.prompt_tokens, rel=0.2)


async def test_coheres_embedding_types(post, embedder):
    types = ["float", "base64", "binary", "ubinary"]
    reply = await post("/v2/embed", texts=[LONG], input_type="search_query", embedding_types=types, output_dimension=16)
    found, expected = reply["embeddings"], embedder.encode_query([LONG], truncate_dim=16, normalize_embeddings=True)
    assert np.array(found["float"]) == pytest.approx(expected, **APPROX)
    assert np.frombuffer(base64.b64decode(found["base64"][0]), "<f4").tolist() == found["float"][0]
    for kind in types[2:]:
        assert found[kind] == embedder.encode_query([LONG], truncate_dim=16, precision=kind).tolist()


async def test_truncation_by_each_field(post, embedder):
    for fields, text in [
        ({"truncate": True}, LONG),
        ({"truncate_prompt_tokens": -1}, LONG),
        ({"truncate_prompt_tokens": 5}, "a long text"),
        ({"truncate_prompt_tokens": 4, "truncation_side": "left"}, "blue mug"),
        ({"truncate": "START"}, " ".join(LONG.split()[-30:])),
    ]:
        reply = await post("/v1/embeddings", input=LONG, **fields)
        assert vectors(reply) == pytest.approx(embedder.encode([text]), **APPROX), fields


async def test_the_server_flag_truncates_unless_the_request_forbids_it(cluster, models, embedder):
    await oneshots.serve(cluster, models, auto_truncate=True)
    reply = await cluster.client.embed(LONG)
    assert reply.embeddings[0].values == pytest.approx(embedder.encode(LONG), **APPROX)
    assert (await cluster.post("/rerank", {"query": LONG, "documents": [LONG]}))[0] == 200
    for value in (False, "NONE"):
        assert (await cluster.post("/v1/embeddings", {"input": LONG, "truncate": value}))[0] == 400


async def test_every_rerank_and_score_route(cluster, post, reranker):
    expected = pytest.approx(reranker.predict([("blue mug", each) for each in TEXTS]), **APPROX)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = await post(path, query="blue mug", documents=[{"text": TEXTS[0]}, *TEXTS[1:]])
        assert scores(reply) == expected
        assert [each["relevance_score"] for each in reply["results"]] == sorted(scores(reply), reverse=True)
    for first, second in (("queries", "documents"), ("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items")):
        assert [
            each["score"] for each in (await post("/score", **{first: "blue mug", second: TEXTS}))["data"]
        ] == expected
    pairwise = reranker.predict(list(zip(TEXTS[::-1], TEXTS, strict=True)), activation_fn=torch.nn.Identity())
    reply = await cluster.client.score(TEXTS[::-1], TEXTS, use_activation=False)
    assert reply.scores == pytest.approx(pairwise, **APPROX)
    older = await post("/score", text_1=TEXTS[::-1], text_2=TEXTS, activation=False)  # vLLM's earlier name for it.
    assert [each["score"] for each in older["data"]] == pytest.approx(pairwise, **APPROX)


async def test_a_query_and_its_documents_are_cut_apart(post, reranker):
    reply = await post(
        "/rerank", query="blue mug", documents=[LONG, "mug"], max_tokens_per_query=1, max_tokens_per_doc=3
    )
    assert scores(reply) == pytest.approx(reranker.predict([("blue", "a long text"), ("blue", "mug")]), **APPROX)
    reply = await post("/v2/rerank", query="mug", documents=[LONG], max_tokens_per_doc=4096)  # Cohere's truncates.
    assert scores(reply) == pytest.approx(reranker.predict([("mug", LONG)]), **APPROX)


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
async def test_an_embedder_scores_by_its_saved_similarity(cluster, tmp_path, embedder, similarity):
    theirs = SentenceTransformer(modules=list(embedder)[:2], prompts=embedder.prompts, similarity_fn_name=similarity)
    theirs.save(str(tmp_path), create_model_card=False)
    await oneshots.serve(cluster, [load(tmp_path)])
    expected = theirs.similarity(theirs.encode_query(["mug"]), theirs.encode_document(TEXTS))[0]
    assert (await cluster.client.score("mug", TEXTS)).scores == pytest.approx(expected.tolist(), abs=1e-3)


async def test_classify(cluster, post, folders):
    expected = transformers.pipeline("text-classification", str(folders["classifier"]), top_k=None)(TEXTS)
    for found, ranked in zip((await post("/classify", input=TEXTS))["data"], expected, strict=True):
        by_label = {each["label"]: each["score"] for each in ranked}
        assert (found["label"], found["num_classes"]) == (ranked[0]["label"], 3)
        assert found["probs"] == pytest.approx([by_label[each] for each in ("cup", "hue", "other")], **APPROX)
    assert (await cluster.client.classify(TEXTS)).labels == ["cup", "hue", "other"]


async def test_a_token_classifier(post, folders):
    texts = [*TEXTS, "Mug  é: Blue", "", LONG]
    pipeline = transformers.pipeline("token-classification", str(folders["tagger"]), aggregation_strategy="simple")
    reply = await post("/classify", model="tagger", input=texts, truncate=True)
    assert sum(len(each["entities"]) for each in reply["data"]) > len(texts)
    for text, found in zip(texts, reply["data"], strict=True):
        assert found["entities"] == [
            {"label": each["entity_group"], "score": pytest.approx(each["score"], **APPROX)}
            | {"start": each["start"], "end": each["end"], "text": text[each["start"] : each["end"]]}
            for each in (pipeline(text) if text else [])
        ]
    reply = await post("/pooling", input=TEXTS, task="token_classify")
    for text, found in zip(TEXTS, reply["data"], strict=True):
        logits = pipeline.model(**pipeline.tokenizer(text, return_tensors="pt")).logits[0].detach()
        assert np.array(found["data"]) == pytest.approx(logits.softmax(1).numpy(), **APPROX)


async def test_tokenize_counts_a_text_of_any_length(cluster, post, embedder):
    expected = embedder.tokenizer(LONG).input_ids
    reply = await post("/tokenize", prompt=LONG, return_token_strs=True)
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (expected, 64, 32)
    assert reply["token_strs"] == embedder.tokenizer.convert_ids_to_tokens(expected)
    assert (await post("/tokenize", prompt=LONG, model="reranker", add_special_tokens=False))["tokens"] == expected[
        1:-1
    ]
    assert (await post("/tokenize", prompt="", add_special_tokens=False))["tokens"] == []
    assert await cluster.client.tokenize(LONG, model="classifier") == expected


PAIR = {"query": "mug", "documents": ["mug"]}


async def test_each_refusal_names_its_field(cluster, post):
    for path, body, field, words in [
        ("/v1/embeddings", {"input": ["mug", LONG]}, "input[1]", "--auto-truncate"),
        ("/v1/embeddings", {"input": [[1, 2]]}, "input", "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": "a", "dimensions": 25}, "dimensions", "1 to 24"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "title"}, "prompt_name", "query, document"),
        ("/v1/embeddings", {"input": "a", "input_type": "image"}, "input_type", "search_query"),
        ("/v1/embeddings", {"input": "a", "instruction": "a" * 8193}, "instruction", "8192"),
        ("/v1/embeddings", {"input": "a", "instruction": LONG, "truncate": True}, "input[0]", "remove all of it"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 33}, "truncate_prompt_tokens", "at most 32"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens", "2 special"),
        ("/v1/embeddings", {"input": "a", "truncation_side": "up"}, "truncation_side", "left or right"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ("/v1/embeddings", {"input": "a", "max_tokens_per_query": 1}, "max_tokens_per_query", "task is embed"),
        ("/v2/embed", {"texts": ["a"], "embedding_types": ["int8"]}, "embedding_types", "ubinary"),
        ("/v2/embed", {"texts": [LONG], "truncate": "NONE"}, "texts[0]", "64 tokens"),
        ("/v2/embed", {"texts": ["a"], "output_dimension": 99}, "output_dimension", "1 to 24"),
        ("/rerank", PAIR | {"dimensions": 2}, "dimensions", "task is rerank"),
        ("/rerank", PAIR | {"chat_template_kwargs": {"tone": 1}}, "chat_template_kwargs", "instruction"),
        ("/rerank", PAIR | {"rank_fields": ["title"]}, "rank_fields", "not supported"),
        ("/rerank", PAIR | {"raw_scores": True}, "raw_scores", "use use_activation"),
        ("/rerank", PAIR | {"top_k": 1}, "top_k", "use top_n"),
        ("/rerank", PAIR | {"instruct": "Judge."}, "instruct", "use instruction"),
        ("/rerank", PAIR | {"documents": [{"text": "a", "image": "a.png"}]}, "documents", "only text"),
        ("/v1/embeddings", {"input": "a", "output_dimension": 8}, "output_dimension", "use dimensions"),
        ("/v1/embeddings", {"input": "a", "lora_path": "other"}, "lora_path", "not supported"),
        ("/score", {"text_1": ["a", "a"], "text_2": TEXTS}, "text_1", "one for each"),
        ("/score", {"text_1": "a", "text_2": ["a", LONG], "model": "embedder"}, "text_2[1]", "66 tokens"),
        ("/classify", {"input": "a", "model": "embedder"}, "model", "task is embed"),
        ("/classify", {"input": "a", "model": "tagger", "truncation_side": "left"}, "truncation_side", "not apply"),
        ("/pooling", {"input": "a", "task": "embed"}, "task", "/v1/embeddings"),
        ("/tokenize", {"messages": [{"role": "user", "content": "a"}]}, "prompt", "no messages"),
        ("/tokenize", {"prompt": "a " * 5000}, "prompt", "8192 characters; tokenize it in parts"),
    ]:
        status, reply = await cluster.post(path, body)
        assert (status, reply["error"]["param"]) == (400, field), reply
        assert words in reply["error"]["message"], reply


async def test_the_isolation_shape_for_instructions_lies_on_each_side_of_the_limit(cluster, post):
    (shape,) = select_shapes(["embed-instruction"], {"embed"})
    async with contextlib.aclosing(HttpServer(cluster.router.endpoint.http_address, Credentials())) as http:
        for level, status in ((NEAR, "200"), (PAST, "400")):
            traffic = shape.build(Target({"embed": "embedder"}, 1), level)
            assert await traffic.send(SimpleNamespace(http=http), "-") == {status: 1}


async def test_options_go_only_to_workers_that_obey_them(cluster, models, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(OneShotModel, "text_info", None)  # As a worker of release 0.1.0 describes its model.
        await oneshots.serve(cluster, models[:1])
    assert len((await cluster.client.embed("mug", dimensions=24, cache_salt="a")).embeddings[0].values) == 24
    with pytest.raises(TrunklineError, match="text options; upgrade the workers"):
        await cluster.client.embed("mug", dimensions=8)
    newer = await oneshots.add_worker(cluster, models[:1])
    cluster.router.add_worker(newer.endpoint.grpc_address)
    await until(lambda: len(cluster.connections()) == 2)
    for _ in range(4):
        assert (await cluster.client.embed("mug", dimensions=8)).routing.worker == newer.endpoint.grpc_address
