"""The scheduler's LoRA slots."""

import random

import pytest

from tests.support.engines import random_tokens, run, sequence
from tests.support.fake_adapters import expected_tokens, give_slots, packed
from tests.support.fakes import FakeRunner, fake_engine


def engine_with(num_slots, depth=1, **limits):
    give_slots(engine := fake_engine(FakeRunner(4, depth=depth), **limits), num_slots)
    return engine


def request(content, max_tokens=4, prompt=(5, 6, 7), **fields):
    made = sequence(prompt, max_tokens)
    made.adapter, made.root_hash = content and packed(content), (content or "").encode()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


@pytest.mark.parametrize("seed", range(20))
def test_every_sequence_gets_its_own_adapter_through_evictions_and_preemptions(seed):
    rng = random.Random(seed)
    engine = engine_with(rng.randint(1, 3), depth=rng.randint(1, 2), num_pages=24, max_num_seqs=6, budget=16)
    contents = rng.choices([None, *"abcdef"], k=40)
    requests = [
        request(
            content,
            rng.randint(1, 20),
            random_tokens(rng.randint(1, 20), seed=rng.randrange(2)),
            tenant=rng.choice("xyz"),
            priority=rng.randrange(2),
            is_batch=rng.random() < 0.3,
        )
        for content in contents
    ]
    expected = [expected_tokens(e.token_ids, c, e.max_tokens) for e, c in zip(requests, contents, strict=True)]
    paused = []

    def pause_or_resume(step):
        if paused and (rng.random() < 0.3 or not engine.has_work):
            engine.scheduler.resume(paused.pop())
        elif not paused and engine.scheduler.num_waiting > 1 and rng.random() < 0.1:
            paused.append(rng.choice([*engine.scheduler.running, *(each.id for each in engine.scheduler._waiting())]))
            engine.scheduler.pause(paused[0])

    outcomes = run(engine, *requests, arrivals=[rng.randrange(30) for _ in requests], before_step=pause_or_resume)
    assert [each.token_ids for each in outcomes] == expected
    assert not engine.scheduler.adapters.running


def test_the_least_recently_used_adapter_is_evicted():
    engine = engine_with(2)
    for content in "abacab":
        run(engine, request(content))
    assert [load.adapter.digest for plan in engine.runner.plans for load in plan.adapter_loads] == list("abcb")
    assert (engine.scheduler.totals.adapter_loads, engine.scheduler.totals.adapter_evictions) == (4, 2)


@pytest.mark.parametrize("fields", [{}, {"tenant": "other"}, {"priority": 1}])
def test_a_busy_adapter_does_not_starve_another(fields):
    engine, rare = engine_with(1), request("rare", **fields)
    for step in range(16):
        engine.scheduler.add(request("busy", 8))
        if step == 4:
            engine.scheduler.add(rare)
        engine.step()
    assert len(rare.token_ids) > rare.num_prompt_tokens


def test_a_claim_from_far_back_in_the_queue_does_not_keep_a_slot_idle():
    engine, urgent = engine_with(1), [request("busy", 1) for _ in range(70)]
    outcomes = run(engine, request("busy"), request("rare", priority=1), *urgent, arrivals=[0, 1, *[2] * 70])
    assert all(each.finish for each in outcomes)


def test_the_base_model_does_not_wait_behind_an_adapter_that_has_no_slot():
    engine, requests = engine_with(1), [request("a", 9), request("b"), request(None)]
    for each in requests:
        engine.scheduler.add(each)
    assert engine.step().admitted_ids == [requests[0].id, requests[2].id]


def test_batch_work_gives_its_slot_to_an_interactive_request():
    engine, interactive = engine_with(1), request("b")
    engine.scheduler.add(request("a", 50, is_batch=True))
    engine.step()
    engine.scheduler.add(interactive)
    assert engine.step().admitted_ids == [interactive.id]


def test_a_cancelled_request_gives_up_its_claim():
    engine, first, claimant, later = engine_with(1), request("a", 50), request("b"), request("a")
    for each in (first, claimant, later):
        engine.scheduler.add(each)
    assert later.id not in engine.step().admitted_ids
    engine.scheduler.cancel(claimant.id)
    assert engine.step().admitted_ids == [later.id]


def test_a_tenant_that_has_every_slot_gives_one_up_once():
    engine, hogs = engine_with(3), [request(content, 30, tenant="hog") for content in "abcde"]
    requests = [*hogs, request("x", 10, tenant="other"), request("y", 10, tenant="other")]
    expected = [expected_tokens(each.token_ids, each.adapter.digest, each.max_tokens) for each in requests]
    for each in hogs:
        engine.scheduler.add(each)
    engine.step()
    for each in requests[-2:]:
        engine.scheduler.add(each)
    assert engine.step().admitted_ids == [requests[-2].id]
    while engine.has_work:
        engine.step()
    assert [each.token_ids[each.num_prompt_tokens :] for each in requests] == expected
    assert engine.scheduler.totals.tenant_preemptions == engine.scheduler.totals.preemptions == 1


def test_a_tenant_does_not_wait_for_the_only_slot_behind_all_of_anothers_queue():
    engine, hogs = engine_with(1), [request(content, tenant="hog") for content in "abcdef"]
    for each in (*hogs, other := request("x", tenant="other")):
        engine.scheduler.add(each)
    assert [each for _ in range(40) for each in engine.step().admitted_ids].index(other.id) == 1
