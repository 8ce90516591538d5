"""What a router process and its parent say to each other, as pickles over a socket pair that only they hold."""

import asyncio
import contextlib
import pickle
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from trunkline.processes.config import ProcessConfig
from trunkline_protos.transport.endpoint import ListenConfig
from trunkline_router.config import RouterConfig
from trunkline_router.scheduling.fair_queue import Backlog
from trunkline_router.scheduling.rate_limit import RateLimiter

_LENGTH_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """What a router process starts from. It arrives on standard input."""

    number: int
    config: RouterConfig
    process: ProcessConfig
    listen: ListenConfig  # With the real gRPC port in place of 0.
    link_file: int
    http_files: list[int]
    limiter: RateLimiter  # With every charge so far.
    num_workers: int  # It connects to this many before it takes clients.


class Signal(Enum):
    SCRAPE = auto()  # To the parent, which answers with the bytes of all the processes' metrics.
    COLLECT = auto()  # To a router, which answers with a Snapshot.
    DRAIN = auto()


@dataclass(frozen=True)
class GroupState:
    """From the parent, whenever it changes."""

    workers: frozenset[str]
    is_ready: bool


@dataclass(frozen=True)
class Charge:
    """A change to a tenant's rate limit. The parent passes it on to the other routers."""

    tenant: str
    tokens: float


@dataclass(frozen=True)
class Queues:
    """What waits in one router, by model and by whether it is the batch pool. The parent passes it on too."""

    number: int
    backlogs: dict[tuple[str, bool], Backlog]


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, sock: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=sock))

    def send(self, message: object) -> None:
        """It never waits. The parent kills a router that stops reading, which bounds the buffer."""
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def messages(self) -> AsyncIterator[object]:
        """Yields messages until the other process has gone."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                yield pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.transport.abort()
