"""Tests the plans for a draft model that the target's runner runs, while the host plans on unverified drafts."""

import random

import pytest

from tests.support.engines import random_tokens, run, sequence
from tests.support.fakes import FakeRunner, fake_engine, hashed_token, solo_tokens
from tests.support.lookups import LookingUp
from trunkline_worker.core.cache.kv_cache import KVCache
from trunkline_worker.core.speculative.drafters import DeviceDrafter
from trunkline_worker.core.speculative.speculation import Speculator, StepTimes

PAGE = 4


class Drafting(LookingUp):
    """Its draft model keeps token ids as KV, and checks every context that it reads back through its pages."""

    def __init__(self, is_right):
        super().__init__(FakeRunner(PAGE, depth=2))
        self.num_passes = 0
        self._is_right, self._sequences, self._pages, self._slots = is_right, {}, {}, {}

    def launch(self, plan):
        self._sequences |= {new.row: new for new in plan.new_sequences}
        self._draft_chunks = {plan.chunks[index].row: chunk for index, chunk in plan.draft_chunks}
        super().launch(plan)

    def _complete(self, chunk):
        moved, tokens = super()._complete(chunk), self._tokens[chunk.row][:]
        if (own := self._draft_chunks.get(chunk.row)) is None:
            assert not chunk.num_drafts
            return moved
        assert own.samples == bool(chunk.num_drafts)
        pages = self._pages[own.row] = own.pages or self._pages[own.row]
        start, end = (each - chunk.start + moved.start for each in (own.start, own.end))
        for _ in range(max(1, chunk.num_drafts)):
            self._slots |= {(pages[at // PAGE], at % PAGE): tokens[at] for at in range(start, end)}
            assert [self._slots[pages[at // PAGE], at % PAGE] for at in range(end)] == tokens[:end]
            tokens[end:] = [hashed_token(tokens[:end], self._sequences[chunk.row]) if self._is_right() else 2]
            start, end, self.num_passes = end, end + 1, self.num_passes + 1
        return moved._replace(tail_token_ids=tuple(tokens[len(tokens) - chunk.num_drafts :]))


def engine_with(is_right, times, *, num_pages=256, draft_pages=256, budget=64, draft_length=1024):
    engine = fake_engine(Drafting(is_right), num_pages=num_pages, max_num_seqs=4, budget=budget)
    drafter = DeviceDrafter(
        runner=None,
        cache=KVCache(draft_pages, PAGE),
        step_times=StepTimes((1, 8), (0.05, 0.06)),
        max_num_seqs=3,
        max_num_batched_tokens=budget,
        max_model_len=min(draft_length, draft_pages * PAGE),
        vocab_size=320,
    )
    engine.scheduler.speculator = Speculator(drafter, times, context_weight=0, runner_looks_up=True)
    return engine, drafter.cache


def test_the_draft_model_always_reads_the_true_context_when_pages_rows_and_budget_are_short():
    num_accepted = num_preemptions = 0
    for seed in range(150):
        rng = random.Random(seed)
        sizes = {"num_pages": rng.randint(14, 40), "draft_pages": rng.randint(4, 40), "budget": rng.randint(2, 24)}
        engine, cache = engine_with(lambda rng=rng: rng.random() < 0.8, StepTimes((1, 2), (1, 1.01)), **sizes)
        requests = [
            sequence(random_tokens(rng.randint(1, 20), rng.randrange(2)), rng.randint(1, 30), range(0, 320, 40))
            for _ in range(6)
        ]
        expected = [solo_tokens(each) for each in requests]
        found = run(engine, *requests, arrivals=[rng.randrange(20) for _ in requests])
        assert [each.token_ids for each in found] == expected
        assert cache.num_available == cache.num_pages
        num_accepted += engine.scheduler.totals.accepted_draft_tokens
        num_preemptions += engine.scheduler.totals.preemptions
    assert (num_accepted > 1000, num_preemptions > 10) == (True, True)


def test_pauses_cancellations_and_the_end_of_the_draft_models_context_with_drafts_in_flight():
    num_interrupted = 0
    for seed in range(100):
        rng = random.Random(seed)
        sizes = {"draft_pages": 16, "budget": rng.randint(4, 24), "draft_length": rng.randint(8, 40)}
        engine, cache = engine_with(lambda rng=rng: rng.random() < 0.8, StepTimes((1, 2), (1, 1.01)), **sizes)
        requests = [sequence(random_tokens(rng.randint(1, 20)), rng.randint(1, 30)) for _ in range(6)]
        expected, interrupted = [solo_tokens(each) for each in requests], []

        def interrupt(_step, scheduler=engine.scheduler, rng=rng, interrupted=interrupted):
            for id in [id for id, each in scheduler.running.items() if each.num_unverified and rng.random() < 0.2]:
                rng.choice([scheduler.pause, scheduler.pause, scheduler.cancel])(id)
                scheduler.resume(id)
                interrupted.append(id)

        for request, found, tokens in zip(
            requests, run(engine, *requests, before_step=interrupt), expected, strict=True
        ):
            is_cancelled = found.finish is None and request.id in interrupted
            assert found.token_ids == (tokens[: len(found.token_ids)] if is_cancelled else tokens)
        assert cache.num_available == cache.num_pages
        ends = [
            own.end + max(0, plan.chunks[at].num_drafts - 1)
            for plan in engine.runner.plans
            for at, own in plan.draft_chunks
        ]
        assert max(ends, default=0) <= sizes["draft_length"]
        num_interrupted += len(interrupted)
    assert num_interrupted > 100


@pytest.mark.parametrize(("is_right", "max_seconds_per_token"), [(True, 0.3), (False, 1.05)])
def test_the_verdicts_alone_decide_how_much_is_drafted(is_right, max_seconds_per_token):
    times = StepTimes((1, 8, 16), (1.0, 1.1, 2.2))
    engine, _ = engine_with(lambda: is_right, times)
    run(engine, sequence(random_tokens(30), 300))
    seconds = sum(times(1 + plan.chunks[0].num_drafts) for plan in engine.runner.plans)
    assert seconds + 0.05 * engine.runner.num_passes <= max_seconds_per_token * 300
