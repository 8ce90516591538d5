"""From a client's request to one that a worker is sure to accept."""

import asyncio
import secrets
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from trunkline_protos.errors import invalid
from trunkline_protos.v1.inference_pb2 import POOL_BATCH, GenerateRequest, Pool, SamplingParams, TokenizeRequest
from trunkline_router.catalog import ServedModel

MAX_MESSAGES = 10_000
MAX_STOPS = 32
MAX_STOP_CHARS = 256
MAX_LISTED_TOKENS = 1024
MAX_BIAS = 100

_DEFAULTS = SamplingParams(temperature=1, top_p=1, repetition_penalty=1, n=1)
_RANGES = {
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "n": (1, 128),
    "logprobs": (0, 20),
    "prompt_logprobs": (0, 20),
}


@dataclass(frozen=True)
class ValidRequest:
    model: ServedModel
    prompt: list[int]
    sampling: SamplingParams  # As the worker takes it.
    n: int
    stops: tuple[str, ...]
    priority: int
    background: bool


def _check_sampling(request: GenerateRequest, model: ServedModel) -> SamplingParams:
    """Returns the parameters with their defaults."""
    refuse_unknown_fields("sampling", request.sampling)
    params = SamplingParams()
    params.CopyFrom(_DEFAULTS)
    params.MergeFrom(request.sampling)
    for name, (low, high) in _RANGES.items():
        if not low <= (value := getattr(params, name)) <= high:
            raise invalid(f"sampling.{name}", f"{value} is not between {low} and {high}")
    if len(params.stop) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_CHARS for stop in params.stop):
        raise invalid("sampling.stop", f"give up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_CHARS} characters")
    for name in ("stop_token_ids", "logit_bias"):
        if len(listed := getattr(params, name)) > MAX_LISTED_TOKENS:
            raise invalid(f"sampling.{name}", f"{len(listed)} entries exceed the limit of {MAX_LISTED_TOKENS}")
        _check_vocabulary(f"sampling.{name}", listed, model)
    for token_id, bias in params.logit_bias.items():
        if not abs(bias) <= MAX_BIAS:
            raise invalid(
                "sampling.logit_bias", f"{bias}, for token {token_id}, is not between -{MAX_BIAS} and {MAX_BIAS}"
            )
    return params


async def validate(request: GenerateRequest, model: ServedModel, threads: Executor) -> ValidRequest:
    params = _check_sampling(request, model)
    if request.pool not in Pool.values():
        raise invalid("pool", f"{request.pool} is not a pool")
    field = _prompt_field(request, ("prompt", "messages", "token_ids"))
    limit = model.max_model_len
    prompt = request.token_ids if field == "token_ids" else await tokenize(request, model, threads)
    if not prompt:
        raise invalid(field, "it has no tokens")
    wanted = params.max_tokens if params.HasField("max_tokens") else max(1, limit - len(prompt))
    if len(prompt) + wanted > limit:
        problem = f"{len(prompt)} prompt tokens and {wanted} to generate exceed the context limit of {limit}"
        raise invalid(field if len(prompt) >= limit else "sampling.max_tokens", problem)
    _check_vocabulary(field, prompt, model)

    n, stops = params.n, tuple(params.stop)
    params.max_tokens = wanted
    if not params.HasField("seed"):
        params.seed = secrets.randbits(63)
    # A special token never reaches the text, so a stop string that spells one stops at its id.
    params.stop_token_ids.extend(
        model.tokenizer.special_ids[stop] for stop in stops if stop in model.tokenizer.special_ids
    )
    if not params.ignore_eos:
        params.stop_token_ids.extend(model.eos_token_ids)
    for name in ("n", "stop", "ignore_eos"):
        params.ClearField(name)
    return ValidRequest(model, list(prompt), params, n, stops, request.priority, request.pool == POOL_BATCH)


async def tokenize(request: GenerateRequest | TokenizeRequest, model: ServedModel, threads: Executor) -> list[int]:
    field = _prompt_field(request, ("prompt", "messages"))
    if len(request.messages) > MAX_MESSAGES:
        raise invalid("messages", f"{len(request.messages)} exceed the limit of {MAX_MESSAGES}")

    def work() -> list[int]:
        for index, message in enumerate(request.messages):
            refuse_unknown_fields(f"messages[{index}]", message)
            if not message.role:
                raise invalid(f"messages[{index}].role", "it is empty")
        messages = [{"role": message.role, "content": message.content} for message in request.messages]
        text = model.tokenizer.render(messages) if messages else request.prompt
        if len(text) > model.max_model_len * model.tokenizer.longest_token:
            raise invalid(field, f"{len(text)} characters cannot fit the context limit of {model.max_model_len} tokens")
        # A template writes its own special tokens.
        return model.tokenizer.encode(text, add_special_tokens=not messages)

    return await asyncio.get_running_loop().run_in_executor(threads, work)


def _prompt_field(request: GenerateRequest | TokenizeRequest, names: tuple[str, ...]) -> str:
    refuse_unknown_fields("request", request)
    given = [field.name for field, _ in request.ListFields() if field.name in names]
    if len(given) != 1:
        raise invalid("prompt", f"give exactly one of {', '.join(names)}; found {' and '.join(given) or 'none'}")
    return given[0]


def _check_vocabulary(field: str, token_ids: Iterable[int], model: ServedModel) -> None:
    if (highest := max(token_ids, default=0)) >= model.vocab_size:
        raise invalid(field, f"token id {highest} is outside the vocabulary of {model.vocab_size}")


def refuse_unknown_fields(field: str, message: Message) -> None:
    """A newer client's option must not be dropped without a word."""
    if unknown := UnknownFieldSet(message):
        raise invalid(field, f"field number {unknown[0].field_number} is unknown to this release of Trunkline")
