"""torch's flash attention as a candidate. Here a CPU kernel is behind each of its two calls."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.check_choices import SHAPE
from tests.gpu.check_operations import make_kernels
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import load, random_tokens, run, sequence
from tests.support.stand_in import flash
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on, logprobs_of
from trunkline_kernels.cases.common import MismatchError, Setup, make_batch
from trunkline_kernels.cases.contexts import ContextCase, pad_batch
from trunkline_kernels.cuda.attention import library as library_attention
from trunkline_kernels.cuda.attention import varlen
from trunkline_kernels.cuda.attention.library import GraphProblem, PrefillProblem
from trunkline_kernels.cuda.attention.varlen import Kinds
from trunkline_kernels.cuda.checks import compare
from trunkline_kernels.cuda.choices import Result
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.startup.device import contests, self_check

CASE = ContextCase(heads=2, kv_heads=1, head_dim=64, contexts=((40, 1, 0), (21, 260, 0), (3, 20, 0), (0, 513, 0)))
ONE_CHUNK = replace(CASE, contexts=((0, 256, 0),))
PROBLEM = PrefillProblem(2, 1, 64)
DECODES, CHUNKS = (GraphProblem(kind, 2, 1, 64) for kind in (Kinds.DECODES, Kinds.CHUNKS))


@pytest.fixture
def short_chunks(monkeypatch):
    """Lower the thresholds, so that the interpreter has little to do."""
    torch.set_num_threads(1)
    monkeypatch.setattr(varlen, "MIN_CHUNK", 8)
    monkeypatch.setattr(library_attention, "MIN_CHUNK", 8)
    monkeypatch.setattr(library_attention, "_DECODE_CONTEXT", 64)
    flash.calls.clear()


@pytest.fixture
def flash_lengths(monkeypatch):
    """The contexts that went to torch's kernel."""
    torch.set_num_threads(1)
    lengths, attend = [], library_attention._attend_with_flash
    monkeypatch.setattr(
        library_attention, "_attend_with_flash", lambda *arguments: (lengths.append(arguments[-1]), attend(*arguments))
    )
    return lengths


def kernels_with(flash_seconds):
    kernels = make_kernels(StandInGpu())
    kernels.launcher.choices.settle(PROBLEM, {"numba": Result(seconds=(2, 2)), "flash": Result(seconds=flash_seconds)})
    return kernels


@pytest.mark.parametrize(("flash_seconds", "expected"), [((1, 1), [281, 513]), ((3, 1), [513])])
def test_flash_takes_the_chunks_at_which_it_is_faster(flash_lengths, flash_seconds, expected):
    assert compare(kernels_with(flash_seconds), CASE) <= 0.5
    assert flash_lengths == expected


@pytest.mark.parametrize(
    ("change", "kv_dtype"), [({"window": 255}, None), ({"has_sinks": True}, None), ({}, torch.int8)], ids=str
)
def test_flash_is_not_given_what_it_cannot_do(flash_lengths, change, kv_dtype):
    assert compare(kernels_with((1, 1)), replace(ONE_CHUNK, **change), kv_dtype) <= 0.5
    assert flash_lengths == []


def test_a_graph_never_holds_the_call_that_needs_lengths_on_the_host(flash_lengths):
    kernels = kernels_with((1, 1))
    qkv, spec, batch, cache, out, *_ = PROBLEM.trial(kernels.launcher, 256).arguments
    kernels.kv_layer(1, 1, 64, torch.bfloat16)
    kernels.record(lambda: kernels.attend(qkv, spec, batch, cache, out))
    assert flash_lengths == []
    kernels.attend(qkv, spec, batch, cache, out)
    assert flash_lengths == [512]


def test_flash_does_not_hide_a_fault_in_our_kernel_which_still_takes_the_short_chunks():
    choices = kernels_with((1, 1)).launcher.choices
    choices.settle(PROBLEM, {"numba": Result(seconds=(2, 2)), "flash": Result(fault="it is wrong")})
    assert choices.failed_operations() == {}
    choices.settle(PROBLEM, {"numba": Result(fault="it is wrong"), "flash": Result(seconds=(1, 1))})
    assert choices.failed_operations() == {"attend": "attend prefill 2/1x64 has no working kernel; numba: it is wrong"}


@pytest.mark.parametrize(("flash_seconds", "expected"), [((1, 3), 1), ((3, 3), 0)])
def test_flash_is_imported_at_start_up_if_it_wins(monkeypatch, flash_seconds, expected):
    loads = []
    monkeypatch.setattr(library_attention, "_causal_mask", lambda *_: loads.append(True))
    kernels_with(flash_seconds).launcher.choices.freeze()
    assert len(loads) == expected


def test_a_long_contexts_mask_takes_no_memory():
    assert library_attention._causal_mask(8192, 32768).untyped_storage().nbytes() == 0


@pytest.mark.parametrize(("problem", "size"), [(PROBLEM, 40), (DECODES, 2), (CHUNKS, 8)])
def test_the_trial_passes_both_candidates_and_no_wrong_output(short_chunks, problem, size):
    launcher = make_kernels(StandInGpu()).launcher
    for candidate in problem.candidates(launcher):
        trial = problem.trial(launcher, size)
        candidate.run(*trial.arguments)
        trial.check(candidate)
        trial.arguments[4][1] *= 1.1
        with pytest.raises(MismatchError):
            trial.check(candidate)
        assert len(flash.calls) == (candidate.name == "flash" and problem is not PROBLEM)


