"""Matches module names against an adapter's regular expressions, which may come from anyone, in bounded time."""

import math
import re
import time
from collections.abc import Callable
from typing import Any

import regex

from trunkline_worker.models.lora.files import AdapterError

MAX_PATTERN_SECONDS = 5  # For all the patterns of one adapter.
MAX_PATTERN_LENGTH = 8192
MAX_PATTERN_REPEATS = 4096  # The product of a pattern's counts in braces, since compiling unrolls them.


class Patterns:
    """Python's own `re` cannot be interrupted, and holds the GIL."""

    def __init__(self, clock: Callable[[], float] = time.thread_time) -> None:
        self._clock, self._seconds_left = clock, float(MAX_PATTERN_SECONDS)
        self._compiled: dict[str, Any] = {}

    def matches(self, option: str, pattern: str, name: str) -> bool:
        """Whether the pattern matches the whole name."""
        started = self._clock()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            if pattern not in self._compiled:
                self._compiled[pattern] = _compile(option, pattern)
            return self._compiled[pattern].fullmatch(name, timeout=self._seconds_left, concurrent=True) is not None
        except TimeoutError:
            raise AdapterError(f"{option} takes more than {MAX_PATTERN_SECONDS} s to match") from None
        finally:
            self._seconds_left -= self._clock() - started


def _compile(option: str, pattern: str) -> Any:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise AdapterError(f"{option} has a pattern of more than {MAX_PATTERN_LENGTH:,} characters")
    counts = re.findall(r"\{\s*(\d[\d\s]*)", pattern)
    if math.prod(max(1, int("".join(count.split()).lstrip("0")[:9] or 0)) for count in counts) > MAX_PATTERN_REPEATS:
        raise AdapterError(f"{option} has a pattern that repeats more than {MAX_PATTERN_REPEATS:,} times")
    try:
        return regex.compile(pattern)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise AdapterError(f"{option} has an invalid regular expression: {error}") from error
