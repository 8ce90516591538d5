"""The encoders that run on our CPU kernels, against transformers."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support import CACHE_DIR, encoders, oneshots
from tests.support.checkpoints import edit_config, edit_weights
from tests.support.encoders import FAMILIES, SEQUENCE, STATES, TOKENS, outputs_of, random_texts, reference_outputs
from trunkline_kernels.cpu.dot_check import Dots
from trunkline_kernels.cpu.encoder.backend import CpuEncoderKernels
from trunkline_kernels.cpu.jit import compiler
from trunkline_kernels.cpu.jit.types import Dot
from trunkline_kernels.encoder import cases
from trunkline_worker.config import EngineConfig, OneShotConfig, StartupError
from trunkline_worker.oneshot.loading.budget import load_within_budget


@pytest.mark.parametrize("head_dim", [6, 32, 80])
def test_the_kernels_match_the_reference(kernel_cache, head_dim):
    kernels = CpuEncoderKernels(2, kernel_cache)
    across_blocks = cases.BidirectionalCase(head_dim=head_dim, lengths=(250, 300), reach=40, has_bias=True)
    for case in [*cases.cases_for(head_dim), across_blocks]:
        cases.compare(kernels, case)


@pytest.mark.parametrize("loader", [STATES, SEQUENCE, TOKENS], ids=lambda loader: loader.__name__)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_and_head_matches_transformers(tmp_path, family, loader):
    model = encoders.save(tmp_path, family, loader)
    texts = random_texts(1, 37, 150, 16, num_types=getattr(model.config, "type_vocab_size", 1))
    expected = reference_outputs(model, texts)
    exact = outputs_of(encoders.load(tmp_path, loader, dtype=torch.float32), texts)
    np.testing.assert_allclose(np.vstack(exact), np.vstack(expected), atol=2e-5)
    assert encoders.lowest_cosine(outputs_of(encoders.load(tmp_path, loader), texts), expected) > 0.9995


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize(("family", "loader"), [("mpnet", STATES), ("modernbert", SEQUENCE)])
def test_a_texts_bits_depend_on_neither_its_batch_nor_the_threads(tmp_path, family, loader, options):
    model = encoders.save(tmp_path, family, loader, width=128, inner=128)
    texts, encoder = random_texts(33, 7, 230, 64, 1, 90, 45), encoders.load(tmp_path, loader, **options)
    alone = [outputs_of(encoder, [text])[0] for text in texts]
    on_own_threads, with_a_long_text = outputs_of(encoder, texts), outputs_of(encoder, texts + random_texts(520))[:-1]
    reordered = outputs_of(encoders.load(tmp_path, loader, threads=1, **options), texts[::-1])[::-1]
    for found in (on_own_threads, with_a_long_text, reordered):
        np.testing.assert_array_equal(np.vstack(found), np.vstack(alone))
    assert encoders.lowest_cosine(alone, reference_outputs(model, texts)) > 0.99


def test_instances_that_share_an_encoder_get_the_same_bits(tmp_path):
    encoders.save(tmp_path, "bert", SEQUENCE, width=128, inner=128)
    texts, encoder = random_texts(40, 40, 40, 70, 520), encoders.load(tmp_path, SEQUENCE)
    batches = [texts[:1], texts[1:2], texts[:4], texts[2:]] * 10
    with ThreadPoolExecutor(4) as instances:
        found = list(instances.map(lambda batch: np.vstack(outputs_of(encoder, batch)), batches))
    np.testing.assert_array_equal(np.vstack(found), np.vstack([outputs_of(encoder, [t]) for b in batches for t in b]))


def test_only_the_shards_that_the_index_names_are_read(tmp_path):
    model, texts = encoders.save(tmp_path), random_texts(9)
    edit_weights(tmp_path, lambda tensors: tensors["embeddings.word_embeddings.weight"].neg_())
    stale = (tmp_path / "model.safetensors").rename(tmp_path / "stale")
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    stale.rename(tmp_path / "model-00009-of-00009.safetensors")
    found = outputs_of(encoders.load(tmp_path, dtype=torch.float32), texts)
    np.testing.assert_allclose(found, reference_outputs(model, texts), atol=2e-5)


def test_an_old_checkpoint_with_another_head_gives_its_states(tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace("weight", "gamma").replace("bias", "beta")] = tensors.pop(name)
        tensors["bert.embeddings.position_ids"] = torch.arange(600)[None]

    model, texts = encoders.save(tmp_path, "bert", SEQUENCE), random_texts(9)
    edit_weights(tmp_path, rename)
    found = outputs_of(encoders.load(tmp_path, dtype=torch.float32), texts)
    np.testing.assert_allclose(found, reference_outputs(model.bert, texts), atol=2e-5)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("electra", {}, "model_type"),
        ("bert", {"hidden_act": "relu"}, "hidden_act"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_parameters"),
    ],
)
def test_what_is_not_obeyed_stays_on_transformers_and_cannot_be_quantized(tmp_path, caplog, family, settings, reason):
    encoders.save(tmp_path, family)
    edit_config(tmp_path, **settings)
    with caplog.at_level(logging.INFO):
        assert encoders.load(tmp_path) is None
    assert f"runs on transformers, not on Trunkline's encoder kernels: its {reason}" in caplog.text
    with pytest.raises(StartupError, match=f"--quantization int8: .* its {reason}"):
        encoders.load(tmp_path, quantization="int8")


@pytest.mark.parametrize(
    ("ids", "types", "name"), [([50], [0], "token id"), ([5], [1], "token type id"), ([5] * 599, [0] * 599, "position")]
)
def test_an_index_outside_a_table_never_reaches_a_kernel(tmp_path, ids, types, name):
    encoders.save(tmp_path, "roberta")
    with pytest.raises(IndexError, match=f"the {name} .* is out of range"):
        outputs_of(encoders.load(tmp_path), [(ids, types)])


def test_quantization_is_for_encoders_only_without_a_language_model_and_changes_the_revision(tmp_path):
    config = OneShotConfig(models=(str(oneshots.save_encoder(tmp_path / "bert")),))
    engine = EngineConfig("", CACHE_DIR, device="cpu", quantization="int8")
    (plain,), _ = load_within_budget(config, engine, has_language_model=True)
    (quantized,), _ = load_within_budget(config, engine, has_language_model=False)
    assert quantized.revision == f"{plain.revision}-int8"
    x, y = (model.backend.run([model.backend.sample().payload])[0]["embedding"] for model in (plain, quantized))
    assert 0 < abs(x - y).max() < 0.1
    with pytest.raises(StartupError, match="encoders take only int8"):
        load_within_budget(config, replace(engine, quantization="int4"), has_language_model=False)
    only_a_file = OneShotConfig(models=(str(oneshots.save_onnx(tmp_path / "squares.onnx")),))
    with pytest.raises(StartupError, match="--quantization applies to none of these models"):
        load_within_budget(only_a_file, engine, has_language_model=False)


def test_quantization_is_refused_for_t5_beside_an_encoder_that_takes_it(tmp_path):
    config = transformers.T5Config(vocab_size=12, d_model=24, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    transformers.T5EncoderModel(config).save_pretrained(t5 := oneshots.save_encoder(tmp_path / "t5"))
    SentenceTransformer(modules=[modules.Transformer(str(t5)), modules.Pooling(24)]).save(str(tmp_path / "saved"))
    models = OneShotConfig(models=(str(tmp_path / "saved"), str(oneshots.save_encoder(tmp_path / "bert"))))
    engine = EngineConfig("", CACHE_DIR, device="cpu", quantization="int8")
    with pytest.raises(StartupError, match=r"--quantization int8: .* its model_type is 't5'"):
        load_within_budget(models, engine, has_language_model=False)


def test_an_encoder_that_loads_again_links_no_more_machine_code(tmp_path, monkeypatch):
    encoders.save(tmp_path)
    first = outputs_of(encoders.load(tmp_path), texts := random_texts(5))
    monkeypatch.setattr(compiler, "_load", lambda _: pytest.fail("a kernel was linked again"))
    np.testing.assert_array_equal(outputs_of(encoders.load(tmp_path), texts), first)


@pytest.mark.parametrize("rows", [1, 5, 9, 13, 200])
def test_the_int16_product_cannot_overflow_and_keeps_a_nan_in_its_row(kernel_cache, rows):
    """Every input is parallel to a weight row, which gives the largest sum."""
    kernels = CpuEncoderKernels(2, kernel_cache, Dots(int16=Dot.NATIVE))
    weight = (torch.rand(37, 3001, generator=torch.Generator().manual_seed(0)) + 1).half()
    x, out = weight[torch.arange(rows + 1) % 37].float(), torch.empty(rows + 1, 37)
    x[-1, 7] = torch.nan
    kernels.linear(x, kernels.matrix(weight), out)
    torch.testing.assert_close(out, x @ weight.float().T, rtol=1e-4, atol=0, equal_nan=True)
