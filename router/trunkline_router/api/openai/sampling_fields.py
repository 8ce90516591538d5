"""Reads the sampling parameters of an OpenAI request, as the table in `generate/sampling.py` describes them."""

import re
from typing import Any

from trunkline_protos.v1.inference_pb2 import SamplingParams
from trunkline_router.api.json_body import JsonFields, bounded, convert
from trunkline_router.generate.sampling import PARAMETERS, Kind, Parameter, check_num_items, integer_range

_MAY_BE_EMPTY = "allowed_token_ids", "bad_words", "truncate_prompt_tokens", "prompt_logprobs", "thinking_token_budget"


def is_left_empty(key: str, value: Any) -> bool:
    """Release 0.1.0 accepted an empty value of any type in these fields."""
    return key in _MAY_BE_EMPTY and value in ("", [], {})


def read_sampling(body: JsonFields) -> SamplingParams:
    """Convert the JSON values to the proto's types. Defaults and ranges are applied later, as for a gRPC request."""
    values: dict[str, Any] = {}
    for row in PARAMETERS:
        for key in (row.http_name, row.http_alias):
            if key is not None and (value := body.raw(key)) is not None and not is_left_empty(key, value):
                values[row.name] = _convert(body, key, value, row)
    # OpenRouter's name for a thinking budget.
    if isinstance(reasoning := body.raw("reasoning"), dict) and reasoning.get("max_tokens") is not None:
        budget = bounded("reasoning.max_tokens", reasoning["max_tokens"], *integer_range("thinking_token_budget"))
        if values.setdefault("thinking_token_budget", budget) != budget:
            raise body.invalid("reasoning.max_tokens", "differs from thinking_token_budget; send only one")
    params = SamplingParams(**values)
    if body.flag("no_stop_trim"):  # SGLang's name.
        params.include_stop = True
    if body.integer("best_of") not in (None, 1, params.n):
        raise body.invalid("best_of", "only a value equal to n is supported")
    return params


def read_token_ids(field: str, values: list[Any]) -> list[int]:
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) < 2**32:
        return values
    return [value if type(value) is int and 0 <= value < 2**32 else bounded(field, value) for value in values]


def _convert(body: JsonFields, key: str, value: Any, row: Parameter) -> object:
    if row.max_items and isinstance(value, list | dict):
        # Empty strings are dropped, so they do not count.
        check_num_items(row, len(value) - (value.count("") if isinstance(value, list) else 0))
    match row.kind:
        case Kind.FLOAT:
            return convert(key, value, float)
        case Kind.BOOL:
            return convert(key, value, bool)
        case Kind.UINT32:
            return bounded(key, value)
        case Kind.INT32:
            low, high = row.range or (-(2**31), 2**31 - 1)
            return bounded(key, value, int(low), int(high))
        case Kind.SEED:
            # The proto's field is signed, so an unsigned seed wraps around.
            return (bounded(key, value, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63
        case Kind.STRING:
            return convert(key, value, str)
        case Kind.STRINGS:
            return [convert(key, stop, str) for stop in (value if isinstance(value, list) else [value]) if stop != ""]
        case Kind.TOKEN_IDS:
            return read_token_ids(key, convert(key, value, list))
        case Kind.TOKEN_BIASES:
            biases = {}
            for token, bias in convert(key, value, dict).items():
                if not re.fullmatch("[0-9]{1,9}", token):
                    raise body.invalid(key, f"{token[:40]!r} is not a token id")
                biases[int(token)] = convert(key, bias, float)
            return biases
