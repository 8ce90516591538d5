"""torch's flash attention as a candidate for long chunks. Here it is the CPU's kernel behind the same call."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.check_operations import make_kernels
from tests.support.stand_in.gpu import StandInGpu
from trunkline_kernels.cases.common import MismatchError
from trunkline_kernels.cases.contexts import ContextCase
from trunkline_kernels.cuda.attention import library as library_attention
from trunkline_kernels.cuda.attention.library import PrefillProblem
from trunkline_kernels.cuda.checks import compare
from trunkline_kernels.cuda.choices import Result

CASE = ContextCase(heads=2, kv_heads=1, head_dim=64, contexts=((40, 1, 0), (21, 260, 0), (3, 20, 0), (0, 513, 0)))
ONE_CHUNK = replace(CASE, contexts=((0, 256, 0),))
PROBLEM = PrefillProblem(2, 1, 64)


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


def test_a_graph_never_holds_flash(flash_lengths):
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


def test_the_trial_passes_both_candidates_and_no_wrong_output():
    launcher = make_kernels(StandInGpu()).launcher
    for candidate in PROBLEM.candidates(launcher):
        trial = PROBLEM.trial(launcher, 40)
        candidate.run(*trial.arguments)
        trial.check(candidate)
        trial.arguments[4][7] *= 1.1
        with pytest.raises(MismatchError):
            trial.check(candidate)
