"""An HTTP client for a server under test, which turns every failure into a `BenchError`."""

import json
import ssl
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials

CONNECT_SECONDS = 10
REQUEST_SECONDS = 3600
MAX_PAGE_BYTES = 32 << 20
FAILURES = (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError)


class NoSuchPageError(BenchError):
    """The server answered, but has no such route. Triton says so with status 400."""


class ServedModel(NamedTuple):
    name: str
    task: str  # Empty when the server does not report it.
    quantization: str = ""  # Only gRPC reports it.
    root: str = ""  # It is the same for all the names of one model.


def is_url(address: str) -> bool:
    return address.startswith(("http://", "https://"))


class HttpServer:
    def __init__(self, url: str, credentials: Credentials, keep_alive: bool = False) -> None:
        """Set `keep_alive` only if the caller retries, because a server may close an idle connection at any time."""
        self.url = url if "://" in url else f"{'https' if credentials.tls else 'http'}://{url}"
        try:
            self.host = urlsplit(self.url).hostname or ""
        except ValueError as error:
            raise BenchError(f"{url}: {error}") from None
        base = self.url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/metrics")
        self.api = base if urlsplit(base).path else f"{base}/v1"
        self.root = self.api.removesuffix("/v1")
        ca = credentials.tls and credentials.tls.context() and credentials.tls.ca
        trust = ssl.create_default_context(cafile=ca) if ca else True
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive, ssl=trust),
            timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS, sock_connect=CONNECT_SECONDS),
            headers=credentials.metadata,
        )

    async def get(self, url: str) -> str:
        try:
            async with self.session.get(url, timeout=aiohttp.ClientTimeout(CONNECT_SECONDS)) as response:
                body = bytearray()
                async for chunk in response.content.iter_any():
                    if len(body) + len(chunk) > MAX_PAGE_BYTES:
                        raise BenchError(f"{url}: the response is larger than {MAX_PAGE_BYTES >> 20} MiB")
                    body += chunk
                text = body.decode(errors="replace")
                if response.status != 200:
                    hint = "; set TRUNKLINE_API_KEY" if response.status == 401 else ""
                    kind = NoSuchPageError if response.status in (400, 404, 405) else BenchError
                    raise kind(f"{url}: HTTP {response.status}: {text[:300]!r}{hint}")
                return text
        except aiohttp.ClientResponseError:
            raise BenchError(f"{url} is not an HTTP port; use the server's --port, not its --grpc-port") from None
        except FAILURES as error:
            raise BenchError(f"{url}: {type(error).__name__}: {error}") from None

    async def get_list(self, url: str, key: str) -> list[dict[str, Any]]:
        try:
            return [dict(item) for item in json.loads(await self.get(url))[key]]
        except FAILURES as error:
            raise BenchError(f"{url} returned an unexpected response: {type(error).__name__}: {error}") from None

    async def models(self) -> list[ServedModel]:
        entries = await self.get_list(f"{self.api}/models", "data")
        return [
            ServedModel(
                str(entry.get("id")),
                str(entry.get("task", "")),
                root=str(entry.get("parent") or entry.get("root") or ""),
            )
            for entry in entries
        ]

    async def aclose(self) -> None:
        await self.session.close()


def choose_model(server: str, models: list[ServedModel], wanted: str) -> ServedModel:
    """Return the model named `wanted`, or the server's only model if no name is given."""
    is_alone = len({each.root or each.name for each in models}) == 1
    if matching := [each for each in models if each.name == wanted or (not wanted and is_alone)]:
        return matching[0]
    names = ", ".join(each.name for each in models)
    raise BenchError(f"{server} serves {names}; choose one with --model" if models else f"{server} serves no model")
