"""One simulated worker, against queueing theory and against itself without shortcuts."""

from dataclasses import replace

import pytest

from trunkline_loadtest.simulator.arrivals import simulate
from trunkline_loadtest.simulator.replica import Lengths, Replica
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig


@pytest.fixture(autouse=True)
def whole_runs(monkeypatch):
    """Runs can be compared only if neither is cut short."""
    monkeypatch.setattr("trunkline_loadtest.simulator.arrivals._MEAN_REQUEST_COST", 10**9)


def step_seconds(tokens, sampled, kv_tokens, pairs):
    return max(0.01, tokens * 1e-4) + kv_tokens * 1e-6


def replica(stages=1, **changes):
    limits = SchedulerConfig(max_num_seqs=16, max_num_batched_tokens=512, num_stages=stages)
    usual = Replica(step_seconds=step_seconds, limits=limits, lengths=Lengths(400, 100), steps_in_flight=stages)
    return replace(usual, **changes)


def test_one_slot_and_a_fixed_time_make_an_m_d_1_queue():
    limits = SchedulerConfig(max_num_seqs=1, max_num_batched_tokens=8)
    service = simulate(Replica(step_seconds=lambda *_: 1, limits=limits, lengths=Lengths(3, 1)), 0.5, 4000)
    # By Erlang's formula, 95% of the waits at half load are under 2.05 service times.
    assert service.first_token_p95 == pytest.approx(1 + 2.05, rel=0.08)
    assert service.busy_share == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize("worker", [replica(), replica(steps_in_flight=2), replica(stages=2), replica(itl_p95=0.03)])
def test_jumping_over_decode_steps_changes_little(worker):
    quick, full = (simulate(worker, 0.5 * worker.max_rate, 100, is_exact=each) for each in (False, True))
    assert (quick.mean_running, quick.busy_share) == pytest.approx((full.mean_running, full.busy_share), rel=0.05)
    assert quick.first_token_p95 == pytest.approx(full.first_token_p95, rel=0.1)
    assert quick.inter_token_p95 == pytest.approx(full.inter_token_p95, rel=0.2)


@pytest.mark.parametrize("worker", [replica(), replica(stages=2), replica(lengths=Lengths(2000, 4), itl_p95=0.03)])
def test_the_rate_at_saturation_is_how_fast_the_scheduler_clears_a_backlog(worker):
    service = simulate(worker, 1e6, 200, is_exact=True)
    assert 0.95 * 200 / service.first_token_p95 == pytest.approx(worker.max_rate, rel=0.1)


def test_shortening_long_requests_changes_little():
    worker = replica(lengths=Lengths(30000, 40), steps_in_flight=2)
    quick, full = (simulate(worker, 0.3 * worker.max_rate, 30, is_exact=each) for each in (False, True))
    assert quick.inter_token_p95 == pytest.approx(full.inter_token_p95, rel=0.15)
    assert quick.first_token_p95 == pytest.approx(full.first_token_p95, rel=0.15)


def test_pacing_trades_ttft_for_inter_token_latency():
    free, paced = (simulate(replica(lengths=Lengths(1000, 30), itl_p95=each), 3, 200) for each in (None, 0.03))
    assert paced.inter_token_p95 < 0.033 < 0.045 < free.inter_token_p95
    assert paced.first_token_p95 > free.first_token_p95
