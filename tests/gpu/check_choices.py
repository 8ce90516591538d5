"""The card's choice among candidates: from made-up ones with a made-up clock, up to a worker's start."""

import io
import json
import logging
import os
import pickle
import re
from dataclasses import dataclass, replace
from itertools import count

import pytest
import torch

from tests.support import CACHE_DIR
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import run, sequence
from tests.support.stand_in.gpu import StandInGpu, driver_of
from tests.support.stand_in.serving import load_on
from trunkline_kernels.cases.common import MismatchError
from trunkline_kernels.cuda.choices import Candidate, NoCandidateError, Result, Trial
from trunkline_kernels.cuda.choosing import timing
from trunkline_kernels.cuda.launcher import Launcher
from trunkline_kernels.cuda.matmul.trials import MatrixShape
from trunkline_kernels.cuda.products.calls import LinearProblem
from trunkline_kernels.cuda.products.expert_candidates import ExpertsProblem
from trunkline_kernels.quantized import Code
from trunkline_worker.config import StartupError
from trunkline_worker.parallel.group import _Reader
from trunkline_worker.startup.device import contests, kernel_choices, self_check
from trunkline_worker.startup.device.contests import find_results, share_results

pytestmark = pytest.mark.xdist_group("products")

ELAPSED = [0.0]
COSTS = {
    "steep": lambda size: size,
    "flat": lambda size: 20,
    "wrong": lambda size: 0,
    "crash": lambda size: os._exit(3),
}
SHAPE = {
    "dtype": torch.bfloat16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_hidden_layers": 1,
}


def clock():
    return ELAPSED[0]


@dataclass(frozen=True)
class Toy:
    names: tuple[str, ...]
    operation, shape, sizes = "toy", "1x1", (1, 8, 64)

    def candidates(self, launcher):
        def make(name):
            def spend(size):
                ELAPSED[0] += COSTS[name](size)

            return Candidate(name=name, run=spend, is_invariant=name in ("flat", "wrong"), can_capture=False)

        return [make(name) for name in self.names]

    def trial(self, launcher, size):
        def check(candidate):
            if candidate.name == "wrong" and size > 1:
                raise MismatchError("it is wrong")

        return Trial((size,), check)


@pytest.fixture
def no_child(monkeypatch):
    monkeypatch.setattr(contests, "iterate_isolated", lambda work, _seconds: work())


def settled(problem, folder, batch_invariant=False):
    launcher = Launcher(gpu := StandInGpu(), torch.bfloat16, folder, batch_invariant=batch_invariant)
    launcher.choices.pick(problem, 1)
    results = find_results(replace(driver_of(gpu), clock=clock), launcher, folder)["toy 1x1"]
    launcher.choices.settle(problem, results)
    return launcher.choices, results


def test_the_fastest_right_candidate_wins_each_size_and_a_crash_costs_only_itself(tmp_path):
    choices, results = settled(problem := Toy(("wrong", "crash", "flat", "steep")), tmp_path)
    assert choices.describe(problem) == "toy 1x1: steep up to 8, then flat"
    assert [choices.pick(problem, size).name for size in (2, 8, 9, 5000)] == ["steep", "steep", "flat", "flat"]
    assert (results["wrong"].fault, results["crash"].fault) == (
        "at size 8, it is wrong",
        "its check crashed with exit status 3",
    )
    (path,) = tmp_path.glob("*/choices-*.json")
    stored = json.loads(path.read_text())
    assert (stored["version"], set(stored["results"])) == (1, {"wrong", "flat", "steep"})
    choices.freeze()
    with pytest.raises(RuntimeError, match="frozen"):
        choices.settle(problem, {})


@pytest.mark.parametrize(
    "damage", [None, "", "[]", '{"version": 2}', '{"version": 1, "results": {"flat": {"fault": "", "seconds": [1]}}}']
)
def test_times_are_stored_and_damaged_ones_are_taken_again(tmp_path, no_child, damage):
    _, first = settled(problem := Toy(("flat", "steep")), tmp_path)
    if damage is not None:
        next(tmp_path.glob("*/choices-*.json")).write_text(damage)
    before = clock()
    assert (settled(problem, tmp_path)[1], clock() > before) == (first, damage is not None)


