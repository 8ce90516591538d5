"""Reading an image's header, and getting its bytes from a URL. Every server here is the test's own, on loopback."""

import asyncio
import base64
import contextlib
import io
import random
import struct
import zlib
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image, ImageFile, ImageOps

from tests.support.images import image_file
from trunkline_protos.errors import TrunklineError
from trunkline_protos.images.layout import ImageLayout
from trunkline_protos.images.limits import IMAGE_FORMATS, MAX_IMAGE_BYTES
from trunkline_protos.v1.inference_pb2 import GenerateRequest
from trunkline_router.config import RouterConfig
from trunkline_router.generate.images import MAX_OPEN_FETCHES, ImageReader
from trunkline_router.generate.threads import TokenizerThreads
from trunkline_router.images import urls
from trunkline_router.images.header import BadImageError, read_header
from trunkline_router.images.urls import Fetcher, decode_data_url
from trunkline_router.workers.images import ImageSupport

PNG, JPEG = image_file(30, 20), image_file(30, 20, "JPEG")


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_of_size(width, height):
    return PNG[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + PNG[24:29]) + PNG[33:]


def test_the_header_gives_the_upright_size_and_nothing_is_decoded(monkeypatch):
    files = [image_file(30, 20, kind, turn) for kind in ("JPEG", "PNG", "WEBP") for turn in range(10)]
    files += [image_file(30, 20, kind, mode=mode) for kind in ("PNG", "GIF", "BMP") for mode in ("L", "P", "RGBA")]
    exif = Image.open(io.BytesIO(image_file(30, 20, "PNG", 6))).info["exif"].removeprefix(b"Exif\0\0")
    files.append(PNG[:-12] + chunk(b"eXIf", exif) + PNG[-12:])  # After the pixels.
    expected = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))).size for file in files]
    assert expected[-1] == (20, 30)
    loads = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loads.append)
    assert [read_header(file)[:2] for file in files] == expected
    assert loads == []


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: b"%PDF-1.4", "is not a JPEG, PNG"),
        (lambda: b"RIFF\0\0\0\0WAVEfmt ", "is not a JPEG, PNG"),
        (lambda: PNG[:20], "damaged PNG"),
        (lambda: png_of_size(0, 5), "damaged PNG"),
        (lambda: png_of_size(100_000, 100_000), "100000 by 100000, which is more than"),
        (lambda: png_of_size(402, 2), "at most 200 times"),
        (lambda: PNG + bytes(MAX_IMAGE_BYTES), "20 MiB"),
        (lambda: JPEG + b"\xff\xda" * 1000, "1000 scans"),
        (lambda: JPEG[:2] + b"\xff\xfe\0\2" * 100_000 + JPEG[2:], "too many parts"),
        (lambda: PNG[:-12] + chunk(b"IDAT", b"") * 100_000, "chunks"),
        (lambda: PNG[:33] + chunk(b"iCCP", b"a\0\0" + zlib.compress(b"a")) * 33 + PNG[33:], "32 compressed"),
        (lambda: PNG[:-12] + chunk(b"iTXt", b"a\0\1\0\0\0" + zlib.compress(b"a")) * 33, "32 compressed"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(make, problem):
    with pytest.raises(BadImageError, match=problem):
        read_header(make())


def test_a_png_may_have_many_chunks_of_plain_text():
    assert read_header(PNG[:33] + chunk(b"iTXt", b"a\0\0\0\0\0text") * 100 + PNG[33:]) == read_header(PNG)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_header_raises_no_other_error():
    rng, outcomes = random.Random(0), set()
    for kind in IMAGE_FORMATS:
        file = image_file(30, 20, kind, 6)
        for _ in range(200):
            damaged = bytearray(file[: rng.choice([len(file), rng.randrange(1, 200)])])
            damaged[rng.randrange(min(len(damaged), 100))] = rng.randrange(256)
            try:
                outcomes.add(min(read_header(bytes(damaged))) > 0)
            except BadImageError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_base64_is_read_as_encoders_write_it():
    plain = base64.b64encode(JPEG).decode()
    texts = plain, plain.rstrip("="), base64.encodebytes(JPEG).decode(), base64.urlsafe_b64encode(JPEG).decode()
    for text in (*texts, quote(plain, safe="")):
        assert decode_data_url(f"DATA:image/png;charset=utf-8;base64,{text}") == JPEG
    for url, problem in (
        (f"data:image/png;base64,b'{plain}'", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        (f"data:image/png,{plain}", "does not start like"),
        (f"data:video/mp4;base64,{plain}", "is video"),
    ):
        with pytest.raises(BadImageError, match=problem):
            decode_data_url(url)


@pytest.fixture
async def hosts():
    """Two servers, with the paths that each was asked for."""

    async def handle(request):
        servers[request.url.port].paths.append(request.path)
        if request.path == "/redirect":
            raise web.HTTPFound(request.query.get("to", "/redirect"))
        if request.path == "/together":
            await together.wait()
            return web.Response(body=image_file(int(request.query["width"]), 8))
        if request.path in ("/endless", "/stalled"):
            response = web.StreamResponse()
            await response.prepare(request)
            with contextlib.suppress(ConnectionError):
                while request.path == "/endless":
                    await response.write(bytes(1 << 20))
                await is_over.wait()
            return response
        return web.Response(body=PNG, status=200 if request.path == "/image" else 404)

    servers, is_over, together = {}, asyncio.Event(), asyncio.Barrier(MAX_OPEN_FETCHES)
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(2):
            app = web.Application()
            app.router.add_get("/{path}", handle)
            server = await stack.enter_async_context(TestServer(app, host="127.0.0.1"))
            server.paths, servers[server.port] = [], server
        yield list(servers.values())
        is_over.set()


async def fetch(allowed, url, seconds=120):
    async with contextlib.aclosing(Fetcher(allowed)) as fetcher:
        return await fetcher.fetch(fetcher.check(str(url)), asyncio.get_running_loop().time() + seconds, lambda _: None)


async def test_only_a_listed_host_is_asked(hosts, tmp_path):
    listed, other = hosts
    allowed = [f"127.0.0.1:{listed.port}"]
    assert await fetch(allowed, listed.make_url("/redirect?to=/image")) == PNG
    assert await fetch(["127.0.0.1"], listed.make_url("/image")) == PNG
    for hosts_given, url, problem in (
        ([], other.make_url("/image"), "fetches none"),
        (allowed, other.make_url("/image"), "does not list"),
        (allowed, f"http://127.0.0.1:{listed.port}@127.0.0.1:{other.port}/image", "does not list"),
        (["127.0.0.1"], listed.make_url(f"/redirect?to={other.make_url('/image')}"), "is not followed"),
        (allowed, (tmp_path / "image.png").as_uri(), "never read"),
    ):
        with pytest.raises(BadImageError, match=problem):
            await fetch(hosts_given, url)
    assert other.paths == []


async def test_a_requests_urls_are_fetched_together_and_one_failure_ends_the_rest(hosts, monkeypatch):
    monkeypatch.setattr(urls, "MAX_FETCH_SECONDS", 120)
    reader = ImageReader(RouterConfig(allowed_media_domains=("127.0.0.1",)), TokenizerThreads())
    support = ImageSupport(ImageLayout(family="gemma3", token_id=1, tokens=4), 64)

    async def read(*paths):
        parts = [{"image": {"url": str(hosts[0].make_url(path))}} for path in paths]
        with reader.memory("") as memory:
            return await reader.read(GenerateRequest(messages=[{"parts": parts}]), lambda: support, "", memory)

    async with contextlib.aclosing(reader.fetcher):
        widths = list(range(1, 2 * MAX_OPEN_FETCHES + 1))
        found = await read(*(f"/together?width={width}" for width in widths))
        assert [image.width for image in found.images] == widths
        with pytest.raises(TrunklineError, match="image 2 could not be fetched: HTTP status 404"):
            await read("/stalled", "/missing")
    assert reader.held_bytes.total == 0


async def test_a_download_is_bounded(hosts):
    for path, seconds, problem in (
        ("/endless", 120, "20 MiB"),
        ("/stalled", 0.05, "was not fetched within"),
        ("/redirect", 120, "more than 3 times"),
        ("/missing", 120, "HTTP status 404"),
    ):
        with pytest.raises(BadImageError, match=problem):
            await fetch(["127.0.0.1"], hosts[0].make_url(path), seconds)
