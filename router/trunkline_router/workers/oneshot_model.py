"""Describes a one-shot model to admission control and load balancing, which measure all work in tokens."""

from dataclasses import dataclass, field

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_protos.kserve.kserve_pb2 import ModelConfig
from trunkline_protos.load import Load, Speeds
from trunkline_protos.v1 import worker_pb2
from trunkline_router.scheduling.worker_view import Capacity, WorkerView
from trunkline_router.workers.models import ServedModel

TEXT_TASKS = ("embed", "rerank", "classify-text", "classify-tokens")
TEXT_OPTIONS = "text options"  # What a request with `TextOptions` needs of its worker. Older ones would ignore them.
_UNLIMITED = 1 << 40
_TYPICAL_ROW_TOKENS = 32


@dataclass(eq=False, kw_only=True)
class ServedOneShotModel(ServedModel):
    """A model that answers in one forward pass, such as an embedder, a reranker or a classifier."""

    description: worker_pb2.OneShotModel
    digests: set[str] = field(default_factory=set)  # Every digest that a worker has given for this revision.

    def version(self, wanted: str) -> tuple[str, ModelConfig]:
        """Return the name and config of a version. An empty `wanted` means the latest."""
        versions = {str(number): self.description.versions[number] for number in sorted(self.description.versions)}
        if (version := wanted or list(versions)[-1]) not in versions:
            problem = f"model_version: {wanted[:40]!r} is not among {', '.join(versions)}"
            raise TrunklineError(grpc.StatusCode.NOT_FOUND, problem, "model_version")
        return version, versions[version]

    def charge(self, rows: int, num_bytes: int) -> int:
        """Estimate a request's cost in tokens.

        It grows with a text's length, but is fixed for an image or a tensor row.
        """
        if self.task not in TEXT_TASKS:
            return rows * _TYPICAL_ROW_TOKENS
        return min(max(rows, num_bytes // 4), rows * self.description.max_length)


def new_view(description: worker_pb2.OneShotModel, boot_id: str, batch_pool: bool) -> WorkerView:
    """Create the balancer's view of one worker for this model.

    The worker gets enough slots to fill its next batches and its own queue. Other requests wait in the router, where
    tenants are queued fairly.
    """
    config = description.versions[max(description.versions)]
    running = max(1, config.max_batch_size) * sum(group.count for group in config.instance_group)
    slots = max(64, 2 * running, running + config.dynamic_batching.default_queue_policy.max_queue_size + 1)
    speeds = Speeds(token_seconds=description.row_seconds / _TYPICAL_ROW_TOKENS)
    capacity = Capacity(
        max_num_seqs=slots,
        max_model_len=_UNLIMITED,
        num_pages=_UNLIMITED,
        page_size=1,
        batch_pool=batch_pool,
        added_parameters=frozenset([TEXT_OPTIONS] if description.HasField("text") else []),
    )
    return WorkerView(boot_id, capacity, speeds)


def report_load(view: WorkerView, load: worker_pb2.OneShotLoad) -> None:
    """Update the view from a heartbeat.

    This router's own requests stay in the view until they end, so only the load from other routers is added.
    """
    others = max(0, load.held_tokens - sum(ticket.prompt_tokens for ticket in view.tickets.values()))
    speeds = Speeds(token_seconds=load.token_seconds) if load.HasField("token_seconds") else view.speeds
    view.report(Load(queued_tokens=others), speeds, acknowledged=0)
