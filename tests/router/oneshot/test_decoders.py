"""A decoder that reranks on the language-model engine: what it computes, and what it shares."""

import asyncio
import random
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from tests.support import CACHE_DIR, oneshots
from tests.support.checkpoints import edit_weights
from tests.support.cluster import read_metrics, until
from tests.support.saved_models import CHAT, NO, YES, call, load, load_all, save_decoder
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu, driver_of
from trunkline_protos.errors import TrunklineError
from trunkline_router.api.auth import parse_keys
from trunkline_worker.config import BatchingConfig, EngineConfig, OneShotConfig, ProcessSlot
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.loading.budget import load_within_budget
from trunkline_worker.oneshot.loading.loader import load_one_shot_models
from trunkline_worker.startup import pooling_engine

LETTERS = random.Random(0)
QUERY = "".join(LETTERS.choices("abcdefgh ", k=256))  # The tokenizer has a token for each byte.
DOCUMENTS = [f"{index:02} " + "".join(LETTERS.choices("abcdefgh ", k=20 + index)) for index in range(32)]
COLUMNS = {"query": [QUERY] * 32, "document": DOCUMENTS}
PAIRS = [(QUERY, each) for each in DOCUMENTS]
# The pairs share <query>, the query, <end> and <document>: 17 full pages, and 2 tokens that each of them computes.
COMPUTED = 272 + sum(2 + len(each) + 1 for each in DOCUMENTS)


def save_reranker(root, dtype=torch.float32):
    base = save_decoder(root / "base", transformers.AutoModelForCausalLM, CHAT, max_length=512)
    parts = [modules.Transformer(str(base), transformer_task="text-generation"), LogitScore(YES, NO)]
    CrossEncoder(modules=parts).to(dtype).save(str(root / "saved"), create_model_card=False)
    return root / "saved"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_reranker(tmp_path_factory.mktemp("reranker"))


def count_computed(model):
    """Return a list that gets the number of tokens in each of the model's forward passes."""
    runner, counts = model.backend.runner.engine.runner, []
    launch = runner.launch

    def counting(plan):
        counts.append(sum(chunk.end - chunk.start for chunk in plan.chunks))
        launch(plan)

    runner.launch = counting
    return counts


@pytest.mark.parametrize("max_batch_size", [32, 5])
async def test_32_documents_compute_their_query_once(cluster, folder, max_batch_size):
    model = load(folder, batching={"max_batch_size": max_batch_size})
    computed, worker = count_computed(model), await oneshots.serve(cluster, [model])
    reply = await cluster.client.score(QUERY, DOCUMENTS)
    assert reply.scores == pytest.approx(CrossEncoder(str(folder)).predict(PAIRS), abs=1e-4)
    assert sum(computed) == COMPUTED
    assert (reply.usage.cached_tokens, reply.usage.prompt_tokens) == (31 * 272, sum(computed) + 31 * 272)
    metrics = await read_metrics(worker.endpoint.http_address)
    assert metrics["trunkline_batcher_cached_tokens_total"] == 31 * 272


async def test_a_salt_keeps_prefixes_apart(cluster, folder):
    await oneshots.serve(cluster, [load(folder)])
    replies = [await cluster.client.rerank(QUERY, ["a"], cache_salt=salt) for salt in "aba"]
    assert [each.usage.cached_tokens for each in replies] == [0, 0, 272]


async def test_tenants_share_prefixes_only_within_a_cache_group(cluster, folder):
    groups = {"ann": "", "bob": "", "cy": "cache=both", "di": "cache=both"}
    keys = "\n".join(f"{name}-key-0123456789abc {name} {group}" for name, group in groups.items())
    await oneshots.serve(cluster, [load(folder)], accounts=parse_keys(keys))
    hits = []
    for name in (*groups, "ann"):
        headers = {"Authorization": f"Bearer {name}-key-0123456789abc"}
        _, reply = await cluster.post("/rerank", {"query": QUERY, "documents": ["a"]}, headers=headers)
        hits.append("prompt_tokens_details" in reply["usage"])
    assert hits == [False, False, False, True, True]


async def test_truncation_never_removes_a_whole_document(cluster, folder):
    """The template puts the query first, so all documents would get one score."""
    await oneshots.serve(cluster, [load(folder)])
    with pytest.raises(TrunklineError, match=r"documents\[0\]: .* fills all 512 tokens.*max_tokens_per_query"):
        await cluster.client.score(QUERY * 2, DOCUMENTS[:2], truncate=True)
    reply = await cluster.client.score(QUERY * 2, DOCUMENTS[:2], truncate=True, max_tokens_per_query=256)
    assert reply.scores == pytest.approx(CrossEncoder(str(folder)).predict(PAIRS[:2]), abs=1e-4)


