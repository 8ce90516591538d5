"""Where a hybrid model's checkpoints go, which of them survive, and what its windows give back."""

import random

import pytest

from tests.support.engines import random_tokens, run, sequence
from tests.support.fakes import FakeRunner, HybridRunner, fake_engine, instant, solo_tokens
from trunkline_loadtest.bench.synthetic.workloads import WORKLOADS
from trunkline_protos.cache_shape import PLAIN, CacheShape

PAGE = 16
RECURRENT = CacheShape(state_pages=103)  # Qwen3.5-0.8B's: a snapshot is as large as 1,648 tokens of KV.
WINDOWED = CacheShape(window_span=8, window_pages=5)
HYBRIDS = pytest.mark.parametrize("shape", [RECURRENT, WINDOWED], ids=["recurrent", "windowed"])


def engine_of(shape, num_pages=40_000, rows=64, budget=512, **options):
    runner = HybridRunner(PAGE, shape, **options) if shape.is_hybrid else FakeRunner(PAGE, **options)
    return fake_engine(runner, num_pages, rows, budget)


def cached(engine, prompt, max_tokens=1):
    request = sequence(prompt, max_tokens)
    (outcome,) = run(engine, request)
    assert outcome.token_ids == solo_tokens(request)
    return outcome.cached


def closed_loop(engine, prompts, concurrency, max_tokens):
    """Clients start one step apart, so the first prompts are already in prefill when the others arrive."""
    prompts, num_open = list(prompts), 0
    while prompts or engine.has_work:
        if prompts and num_open < concurrency:
            engine.scheduler.add(sequence(prompts.pop(), max_tokens))
            num_open += 1
        num_open -= sum(output.finish is not None for output in engine.step().outputs)
    return engine.scheduler.totals.cached_tokens


@HYBRIDS
@pytest.mark.parametrize(("concurrency", "num_pages"), [(1, 40_000), (16, 40_000), (16, 1500)])
def test_rag_hits_nearly_as_often_as_on_a_dense_model(shape, concurrency, num_pages):
    prompts = WORKLOADS["rag"].prompts(300, random.Random(0))
    dense, hybrid = (
        closed_loop(engine_of(each, num_pages, choose=instant), prompts, concurrency, 32) for each in (PLAIN, shape)
    )
    assert dense == 28 * 1024
    assert hybrid >= 0.95 * dense


