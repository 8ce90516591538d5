"""The cache tiers under the real scheduler, with a fake runner whose tokens depend on every page that it reads."""

import math
import random

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule

from tests.support.engines import Outcome, random_tokens, run, sequence
from tests.support.fakes import FakeRunner, HybridRunner, solo_tokens
from tests.support.tiers import FakeCopier, tiered_engine
from tests.worker.core import test_state_machine as machines
from trunkline_protos.cache_shape import PLAIN, CacheShape
from trunkline_protos.cache_tiers import DISK, HOST
from trunkline_protos.load import Speeds

SHAPES = [PLAIN, CacheShape(0, 0, 3), CacheShape(2, 3, 0), CacheShape(2, 2, 2)]


class WithTiers:
    """Adds tiers to a machine that cancels, pauses and preempts, and a disk that hangs, fills up and is damaged."""

    def make_engine(self, runner, pages, rows, budget):
        self.rng = rng = random.Random(repr((pages, rows, budget, runner.depth, runner.shape)))
        self.copier = FakeCopier(self.runner, pace=rng.choice([0.3, 0.6, 1]), seed=pages)
        host, disk = rng.choice([(500, 0), (24, 0), (500, 999), (12, 999), (24, 999)])
        is_buffer = bool(disk) and rng.random() < 0.5
        return tiered_engine(runner, self.copier, pages, rows, budget, host=host, disk=disk, is_host_a_buffer=is_buffer)

    @rule(steps=st.integers(0, 4), action=st.sampled_from([None, None, "cancel", "pause"]))
    def evict_and_ask_again(self, steps, action):
        """Random prompts alone seldom come back after their eviction."""
        length = min(self.cache.max_length, 40) - 2
        earlier = [*max(self.rng.choices(self.history, k=3), key=len), 3][:length]
        for prompt in (self.rng.choices((3, 4), k=length), earlier) if length > 0 else ():
            self.step(10)
            new = sequence(prompt, 2)
            self.live[new.id] = new, Outcome(), solo_tokens(new, machines.few_tokens)
            self.history.append(new.token_ids)
            self.scheduler.add(new)
        self.step(steps)
        if action and length > 0 and new.id in self.live:
            getattr(self.scheduler, action)(new.id)
            if action == "cancel":
                del self.live[new.id]

    @rule(fault=st.sampled_from(["is_hung", "is_full", "evict", "damage"]))
    def disturb_the_disk(self, fault):
        disk = self.copier.disk
        for key in self.rng.sample(sorted(disk), len(disk) // 4) if fault in ("evict", "damage") else ():
            disk[key] = None
            if fault == "evict":
                del disk[key]
        if fault.startswith("is_"):
            setattr(self.copier, fault, not getattr(self.copier, fault))

    def cached_keys(self):
        store = self.cache.store
        on_host = {key + HOST for key in store.host.entries if store.host.has(key)}
        return super().cached_keys() | on_host | {key + DISK for key in store.on_disk}

    def tables(self):
        return super().tables() + [each.table for each in self.cache.loads]

    def other_pages(self):
        targets = [item for each in self.cache.loads for item in each.load.targets.items()]
        return super().other_pages() + [page for key, pages in targets if len(key) > 16 for page in pages]

    @invariant()
    def slots_are_conserved(self):
        host = self.cache.store.host
        slots = [slot for entry in host.entries.values() for slot in entry.slots]
        pinned = sum(len(entry.slots) for entry in host.entries.values() if entry.num_pins)
        assert len(set(slots)) == len(slots) == host.num_used
        assert host.num_available == host.num_slots - pinned

    def teardown(self):
        """Every request ends even if the disk stays hung, and then no slot stays pinned."""
        if not hasattr(self, "live"):
            return
        for sequence_id in self.live:
            self.scheduler.resume(sequence_id)
        for _ in range(200 * len(self.live) + 200):
            if self.engine.has_work:
                self.step(1)
        super().teardown()
        self.copier.is_hung, self.copier.pace = False, 1
        self.step(3)
        assert self.cache.store.host.num_available == self.cache.store.host.num_slots


class TieredMachine(WithTiers, machines.EngineMachine):
    pass


class TieredHybridMachine(WithTiers, machines.HybridMachine):
    pass


TestTieredMachine, TestTieredHybridMachine = TieredMachine.TestCase, TieredHybridMachine.TestCase
TestTieredMachine.settings = TestTieredHybridMachine.settings = settings(
    max_examples=60, stateful_step_count=25, phases=[Phase.generate]
)


def start(shape=PLAIN, disk=None, pages=40, **sizes):
    runner = HybridRunner(4, shape)
    copier, sizes["disk"] = FakeCopier(runner, disk), 0 if disk is None else 9999
    return tiered_engine(runner, copier, pages * shape.width, 4, 32, **sizes), copier


def ask(engine, seed, **fields):
    """Returns the cached tokens of a prompt of 101, after checking its answer."""
    request = sequence(random_tokens(101, seed), 2)
    for name, value in fields.items():
        setattr(request, name, value)
    (outcome,) = run(engine, request)
    assert outcome.token_ids == solo_tokens(request)
    return outcome.cached


def written_disk(shape=PLAIN):
    engine, _ = start(shape, disk := {})
    ask(engine, 0)
    engine.scheduler.cache.shut_down()
    return disk


@pytest.mark.parametrize("shape", SHAPES)
def test_evicted_prefixes_come_back_from_host_memory(shape):
    engine, _ = start(shape)
    assert [ask(engine, seed) for seed in [*range(8)] * 2] == [0] * 8 + [100] * 8
    assert engine.scheduler.totals.tiers.hit_tokens >= 400


@pytest.mark.parametrize("shape", SHAPES)
def test_a_new_worker_loads_a_prefix_that_is_larger_than_its_host_buffer(shape):
    engine, _ = start(shape, written_disk(shape), host=12, is_host_a_buffer=True)
    assert ask(engine, 0, root_hash=b"another tenant") == 0
    assert ask(engine, 0) == 100
    assert engine.scheduler.totals.tiers.hit_tokens == 100


def test_sequences_with_one_prefix_share_its_load_while_others_run():
    engine, copier = start(disk=written_disk())
    copier.is_hung, other = True, sequence(random_tokens(9, 1), 6)
    requests = [sequence(random_tokens(101), 2, seed=seed) for seed in range(3)]

    def end_the_hang(step):
        copier.is_hung = len(other.token_ids) < other.max_length

    assert [each.cached for each in run(engine, *requests, other, before_step=end_the_hang)] == [100, 100, 100, 0]
    assert engine.scheduler.totals.tiers.disk.loaded == 25


def test_a_disk_that_is_slower_than_prefill_is_skipped_and_tried_again_later():
    engine, copier = start(disk={}, host=30, is_host_a_buffer=True)
    engine.scheduler.cache.speeds, copier.page_seconds["read"] = Speeds(token_seconds=0.001), 0.005  # 4 ms a page.
    for seed in range(8):
        ask(engine, seed)
    assert ask(engine, 0) == 100  # This measures it.
    assert (ask(engine, 1), engine.scheduler.totals.tiers.misses["slower"]) == (0, 1)
    copier.now += 600
    assert ask(engine, 2) == 100


def test_a_hung_disk_delays_one_request_and_is_used_again_when_it_answers():
    engine, copier = start(disk=written_disk())
    copier.is_hung, totals = True, engine.scheduler.totals.tiers
    assert (ask(engine, 0), totals.misses["timeout"], totals.is_disk_stalled) == (0, 1, True)
    assert engine.scheduler.load().disk_page_seconds == math.inf
    assert ([ask(engine, seed) for seed in (1, 2, 0)], totals.misses["timeout"]) == ([0, 0, 0], 1)
    copier.is_hung = False
    assert ([ask(engine, seed) for seed in (3, 4, 0)], totals.is_disk_stalled) == ([0, 0, 100], False)


def test_a_damaged_entry_ends_the_hit_and_is_written_again():
    disk = written_disk()
    disk[sequence(random_tokens(101), 1).hashes(4)[10]] = None
    engine, _ = start(disk=disk)
    assert (ask(engine, 0), engine.scheduler.totals.tiers.misses["unreadable"]) == (40, 1)
    assert ask(start(disk=disk)[0], 0) == 100


@pytest.mark.parametrize(("shape", "cached"), [(PLAIN, 140), *((shape, 128) for shape in SHAPES[1:])])
def test_a_stream_that_moves_loads_most_of_its_answer(shape, cached):
    (killed, _), stream = start(shape, disk := {}, 60), sequence(random_tokens(21), 135)
    killed.scheduler.add(stream)
    while len(stream.token_ids) < 144:
        killed.step()
    moved = sequence(list(stream.token_ids), 2)
    (outcome,) = run(start(shape, disk, 60)[0], moved)
    assert (outcome.cached, outcome.token_ids) == (cached, solo_tokens(moved))


def test_a_preempted_sequence_loads_its_pages_instead_of_computing_them():
    runner = FakeRunner(4)
    engine = tiered_engine(runner, FakeCopier(runner), 40, 4, 32)
    requests = [sequence(random_tokens(60, seed), 90) for seed in range(2)]
    assert [each.token_ids for each in run(engine, *requests)] == list(map(solo_tokens, requests))
    totals = engine.scheduler.totals
    assert totals.recomputed_tokens <= 4 * totals.preemptions > 0
