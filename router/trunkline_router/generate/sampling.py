"""The table of sampling parameters, and the check that applies their defaults and ranges.

To add a parameter, give it a field in `SamplingParams`, a row here and a key in the Python client's `Sampling`. Unless
the router applies it, also add it to the worker's `Sampling` and to `ADDED_PARAMETERS`. The OpenAI front reads it from
the row. A test fails if one of these places is missed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from trunkline_protos.errors import invalid
from trunkline_protos.parsing import reject_unknown_fields
from trunkline_protos.v1.inference_pb2 import SamplingParams

MAX_STOP_CHARS = 256  # For a bad word too.


class Kind(Enum):
    """The type of a parameter's value, which decides how it is read from JSON and how it is checked."""

    FLOAT = auto()
    BOOL = auto()
    INT32 = auto()
    UINT32 = auto()
    SEED = auto()  # Any 64 bits, signed or unsigned.
    STRING = auto()
    STRINGS = auto()
    TOKEN_IDS = auto()
    TOKEN_BIASES = auto()  # A map from token ids to floats.


@dataclass(frozen=True, kw_only=True)
class Parameter:
    """One field of `SamplingParams`."""

    name: str
    kind: Kind
    http_name: str | None  # Its key in an OpenAI request. None if each route reads it in a way of its own.
    http_alias: str | None = None  # A second key, which wins if both are given.
    default: float | bool | None = None  # None leaves the field unset.
    range: tuple[float, float] | None = None  # Inclusive. In a map, it applies to each value.
    max_items: int = 0  # For a list or a map.
    router_only: bool = False  # The router applies it, and does not send it to the worker.


PARAMETERS = (
    Parameter(name="max_tokens", kind=Kind.UINT32, http_name="max_tokens", http_alias="max_completion_tokens"),
    Parameter(name="min_tokens", kind=Kind.UINT32, http_name="min_tokens", default=0),
    Parameter(name="seed", kind=Kind.SEED, http_name="seed"),
    Parameter(name="temperature", kind=Kind.FLOAT, http_name="temperature", default=1, range=(0, 100)),
    Parameter(name="top_k", kind=Kind.INT32, http_name="top_k", default=0, range=(-1, 2**31 - 1)),
    Parameter(name="top_p", kind=Kind.FLOAT, http_name="top_p", default=1, range=(0, 1)),
    Parameter(name="min_p", kind=Kind.FLOAT, http_name="min_p", default=0, range=(0, 1)),
    Parameter(name="repetition_penalty", kind=Kind.FLOAT, http_name="repetition_penalty", default=1, range=(0.01, 100)),
    Parameter(name="frequency_penalty", kind=Kind.FLOAT, http_name="frequency_penalty", default=0, range=(-2, 2)),
    Parameter(name="presence_penalty", kind=Kind.FLOAT, http_name="presence_penalty", default=0, range=(-2, 2)),
    Parameter(name="n", kind=Kind.UINT32, http_name="n", default=1, range=(1, 128), router_only=True),
    Parameter(name="logprobs", kind=Kind.UINT32, http_name=None, range=(0, 20)),
    Parameter(name="prompt_logprobs", kind=Kind.UINT32, http_name=None, range=(0, 20)),
    Parameter(name="prompt_ranks", kind=Kind.BOOL, http_name=None),
    Parameter(name="stop", kind=Kind.STRINGS, http_name="stop", max_items=32, router_only=True),
    Parameter(name="stop_token_ids", kind=Kind.TOKEN_IDS, http_name="stop_token_ids", max_items=1024),
    Parameter(name="logit_bias", kind=Kind.TOKEN_BIASES, http_name="logit_bias", range=(-100, 100), max_items=1024),
    Parameter(name="allowed_token_ids", kind=Kind.TOKEN_IDS, http_name="allowed_token_ids", max_items=1 << 18),
    Parameter(name="bad_words", kind=Kind.STRINGS, http_name="bad_words", max_items=128, router_only=True),
    Parameter(
        name="truncate_prompt_tokens",
        kind=Kind.INT32,
        http_name="truncate_prompt_tokens",
        range=(-1, 2**31 - 1),
        router_only=True,
    ),
    Parameter(name="truncation_side", kind=Kind.STRING, http_name="truncation_side", router_only=True),
    Parameter(
        name="thinking_token_budget",
        kind=Kind.INT32,
        http_name="thinking_token_budget",
        range=(-1, 2**31 - 1),
        router_only=True,
    ),
    Parameter(name="ignore_eos", kind=Kind.BOOL, http_name="ignore_eos", default=False, router_only=True),
    Parameter(
        name="skip_special_tokens", kind=Kind.BOOL, http_name="skip_special_tokens", default=True, router_only=True
    ),
    Parameter(
        name="include_stop", kind=Kind.BOOL, http_name="include_stop_str_in_output", default=False, router_only=True
    ),
)

_ROUTER_ONLY: list[Any] = [row.name for row in PARAMETERS if row.router_only]
_DEFAULT_VALUES: dict[str, Any] = {row.name: row.default for row in PARAMETERS}
_DEFAULTS = SamplingParams(**_DEFAULT_VALUES)
_LIMITED = tuple(row for row in PARAMETERS if row.range or row.max_items)


def integer_range(name: str) -> tuple[int, int]:
    """Return the lowest and highest value of an integer parameter."""
    ((low, high),) = (row.range for row in PARAMETERS if row.name == name and row.range)
    return int(low), int(high)


def check_sampling(
    given: SamplingParams, vocab_size: int, model_defaults: SamplingParams | None = None
) -> SamplingParams:
    """Return a copy with the defaults filled in, or raise INVALID_ARGUMENT for the first parameter out of range."""
    reject_unknown_fields("sampling", given)
    params = SamplingParams()
    params.CopyFrom(_DEFAULTS)
    if model_defaults is not None:
        params.MergeFrom(model_defaults)
    params.MergeFrom(given)
    for row in _LIMITED:
        value = getattr(params, row.name)
        if row.max_items:
            if value:
                _check_items(row, value, vocab_size)
        elif row.range and not row.range[0] <= value <= row.range[1]:
            raise invalid(f"sampling.{row.name}", f"{value} is not between {row.range[0]} and {row.range[1]}")
    return params


def clear_router_only(params: SamplingParams) -> None:
    """Remove the parameters that the router applies itself, before the rest go to a worker."""
    for name in _ROUTER_ONLY:
        params.ClearField(name)


def check_vocabulary(field: str, token_ids: Iterable[int], vocab_size: int) -> None:
    if (highest := max(token_ids, default=0)) >= vocab_size:
        raise invalid(field, f"token id {highest} is outside the vocabulary of {vocab_size} tokens")


def check_num_items(row: Parameter, count: int) -> None:
    if count > row.max_items:
        raise invalid(f"sampling.{row.name}", f"{count} entries exceed the limit of {row.max_items}")


def _check_items(row: Parameter, items: Any, vocab_size: int) -> None:
    field = f"sampling.{row.name}"
    check_num_items(row, len(items))
    if row.kind is Kind.STRINGS:
        if not all(0 < len(stop) <= MAX_STOP_CHARS for stop in items):
            raise invalid(field, f"each string must have 1 to {MAX_STOP_CHARS} characters")
        return
    check_vocabulary(field, items, vocab_size)
    if row.kind is Kind.TOKEN_BIASES and row.range:
        low, high = row.range
        for token_id, bias in items.items():
            if not low <= bias <= high:
                raise invalid(field, f"the value {bias} for token {token_id} is not between {low} and {high}")
