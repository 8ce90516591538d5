"""Reads a request's images: gets their files, checks their headers, and counts their bytes until the request ends."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.images.layout import ImageLayout
from trunkline_protos.images.limits import MAX_CHAT_PIXELS
from trunkline_protos.images.prompt import PromptImage, image_digest
from trunkline_protos.v1.inference_pb2 import GenerateRequest, Image, TokenizeRequest
from trunkline_router.chat.conversation import check_num_parts
from trunkline_router.config import RouterConfig
from trunkline_router.generate.threads import TokenizerThreads
from trunkline_router.images import urls
from trunkline_router.images.header import BadImageError, Header, read_header
from trunkline_router.images.placing import NO_IMAGES, ChatImages
from trunkline_router.scheduling.admission import RefusalError
from trunkline_router.scheduling.shares import SharedBytes
from trunkline_router.text.cancellation import stop_if_cancelled
from trunkline_router.text.strict_json import parse_object
from trunkline_router.workers.images import ImageSupport

MAX_CHAT_IMAGE_BYTES = 128 << 20  # Of one request's files, whether inline or fetched.
MAX_ALL_IMAGE_BYTES = 512 << 20
MAX_OPEN_FETCHES = 8  # For each request.
PIXELS_PER_TOKEN = 16_384  # Decoding this many pixels is charged as one token.

_DETAILS = ("", "auto", "high", "original", "low")
_OPTIONS = "template.image_options_json"
_FETCH_BYTES = 1 << 20  # What an open download is charged, which bounds their number.


class _Given(NamedTuple):
    field: str
    number: int  # From 1. A front may merge a client's messages, so this is what finds the image in its body.
    image: Image

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except BadImageError as error:
            raise invalid(self.field, f"image {self.number} {error}") from None


class ImageMemory:
    """One request's share of the router's memory for images."""

    def __init__(self, shared: SharedBytes, tenant: str) -> None:
        self.tenant = tenant
        self._shared = shared
        self._held = 0

    def take(self, size: int) -> None:
        if self._held + size > MAX_CHAT_IMAGE_BYTES:
            raise invalid("messages", f"the images exceed the limit of {MAX_CHAT_IMAGE_BYTES >> 20} MiB in all")
        if not self._shared.take(self.tenant, size):
            raise RefusalError("queue_full", f"images in flight would exceed {self._shared.limit >> 20} MiB", 1.0)
        self._held += size

    def release(self, size: int) -> None:
        if size:
            self._held -= size
            self._shared.release(self.tenant, size)

    def close(self) -> None:
        self.release(self._held)


class ImageReader:
    """Reads the images of every request."""

    def __init__(self, config: RouterConfig, threads: TokenizerThreads) -> None:
        self.held_bytes = SharedBytes(MAX_ALL_IMAGE_BYTES)
        self.fetcher = urls.Fetcher(config.allowed_media_domains)
        self._refusal = _refusal(config)
        self._threads = threads

    def memory(self, tenant: str) -> contextlib.AbstractContextManager[ImageMemory]:
        return contextlib.closing(ImageMemory(self.held_bytes, tenant))

    async def read(
        self,
        request: GenerateRequest | TokenizeRequest,
        find_support: Callable[[], ImageSupport | None],
        namespace: str,
        memory: ImageMemory,
    ) -> ChatImages:
        if not any(message.parts for message in request.messages):
            return NO_IMAGES
        support = find_support()
        if not (given := _find_images(request, support)) or support is None:
            return NO_IMAGES
        if self._refusal:
            raise invalid(given[0].field, self._refusal)
        layout = _layout(request.template.image_options_json, support)
        size, run = request.ByteSize(), self._threads.run
        files = await self._fetch(given, memory)
        inline = await run(memory.tenant, size, _inline_files, [each for each in given if each.number not in files])
        memory.take(sum(map(len, inline.values())))
        files |= inline
        size = sum(map(len, files.values()))
        return await run(memory.tenant, size, _describe, given, files, layout, support, namespace)

    async def _fetch(self, given: Sequence[_Given], memory: ImageMemory) -> dict[int, bytes]:
        """Download the images that are not inline, by their numbers. Every URL is checked before any is fetched."""
        wanted, files = [], {}
        for each in given:
            if (url := each.image.url) and not urls.is_data_url(url):
                with each.blamed():
                    wanted.append((each, self.fetcher.check(url)))
        deadline, remaining = asyncio.get_running_loop().time() + urls.MAX_FETCH_SECONDS, iter(wanted)

        async def fetch_remaining() -> None:
            for each, parsed in remaining:
                memory.take(_FETCH_BYTES)
                with each.blamed():
                    files[each.number] = await self.fetcher.fetch(parsed, deadline, memory.take)
                memory.release(_FETCH_BYTES)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in wanted[:MAX_OPEN_FETCHES]:
                    group.create_task(fetch_remaining())
        except* TrunklineError as failures:
            raise failures.exceptions[0] from None
        return files


def _refusal(config: RouterConfig) -> str | None:
    """Name the flag that keeps out images. In vLLM, these change the pixels or the prompt, and here they would not."""
    if (config.media_io_kwargs or {}).get("image"):
        return "the server's --media-io-kwargs has image options, which are not supported"
    if config.chat_template_content_format == "string":
        return "images are not supported with the server's --chat-template-content-format string; remove that flag"
    return None


def image_charge(images: Sequence[PromptImage]) -> int:
    """Return the work of decoding and encoding, in tokens. It comes on top of the images' tokens in the prompt."""
    different = {image.digest: image for image in images}.values()
    return sum(image.num_tokens + image.width * image.height // PIXELS_PER_TOKEN for image in different)


def _find_images(request: GenerateRequest | TokenizeRequest, support: ImageSupport | None) -> list[_Given]:
    """Return the images to read, after the checks that need no file."""
    check_num_parts(sum(len(message.parts) for message in request.messages))
    given: list[_Given] = []
    for index, message in enumerate(request.messages):
        for place, part in enumerate(message.parts):
            if not part.HasField("image") or (support is None and part.image.fallback_text):
                continue
            field = f"messages[{index}].parts[{place}]"
            if support is None:
                raise invalid(field, "images are not supported by this model, or its workers serve only its text model")
            if len(given) == support.max_images:
                raise invalid(field, f"a request may have up to {support.max_images} images (--limit-mm-per-prompt)")
            if part.image.detail not in _DETAILS:
                raise invalid(field, f"an image's detail must be one of {', '.join(_DETAILS[1:])}")
            given.append(_Given(field, len(given) + 1, part.image))
    return given


def _layout(options_json: str, support: ImageSupport) -> ImageLayout:
    """A worker has planned its memory for its own layout, so a request may only ask for fewer tokens."""
    options: Mapping[str, Any] = parse_object(_OPTIONS, options_json, max_values=1000) if options_json else {}
    try:
        layout = support.layout.with_options(options)
    except ValueError as error:
        raise invalid(_OPTIONS, str(error)) from None
    if layout.max_tokens > (limit := support.layout.max_tokens):
        problem = f"this allows {layout.max_tokens} tokens for an image, and the server {limit} (--mm-processor-kwargs)"
        raise invalid(_OPTIONS, problem)
    return layout


def _inline_files(given: Sequence[_Given]) -> dict[int, bytes]:
    files = {}
    for each in given:
        with each.blamed():
            url = each.image.url
            files[each.number] = urls.decode_data_url(url) if url else each.image.data
            if not files[each.number]:
                raise BadImageError("is empty; send its bytes or its URL")
    return files


def _describe(
    given: Sequence[_Given], files: Mapping[int, bytes], layout: ImageLayout, support: ImageSupport, namespace: str
) -> ChatImages:
    images, kept, pixels = [], {}, 0
    headers: dict[bytes, Header] = {}
    for each in given:
        stop_if_cancelled()
        own = layout.low_detail() if each.image.detail == "low" else layout
        digest = image_digest(data := files[each.number], own, namespace)
        with each.blamed():
            if digest not in headers:
                headers[digest], kept[digest] = read_header(data), data
                pixels += headers[digest].width * headers[digest].height
            width, height, orientation = headers[digest]
            if (count := own.num_tokens(width, height)) > (limit := support.layout.max_tokens):
                raise BadImageError(f"would take {count} tokens at {width} by {height}; the limit is {limit}")
        if pixels > MAX_CHAT_PIXELS:
            raise invalid("messages", f"the images exceed the limit of {MAX_CHAT_PIXELS} pixels in all")
        images.append(
            PromptImage(
                digest=digest,
                start=0,
                end=0,
                width=width,
                height=height,
                layout=own,
                orientation=orientation,
                field=each.field,
            )
        )
    return ChatImages(images=images, files=kept, feature=support.feature)
