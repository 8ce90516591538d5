"""Follows what adapters the workers hold, and spreads run-time loads and unloads among them."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

import grpc

from trunkline_protos.adapter_directives import Directives, merged, newer
from trunkline_protos.adapters import LORA
from trunkline_protos.v1 import adapters_pb2
from trunkline_protos.v1.adapters_pb2_grpc import AdapterServiceStub
from trunkline_router.scheduling.adapters import HeldAdapters
from trunkline_router.workers.connection import WorkerConnection

CALL_ERRORS = (grpc.aio.AioRpcError, grpc.aio.UsageError)

_CALL_SECONDS = 30
_RETRY_SECONDS = 0.5
_RETURN_SECONDS = 300


class AdapterLink:
    """The adapters of one language model on one worker."""

    def __init__(self, connection: WorkerConnection, channel: grpc.aio.Channel, metadata: Sequence[Any]) -> None:
        stub: Any = AdapterServiceStub(channel)
        self.connection = connection
        self.model_name = connection.model.name
        self.report = adapters_pb2.HeldAdapters()
        self.directives: Directives = {}  # Those that the worker is known to have.
        self.serial = 0  # Of those directives.
        self.may_lag = asyncio.Event()
        self.watch = partial(stub.WatchAdapters, adapters_pb2.WatchAdaptersRequest(), metadata=metadata)
        self._stub, self._metadata = stub, metadata

    async def call(self, method: str, request: object, timeout: float | None = _CALL_SECONDS) -> Any:
        """Raises one of CALL_ERRORS, even if the call ends because the worker was lost and its channel was closed."""
        try:
            return await getattr(self._stub, method)(request, metadata=self._metadata, timeout=timeout)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            raise grpc.aio.UsageError("the worker was lost") from None


class AdapterLinks:
    """Keeps the newest directive for each name. New routers learn them from workers, and new workers from routers."""

    def __init__(self) -> None:
        self.links: dict[WorkerConnection, AdapterLink] = {}
        self.directives: Directives = {}
        self.held = defaultdict[str, dict[str, HeldAdapters]](dict)  # By model, and then by boot id.
        self._left_at: dict[str, float] = {}  # When each model last lost a worker.

    @property
    def recent_models(self) -> set[str]:
        """The models that have lost a worker lately, and so may be about to return."""
        return {model for model, then in self._left_at.items() if time.monotonic() - then < _RETURN_SECONDS}

    @contextlib.asynccontextmanager
    async def following(
        self, streams: Sequence[WorkerConnection], channel: grpc.aio.Channel, metadata: Sequence[Any]
    ) -> AsyncIterator[None]:
        """Follow a worker for the block, which begins once it and this router know the same directives."""
        links = {each: AdapterLink(each, channel, metadata) for each in streams if LORA in each.model.added_parameters}
        for link in links.values():
            await self._send(link, self.directives)
            link.may_lag.set()  # A directive may come before the block begins.
        self.links |= links
        tasks = [asyncio.create_task(loop(link)) for link in links.values() for loop in (self._watch, self._spread)]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            for connection, link in links.items():
                del self.links[connection]
                self.held[link.model_name].pop(connection.hello.boot_id, None)
                self._left_at[link.model_name] = time.monotonic()

    async def direct(self, directives: Directives) -> int:
        """Return how many workers took the directives. Any other gets them when it is back."""

        async def send(link: AdapterLink) -> bool:
            with contextlib.suppress(*CALL_ERRORS):
                await self._send(link, directives)
                return True
            return False

        self._learn(directives)
        return sum(await asyncio.gather(*map(send, self.links.values())))

    async def refresh(self, link: AdapterLink) -> None:
        """Learn at once what another router has just told this worker."""
        await self._send(link, {})

    async def _send(self, link: AdapterLink, directives: Directives) -> None:
        request = adapters_pb2.AdapterDirectives(directives=directives, serial=link.serial)
        self._receive(link, await link.call("DirectAdapters", request))

    def _receive(self, link: AdapterLink, message: adapters_pb2.AdapterDirectives) -> None:
        if message.serial > link.serial:
            link.directives, link.serial = merged({}, message.directives), message.serial
            link.may_lag.set()
            self._learn(link.directives)

    def _learn(self, directives: Directives) -> None:
        if newer(directives, self.directives):
            self.directives = merged(self.directives, directives)
            for link in self.links.values():
                link.may_lag.set()

    def _note(self, link: AdapterLink, report: adapters_pb2.HeldAdapters) -> None:
        link.report = report
        self.held[link.model_name][link.connection.hello.boot_id] = HeldAdapters(
            num_slots=max(1, report.num_slots),
            loaded=frozenset(report.loaded),
            in_use=frozenset(report.in_use),
            byte_seconds=report.byte_seconds,
        )

    async def _watch(self, link: AdapterLink) -> None:
        while True:
            with contextlib.suppress(*CALL_ERRORS):  # The worker's main stream decides whether it is lost.
                async for state in link.watch():
                    self._note(link, state.models[link.model_name])
                    if state.HasField("directives"):
                        self._receive(link, state.directives)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _spread(self, link: AdapterLink) -> None:
        while True:
            await link.may_lag.wait()
            link.may_lag.clear()
            try:
                if missing := newer(self.directives, link.directives):
                    await self._send(link, missing)
            except CALL_ERRORS:
                link.may_lag.set()
                await asyncio.sleep(_RETRY_SECONDS)
