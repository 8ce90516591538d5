"""The parent of a server's router processes. It holds the ports, replaces routers, and keeps what they share.

No request passes through it. It relays rate limit charges and queue sizes, and merges the metrics for each scrape.
"""

import asyncio
import contextlib
import logging
import pickle
import socket
import sys
import time
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from prometheus_client import generate_latest

from trunkline.processes.config import ProcessConfig
from trunkline.processes.lifecycle import AlreadyReportedError, until_first
from trunkline.processes.routers.link import Charge, GroupState, Link, Queues, RouterSpec, Signal
from trunkline.processes.subprocess import child_process, describe_exit
from trunkline_protos.transport.endpoint import ListenConfig
from trunkline_protos.transport.shared_ports import SharedPorts
from trunkline_router.config import RouterConfig
from trunkline_router.scheduling.admission import RefusalError
from trunkline_router.scheduling.rate_limit import RateLimiter
from trunkline_router.server import RouterStatus
from trunkline_router.telemetry.merged_metrics import MergedMetrics, Snapshot
from trunkline_worker.config import StartupError

logger = logging.getLogger(__name__)

MAX_SILENT_SECONDS = 30
MAX_STARTING_SECONDS = 120  # Until its first report. Many processes may be importing on few cores.
_CHECK_SECONDS = 5
_SNAPSHOT_SECONDS = 1.0  # A scrape then goes on with a router's previous snapshot.
_STOP_SECONDS = 7.0
_MAX_RESTART_DELAY_SECONDS = 30.0
_MODULE = "trunkline.processes.routers.router_main"


@dataclass(eq=False, kw_only=True)
class _Child:
    number: int
    process: Process
    link: Link
    queues: Queues
    status: RouterStatus | None = None
    snapshot_due: asyncio.Future[None] | None = None
    silent_seconds: int = 0

    @property
    def is_listening(self) -> bool:
        return self.status is not None and self.status.is_listening


