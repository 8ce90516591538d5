"""Turns vLLM's `image_pil` parts into the data URLs that a chat carries."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from PIL import Image

from trunkline_protos.errors import invalid

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def with_inline_images(messages: Any) -> Any:
    """Whatever is not a list of messages with parts is left for the reader to refuse."""
    return list(map(_message, messages)) if isinstance(messages, list | tuple) else messages


def _message(message: Any) -> Any:
    if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
        return {**message, "content": list(map(_part, message["content"]))}
    return message


def _part(part: Any) -> Any:
    if not isinstance(part, Mapping) or "image_pil" not in part:
        return part
    if not isinstance(image := part["image_pil"], Image.Image):
        raise invalid("image_pil", f"expected a PIL image, not {type(image).__name__}")
    file = io.BytesIO()
    try:
        exif = image.getexif()
        (image if image.mode in _PNG_MODES else image.convert("RGB")).save(file, "PNG", compress_level=1, exif=exif)
    except (OSError, ValueError) as error:
        raise invalid("image_pil", f"the image cannot be read: {error}") from None
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
