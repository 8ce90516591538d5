"""Builds `LLM`'s requests. vLLM's arguments are OpenAI's fields, so the router's own readers check and convert them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from trunkline.llm.images import with_inline_images
from trunkline.llm.params import PoolingParams, SamplingParams
from trunkline_protos.errors import invalid
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.json_body import JsonFields
from trunkline_router.api.openai import text_fields
from trunkline_router.api.openai.requests import read_chat, read_completion, read_shared
from trunkline_router.generate.sampling import check_sampling, integer_range

_TOKENIZATION_KEYS = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")


def default_params(model: pb.Model) -> SamplingParams:
    """Returns what the model's generation config sets. Its floats come as float32, so they are rounded back."""
    fields = model.default_sampling.ListFields()
    values: dict[str, Any] = {key.name: float(f"{each:.7g}") if type(each) is float else each for key, each in fields}
    return SamplingParams(**values)


def sampling_fields(params: SamplingParams, vocab_size: int) -> pb.GenerateRequest:
    """Returns the part of a request that `params` decides."""
    if not isinstance(params, SamplingParams):
        raise invalid("sampling_params", f"expected trunkline.SamplingParams, not {type(params).__name__}")
    if params.stop and not params.detokenize:
        raise invalid("stop", "stop strings need detokenize=True")
    if params.allowed_token_ids is not None and not len(params.allowed_token_ids):
        raise invalid("allowed_token_ids", "an empty list allows no token; leave it out to allow all")
    body = _body(asdict(params))
    logprobs, prompt_logprobs = (body.integer(name, *integer_range(name)) for name in ("logprobs", "prompt_logprobs"))
    request = read_shared(body, obeyed=("prompt_logprobs", "detokenize"))
    request.sampling.MergeFrom(pb.SamplingParams(logprobs=logprobs, prompt_logprobs=prompt_logprobs))
    request.sampling.prompt_ranks = prompt_logprobs is not None
    check_sampling(request.sampling, vocab_size)
    return request


def completion_request(prompt: object, tokenization: Mapping[str, Any], context: int) -> pb.GenerateRequest:
    fields = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    if "multi_modal_data" in fields:
        raise invalid("multi_modal_data", "not supported; put the images in the messages of `chat`")
    if others := fields.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise invalid(str(min(others)), "a prompt may have only prompt, prompt_token_ids and cache_salt")
    if "prompt_token_ids" in fields:
        fields["prompt"] = fields.pop("prompt_token_ids")
    body = _body(fields | _tokenization(tokenization) | {"max_tokens": None})
    request, *more = read_completion(body, context).requests
    if more:
        raise invalid("prompt", "expected one text or one list of token ids")
    return request


def chat_request(fields: Mapping[str, Any], tokenization: Mapping[str, Any], context: int) -> pb.GenerateRequest:
    fields = {**fields, "messages": with_inline_images(fields["messages"])}
    (request,) = read_chat(_body({**fields, **_tokenization(tokenization)}), context).requests
    request.ClearField("tool_choice")
    request.raw_output = True
    return request


def embed_request(texts: Sequence[object], options: Mapping[str, Any]) -> pb.EmbedRequest:
    return text_fields.read_embeddings(_body({"input": list(map(_text, texts)), **options}))[0]


def classify_request(texts: Sequence[object], options: Mapping[str, Any]) -> pb.ClassifyRequest:
    return text_fields.read_classify(_body({"input": list(map(_text, texts)), **options}))


def score_request(pairs: Sequence[tuple[object, object]], options: Mapping[str, Any]) -> pb.ScoreRequest:
    queries, documents = ([_text(pair[side]) for pair in pairs] for side in (0, 1))
    # A decoder computes a query once if it is sent once.
    queries = queries[:1] if all(query == queries[0] for query in queries) else queries
    return text_fields.read_score(_body({"queries": queries, "documents": documents, **options}))[0]


def pooling_fields(params: PoolingParams | None, tokenization: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(params, PoolingParams | None):
        raise invalid("pooling_params", f"expected trunkline.PoolingParams, not {type(params).__name__}")
    return (asdict(params) if params else {}) | _tokenization(tokenization) | {"pool": "batch"}


def _text(prompt: object) -> object:
    if not isinstance(prompt, Mapping):
        return prompt
    if set(prompt) != {"prompt"}:
        raise invalid("prompt", "this model takes text, as a string or under the key prompt")
    return prompt["prompt"]


def _tokenization(given: Mapping[str, Any]) -> dict[str, Any]:
    if others := given.keys() - {*_TOKENIZATION_KEYS}:
        raise invalid("tokenization_kwargs", f"{min(others)} is not supported; use {', '.join(_TOKENIZATION_KEYS)}")
    return dict(given)


def _body(fields: Mapping[str, Any]) -> JsonFields:
    """A trip through JSON turns tuples, arrays and integer keys into what the readers expect."""
    return JsonFields(json.loads(json.dumps(fields, default=_plain)))


def _plain(value: Any) -> object:
    if isinstance(value, set | frozenset | range):
        return list(value)
    if not hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers have it.
        raise invalid("prompt", f"a value of type {type(value).__name__} cannot be part of a request")
    return value.tolist()
