"""Server-sent events, for every HTTP front that streams."""

import asyncio
import json
from collections.abc import Callable, Iterable
from json.encoder import encode_basestring
from types import TracebackType
from typing import Any, Self

import msgspec
from aiohttp import web

from trunkline_router.api.http_errors import HttpError

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_BREAKS_TO_SPACES = bytes.maketrans(b"\r\n", b"  ")

compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def encode_events(events: Iterable[dict[str, Any]]) -> bytes:
    """Encode each JSON object as one `data:` event."""
    return _escaped("".join(f"data: {compact_json(event)}\n\n" for event in events))


def encode_string(text: str) -> bytes:
    """Encode a JSON string exactly as `encode_events` does."""
    data = encode_basestring(text)
    return data.encode() if data.isascii() else _escaped(data)


def encode_named_events(events: Iterable[dict[str, Any]]) -> bytes:
    """Encode each JSON object as an event that is named by its `type`. A `msgspec.Raw` in it is copied as it is."""
    # JSON that a model wrote may have line breaks between its values, where a space means the same.
    lines = ((event["type"], msgspec.json.encode(event).translate(_BREAKS_TO_SPACES).decode()) for event in events)
    return _escaped("".join(f"event: {name}\ndata: {data}\n\n" for name, data in lines))


def _escaped(data: str) -> bytes:
    # Some clients split the stream with str.splitlines, which also breaks lines at these characters.
    for separator in "\x85\u2028\u2029":
        data = data.replace(separator, f"\\u{ord(separator):04x}")
    return data.encode()


class EventStream:
    """A streamed response. Send events inside `async with`, then return `response` from the handler.

    The status line goes out with the first event, so a request that fails before its first token still gets its real
    HTTP status. An error after that ends the stream with the events that `encode_error` returns.
    """

    def __init__(self, request: web.Request, encode_error: Callable[[HttpError], bytes]) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._request = request
        self._protocol = request.protocol
        self._transport: asyncio.Transport | None = None  # Set once the headers of a chunked response are sent.
        self._encode_error = encode_error

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not (isinstance(error, Exception) and self.response.prepared):
            return False
        await self.send(self._encode_error(HttpError.from_exception(error)))
        return True

    async def send(self, data: bytes) -> None:
        """Send encoded events. If the client has disconnected, this cancels the handler."""
        try:
            if not self.response.prepared:
                await self.response.prepare(self._request)
                if self.response.headers.get("Transfer-Encoding") == "chunked":  # HTTP/1.0 has no chunks.
                    self._transport = self._request.transport
            await self.response.write(data)
            if self._protocol.writing_paused:  # aiohttp would wait only after 64 KiB that it wrote itself.
                await self._request.writer.drain()
        except ConnectionError:
            raise asyncio.CancelledError from None  # aiohttp would cancel it a moment later anyway.

    def is_writable(self) -> bool:
        """Whether `send_now` may be called: the stream has begun, and its client is there and keeps up."""
        return not (self._transport is None or self._protocol.writing_paused or self._transport.is_closing())

    def send_now(self, data: bytes) -> None:
        """Send encoded events, of which there must be at least one, as a chunk."""
        assert self._transport is not None
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
