"""What routers and workers share about Triton repositories."""

from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.message import Message

from trunkline_protos.kserve.kserve_pb2 import InferParameter
from trunkline_protos.v1.repository_pb2 import Directive

CONTROL_MODES = NONE, POLL, EXPLICIT = "none", "poll", "explicit"
# A router adds this parameter to a request for a model that can be reloaded. It names the revision whose config the
# request was checked against. Clients cannot set it, since Triton reserves the prefix.
REVISION_PARAMETER = "triton_revision"
FINAL_PARAMETER = "triton_final_response"  # On a stream, whether a response is its request's last.
EMPTY_FINAL_PARAMETER = "triton_enable_empty_final_response"  # Asks for a last response even if it has no tensors.


def newer_directives(given: Mapping[str, Directive], known: Mapping[str, Directive]) -> dict[str, Directive]:
    """Return those of `given` that win over what is known."""
    return {
        name: Directive(stamp=each.stamp, load=each.load)
        for name, each in given.items()
        if name not in known or (each.stamp, each.load) > (known[name].stamp, known[name].load)
    }


def with_steps(names: Iterable[str], steps: Mapping[str, Iterable[str]]) -> set[str]:
    """Return the names, and those of every model that their ensembles reach."""
    found, pending = set[str](), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += steps.get(name, ())
    return found


def value_of(parameter: InferParameter) -> Any:
    """Return the parameter's value, whatever its type, or None if it has none."""
    kind = parameter.WhichOneof("parameter_choice")
    return kind and getattr(parameter, kind)


def to_parameter(value: bool | int | float | str) -> InferParameter:
    """The inverse of `value_of`. Raises ValueError for an integer of over 64 bits."""
    if isinstance(value, bool):
        return InferParameter(bool_param=value)
    if isinstance(value, int):
        return InferParameter(int64_param=value) if value < 2**63 else InferParameter(uint64_param=value)
    return InferParameter(double_param=value) if isinstance(value, float) else InferParameter(string_param=value)


def to_json(message: Message) -> dict[str, Any]:
    """Convert a message to JSON as Triton does: defaults are included, and 64-bit integers are numbers."""

    def serialize(field: Any, value: Any) -> Any:
        if isinstance(value, Message):
            return to_json(value)
        return field.enum_type.values_by_number[value].name if field.enum_type else value

    found: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if hasattr(value, "items"):
            found[field.name] = {str(key): serialize(field, value[key]) for key in sorted(value)}
        elif hasattr(value, "extend"):
            found[field.name] = [serialize(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            found[field.name] = serialize(field, value)
    return found
