"""`--truncate` for a language model: cuts the end off a row's longest text, until the prompt and the answer fit.

The server's own truncation cuts the rendered prompt, which would lose the system message or the instruction.
"""

from collections.abc import Awaitable, Callable
from typing import Any

Body = dict[str, Any]


async def shorten(body: Body, longest_cell: str, fits: Callable[[Body], Awaitable[bool]]) -> Body | None:
    """Returns the request with as much of its text as fits, or None if even one character of it does not."""
    messages = body.get("messages") or []
    texts = {
        place: message["content"]
        for place, message in enumerate(messages)
        if isinstance(message.get("content"), str) and not is_system(message)
    }
    place = max(texts, key=lambda each: len(texts[each]), default=None)
    if not isinstance(text := body.get("prompt") if place is None else texts[place], str):
        return None
    before, cell, after = text.partition(longest_cell) if longest_cell else ("", text, "")

    def cut(length: int) -> Body:
        shorter = before + cell[:length] + after
        if place is None:
            return body | {"prompt": shorter}
        return body | {"messages": [*messages[:place], messages[place] | {"content": shorter}, *messages[place + 1 :]]}

    fitting, too_long = 0, len(cell)
    while too_long - fitting > 1:
        # Growing by steps, so that a huge text is never tokenized whole.
        length = min((fitting + too_long) // 2, 4 * fitting + 4096)
        fitting, too_long = (length, too_long) if await fits(cut(length)) else (fitting, length)
    return cut(fitting) if fitting else None


def is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")
