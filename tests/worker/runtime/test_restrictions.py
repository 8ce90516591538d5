"""`allowed_token_ids`, `bad_words` and prompt ranks on a tiny real model, against transformers."""

from itertools import pairwise

import pytest
import torch

from tests.support.checkpoints import edit_weights, make_checkpoint, reference_logprobs, reference_model
from tests.support.engines import always_speculate, load, random_tokens, run, sequence
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on
from tests.support.vocabularies import VOCAB_SIZE
from trunkline_worker.core.bad_words import BadWords
from trunkline_worker.core.sequence import FinishReason
from trunkline_worker.service.messages import token_mask

PROMPT = random_tokens(40)
ALLOWED = [8, 15, 16, 200, VOCAB_SIZE - 1]
# With so few tokens allowed, these come up often. Two words end alike, and one starts inside another.
WORDS = [[200], [8, 8], [15, 8], [16, 16, 16], [16, 15, 16, 319], [319, 319], [15, 15, 15]]


def restricted(prompt, max_tokens, allowed=ALLOWED, words=WORDS, **sampling):
    mask = token_mask(allowed, VOCAB_SIZE) if allowed else b""
    return sequence(prompt, max_tokens, allowed_mask=mask, banned=BadWords.of(words) if words else None, **sampling)


def requests():
    edits = {"logit_bias": ((200, 100.0), (7, 100.0)), "repetition_penalty": 1.3, "frequency_penalty": 0.2}
    return [
        restricted(PROMPT, 30, logprobs=2, prompt_logprobs=1, prompt_ranks=True),
        restricted([*PROMPT, 5], 30, temperature=2, seed=1, logprobs=0, **edits),
        restricted([*PROMPT, 6], 30, temperature=2, top_k=3, min_tokens=30, suppressed_token_ids=(8,)),
        sequence([*PROMPT, 7], 30, logprobs=0),
    ]


class FixedGrammar:
    failed = is_busy = False
    masks_from = 0

    def __init__(self, *token_ids):
        self._mask = token_mask(token_ids, VOCAB_SIZE)

    def mask(self, token_ids):
        return self._mask


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def engine(tiny):
    return load(tiny, kv_cache_dtype="float32").engine


@pytest.fixture(scope="module")
def alone(engine):
    outcomes = []
    for each in requests():
        each.root_hash = str(each.id).encode()
        outcomes += run(engine, each)
    return outcomes


def test_greedy_tokens_are_those_of_transformers(tiny, engine):
    def reference(**options):
        options |= {"max_new_tokens": 30, "do_sample": False, "eos_token_id": None}
        return reference_model(tiny).generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()

    others = sorted(set(range(VOCAB_SIZE)) - set(ALLOWED))
    free = reference()
    cases = [(ALLOWED, None), (ALLOWED, WORDS), (None, [free[2:5], free[:1]]), (None, [free[2:5]])]
    found = [each.token_ids for each in run(engine, *(restricted(PROMPT, 30, *case) for case in cases))]
    assert found == [reference(suppress_tokens=allowed and others, bad_words_ids=words) for allowed, words in cases]
    assert len({tuple(tokens) for tokens in (free, *found)}) == 5


def test_a_word_that_starts_in_the_prompt_is_not_banned(engine):
    """Here vLLM differs from transformers, which matches the prompt too."""
    (found,) = run(engine, restricted([8, 8], 9, [8, 15], [[8, 8]], logit_bias=((8, 100.0),)))
    assert found.token_ids == [8, 15] * 4 + [8]


def test_prompt_ranks_and_raw_logprobs_are_those_of_transformers(tiny, alone):
    tokens = PROMPT + alone[0].token_ids
    expected = reference_logprobs(tiny, tokens)
    ranks = [
        row.argsort(descending=True).tolist().index(token) + 1 for row, token in zip(expected, PROMPT[1:], strict=False)
    ]
    assert [entry.rank for entry in alone[0].prompt_logprobs] == ranks
    found = torch.tensor([entry.logprob for entry in alone[0].prompt_logprobs + alone[0].logprobs])
    torch.testing.assert_close(found, expected[range(len(found)), tokens[1:]], atol=1e-3, rtol=0)


