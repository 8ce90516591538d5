"""Tests the drafters, and how many draft tokens the speculator has verified."""

import random

import pytest

from tests.support.engines import random_tokens, run, sequence
from tests.support.fakes import FakeRunner, fake_engine, hashed_token, instant, scripted, solo_tokens
from trunkline_worker.core.cache.kv_cache import KVCache
from trunkline_worker.core.speculative.drafters import ModelDrafter, NgramDrafter
from trunkline_worker.core.speculative.speculation import Speculator, StepTimes

# A step is memory-bound up to eight tokens, and compute-bound after that.
TIMES = StepTimes((1, 8, 16), (1.0, 1.1, 2.2))


def engine_with(drafter, choose, depth=1):
    engine = fake_engine(FakeRunner(4, choose, depth), num_pages=4096, max_num_seqs=32, budget=256)
    engine.scheduler.speculator = Speculator(drafter, TIMES, context_weight=0)
    return engine


def draft_model(choose, cost=0.05):
    runner = FakeRunner(4, choose)
    return runner, ModelDrafter(
        runner=runner,
        cache=KVCache(4096, 4),
        step_times=StepTimes((1, 8), (cost, 2 * cost)),
        max_num_seqs=32,
        max_num_batched_tokens=256,
        max_model_len=4096,
        vocab_size=320,
    )


@pytest.mark.parametrize("depth", [1, 2])
def test_copying_the_prompt_takes_a_fraction_of_the_steps(depth):
    text = random_tokens(200)
    engine = engine_with(NgramDrafter(), scripted(*text), depth)
    assert run(engine, sequence(text, 200))[0].token_ids == text
    assert len(engine.runner.plans) < 40
    assert engine.scheduler.totals.accepted_draft_tokens == 200 - len(engine.runner.plans)


def test_a_full_batch_does_not_speculate():
    text = random_tokens(60)
    engine = engine_with(NgramDrafter(), scripted(*text))
    run(engine, *(sequence(text, 60) for _ in range(24)))
    assert engine.scheduler.totals.draft_tokens < 24


def test_an_ngram_draft_continues_the_longest_of_the_recent_matches():
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices([3, 4, 70000], k=rng.randrange(1, 30))
        (draft,) = NgramDrafter().draft([(sequence(tokens, 1), [])])
        assert (draft is None) == (tokens[-1] not in tokens[:-1])
        if draft is not None:
            wanted = [*tokens[-draft.confidence :], draft.token]
            assert any(tokens[start : start + len(wanted)] == wanted for start in range(len(tokens)))


@pytest.mark.parametrize(
    ("is_right", "cost", "max_seconds_per_token"), [(True, 0.05, 0.3), (False, 0.05, 1.05), (True, 1, 1.0)]
)
def test_a_draft_model_runs_only_while_it_saves_time(is_right, cost, max_seconds_per_token):
    runner, drafter = draft_model(hashed_token if is_right else scripted(2), cost)
    engine, request = engine_with(drafter, hashed_token), sequence(random_tokens(30), 300)
    assert run(engine, request)[0].token_ids == solo_tokens(request)
    steps = [TIMES(1 + plan.chunks[0].num_drafts) for plan in engine.runner.plans]
    assert sum(steps) + cost * len(runner.plans) <= max_seconds_per_token * 300
    assert drafter.cache.num_available == drafter.cache.num_pages


def test_a_draft_model_keeps_its_own_cache_of_prefixes():
    (runner, drafter), prefix = draft_model(hashed_token), random_tokens(200)
    engine = engine_with(drafter, hashed_token)
    for tail in (5, 6, 7):
        run(engine, sequence([*prefix, tail], 60))
    assert 200 < runner.num_computed < 200 + 3 * 65


@pytest.mark.parametrize(("overhead", "max_seconds_per_token"), [(0, 0.3), (40, 1.5)])
def test_a_fixed_overhead_on_steps_with_drafts_is_learnt(overhead, max_seconds_per_token):
    engine, seconds = engine_with(NgramDrafter(), instant, depth=2), 0
    engine.scheduler.speculator = Speculator(NgramDrafter(), TIMES, context_weight=0, runner_overlaps=True)
    engine.scheduler.add(sequence([5] * 20, 3000))
    while engine.has_work:
        if (report := engine.step()).num_decoding:
            seconds += (step := TIMES(report.work.tokens) + overhead * (report.work.tokens > 1))
            engine.observe(report, step, None)
    assert seconds < max_seconds_per_token * 3000
