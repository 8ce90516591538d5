"""How tenants share a worker's rows, pages and token budget."""

from collections import Counter

import pytest

from tests.support.engines import random_tokens, run, sequence
from tests.support.fakes import FakeRunner, fake_engine, solo_tokens

PAGE = 16


def choices(tenant, count, length=4, max_tokens=100, weight=1, priority=0):
    prompt = random_tokens(length, seed=ord(tenant))
    sequences = [sequence(prompt, max_tokens, choice=choice) for choice in range(count)]
    for each in sequences:
        each.tenant, each.weight, each.priority = tenant, weight, priority
    return sequences


def add_and_step(engine, sequences, num_steps=1):
    for each in sequences:
        engine.scheduler.add(each)
    return [output.sequence_id for _ in range(num_steps) for output in engine.step().outputs]


def rows_by_tenant(engine):
    return Counter(each.sequence.tenant for each in engine.scheduler.running.values())


@pytest.mark.parametrize(
    "limit", [{"max_num_seqs": 16}, {"num_pages": 16}, {"budget": 16}], ids=["rows", "pages", "budget"]
)
def test_a_tenant_starts_at_once_beside_one_request_of_128_choices(limit):
    engine = fake_engine(FakeRunner(PAGE), **{"max_num_seqs": 128, **limit})
    add_and_step(engine, choices("a", 128, length=1, priority=-9), num_steps=3)
    assert rows_by_tenant(engine) == {"a": 16}
    (small,) = choices("b", 1, length=1, max_tokens=2)
    assert add_and_step(engine, [small], num_steps=2).count(small.id) == 2
    assert engine.scheduler.totals.tenant_preemptions == 1


def test_rows_settle_in_proportion_to_weight_and_stay_there():
    engine = fake_engine(FakeRunner(PAGE))
    add_and_step(engine, choices("a", 128), num_steps=3)
    add_and_step(engine, choices("b", 128, weight=3), num_steps=3)
    assert rows_by_tenant(engine) == {"a": 4, "b": 12}
    add_and_step(engine, [], num_steps=300)
    assert (rows_by_tenant(engine), engine.scheduler.totals.preemptions) == ({"a": 4, "b": 12}, 12)


@pytest.mark.parametrize("depth", [1, 2])
def test_displaced_sequences_keep_their_answers(depth):
    sequences = choices("a", 8, max_tokens=30) + choices("b", 8, max_tokens=30)
    expected = [solo_tokens(each) for each in sequences]
    engine = fake_engine(FakeRunner(PAGE, depth=depth), max_num_seqs=4)
    assert [each.token_ids for each in run(engine, *sequences, arrivals=[0] * 8 + [9] * 8)] == expected
    assert engine.scheduler.totals.tenant_preemptions == 2


def test_a_long_prefill_does_not_keep_another_tenant_out():
    engine = fake_engine(FakeRunner(PAGE))
    (long,), (short,) = choices("a", 1, length=3000), choices("b", 1, length=100, max_tokens=5)
    add_and_step(engine, [long], num_steps=2)
    assert add_and_step(engine, [short], num_steps=7) == [short.id] * 5


def test_the_tenant_that_holds_the_kv_cache_is_preempted_when_it_runs_out():
    engine = fake_engine(FakeRunner(PAGE), num_pages=13)
    large = [sequence(random_tokens(5 * PAGE - 4, seed), 20) for seed in (1, 2)]
    add_and_step(engine, large, num_steps=3)
    small = choices("b", 3, length=1, max_tokens=10)
    outputs = add_and_step(engine, small, num_steps=10)
    assert [outputs.count(each.id) for each in small] == [10] * 3
    assert engine.scheduler.totals.preemptions > 0


def test_the_load_names_the_tenant_that_would_give_way():
    engine = fake_engine(FakeRunner(PAGE), max_num_seqs=1)
    add_and_step(engine, choices("a", 10, weight=2) + choices("b", 1) + choices("c", 2))
    load = engine.scheduler.load()
    assert (load.largest_tenant, load.largest_tenant_weight, load.largest_tenant_surplus) == ("a", 2, 7)
