"""Reads a text model's options from a KServe request's parameters, which have the names of `TextOptions`."""

from collections.abc import MutableMapping
from typing import Any

from trunkline_protos.errors import invalid
from trunkline_protos.kserve.kserve_pb2 import InferParameter
from trunkline_protos.repository import to_parameter, value_of
from trunkline_protos.v1.inference_pb2 import TextOptions
from trunkline_protos.v1.worker_pb2 import InferRequest
from trunkline_router.config import Account
from trunkline_router.oneshot.worker_call import WorkerCall
from trunkline_router.workers.oneshot_model import TEXT_OPTIONS, TEXT_TASKS, ServedOneShotModel

MAX_OPTION_CHARS = 8192  # An instruction is tokenized again with each text.
TOKENIZE = "tokenize"  # The parameter that asks for a text's tokens, and not for the model's outputs.

_PROMPTED = ("embed", "rerank", "classify-text")
# Each option's type, and the tasks that it applies to.
_OPTIONS: dict[str, tuple[type, tuple[str, ...]]] = {
    "prompt_name": (str, _PROMPTED),
    "input_type": (str, ("embed",)),
    "instruction": (str, _PROMPTED),
    "truncate_prompt_tokens": (int, TEXT_TASKS),
    "truncation_side": (str, _PROMPTED),
    "max_tokens_per_query": (int, ("rerank",)),
    "max_tokens_per_doc": (int, ("embed", "rerank")),
    "dimensions": (int, ("embed",)),
    "use_activation": (bool, TEXT_TASKS),
    "add_special_tokens": (bool, ("embed", "classify-text", "classify-tokens")),
    "cache_salt": (str, TEXT_TASKS),
}
_EXPECTED: dict[type, str] = {
    str: f"a string of up to {MAX_OPTION_CHARS} characters",
    int: "a non-negative integer",
    bool: "true or false",
}


def take_text_options(
    parameters: MutableMapping[str, InferParameter], model: ServedOneShotModel, account: Account, auto_truncate: bool
) -> InferRequest:
    """Remove the options from `parameters`, and return them as fields of the call to the worker."""
    call = InferRequest(truncate=auto_truncate and "truncate" not in parameters)  # An ensemble's text steps obey it.
    if model.task not in TEXT_TASKS:
        return call
    call.tokenize = TOKENIZE in parameters and parameters.pop(TOKENIZE).bool_param
    for name in [name for name in _OPTIONS if name in parameters]:
        value = value_of(parameters.pop(name))
        if (name, value) == ("truncate_prompt_tokens", -1):
            call.truncate = True
        elif _changes_answer(name, value, model, call.tokenize):
            setattr(call.text_options, name, value)
    # As for generation, the length prefix stops a crafted salt from spelling another account's namespace.
    call.text_options.cache_salt = f"{len(account.cache)} {account.cache}{call.text_options.cache_salt}"
    return call


def add_text_options(call: WorkerCall, options: InferRequest, model: ServedOneShotModel) -> None:
    """Put the options in a checked call. Each text is computed with the instruction, so each is charged for it."""
    call.head.MergeFrom(options)
    if instruction := options.text_options.instruction:
        rows = call.head.request.inputs[0].shape[0]
        call.head.charge = model.charge(rows, sum(map(len, call.raw_inputs)) + rows * len(instruction.encode()))


def needed_features(call: InferRequest, model: ServedOneShotModel) -> frozenset[str]:
    """What a worker must support to obey the call. One that ignores `cache_salt` has no cache to keep apart."""
    names = {field.name for field, _ in call.text_options.ListFields()} - {"cache_salt"}
    if "dimensions" in names and call.text_options.dimensions == _width_of(model):
        names.remove("dimensions")  # It matters only with a saved `truncate_dim`, which older workers do not apply.
    return frozenset([TEXT_OPTIONS] if names or call.tokenize else [])


def as_parameters(options: TextOptions) -> dict[str, InferParameter]:
    parameters = {}
    for field, value in options.ListFields():
        if field.name == "reject_long_texts":
            parameters["truncate"] = InferParameter(bool_param=False)
        else:
            parameters[field.name] = to_parameter(value)
    return parameters


def _changes_answer(name: str, value: Any, model: ServedOneShotModel, tokenizes: bool) -> bool:
    """Check one option. One that has no effect is left out, so that workers of an earlier release can serve it."""
    (kind, tasks), field = _OPTIONS[name], f"parameters.{name}"
    if not _is_valid(value, kind):
        raise invalid(field, f"expected {_EXPECTED[kind]}")
    if name == "add_special_tokens" and (value or tokenizes):
        return not value
    if name == "truncation_side" and value not in ("left", "right"):
        raise invalid(field, "expected left or right")
    if model.task not in tasks and (name, value) != ("truncation_side", "right"):
        raise invalid(field, f"it does not apply to {model.name}, whose task is {model.task}")
    if name == "dimensions" and not 0 < value <= (width := _width_of(model)):
        raise invalid(field, f"this model's embeddings have {width} dimensions, so expected 1 to {width}")
    return True


def _is_valid(value: object, kind: type) -> bool:
    if isinstance(value, str):
        return kind is str and len(value) <= MAX_OPTION_CHARS
    return isinstance(value, int) and type(value) is kind and 0 <= value < 2**32


def _width_of(model: ServedOneShotModel) -> int:
    return next(each.dims[0] for each in model.version("")[1].output if each.name == "embedding")
