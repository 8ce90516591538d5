"""Embedders, rerankers and classifiers on a table, against the same models through the Python client."""

import pyarrow.parquet
import pytest
import transformers

from tests.support.commands import run_batch
from tests.support.oneshots import WORDS, load, save_encoder, serve
from trunkline_loadtest.errors import BenchError

TEXTS = [" ".join(WORDS[::-1]), WORDS[0], " ".join(WORDS * 20)]


@pytest.fixture
def batch(cluster, tmp_path):
    (tmp_path / "in.csv").write_text("question,text\n" + "".join(f"{WORDS[1]},{text}\n" for text in TEXTS))

    async def run(kind, *flags, **config):
        await serve(cluster, load(save_encoder(tmp_path / "model", kind, **config)))
        await run_batch(cluster, tmp_path / "in.csv", tmp_path / "out.parquet", *flags)
        return pyarrow.parquet.read_table(tmp_path / "out.parquet")

    return run


async def test_an_embedder(cluster, batch, tmp_path):
    table = await batch(transformers.AutoModel, "--column=text")
    expected = (await cluster.client.embed(TEXTS[:2])).embeddings
    assert table["embedding"].type.value_type == pyarrow.float32()
    assert table["embedding"].to_pylist() == [*(pytest.approx(list(each.values), abs=1e-5) for each in expected), None]
    assert table["error"][2].as_py().endswith("; --truncate shortens long texts")
    with pytest.raises(BenchError, match="is an embedding model, so --system"):
        await run_batch(cluster, tmp_path / "in.csv", tmp_path / "other.csv", "--system=S")


async def test_a_reranker(cluster, batch):
    kind = transformers.AutoModelForSequenceClassification
    table = await batch(kind, "--query={question}", "--truncate", num_labels=1)
    expected = await cluster.client.score(WORDS[1], TEXTS, truncate=True)
    assert table["score"].to_pylist() == pytest.approx(list(expected.scores), abs=1e-5)


async def test_a_classifier(cluster, batch):
    table = await batch(transformers.AutoModelForSequenceClassification, "--column=text", "--truncate", num_labels=3)
    expected = (await cluster.client.classify(TEXTS, truncate=True)).results
    assert table["label"].to_pylist() == [each.label for each in expected]
    assert table["score"].to_pylist() == pytest.approx([max(each.probabilities) for each in expected], abs=1e-5)
