"""Validates and tokenizes a client's request, so that any of the model's workers will accept it."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trunkline_protos.adapters import LORA
from trunkline_protos.errors import context_too_long, invalid
from trunkline_protos.images.prompt import PromptImage
from trunkline_protos.v1.inference_pb2 import POOL_BATCH, GenerateRequest, Pool, SamplingParams
from trunkline_protos.v1.worker_pb2 import Grammar
from trunkline_protos.wire import ADDED_PARAMETERS
from trunkline_router.chat.parse_plan import ParsePlan, plan_parsing
from trunkline_router.config import Account
from trunkline_router.generate.bad_words import tokenize_bad_words
from trunkline_router.generate.prompt import prompt_field, tokenize
from trunkline_router.generate.reply_memory import LOGPROB_BYTES, TOKEN_BYTES, ReplyMemory, prompt_logprobs_bytes
from trunkline_router.generate.sampling import check_sampling, check_vocabulary, clear_router_only
from trunkline_router.generate.thinking_budget import plan_thinking_budget
from trunkline_router.generate.threads import TokenizerThreads
from trunkline_router.generate.truncation import check_truncation, truncate
from trunkline_router.grammar.builder import build_grammar
from trunkline_router.grammar.checker import GrammarChecker
from trunkline_router.images.placing import NO_IMAGES, ChatImages
from trunkline_router.text.detokenizer import DetokenizerOptions, prompt_tail
from trunkline_router.workers.adapters.directory import FoundAdapter
from trunkline_router.workers.models import ServedLanguageModel

MAX_SALT_CHARS = 1024


@dataclass(frozen=True, kw_only=True)
class ValidatedRequest:
    """A request that has passed every check, with its prompt tokenized and its defaults filled in."""

    model: ServedLanguageModel
    prompt: list[int]
    prompt_tail: list[int]  # Found once, because every choice needs it.
    is_truncated: bool
    returned_prompt: str | None  # None unless the response includes the prompt. Only a chat's text is repeated.
    sampling: SamplingParams  # In the form that is sent to the worker.
    bad_words: list[list[int]]
    added_parameters: frozenset[str]  # Those that it sets and that older workers would ignore.
    grammar: Grammar | None
    n: int
    detokenizer_options: DetokenizerOptions
    parse_plan: ParsePlan | None  # None when there are no tool calls or reasoning to parse.
    cache_namespace: str
    priority: int
    is_batch: bool
    reply_memory: ReplyMemory
    adapter: FoundAdapter | None = None
    images: ChatImages = NO_IMAGES

    @property
    def model_name(self) -> str:
        """The name that its reply has."""
        return self.model.name if self.adapter is None else self.adapter.name


async def validate(
    request: GenerateRequest,
    model: ServedLanguageModel,
    threads: TokenizerThreads,
    checker: GrammarChecker,
    account: Account,
    reply_memory: ReplyMemory,
    streaming: bool,
    adapter: FoundAdapter | None = None,
    images: ChatImages = NO_IMAGES,
) -> ValidatedRequest:
    """Check and tokenize a request, and compile its grammar."""
    params = check_sampling(request.sampling, model.vocab_size, model.defaults.sampling)
    check_truncation(params)
    if params.prompt_ranks and not params.HasField("prompt_logprobs"):
        raise invalid("sampling.prompt_ranks", "this field requires prompt_logprobs")
    if request.pool not in Pool.values():
        raise invalid("pool", f"{request.pool} is not a valid pool")
    if len(request.cache_salt) > MAX_SALT_CHARS:
        raise invalid("cache_salt", f"expected up to {MAX_SALT_CHARS} characters")
    if request.raw_output and request.HasField("tool_choice"):
        raise invalid("tool_choice", "this field cannot be combined with raw_output, which is not parsed for calls")
    field, tenant, size = prompt_field(request), account.tenant, request.ByteSize()
    bad_words = await threads.run(tenant, size, tokenize_bad_words, params.bad_words, model) if params.bad_words else []
    given: Sequence[int] = request.token_ids
    placed: list[PromptImage] = []
    if field != "token_ids":
        given, placed = await threads.run(tenant, size, tokenize, request, model, images.images)
    prompt, placed = truncate(given, placed, request, model)
    if request.cap_max_tokens:
        _cap_at_context(params, len(prompt), model)
    _fit_context(field, prompt, params, model)
    _expect_reply(reply_memory, len(prompt), params, streaming)

    tools_size = size if request.tools else 0  # Planning may read their schemas.
    parse_plan = None
    if not request.raw_output:
        parse_plan = await threads.run_if_long(
            tenant, tools_size, plan_parsing, request, prompt, model.tokenizer, model.chat_format
        )
    returned_prompt = "" if request.return_prompt else None
    if request.return_prompt and request.messages:
        returned_prompt = await threads.run_if_long(tenant, size, model.tokenizer.decode, prompt, False)
    definition = ""
    if request.HasField("output_format") or (parse_plan and parse_plan.enforces_calls):
        source = await threads.run(tenant, size, build_grammar, request, parse_plan)
        _check_ending(source.field, params, model)
        with threads.charged(tenant, size + source.num_bytes):
            definition = await checker.check(source, tenant)
    grammar = budget = None
    if params.HasField("thinking_token_budget"):
        budget = await threads.run_if_long(
            tenant, size, plan_thinking_budget, request, prompt, params.max_tokens, parse_plan, model
        )
    if definition or budget:
        grammar = Grammar(definition=definition, eos_token_ids=sorted(model.eos_token_ids), thinking_budget=budget)

    n, detokenizer_options = params.n, _detokenizer_options(params, parse_plan, model)
    in_effect = {name: getattr(params, name) for name in ADDED_PARAMETERS} | {"thinking_token_budget": budget}
    in_effect[LORA], in_effect[images.feature] = adapter, placed
    added_parameters = frozenset(name for name, value in in_effect.items() if value)
    _prepare_for_worker(params, model)
    return ValidatedRequest(
        model=model,
        prompt=list(prompt),
        prompt_tail=prompt_tail(model.tokenizer.pieces, prompt),
        is_truncated=len(prompt) < len(given),
        returned_prompt=returned_prompt,
        sampling=params,
        bad_words=bad_words,
        added_parameters=added_parameters,
        grammar=grammar,
        n=n,
        detokenizer_options=detokenizer_options,
        parse_plan=parse_plan,
        cache_namespace=cache_namespace(account, request.cache_salt),
        priority=request.priority,
        is_batch=request.pool == POOL_BATCH,
        reply_memory=reply_memory,
        adapter=adapter,
        images=replace(images, images=placed) if placed else NO_IMAGES,
    )


def cache_namespace(account: Account, salt: str) -> str:
    """The length prefix stops a crafted salt from spelling another account's namespace."""
    return f"{len(account.cache)} {account.cache}{salt}"


