"""Sends large JSON a piece at a time, so that it is never whole in memory and never holds up the event loop.

An iterator in the value is written as an array. Its items are encoded whole, unless it is a `LargeItems`.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from aiohttp import web

_ITEMS_AT_ONCE = 64
_WRITE_BYTES = 64 << 10
# The output is ASCII, so it has none of the Unicode line breaks at which some clients split an event stream.
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class LargeItems:
    """An array whose items are each encoded in pieces."""

    items: Iterable[Any]


def _as_list(value: LargeItems | Iterator[Any]) -> list[Any]:
    return list(value.items if isinstance(value, LargeItems) else value)


# Encodes a small value at once, which gives the same text as `json_pieces` several times faster.
json_text = json.JSONEncoder(separators=(",", ":"), default=_as_list).encode


def json_pieces(value: Any) -> Iterator[str]:
    """Yield the value's JSON in pieces. Iterators are consumed in the order in which they are written."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' * bool(index)}{_encode(key)}:"
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, LargeItems):
        yield "["
        for index, item in enumerate(value.items):
            yield "," * bool(index)
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for index, batch in enumerate(iter(lambda: list(islice(value, _ITEMS_AT_ONCE)), [])):
            yield "," * bool(index) + _encode(batch)[1:-1]
        yield "]"
    else:
        yield _encode(value)


async def write_pieces(write: Callable[[bytes], Awaitable[None]], pieces: Iterable[str]) -> None:
    """Write the pieces, and let other tasks run between writes."""
    pending = bytearray()
    for piece in pieces:
        pending += piece.encode()
        if len(pending) >= _WRITE_BYTES:
            await write(bytes(pending))
            pending.clear()
            await asyncio.sleep(0)
    if pending:
        await write(bytes(pending))


async def send_json(request: web.Request, value: Any, stall_seconds: float) -> web.StreamResponse:
    """Send the value as a chunked response. The connection is cut if the client reads nothing for `stall_seconds`."""
    response = web.StreamResponse(headers={"Content-Type": "application/json; charset=utf-8"})

    async def write(data: bytes) -> None:
        async with asyncio.timeout(stall_seconds):
            await response.write(data)

    try:
        await response.prepare(request)
        await write_pieces(write, json_pieces(value))
    except (ConnectionError, TimeoutError):
        if request.transport is not None:
            request.transport.abort()
        raise asyncio.CancelledError from None  # As aiohttp does when a client disconnects.
    return response