def test_no_bias_brings_back_a_token(alone):
    assert set(alone[1].token_ids) == {8, 15, 16, 319}
    assert not {(8, 8), (15, 8), (319, 319)} & set(pairwise(alone[1].token_ids))
    assert set(alone[2].token_ids) == {15, 16, 319}


def test_the_same_bits_batched_and_cached(engine, alone):
    assert run(engine, *requests(), arrivals=[0, 3, 3, 9]) == alone
    again = run(engine, *requests())
    assert (again, [each.cached for each in again]) == (alone, [0, 32, 32, 32])


@pytest.mark.parametrize("draft_vocabulary", [None, 264, VOCAB_SIZE, 400])
def test_the_same_bits_chunked_speculated_and_preempted(tiny, tmp_path, alone, draft_vocabulary):
    drafter = str(make_checkpoint(tmp_path, vocab_size=draft_vocabulary)) if draft_vocabulary else "ngram"
    options = {"kv_cache_tokens": 144, "max_num_batched_tokens": 11, "kv_cache_dtype": "float32"}
    engine = load(tiny, speculative=drafter, **options).engine
    always_speculate(engine)
    assert run(engine, *requests()) == alone
    totals = engine.scheduler.totals
    assert totals.preemptions > 0
    assert totals.draft_tokens > 0
    assert draft_vocabulary != VOCAB_SIZE or totals.accepted_draft_tokens == totals.draft_tokens


def test_a_choice_resumed_in_the_middle_of_a_word_goes_on_alike(engine, alone):
    resumed = [requests()[1] for _ in range(1, 30)]
    for length, each in enumerate(resumed, start=1):
        each.token_ids += alone[1].token_ids[:length]
    assert [each.token_ids for each in run(engine, *resumed)] == [alone[1].token_ids[at:] for at in range(1, 30)]


def test_a_gpu_applies_them_without_making_its_host_wait(tiny, alone):
    with PretendDevice() as device:
        engine = load_on(StandInGpu(DEVICE), tiny, kernels="torch", dtype="float32", kv_cache_dtype="float32").engine
        device.waits.clear()
        (found,) = run(engine, requests()[0])
    assert (found.token_ids, device.waits) == (alone[0].token_ids, [])
    assert [each.rank for each in found.prompt_logprobs] == [each.rank for each in alone[0].prompt_logprobs]


def test_a_sequence_with_no_token_left_fails_alone_and_with_its_cause(engine, alone):
    fits, disjoint, banned = (restricted([5], 9, *case) for case in (([8, 9], None), ([8], None), (None, [[9, 9]])))
    for each in (fits, disjoint, banned):
        each.grammar = FixedGrammar(9)
    too_early = restricted([5], 9, [8], None, min_tokens=1, suppressed_token_ids=(8,))
    *found, beside = run(engine, fits, disjoint, banned, too_early, restricted([5], 9, [8], [[8] * 3]), requests()[3])
    assert [(each.token_ids, each.finish) for each in found] == [
        ([9] * 9, FinishReason.LENGTH),
        ([], FinishReason.NO_ALLOWED_TOKEN),
        ([9], FinishReason.ONLY_BAD_WORDS),
        ([], FinishReason.NO_ALLOWED_TOKEN),
        ([8, 8], FinishReason.ONLY_BAD_WORDS),
    ]
    assert (beside, engine.scheduler.totals.invalid_logits) == (alone[3], 0)


def test_nan_is_still_reported_as_nan(tmp_path):
    folder = make_checkpoint(tmp_path)
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][5].fill_(torch.nan))
    assert run(load(folder).engine, restricted([5], 4))[0].finish is FinishReason.INVALID_LOGITS
