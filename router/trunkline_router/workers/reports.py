"""Converts what a worker reports about itself to the plain data that scheduling uses."""

from trunkline_protos.load import Load, Speeds
from trunkline_protos.residency import ModelState, Residency
from trunkline_protos.v1 import inference_pb2, worker_pb2
from trunkline_protos.v1.inference_pb2 import WorkerInfo


def load_from_proto(load: worker_pb2.Load) -> Load:
    return Load(
        running_sequences=load.running_sequences,
        waiting_sequences=load.waiting_sequences,
        paused_sequences=load.paused_sequences,
        used_pages=load.used_pages,
        evictable_pages=load.evictable_pages,
        cached_pages=load.cached_pages,
        host_page_seconds=load.host_page_seconds,
        disk_page_seconds=load.disk_page_seconds,
        waiting_pages=load.waiting_pages,
        context_tokens=load.context_tokens,
        queued_tokens=load.queued_tokens,
        background_sequences=load.background_sequences,
        background_pages=load.background_pages,
        largest_tenant=load.largest_tenant,
        largest_tenant_weight=load.largest_tenant_weight,
        largest_tenant_surplus=load.largest_tenant_surplus,
    )


def speeds_from_proto(speeds: worker_pb2.Speeds) -> Speeds:
    return Speeds(
        step_seconds=speeds.step_seconds,
        token_seconds=speeds.token_seconds,
        context_token_seconds=speeds.context_token_seconds,
        attention_pair_seconds=speeds.attention_pair_seconds,
    )


def residency_from_proto(residency: worker_pb2.Residency) -> Residency:
    fields = {name: getattr(residency, name) for name in Residency._fields}
    return Residency(**fields)._replace(state=ModelState(residency.state))


def describe_worker(fixed: WorkerInfo, residency: Residency | None) -> WorkerInfo:
    info = WorkerInfo()
    if residency is not None:
        state = inference_pb2.ModelState.ValueType(residency.state)
        info = WorkerInfo(state=state, wake_seconds=residency.wake_seconds, wake_error=residency.error)
    info.MergeFrom(fixed)
    return info
