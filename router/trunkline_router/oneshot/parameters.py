"""Reads a KServe request's parameters as Triton does: one that the model has no use for is no error."""

from collections.abc import Mapping

from trunkline_protos.errors import invalid
from trunkline_protos.kserve.kserve_pb2 import InferParameter, ModelConfig
from trunkline_protos.repository import EMPTY_FINAL_PARAMETER, REVISION_PARAMETER, value_of
from trunkline_protos.v1.worker_pb2 import InferRequest
from trunkline_router.workers.oneshot_model import ServedOneShotModel

_READS_PARAMETERS = ("python", "ensemble")


def read_parameters(
    given: Mapping[str, InferParameter], call: InferRequest, config: ModelConfig, model: ServedOneShotModel
) -> bool:
    """Copy the request's parameters into `call`, and return whether it asks for the batch pool."""
    batching = config.dynamic_batching
    level, pool = batching.default_priority_level, "interactive"
    timeout = batching.default_queue_policy.default_timeout_microseconds
    for name, parameter in given.items():
        field, value = f"parameters.{name[:60]}", value_of(parameter)
        if name in ("priority", "timeout") and (type(value) is not int or value < 0):
            raise invalid(field, "expected a whole number that is not negative")
        if name == "priority":
            level = value if 0 < value <= batching.priority_levels else level
        elif name == "timeout":
            if config.platform == "ensemble":  # It has no queue, so its steps' policies decide.
                call.request.parameters[name].CopyFrom(parameter)
            if batching.default_queue_policy.allow_timeout_override:
                timeout = min(filter(None, (timeout, value)), default=0)  # It can only get shorter.
        elif name == "pool" and value in ("interactive", "batch"):
            pool = value
        elif name.startswith("triton_"):
            if name != EMPTY_FINAL_PARAMETER:
                raise invalid(field, "names that start with triton_ are reserved")
        elif config.platform in _READS_PARAMETERS:
            call.request.parameters[name].CopyFrom(parameter)
        elif name == "truncate" and type(value) is bool and (model.description.max_length or not value):
            call.truncate = value
        elif name in ("truncate", "pool"):
            raise invalid(field, "this model does not support that value")
    if model.is_reloadable:
        call.request.parameters[REVISION_PARAMETER].string_param = model.description.revision
    call.priority, call.timeout_seconds = level - batching.default_priority_level, timeout / 1e6
    return pool == "batch"