def _cap_at_context(params: SamplingParams, prompt_tokens: int, model: ServedLanguageModel) -> None:
    """Lower max_tokens and min_tokens to the space that is left. `_fit_context` refuses a prompt that leaves none."""
    room = max(1, model.max_model_len - prompt_tokens)
    if not params.HasField("max_tokens") or params.min_tokens <= params.max_tokens:  # Otherwise it is still an error.
        params.min_tokens = min(params.min_tokens, room)
    if params.max_tokens > room:
        params.max_tokens = room


def _fit_context(field: str, prompt: Sequence[int], params: SamplingParams, model: ServedLanguageModel) -> None:
    """Check the prompt and max_tokens against the context length. max_tokens defaults to the space that is left."""
    if not prompt:
        raise invalid(field, "the prompt has no tokens")
    limit = model.max_model_len
    wanted = params.max_tokens if params.HasField("max_tokens") else max(1, limit - len(prompt))
    if len(prompt) + wanted > limit:
        problem = f"{len(prompt)} prompt tokens and {wanted} to generate exceed the context limit of {limit}"
        raise context_too_long(field if len(prompt) >= limit else "sampling.max_tokens", problem)
    if params.min_tokens > wanted:
        raise invalid(
            "sampling.min_tokens", f"{params.min_tokens} is more than the {wanted} tokens that may be generated"
        )
    check_vocabulary(field, prompt, model.vocab_size)
    params.max_tokens = wanted


def _expect_reply(memory: ReplyMemory, prompt_tokens: int, params: SamplingParams, streaming: bool) -> None:
    """Refuse a reply that will be too large whatever the model generates."""
    if params.HasField("prompt_logprobs"):  # A stream sends them in one message too.
        size = prompt_logprobs_bytes(prompt_tokens, params.prompt_logprobs)
        memory.expect("sampling.prompt_logprobs", size)
        memory.take(size)  # Now, because a worker holds them all until its prefill ends, and this bounds it too.
    if not streaming:
        may_stop_early = not params.ignore_eos or params.stop or params.stop_token_ids
        tokens = params.n * (params.min_tokens if may_stop_early else params.max_tokens)
        logprobs = 1 + params.logprobs if params.HasField("logprobs") else 0
        memory.expect("sampling.max_tokens", tokens * (TOKEN_BYTES + logprobs * LOGPROB_BYTES))


def _check_ending(field: str, params: SamplingParams, model: ServedLanguageModel) -> None:
    """Structured output ends with an EOS token when the grammar is complete, so nothing may suppress that token."""
    if not model.eos_token_ids:
        raise invalid(field, "structured output needs an end-of-sequence token, and this model has none")
    for name in ("ignore_eos", "min_tokens"):
        if getattr(params, name):
            raise invalid(
                f"sampling.{name}", "cannot be combined with structured output, which ends when its grammar does"
            )


def _detokenizer_options(
    params: SamplingParams, parse_plan: ParsePlan | None, model: ServedLanguageModel
) -> DetokenizerOptions:
    """Special tokens that mark tool calls or reasoning stay in the text, because the parser needs to see them."""
    hidden = model.tokenizer.pieces.special if params.skip_special_tokens else set()
    if parse_plan is not None:
        hidden = hidden - model.chat_format.marker_ids
    return DetokenizerOptions(
        hidden=hidden, stops=tuple(params.stop), include_stop=params.include_stop, min_tokens=params.min_tokens
    )


def _prepare_for_worker(params: SamplingParams, model: ServedLanguageModel) -> None:
    """Turn the client's parameters into the worker's.

    The seed is fixed here, so that failover keeps the same output.
    """
    if not params.HasField("seed"):
        params.seed = secrets.randbits(63)
    # Special tokens are left out of the text, so a stop string that names one becomes a stop token.
    special_ids = model.tokenizer.special_ids
    params.stop_token_ids.extend(
        special_ids[stop] for stop in params.stop if special_ids.get(stop, model.vocab_size) < model.vocab_size
    )
    if not params.ignore_eos:
        params.stop_token_ids.extend(model.eos_token_ids)
    clear_router_only(params)
