"""Compares tiny encoders with sentence-transformers."""

import json
import logging

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support import oneshots
from tests.support.checkpoints import edit_config, edit_weights
from tests.support.saved_models import call, load
from trunkline_worker.config import StartupError

TEXTS = ["blue mug", "a long text " * 9, "", "Blue " * 99]
OLDER = {"cls": "cls_token", "mean": "mean_tokens", "lasttoken": "lasttoken"}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return oneshots.save_encoder(tmp_path_factory.mktemp("encoder"))


def save(folder, encoder, mode="mean", extras=False, **options):
    parts = [modules.Transformer(str(encoder)), modules.Pooling(24, mode)]
    SentenceTransformer(modules=parts + [modules.Dense(24, 8), modules.Normalize()] * extras, **options).save(
        str(folder), create_model_card=False
    )


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    ("mode", "is_older"),
    [
        *((mode, older) for mode in OLDER for older in (False, True)),
        ("max", False),
        ("weightedmean", False),
        ("mean_sqrt_len_tokens", False),
    ],
)
def test_values_and_norms_match_whatever_the_neighbours(tmp_path, encoder, caplog, mode, is_older, extras):
    save(tmp_path, encoder, mode, extras)
    if is_older:
        flags = {f"pooling_mode_{key}": each == mode for each, key in OLDER.items()}
        (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 24, **flags}))
    with caplog.at_level(logging.INFO):
        model = load(tmp_path)
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    np.testing.assert_allclose(call(model, "embedding", text=TEXTS), expected, atol=1e-4)
    np.testing.assert_allclose(call(model, "embedding", text=TEXTS[:1]), expected[:1], atol=1e-4)
    assert f"pooling {mode}" in caplog.text


def test_a_default_prompt_and_a_bare_encoder(tmp_path, encoder):
    save(tmp_path, encoder, prompts={"query": "query: "}, default_prompt_name="query")
    for folder in (tmp_path, encoder):
        found = call(load(folder), "embedding", text=TEXTS)
        np.testing.assert_allclose(found, SentenceTransformer(str(folder)).encode(TEXTS), atol=1e-4)


def test_a_reranker_with_the_default_sigmoid(tmp_path):
    oneshots.save_encoder(tmp_path, transformers.AutoModelForSequenceClassification, num_labels=1)
    found = call(load(tmp_path), "score", query=["mug"] * 4, document=TEXTS)
    np.testing.assert_allclose(
        found[:, 0], CrossEncoder(str(tmp_path)).predict([("mug", each) for each in TEXTS]), atol=1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: (f / "modules.json").write_text('[{"type": "sentence_transformers.models.LSTM"}]'), "LSTM"),
        (lambda f: edit_config(f, file="1_Pooling/config.json", pooling_mode="median"), "median"),
        (lambda f: edit_config(f, file="2_Dense/config.json", activation_function="os.system"), "os.system"),
        (
            lambda f: edit_weights(f, lambda tensors: tensors.pop("embeddings.LayerNorm.bias")),
            "no weights for embeddings",
        ),
    ],
)
def test_what_cannot_be_matched_is_refused(tmp_path, encoder, change, message):
    save(tmp_path, encoder, extras=True)
    change(tmp_path)
    with pytest.raises(StartupError, match=message):
        oneshots.load(tmp_path)
