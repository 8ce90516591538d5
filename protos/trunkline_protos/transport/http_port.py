"""Accepts HTTP connections, bounds their number, and closes those that stall.

It has its own accept loop for two reasons. uvloop accepts one connection in each pass of the event loop, so on a busy
server a probe would wait one pass for every connection ahead of it. And a connection must be counted before its TLS
handshake, which aiohttp never sees.
"""

import asyncio
import contextlib
import errno
import socket
import ssl
from collections import OrderedDict
from typing import Any

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

from trunkline_protos.transport.budget import Budget
from trunkline_protos.transport.guard import HTTP, REASONS, Guard
from trunkline_protos.transport.limits import MAX_HEADER_BYTES, SMALL_BYTES, TICK_SECONDS

_BACKLOG = 65_535  # The kernel lowers this to net.core.somaxconn.
_MAX_ACCEPTS_PER_PASS = 1024
# Processes that share a listener take turns, or the first to wake would take a whole burst of connections.
_ACCEPTS_PER_TURN = 16
_SECONDS_BETWEEN_TURNS = 0.002
_MAX_CLOSING = 32  # A shed connection keeps its file until a later pass of the event loop.
_GRACE_TICKS = 10  # A new connection has this long to send its request before it can be shed.
_BUSY_SHARE = 7 / 8  # The part of the connections that may run requests. The rest let probes in, and carry refusals.
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_HEADERS_TOO_LARGE = (
    f"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n\r\n{REASONS['header_bytes']}\n".encode()
)


def bind(host: str, port: int) -> list[socket.socket]:
    """Listen on every address of `host`."""
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    listeners: list[socket.socket] = []
    errors: list[OSError] = []
    for family, _, _, _, address in dict.fromkeys(found):
        try:
            listeners.append(socket.create_server(address, family=family, backlog=_BACKLOG))
        except OSError as error:
            errors.append(error)
    # A name such as localhost may have an IPv6 address on a machine that has IPv6 turned off.
    fatal = [error for error in errors if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)]
    if fatal or not listeners:
        for listener in listeners:
            listener.close()
        raise (fatal or errors)[0]
    return listeners


class HttpPort:
    """The listeners and their connections.

    Ages are counted in ticks, not by the clock, so that a client is never blamed for the time that a busy or suspended
    server took to read its request.
    """

    def __init__(self, app: web.Application, guard: Guard) -> None:
        self.guard = guard
        self.files: set[int] = set()  # The file descriptor of each connection.
        self.tick = 0
        self._capacity = guard.max_connections[HTTP]
        self.requests = Budget(int(_BUSY_SHARE * self._capacity), _BUSY_SHARE)
        # Each of these has its oldest connection first, with the tick at which it was added.
        self.anonymous = OrderedDict[HttpConnection, int]()  # They have never sent an authenticated request.
        self.idle = OrderedDict[HttpConnection, int]()  # Authenticated, and between two requests.
        self.awaiting_headers = OrderedDict[HttpConnection, int]()
        self._connections: set[HttpConnection] = set()
        self._closing: set[HttpConnection] = set()
        self._listeners: list[socket.socket] = []
        self._is_accepting = self._is_paused = False
        self._timer: asyncio.TimerHandle | None = None
        app.middlewares.append(_track_request)

    def start(
        self, listeners: list[socket.socket], server: web.Server, tls: ssl.SSLContext | None, *, is_shared: bool
    ) -> None:
        self._listeners, self._server, self._tls, self._is_shared = listeners, server, tls, is_shared
        self._loop = asyncio.get_running_loop()
        for listener in listeners:
            listener.setblocking(False)
        self._on_tick()

    def stop(self) -> None:
        """Stop listening, and close the connections that have sent no request. aiohttp closes the others."""
        if self._timer is not None:
            self._timer.cancel()
        self._set_accepting(False)
        while self._listeners:
            self._listeners.pop().close()
        for connection in self.awaiting_headers:
            connection.abort()

    def pause(self, is_paused: bool) -> None:
        """Leave new connections to the other processes that share the listeners."""
        self._is_paused = is_paused
        self._set_accepting(True)

    def forget(self, connection: "HttpConnection") -> None:
        if connection in self._connections:
            self._connections.remove(connection)
            self._closing.discard(connection)
            self.files.discard(connection.file)
            self._unlist(connection)
            self.guard.num_connections[HTTP] = len(self._connections)
            self._set_accepting(True)

    def shed(self, connection: "HttpConnection", reason: str) -> None:
        self.guard.shed(HTTP, reason)
        self._unlist(connection)
        self._closing.add(connection)
        connection.abort()

    def _unlist(self, connection: "HttpConnection") -> None:
        for connections in (self.anonymous, self.idle, self.awaiting_headers):
            connections.pop(connection, None)

    def _on_tick(self) -> None:
        self.tick += 1
        self._timer = self._loop.call_later(TICK_SECONDS, self._on_tick)
        while connection := self._oldest(self.awaiting_headers, self.guard.limits.timeouts.read / TICK_SECONDS):
            self.shed(connection, "read_timeout")
        self._set_accepting(True)

    def _oldest(self, connections: "OrderedDict[HttpConnection, int]", min_ticks: float) -> "HttpConnection | None":
        connection, since = next(iter(connections.items()), (None, 0))
        return connection if self.tick - since >= min_ticks else None

    def _set_accepting(self, is_accepting: bool) -> None:
        is_accepting &= not self._is_paused
        if is_accepting != self._is_accepting:
            self._is_accepting = is_accepting
            for listener in self._listeners:
                if is_accepting:
                    self._loop.add_reader(listener.fileno(), self._accept, listener)
                else:
                    self._loop.remove_reader(listener.fileno())

    def _accept(self, listener: socket.socket) -> None:
        """Accept the waiting connections. Those that there is no room for yet stay in the kernel's backlog."""
        for _ in range(_ACCEPTS_PER_TURN if self._is_shared else _MAX_ACCEPTS_PER_PASS):
            is_full = len(self._connections) - len(self._closing) >= self._capacity
            victim = self._choose_victim() if is_full else None
            if (is_full and victim is None) or len(self._connections) >= self._capacity + _MAX_CLOSING:
                self._set_accepting(False)
                return
            try:
                sock, _ = listener.accept()
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    self._set_accepting(False)
                    if victim := self._choose_victim():
                        self.shed(victim, "connections")
                return
            if victim is not None:
                self.shed(victim, "connections")
            connection = HttpConnection(self, self._server, sock, self._tls)
            self._connections.add(connection)
            self.files.add(connection.file)
            self.anonymous[connection] = self.awaiting_headers[connection] = self.tick
            self.guard.num_connections[HTTP] = len(self._connections)
        if self._is_shared:
            self._set_accepting(False)
            self._loop.call_later(_SECONDS_BETWEEN_TURNS, self._set_accepting, True)

    def _choose_victim(self) -> "HttpConnection | None":
        """Anonymous connections go first. Idle ones go only if they leave too little room for new connections."""
        victim = self._oldest(self.anonymous, _GRACE_TICKS)
        if victim is None and len(self.anonymous) < (1 - _BUSY_SHARE) * self._capacity:
            return self._oldest(self.idle, 0)
        return victim


