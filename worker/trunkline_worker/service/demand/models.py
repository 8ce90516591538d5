"""Wakes a worker's language models and puts them to sleep, as `Turns` decides."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence

from trunkline_worker.config import StartupError
from trunkline_worker.service.demand.service import OnDemandService
from trunkline_worker.service.demand.turns import Move, Turns
from trunkline_worker.service.model_service import WorkerIdentity
from trunkline_worker.service.repository.model_set import ModelSet
from trunkline_worker.startup.loaded import OnDemandModel

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02  # While a model waits for room.
_IDLE_POLL_SECONDS = 0.25


class OnDemandModels:
    def __init__(
        self, models: Sequence[OnDemandModel], max_loaded: int, worker: WorkerIdentity, one_shots: ModelSet
    ) -> None:
        self._changed = asyncio.Event()
        self.turns = Turns([], max_loaded)
        self.services = [
            OnDemandService(model, worker, None if index else one_shots, self.turns, self._changed.set)
            for index, model in enumerate(models)
        ]
        self.turns.models = [service.place for service in self.services]

    async def start(self) -> None:
        """Wake every model once, which shows that it can and measures the time. The first ones stay awake."""
        for index, service in reversed(list(enumerate(self.services))):
            await self._make(self.turns.begin(service.place, is_wake=True, now=time.monotonic()))
            if service.place.error:
                raise StartupError(service.place.error)
            service.place.wake_seconds = service.load_seconds
            if index >= self.turns.max_loaded:
                await self._make(self.turns.begin(service.place, is_wake=False, now=time.monotonic()))

    async def run(self) -> None:
        """It never returns, and raises if an engine dies."""
        moving: asyncio.Task[None] | None = None
        try:
            while True:
                self._changed.clear()
                if moving is not None and moving.done():
                    moving.result()
                for service in self.services:
                    service.update_place()
                if move := self.turns.advance(time.monotonic()):
                    moving = asyncio.create_task(self._make(move))
                    moving.add_done_callback(lambda _: self._changed.set())
                for service in self.services:
                    service.follow_place()
                is_wanted = any(place.wanted_since is not None for place in self.turns.models)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS if is_wanted else _IDLE_POLL_SECONDS):
                        await self._changed.wait()
        finally:
            if moving is not None:
                moving.cancel()

    async def _make(self, move: Move) -> None:
        service, error = self.services[self.turns.models.index(move.model)], ""
        if move.is_wake:
            error = await service.wake()
        else:
            await service.sleep()
        self.turns.finish(now := time.monotonic(), error)
        if error:
            logger.error("%s", error)
        else:
            what = "woke" if move.is_wake else "went to sleep"
            logger.info("%s %s in %.2f s", move.model.name, what, now - move.began)
        service.follow_place()
