"""Checks a request's images, asks routers for the files that the engine wants, and decodes them on other threads."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc

from trunkline_protos import errors
from trunkline_protos.images.limits import MAX_IMAGE_ASPECT_RATIO, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from trunkline_protos.images.messages import image_from_proto
from trunkline_protos.images.prompt import PromptImage, image_digest
from trunkline_protos.telemetry.metrics import MetricRow
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.core.image_parts import ImageJob, ImageTotals, PlacedImage
from trunkline_worker.core.step import ImageSpan, PackedAdapter
from trunkline_worker.service.engine_thread import Command
from trunkline_worker.service.requests import RouterStream
from trunkline_worker.startup.loaded import ImageSupport
from trunkline_worker.telemetry.images import image_rows

MAX_IMAGE_WAIT_SECONDS = 30  # For a router to send a file. The image holds a place in the tower's queue until then.
_DECODING_THREADS = 2

Request = tuple[RouterStream, int]


def place_images(submit: worker_pb2.Submit, prompt: list[int], support: ImageSupport | None) -> tuple[PlacedImage, ...]:
    """Repeat those of the router's checks that the kernels and the memory plan rely on."""
    if not submit.images:
        return ()
    if support is None or len(submit.images) > support.max_images:
        limit = support.max_images if support else 0
        raise errors.invalid("messages", f"this worker takes at most {limit} images in a request")
    placed, own = list[PlacedImage](), support.layout
    for image in map(image_from_proto, submit.images):
        layout, (short, long) = image.layout, sorted((image.width, image.height))
        if not 0 < short * long <= MAX_IMAGE_PIXELS or long > MAX_IMAGE_ASPECT_RATIO * short:
            raise errors.invalid(image.field, f"an image of {image.width} by {image.height} is outside the limits")
        is_own = (layout.family, layout.token_id, layout.cell_pixels) == (own.family, own.token_id, own.cell_pixels)
        if not is_own or not 0 < image.num_tokens <= support.max_tokens:
            problem = f"this worker takes images of up to {support.max_tokens} tokens, in its own model's layout"
            raise errors.invalid(image.field, problem)
        is_in_order = (placed[-1].image.end if placed else 0) <= image.start < image.end <= len(prompt)
        if not is_in_order or not (spans := _spans(image, prompt)):
            raise errors.invalid(image.field, "the prompt's image tokens do not match the image")
        placed.append(PlacedImage(image=image, spans=spans, num_tokens=image.num_tokens))
    return tuple(placed)


def check_adapter(submit: worker_pb2.Submit, adapter: PackedAdapter | None) -> None:
    if submit.images and adapter is not None and adapter.adapts_tower:
        raise errors.invalid("model", "this adapter changes the vision tower, which is not supported; send only text")


def _spans(image: PromptImage, prompt: list[int]) -> tuple[ImageSpan, ...]:
    """Return none if the prompt does not have the layout's runs."""
    positions, spans, offset = image.positions(prompt), [], 0
    if len(positions) != image.num_tokens:
        return ()
    for length in image.layout.runs(image.width, image.height):
        if positions[offset + length - 1] - positions[offset] != length - 1:
            return ()
        spans.append(ImageSpan(positions[offset], length, image.grid))
        offset += length
    return tuple(spans)


class Source(NamedTuple):
    """An image as one request describes it."""

    image: PromptImage
    namespace: str
    support: ImageSupport


@dataclass(eq=False, slots=True)
class _Want:
    ticket: int
    asked: dict[Request, float] = field(default_factory=dict)  # When each request was asked for the file.
    decoding: asyncio.Task[None] | None = None


