"""The gRPC service through which routers watch a worker's repositories, and load and unload their models."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from trunkline_protos import errors
from trunkline_protos.repository import EXPLICIT, NONE, POLL, newer_directives
from trunkline_protos.v1 import repository_pb2_grpc
from trunkline_protos.v1.repository_pb2 import Catalog, ControlRequest, DecoupledResponse, Directive, WatchRequest
from trunkline_protos.v1.worker_pb2 import InferRequest, InferResponse
from trunkline_worker.config import StartupError
from trunkline_worker.service.repository.decoupled import run_decoupled
from trunkline_worker.service.repository.model_set import ModelSet

if TYPE_CHECKING:
    from trunkline_worker.oneshot.repository.manager import Repository

logger = logging.getLogger(__name__)


class RepositoryService(repository_pb2_grpc.RepositoryServiceServicer):
    """Runs on the event loop. Models load on a thread, one update at a time, while the others keep serving."""

    def __init__(self, models: ModelSet, loaded: asyncio.Future[Any], is_draining: Callable[[], bool]) -> None:
        self._is_draining = is_draining
        self._models = models
        self._loaded = loaded
        self._index: dict[str, list[str]] = {}
        self._directives: dict[str, Directive] = {}
        # An event for each model whose directive waits for an update, and for each that the latest update took.
        self._pending: dict[str, asyncio.Event] = {}
        self._obeying: dict[str, asyncio.Event] = {}
        self._catalog = Catalog()
        self._started, self._has_work, self._changed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._listing = asyncio.Lock()
        self._is_closed = False

    async def Watch(self, request: WatchRequest, context: Any) -> AsyncIterator[Catalog]:
        await self._started.wait()
        while not self._is_closed:
            changed = self._changed
            yield self._catalog
            if self._catalog.control_mode not in (POLL, EXPLICIT):
                return
            await changed.wait()

    async def Control(self, request: ControlRequest, context: Any) -> Catalog:
        await self._started.wait()
        if (repository := self._models.repository) is None:
            return self._catalog
        if repository.flags.model_control_mode == EXPLICIT:
            await self._list(repository)
            for name, directive in newer_directives(request.directives, self._directives).items():
                self._directives[name] = directive
                self._pending.setdefault(name, asyncio.Event())
                self._has_work.set()
            self._publish(repository)
            events = self._obeying | self._pending
            for name in events.keys() & set(request.directives):
                await events[name].wait()
        return self._catalog

    async def InferDecoupled(self, request: InferRequest, context: Any) -> None:  # type: ignore[override]
        await self._started.wait()
        outcome = InferResponse(has_no_room=True)
        try:
            if not self._is_draining():
                outcome = await run_decoupled(
                    self._models, request, lambda each: context.write(DecoupledResponse(response=each))
                )
        except errors.TrunklineError as error:
            outcome = InferResponse(error=errors.to_proto(error))
        await context.write(DecoupledResponse(outcome=outcome))

    async def keep_updated(self) -> None:
        """Obey directives, or poll the files, until cancelled."""
        await asyncio.shield(self._loaded)
        if (repository := self._models.repository) is not None:
            await self._list(repository)
            self._publish(repository)
        self._started.set()
        while repository is not None and repository.flags.model_control_mode != NONE:
            try:
                await (self._poll if repository.flags.model_control_mode == POLL else self._obey)(repository)
            except StartupError as error:  # A repository that cannot be listed, such as a lost mount, changes nothing.
                logger.warning("%s", error)
            except Exception:  # If this loop ended, polling would stop and every load would wait for ever.
                logger.exception("The repository could not be updated")
            self._models.follow_repository()
            self._publish(repository)
            for obeyed in self._obeying.values():
                obeyed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def _poll(self, repository: "Repository") -> None:
        await asyncio.sleep(repository.flags.repository_poll_secs)
        self._index = await asyncio.to_thread(repository.index)
        await _on_daemon_thread(partial(repository.update, self._index, reload=self._index))

    async def _obey(self, repository: "Repository") -> None:
        await self._has_work.wait()
        self._has_work.clear()
        self._obeying, self._pending = self._pending, {}
        known = self._index.keys() | repository.states.keys()  # To reload a model whose folder is gone is an error.
        loads = {name for name in self._obeying if self._directives[name].load and name in known}
        unloads = {name for name in self._obeying if not self._directives[name].load}
        repository.forget_failures(loads)
        await _on_daemon_thread(partial(repository.update, (repository.states.keys() | loads) - unloads, reload=loads))

    async def _list(self, repository: "Repository") -> None:
        async with self._listing:
            with contextlib.suppress(StartupError):  # The next update logs it.
                self._index = await asyncio.to_thread(repository.index)

    def _publish(self, repository: "Repository") -> None:
        catalog = Catalog(
            serial=self._catalog.serial, control_mode=repository.flags.model_control_mode, directives=self._directives
        )
        catalog.fixed_models[:] = sorted(self._models.loads().keys() - self._models.loaded.keys())
        for name, steps in self._index.items():
            catalog.entries[name].steps[:] = steps
        for name, state in self._models.states.items():
            entry = catalog.entries[name]
            entry.error, entry.loaded_at = state.error, state.loaded_at
            if loaded := self._models.loaded.get(name):
                entry.model.CopyFrom(loaded.description)
        if catalog != self._catalog:
            catalog.serial += 1
            self._catalog = catalog
            self._changed.set()
            self._changed = asyncio.Event()


async def _on_daemon_thread(work: Callable[[], None]) -> None:
    """Unlike `asyncio.to_thread`, this lets the worker exit in the middle of a long load."""
    done = Future[None]()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="repository", daemon=True).start()
    await asyncio.wrap_future(done)
