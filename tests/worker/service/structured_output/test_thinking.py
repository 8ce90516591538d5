"""A thinking budget gives the same tokens with draft tokens, overlapped steps, a pipeline and preemption."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.support import vocabularies
from tests.support.engines import run, sequence
from tests.support.fakes import FakeRunner, fake_engine, scripted
from trunkline_protos.v1.worker_pb2 import ThinkingBudget
from trunkline_worker.core.speculative.drafters import NgramDrafter
from trunkline_worker.core.speculative.speculation import Speculator, StepTimes
from trunkline_worker.service.structured_output.matchers import RequestGrammar, SequenceGrammar
from trunkline_worker.service.structured_output.thinking import ThinkingLimit

TOKENIZER = vocabularies.byte_level()
VOCABULARY = LLTokenizer(TOKENIZER.to_str(), n_vocab=vocabularies.VOCAB_SIZE, eos_token=vocabularies.EOS)
TEXT = "abcdefghijklmnopqrstuvwxyz0123456789"


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def thinker(close_at, has_grammar):
    """The prompt already has the text that the model writes, so drafts are right until the budget is spent."""
    each = sequence(ids(TEXT * 2), len(TEXT))
    budget = ThinkingBudget(close_at=close_at, start="<t>", end="</t>", is_open=True)
    budget.closings.add(token_ids=ids("</t>"))
    each.grammar = ThinkingLimit(budget, VOCABULARY, each.num_prompt_tokens)
    if has_grammar:
        request = RequestGrammar(LLMatcher(VOCABULARY, "start: /.*/"), "", 1)
        each.grammar = SequenceGrammar(request, each, vocabularies.VOCAB_SIZE // 8, each.grammar)
    return each


@pytest.mark.parametrize("has_grammar", [False, True])
@pytest.mark.parametrize("has_drafts", [False, True])
@pytest.mark.parametrize(("depth", "feeds_back"), [(1, True), (2, True), (2, False)])
def test_the_end_marker_comes_exactly_at_the_budget(depth, feeds_back, has_drafts, has_grammar):
    engine = fake_engine(FakeRunner(4, scripted(*ids(TEXT)), depth, feeds_back), num_pages=40)
    if has_drafts:
        engine.scheduler.speculator = Speculator(NgramDrafter(), StepTimes((1, 2), (1, 1.01)), context_weight=0)
    budgets = range(0, 30, 3)
    outputs = run(engine, *(thinker(budget, has_grammar) for budget in budgets))
    assert [each.token_ids for each in outputs] == [ids(f"{TEXT[:at]}</t>{TEXT[at + 4 :]}") for at in budgets]
    assert engine.scheduler.totals.preemptions
    assert bool(engine.scheduler.totals.accepted_draft_tokens) == has_drafts
