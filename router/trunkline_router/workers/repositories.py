"""The router's view of its workers' Triton repositories, and the loads and unloads that it spreads among them."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import grpc

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.repository import EXPLICIT, POLL, newer_directives, with_steps
from trunkline_protos.v1.repository_pb2 import (
    Catalog,
    CatalogEntry,
    ControlRequest,
    DecoupledResponse,
    Directive,
    WatchRequest,
)
from trunkline_protos.v1.repository_pb2_grpc import RepositoryServiceStub

UNLOADED = "unloaded"

_INFER_DECOUPLED = "/trunkline.v1.RepositoryService/InferDecoupled"
_LIST_SECONDS = 30
_RETRY_SECONDS = 0.5

OnModels = Callable[[Mapping[str, CatalogEntry]], None]  # Takes the reloadable models that a worker should serve.


class RepositoryLink:
    """One worker's catalog, and the calls that change it."""

    def __init__(self, channel: grpc.aio.Channel, metadata: Sequence[tuple[str, str]]) -> None:
        self.catalog = Catalog()
        self.may_lag = asyncio.Event()  # The worker may lack a directive.
        self._stub: Any = RepositoryServiceStub(channel)
        self._metadata = metadata
        infer: Any = channel.unary_stream(_INFER_DECOUPLED, response_deserializer=DecoupledResponse.FromString)
        self.infer_decoupled = partial(infer, metadata=metadata)  # It takes a serialized InferRequest.

    @property
    def can_change(self) -> bool:
        return self.catalog.control_mode in (POLL, EXPLICIT)

    async def open(self) -> None:
        """Read the first catalog. A worker of an older release has none."""
        call = self.watch(_LIST_SECONDS)
        try:
            self.catalog = await call.read() or Catalog()
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.UNIMPLEMENTED:
                raise
        finally:
            call.cancel()

    def watch(self, timeout: float | None = None) -> Any:
        return self._stub.Watch(WatchRequest(), metadata=self._metadata, timeout=timeout)

    def control(self, directives: Mapping[str, Directive]) -> Any:
        """A load may take any time. If the worker freezes meanwhile, its channel is closed, which ends the call."""
        timeout = None if directives else _LIST_SECONDS
        return self._stub.Control(ControlRequest(directives=directives), metadata=self._metadata, timeout=timeout)


