"""The GPU runner and its start-up on the torch reference, which needs no CUDA toolchain. See also tests/gpu."""

import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import transformers
from torch.nn import functional

from tests.support.checkpoints import edit_weights, make_checkpoint
from tests.support.engines import always_speculate, load, random_tokens, run, sequence
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import SMALL_CARD, StandInGpu
from tests.support.stand_in.serving import load_on, logprobs_of, requests
from trunkline_kernels.driver import Memory
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.config import ProcessSlot, StartupError
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.core.sequence import FinishReason
from trunkline_worker.core.speed import calibrate
from trunkline_worker.core.step import Chunk, ChunkResult, NewSequence, Sampling, StepPlan
from trunkline_worker.runtime.gpu.buckets import bucket_sizes
from trunkline_worker.runtime.gpu.staging import Staging

PAGE_BYTES = 2 * 2 * 16 * 2 * 12 * 4  # Layers, keys and values, tokens, heads, head size, float32.


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


def assert_like_the_cpu(found, folder, sequences):
    expected = run(load(folder, kernels="torch").engine, *sequences)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    torch.testing.assert_close(logprobs_of(found), logprobs_of(expected), atol=1e-3, rtol=0)


def test_steps_overlap_and_each_makes_the_host_wait_once(tiny):
    gpu, steps = StandInGpu(DEVICE), []
    with PretendDevice() as device:
        engine = load_on(gpu, tiny, kernels="torch").engine
        calibrate(engine, 96, iter(range(10**6)).__next__)
        gpu.counts.clear()
        device.waits.clear()
        gpu.most_marks_ahead = 0
        found = run(engine, *requests(), before_step=steps.append)
    assert_like_the_cpu(found, tiny, requests())
    assert (device.waits, gpu.counts["waits"], gpu.most_marks_ahead) == ([], len(steps) - 1, 2)


def test_speculation_by_a_draft_model_on_the_same_card(tiny):
    with PretendDevice() as device:
        engine = load_on(StandInGpu(DEVICE), tiny, kernels="torch", speculative=str(tiny), kv_cache_tokens=512).engine
        always_speculate(engine)
        device.waits.clear()
        found = run(engine, *requests())
    assert_like_the_cpu(found, tiny, requests())
    assert (device.waits, engine.scheduler.totals.accepted_draft_tokens > 15) == ([], True)


def test_preemption_and_early_stops_while_a_step_is_in_flight(tiny):
    def sequences():
        return [sequence(random_tokens(20 + seed, seed), 40, range(0, 320, 25), logprobs=0) for seed in range(8)]

    engine = load_on(StandInGpu(), tiny, kernels="torch", kv_cache_tokens=144).engine
    found = run(engine, *sequences())
    assert engine.scheduler.totals.preemptions > 0
    assert {each.finish for each in found} == {FinishReason.STOP, FinishReason.LENGTH}
    assert_like_the_cpu(found, tiny, sequences())


def test_the_torch_path_attends_to_a_whole_decode_batch_at_once(tiny, monkeypatch):
    engine, batches = load_on(StandInGpu(), tiny, kernels="torch").engine, []
    attend = functional.scaled_dot_product_attention

    def counted(queries, *arguments, **options):
        batches.append(len(queries))
        return attend(queries, *arguments, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", counted)
    run(engine, *(sequence(random_tokens(3 + seed, seed), 6) for seed in range(4)))
    assert batches[4 * 2 :] == [4] * 5 * 2  # After four prompts, five steps of two layers.


@pytest.mark.parametrize("position", [33, 39])
def test_a_token_that_gives_nan_spoils_no_shared_page(tmp_path, position):
    folder, prefix = make_checkpoint(tmp_path), [token for token in random_tokens(50) if token != 5]
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][5].fill_(torch.nan))
    engine = load_on(StandInGpu(), folder, kernels="torch", max_num_batched_tokens=40).engine
    broken, beside = sequence([*prefix[:position], 5, *prefix], 4), sequence([7], 4)
    assert [each.finish for each in run(engine, broken, beside)] == [FinishReason.INVALID_LOGITS, FinishReason.LENGTH]
    assert_like_the_cpu(run(engine, sequence(prefix, 8, logprobs=1)), folder, [sequence(prefix, 8, logprobs=1)])


