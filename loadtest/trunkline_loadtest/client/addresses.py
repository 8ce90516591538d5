"""Resolves the address that a user gives: which protocol it speaks, and where the router's other port is."""

import asyncio
import contextlib
import re
import ssl
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import SplitResult, urlsplit

import aiohttp
import grpc

from trunkline_loadtest.client.http import CONNECT_SECONDS, FAILURES, HttpServer
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.transport.tls import Tls
from trunkline_protos.v1.inference_pb2 import ListModelsRequest
from trunkline_protos.v1.inference_pb2_grpc import InferenceServiceStub
from trunkline_protos.wire import join_address
from trunkline_router.api.about.ports import PORTS_KEY, Ports

_USES_TLS = {"http": False, "https": True, "grpc": False, "grpcs": True}
_GRPC_TARGET = re.compile(r"(dns|unix|unix-abstract|ipv4|ipv6|xds):(?![0-9]+(/|$))")  # gRPC's own name resolvers.
_KEY_ADVICE = "needs a valid API key; set TRUNKLINE_API_KEY"


@dataclass(frozen=True, kw_only=True)
class Server:
    address: str  # The port that was given, as a URL or as a gRPC target.
    is_grpc: bool
    credentials: Credentials  # With TLS on or off, as the address's scheme says.
    other_address: str = ""  # The router's other port, if it is known.
    needs_key: bool = False

    def url(self) -> str:
        return self._other("URL") if self.is_grpc else self.address

    def grpc_address(self) -> str:
        return self.address if self.is_grpc else self._other("gRPC address")

    def _other(self, kind: str) -> str:
        if self.needs_key:
            raise BenchError(f"{self.address} {_KEY_ADVICE}")
        if not self.other_address:
            raise BenchError(f"{self.address} is not a router's own port, so its {kind} is unknown; give that instead")
        return self.other_address


class _NoAnswerError(Exception):
    """The port does not speak the protocol that was tried."""


async def http_address(address: str, credentials: Credentials) -> str:
    """Return the URL of any HTTP server, or of the router that has this gRPC address."""
    return (await resolve(address, credentials, prefer_grpc=False)).url()


async def resolve(address: str, credentials: Credentials, prefer_grpc: bool = True) -> Server:
    """Ask the server what it is. `prefer_grpc` decides for a proxy's host:port that speaks both protocols."""
    if _GRPC_TARGET.match(address := address.strip()):
        return Server(address=address, is_grpc=True, credentials=credentials)
    parts = _split(address)
    uses_tls = _USES_TLS.get(parts.scheme, credentials.tls is not None)
    credentials = replace(credentials, tls=(credentials.tls or Tls()) if uses_tls else None)
    if parts.scheme:
        prefer_grpc = parts.scheme.startswith("grpc")
    elif parts.path.strip("/"):
        prefer_grpc = False
    # HTTP is tried first, because gRPC's library prints its failed handshakes.
    http, reasons = None, []
    try:
        http = await _ask_http(parts, credentials)
        if http.other_address or not prefer_grpc:
            return http
    except _NoAnswerError as error:
        reasons.append(f"HTTP: {error}")
    try:
        return await _ask_grpc(parts, credentials, is_also_http=http is not None)
    except _NoAnswerError as error:
        reasons.append(f"gRPC: {error}")
    if http:
        return http
    raise BenchError(f"{address} {await _diagnose(parts, credentials)} ({'; '.join(reasons)})")


def _split(address: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        host = parts.hostname or ""
        is_host = re.fullmatch(r"[\w.:%-]+", host) and not host.isdecimal() and host.encode("idna")
        if is_host and parts.port != 0 and parts.scheme in ("", *_USES_TLS):
            return parts
    raise BenchError(f"{address!r} is not an address; expected HOST:PORT, or a URL such as http://127.0.0.1:8000")


def _host_and_port(parts: SplitResult, credentials: Credentials) -> tuple[str, int]:
    return parts.hostname or "", parts.port or (443 if credentials.tls else 80)


def _scheme(credentials: Credentials) -> str:
    return "https" if credentials.tls else "http"


async def _ask_http(parts: SplitResult, credentials: Credentials) -> Server:
    url, (host, port) = parts._replace(scheme=_scheme(credentials)).geturl(), _host_and_port(parts, credentials)
    async with contextlib.aclosing(HttpServer(url, credentials)) as server:
        timeout = aiohttp.ClientTimeout(CONNECT_SECONDS)
        try:
            async with server.session.get(f"{server.root}/version", timeout=timeout, allow_redirects=False) as response:
                ports = Ports.parse(response.headers.get(PORTS_KEY, ""))
        except FAILURES as error:
            raise _NoAnswerError(type(error).__name__) from None
    # Behind a proxy or a port mapping, the other port's number may belong to another server.
    other = join_address(host, ports.grpc) if ports and ports.http == port else ""
    needs_key = response.status == 401
    return Server(address=url, is_grpc=False, credentials=credentials, other_address=other, needs_key=needs_key)


async def _ask_grpc(parts: SplitResult, credentials: Credentials, is_also_http: bool) -> Server:
    host, port = _host_and_port(parts, credentials)
    address = join_address(host, port)
    async with credentials.open(grpc.aio, address) as channel:
        stub: Any = InferenceServiceStub(channel)
        call = stub.ListModels(ListModelsRequest(), timeout=CONNECT_SECONDS, metadata=credentials.metadata)
        code, trailers = await call.code(), await call.trailing_metadata()
    # gRPC also makes these two codes from a plain HTTP/2 server's 401 and 404.
    if code is grpc.StatusCode.UNAUTHENTICATED and not is_also_http:
        raise BenchError(f"{address} {_KEY_ADVICE}")
    if code is grpc.StatusCode.UNIMPLEMENTED and not is_also_http:
        raise BenchError(f"{address} speaks gRPC, but is not a Trunkline router; give a router's address, or a URL")
    if code is not grpc.StatusCode.OK:
        raise _NoAnswerError(code.name)
    ports = Ports.parse(trailers.get(PORTS_KEY) or "")
    other = f"{_scheme(credentials)}://{join_address(host, ports.http)}" if ports and ports.grpc == port else ""
    return Server(address=address, is_grpc=True, credentials=credentials, other_address=other)


async def _diagnose(parts: SplitResult, credentials: Credentials) -> str:
    """Say why a port gave no answer. A TLS handshake, which carries no key, tells the usual causes apart."""
    context = ssl.create_default_context(cafile=credentials.tls.ca if credentials.tls else None)
    context.set_alpn_protocols(["h2", "http/1.1"])
    add_tls = "uses TLS; give https:// or --tls, and --tls-ca FILE for a private CA"
    no_answer, writer = "answers neither HTTP nor gRPC", None
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(*_host_and_port(parts, credentials))
            await writer.start_tls(context, server_hostname=parts.hostname)
        return no_answer if credentials.tls else add_tls
    except ssl.SSLCertVerificationError as error:
        untrusted = f"has a certificate that is not trusted: {error.verify_message.rstrip('.')}; see --tls-ca"
        return untrusted if credentials.tls else add_tls
    except OSError as error:
        if writer is None:
            return "cannot be reached; check the host and port, and that the server is running"
        is_plain = credentials.tls and not isinstance(error, TimeoutError)
        return "does not use TLS; give http://, or leave out --tls and --tls-ca" if is_plain else no_answer
    finally:
        if writer:
            writer.transport.abort()
