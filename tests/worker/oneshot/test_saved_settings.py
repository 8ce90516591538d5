"""Saves tiny models with each of sentence-transformers' options, and compares our answers with the library's."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from tests.support import oneshots
from tests.support.checkpoints import edit_config
from tests.support.saved_models import CHAT, END, NO, PARTS, USERS_ONLY, YES, call, load, save_decoder
from trunkline_protos.errors import TrunklineError
from trunkline_worker.config import StartupError
from trunkline_worker.oneshot.loading.kinds import find_kind

TEXTS = ["blue mug", "A long text " * 2, "é", "Blue " * 99]
PAIRS = [("a mug", each) for each in TEXTS]
PROMPTS = {"query": "Query: a ", "document": "text: ", "clustering": "long "}
MODEL_FILE, MODULE_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
ON_ENGINE = "on the language-model engine with"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return oneshots.save_encoder(tmp_path_factory.mktemp("encoder"))


def saved(folder, kind, parts, **options):
    """Save a model, and return it as the library loads it again."""
    torch.manual_seed(0)
    kind(modules=parts, **options).save(str(folder), create_model_card=False)
    return kind(str(folder))


def assert_same_vectors(ours, theirs):
    for options, expected in [
        ({}, theirs.encode(TEXTS)),
        ({"input_type": "query"}, theirs.encode_query(TEXTS)),
        ({"input_type": "search_document"}, theirs.encode_document(TEXTS)),
        ({"prompt_name": "clustering"}, theirs.encode(TEXTS, prompt_name="clustering")),
        ({"instruction": "mug : "}, theirs.encode(TEXTS, prompt="mug : ")),
    ]:
        np.testing.assert_allclose(call(ours, "embedding", options, text=TEXTS), expected, atol=1e-4, err_msg=options)


def assert_same_scores(ours, theirs):
    for options, expected in [
        ({}, theirs.predict(PAIRS)),
        ({"instruction": "long "}, theirs.predict(PAIRS, prompt="long ")),
        ({"use_activation": False}, theirs.predict(PAIRS, activation_fn=torch.nn.Identity())),
    ]:
        found = call(ours, "score", options, query=[PAIRS[0][0]] * 4, document=TEXTS)
        np.testing.assert_allclose(found[:, 0], expected, atol=1e-4, err_msg=options)


def layer_norm():
    module = modules.LayerNorm(24)
    torch.nn.init.normal_(module.norm.weight)
    return module


ALL_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
ENCODERS = {
    "a default prompt": {"model": {"default_prompt_name": "query"}},
    "include_prompt": {"pooling": {"pooling_mode": ALL_MODES, "include_prompt": False}},
    "truncate_dim": {"model": {"truncate_dim": 8}, "after": lambda: [modules.Normalize()]},
    "lengths by task": {"transformer": {"query_length": 6, "document_length": 40}},
    "processing_kwargs": {"transformer": {"processing_kwargs": {"text": {"max_length": 7}}, "query_length": 12}},
    "common kwargs": {"transformer": {"processing_kwargs": {"text": {"max_length": 7}, "common": {"max_length": 9}}}},
    "max_seq_length": {"transformer": {"max_seq_length": 9, "unpad_inputs": False}},
    "layers": {
        "after": lambda: [
            modules.Normalize(),
            layer_norm(),
            modules.Dropout(),
            modules.Dense(24, 24, use_residual=True),
            modules.Dense(24, 8, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        ]
    },
}


@pytest.mark.parametrize("case", ENCODERS.values(), ids=ENCODERS)
def test_an_encoder_gives_the_librarys_vectors(tmp_path, encoder, case):
    parts = [
        modules.Transformer(str(encoder), **case.get("transformer", {})),
        modules.Pooling(24, **case.get("pooling", {})),
    ]
    theirs = saved(
        tmp_path, SentenceTransformer, parts + case.get("after", list)(), prompts=PROMPTS, **case.get("model", {})
    )
    assert_same_vectors(load(tmp_path), theirs)


TEMPLATE_KWARGS = {"add_generation_prompt": True, "tone": "calm", "max_length": 50}
DECODERS = {
    "no template": {},
    "a template": {"template": CHAT},
    "a template of parts": {"template": PARTS},
    "template variables": {"template": CHAT, "processing_kwargs": {"chat_template": TEMPLATE_KWARGS}},
    "no restore_suffix": {"template": CHAT, "processing_kwargs": {"chat_template": {"restore_suffix": False}}},
    "an older config with no modality_config": {"template": CHAT, "older": {"do_lower_case": True}},
    "llama": {"config": {"family": transformers.LlamaConfig}},
    "qwen2": {"config": {"family": transformers.Qwen2Config}},
    "a sliding window": {"config": {"family": transformers.MistralConfig, "sliding_window": 20}},
    "mean pooling": {"template": CHAT, "pooling": "mean", "stays": True},
    "is_causal": {"config": {"is_causal": False}, "stays": True},
}


@pytest.mark.parametrize("case", DECODERS.values(), ids=DECODERS)
def test_a_decoder_gives_the_librarys_vectors(tmp_path, caplog, case):
    base = save_decoder(tmp_path / "base", template=case.get("template"), **case.get("config", {}))
    transformer = modules.Transformer(str(base), processing_kwargs=case.get("processing_kwargs"))
    parts = [transformer, modules.Pooling(64, case.get("pooling", "lasttoken")), modules.Normalize()]
    theirs = saved(folder := tmp_path / "saved", SentenceTransformer, parts, prompts=PROMPTS)
    if "older" in case:
        (folder / MODULE_FILE).write_text(json.dumps(case["older"]))
        theirs = SentenceTransformer(str(folder))
    with caplog.at_level(logging.INFO):
        assert_same_vectors(load(folder), theirs)
    assert (ON_ENGINE in caplog.text) != case.get("stays", False)


def test_only_the_encoder_of_t5_embeds(tmp_path):
    config = transformers.T5Config(vocab_size=12, d_model=24, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    transformers.T5EncoderModel(config).save_pretrained(base := oneshots.save_encoder(tmp_path / "base"))
    parts = [modules.Transformer(str(base)), modules.Pooling(24)]
    theirs = saved(tmp_path / "saved", SentenceTransformer, parts, prompts=PROMPTS)
    assert_same_vectors(load(tmp_path / "saved"), theirs)


@pytest.mark.parametrize(
    ("tokens", "config", "is_on_engine"),
    [
        ((YES, NO), {"tie_word_embeddings": True}, True),
        ((YES,), {"tie_word_embeddings": False}, True),
        ((YES, NO), {"family": transformers.Gemma2Config, "final_logit_softcapping": 0.5}, False),
    ],
)
def test_a_reranker_that_scores_with_logits(tmp_path, caplog, tokens, config, is_on_engine):
    base = save_decoder(tmp_path / "base", transformers.AutoModelForCausalLM, CHAT, **config)
    parts = [modules.Transformer(str(base), transformer_task="text-generation"), LogitScore(*tokens)]
    theirs = saved(tmp_path / "saved", CrossEncoder, parts, prompts={"task": "Judge."}, default_prompt_name="task")
    with caplog.at_level(logging.INFO):
        assert_same_scores(load(tmp_path / "saved"), theirs)
    assert (ON_ENGINE in caplog.text) == is_on_engine


@pytest.mark.parametrize("options", [{"template": CHAT}, {}, {"pad_token_id": END}])
def test_a_decoder_with_a_classifier(tmp_path, options):
    save_decoder(tmp_path, transformers.AutoModelForSequenceClassification, num_labels=1, **options)
    theirs = CrossEncoder(str(tmp_path))
    if "pad_token_id" in options:
        theirs.tokenizer.pad_token = "<end>"
    assert_same_scores(load(tmp_path), theirs)


def test_a_reranker_with_pooling_and_dense_layers(tmp_path, encoder):
    last = modules.Dense(24, 1, activation_function=None, module_output_name="scores")
    parts = [modules.Transformer(str(encoder)), modules.Pooling(24, "cls"), modules.Dense(24, 24), layer_norm(), last]
    theirs = saved(tmp_path, CrossEncoder, parts, activation_fn=torch.nn.Tanh())
    assert_same_scores(load(tmp_path), theirs)


def test_a_template_without_the_roles_of_a_pair(tmp_path):
    """The library cannot score with it. One that was never saved as the model's format is left unused."""
    classifier = transformers.AutoModelForSequenceClassification
    base, plain = (
        save_decoder(tmp_path / str(bool(each)), classifier, each, num_labels=1) for each in (USERS_ONLY, None)
    )
    assert_same_scores(load(base), CrossEncoder(str(plain)))
    CrossEncoder(str(base)).save(str(tmp_path / "saved"), create_model_card=False)
    with pytest.raises(StartupError, match="does not render the roles query and document"):
        load(tmp_path / "saved")


