"""Applies `truncate_prompt_tokens` to a tokenized prompt, as vLLM does."""

from collections.abc import Sequence
from dataclasses import replace

from trunkline_protos.errors import invalid
from trunkline_protos.images.prompt import PromptImage
from trunkline_protos.v1.inference_pb2 import GenerateRequest, SamplingParams
from trunkline_router.generate.prompt import adds_special_tokens
from trunkline_router.images.placing import extents
from trunkline_router.workers.models import ServedLanguageModel

SIDES = ("left", "right")

_FIELD = "sampling.truncate_prompt_tokens"


def check_truncation(params: SamplingParams) -> None:
    if params.HasField("truncate_prompt_tokens") and not params.truncate_prompt_tokens:
        raise invalid(_FIELD, "0 would leave no prompt; expected 1 or more, or -1 to fit the context")
    if params.truncation_side not in ("", *SIDES):
        raise invalid("sampling.truncation_side", f"expected {' or '.join(SIDES)}")


def truncate(
    prompt: Sequence[int], images: list[PromptImage], request: GenerateRequest, model: ServedLanguageModel
) -> tuple[Sequence[int], list[PromptImage]]:
    """Return the tokens and images that are kept. An image that the cut would divide is dropped whole.

    If `max_tokens` leaves room for no token, the context check refuses the request.
    """
    params = request.sampling
    limit = params.truncate_prompt_tokens
    if limit < 0:
        limit = model.max_model_len - max(1, params.max_tokens)
    if not 0 < limit < len(prompt):
        return prompt, images
    spans = list(extents(prompt, images, model.tokenizer))
    if params.truncation_side == "right":
        cut = next((span.start for span in spans if limit in span), limit)
        return prompt[:cut], [image for image in images if image.end <= cut]
    # With no side given, vLLM lets the tokenizer truncate, which keeps the special tokens that it adds.
    before = after = 0
    if not params.truncation_side and not request.token_ids and adds_special_tokens(request):
        before, after = _count_added_tokens(model)
    if limit < before + after:
        raise invalid(_FIELD, f"the tokenizer adds {before + after} special tokens, which is more than {limit}")
    cut = len(prompt) - limit + before
    cut = next((span.stop for span in spans if span.start < cut < span.stop), cut)
    shift = cut - before
    kept = [replace(image, start=image.start - shift, end=image.end - shift) for image in images if image.start >= cut]
    return [*prompt[:before], *prompt[cut:]], kept


def _count_added_tokens(model: ServedLanguageModel) -> tuple[int, int]:
    """Return how many special tokens the tokenizer adds before a text, and how many after it."""
    plain, wrapped = (model.tokenizer.encode("a", add_special_tokens) for add_special_tokens in (False, True))
    before = wrapped.index(plain[0]) if plain else len(wrapped)
    return before, len(wrapped) - len(plain) - before
