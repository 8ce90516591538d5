"""Scrapes a server at regular intervals."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_MAX_SCRAPES = 128
_INTERVAL_SECONDS = 0.5
_SCRAPES_PER_NOTICE = 10


async def poll(
    read: Callable[[], Awaitable[T]], seconds: float, scrapes: list[T], progress: Callable[[str], None]
) -> None:
    """Appends to `scrapes`, which holds the first one, so that the caller still has them if this is interrupted."""
    began, interval, elapsed = time.monotonic(), _INTERVAL_SECONDS, 0.0
    for count in itertools.count():
        if count % _SCRAPES_PER_NOTICE == 0:
            progress(f"Watching: {elapsed:.0f} of {seconds:g} s")
        await asyncio.sleep(min(interval, seconds - elapsed))
        scrapes.append(await read())
        if (elapsed := time.monotonic() - began) >= seconds:
            return
        if len(scrapes) > _MAX_SCRAPES:
            # Memory stays bounded and the scrapes evenly spaced. Counters lose nothing, as the first and last stay.
            del scrapes[1::2]
            interval *= 2
