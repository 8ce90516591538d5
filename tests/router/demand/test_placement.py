"""Seeded fleets on virtual time: routers that never talk to each other neither thrash nor starve a model."""

import random

import pytest

from tests.router.demand.virtual_fleet import VirtualFleet
from tests.support.balancers import Bench
from trunkline_protos.residency import ModelState, Residency
from trunkline_router.scheduling.admission import RefusalError
from trunkline_router.scheduling.placement import Copy
from trunkline_worker.service.demand.turns import MIN_FINISH_SECONDS, QUIET_SECONDS, TURN_WAKES

SEEDS = range(3)


def random_fleet(seed, extra_models, **options):
    """`extra_models` is how many more models there are than places."""
    rng = random.Random(seed)
    workers, max_loaded = rng.choice([(2, 1), (3, 1), (4, 1), (2, 2), (3, 2)] + [(1, 1), (1, 2)] * (extra_models > 0))
    wake_seconds = {f"m{index}": rng.uniform(0.5, 3) for index in range(workers * max_loaded + extra_models)}
    return VirtualFleet(
        seed, wake_seconds=wake_seconds, workers=workers, max_loaded=max_loaded, routers=rng.randint(1, 3), **options
    )


def wakes_after_settling(fleet):
    rates = {name: fleet.rng.uniform(0.1, 1.0) for name in fleet.wake_seconds}
    fleet.run(100, rates)
    settled = len(fleet.wakes)
    fleet.run(100, rates)
    return len(fleet.wakes) - settled


@pytest.mark.parametrize("seed", SEEDS)
def test_with_a_place_for_every_model_the_waking_stops(seed):
    fleet = random_fleet(seed, extra_models=0)
    assert wakes_after_settling(fleet) == 0
    assert len(fleet.wakes) <= 3 * len(fleet.wake_seconds)


def test_routers_that_do_not_know_what_is_awake_keep_waking():
    assert wakes_after_settling(random_fleet(0, extra_models=0, is_blind=True)) > 10


@pytest.mark.parametrize("seed", SEEDS)
def test_with_too_few_places_loading_stays_a_small_part_and_no_model_starves(seed):
    fleet = random_fleet(seed, extra_models=2)
    rare, *others = fleet.wake_seconds
    fleet.run(150, {rare: 0.05} | dict.fromkeys(others, 1.0), tokens=(20, 60))
    places = sum(turns.max_loaded for turns, _ in fleet.workers)
    assert sum(fleet.wake_seconds[name] for _, name in fleet.wakes) / (150 * places) < 1 / (1 + TURN_WAKES)
    fleet.run_until_idle(1000)
    assert not fleet.unfinished
    # At worst, every other model has a whole turn first.
    longest = max(fleet.wake_seconds.values())
    turn = longest + TURN_WAKES * longest + max(MIN_FINISH_SECONDS, TURN_WAKES * longest)
    waits = [each.first_token - each.arrived for each in fleet.finished if each.balancer.placement.name == rare]
    assert max(waits) < turn * len(others) / places + turn


def test_endless_requests_do_not_keep_another_model_out():
    fleet = VirtualFleet(0, wake_seconds={"a": 1, "b": 1}, workers=1, max_loaded=1, routers=2)
    fleet.submit("a", 2000)
    fleet.run(1, {})
    fleet.submit("b", 5)
    fleet.run(TURN_WAKES + MIN_FINISH_SECONDS + 2, {})
    assert [each.ticket.max_tokens for each in fleet.finished] == [5]
    fleet.run_until_idle(300)
    assert (fleet.unfinished, [name for _, name in fleet.wakes]) == (set(), ["b", "a"])


