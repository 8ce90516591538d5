"""A slow grammar delays only its own request. The matchers are real, and the tests decide how long a mask takes."""

import asyncio
import itertools
import re
import threading
from types import SimpleNamespace

import pytest

from tests.support.cluster import read_metrics, until
from trunkline import TrunklineError
from trunkline_router.grammar import checker
from trunkline_worker.service.structured_output import matchers

LETTERS = {"regex": "[a-z]{30}", "seed": 1}
DIGITS = {"regex": "[0-9]{30}", "seed": 1}


@pytest.fixture(autouse=True)
def _generous_grammar_timeout(monkeypatch):
    monkeypatch.setattr(checker, "MAX_CHECK_SECONDS", 120)


def charge_each_mask(monkeypatch, seconds):
    ticks = itertools.count(step=seconds)
    monkeypatch.setattr(matchers, "time", SimpleNamespace(thread_time=lambda: next(ticks)))


@pytest.fixture
def stuck(monkeypatch):
    """Holds the masks of every request with several choices until `release` is set."""
    state = SimpleNamespace(release=threading.Event(), num_masks=0)
    real = matchers.SequenceGrammar._compute_mask

    def compute(self, token_ids):
        if self.request.num_choices > 1:
            state.num_masks += 1
            state.release.wait()
        return real(self, token_ids)

    monkeypatch.setattr(matchers.SequenceGrammar, "_compute_mask", compute)
    yield state
    state.release.set()


async def test_a_stuck_mask_holds_up_no_other_request_and_changes_no_answer(cluster, stuck):
    client = await cluster.start()
    slow = asyncio.create_task(client.generate("a", n=4, **LETTERS))
    await until(lambda: stuck.num_masks)
    assert (await client.generate("a", max_tokens=50, ignore_eos=True)).usage.completion_tokens == 50
    assert re.fullmatch(DIGITS["regex"], (await client.generate("a", **DIGITS)).choices[0].text)
    assert (stuck.num_masks, slow.done()) == (1, False)
    assert (await read_metrics(cluster.worker.endpoint.http_address))["trunkline_late_grammar_masks_total"] >= 4
    stuck.release.set()
    assert (await slow).choices == (await client.generate("a", n=4, **LETTERS)).choices


async def test_an_engine_that_only_waits_for_a_mask_sleeps(cluster, stuck):
    client, engine = await cluster.start(), cluster.worker.service.engine
    slow = asyncio.create_task(client.generate("a", n=2, **LETTERS))
    await until(lambda: engine._awaits_masks)
    before = next(engine._steps)
    await asyncio.sleep(0.1)
    assert next(engine._steps) <= before + 2
    stuck.release.set()
    assert len((await slow).choices) == 2


async def test_the_masks_of_a_cancelled_request_are_not_computed(cluster, stuck):
    client = await cluster.start()
    slow = asyncio.create_task(client.generate("a", n=8, **LETTERS))
    await until(lambda: cluster.worker.service.totals.late_masks == 8 and stuck.num_masks)
    grammars = [
        each.sequence.grammar
        for each in cluster.worker.service.engine.loaded.result().engine.scheduler.running.values()
    ]
    slow.cancel()
    await until(cluster.is_idle)
    stuck.release.set()
    await until(lambda: not any(grammar.is_busy for grammar in grammars))
    assert stuck.num_masks == 1


@pytest.mark.parametrize("n", [1, 64])
async def test_more_choices_buy_no_more_time_for_masks(cluster, monkeypatch, stuck, n):
    stuck.release.set()
    client, charges = await cluster.start(max_num_seqs=64), []
    charge_each_mask(monkeypatch, 0.1)
    charge = matchers.RequestGrammar.charge_mask
    monkeypatch.setattr(matchers.RequestGrammar, "charge_mask", lambda *each: (charges.append(1), charge(*each)))
    with pytest.raises(TrunklineError, match=r"INVALID_ARGUMENT.*too slow"):
        await client.generate("a", n=n, **LETTERS)
    await until(cluster.is_idle)
    assert len(charges) == 11


async def test_slow_masks_within_the_allowance_and_fresh_matchers_change_no_answer(cluster, monkeypatch):
    client = await cluster.start()
    expected = (await client.generate("a", n=2, **LETTERS)).choices
    restart, restarts = matchers.SequenceGrammar._restart, []
    monkeypatch.setattr(matchers.SequenceGrammar, "_restart", lambda *each: (restarts.append(1), restart(*each)))
    monkeypatch.setattr(matchers, "_LEXER_SECONDS", 0.05)
    charge_each_mask(monkeypatch, 0.004)
    assert (await client.generate("a", n=2, **LETTERS)).choices == expected
    assert len(restarts) >= 8
    assert cluster.worker.service.totals.late_masks >= 10
