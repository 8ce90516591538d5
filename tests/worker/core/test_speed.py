"""Tests the fit of step times on a virtual clock."""

import random

import pytest

from tests.support.fakes import FakeRunner, fake_engine
from trunkline_protos.load import Speeds, Work
from trunkline_worker.core.engine import work_of
from trunkline_worker.core.speed import calibrate

TRUE = Speeds(step_seconds=4e-3, token_seconds=3e-4, context_token_seconds=1e-6, attention_pair_seconds=2e-7)
PROBES = [
    Work(steps=1, tokens=1, context_tokens=200, attention_pairs=200),
    Work(steps=1, tokens=30, context_tokens=9000, attention_pairs=9000),
    Work(steps=1, tokens=512, context_tokens=1000, attention_pairs=380_000),
]


class TimedRunner(FakeRunner):
    now = 0.0

    def launch(self, plan):
        self.now += TRUE.seconds(work_of(plan))
        super().launch(plan)


@pytest.fixture
def meter():
    runner = TimedRunner(16)
    engine = fake_engine(runner, budget=512)
    meter = calibrate(engine, 2048, lambda: runner.now)
    assert (engine.scheduler.cache.tree.changes.num_stored, engine.scheduler.totals.prompt_tokens) == (0, 0)
    return meter


def errors(meter, factor=1):
    return [meter.speeds.seconds(work) / (factor * TRUE.seconds(work)) for work in PROBES]


def test_calibration_predicts_steps_that_it_never_ran(meter):
    assert errors(meter) == pytest.approx([1] * 3, abs=0.2)


@pytest.mark.parametrize(
    ("stalled", "prompts"),
    [(None, (1, 1, 16, 16, 64, 64, 256)), (16, (1, 1, 16, 16)), (256, (1, 1, 16, 16, 64, 64, 256, 256))],
)
def test_calibration_repeats_a_long_prompt_only_after_a_stall(stalled, prompts):
    class SlowRunner(FakeRunner):
        now, prompts = 0.0, ()

        def launch(self, plan):
            self.now += work_of(plan).tokens / 1000
            for each in plan.new_sequences:
                self.now += 0.3 * (each.num_prompt_tokens == stalled and stalled not in self.prompts)
                self.prompts += (each.num_prompt_tokens,)
            super().launch(plan)

    runner = SlowRunner(16)
    meter = calibrate(fake_engine(runner, budget=512), 2048, lambda: runner.now)
    assert runner.prompts == prompts
    assert meter.speeds.token_seconds == pytest.approx(0.001, rel=0.1)


def test_speeds_follow_a_machine_that_slows_down_through_noise_and_a_suspension(meter):
    rng = random.Random(0)
    for step in range(4000):
        work = rng.choice(PROBES)
        meter.observe(work, 600 if step == 3900 else 2 * TRUE.seconds(work) * rng.uniform(0.7, 1.3))
    assert errors(meter, 2) == pytest.approx([1] * 3, abs=0.1)
    assert min(meter.speeds) >= 0