class Repositories:
    """Keeps the newest directive for each model, and passes it on to every worker, including those that start later.

    Workers report their directives too. So a new router learns them from the workers, and a new worker from a router.
    """

    def __init__(self) -> None:
        self.links: dict[RepositoryLink, OnModels] = {}
        self._directives: dict[str, Directive] = {}

    @contextlib.contextmanager
    def following(self, link: RepositoryLink, on_models: OnModels) -> Iterator[None]:
        """Count the worker as part of the fleet for the block."""
        self.links[link] = on_models
        loops = (self._watch(link), self._spread(link)) if link.can_change else ()
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            self._receive(link, link.catalog)
            yield
        finally:
            del self.links[link]
            for task in tasks:
                task.cancel()

    def names(self) -> set[str]:
        return {name for link in self.links for name in link.catalog.entries}

    def reason(self, name: str) -> str:
        """Return why a worker could not load the model, or UNLOADED, or else an empty string."""
        if name in self._directives and not self._directives[name].load:
            return UNLOADED
        return max((entry.error for entry in self._entries(name)), default="")

    def refusal(self, name: str) -> TrunklineError | None:
        """Return the error for a request to a repository's model that no worker has ready."""
        if not (entries := self._entries(name)):
            return None
        if (reason := self.reason(name)) not in ("", UNLOADED):
            return TrunklineError(grpc.StatusCode.UNAVAILABLE, f"model: {name} is unavailable: {reason}", "model")
        if not reason and (name in self._directives or any(entry.HasField("model") for entry in entries)):
            return TrunklineError(grpc.StatusCode.UNAVAILABLE, f"model: {name} is not ready yet", "model", 1.0)
        return TrunklineError(grpc.StatusCode.NOT_FOUND, f"model: {name} is in the repository, but not loaded", "model")

    async def list_again(self) -> None:
        """Have the workers look for new folders. Only those in explicit mode need to be asked."""
        await self._control({})

    async def load(self, name: str) -> None:
        """Load a model and its steps on every worker, or reload those whose files have changed."""
        self._check_mode()
        await self.list_again()
        steps = self._steps()
        if name not in steps:
            raise TrunklineError(grpc.StatusCode.NOT_FOUND, f"model: {name[:200]!r} is not in the repository", "model")
        catalogs = await self._direct(with_steps([name], steps) & steps.keys(), load=True)
        entries = [catalog.entries[name] for catalog in catalogs if name in catalog.entries]
        if errors := [entry.error for entry in entries if entry.error]:
            steps_errors = filter(None, map(self.reason, sorted(with_steps(steps[name], steps) - {name})))
            problem = "; ".join([errors[0], *steps_errors])
            raise invalid("model", f"{name} failed to load on {len(errors)} of {len(entries)} workers: {problem}")
        if not any(entry.HasField("model") for entry in entries):
            problem = f"{name} is not loaded yet: its workers were lost, or it was unloaded again"
            raise TrunklineError(grpc.StatusCode.UNAVAILABLE, problem, retry_delay=1.0)

    async def unload(self, name: str, with_dependents: bool) -> None:
        """As in Triton, it is no error if the model is not loaded."""
        self._check_mode()
        steps = self._steps()
        names = with_steps([name], steps) if with_dependents else {name}
        ready = {each for each in steps.keys() - names if any(e.HasField("model") for e in self._entries(each))}
        await self._direct((names - with_steps(ready, steps) | {name}) & steps.keys(), load=False)

    def _check_mode(self) -> None:
        if not self.links:
            raise TrunklineError(grpc.StatusCode.UNAVAILABLE, "no worker is ready", retry_delay=1.0)
        if not self._explicit():
            raise invalid("model", "loading and unloading need workers with --model-control-mode explicit")

    def _explicit(self) -> list[RepositoryLink]:
        return [link for link in self.links if link.catalog.control_mode == EXPLICIT]

    def _entries(self, name: str) -> list[CatalogEntry]:
        return [link.catalog.entries[name] for link in self.links if name in link.catalog.entries]

    def _steps(self) -> dict[str, Sequence[str]]:
        """Return the models that may be loaded. Only they get directives, so clients cannot make those grow."""
        return {name: entry.steps for link in self._explicit() for name, entry in link.catalog.entries.items()}

    async def _direct(self, names: set[str], load: bool) -> list[Catalog]:
        stamp = max([time.time_ns(), *(each.stamp + 1 for each in self._directives.values())])
        directives = {name: Directive(stamp=stamp, load=load) for name in names}
        self._learn(directives)
        return await self._control(directives)

    async def _control(self, directives: Mapping[str, Directive]) -> list[Catalog]:
        """Return the catalogs of the workers that answer. Any other gets the directives when it is back."""

        async def call(link: RepositoryLink) -> Catalog:
            catalog: Catalog = await link.control(directives)
            self._receive(link, catalog)
            return catalog

        results = await asyncio.gather(*map(call, self._explicit()), return_exceptions=True)
        for result in results:
            if isinstance(result, Exception) and not isinstance(result, grpc.aio.AioRpcError | grpc.aio.UsageError):
                raise result
        return [result for result in results if isinstance(result, Catalog)]

    def _receive(self, link: RepositoryLink, catalog: Catalog) -> None:
        if link in self.links and catalog.serial >= link.catalog.serial:
            link.catalog = catalog
            self._learn(catalog.directives)
            self._notify(link)

    def _learn(self, directives: Mapping[str, Directive]) -> None:
        if news := newer_directives(directives, self._directives):
            self._directives |= news
            for link in self.links:
                self._notify(link)

    def _notify(self, link: RepositoryLink) -> None:
        """A new worker may have loaded a model that the fleet has unloaded. It gets no requests for that one."""
        if link.can_change:
            link.may_lag.set()
            directives = self._directives if link.catalog.control_mode == EXPLICIT else {}
            entries = {name: entry for name, entry in link.catalog.entries.items() if entry.HasField("model")}
            self.links[link](
                {name: e for name, e in entries.items() if name not in directives or directives[name].load}
            )

    async def _watch(self, link: RepositoryLink) -> None:
        while True:
            with contextlib.suppress(grpc.aio.AioRpcError):  # The worker's main stream decides whether it is lost.
                async for catalog in link.watch():
                    self._receive(link, catalog)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _spread(self, link: RepositoryLink) -> None:
        while link.catalog.control_mode == EXPLICIT:
            await link.may_lag.wait()
            link.may_lag.clear()
            try:
                if missing := newer_directives(self._directives, link.catalog.directives):
                    self._receive(link, await link.control(missing))
            except grpc.aio.AioRpcError:
                link.may_lag.set()
                await asyncio.sleep(_RETRY_SECONDS)