def test_the_same_bits_alone_in_a_batch_and_after_evictions(tmp_path):
    folder = save_reranker(tmp_path, torch.bfloat16)
    roomy, tight = (load(folder, dtype="auto", pooling_kv_cache_tokens=size) for size in (None, 352))
    together = call(roomy, "score", **COLUMNS)
    alone = [call(roomy, "score", query=[QUERY], document=[each])[0] for each in DOCUMENTS[::8]]
    assert np.array_equal(alone, together[::8])
    assert np.array_equal(call(tight, "score", **COLUMNS), together)
    exact = CrossEncoder(str(folder), model_kwargs={"dtype": torch.float32})
    assert together[:, 0] == pytest.approx(exact.predict(PAIRS), abs=0.01)
    with pytest.raises(TrunklineError, match=r"document\[0\]: it has 375 tokens.*--pooling-kv-cache-tokens"):
        call(tight, "score", query=[QUERY], document=["a" * 100])


def test_on_the_gpu_runner(folder):
    """The device is a stand-in, on which the operations run on the torch reference."""
    gpu = StandInGpu(DEVICE)
    with PretendDevice(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pooling_engine, "EngineConfig", partial(EngineConfig, kernels="torch"))
        opener = partial(pooling_engine.open_decoder, EngineConfig("", CACHE_DIR, threads=1), driver=driver_of(gpu))
        context = DeviceContext(
            device=torch.device("cpu"), dtype=None, threads=1, cache_dir=CACHE_DIR, open_decoder=opener
        )
        (model,) = load_one_shot_models(
            OneShotConfig(models=(str(folder),), batching=BatchingConfig(max_batch_size=2)), context
        )
        computed = count_computed(model)
        gpu.counts.clear()
        found = call(model, "score", **COLUMNS)
    assert (sum(computed), gpu.counts["waits"]) == (COMPUTED, len(computed))
    assert found[:, 0] == pytest.approx(CrossEncoder(str(folder)).predict(PAIRS), abs=1e-4)


def test_two_decoders_start_beside_a_language_model(tmp_path, folder):
    classifier = save_decoder(tmp_path, transformers.AutoModelForSequenceClassification, num_labels=3)
    models = load_all(folder, folder.with_name("base"), classifier, max_model_len=64, kv_cache_tokens=128)
    assert (models.language.kv_cache_tokens, [each.task for each in models.one_shots]) == (
        128,
        ["rerank", "classify-text"],
    )
    theirs = transformers.pipeline("text-classification", str(classifier))("blue mug")[0]
    assert call(models.one_shots[1], "probabilities", text=["blue mug"]).max() == pytest.approx(
        theirs["score"], abs=1e-4
    )


def test_a_language_model_does_not_get_the_memory_of_a_decoders_empty_kv_cache(folder):
    """A token's keys and values take 512 bytes, so the cache takes 2 GiB, which nothing here touches."""
    flags = {"device": "cpu", "threads": 1, "pooling_kv_cache_tokens": 4 << 20}
    engine = EngineConfig("", CACHE_DIR, slot=ProcessSlot(memory_bytes=8 << 30), **flags)
    config = OneShotConfig(models=(str(folder),), batching=BatchingConfig(max_batch_size=2))
    _, left = load_within_budget(config, engine, open_decoder=partial(pooling_engine.open_decoder, engine))
    assert 4 << 30 < left.slot.memory_bytes <= 6 << 30


async def test_a_text_that_gives_nan_fails_alone(cluster, tmp_path):
    folder = save_reranker(tmp_path)
    token = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("Z")
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][token].fill_(torch.nan))
    await oneshots.serve(cluster, [load(folder, batching={"max_batch_size": 2, "max_queue_delay_microseconds": 10**7})])
    calls = (cluster.client.score(QUERY, each) for each in ("Z", "a"))
    bad, good = await asyncio.gather(*calls, return_exceptions=True)
    assert "NaN" in str(bad)
    assert good.scores == pytest.approx(CrossEncoder(str(folder)).predict([(QUERY, "a")]), abs=1e-4)


async def test_a_request_survives_its_workers_death(cluster, folder):
    doomed, spare = load(folder), load(folder)
    event, sizes = oneshots.gate(doomed)
    first = await oneshots.serve(cluster, [doomed])
    scoring = asyncio.create_task(cluster.client.score(QUERY, DOCUMENTS, use_activation=False))
    await until(lambda: sizes)
    cluster.router.add_worker((await oneshots.add_worker(cluster, [spare])).endpoint.grpc_address)
    await first.stack.aclose()
    reply = await scoring
    event.set()
    assert list(reply.scores) == call(doomed, "score", {"use_activation": False}, **COLUMNS)[:, 0].tolist()