@HYBRIDS
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_chats_hit_nearly_as_often_as_on_a_dense_model(shape, drops_reasoning):
    def cached_tokens(engine):
        rng, system, opens_reasoning = random.Random(0), random_tokens(90), [3, 4, 5, 6]
        histories = [list(system) for _ in range(6)]
        for _ in range(5):
            for history in histories:
                history += random_tokens(rng.randint(10, 80), rng.random())
            requests = [sequence(history + opens_reasoning, rng.randint(40, 120)) for history in histories]
            run(engine, *requests, arrivals=range(0, 60, 10))
            for history, request in zip(histories, requests, strict=True):
                history += [7] * 30 if drops_reasoning else request.token_ids[len(history) :]
        return engine.scheduler.totals.cached_tokens

    dense, hybrid = (cached_tokens(engine_of(each, choose=instant)) for each in (PLAIN, shape))
    assert hybrid >= 0.95 * dense > 4000


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("system_tokens", [16, 200, 1100])
def test_requests_that_arrive_together_compute_their_system_prompt_once(system_tokens, depth):
    engine, system = engine_of(RECURRENT, depth=depth), random_tokens(system_tokens)
    requests = [sequence(system + random_tokens(150, seed), 2) for seed in range(1, 7)]
    outcomes = run(engine, *requests)
    assert [each.token_ids for each in outcomes] == [solo_tokens(each) for each in requests]
    assert [each.cached for each in outcomes] == [0] + [system_tokens // PAGE * PAGE] * 5


def test_decoding_in_a_full_cache_does_not_evict_the_checkpoints_of_idle_chats():
    def cached_tokens(engine):
        rng, system = random.Random(0), random_tokens(500)
        histories = [list(system) for _ in range(32)]
        for _ in range(4):
            for history in histories:
                history += random_tokens(400, rng.random())
            requests = [sequence([*history, 3, 4, 5, 6], rng.randint(50, 150)) for history in histories]
            run(engine, *requests, arrivals=range(0, 320, 10))
            for history, request in zip(histories, requests, strict=True):
                history += request.token_ids[len(history) :]
        return engine.scheduler.totals.cached_tokens

    # There is room for the chats' KV and one snapshot each, but not for two.
    dense, hybrid = (cached_tokens(engine_of(each, num_pages=7500, choose=instant)) for each in (PLAIN, RECURRENT))
    assert hybrid >= 0.9 * dense


def test_requests_with_one_prompt_compute_it_once_in_a_cache_that_is_nearly_full():
    engine = engine_of(RECURRENT, num_pages=1000, choose=instant)
    long, copies = sequence(random_tokens(16 * 750), 20), [sequence(random_tokens(3000, 1), 2) for _ in range(4)]
    outcomes = run(engine, long, *copies, arrivals=[0, 30, 30, 30, 30])
    assert sorted(each.cached for each in outcomes[1:]) == [0, 2992, 2992, 2992]


def test_a_match_without_state_is_counted_and_leaves_a_checkpoint_at_the_branch():
    engine, system = engine_of(RECURRENT), random_tokens(64)
    assert [cached(engine, system + random_tokens(200, seed)) for seed in (1, 2, 3)] == [0, 0, 64]
    assert engine.scheduler.totals.stateless_miss_tokens == 64


def test_an_answer_leaves_one_checkpoint_at_its_last_full_page():
    engine, request = engine_of(RECURRENT), sequence(random_tokens(40), 100)
    run(engine, request)
    assert sorted(each.depth for each in engine.scheduler.cache.checkpoints.by_hash.values()) == [2, 8]
    assert cached(engine, [*request.token_ids, 9]) == 128


@pytest.mark.parametrize("action", ["pause", "cancel"])
@pytest.mark.parametrize(("num_steps", "reached"), [(3, 3 * 96), (30, 512)])
def test_an_interrupted_sequence_goes_on_from_its_latest_checkpoint(action, num_steps, reached):
    engine, request = engine_of(RECURRENT, budget=100), sequence(random_tokens(500), 40)
    engine.scheduler.add(request)
    for _ in range(num_steps):
        engine.step()
    getattr(engine.scheduler, action)(request.id)
    assert cached(engine, request.token_ids) == reached


def test_checkpoints_that_save_much_outlive_newer_ones_that_save_little_but_not_forever():
    def hit(index, num_short_requests):
        engine = engine_of(RECURRENT, num_pages=760, choose=instant)
        prompts = [random_tokens(2000 if seed < 3 else 100, seed) for seed in range(3 + num_short_requests)]
        for prompt in prompts:
            run(engine, sequence(prompt, 1))
        return run(engine, sequence(prompts[index], 1))[0].cached

    assert (hit(0, 30), hit(-1, 30)) == (1984, 0)  # The short ones would have needed 3,000 pages.
    assert (hit(0, 300), hit(-1, 300)) == (0, 80)


def test_a_long_sequence_holds_only_its_window_and_a_later_turn_still_hits():
    engine, request = engine_of(WINDOWED, num_pages=250, budget=32), sequence(random_tokens(2000), 20)
    assert 250 // WINDOWED.width * PAGE < 2000 < engine.scheduler.cache.max_length
    assert run(engine, request)[0].token_ids == solo_tokens(request)
    assert cached(engine, [*request.token_ids, 9]) == 2016


def test_while_memory_lasts_a_windowed_model_hits_anywhere():
    engine, prompt = engine_of(WINDOWED), random_tokens(2000)
    cached(engine, prompt)
    assert cached(engine, [*prompt[:333], 1, 1]) == 320


@HYBRIDS
def test_a_wrong_snapshot_or_window_changes_the_fakes_output(shape):
    engine, prompts = engine_of(shape), [random_tokens(100, seed) for seed in (1, 2)]
    run(engine, *(sequence(prompt, 1) for prompt in prompts))
    cache = engine.scheduler.cache
    ids = [each.state_pages for each in cache.checkpoints.by_hash.values() if each.state_pages]
    for pages in ids or [each.ids for each in cache.windows.cached.values()]:
        pages[:] = (ids or [next(iter(cache.windows.cached.values())).ids])[0]
    request = sequence(prompts[1], 4)
    (outcome,) = run(engine, request)
    assert outcome.cached
    assert outcome.token_ids != solo_tokens(request)
