"""Keeps a link to every worker, and knows which models they serve."""

import asyncio
import logging
import socket
from collections.abc import Callable

import grpc

from trunkline_protos.errors import TrunklineError
from trunkline_protos.wire import CHANNEL_OPTIONS, join_address
from trunkline_router.catalog import ServedModel
from trunkline_router.config import DNS_SCHEME, RouterConfig
from trunkline_router.link import Link, LinkError
from trunkline_router.text.tokenizer import Tokenizer, TokenizerError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_RESOLVE_SECONDS = 2.0
_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel would inherit an old one's back-off.
    ("grpc.keepalive_time_ms", 10_000),
)


class Pool:
    def __init__(self, config: RouterConfig, on_change: Callable[[], None]) -> None:
        self.models: dict[str, ServedModel] = {}
        self.links: dict[str, list[Link]] = {}  # By model.
        self.problems: dict[str, Exception] = {}  # By address: why it is not in use.
        self._config = config
        self._on_change = on_change
        self._tokenizers: dict[str, Tokenizer] = {}
        self._fetching = asyncio.Lock()

    def find(self, name: str) -> ServedModel:
        if name in self.models:
            return self.models[name]
        if not name and len(self.models) == 1:
            return next(iter(self.models.values()))
        if not self.models or name in self.links:
            raise TrunklineError(grpc.StatusCode.UNAVAILABLE, "no worker is ready", retry_delay=1.0)
        served = ", ".join(sorted(self.models))
        if name:
            raise TrunklineError(grpc.StatusCode.NOT_FOUND, f"model: {name[:200]!r} is not among {served}", "model")
        raise TrunklineError(grpc.StatusCode.INVALID_ARGUMENT, f"model: name one of {served}", "model")

    async def watch(self, target: str) -> None:
        """Keep links to the worker, or to all the workers, behind an address."""
        if not target.startswith(DNS_SCHEME):
            return await self._keep(target, lambda: True)
        listed: set[str] = set()
        keepers: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                try:
                    listed = await _resolve(target.removeprefix(DNS_SCHEME))
                    self.problems.pop(target, None)
                except OSError as error:
                    self._note(target, error)
                keepers = {address: task for address, task in keepers.items() if not task.done()}
                for address in listed - keepers.keys():
                    keepers[address] = group.create_task(self._keep(address, lambda a=address: a in listed))  # type: ignore[misc]  # noqa: B023
                await asyncio.sleep(_RESOLVE_SECONDS)

    async def _keep(self, address: str, is_wanted: Callable[[], bool]) -> None:
        while is_wanted():
            try:
                async with grpc.aio.insecure_channel(address, _OPTIONS) as channel:
                    await self._use(await Link.open(address, channel))
            except (grpc.aio.AioRpcError, LinkError, TokenizerError) as error:
                self._note(address, error)
            except Exception as error:
                logger.exception("The link to worker %s failed", address)
                self._note(address, error)
            await asyncio.sleep(_RETRY_SECONDS)
        self.problems.pop(address, None)

    async def _use(self, link: Link) -> None:
        name, digest = link.model.name, link.model.tokenizer_digest
        try:
            async with self._fetching:
                if digest not in self._tokenizers:
                    self._tokenizers[digest] = await asyncio.to_thread(Tokenizer, await link.fetch_tokenizer())
            for other in self.links.setdefault(name, []):
                if other.hello.boot_id == link.hello.boot_id:
                    raise LinkError(f"it is the same worker as {other.address}")
                if (other.model.tokenizer_digest, other.model.vocab_size) != (digest, link.model.vocab_size):
                    raise LinkError(f"it serves {name} with another tokenizer than {other.address} does")
            self.links[name].append(link)
            self.problems.pop(link.address, None)
            logger.info("Worker %s serves %s", link.address, name)
            self._refresh(name)
            await link.run(self._config.silence_seconds)
        finally:
            if link in self.links.get(name, ()):
                self.links[name].remove(link)
                self._refresh(name)
            link.close()

    def _refresh(self, name: str) -> None:
        if links := self.links[name]:
            model = links[0].model
            tokenizer = self._tokenizers[model.tokenizer_digest]
            eos = frozenset(token for token in (*model.eos_token_ids, tokenizer.eos_token_id) if token is not None)
            limit = min(link.model.max_model_len for link in links)
            self.models[name] = ServedModel(name, limit, model.vocab_size, model.page_size, eos, tokenizer)
        else:
            del self.models[name]
        self._on_change()

    def _note(self, address: str, error: Exception) -> None:
        """Log a problem when it is new, and not at every retry."""
        previous, self.problems[address] = self.problems.get(address), error
        if previous is None or _describe(previous) != _describe(error):
            logger.warning("Worker %s is not in use: %s", address, _describe(error))


def _describe(error: Exception) -> str:
    return f"{error.code().name}: {error.details()}" if isinstance(error, grpc.aio.AioRpcError) else str(error)


async def _resolve(address: str) -> set[str]:
    host, _, port = address.rpartition(":")
    entries = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    return {join_address(str(entry[4][0]), int(port)) for entry in entries}
