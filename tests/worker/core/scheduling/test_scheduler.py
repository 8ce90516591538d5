import pickle

import pytest

from tests.support.engines import random_tokens, run, sequence
from tests.support.fakes import FakeRunner, fake_engine, scripted, solo_tokens
from trunkline_worker.core.sequence import FinishReason

PAGE = 16


@pytest.fixture(params=[1, 2], ids=["synchronous", "overlapped"])
def runner(request):
    return FakeRunner(PAGE, depth=request.param)


def run_and_check(engine, *sequences, **options):
    expected = [solo_tokens(each) for each in sequences]
    outcomes = run(engine, *sequences, **options)
    assert [outcome.token_ids for outcome in outcomes] == expected
    assert engine.scheduler.cache.num_available == engine.scheduler.cache.num_pages
    return outcomes


@pytest.mark.parametrize("budget", [100, 512, 4096])
def test_sixteen_simultaneous_requests_compute_their_prefix_once(runner, budget):
    prefix = random_tokens(1024)
    sequences = [sequence(prefix + random_tokens(32, seed), 4) for seed in range(1, 17)]
    outcomes = run_and_check(fake_engine(runner, budget=budget), *sequences)
    assert runner.num_computed == 1024 + 16 * (32 + 3)
    assert sorted(outcome.cached for outcome in outcomes) == [0] + [1024] * 15


