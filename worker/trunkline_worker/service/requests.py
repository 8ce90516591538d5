"""Tracks the connected routers' streams, and which router, request and choice each sequence belongs to."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from trunkline_protos.v1 import worker_pb2
from trunkline_protos.wire import PROBATION_TOKENS
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.service.adapters.host_cache import Lease
from trunkline_worker.telemetry.traces import RequestTraces

MAX_SEQUENCES = 32768  # The limit for all routers together, since they cannot see each other's queues.
TOKENS_PER_SEQUENCE = 2048


@dataclass(eq=False, kw_only=True)
class RouterStream:
    """The state of one router's `Connect` call. Request ids are unique only within a stream."""

    # The messages to write to the stream. None ends it.
    outbox: asyncio.Queue[worker_pb2.WorkerMessage | None] = field(default_factory=asyncio.Queue)
    # For each unfinished request, the sequence id of each unfinished choice.
    requests: dict[int, dict[int, int]] = field(default_factory=dict)
    # The requests that have not reached the scheduler, and so are not in the reported load, in the order of their ids.
    unacknowledged: dict[int, None] = field(default_factory=dict)
    acknowledged_request_id: int = 0
    compiling: dict[int, asyncio.Task[None]] = field(default_factory=dict)  # By request id.
    adapters: dict[int, Lease] = field(default_factory=dict)  # By request id.
    num_heartbeats: int = 0
    reads_residency: bool = False  # The router knows that models may sleep.

    def sequence_ids(self, request_id: int, choice: int | None = None) -> list[int]:
        """Return the ids of a request's unfinished sequences, or of just one choice."""
        return [each for index, each in self.requests.get(request_id, {}).items() if choice in (None, index)]

    def overtaken_request_ids(self) -> list[int]:
        """Return the unacknowledged requests that a later one has overtaken, because their grammars are compiling."""
        return list(takewhile(lambda each: each < self.acknowledged_request_id, self.unacknowledged))


class Owner(NamedTuple):
    """Where a sequence's output goes, and what it is charged."""

    router: RouterStream
    request_id: int
    choice: int
    tenant: str
    size: int  # See `_sizes`.


def _sizes(submit: worker_pb2.Submit) -> list[int]:
    """Return each choice's charge against MAX_SEQUENCES. Each holds a copy of its prompt, so long ones count as more.

    A request's charge is capped, so that the largest still fits on a busy worker, though never beside another like it.
    """
    most = max(1, 3 * MAX_SEQUENCES // 8 // max(1, len(submit.choices)))
    lengths = (len(submit.prompt_token_ids) + len(choice.token_ids) for choice in submit.choices)
    return [min(most, 1 + length // TOKENS_PER_SEQUENCE) for length in lengths]


class RequestTable:
    """The unfinished generation requests of all routers. Only the event loop uses it."""

    def __init__(self, traces: RequestTraces, on_end: Callable[[tuple[RouterStream, int]], None]) -> None:
        self._on_end = on_end
        self.owners: dict[int, Owner] = {}  # By sequence id.
        self._traces = traces
        self._size = 0
        self._tenant_sizes: Counter[str] = Counter()
        self._suspect: tuple[RouterStream, int] | None = None
        self._probation_tokens = 0  # What the suspect has yet to generate.

    @property
    def has_suspect(self) -> bool:
        """Whether a request that may have crashed other workers is here. Only one is accepted at a time."""
        if self._suspect is None:
            return False
        router, request_id = self._suspect
        return request_id in router.requests and self._probation_tokens > 0

    def has_room(self, submit: worker_pb2.Submit) -> bool:
        """Whether the request may be added. A tenant gets up to half of what the others leave, so room is left."""
        if submit.suspect and self.has_suspect:
            return False
        size = sum(_sizes(submit))
        held = self._tenant_sizes[submit.tenant]
        return not self._size or 2 * (held + size) <= MAX_SEQUENCES - (self._size - held)

    def add(self, router: RouterStream, request_id: int, submit: worker_pb2.Submit, sequences: list[Sequence]) -> None:
        if submit.suspect:
            self._suspect, self._probation_tokens = (router, request_id), PROBATION_TOKENS * len(sequences)
        router.requests[request_id] = {sequence.sampling.choice: sequence.id for sequence in sequences}
        router.unacknowledged[request_id] = None
        for sequence, size in zip(sequences, _sizes(submit), strict=True):
            self.owners[sequence.id] = Owner(
                router=router, request_id=request_id, choice=sequence.sampling.choice, tenant=submit.tenant, size=size
            )
            self._size += size
            self._tenant_sizes[submit.tenant] += size
        self._traces.begin(submit.trace_headers, [sequence.id for sequence in sequences])

    def acknowledge(self, sequence_ids: Iterable[int]) -> None:
        """Note that these sequences have reached the scheduler, so that their requests count in the worker's load."""
        for owner in filter(None, map(self.owners.get, sequence_ids)):
            owner.router.unacknowledged.pop(owner.request_id, None)
            owner.router.acknowledged_request_id = max(owner.router.acknowledged_request_id, owner.request_id)

    def count_tokens(self, owner: Owner, num_tokens: int) -> None:
        if self._suspect is not None and self._suspect == owner[:2]:
            self._probation_tokens -= num_tokens

    def remove(self, sequence_ids: Iterable[int]) -> None:
        """Drop sequences that finished or were cancelled. A request is dropped with its last sequence."""
        for sequence_id in sequence_ids:
            router, request_id, choice, tenant, size = self.owners.pop(sequence_id)
            self._traces.end(sequence_id)
            self._size -= size
            self._tenant_sizes[tenant] -= size
            if not self._tenant_sizes[tenant]:
                del self._tenant_sizes[tenant]
            del router.requests[request_id][choice]
            if not router.requests[request_id]:
                del router.requests[request_id]
                self._on_end((router, request_id))
                router.unacknowledged.pop(request_id, None)
                if task := router.compiling.pop(request_id, None):
                    task.cancel()
                if lease := router.adapters.pop(request_id, None):
                    lease.close()
