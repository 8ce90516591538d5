"""Turns `thinking_token_budget` into what a worker needs to close the model's reasoning."""

from collections.abc import Sequence
from itertools import takewhile

from trunkline_protos.v1.inference_pb2 import GenerateRequest
from trunkline_protos.v1.worker_pb2 import ThinkingBudget
from trunkline_router.chat import formats
from trunkline_router.chat.parse_plan import ParsePlan, Thinking, find_thinking
from trunkline_router.generate.sampling import check_vocabulary
from trunkline_router.text.pieces import Pieces
from trunkline_router.workers.models import ServedLanguageModel


def _can_bind(budget: int, max_tokens: int) -> bool:
    """Whether a budget leaves room for the end marker and one token of an answer. -1 means no budget."""
    return 0 <= budget < max_tokens - 1


def plan_thinking_budget(
    request: GenerateRequest, prompt: Sequence[int], max_tokens: int, plan: ParsePlan | None, model: ServedLanguageModel
) -> ThinkingBudget | None:
    """Return None if the budget cannot change the answer, so that the request runs as if it had none."""
    sampling, markers, tokenizer = request.sampling, model.chat_format.reasoning_format, model.tokenizer
    if markers is None or not sampling.HasField("thinking_token_budget"):
        return None
    if not _can_bind(sampling.thinking_token_budget, max_tokens):
        return None
    thinking = find_thinking(request, prompt, tokenizer, markers)
    if not (plan and plan.has_grammar) and _continues_reasoning(request, prompt, markers, model):
        thinking = Thinking.BEGUN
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


def was_reached(budget: ThinkingBudget, output: Sequence[int], pieces: Pieces) -> bool:
    """Whether a choice was still reasoning when its budget ran out."""
    if len(output) <= budget.close_at:
        return False
    start, end = budget.start.encode(), budget.end.encode()
    text = start * budget.is_open + b"".join(map(pieces.raw, output[: budget.close_at]))
    if budget.may_reopen:
        return text.rfind(start) > text.rfind(end)
    return text.lstrip().startswith(start) and end not in text


def _continues_reasoning(
    request: GenerateRequest, prompt: Sequence[int], markers: formats.ReasoningFormat, model: ServedLanguageModel
) -> bool:
    """Whether the client's own text ends partway through reasoning. A marker in an earlier turn does not count."""
    if request.messages:
        text = request.messages[-1].content if request.template.continue_final_message else ""
    else:
        turn_length = sum(1 for _ in takewhile(lambda token: token not in model.eos_token_ids, reversed(prompt)))
        text = model.tokenizer.decode(prompt[len(prompt) - turn_length :], skip_special=False)
    return text.rfind(markers.start) > text.rfind(markers.end)
