"""Keeps a connection to every worker, and tracks which models they serve."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial

import grpc

from trunkline_protos.v1.repository_pb2 import CatalogEntry
from trunkline_protos.v1.worker_pb2 import Step
from trunkline_protos.wire import join_address
from trunkline_router.config import DNS_SCHEME, RouterConfig
from trunkline_router.scheduling.admission import RefusalError
from trunkline_router.scheduling.balancer import Balancer
from trunkline_router.scheduling.policy import POLICIES
from trunkline_router.scheduling.worker_view import WorkerView
from trunkline_router.text.tokenizer import Tokenizer, TokenizerError
from trunkline_router.workers import oneshot_model
from trunkline_router.workers.adapters.links import AdapterLinks
from trunkline_router.workers.connection import WorkerConnection, WorkerConnectionError
from trunkline_router.workers.directory import ModelDirectory
from trunkline_router.workers.models import ServedLanguageModel, ServedModel, new_language_model
from trunkline_router.workers.names import aliases_from, check_names
from trunkline_router.workers.repositories import RepositoryLink
from trunkline_router.workers.revisions import choose_revision, one_shot_revision
from trunkline_router.workers.streams import close_streams, open_streams, run_streams

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_RESOLVE_SECONDS = 2.0
_TICK_SECONDS = 0.25
_CHANNEL_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),  # Otherwise a new channel inherits an old one's reconnect backoff.
    ("grpc.keepalive_time_ms", 10_000),
)
# With a small flow-control window, the steps that a busy router has not read wait on the worker, which joins them.
_STREAM_OPTIONS = (*_CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024))

_Views = dict[WorkerConnection, dict[ServedModel, WorkerView]]  # The models of each of a worker's streams.
_Entry = tuple[tuple[str, ...], ServedModel, WorkerView]  # A revision's key, its model, and the view of one worker.


class WorkerRegistry(ModelDirectory):
    """Connects and reconnects to workers, and groups them by model revision.

    Only one revision of a model takes new requests at a time. `on_change` is called when a model gains or loses a
    worker.
    """

    def __init__(self, config: RouterConfig, on_change: Callable[[], None]) -> None:
        super().__init__()
        self.problems: dict[str, Exception] = {}  # Why a worker is not in use, by address.
        self.adapter_links = AdapterLinks()
        self._config = config
        self._on_change = on_change
        self._tokenizers: dict[str, Tokenizer] = {}  # By the digest of their files.
        self._tokenizer_lock = asyncio.Lock()
        self._revisions: dict[tuple[str, ...], ServedModel] = {}

    @property
    def revisions(self) -> list[ServedModel]:
        """Every revision that has a worker or a queued request, including those that take no new requests."""
        return list(self._revisions.values())

    @property
    def connections(self) -> list[WorkerConnection]:
        return list(self.links)

    async def watch(self, target: str) -> None:
        """Stay connected to the worker at an address, or to every worker that a dns:/// name resolves to."""
        if not target.startswith(DNS_SCHEME):
            return await self._stay_connected(target, {target})
        listed: set[str] = set()
        tasks: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                try:
                    found = await resolve(target.removeprefix(DNS_SCHEME))
                    listed.clear()
                    listed.update(found)
                    self.problems.pop(target, None)
                except OSError as error:
                    # The name has no workers left. Stop retrying the old addresses, which other hosts may reuse.
                    if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
                        listed.clear()
                    self._record_problem(target, error)
                tasks = {address: task for address, task in tasks.items() if not task.done()}
                for address in listed - tasks.keys():
                    tasks[address] = group.create_task(self._stay_connected(address, listed))
                await asyncio.sleep(_RESOLVE_SECONDS)

    async def tick(self) -> None:
        """Run the balancers' periodic work, until cancelled."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._release_stranded()
            for model in self._revisions.values():
                model.balancer.tick()
            # Forget a revision once it has no workers and no unfinished requests.
            self._revisions = {
                key: model
                for key, model in self._revisions.items()
                if model.connections or model.balancer.num_waiting or model.balancer.assignments
            }

    async def _stay_connected(self, address: str, listed: set[str]) -> None:
        """Reconnect for as long as the address is listed. Unlisting does not close a connection that is still up."""
        credentials = self._config.worker_credentials
        try:
            while address in listed:
                try:
                    connect = partial(credentials.open, grpc.aio, address, allow_proxy=False)
                    async with connect(_STREAM_OPTIONS) as channel, connect(_CHANNEL_OPTIONS) as side:
                        streams = await open_streams(address, channel, side, credentials.metadata)
                        async with self.adapter_links.following(streams, side, credentials.metadata):
                            await self._serve(streams, RepositoryLink(side, credentials.metadata))
                except (grpc.aio.AioRpcError, WorkerConnectionError, TokenizerError) as error:
                    self._record_problem(address, error)
                except Exception as error:
                    logger.exception("The connection to worker %s failed", address)
                    self._record_problem(address, error)
                # grpc.aio drops a cancellation that comes just as a stream fails to open, and raises the failure.
                if (task := asyncio.current_task()) is not None and task.cancelling():
                    raise asyncio.CancelledError
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self.problems.pop(address, None)

    async def _serve(self, streams: list[WorkerConnection], link: RepositoryLink) -> None:
        """Register a worker, run its connection until it fails, then unregister it and requeue its requests."""
        connection = streams[0]
        views: _Views = {}
        try:
            await link.open()
            if link.can_change:  # Its repositories' models come and go one by one, in `_follow`.
                connection.one_shot_models = {
                    name: connection.one_shot_models[name] for name in link.catalog.fixed_models
                }
            views = await self._register(streams)
            self.links[connection] = link
            with self.repositories.following(link, partial(self._follow, connection, views[connection])):
                self._on_change()
                names = ", ".join(model.name for own in views.values() for model in own)
                logger.info("Worker %s serves %s", connection.address, names or "no model yet")
                await run_streams(streams, self._config.silence_seconds, partial(self._on_step, views))
        finally:
            self.links.pop(connection, None)
            self._on_change()
            served = {model: view for own in views.values() for model, view in own.items()}
            for model, view in served.items():
                self._remove(model, view)
            close_streams(streams)
            for model in served:
                model.balancer.dispatch()

    async def _register(self, streams: list[WorkerConnection]) -> _Views:
        """Add the worker to all of its models, or raise and add it to none."""
        connection = streams[0]
        # Nothing may be awaited after the first entry is made, or another worker could register the same revision.
        tokenizers = {each: await self._tokenizer(each) for each in streams if each.hello.HasField("language_model")}
        entries = [(each, *self._language_model_entry(each, tokenizer)) for each, tokenizer in tokenizers.items()]
        entries += [(connection, *self._one_shot_entry(connection, name)) for name in connection.one_shot_models]
        check_names([(stream, model.name) for stream, _, model, _ in entries], self.models)
        for _, _, model, _ in entries:
            if self.models.get(model.name, model) is not model:
                raise WorkerConnectionError(
                    f"its weights or tokenizer for {model.name} differ from those of the workers in use, "
                    "or its flags change the model's answers differently"
                )
        for other in self.links:
            if other.hello.boot_id == connection.hello.boot_id:
                raise WorkerConnectionError(f"it is the same worker as {other.address}")
        self.problems.pop(connection.address, None)
        views: _Views = {stream: {} for stream in streams}
        for stream, key, model, view in entries:
            self._revisions[key], model.connections[view], views[stream][model] = model, stream, view
            if view is stream.view and stream.copy is not None:
                model.balancer.placement.copies[view] = stream.copy
            self._refresh(model)
            model.balancer.dispatch()
        return views

    def _follow(
        self, connection: WorkerConnection, views: dict[ServedModel, WorkerView], entries: Mapping[str, CatalogEntry]
    ) -> None:
        """Move a worker to the revisions that its catalog has now. Its other models are not disturbed."""
        described = connection.one_shot_models
        for model, view in [(model, view) for model, view in views.items() if view in model.loaded_at]:
            if model.name not in entries or entries[model.name].model != described[model.name]:
                del views[model], described[model.name]
                self._remove(model, view)
                if model.name not in self.models:
                    self.tasks.pop(model.name, None)
        for name in entries.keys() - described.keys():
            if self.tasks.get(name, task := entries[name].model.task) != task or name in self._aliases:
                logger.warning("Worker %s has loaded %s, but another model has that name", connection.address, name)
                continue
            described[name] = entries[name].model
            key, model, view = self._one_shot_entry(connection, name)
            self._revisions[key], model.connections[view], views[model] = model, connection, view
            model.is_reloadable, model.loaded_at[view] = True, entries[name].loaded_at
            self._refresh(model)
            model.balancer.dispatch()
        self._release_stranded()

    def _remove(self, model: ServedModel, view: WorkerView) -> None:
        del model.connections[view]
        model.loaded_at.pop(view, None)
        model.balancer.placement.copies.pop(view, None)
        self._refresh(model)

    def _release_stranded(self) -> None:
        """End the requests that wait for a replaced or unloaded revision. The front sends them to its successor."""
        for model in self._revisions.values():
            is_gone = model.name in self.models or model.name not in self.tasks
            if model.is_reloadable and is_gone and not model.balancer.views:
                model.balancer.fail_waiting(RefusalError("no_worker", f"{model.name} was reloaded or unloaded", 0.0))

    async def _tokenizer(self, connection: WorkerConnection) -> Tokenizer:
        hello = connection.model
        async with self._tokenizer_lock:
            if (tokenizer := self._tokenizers.get(hello.tokenizer_digest)) is None:
                tokenizer = await asyncio.to_thread(Tokenizer, await connection.fetch_tokenizer())
                self._tokenizers[hello.tokenizer_digest] = tokenizer
        return tokenizer

    def _language_model_entry(self, connection: WorkerConnection, tokenizer: Tokenizer) -> _Entry:
        hello = connection.model
        key = hello.name, hello.revision, tokenizer.digest
        if (model := self._revisions.get(key)) is None:
            model = new_language_model(hello, tokenizer, self._new_balancer())
        return key, model, connection.view

    def _one_shot_entry(self, connection: WorkerConnection, name: str) -> _Entry:
        description = connection.one_shot_models[name]
        key, model = one_shot_revision(name, description, self._revisions, self.models.get(name), self._new_balancer)
        view = oneshot_model.new_view(description, connection.hello.boot_id, connection.view.capacity.batch_pool)
        return key, model, view

    def _new_balancer(self) -> Balancer:
        return Balancer(self._config.admission, POLICIES[self._config.routing_policy](), time.monotonic)

    def _on_step(self, views: _Views, connection: WorkerConnection, step: Step) -> None:
        for model, view in views[connection].items():
            if connection.draining and view in model.balancer.views:
                logger.info("Worker %s is draining %s", connection.address, model.name)
                self._refresh(model)
            if view is connection.view:
                model.balancer.dispatch()
            elif model.name in step.one_shot_loads:
                oneshot_model.report_load(view, step.one_shot_loads[model.name])
                model.balancer.dispatch()

    def _refresh(self, model: ServedModel) -> None:
        """Recompute which of the model's workers take new requests, and whether the model is served at all."""
        model.balancer.views = [view for view, connection in model.connections.items() if not connection.draining]
        if chosen := choose_revision(model.name, self._revisions.values()):
            model, views = chosen, chosen.balancer.views
            if isinstance(model, ServedLanguageModel):
                interactive = [view for view in views if not view.capacity.batch_pool]
                model.max_model_len = min(view.capacity.max_model_len for view in interactive or views)
            self.models[model.name], self.tasks[model.name] = model, model.task
            model.aliases = sorted(
                {each for view in views for each in aliases_from(model.connections[view], model.name)}
            )
            kept = {alias: name for alias, name in self._aliases.items() if model.name not in (alias, name)}
            self._aliases = kept | dict.fromkeys(model.aliases, model.name)
        elif self.models.get(model.name) is model:
            del self.models[model.name]
        self._on_change()

    def _record_problem(self, address: str, error: Exception) -> None:
        """Remember why a worker is not in use. It is logged when it changes, not on every retry."""
        previous, self.problems[address] = self.problems.get(address), error
        if previous is None or _describe(previous) != _describe(error):
            logger.warning("Worker %s is not in use: %s", address, _describe(error))


def _describe(error: Exception) -> str:
    return f"{error.code().name}: {error.details()}" if isinstance(error, grpc.aio.AioRpcError) else str(error)


async def resolve(address: str) -> set[str]:
    """Return every address that `host:port` resolves to."""
    host, _, port = address.rpartition(":")
    entries = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    return {join_address(str(entry[4][0]), int(port)) for entry in entries}