class ImageFetcher:
    """Runs on the event loop. Every request with an image is asked for it, because any of them may be cancelled."""

    def __init__(
        self,
        tell_engine: Callable[[Command], None],
        send: Callable[[RouterStream, worker_pb2.Output], None],
        fail: Callable[[RouterStream, int, errors.TrunklineError], None],
    ) -> None:
        self._tell_engine, self._send, self._fail = tell_engine, send, fail
        self._num_failed = 0
        self._received_bytes = 0
        self._decode_seconds = 0.0
        self._sources: dict[bytes, dict[Request, Source]] = {}  # By digest, and then by request.
        self._digests: dict[Request, list[bytes]] = {}
        self._wants: dict[bytes, _Want] = {}
        self._threads = asyncio.Semaphore(_DECODING_THREADS)

    def metric_rows(self, totals: ImageTotals | None, support: ImageSupport | None) -> list[MetricRow]:
        if support is None:
            return []
        return image_rows(
            totals or ImageTotals(),
            tower_bytes=support.num_bytes,
            received_bytes=self._received_bytes,
            decode_seconds=self._decode_seconds,
            num_failed=self._num_failed,
        )

    def add(
        self, request: Request, images: Sequence[PlacedImage], namespace: str, support: ImageSupport | None
    ) -> None:
        if images and support:
            for each in images:
                self._sources.setdefault(each.digest, {}).setdefault(request, Source(each.image, namespace, support))
            self._digests[request] = list({each.digest for each in images})

    def remove(self, request: Request) -> None:
        for digest in self._digests.pop(request, ()):
            del self._sources[digest][request]
            if not self._sources[digest]:
                del self._sources[digest]

    def follow(self, wanted: Mapping[bytes, int]) -> None:
        """Ask for the files that the engine wants after its latest step. It steps while it wants any."""
        known, now = self._wants, time.monotonic()
        self._wants = {
            digest: want if (want := known.get(digest)) and want.ticket == ticket else _Want(ticket)
            for digest, ticket in wanted.items()
        }
        for digest, want in self._wants.items():
            for request, _ in self._live_sources(digest) if want.decoding is None else ():
                if request not in want.asked:
                    want.asked[request] = now
                    self._send(request[0], worker_pb2.Output(request_id=request[1], wanted_images=[digest]))
                elif now - want.asked[request] > MAX_IMAGE_WAIT_SECONDS:
                    problem = f"the image did not reach the worker in {MAX_IMAGE_WAIT_SECONDS} s"
                    self._fail(*request, errors.TrunklineError(grpc.StatusCode.UNAVAILABLE, problem, retry_delay=1.0))

    def put(self, digest: bytes, data: bytes) -> None:
        """A file that is not wanted, or has come already, is dropped."""
        if (want := self._wants.get(digest)) and want.decoding is None and digest in self._sources:
            source = next(iter(self._sources[digest].values()))
            self._received_bytes += len(data)
            want.decoding = asyncio.create_task(self._decode(want, data, source))

    async def _decode(self, want: _Want, data: bytes, source: Source) -> None:
        digest = source.image.digest
        async with self._threads:
            if self._wants.get(digest) is not want:
                return
            began = time.perf_counter()
            result = await asyncio.to_thread(_prepare, data, source)
            self._decode_seconds += time.perf_counter() - began
        if isinstance(result, ImageJob):
            self._tell_engine(lambda scheduler: scheduler.images.deliver(digest, result))
            return
        self._num_failed += 1
        want.decoding = None  # A request that comes before the engine has dropped the image is asked again.
        for request, each in self._live_sources(digest):
            self._fail(*request, errors.invalid(each.image.field, f"the image cannot be decoded: {result}"))

    def _live_sources(self, digest: bytes) -> list[tuple[Request, Source]]:
        """A copy, so that the caller may fail the requests."""
        return list(self._sources.get(digest, {}).items())


def _prepare(data: bytes, source: Source) -> ImageJob | str:
    """Return the image's patches, or what is wrong with it."""
    if len(data) > MAX_IMAGE_BYTES:
        return f"it has more than {MAX_IMAGE_BYTES} bytes"
    if image_digest(data, source.image.layout, source.namespace) != source.image.digest:
        return "its bytes do not match its digest"
    try:
        return source.support.prepare(data, source.image)
    except Exception as error:  # Pillow's decoders raise many kinds.
        return "its format is not recognized" if "BytesIO" in str(error) else str(error) or type(error).__name__