class HttpConnection(web.RequestHandler):
    """aiohttp's protocol for one connection, which also tells the port what the connection is doing."""

    def __init__(self, port: HttpPort, server: web.Server, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        limits, loop = port.guard.limits, asyncio.get_running_loop()
        super().__init__(
            server,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]  # aiohttp documents None, but its annotation leaves it out.
            keepalive_timeout=limits.timeouts.idle,
            read_bufsize=SMALL_BYTES,
        )
        self.file = sock.fileno()
        self.is_refused = False
        self._port = port
        self._socket = sock
        self._stream: asyncio.Transport | None = None  # aiohttp clears `transport` before the connection has closed.
        self._body: StreamReader | None = None  # Of the latest request.
        self._header_bytes = 0
        self._is_serving = False
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Only the kernel sees whether a client reads, since TLS hides the transport's write buffer.
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * limits.timeouts.write))
        # The port's own timeout ends a slow handshake, and counts it, before the event loop's does.
        options: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": 2 * limits.timeouts.read + 1} if tls else {}
        opening = loop.connect_accepted_socket(lambda: self, sock, **options)
        self._opening: asyncio.Task[Any] | None = loop.create_task(opening)
        self._opening.add_done_callback(self._on_opened)

    def admit(self, tenant: str) -> None:
        """Count the current request as the tenant's until its reply is written, or raise if there is no room for it.

        The connection is not shed while an admitted request runs.
        """
        port = self._port
        self.is_refused = True
        hold = port.guard.admit(HTTP, port.requests, tenant)
        self.is_refused = False
        _current_task().add_done_callback(lambda _: hold.release())
        port.anonymous.pop(self, None)
        port.idle.pop(self, None)

    def abort(self) -> None:
        if self._stream is not None:
            self._stream.abort()
        else:  # It is in its handshake. The event loop owns the socket, and closes it when it sees the end.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def begin_request(self) -> None:
        self._is_serving = True
        self._port.awaiting_headers.pop(self, None)
        _current_task().add_done_callback(self._end_request)

    def connection_made(self, transport: Any) -> None:
        self._stream = transport
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        if isinstance(exc, TimeoutError):
            self._port.guard.shed(HTTP, "write_timeout")
        self._stream = None
        self._port.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Bound the time and the total size of a request's headers. aiohttp bounds only each header's size."""
        is_headers = not self._messages and (self._body is None or self._body.is_eof())
        super().data_received(data)
        if self._messages:  # The requests that aiohttp has parsed and not yet begun to handle.
            self._body, self._header_bytes = self._messages[-1][1], 0
        elif is_headers and self._stream is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                if not self._is_serving:
                    self._stream.write(_HEADERS_TOO_LARGE)
                self._port.shed(self, "header_bytes")
            elif data.strip() and not self._is_serving:  # Some clients send a blank line after a body.
                self._port.awaiting_headers.setdefault(self, self._port.tick)

    def _end_request(self, _: object) -> None:
        self._is_serving = False
        if self._stream is not None and self not in self._port.anonymous:
            self._port.idle.pop(self, None)
            self._port.idle[self] = self._port.tick

    def _on_opened(self, opening: "asyncio.Task[Any]") -> None:
        if opening.cancelled() or opening.exception() is not None:
            self._port.forget(self)
        self._opening = None  # Its result refers to this connection, and the cycle would keep the buffers alive.


@web.middleware
async def _track_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = request.protocol
    assert isinstance(connection, HttpConnection)
    connection.begin_request()
    try:
        response = await handler(request)
    finally:
        if is_abandoned := "Content-Encoding" in request.headers and not request.content.is_eof():
            connection.close()  # aiohttp would inflate the rest of the body only to discard it.
    if is_abandoned or connection.is_refused:
        response.force_close()
    return response


def _current_task() -> "asyncio.Task[Any]":
    """aiohttp runs each request in a task of its own, which ends once the reply is written."""
    task = asyncio.current_task()
    assert task is not None
    return task
