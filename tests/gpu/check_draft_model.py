"""A draft model on the stand-in GPU: it drafts its own tokens, changes no bit, and never makes the host wait."""

import shutil

import pytest
import torch

from tests.gpu.check_hybrid_families import MODELS as HYBRID_MODELS
from tests.gpu.check_steps import EDITS, SHAPE
from tests.support.checkpoints import edit_config, edit_weights, make_checkpoint, reference_model
from tests.support.engines import always_speculate, random_tokens, run, sequence
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on
from tests.support.vocabularies import VOCAB_SIZE
from trunkline_worker.core.sequence import FinishReason
from trunkline_worker.core.speculative import speculation
from trunkline_worker.startup import draft as draft_startup
from trunkline_worker.startup.device import self_check

pytestmark = pytest.mark.xdist_group("steps")

LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 32, "kv_cache_tokens": 48}


@pytest.fixture(autouse=True)
def _few_interpreted_passes(monkeypatch):
    monkeypatch.setattr(self_check, "find_fault", lambda *_: None)
    monkeypatch.setattr(draft_startup, "time_steps", lambda *_: speculation.StepTimes((1, 2), (1, 1)))
    monkeypatch.setattr(speculation, "MAX_DRAFTS", 3)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("target"), dtype=torch.bfloat16, **SHAPE)


class OnlyEven:
    failed = is_busy = False
    masks_from = 0

    def mask(self, token_ids):
        return bytes([0b01010101]) * 40

    def masks_after(self, drafts):
        return [self.mask(drafts)] * len(drafts)


def make_draft(target, folder, noise, extra_tokens=0):
    """The target with noise in its MLP, and a vocabulary that is cut or padded."""
    generator = torch.Generator().manual_seed(0)

    def change(tensors):
        for name, tensor in tensors.items():
            if "mlp" in name:
                tensor += noise * torch.randn(tensor.shape, generator=generator)
            elif "embed_tokens" in name or "lm_head" in name:
                tensors[name] = torch.nn.functional.pad(tensor, (0, 0, 0, extra_tokens))
        edit_config(folder, vocab_size=len(tensors["model.embed_tokens.weight"]))

    edit_weights(shutil.copytree(target, folder, dirs_exist_ok=True), change)
    return folder


def load_pair(gpu, target, draft, **options):
    engine = load_on(gpu, target, batch_invariant=True, speculative=str(draft), **LIMITS | options).engine
    always_speculate(engine)
    return engine


def record_plans(engine, describe=lambda plan: plan):
    records, launch = [], engine.runner.launch
    engine.runner.launch = lambda plan: (launch(plan), records.append(describe(plan)))
    return records


def without_speculation(engine, *sequences):
    engine.scheduler.speculator, engine.scheduler.cache = None, engine.scheduler.cache.emptied()
    return run(engine, *sequences)


def test_the_same_bits_with_graphs_and_one_wait_a_step(target, tmp_path):
    def sequences():
        prompt = [5, 6, 5, 5, 6, 7]
        return [
            sequence(prompt[:2], 17, logprobs=1, seed=2, **EDITS),
            sequence(prompt * 3, 13, [6], logprobs=0, seed=3, min_tokens=8, suppressed_token_ids=(6,), **EDITS),
            sequence([*prompt * 3, 9], 5, logprobs=2),
        ]

    def preempt_once_with_drafts_in_flight(step):
        if not preempted and (victims := [each for each in scheduler.running.values() if each.num_unverified]):
            preempted.append(step)
            scheduler._preempt(victims[0])

    gpu, preempted = StandInGpu(DEVICE), []
    with PretendDevice() as device:
        engine = load_pair(gpu, target, make_draft(target, tmp_path, noise=0.1, extra_tokens=8))
        scheduler, plans = engine.scheduler, record_plans(engine)
        gpu.counts.clear()
        device.waits.clear()
        gpu.most_marks_ahead = 0
        found = run(engine, *sequences(), before_step=preempt_once_with_drafts_in_flight)

    passes = [max(1, *(each.num_drafts for each in plan.chunks)) for plan in plans if plan.draft_chunks]
    assert (device.waits, gpu.counts["waits"], gpu.most_marks_ahead) == ([], len(plans), 2)
    assert gpu.counts["replays"] == len(plans) + sum(passes)
    assert any(each.num_drafts and each.max_rejected for plan in plans for each in plan.chunks)
    assert any(not each.samples for plan in plans for _, each in plan.draft_chunks)  # A catch-up of several steps.
    assert 0 < scheduler.totals.accepted_draft_tokens < scheduler.totals.draft_tokens
    assert (len(preempted), found[2].cached) == (1, 16)
    assert [each.finish for each in found] == [FinishReason.LENGTH, FinishReason.STOP, FinishReason.LENGTH]
    draft_cache = scheduler.speculator.drafter.cache
    assert draft_cache.num_available == draft_cache.num_pages
    with PretendDevice():
        assert without_speculation(engine, *sequences()) == found


