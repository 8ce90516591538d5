"""Given image embeddings, each family's language model gives transformers' logits, by every path."""

import shutil
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import peft
import pytest

from tests.support.adapters import make_adapter
from tests.support.checkpoints import make_checkpoint, reference_model
from tests.support.embedded_images import distributions, embed, feed, reference_logprobs, text_only
from tests.support.engines import always_speculate, load, random_tokens, run, sequence
from tests.support.families import TOLERANCE
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on
from tests.support.vision_models import VISION_FAMILIES, random_image, reference_inputs, save_vision_model
from tests.support.vocabularies import VOCAB_SIZE
from trunkline_worker.config import StartupError
from trunkline_worker.core.step import ImageSpan, chunk_end
from trunkline_worker.models.families.registry import parse_config
from trunkline_worker.models.settings import Settings

pytestmark = pytest.mark.xdist_group("image_tokens")  # The checkpoints are made once.

IMAGES = random_image(50, 30), random_image(20, 60, seed=1), random_image(40, 40, seed=2)
MESSAGES = ("Compare ", IMAGES[0], " with ", IMAGES[1], IMAGES[2], "."), (IMAGES[1], "What is this?")
ONE_OF_EACH_KIND = ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def make(family):
        folder = save_vision_model(tmp_path_factory.mktemp(family), family)
        reference, inputs = reference_model(folder), [reference_inputs(folder, *parts) for parts in MESSAGES]
        prompts = [embed(reference, each) for each in inputs]
        is_bidirectional = family in ("gemma3", "gemma4_bidirectional")

        def engine(chunk_size, loader=load, **options):
            loaded = loader(folder, **{"max_num_batched_tokens": 256, "max_model_len": 320} | options)
            return feed(loaded.engine, prompts, chunk_size=chunk_size, is_bidirectional=is_bidirectional)

        def requests(**sampling):
            with_images = [each.sequence(12, logit_bias=text_only(reference), **sampling) for each in prompts]
            return [*with_images, sequence(random_tokens(20), 16, logprobs=VOCAB_SIZE)]

        def error(outcome, index=0, reference=reference):
            found = distributions(outcome)
            expected = reference_logprobs(reference, inputs[index], outcome.token_ids)[-len(found) - 1 : -1]
            return (found - expected).abs().max()

        return SimpleNamespace(folder=folder, prompts=prompts, engine=engine, requests=requests, error=error)

    return make


@pytest.mark.parametrize("kernels", ["numba", "torch"])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_logits_match_across_chunks_and_after_a_cache_hit(model_of, family, kernels):
    model = model_of(family)
    engine = model.engine(13, kernels=kernels, kv_cache_dtype="float32")
    first, second, _ = run(engine, *model.requests(prompt_logprobs=VOCAB_SIZE))
    (hit,) = run(engine, model.requests()[0])
    assert hit.cached > model.prompts[0].spans[-1].start
    assert max(model.error(first), model.error(second, 1), model.error(hit)) < TOLERANCE


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_the_bits_are_the_same_alone_batched_chunked_cached_speculated_or_resumed(model_of, family, kv_cache_dtype):
    model = model_of(family)
    engine = model.engine(256, kv_cache_dtype=kv_cache_dtype, threads=1)
    alone = [outcome for each in model.requests() for outcome in run(engine, each)]
    assert run(engine, *model.requests()) == alone

    engine = model.engine(7, kv_cache_dtype=kv_cache_dtype)
    resumed = model.requests()[0]
    resumed.token_ids += alone[0].token_ids[:5]
    resumed.root_hash = b"another worker"
    assert run(engine, resumed)[0].logprobs == alone[0].logprobs[5:]
    assert run(engine, *model.requests(), arrivals=[2, 0, 1]) == alone


def test_text_has_the_bits_of_a_model_that_takes_no_images(model_of, monkeypatch):
    model = model_of("qwen3_vl")
    beside_images = run(model.engine(13), *model.requests())[-1]
    monkeypatch.setattr(
        "trunkline_worker.startup.plan.parse_config", lambda config: replace(parse_config(config), images=None)
    )
    assert run(load(model.folder).engine, model.requests()[-1]) == [beside_images]


@pytest.mark.parametrize("adapts_tower", [False, True])
def test_an_adapter_applies_to_image_tokens_and_says_if_it_changes_the_tower(model_of, tmp_path, adapts_tower):
    model, targets = model_of("qwen3_vl"), ["q_proj", "down_proj", "embed_tokens", *["qkv"] * adapts_tower]
    folder = make_adapter(model.folder, tmp_path, target_modules=targets)
    loaded, request = load(model.folder, enable_lora=True, kv_cache_dtype="float32"), model.requests()[0]
    request.adapter = loaded.read_adapter(folder)
    assert request.adapter.adapts_tower == adapts_tower
    if not adapts_tower:
        (outcome,) = run(feed(loaded.engine, model.prompts, chunk_size=40, is_bidirectional=False), request)
        adapted = peft.PeftModel.from_pretrained(reference_model(model.folder), folder).base_model.model
        assert model.error(outcome, reference=adapted) < TOLERANCE < model.error(outcome)


def on_a_gpu(folder, **options):
    return load_on(StandInGpu(DEVICE), folder, kernels="torch", **options)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_draft_model_that_sees_no_image_changes_nothing(model_of, tmp_path, family):
    model = model_of(family)
    draft = make_checkpoint(tmp_path, vocab_size=259)  # It has no embedding for the placeholder.
    shutil.copy(model.folder / "tokenizer.json", draft)
    engine = model.engine(40, speculative=str(draft))
    always_speculate(engine)
    assert run(engine, *model.requests()) == run(model.engine(40), *model.requests())
    assert engine.scheduler.totals.draft_tokens > 0


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_the_gpu_runner_matches_and_never_waits_for_an_image(model_of, family):
    model = model_of(family)
    with PretendDevice() as device:
        engine = model.engine(40, on_a_gpu, kv_cache_tokens=1024)
        device.waits.clear()
        first, second, _ = run(engine, *model.requests())
    assert device.waits == [] or family == "qwen3_5"  # The reference's `recur` always waits.
    assert max(model.error(first), model.error(second, 1)) < TOLERANCE


def test_a_chunk_that_cuts_a_bidirectional_image_is_an_error(model_of):
    model = model_of("gemma3")
    engine = feed(load(model.folder).engine, model.prompts, chunk_size=30, is_bidirectional=False)
    with pytest.raises(ValueError, match="inside an image"):
        run(engine, model.requests()[0])


@pytest.mark.parametrize(
    ("start", "end", "expected"), [(0, 10, 10), (0, 11, 10), (0, 20, 20), (10, 11, 20), (16, 18, 20), (16, 30, 22)]
)
def test_where_a_chunk_may_end(start, end, expected):
    assert chunk_end([ImageSpan(10, 10), ImageSpan(22, 10)], start, end) == expected


@pytest.mark.parametrize("sections", [[4, 4], [4, -2, 2], [4, 2.5, 2], "4,2,2"])
def test_bad_rope_sections_are_refused_by_name(model_of, sections):
    config = Settings.read(model_of("qwen3_vl").folder / "config.json")
    config.values["text_config"]["rope_parameters"]["mrope_section"] = sections
    with pytest.raises(StartupError, match="mrope_section"):
        parse_config(config)
