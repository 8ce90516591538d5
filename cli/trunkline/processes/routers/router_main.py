"""The entry point of one of a server's router processes. It stops when standard input closes."""

import asyncio
import os
import pickle
import socket
import sys
import time
from dataclasses import replace

from trunkline.processes.lifecycle import ServerContext, run_server, until_first
from trunkline.processes.routers.link import Charge, GroupState, Link, Queues, RouterSpec, Signal
from trunkline.processes.subprocess import end_with_parent
from trunkline_router.server import Router, tune_memory
from trunkline_router.telemetry.merged_metrics import Snapshot

_REPORT_SECONDS = 0.02
_CONNECT_SECONDS = 10.0  # How long a replacement waits for its workers, one of which may have died meanwhile.


class _Member:
    """A router, and its side of the link to the parent."""

    def __init__(self, spec: RouterSpec, link: Link, context: ServerContext) -> None:
        self._spec, self._link, self._terminating = spec, link, context.terminating
        self._router = router = Router(spec.config, context.tracer, shares_ports=True)
        router.dispatcher.share_rate_limits(spec.limiter, lambda tenant, tokens: link.send(Charge(tenant, tokens)))
        router.endpoint.read_metrics = self._scrape
        router.set_siblings_ready(False)
        self._workers: dict[str, asyncio.Task[None]] = {}
        self._other_queues: dict[int, Queues] = {}
        self._is_group_draining = False
        self._scrape_lock = asyncio.Lock()
        self._scraped: asyncio.Future[bytes] | None = None

    async def run(self) -> None:
        async with self._router.running(None):
            await until_first(self._serve(), self._receive(), self._report())

    async def _serve(self) -> None:
        spec, router, deadline = self._spec, self._router, time.monotonic() + _CONNECT_SECONDS
        while router.status.num_workers < spec.num_workers and time.monotonic() < deadline:
            if self._terminating.is_set():
                return
            await asyncio.sleep(_REPORT_SECONDS)
        listeners = [socket.socket(fileno=file) for file in spec.http_files]
        await router.listen(replace(spec.listen, http_listeners=listeners))
        self._link.send(router.status)  # At once, so that scrapes include its first request.
        await self._terminating.wait()
        # If only this process was told to stop, the others take the new connections.
        router.endpoint.pause_accepting(not self._is_group_draining)
        await router.drain(spec.process.drain_seconds)
        self._send_snapshot()

    async def _receive(self) -> None:
        async for message in self._link.messages():
            match message:
                case Charge(tenant, tokens):
                    self._spec.limiter.charge(tenant, tokens)
                case Queues(number):
                    self._other_queues[number] = message
                    self._apply_other_queues()
                case GroupState(workers, is_ready):
                    for address in self._workers.keys() - workers:
                        self._workers.pop(address).cancel()
                    self._workers |= {each: self._router.add_worker(each) for each in workers - self._workers.keys()}
                    self._router.set_siblings_ready(is_ready)
                case Signal.COLLECT:
                    self._send_snapshot()
                case Signal.DRAIN:
                    self._is_group_draining = True
                    self._router.endpoint.pause_accepting(False)
                    self._terminating.set()
                case bytes() if self._scraped is not None:
                    self._scraped.set_result(message)

    async def _report(self) -> None:
        """Tells the parent of each change to this router's status and queues."""
        sent: list[object] = [None, None]
        while True:
            backlogs = {
                (name, is_batch): queue.backlog
                for name, model in self._router.dispatcher.registry.models.items()
                for is_batch, queue in model.balancer.queues.items()
                if queue
            }
            for index, message in enumerate((self._router.status, Queues(self._spec.number, backlogs))):
                if message != sent[index]:
                    self._link.send(message)
                    sent[index] = message
            self._apply_other_queues()  # A model may have appeared.
            await asyncio.sleep(_REPORT_SECONDS)

    def _apply_other_queues(self) -> None:
        for name, model in self._router.dispatcher.registry.models.items():
            for is_batch, queue in model.balancer.queues.items():
                queue.elsewhere = [each.backlogs.get((name, is_batch), {}) for each in self._other_queues.values()]

    def _send_snapshot(self) -> None:
        vllm = self._router.dispatcher.vllm_metrics
        self._link.send(Snapshot(list(self._router.metrics.collect()), vllm.worker_counts if vllm else {}))

    async def _scrape(self) -> bytes:
        """Asks the parent once at a time, however many clients scrape or give up."""
        async with self._scrape_lock:
            if self._scraped is not None:
                await asyncio.shield(self._scraped)
            self._scraped = asyncio.get_running_loop().create_future()
            self._link.send(Signal.SCRAPE)
            return await asyncio.shield(self._scraped)


def main() -> None:
    spec: RouterSpec = pickle.load(sys.stdin.buffer)
    for file in (spec.link_file, *spec.http_files):
        os.set_inheritable(file, False)

    async def serve(context: ServerContext) -> None:
        end_with_parent()
        tune_memory()
        await _Member(spec, await Link.open(socket.socket(fileno=spec.link_file)), context).run()

    run_server(f"router-{spec.number}", spec.process.log_format, serve)


if __name__ == "__main__":
    main()
