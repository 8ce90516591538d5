"""Turns `thinking_token_budget` into what a worker needs to close the model's reasoning."""

from collections.abc import Sequence

from trunkline_protos.v1.inference_pb2 import GenerateRequest
from trunkline_protos.v1.worker_pb2 import ThinkingBudget
from trunkline_router.chat import formats
from trunkline_router.chat.parse_plan import ParsePlan, Thinking, find_thinking
from trunkline_router.generate.sampling import check_vocabulary
from trunkline_router.workers.models import ServedLanguageModel


def can_bind(budget: int, max_tokens: int) -> bool:
    """Whether a budget leaves room for the end marker and one token of an answer. -1 means no budget."""
    return 0 <= budget < max_tokens - 1


def plan_thinking_budget(
    request: GenerateRequest, prompt: Sequence[int], max_tokens: int, plan: ParsePlan | None, model: ServedLanguageModel
) -> ThinkingBudget | None:
    """Return None if the budget cannot change the answer, so that the request runs as if it had none."""
    sampling, markers, tokenizer = request.sampling, model.chat_format.reasoning_format, model.tokenizer
    if markers is None or not sampling.HasField("thinking_token_budget"):
        return None
    if not can_bind(sampling.thinking_token_budget, max_tokens):
        return None
    thinking = find_thinking(request, prompt, tokenizer, markers)
    # An output format covers all the output of a plain prompt, which leaves no place for reasoning.
    if thinking is Thinking.NEVER or (request.HasField("output_format") and not request.messages):
        return None
    closings = [markers.end]
    if markers is formats.CHANNELS:  # The next header is forced too, or the model could begin more reasoning.
        headers = [formats.FINAL_HEADER, *([formats.CALL_CHANNEL] if plan and plan.tool_names else [])]
        closings = [markers.end + formats.NEXT_MESSAGE + header for header in headers]
    is_open = thinking is Thinking.BEGUN
    budget = ThinkingBudget(
        close_at=sampling.thinking_token_budget + (0 if is_open else len(tokenizer.encode(markers.start, False))),
        start=markers.start,
        end=markers.end,
        is_open=is_open,
        may_reopen=markers is formats.CHANNELS,
    )
    for text in closings:
        closing = budget.closings.add(token_ids=tokenizer.encode(text, False))
        check_vocabulary("sampling.thinking_token_budget", closing.token_ids, model.vocab_size)
    return budget
