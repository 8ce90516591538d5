"""On the CPU kernels, the path that a request takes changes no bit of its tokens or logprobs."""

import pytest
import torch

from tests.support import SMOLLM
from tests.support.checkpoints import edit_weights, make_checkpoint
from tests.support.engines import always_speculate, load, random_tokens, run, sequence
from tests.support.families import VARIANTS
from trunkline_worker.config import StartupError
from trunkline_worker.core.sequence import FinishReason

SETTINGS = [
    {},
    {"temperature": 0.9, "seed": 0},
    {"temperature": 1.1, "seed": 7, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": 1.5},
    {"temperature": 0.7, "seed": -1, "repetition_penalty": 1.3, "presence_penalty": 0.5, "logit_bias": ((9, 2.0),)},
]


def requests(**extra):
    prompts = [random_tokens(70) + random_tokens(length, length) for length in (1, 10, 33, 70)]
    return [sequence(prompt, 24, logprobs=3, **each, **extra) for prompt, each in zip(prompts, SETTINGS, strict=True)]


@pytest.fixture(scope="module", params=["mistral", "gpt2", SMOLLM])
def model(request, tmp_path_factory):
    if request.param == SMOLLM:
        return SMOLLM
    options = {"sliding_window": 50, "dtype": torch.bfloat16} if request.param == "mistral" else {}
    return make_checkpoint(tmp_path_factory.mktemp("model"), request.param, **options)


@pytest.fixture(scope="module")
def alone(model):
    engine, outcomes = load(model, threads=1).engine, []
    for each in requests():
        each.root_hash = str(each.id).encode()
        outcomes += run(engine, each)
    assert not any(outcome.cached for outcome in outcomes)
    return outcomes


def test_batched_and_then_cached(model, alone):
    engine = load(model, threads=3).engine
    assert run(engine, *requests(), arrivals=[0, 3, 3, 26]) == alone
    again = run(engine, *requests())
    assert again == alone
    assert [outcome.cached for outcome in again] == [64, 64, 96, 128]


@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_speculated_and_preempted(model, alone, drafter):
    engine = load(model, speculative=drafter.replace("itself", str(model)), kv_cache_tokens=224).engine
    always_speculate(engine)
    assert run(engine, *requests()) == alone
    totals = engine.scheduler.totals
    assert totals.preemptions > 0
    assert totals.draft_tokens > 0
    assert drafter == "ngram" or totals.accepted_draft_tokens == totals.draft_tokens > 40


def test_a_draft_model_may_have_a_smaller_table_but_not_another_tokenizer(tmp_path, caplog):
    caplog.set_level("INFO")
    target, draft = make_checkpoint(tmp_path / "target", vocab_size=400), make_checkpoint(tmp_path / "draft", "gpt2")
    engine = load(target, speculative=str(draft)).engine
    assert [line.startswith("Loaded the draft") for line in caplog.messages if "KV capacity" in line] == [True, False]
    always_speculate(engine)
    found, expected = (
        run(each, sequence([399, 5], 60, temperature=5, logit_bias=((390, 1.0),)))
        for each in (engine, load(target).engine)
    )
    assert found == expected
    assert 0 < engine.scheduler.totals.accepted_draft_tokens < engine.scheduler.totals.draft_tokens
    with pytest.raises(StartupError, match="vocabulary is not that of"):
        load(target, speculative=SMOLLM)


@pytest.mark.parametrize(("quantization", "kv"), [("int8", "fp8"), ("int4", "int8")])
def test_quantized_paths_agree_too(tmp_path, quantization, kv):
    options = {"quantization": quantization, "kv_cache_dtype": kv}
    folder = make_checkpoint(tmp_path)
    expected = [run(load(folder, threads=1, **options).engine, each)[0] for each in requests()]
    engine = load(folder, kv_cache_tokens=176, max_num_batched_tokens=11, speculative="ngram", **options).engine
    always_speculate(engine)
    assert run(engine, *requests()) == expected


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("gpt-oss", None),
        ("gemma4 e2b", None),
        ("gemma4 moe with vision", None),
        ("minimax-m2", None),
        ("muse glimmer", None),
        ("gemma4 e2b", "int8"),
        ("glm4-moe", "int8"),
        ("gpt-oss", "int4"),
        ("granitemoe", "fp8"),
    ],
)
def test_experts_sinks_and_shared_kv_agree_on_all_paths_at_once(tmp_path, name, quantization):
    model_type, overrides = VARIANTS[name]
    folder = make_checkpoint(tmp_path, model_type, torch.bfloat16, **overrides)
    engine, expected = load(folder, threads=1, quantization=quantization).engine, []
    for each in requests():
        each.root_hash = str(each.id).encode()
        expected += run(engine, each)
    options = {"kv_cache_tokens": 176, "max_num_batched_tokens": 11, "speculative": "ngram"}
    engine = load(folder, quantization=quantization, **options).engine
    always_speculate(engine)
    assert run(engine, *requests()) == expected
    totals = engine.scheduler.totals
    assert min(totals.cached_tokens, totals.draft_tokens) > 0


def test_chunked(model, alone):
    assert run(load(model, max_num_batched_tokens=7).engine, *requests()) == alone


def test_preempted(model, alone):
    engine = load(model, kv_cache_tokens=176).engine
    assert run(engine, *requests()) == alone
    assert engine.scheduler.totals.preemptions > 0


def test_evicted_at_every_step(model, alone):
    engine, request = load(model).engine, requests()[2]

    def evict(_):
        engine.scheduler.pause(request.id)
        cache = engine.scheduler.cache
        cache.close(cache.open(request, 0, cache.max_length))
        engine.scheduler.resume(request.id)

    assert run(engine, request, before_step=evict) == [alone[2]]
    assert engine.scheduler.totals.recomputed_tokens > 20 * request.num_prompt_tokens


def test_resumed_on_another_engine(model, alone):
    moved = requests()
    for request, outcome in zip(moved, alone, strict=True):
        request.token_ids += outcome.token_ids[:9]
    assert [each.logprobs for each in run(load(model).engine, *moved)] == [each.logprobs[9:] for each in alone]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_ignore_the_cache_and_the_chunks(model, max_tokens):
    def score(engine):
        return run(engine, sequence(random_tokens(40), max_tokens, prompt_logprobs=2))[0]

    whole, chunked = score(load(model).engine), load(model, max_num_batched_tokens=9).engine
    assert (len(whole.prompt_logprobs), len(whole.token_ids)) == (39, max_tokens)
    assert score(chunked) == score(chunked) == whole


@pytest.mark.parametrize("options", [{"max_tokens": 4}, {"max_tokens": 0, "prompt_logprobs": 1}])
def test_a_token_that_gives_nan_spoils_no_shared_page(tmp_path, options):
    folder, prefix = make_checkpoint(tmp_path), [token for token in random_tokens(60) if token != 5]
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][5].fill_(torch.nan))
    expected = run(load(folder).engine, sequence(prefix, 8, logprobs=1))
    for position in range(30, 40):
        engine = load(folder, max_num_batched_tokens=40).engine
        has_nan = sequence([*prefix[:position], 5, *prefix], **options)
        assert run(engine, has_nan)[0].finish is FinishReason.INVALID_LOGITS
        assert run(engine, sequence(prefix, 8, logprobs=1)) == expected