def test_an_instruction_goes_where_the_template_has_a_place_for_it(tmp_path):
    def embedder(name, template):
        parts = [modules.Transformer(str(save_decoder(tmp_path / f"{name}-base", template=template)))]
        return saved(tmp_path / name, SentenceTransformer, [*parts, modules.Pooling(64, "lasttoken")])

    theirs = embedder("variable", "{{ instruction }}:" + USERS_ONLY)
    expected = theirs.encode(TEXTS, processing_kwargs={"chat_template": {"instruction": "Find"}})
    found = call(load(tmp_path / "variable"), "embedding", {"instruction": "Find"}, text=TEXTS)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    embedder("none", USERS_ONLY)
    with pytest.raises(TrunklineError, match="instruction: the model's chat template has no place"):
        call(load(tmp_path / "none"), "embedding", {"instruction": "Find"}, text=TEXTS)


TEXT_MODALITY = {"method": "forward", "method_output_name": "last_hidden_state"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory, encoder):
    parts = [modules.Transformer(str(encoder)), modules.Pooling(24), modules.Dense(24, 8), modules.Normalize()]
    saved(folder := tmp_path_factory.mktemp("plain"), SentenceTransformer, parts)
    return folder


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        *(
            (file, {"next_year": 1}, f"{file}: next_year = 1")
            for file in (MODEL_FILE, MODULE_FILE, "1_Pooling/config.json", "2_Dense/config.json")
        ),
        (MODEL_FILE, {"default_prompt_name": "title"}, "default_prompt_name"),
        (MODEL_FILE, {"truncate_dim": 0}, "truncate_dim"),
        (MODEL_FILE, {"prompts": {"query": 1}}, "prompts: query"),
        (MODEL_FILE, {"model_type": "SparseEncoder"}, "a sparse encoder.*ONNX"),
        (MODEL_FILE, {"model_type": "MultiVectorEncoder"}, "a multi-vector encoder"),
        (MODULE_FILE, {"query_expansion": {"strategy": "min", "length": 8}}, "query_expansion"),
        (MODULE_FILE, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (MODULE_FILE, {"config_kwargs": {"num_hidden_layers": 1}}, "config_kwargs: num_hidden_layers"),
        (MODULE_FILE, {"transformer_task": "fill-mask"}, "fill-mask"),
        (MODULE_FILE, {"processing_kwargs": {"text": {"truncation": "only_second"}}}, "text: truncation"),
        (MODULE_FILE, {"processing_kwargs": {"text": {"split_special_tokens": True}}}, "split_special_tokens"),
        (MODULE_FILE, {"modality_config": {"image": TEXT_MODALITY}}, "modality_config: image"),
        (MODULE_FILE, {"modality_config": {"message": TEXT_MODALITY}}, "needs a chat template"),
        (MODULE_FILE, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        ("1_Pooling/config.json", {"pooling_mode": ""}, "pooling_mode"),
        ("1_Pooling/config.json", {"pooling_mode": []}, "pooling_mode"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("adapter_config.json", {"peft_type": "LORA"}, "adapter_config.json.*merge_and_unload"),
    ],
)
def test_a_setting_that_is_not_obeyed_is_refused_by_name(tmp_path, plain, file, values, message):
    folder = shutil.copytree(plain, tmp_path / "copy")
    if not (folder / file).exists():
        (folder / file).write_text("{}")
    edit_config(folder, file=file, **values)
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnet18", "pretrained_cfg": {}}, "a timm model.*ONNX"),
        ({"architectures": ["TimmWrapperForImageClassification"], "model_type": "timm_wrapper"}, "a timm model"),
        ({"architectures": ["BertForQuestionAnswering"]}, "question-answering model.*ONNX"),
        ({"architectures": ["RobertaForMaskedLM"], "vocab_size": 9}, "a masked language model.*sentence-transformers"),
        ({"architectures": ["Qwen3Model"], "vocab_size": 9}, "a model with no head.*sentence-transformers"),
        ({"architectures": ["DetrForObjectDetection"], "is_encoder_decoder": True}, "an object detector"),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, "an encoder-decoder model"),
        ({"architectures": ["CLIPModel"]}, "an image and text embedder"),
        ({"architectures": ["ViTForMaskedImageModeling"]}, "a model for masked image modeling.*ONNX"),
        ({"architectures": ["LlamaForCausalLM"]}, None),
    ],
)
def test_another_kind_of_model_is_refused_as_what_it_is(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    if message is None:
        assert find_kind(str(tmp_path)).value == "generate"
        (tmp_path / "adapter_config.json").write_text('{"task_type": "SEQ_CLS"}')
    with pytest.raises(StartupError, match=message or "adapters are applied only to models that generate text"):
        find_kind(str(tmp_path))