def flash_wins(problem):
    return {name: Result(seconds=[seconds] * len(problem.sizes)) for name, seconds in (("numba", 2), ("flash", 1))}


def replay_in_one_graph(steps, winners, **options):
    """Each step is its sequences' (cached, new) tokens. Returns the contexts that torch's kernel read in each."""
    case = replace(CASE, contexts=((159, 1, 0),) * 5, **options)
    kernels, reference = make_kernels(StandInGpu()), TorchKernels(torch.device("cpu"), torch.float32)
    for problem in winners:
        kernels.launcher.choices.settle(problem, flash_wins(problem))
    setup = Setup(kernels, torch.bfloat16)
    spec, (table, num_pages), lengths = case.spec(setup), case.page_table(setup), []
    cache, qkv = case._full_cache(setup, num_pages), setup.activations(setup.normal(24, spec.qkv_size))
    out, expected = qkv.new_empty(24, spec.output_size), torch.empty(24, spec.output_size)

    def batch_of(contexts):
        batch = make_batch(setup, [(row, at, at + size) for row, (at, size) in enumerate(contexts)], table)
        return pad_batch(batch, 24 - len(batch.rows), 5 - len(contexts))

    fixed = batch_of([(0, 1)])
    replay = kernels.record(lambda: kernels.attend(qkv, spec, fixed, cache, out))
    for contexts in steps:
        batch, count = batch_of(contexts), sum(size for _, size in contexts)
        fixed.positions[:], fixed.rows[:], fixed.spans.starts[:] = batch.positions, batch.rows, batch.spans.starts
        flash.calls.clear()
        replay()
        reference.attend(qkv.float(), spec, batch, cache, expected)
        torch.testing.assert_close(out[:count].float(), expected[:count], atol=0.03, rtol=0)
        assert not out[count:].any()
        lengths.append(flash.calls[:])
    return lengths


MIXED = [(40, 1), (0, 1), (30, 3), (17, 9), (0, 8)]


@pytest.mark.parametrize(
    ("winners", "expected"),
    [
        ([], [[], []]),
        ([DECODES], [[[41, 1]], [[16, 150]]]),
        ([CHUNKS], [[[26, 8]], [[]]]),
        ([DECODES, CHUNKS], [[[41, 1], [26, 8]], [[16, 150], []]]),
    ],
)
def test_one_graph_gives_flash_the_kinds_at_which_it_is_faster_in_any_batch(short_chunks, winners, expected):
    assert replay_in_one_graph([MIXED, [(15, 1), (149, 1)]], winners) == expected


def test_our_kernels_take_the_contexts_that_are_too_long_or_overflow_the_buffer(short_chunks, monkeypatch):
    monkeypatch.setattr(varlen, "MAX_CONTEXT", 128)
    monkeypatch.setattr(varlen, "MAX_COPIED_BYTES", 9 * 2 * 16 * 64 * 2)
    steps = [[(128, 1), (127, 1), (3, 1), (3, 1), (5, 8)]]
    assert replay_in_one_graph(steps, [DECODES, CHUNKS]) == [[[128, 4], []]]


@pytest.mark.parametrize("change", [{"window": 20}, {"has_sinks": True}], ids=str)
def test_a_graph_does_not_give_flash_what_it_cannot_do(short_chunks, change):
    assert replay_in_one_graph([MIXED], [DECODES, CHUNKS], **change) == [[]]


def test_the_sequences_that_stay_with_our_kernels_still_share_their_prefix(short_chunks):
    case = replace(CASE, contexts=((1024, 1, 0), *((1024, 2, 1024),) * 9, (1030, 1, 1024)))
    kernels = make_kernels(StandInGpu())
    kernels.launcher.choices.settle(DECODES, flash_wins(DECODES))
    kernels.kv_layer(1, 1, 64, torch.bfloat16)
    (attention,) = kernels._attention.values()
    with attention.recording():
        assert compare(kernels, case) <= 0.5
    assert flash.calls == [[1025, 1031]]


def test_a_worker_serves_with_flash_in_its_graphs_and_shows_that(short_chunks, monkeypatch, tmp_path):
    def results(_driver, launcher, _folder):
        problems = [each for each in launcher.choices.problems if isinstance(each, GraphProblem)]
        found = {f"attend {each.shape}": flash_wins(each) for each in problems}
        return found | {"attend decode 2/1x64": flash_wins(DECODES) | {"flash": Result(seconds=(1, 1, 1, 3))}}

    def requests():
        return sequence(random_tokens(19), 3, logprobs=0), sequence(random_tokens(2), 4, logprobs=0)

    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)
    monkeypatch.setattr(contests, "find_results", results)
    folder = make_checkpoint(tmp_path, **SHAPE | {"dtype": torch.float16})
    with PretendDevice() as device:
        model = load_on(StandInGpu(DEVICE), folder, max_num_batched_tokens=16)
        flash.calls.clear()
        device.waits.clear()
        found = run(model.engine, *requests())
    lines = {"attend decode 2/1x64: flash up to 32, then numba", "attend graph prefill 2/1x64: flash"}
    assert (lines - set(model.kernel_choices), device.waits) == (set(), [])
    assert sorted(length for call in flash.calls for length in call) == [3, 4, 5, 16, 20, 21]
    expected = run(load(folder, kernels="torch").engine, *requests())
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    torch.testing.assert_close(logprobs_of(found), logprobs_of(expected), atol=0.05, rtol=0)