@pytest.mark.parametrize("seed", range(2))
def test_a_model_spreads_under_load_and_its_spare_copies_then_make_room_first(seed):
    fleet = VirtualFleet(seed, wake_seconds=dict.fromkeys("abcd", 1), workers=3, max_loaded=1, routers=3)
    fleet.run(60, {"b": 0.5})
    assert [name for _, name in fleet.wakes] == ["b"]
    fleet.run(60, {"b": 6, "c": 0.5})
    assert (fleet.num_awake("b"), fleet.num_awake("c")) == (2, 1)
    fleet.run(100, {"b": 0.5, "c": 0.2})
    before = len(fleet.wakes)
    fleet.run(60, {"b": 0.5, "c": 0.2, "d": 0.2})
    assert [name for _, name in fleet.wakes[before:]] == ["d"]


def test_two_overloaded_models_do_not_take_each_others_workers():
    fleet = VirtualFleet(0, wake_seconds={"a": 1, "b": 1}, workers=2, max_loaded=1, routers=2)
    fleet.run(60, {"a": 0.5, "b": 0.5})
    before = len(fleet.wakes)
    fleet.run(60, {"a": 5, "b": 5})
    assert len(fleet.wakes) == before


def test_batch_requests_wait_until_interactive_ones_have_left_a_place_alone():
    fleet = VirtualFleet(0, wake_seconds={"a": 1, "b": 1}, workers=1, max_loaded=1, routers=2)
    for _ in range(4):
        fleet.submit("a", 5)
        fleet.submit("b", 5, is_batch=True)
        fleet.run(QUIET_SECONDS - 1, {})
    assert (fleet.wakes, len(fleet.unfinished)) == ([], 4)
    fleet.run(6, {})
    assert ([name for _, name in fleet.wakes], fleet.unfinished) == (["b"], set())


def test_batch_work_gives_its_place_up_at_once_and_resumes_later():
    fleet = VirtualFleet(0, wake_seconds={"a": 3, "b": 3}, workers=1, max_loaded=1, routers=1)
    fleet.submit("a", 100, is_batch=True)
    fleet.run(1, {})
    request = fleet.submit("b", 5)
    fleet.run_until_idle(100)
    assert request.first_token - request.arrived < 3.5
    assert ([name for _, name in fleet.wakes], fleet.unfinished) == (["b", "a"], set())


@pytest.mark.parametrize(("workers", "max_loaded"), [(2, 1), (1, 2)])
def test_two_batch_models_take_turns_in_the_place_that_an_interactive_one_leaves(workers, max_loaded):
    fleet = VirtualFleet(0, wake_seconds=dict.fromkeys("abc", 1), workers=workers, max_loaded=max_loaded, routers=2)
    fleet.run(10, {"a": 0.5})
    fleet.run(100, {"a": 0.5, "b": 1, "c": 1}, batch="bc")
    assert {name for _, name in fleet.wakes} == {"b", "c"}
    assert len(fleet.wakes) < 100 / (1 + TURN_WAKES)
    assert max(each.first_token - each.arrived for each in fleet.finished if not each.ticket.is_batch) < 1
    fleet.run_until_idle(300)
    assert not fleet.unfinished


def test_an_overloaded_model_takes_a_second_worker_from_batch_work():
    fleet = VirtualFleet(0, wake_seconds={"a": 1, "b": 1}, workers=2, max_loaded=1, routers=2)
    fleet.submit("b", 5000, is_batch=True)
    fleet.run(10, {"a": 0.5})
    assert (fleet.num_awake("a"), fleet.num_awake("b")) == (1, 1)
    fleet.run(20, {"a": 6})
    assert fleet.num_awake("a") == 2


def test_a_wake_counts_towards_the_wait_but_never_keeps_out_the_first_requests():
    bench = Bench(max_queue_seconds=30)
    residency = Residency(ModelState.ASLEEP, wake_seconds=40, wait_seconds=40)
    bench.balancer.placement.copies[bench.views[0]] = Copy(residency=residency, ask_to_wake=None, set_spare=None)
    sent, queued = bench.submit(), bench.submit()
    assert (bench.view_of(sent), bench.view_of(queued)) == (bench.views[0], None)
    with pytest.raises(RefusalError, match="would wait about 4"):
        bench.submit()
    bench.balancer.placement.copies[bench.views[0]].residency = Residency(ModelState.AWAKE, wake_seconds=40)
    bench.submit()