@pytest.mark.parametrize("length", [1, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE])
def test_a_full_prefix_hit_recomputes_its_last_token(runner, length):
    engine, prompt = fake_engine(runner), random_tokens(length)
    run_and_check(engine, sequence(prompt, 20))
    for batch in ([prompt], [prompt, prompt], [prompt[: max(1, length - 1)]], [prompt]):
        outcomes = run_and_check(engine, *(sequence(each, 20, seed=seed) for seed, each in enumerate(batch)))
        assert [outcome.cached for outcome in outcomes] == [(len(each) - 1) // PAGE * PAGE for each in batch]


def test_generated_tokens_are_cached_for_the_next_turn(runner):
    engine, prompt = fake_engine(runner), random_tokens(20)
    (first,) = run_and_check(engine, sequence(prompt, 45))
    (second,) = run_and_check(engine, sequence(prompt + first.token_ids + [7, 8], 2))
    assert second.cached == 64


def test_namespaces_share_nothing(runner):
    engine, other = fake_engine(runner), sequence(random_tokens(40), 1)
    other.root_hash = b"another tenant"
    run_and_check(engine, sequence(random_tokens(40), 1))
    assert run_and_check(engine, other)[0].cached == 0


def test_the_least_recently_used_pages_go_first_and_from_the_end(runner):
    engine = fake_engine(runner, num_pages=10)

    def cached(seed):
        return run_and_check(engine, sequence(random_tokens(3 * PAGE + 1, seed), 1))[0].cached // PAGE

    assert [cached(seed) for seed in (1, 2, 3, 1)] == [0, 0, 0, 3]
    run_and_check(engine, sequence(random_tokens(2 * PAGE, 4), 1))
    assert [cached(seed) for seed in (1, 3, 2)] == [3, 3, 1]


def test_a_small_kv_cache_never_livelocks(runner):
    engine = fake_engine(runner, num_pages=128 // PAGE)
    with pytest.raises(ValueError, match="129 tokens can never fit a KV cache of 128"):
        engine.scheduler.add(sequence(random_tokens(20), 109))
    run_and_check(engine, *(sequence(random_tokens(20, seed), 80) for seed in range(6)), max_steps=6 * 82)
    assert engine.scheduler.totals.preemptions > 0


def test_recomputing_is_counted_apart_from_lookups(runner):
    engine = fake_engine(runner, num_pages=8)
    outcomes = run_and_check(engine, *(sequence(random_tokens(20, seed), 50) for seed in range(20)))
    totals = engine.scheduler.totals
    assert (totals.prompt_tokens, totals.cached_tokens, totals.generated_tokens) == (400, 0, 1000)
    assert not any(outcome.cached for outcome in outcomes)
    assert totals.recomputed_tokens > 0
    if runner.depth == 1:
        assert runner.num_computed == 20 * (20 + 49) + totals.recomputed_tokens


def test_decodes_advance_between_the_chunks_of_a_long_prompt(runner):
    short = [sequence(random_tokens(4, seed), 60) for seed in range(8)]
    long = sequence(random_tokens(20 * 60), 1)
    run_and_check(fake_engine(runner), *short, long, arrivals=[0] * 4 + [3] * 4 + [2])
    mixed = [plan for plan in runner.plans if any(chunk.end - chunk.start == 60 for chunk in plan.chunks)]
    assert len(mixed) == 20
    assert all(sum(chunk.samples for chunk in plan.chunks[:4]) == 4 for plan in mixed)


def test_longer_matches_go_first_but_nothing_starves():
    engine, hot = fake_engine(FakeRunner(PAGE), max_num_seqs=1), random_tokens(8 * PAGE)
    run(engine, sequence([*hot, 3], 1))
    cold, finished = sequence(random_tokens(20, 1), 1), []
    engine.scheduler.add(cold)
    for _ in range(40):
        engine.scheduler.add(sequence([*hot, 3], 1))
        finished += [output.sequence_id for output in engine.step().outputs]
    assert 0 < finished.index(cold.id) <= 9


def test_invalid_logits_end_one_sequence_and_cache_nothing_of_it():
    engine = fake_engine(FakeRunner(PAGE, lambda context, _: None if context[0] == 9 else 5))
    bad, good = run(engine, sequence([9] * 40, 3), sequence([8], 3))
    assert (bad.finish, bad.token_ids) == (FinishReason.INVALID_LOGITS, [])
    assert (good.finish, good.token_ids) == (FinishReason.LENGTH, [5, 5, 5])
    assert (engine.scheduler.totals.invalid_logits, engine.scheduler.cache.tree.changes.num_stored) == (1, 0)


def test_a_stop_token_wins_over_the_length_limit():
    (outcome,) = run(fake_engine(FakeRunner(PAGE, scripted(5, 9))), sequence([3], 2, stops=[9]))
    assert (outcome.token_ids, outcome.finish) == ([5, 9], FinishReason.STOP)


def test_plans_can_be_pickled(runner):
    run_and_check(fake_engine(runner), sequence([3, 4], 2, logit_bias=((3, 1.0),)))
    assert pickle.loads(pickle.dumps(runner.plans)) == runner.plans


def prioritized(seed, priority=0, is_batch=False, length=4, max_tokens=1):
    new = sequence(random_tokens(length, seed), max_tokens)
    new.priority, new.is_batch = priority, is_batch
    return new


def test_a_lower_priority_value_runs_first_but_nothing_starves():
    engine, low, finished = fake_engine(FakeRunner(PAGE), max_num_seqs=1), prioritized(0, priority=2**31 - 1), []
    engine.scheduler.add(low)
    for seed in range(1, 20):
        engine.scheduler.add(prioritized(seed, priority=-5))
        finished += [output.sequence_id for output in engine.step().outputs]
    assert finished.index(low.id) == 8


def test_the_worst_priority_is_preempted_first():
    runner = FakeRunner(PAGE)
    sequences = [prioritized(seed, priority, length=PAGE, max_tokens=8) for seed, priority in enumerate((0, 5, 0))]
    run_and_check(fake_engine(runner, num_pages=5), *sequences)
    admitted = [new.token_ids[0] for plan in runner.plans for new in plan.new_sequences]
    assert admitted == [sequences[index].token_ids[0] for index in (0, 2, 1, 1)]


@pytest.mark.parametrize(
    "limit", [{"max_num_seqs": 1}, {"num_pages": 13}, {"budget": 8}], ids=["row", "pages", "budget"]
)
def test_a_batch_priority_sequence_gives_way_at_once(runner, limit):
    batch, interactive = prioritized(0, is_batch=True, length=200, max_tokens=8), prioritized(1, length=8)
    prompt = tuple(interactive.token_ids)
    run_and_check(fake_engine(runner, **limit), batch, interactive, arrivals=[0, 2])
    assert runner.plans[1 + runner.depth].new_sequences[0].token_ids == prompt


def test_batch_decodes_all_advance_while_interactive_requests_keep_arriving():
    engine = fake_engine(FakeRunner(PAGE))
    batch = [prioritized(seed, is_batch=True, max_tokens=50) for seed in range(4)]
    for each in batch:
        engine.scheduler.add(each)
    for seed in range(20):
        engine.scheduler.add(prioritized(10 + seed))
        engine.step()
    assert [len(each.token_ids) - each.num_prompt_tokens for each in batch] == [20] * 4