class RouterGroup:
    """It is run like a `Router`."""

    def __init__(self, config: RouterConfig, process: ProcessConfig, size: int) -> None:
        if sys.platform != "linux":
            raise StartupError("--api-server-count above 1 needs Linux, which spreads connections over processes")
        self._config, self._process, self._size = config, process, size
        self._children: dict[int, _Child] = {}
        self._workers: set[str] = set()
        self._state = GroupState(frozenset(), is_ready=False)
        self._limiter = RateLimiter(config.tenant_tokens_per_minute, time.monotonic)
        self._metrics = MergedMetrics()
        self._collecting = asyncio.Lock()
        self._started, self._draining = asyncio.Event(), asyncio.Event()
        self._supervisors: list[asyncio.Task[None]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def status(self) -> RouterStatus:
        """The status of the router that has the fewest workers."""
        statuses = [child.status for child in self._children.values() if child.status]
        return min(statuses, key=lambda status: (status.num_workers, not status.problem), default=RouterStatus())

    @contextlib.asynccontextmanager
    async def running(self, listen: ListenConfig) -> AsyncIterator[None]:
        """The block begins once every router listens. At its end, they have all exited."""
        for tls in filter(None, (listen.grpc_tls, listen.http_tls)):
            tls.context()  # A bad file is reported once, not by each router.
        self.endpoint = SharedPorts(listen)
        self._listen = replace(listen, grpc_port=self.endpoint.grpc_port)
        with contextlib.closing(self.endpoint):
            try:
                self._supervisors = [self._spawn(self._supervise(number)) for number in range(1, self._size + 1)]
                await until_first(self._started.wait(), *map(asyncio.shield, self._supervisors))
                self._spawn(self._check_periodically())
                yield
            finally:
                self._draining.set()
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)

    def add_worker(self, address: str) -> asyncio.Task[None]:
        """Has every router connect to a worker. Cancel the returned task to stop."""

        async def hold() -> None:
            self._workers.add(address)
            try:
                self._on_change()
                await asyncio.Event().wait()
            finally:
                self._workers.discard(address)
                self._on_change()

        return self._spawn(hold())

    async def drain(self, grace_seconds: float) -> None:
        self._draining.set()
        self._broadcast(Signal.DRAIN)
        await asyncio.wait(self._supervisors, timeout=grace_seconds + _STOP_SECONDS)

    async def _supervise(self, number: int) -> None:
        """Runs a router, and replaces it whenever it exits. Only a failure of its first start stops the server."""
        delay, num_workers = 0.0, 0
        while not self._draining.is_set():
            try:
                child = await self._run_child(number, max(num_workers, self.status.num_workers))
            except OSError as error:  # The machine has no room for another process now.
                outcome, is_reported = f"could not be started: {error}", False
            else:
                outcome, is_reported = describe_exit(await child.process.wait()), child.process.returncode == 1
                if child.status is not None and child.is_listening:
                    delay, num_workers = 0.0, child.status.num_workers
            if not self._started.is_set():
                raise AlreadyReportedError if is_reported else StartupError(f"router-{number} {outcome} at its start")
            if not self._draining.is_set():
                logger.warning("router-%d %s; replacing it", number, outcome)
                self._metrics.num_restarts += 1
                await until_first(asyncio.sleep(delay), self._draining.wait())
                delay = min(2 * delay + 1, _MAX_RESTART_DELAY_SECONDS)

    async def _run_child(self, number: int, num_workers: int) -> _Child:
        ours, theirs = socket.socketpair()
        link_file, http_files = theirs.fileno(), [listener.fileno() for listener in self.endpoint.http_listeners]
        with theirs, contextlib.closing(await Link.open(ours)) as link:
            async with child_process(_MODULE, stop_seconds=_STOP_SECONDS, pass_fds=[link_file, *http_files]) as process:
                theirs.close()  # Now the link ends when the router exits.
                spec = RouterSpec(
                    number=number,
                    config=self._config,
                    process=self._process,
                    listen=self._listen,
                    link_file=link_file,
                    http_files=http_files,
                    limiter=self._limiter,
                    num_workers=num_workers,
                )
                assert process.stdin is not None
                process.stdin.write(pickle.dumps(spec))
                child = _Child(number=number, process=process, link=link, queues=Queues(number, {}))
                await self._follow(child)
        return child

    async def _follow(self, child: _Child) -> None:
        """Handles a router's messages until it exits."""
        for each in (self._state, *(other.queues for other in self._children.values())):
            child.link.send(each)
        if self._draining.is_set():
            child.link.send(Signal.DRAIN)
        self._children[child.number] = child
        try:
            self._on_change()
            async for message in child.link.messages():
                self._handle(child, message)
        finally:
            del self._children[child.number]
            self._metrics.retire(child.number)
            _end_wait_for_snapshot(child)
            self._broadcast(Queues(child.number, {}))
            self._on_change()

    def _handle(self, child: _Child, message: object) -> None:
        child.silent_seconds = 0
        match message:
            case Charge(tenant, tokens):
                with contextlib.suppress(RefusalError):
                    self._limiter.check(tenant)  # This forgets the buckets that have refilled.
                self._limiter.charge(tenant, tokens)
                self._broadcast(message, but=child)
            case Queues():
                child.queues = message
                self._broadcast(message, but=child)
            case RouterStatus():
                child.status = message
                self._on_change()
            case Snapshot():
                self._metrics.update(child.number, message)
                _end_wait_for_snapshot(child)
            case Signal.SCRAPE:
                self._spawn(self._answer_scrape(child))

    def _on_change(self) -> None:
        """The server is ready only when every router that takes clients is, because a probe reaches just one."""
        listening = [child.status for child in self._children.values() if child.status and child.is_listening]
        self.endpoint.set_gate(is_open=len(listening) < len(self._children))
        if len(listening) == self._size:
            self._started.set()
        is_ready = self._started.is_set() and all(status.models for status in listening)
        if (state := GroupState(frozenset(self._workers), is_ready)) != self._state:
            self._state = state
            self._broadcast(state)

    async def _answer_scrape(self, child: _Child) -> None:
        await self._collect()
        child.link.send(generate_latest(self._metrics))

    async def _collect(self) -> None:
        """Gets a new snapshot from each router, except those that have yet to send the one before."""
        async with self._collecting:
            due = []
            for child in self._children.values():
                if child.is_listening and child.snapshot_due is None:
                    child.snapshot_due = asyncio.get_running_loop().create_future()
                    due.append(child.snapshot_due)
                    child.link.send(Signal.COLLECT)
            if due:
                await asyncio.wait(due, timeout=_SNAPSHOT_SECONDS)

    async def _check_periodically(self) -> None:
        """Saves the routers' counters, kills a router that hangs, and looks for a stranger on the gRPC port."""
        has_stranger = False
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            # Checks are counted instead of reading a clock, so that a pause of the whole server blames nobody.
            for child in self._children.values():
                child.silent_seconds += _CHECK_SECONDS
                limit = MAX_STARTING_SECONDS if child.status is None else MAX_SILENT_SECONDS
                if child.silent_seconds > limit and child.process.returncode is None:
                    logger.warning("router-%d has not answered for %d s; killing it", child.number, limit)
                    child.process.kill()
            await self._collect()
            if self.endpoint.is_wildcard:
                had_stranger = has_stranger
                has_stranger = await asyncio.to_thread(self.endpoint.count_grpc_listeners) > self._size
                if has_stranger and not had_stranger:
                    port = self.endpoint.grpc_port
                    logger.error(
                        "Another program listens on port %d (--grpc-port), and takes some of its clients", port
                    )

    def _broadcast(self, message: object, but: _Child | None = None) -> None:
        for child in self._children.values():
            if child is not but:
                child.link.send(message)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _end_wait_for_snapshot(child: _Child) -> None:
    if child.snapshot_due is not None:
        child.snapshot_due.set_result(None)
        child.snapshot_due = None
