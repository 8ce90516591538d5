"""Turns a request's prompt or chat messages into token ids."""

from collections.abc import Sequence

from trunkline_protos.errors import context_too_long, invalid
from trunkline_protos.images.prompt import PromptImage
from trunkline_protos.parsing import reject_unknown_fields
from trunkline_protos.v1.inference_pb2 import GenerateRequest, TokenizeRequest
from trunkline_router.chat.conversation import render
from trunkline_router.images import placing
from trunkline_router.workers.models import ServedLanguageModel

# A prompt may have this many bytes for each token of the context, and always the minimum. English takes about 4.
PROMPT_BYTES_PER_TOKEN = 16
MIN_PROMPT_LIMIT_BYTES = 2 << 20
MAX_TOKENIZE_TOKENS = 1 << 19  # Tokenize and truncation take texts longer than the context, up to this many tokens.

_SHORT_BYTES = 64 << 10
_LIKELY_BYTES_PER_TOKEN = 5
_CHAT_ONLY = ("tools", "tool_choice", "template")


def prompt_field(request: GenerateRequest | TokenizeRequest) -> str:
    """Return the name of the one field that holds the input, and reject the fields that do not go with it."""
    reject_unknown_fields("request", request)
    names = [name for name in ("prompt", "messages", "token_ids") if name in request.DESCRIPTOR.fields_by_name]
    present = [field.name for field, _ in request.ListFields()]
    if len(given := [name for name in names if name in present]) != 1:
        raise invalid("prompt", f"expected exactly one of {', '.join(names)}; found {' and '.join(given) or 'none'}")
    for name in _CHAT_ONLY:
        if name in present and given != ["messages"]:
            raise invalid(name, "this field requires messages")
    if given == ["token_ids"] and request.add_special_tokens:
        raise invalid("add_special_tokens", "this field cannot be combined with token_ids")
    return given[0]


def max_prompt_bytes(context: int) -> int:
    """Return the limit on the text of one prompt or chat, for a model with this context length."""
    return max(MIN_PROMPT_LIMIT_BYTES, PROMPT_BYTES_PER_TOKEN * context)


def tokenize(
    request: GenerateRequest | TokenizeRequest, model: ServedLanguageModel, images: Sequence[PromptImage] = ()
) -> tuple[list[int], list[PromptImage]]:
    """Apply the chat template, if there are messages, and tokenize. Call it on a thread, as long texts are slow.

    It returns the tokens, and the images with their places among them.
    """
    field = prompt_field(request)
    tokenizer, context = model.tokenizer, model.max_model_len
    max_bytes = max_prompt_bytes(context)
    must_fit = isinstance(request, GenerateRequest) and not request.sampling.truncate_prompt_tokens
    is_truncated = isinstance(request, GenerateRequest) and not must_fit
    max_chars = max_bytes if is_truncated else min(max_bytes, context * tokenizer.longest_token)
    image_tokens = placing.image_tokens(images[0].layout, tokenizer) if images else None
    text = request.prompt
    if request.messages:
        text = render(request, tokenizer, model.chat_format, max_chars, image_tokens)
    if len(text) > max_chars:
        problem = f"{len(text)} characters cannot fit the context limit of {context} tokens"
        raise context_too_long(field, f"{problem}, which allows up to {max_chars}")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise invalid(field, "a JSON string in the request has an unpaired UTF-16 surrogate") from None
    if size > max_bytes:
        raise context_too_long(field, f"{size} bytes of text exceed the limit of {max_bytes}")
    max_tokens = context if must_fit else max(context, MAX_TOKENIZE_TOKENS)
    if (count := sum(image.num_tokens for image in images)) > max_tokens:
        raise context_too_long(field, f"the images take {count} tokens, and the context limit is {context}")
    # Counting first doubles the work, so it is only for a text that is unlikely to fit.
    is_doubtful = size > max(_SHORT_BYTES, max_tokens) and (
        size > _LIKELY_BYTES_PER_TOKEN * max_tokens or tokenizer.estimate_tokens(text) > 1.25 * max_tokens
    )
    if is_doubtful and tokenizer.surely_exceeds(text, max_tokens):
        limit = "the context limit" if max_tokens == context else "the limit"
        raise context_too_long(field, f"the prompt's tokens exceed {limit} of {max_tokens}")
    if images:
        token_ids = tokenizer.encode(placing.expand(text, images, tokenizer), adds_special_tokens(request))
        return placing.place(token_ids, images)
    return tokenizer.encode(text, adds_special_tokens(request)), []


def adds_special_tokens(request: GenerateRequest | TokenizeRequest) -> bool:
    """By default, not for a chat. Its template writes its own special tokens, so adding them would double the BOS."""
    return request.add_special_tokens if request.HasField("add_special_tokens") else not request.messages