def test_drafts_are_the_draft_models_greedy_tokens_after_any_verdict(target, tmp_path):
    def chunk_of(plan):
        batch, size = engine.runner._newest.batch, plan.chunks[0].end - plan.chunks[0].start
        return plan.chunks[0], int(batch.positions[0]), batch.token_ids[:size].tolist()

    draft = make_draft(target, tmp_path, noise=0.05)
    engine, request = load_pair(StandInGpu(), target, draft), sequence(random_tokens(6), 22)
    records, reference, num_rejected = record_plans(engine, chunk_of), reference_model(draft), set()
    run(engine, request)
    for chunk, start, tokens in records:
        if chunk.num_drafts:
            logits = reference(torch.tensor([request.token_ids[:start] + tokens])).logits[0, start:-1]
            assert (logits.amax(dim=1) - logits[range(chunk.num_drafts), tokens[1:]]).max() < 0.1
            num_rejected |= {chunk.start - start} if chunk.max_rejected else set()
    assert {0, 3} < num_rejected


def test_a_model_accepts_its_own_sampled_drafts_also_beside_a_grammar(target, tmp_path):
    def sequences():
        constrained = sequence([5, 6, 7], 4, logprobs=0)
        constrained.grammar = OnlyEven()
        return sequence([9, 8], 13, logprobs=0, seed=4, **EDITS), constrained

    engine = load_pair(StandInGpu(), target, make_draft(target, tmp_path, noise=0, extra_tokens=-8))
    plans, totals = record_plans(engine), engine.scheduler.totals
    alone = run(engine, sequences()[0])
    assert totals.accepted_draft_tokens == totals.draft_tokens == 9
    found = run(engine, *sequences())
    assert any(plan.draft_chunks and any(each.tail_token_ids for each in plan.chunks) for plan in plans)
    unknown = [VOCAB_SIZE - 1, 5]  # The draft model has no embedding for the first.
    found += run(engine, sequence(unknown, 4))
    assert found == alone + without_speculation(engine, sequences()[1], sequence(unknown, 4))


@pytest.mark.parametrize("is_draft_hybrid", [False, True])
def test_only_the_target_may_have_recurrent_state_for_drafting_on_the_gpu(target, tmp_path, is_draft_hybrid):
    model_type, settings = HYBRID_MODELS["gated DeltaNet"][:2]
    hybrid = make_checkpoint(tmp_path, model_type, torch.bfloat16, **settings)
    pair = (target, hybrid) if is_draft_hybrid else (hybrid, target)
    engine = load_pair(StandInGpu(), *pair, kv_cache_tokens=512)
    plans, totals = record_plans(engine), engine.scheduler.totals
    found = run(engine, sequence([5, 6], 8, logprobs=0, seed=1, **EDITS))
    assert (any(plan.draft_chunks for plan in plans), totals.accepted_draft_tokens > 0) == (not is_draft_hybrid, True)
    assert without_speculation(engine, sequence([5, 6], 8, logprobs=0, seed=1, **EDITS)) == found
