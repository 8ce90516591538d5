"""Whole steps on the stand-in GPU: graphs and overlap for every kind, a fixed number of launches, and equal bits."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.gpu.check_hybrid_families import MODELS as HYBRID_MODELS
from tests.support import CACHE_DIR
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import always_speculate, random_tokens, run, sequence
from tests.support.ptx.machine import Order
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.checks import compare
from trunkline_kernels.cuda.step.checks import StepCase
from trunkline_kernels.operands import ForwardBatch
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_loadtest.bench.overhead.gpu_step import measure_gpu_step
from trunkline_worker.config import StartupError
from trunkline_worker.core.bad_words import BadWords
from trunkline_worker.core.sequence import FinishReason
from trunkline_worker.core.step import Chunk, NewSequence, Sampling, StepPlan
from trunkline_worker.runtime.gpu.inputs import Columns
from trunkline_worker.runtime.gpu.sampler import BatchedSampler
from trunkline_worker.runtime.gpu.staging import Staging
from trunkline_worker.runtime.sampler import Sampler
from trunkline_worker.startup.device import self_check

pytestmark = pytest.mark.xdist_group("steps")

SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "num_hidden_layers": 1, "hidden_size": 64}
LIMITS = {"max_num_batched_tokens": 16, "max_model_len": 48, "kv_cache_tokens": 512}
# Three tokens are far likelier than the others, so that some drafts are right and some are wrong.
EDITS = {
    "temperature": 1.0,
    "logit_bias": ((5, 14.0), (6, 13.0), (7, 12.0)),
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "banned": BadWords.of([[7, 7], [5, 6, 5, 6, 7]]),
}


@pytest.fixture(scope="module", autouse=True)
def _no_self_check():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_check, "find_fault", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16, **SHAPE)


def make_kernels(gpu):
    return CudaKernels(gpu, torch.bfloat16, CACHE_DIR / "kernels")


@pytest.mark.parametrize("order", Order)
def test_the_case_that_is_worked_out_by_hand(order):
    gpu = StandInGpu(order=order)
    assert compare(make_kernels(gpu), StepCase()) == 0
    assert gpu.counts["edit_logits"] == 1


def test_batched_edits_give_the_bits_of_the_cpus_sampler():
    vocab_size, rng, gpu = 4500, random.Random(0), StandInGpu(order=Order.SHUFFLED)
    common = [5, 6, 7, 4095, 4096, 4499]  # On both sides of the edge between two blocks.
    settings = [
        Sampling(**EDITS),
        Sampling(),
        Sampling(presence_penalty=-0.5, repetition_penalty=0.7, allowed_mask=rng.randbytes(500)),
        Sampling(min_tokens=32, suppressed_token_ids=(6, 4499), logit_bias=tuple((4 * i, i / 9) for i in range(1024))),
        Sampling(frequency_penalty=2, banned=BadWords.of([rng.choices(common, k=1 + i % 4) for i in range(1, 40)])),
    ]
    table = torch.tensor([rng.choices(common, k=64) for _ in settings], dtype=torch.int32)
    staging, kernels = Staging(gpu, 2), TorchKernels(torch.device("cpu"), torch.float32)
    sampler = BatchedSampler(kernels, make_kernels(gpu).step_kernels(), staging, table, vocab_size)
    new = [NewSequence(row=i, token_ids=(), num_prompt_tokens=8, sampling=each) for i, each in enumerate(settings)]
    # The first step counts from the start, and the second goes on. The third rewrites tokens, as for a draft model.
    for start, tail in ((36, ()), (38, ()), (30, (5, 5, 5))):
        chunks = [Chunk(row, start, start + 3, None, True, 0, tail, num_drafts=2) for row in range(len(new))]
        table[:, start : start + len(tail)] = 5
        targets = [(new[chunk.row], position) for chunk in chunks for position in chunk.sampled_positions]
        rows, positions = torch.tensor([(each.row, at - 1) for each, at in targets], dtype=torch.int32).T.contiguous()
        batch = ForwardBatch(token_ids=rows, positions=positions, rows=rows, page_table=rows)
        masks = {(row, start + 2): rng.randbytes(600) for row in (0, 1)}
        found = torch.randn(len(targets), vocab_size, generator=torch.Generator().manual_seed(start))
        tokens = Sampler(kernels, table.clone()).sample(expected := found.clone(), targets, masks)
        sampler.update_rows(StepPlan(tuple(new) if start == 36 else (), tuple(chunks)))
        sampled = sampler.sample(found, torch.arange(len(targets), dtype=torch.int32), batch, Columns.of(chunks), masks)
        assert torch.equal(found, expected)
        assert torch.equal(sampled[::3], tokens[::3])


def test_a_steps_launches_do_not_grow_with_the_batch(llama):
    gpu, totals = StandInGpu(DEVICE), []
    with PretendDevice() as device:
        for count in (2, 4):
            engine = load_on(gpu, llama, **LIMITS | {"max_num_batched_tokens": 8}).engine
            gpu.counts.clear()
            device.calls.clear()
            run(engine, *(sequence([9, 10 + i], 2, prompt_logprobs=1, **EDITS) for i in range(count)))
            totals.append((gpu.counts.copy(), device.calls.copy()))
    assert totals[0] == totals[1]
    assert [gpu.counts[name] for name in ("replays", "count_tokens", "edit_logits")] == [2, 2, 2]


def requests():
    shared = [5, 6, 5, 5, 6, 7] * 3
    return [
        sequence(shared, 13, logprobs=2, seed=1, **EDITS),
        sequence(shared + random_tokens(3), 4, logprobs=1),
    ]


def test_invariant_bits_with_a_graph_and_overlap_in_every_step(tmp_path):
    """The model has a recurrent layer, attention and experts. check_rehearsal.py compares the bits of a Llama."""
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    settings = HYBRID_MODELS["gated DeltaNet"][1] | experts | {"shared_expert_intermediate_size": 16}
    folder, gpu = make_checkpoint(tmp_path, "qwen3_5_moe_text", torch.bfloat16, **settings), StandInGpu()
    engine = load_on(gpu, folder, batch_invariant=True, speculative="ngram", **LIMITS).engine
    always_speculate(engine)
    speculator, engine.scheduler.speculator, alone = engine.scheduler.speculator, None, []
    for each in requests():
        each.root_hash = str(each.id).encode()
        alone += run(engine, each)

    # Batched, in other chunks, speculated, and with the second one's prefix from the cache.
    engine.scheduler.speculator, plans, launch = speculator, [], engine.runner.launch
    engine.scheduler.config = replace(engine.scheduler.config, max_num_batched_tokens=7)
    engine.runner.launch = lambda plan: (plans.append((plan, gpu.counts["marks"] - gpu.counts["waits"])), launch(plan))
    gpu.counts.clear()
    found = run(engine, *requests(), arrivals=[0, 3])
    assert (found, [each.cached for each in found]) == (alone, [0, 16])

    totals, kinds = engine.scheduler.totals, Counter()
    for plan, num_in_flight in plans:
        sizes = [chunk.end - chunk.start - chunk.num_drafts for chunk in plan.chunks]
        kinds["mixed"] += min(sizes) == 1 < max(sizes) and num_in_flight
        kinds["drafts behind drafts"] += any(each.num_drafts and each.max_rejected for each in plan.chunks)
    assert 0 < totals.accepted_draft_tokens < totals.draft_tokens
    assert min(kinds.values()) > 0
    assert gpu.counts["replays"] == gpu.counts["waits"] == len(plans)


def test_the_gpus_drafts_change_nothing_through_preemption_stops_and_limits(llama):
    def sequences():
        """They have the three pages between them, until the first one needs another."""
        prompt = [5, 6, 5, 5, 6, 7]
        return [
            sequence(prompt, 14, logprobs=1, seed=2, **EDITS),
            sequence(prompt * 3, 13, [6], logprobs=0, seed=3, min_tokens=8, suppressed_token_ids=(6,), **EDITS),
        ]

    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 32, "kv_cache_tokens": 48}
    engine = load_on(StandInGpu(), llama, batch_invariant=True, speculative="ngram", **limits).engine
    always_speculate(engine)
    scheduler, unverified = engine.scheduler, []
    preempt = scheduler._preempt
    scheduler._preempt = lambda victim: (unverified.append(victim.num_unverified), preempt(victim))
    found = run(engine, *sequences())
    assert max(unverified) > 0
    assert 0 < scheduler.totals.accepted_draft_tokens < scheduler.totals.draft_tokens
    assert [each.finish for each in found] == [FinishReason.LENGTH, FinishReason.STOP]
    scheduler.speculator, scheduler.cache = None, scheduler.cache.emptied()
    assert run(engine, *sequences()) == found


def test_an_invariant_worker_shares_streams_and_pages_only_with_its_like(llama):
    def identity(gpu=None, **options):
        model = load_on(gpu or StandInGpu(), llama, **LIMITS | {"max_num_batched_tokens": 1} | options)
        return model.revision, model.kv_pool.layout_digest

    other_card = StandInGpu()
    other_card.card = replace(other_card.card, name="Another")
    found = identity(), identity(batch_invariant=True), identity(other_card, batch_invariant=True)
    assert len({part for each in found for part in each}) == 6
    assert identity(batch_invariant=True, max_num_seqs=2) == found[1]
    with pytest.raises(StartupError, match=r"--batch-invariant.*--kernels torch"):
        identity(batch_invariant=True, kernels="torch")


def test_torch_edits_the_logits_when_the_step_kernels_fail(llama, monkeypatch):
    expected = run(load_on(StandInGpu(), llama, **LIMITS).engine, sequence([5, 6], 4, **EDITS))
    monkeypatch.setattr(self_check, "find_fault", lambda *_: {"step_kernels": "it is wrong"})
    model = load_on(gpu := StandInGpu(), llama, **LIMITS)
    assert run(model.engine, sequence([5, 6], 4, **EDITS)) == expected
    assert (model.kernel_fallback, gpu.counts["edit_logits"]) == ("step_kernels: it is wrong", 0)
    assert gpu.counts["replays"] > 0


def test_the_benchmark_of_the_hosts_time_runs():
    figures = measure_gpu_step(CACHE_DIR, num_steps=1)
    assert [min(each.values) > 0 for each in figures] == [True] * 4