def test_final_states_follow_the_rows_through_the_batchs_order(tiny):
    texts = {
        3: random_tokens(9, 1),
        1: random_tokens(1, 2),
        2: random_tokens(5, 3),
    }  # The shortest goes first.
    new = (
        NewSequence(row=row, token_ids=tuple(text), num_prompt_tokens=len(text), sampling=Sampling())
        for row, text in texts.items()
    )
    chunks = (Chunk(row=row, start=0, end=len(text), pages=(row,), samples=False) for row, text in texts.items())
    runner = load_on(StandInGpu(), tiny, kernels="torch").engine.runner
    runner.launch(StepPlan(tuple(new), tuple(chunks)))
    assert runner.wait().chunks == (ChunkResult(),) * 3
    reference = transformers.AutoModel.from_pretrained(tiny)
    expected = [reference(torch.tensor([texts[row]])).last_hidden_state[0, -1] for row in (2, 3, 1)]
    torch.testing.assert_close(runner.final_states([2, 3, 1]), torch.stack(expected), atol=1e-4, rtol=0)


def test_staging_grows_without_reusing_what_is_in_flight():
    gpu = StandInGpu()
    staging, steps = Staging(gpu, 2), []
    for step in range(2):
        staging.begin_step()
        downloads = [staging.download(staging.upload([step + i] * 200_000, torch.int32)) for i in range(3)]
        steps.append((gpu.mark(), downloads))
    for step, (wait, downloads) in enumerate(steps):
        wait()
        assert [each.unique().tolist() for each in downloads] == [[step + i] for i in range(3)]


def gpu_with(free_pages=1000, peak_pages=480):
    """A card of 1,000 pages."""
    return StandInGpu(
        memories=[Memory(total=1000 * PAGE_BYTES, free=free_pages * PAGE_BYTES, held=0, peak=peak_pages * PAGE_BYTES)]
    )


@pytest.mark.parametrize(
    ("free_pages", "options", "expected"),
    [
        (1000, {"gpu_memory_utilization": 0.5}, 20),
        (1000, {"gpu_memory_utilization": 1.0, "slot": ProcessSlot(num_processes=2)}, 20),
        (1000, {"gpu_memory_utilization": 1.0, "slot": ProcessSlot(gpu_memory_left=0.5)}, 20),
        (1000, {}, 420),
        (600, {}, 60),
    ],
)
def test_the_kv_cache_gets_what_the_measured_peak_leaves(tiny, caplog, free_pages, options, expected):
    model = load_on(gpu_with(free_pages), tiny, kernels="torch", max_num_seqs=100, **options)
    assert model.engine.scheduler.cache.num_pages == expected
    assert ("is free" in caplog.text) == (free_pages < 1000)


def test_the_context_and_the_graphs_count_against_the_kv_cache(tiny, monkeypatch):
    def reading(outside, held):
        pages = {"total": 1000, "free": 1000 - outside - held, "held": held, "peak": 480}
        return Memory(**{name: count * PAGE_BYTES for name, count in pages.items()})

    monkeypatch.setattr(TorchKernels, "can_capture", True)
    monkeypatch.setattr("trunkline_worker.startup.rank._warm_up", lambda *_: None)  # The reference ignores padding.
    # A graph adds 2 pages outside the allocator and 30 to its pool. There are seven, and the one that is measured.
    gpu = StandInGpu(memories=[*[reading(10, 400)] * 3, reading(12, 430)])
    model = load_on(gpu, tiny, kernels="torch", max_num_seqs=100)
    assert model.engine.scheduler.cache.num_pages == 900 - 480 - 10 - 30 - 8 * 2


def test_padding_wastes_little_of_a_graph():
    sizes = bucket_sizes(SchedulerConfig(max_num_seqs=256, max_num_batched_tokens=2048))
    assert (sizes[:5], sizes[-1]) == ([1, 2, 4, 8, 16], 1024)
    assert all(larger <= 1.125 * smaller for smaller, larger in pairwise(sizes) if smaller >= 64)


def test_a_context_that_will_not_fit_is_told_what_will(tiny):
    with pytest.raises(StartupError, match="96 does not fit the KV cache, which holds 48 tokens"):
        load_on(gpu_with(peak_pages=897), tiny, kernels="torch")


@pytest.mark.parametrize("architecture", [None, 75], ids=["AMD", "Turing"])
def test_other_cards_serve_on_torch_and_say_so(tiny, caplog, architecture):
    model = load_on(StandInGpu(card=replace(SMALL_CARD, architecture=architecture)), tiny)
    assert (model.kernels, "sm_80 or later" in model.kernel_fallback) == ("torch", True)
    assert model.kernel_fallback in caplog.text


def test_a_missing_toolchain_is_named(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "trunkline_kernels.cuda.backend", None)
    assert "`cuda` extra" in load_on(StandInGpu(), tiny).kernel_fallback
    with pytest.raises(StartupError, match=r"--kernels numba: .*`cuda` extra"):
        load_on(StandInGpu(), tiny, kernels="numba")
