"""Tests `--itl-p95` on a virtual clock, with steps that are faster or slower than the fitted speeds predict."""

import random

import numpy as np
import pytest

from tests.support.engines import random_tokens, sequence
from tests.support.fakes import FakeRunner, fake_engine, instant
from trunkline_protos.load import Speeds
from trunkline_worker.core.scheduling.pacing import PrefillLimiter

SPEEDS = Speeds(step_seconds=0.008, token_seconds=0.0005, context_token_seconds=1e-6, attention_pair_seconds=2e-7)


@pytest.mark.parametrize("error", [0.8, 1.4])
@pytest.mark.parametrize("target", [0.05, 0.15])
def test_p95_inter_token_latency_meets_the_target_during_long_prefills(target, error):
    engine, rng, gaps = fake_engine(FakeRunner(16, instant), num_pages=4096, budget=512), random.Random(0), []
    engine.scheduler.prefill_limiter = PrefillLimiter(target)
    for seed in range(4):
        engine.scheduler.add(sequence(random_tokens(20, seed), 600))
    for step in range(600):
        if len(engine.scheduler.running) <= 4:
            engine.scheduler.add(sequence(random_tokens(2000, 10 + step), 1))
        report = engine.step()
        gaps.append(SPEEDS.seconds(report.work) * error * rng.uniform(0.9, 1.1))
        engine.observe(report, gaps[-1], SPEEDS)
    assert 0.8 * target < np.percentile(gaps, 95) < 1.1 * target
