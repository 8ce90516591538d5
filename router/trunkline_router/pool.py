"""Keeps a link to every worker, and knows which models they serve."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from functools import partial

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_protos.wire import join_address
from trunkline_router.admission import RefusalError
from trunkline_router.balancer import Balancer
from trunkline_router.catalog import ServedModel
from trunkline_router.chat.dialect import find_dialect
from trunkline_router.config import DNS_SCHEME, RouterConfig
from trunkline_router.link import Link, LinkError
from trunkline_router.policy import POLICIES
from trunkline_router.text.tokenizer import Tokenizer, TokenizerError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_RESOLVE_SECONDS = 2.0
_TICK_SECONDS = 0.25
_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel would inherit an old one's back-off.
    ("grpc.keepalive_time_ms", 10_000),
)


class Pool:
    def __init__(self, config: RouterConfig, on_change: Callable[[], None]) -> None:
        self.models: dict[str, ServedModel] = {}  # Those that take new requests.
        self.names: set[str] = set()  # Every model that has had a worker.
        self.problems: dict[str, Exception] = {}  # By address: why it is not in use.
        self._config = config
        self._on_change = on_change
        self._tokenizers: dict[str, Tokenizer] = {}
        self._fetching = asyncio.Lock()
        self._revisions: dict[tuple[str, str, str], ServedModel] = {}

    @property
    def revisions(self) -> list[ServedModel]:
        return list(self._revisions.values())

    @property
    def links(self) -> list[Link]:
        return [link for model in self._revisions.values() for link in model.links.values()]

    def known_name(self, name: str) -> str:
        """The served name that a request means, or an empty one. A client's own text never becomes a label."""
        return name if name in self.names else next(iter(self.names)) if not name and len(self.names) == 1 else ""

    def find(self, name: str) -> ServedModel:
        # By every name seen, so that an unnamed request does not go to another model while its own is down.
        if (known := self.known_name(name)) in self.models:
            return self.models[known]
        if known or not self.models:
            raise RefusalError("no_worker", "no worker is ready", 1.0)
        served = ", ".join(sorted(self.names))
        if name:
            raise TrunklineError(grpc.StatusCode.NOT_FOUND, f"model: {name[:200]!r} is not among {served}", "model")
        raise TrunklineError(grpc.StatusCode.INVALID_ARGUMENT, f"model: name one of {served}", "model")

    async def watch(self, target: str) -> None:
        """Keep links to the worker, or to all the workers, behind an address."""
        if not target.startswith(DNS_SCHEME):
            return await self._keep(target, {target})
        listed: set[str] = set()
        keepers: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                try:
                    found = await resolve(target.removeprefix(DNS_SCHEME))
                    listed.clear()
                    listed.update(found)
                    self.problems.pop(target, None)
                except OSError as error:
                    self._note(target, error)
                keepers = {address: task for address, task in keepers.items() if not task.done()}
                for address in listed - keepers.keys():
                    keepers[address] = group.create_task(self._keep(address, listed))
                await asyncio.sleep(_RESOLVE_SECONDS)

    async def tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for model in self._revisions.values():
                model.balancer.tick()
            # An old revision goes when its last worker and its last request have.
            self._revisions = {
                key: model for key, model in self._revisions.items() if model.links or model.balancer.num_waiting
            }

    async def _keep(self, address: str, listed: set[str]) -> None:
        """A worker that is no longer listed keeps its link until it drains or fails."""
        credentials = self._config.worker_credentials
        try:
            while address in listed:
                try:
                    async with credentials.open(grpc.aio, address, _OPTIONS, allow_proxy=False) as channel:
                        await self._use(await Link.open(address, channel, credentials.metadata))
                except (grpc.aio.AioRpcError, LinkError, TokenizerError) as error:
                    self._note(address, error)
                except Exception as error:
                    logger.exception("The link to worker %s failed", address)
                    self._note(address, error)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self.problems.pop(address, None)

    async def _use(self, link: Link) -> None:
        model = None
        try:
            model = await self._join(link)
            logger.info("Worker %s serves %s", link.address, model.name)
            await link.run(self._config.silence_seconds, partial(self._on_step, model, link))
        finally:
            if model is not None:
                del model.links[link.view]
                self._refresh(model)
            link.close()
            if model is not None:
                model.balancer.dispatch()

    async def _join(self, link: Link) -> ServedModel:
        hello = link.model
        key = hello.name, hello.revision, hello.tokenizer_digest
        async with self._fetching:
            if (tokenizer := self._tokenizers.get(hello.tokenizer_digest)) is None:
                tokenizer = await asyncio.to_thread(Tokenizer, await link.fetch_tokenizer())
                self._tokenizers[hello.tokenizer_digest] = tokenizer
        if (model := self._revisions.get(key)) is None:
            listed = *hello.eos_token_ids, tokenizer.eos_token_id
            eos = frozenset(token for token in listed if token is not None and token < hello.vocab_size)
            balancer = Balancer(self._config.admission, POLICIES[self._config.routing_policy](), time.monotonic)
            model = ServedModel(
                hello.name, hello.vocab_size, hello.page_size, eos, tokenizer, find_dialect(tokenizer), balancer
            )
        if self.models.get(hello.name, model) is not model:
            raise LinkError(f"its weights or tokenizer for {hello.name} are not those of the workers in use")
        for other in model.links.values():
            if other.hello.boot_id == link.hello.boot_id:
                raise LinkError(f"it is the same worker as {other.address}")
        self._revisions[key] = model
        model.links[link.view] = link
        self.problems.pop(link.address, None)
        self._refresh(model)
        model.balancer.dispatch()
        return model

    def _on_step(self, model: ServedModel, link: Link) -> None:
        if link.draining and link.view in model.balancer.views:
            logger.info("Worker %s is draining", link.address)
            self._refresh(model)
        model.balancer.dispatch()

    def _refresh(self, model: ServedModel) -> None:
        views = model.balancer.views = [view for view, link in model.links.items() if not link.draining]
        self.names.add(model.name)
        if views:
            interactive = [view for view in views if not view.capacity.batch_pool]
            model.max_model_len = min(view.capacity.max_model_len for view in interactive or views)
            self.models[model.name] = model
        elif self.models.get(model.name) is model:
            del self.models[model.name]
        self._on_change()

    def _note(self, address: str, error: Exception) -> None:
        """Log a problem when it is new, and not at every retry."""
        previous, self.problems[address] = self.problems.get(address), error
        if previous is None or _describe(previous) != _describe(error):
            logger.warning("Worker %s is not in use: %s", address, _describe(error))


def _describe(error: Exception) -> str:
    return f"{error.code().name}: {error.details()}" if isinstance(error, grpc.aio.AioRpcError) else str(error)


async def resolve(address: str) -> set[str]:
    host, _, port = address.rpartition(":")
    entries = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    return {join_address(str(entry[4][0]), int(port)) for entry in entries}
