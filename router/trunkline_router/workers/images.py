"""What a worker can do with images, and the delivery of the files that it asks for."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc

from trunkline_protos.images.layout import FAMILIES, ImageLayout
from trunkline_protos.images.messages import layout_from_proto
from trunkline_protos.v1.worker_pb2 import LanguageModel, PutImageRequest

_PUT_SECONDS = 60
_RETRY_DELAYS = (0.1, 0.5, 2.0)
_CONCURRENT_PUTS = 4  # Each holds two more copies of its file.


@dataclass(frozen=True)
class ImageSupport:
    """Workers of one revision may differ in this, and a request moves only between those that agree."""

    layout: ImageLayout
    max_images: int
    tower_digest: str = ""

    @property
    def feature(self) -> str:
        """Its name among a worker's added parameters."""
        return f"images (settings {zlib.crc32(repr(self).encode()):08x})"


def image_support(model: LanguageModel) -> ImageSupport | None:
    """A family that only a later release knows is served as text."""
    if model.image_layout.family not in FAMILIES or not model.max_images:
        return None
    return ImageSupport(layout_from_proto(model.image_layout), model.max_images, model.tower_digest)


class ImageSender:
    """Sends files to one worker on the second connection. Requests that want the same file share one call."""

    def __init__(self, put: Callable[..., Awaitable[object]]) -> None:
        self._put = put
        self._slots = asyncio.Semaphore(_CONCURRENT_PUTS)
        self._tasks: dict[bytes, asyncio.Task[None]] = {}
        self._waiting: dict[bytes, dict[int, Callable[[str], None]]] = {}  # By digest, and then by request id.
        self._asked_again: set[bytes] = set()

    def send(self, request_id: int, digest: bytes, data: bytes, on_failure: Callable[[str], None]) -> bool:
        """Deliver a file for a request, and return whether that takes a new call."""
        waiting = self._waiting.setdefault(digest, {})
        if request_id in waiting:
            self._asked_again.add(digest)
        waiting[request_id] = on_failure
        if is_new := digest not in self._tasks:
            self._tasks[digest] = asyncio.create_task(self._deliver(digest, data))
        return is_new

    def forget(self, request_id: int) -> None:
        """Drop the files that only this request wanted, whose memory is no longer counted."""
        for digest, waiting in list(self._waiting.items()):
            if waiting.pop(request_id, None) and not waiting:
                del self._waiting[digest]
                self._asked_again.discard(digest)
                self._tasks.pop(digest).cancel()

    async def _deliver(self, digest: bytes, data: bytes) -> None:
        problem = await self._try(digest, data)
        # A request that asks twice has had the file and lost it, before the call's reply got here.
        while not problem and digest in self._asked_again:
            self._asked_again.remove(digest)
            problem = await self._try(digest, data)
        del self._tasks[digest]
        self._asked_again.discard(digest)
        for on_failure in self._waiting.pop(digest).values():
            if problem:
                on_failure(problem)

    async def _try(self, digest: bytes, data: bytes) -> str:
        """Return why the file could not be delivered, or "" once it has been."""
        for delay in (0.0, *_RETRY_DELAYS):
            await asyncio.sleep(delay)
            try:
                async with self._slots:
                    await self._put(PutImageRequest(digest=digest, data=data), timeout=_PUT_SECONDS)
                return ""
            except grpc.aio.AioRpcError as error:
                problem = f"{error.code().name}: {error.details()}"
        return problem
