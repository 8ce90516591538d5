"""Gets an image's bytes from its URL: a data URL, or an HTTP URL on a host that the operator has listed."""

import asyncio
import base64
from collections.abc import Callable, Iterable
from urllib.parse import unquote

import aiohttp
from yarl import URL

from trunkline_router.images.header import BadImageError, check_size

MAX_FETCH_SECONDS = 10  # For all of a request's images together.
MAX_REDIRECTS = 3
MAX_URL_CHARS = 8192  # Of any but a data URL.

_REDIRECTS = (301, 302, 303, 307, 308)
_SEND_INLINE = "send it as base64 in a data URL"
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


def is_data_url(url: str) -> bool:
    return url[:16].lstrip().lower().startswith("data:")


def decode_data_url(url: str) -> bytes:
    """Line breaks, missing padding and the URL-safe alphabet are accepted. The file itself decides its format."""
    head, comma, _ = url[:256].partition(",")
    kind = head.strip().lower().removeprefix("data:").partition("/")[0]
    if kind in ("audio", "video"):
        raise BadImageError(f"is {kind}, which is not supported")
    if not comma or not head.strip().lower().endswith(";base64"):
        raise BadImageError("has a data URL that does not start like data:image/png;base64,")
    text = url[len(head) + 1 :]
    check_size(len(text) // 4)  # The fewest bytes that it can spell, with every character escaped.
    text = (unquote(text) if "%" in text else text).translate(_URL_SAFE)
    check_size(len(text) * 3 // 4)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise BadImageError("is not valid base64") from None


class Fetcher:
    """Downloads images from the hosts of --allowed-media-domains. It sends no cookies and uses no proxy."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self._hosts = {each.lower() for given in hosts for each in given.replace(",", " ").split()}
        self._session: aiohttp.ClientSession | None = None

    def check(self, text: str) -> URL:
        """Return the parsed URL if it may be fetched."""
        try:
            url = URL(text) if len(text) <= MAX_URL_CHARS else URL()
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host_subcomponent:
            problem = f"needs a data URL, or an HTTP URL of up to {MAX_URL_CHARS} characters"
            raise BadImageError(f"{problem}; the server's own files are never read")
        if not self._hosts:
            raise BadImageError(f"has a URL, and this server fetches none (--allowed-media-domains); {_SEND_INLINE}")
        host = url.host_subcomponent
        if not self._hosts & {host, f"{host}:{url.port}"}:
            place = f"{host[:100]}:{url.port}"
            raise BadImageError(f"is on {place!r}, which --allowed-media-domains does not list; {_SEND_INLINE}")
        if url.user or url.password:
            raise BadImageError("has a URL with a user name or a password, which is not supported")
        return url

    async def fetch(self, url: URL, deadline: float, on_bytes: Callable[[int], None]) -> bytes:
        """`deadline` is in the event loop's time. `on_bytes` is told of bytes before they are kept, and may raise."""
        try:
            async with asyncio.timeout_at(deadline):
                return await self._follow(url, on_bytes)
        except TimeoutError:
            raise BadImageError(f"was not fetched within the request's {MAX_FETCH_SECONDS} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise BadImageError(f"could not be fetched: {type(error).__name__}") from None

    async def aclose(self) -> None:
        if self._session is not None:
            await self._session.close()

    async def _follow(self, url: URL, on_bytes: Callable[[int], None]) -> bytes:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # With a limit, one tenant could block the others.
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                headers={"Accept-Encoding": "identity"},
            )
        for _ in range(MAX_REDIRECTS + 1):
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS:
                    return await _read(response, on_bytes)
                target = url.join(URL(response.headers.get("Location", "")))
            if (target.scheme, target.raw_host, target.port) != (url.scheme, url.raw_host, url.port):
                raise BadImageError("redirects to another scheme, host or port, which is not followed")
            url = self.check(str(target))
        raise BadImageError(f"redirects more than {MAX_REDIRECTS} times")


async def _read(response: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise BadImageError(f"could not be fetched: HTTP status {response.status}")
    check_size(response.content_length or 0)
    data = bytearray()
    async for chunk in response.content.iter_any():
        check_size(len(data) + len(chunk))
        on_bytes(len(chunk))
        data += chunk
    return bytes(data)
