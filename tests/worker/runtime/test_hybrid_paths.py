"""With recurrent state, windows or latent attention, the path that a request takes changes no bit on the CPU."""

import pytest
import torch

from tests.support.checkpoints import make_checkpoint
from tests.support.engines import always_speculate, load, random_tokens, run, sequence
from tests.support.families import VARIANTS
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on, logprobs_of

# Two head sizes share its slabs, and its last layers read the pages of earlier ones.
WINDOWED = "gemma4 e2b"
MODELS = [
    "qwen3.5",
    "qwen3-next",
    "nemotron 3 super",
    "granite 4 moe",
    "granite 4 with groups and biases",
    "deepseek-v3",
    "glm4-moe-lite",
    WINDOWED,
]


class SometimesLate:
    """A grammar that allows everything. Every third mask is late, so that its position must run again."""

    failed = is_busy = False
    masks_from = 0

    def close(self):
        pass

    def mask(self, token_ids):
        return b"\xff" * 40

    def masks_after(self, drafts):
        return [self.mask(drafts)] * len(drafts)


def requests():
    """Prompts that repeat themselves, so that prompt lookup has drafts to offer."""
    prompts = [random_tokens(70) + random_tokens(length, length) * 2 for length in (1, 5, 17, 35)]
    settings = [{}, {"temperature": 0.9, "seed": 3}, {"logit_bias": ((9, 3.0),)}, {"temperature": 0.5, "top_k": 5}]
    return [sequence(prompt, 40, logprobs=3, **each) for prompt, each in zip(prompts, settings, strict=True)]


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    model_type, overrides = VARIANTS[request.param]
    return make_checkpoint(tmp_path_factory.mktemp("model"), model_type, torch.bfloat16, **overrides)


@pytest.fixture(scope="module")
def alone(folder):
    engine, outcomes = load(folder, threads=1, disable_hybrid_kv_cache_manager=True).engine, []
    for each in requests():
        each.root_hash = str(each.id).encode()
        outcomes += run(engine, each)
    assert not any(outcome.cached for outcome in outcomes)
    return outcomes


def test_batched_then_cached_then_moved(folder, alone):
    model = load(folder, threads=3, kv_cache_tokens=65536)
    pages = range(1, 400)
    model.kv_pool.write_pages(pages, torch.full((len(pages), model.kv_pool.page_bytes), 255, dtype=torch.uint8))
    assert run(model.engine, *requests(), arrivals=[0, 0, 3, 26]) == alone
    again = run(model.engine, *requests())
    assert again == alone
    assert [outcome.cached for outcome in again] == [64, 64, 96, 128]

    for engine in (model.engine, load(folder).engine):
        moved = requests()
        for request, outcome in zip(moved, alone, strict=True):
            request.token_ids += outcome.token_ids[:35]
        assert [each.logprobs for each in run(engine, *moved)] == [each.logprobs[35:] for each in alone]


def test_chunked_and_preempted(folder, alone):
    engine = load(folder, kv_cache_tokens=192, max_num_batched_tokens=7).engine
    found = requests()

    def interrupt(step):
        if step % 45 == 44 and engine.scheduler.running:
            engine.scheduler._preempt(next(iter(engine.scheduler.running.values())))

    assert run(engine, *found, before_step=interrupt) == alone
    assert engine.scheduler.totals.recomputed_tokens > 0


@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_speculated_with_late_masks_and_then_cached(folder, alone, drafter):
    engine = load(folder, speculative=drafter.replace("itself", str(folder)), kv_cache_tokens=65536).engine
    always_speculate(engine)
    steps, found = iter(range(10**6)), requests()
    engine.scheduler.compute_masks = lambda wanted: [each.compute() if next(steps) % 3 else None for each in wanted]
    found[1].grammar = SometimesLate()
    assert run(engine, *found) == alone
    totals = engine.scheduler.totals
    assert min(totals.late_masks, totals.draft_tokens) > 0
    assert (
        totals.accepted_draft_tokens > 60 if drafter == "itself" else totals.accepted_draft_tokens < totals.draft_tokens
    )

    # The checkpoints that were saved among draft tokens hold none that was rejected.
    again = requests()
    for request, outcome in zip(again, alone, strict=True):
        request.token_ids += outcome.token_ids[:39]
    assert [each.logprobs for each in run(engine, *again)] == [each.logprobs[39:] for each in alone]


@pytest.mark.parametrize("kv_cache_dtype", ["float32", "int8", "fp8"])
def test_layers_that_share_slabs_agree_with_those_that_keep_every_page(tmp_path, kv_cache_dtype):
    model_type, overrides = VARIANTS["gemma4 12b"]
    layer_types = ["sliding_attention"] * 4 + ["full_attention"]
    shape = {"num_hidden_layers": 5, "layer_types": layer_types, "head_dim": 16, "global_head_dim": 64}
    folder = make_checkpoint(tmp_path, model_type, torch.bfloat16, **overrides | shape)
    options = {"kv_cache_dtype": kv_cache_dtype, "max_num_batched_tokens": 16}
    shared = load(folder, kv_cache_tokens=160, **options)
    assert {place.ratio for place in shared.kv_pool.layout.places if place} == {1, 2}
    expected = run(load(folder, disable_hybrid_kv_cache_manager=True, **options).engine, *requests())
    assert run(shared.engine, *requests()) == expected


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_a_gpu_runner_saves_and_restores_with_two_steps_in_flight(tmp_path, name):
    model_type, overrides = VARIANTS[name]
    folder = make_checkpoint(tmp_path, model_type, **overrides)
    expected = run(load(folder, kernels="torch").engine, *requests()[:3])
    with PretendDevice() as device:
        engine = load_on(StandInGpu(DEVICE), folder, kernels="torch", max_model_len=160).engine
        assert engine.scheduler.cache.shape.is_hybrid
        device.waits.clear()
        found = run(engine, *requests()[:3])
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    assert [each.cached for each in found] == [0, 64, 64]
    torch.testing.assert_close(logprobs_of(found), logprobs_of(expected), atol=1e-3, rtol=0)
    assert name == "qwen3.5" or not device.waits  # The reference's recurrence reads its positions on the host.