def test_invariant_mode_takes_the_first_invariant_candidate_or_none(tmp_path, no_child):
    choices, results = settled(problem := Toy(("steep", "flat", "wrong")), tmp_path, batch_invariant=True)
    assert (choices.describe(problem), results) == ("toy 1x1: flat", {"flat": Result(seconds=[])})
    choices, _ = settled(problem := Toy(("wrong", "flat")), tmp_path, batch_invariant=True)
    with pytest.raises(NoCandidateError, match="toy 1x1 has no working batch-invariant kernel; wrong: at size 8"):
        choices.describe(problem)


def test_ranks_take_the_first_ones_times_and_anyones_faults():
    ranks = [{"a": Result(seconds=[1]), "b": Result(seconds=[2])}, {"a": Result(fault="no"), "b": Result(seconds=[3])}]
    sent = []
    for own in ranks:
        share_results({"p": own}, lambda rows: sent.append(_Reader(io.BytesIO(pickle.dumps(rows))).load()) or [])
    assert share_results({}, lambda _: sent) == {"p": {"a": Result(fault="no"), "b": Result(seconds=[2])}}


@pytest.mark.parametrize(
    "problem",
    [
        *(
            LinearProblem(MatrixShape(code, group, 16, 64, True))
            for code, group in ((None, 0), (Code.UINT4, 32), (Code.FP8, 0), (Code.FP4, 16), (Code.FP4, 32))
        ),
        ExpertsProblem(3, 2, MatrixShape(None, 0, 32, 64, False), MatrixShape(None, 0, 64, 16, False), 16),
    ],
    ids=lambda problem: problem.shape,
)
def test_every_product_passes_its_trial_and_one_that_does_nothing_fails(problem, monkeypatch):
    monkeypatch.setattr(type(problem), "sizes", (3,))
    monkeypatch.setattr(timing, "_RUNS", 1)
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    launcher = Launcher(StandInGpu(), torch.bfloat16, CACHE_DIR / "kernels")
    timer, candidates = timing.Timer(launcher, count().__next__), problem.candidates(launcher)
    # The stand-in's capture runs torch's operations at once, and here they would index with unwritten memory.
    candidates = [replace(each, can_capture=each.name != "grouped_mm") for each in candidates]
    assert [timer.measure(problem, each) for each in candidates] == [Result(seconds=[1])] * len(candidates)
    assert "times what is allowed" in timer.measure(problem, Candidate(name="idle", run=lambda *_: None)).fault


@pytest.fixture
def small_start(tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 16}

    def start(gpu, shape=None, **options):
        return load_on(gpu, make_checkpoint(tmp_path, **SHAPE | (shape or {})), **limits, **options)

    return start


def test_a_worker_serves_with_its_choices_and_shows_them(small_start, monkeypatch, caplog):
    def results(_driver, launcher, _folder):
        times = {"numba": Result(seconds=[1] * 9), "cublas": Result(seconds=[2] * 2 + [0.5] * 7)}
        return {
            f"{each.operation} {each.shape}": times for each in launcher.choices.problems if each.operation == "linear"
        }

    monkeypatch.setattr(contests, "find_results", results)
    with caplog.at_level(logging.INFO, kernel_choices.__name__):
        model = small_start(gpu := StandInGpu())
    lines = [line for line in model.kernel_choices if line.startswith("linear 16-bit ")]
    assert len(lines) >= 4
    assert all(line.endswith(": numba up to 8, then cublas") and line in caplog.text for line in lines)
    gpu.counts.clear()
    run(model.engine, sequence([5, 6], 1))
    assert gpu.counts["linear"] == 5  # A layer's four products, and the LM head.


def test_an_operation_whose_kernels_all_fail_in_the_models_shape_runs_on_torch(small_start, monkeypatch):
    def results(_driver, launcher, _folder):
        problem = launcher.choices.problems[0]
        faults = {each.name: Result(fault="it is wrong") for each in launcher.choices.allowed(problem)}
        return {f"{problem.operation} {problem.shape}": faults}

    monkeypatch.setattr(contests, "find_results", results)
    model = small_start(gpu := StandInGpu())
    assert re.fullmatch(r"linear: linear 16-bit \S+ has no working kernel; numba: it is wrong.*", model.kernel_fallback)
    gpu.counts.clear()
    run(model.engine, sequence([5, 6], 1))
    assert (model.kernel_choices, gpu.counts["decode"]) == ((), 1)


def test_invariant_mode_refuses_by_name_a_product_that_it_cannot_keep(small_start):
    with pytest.raises(StartupError, match=r"--batch-invariant: linear 16-bit \d+x84 has no working batch-invariant"):
        small_start(StandInGpu(), {"intermediate_size": 84}, batch_invariant=True)
