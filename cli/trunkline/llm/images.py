"""Turns vLLM's `image_pil` parts into the data URLs that a chat carries."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from PIL import Image, JpegImagePlugin

from trunkline_protos.errors import invalid
from trunkline_protos.images.limits import MAX_IMAGE_BYTES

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
    try:
        data = _original_jpeg(image) or _as_png(image)
    except (OSError, ValueError) as error:
        raise invalid("image_pil", f"the image cannot be read: {error}") from None
    if len(data) > MAX_IMAGE_BYTES:
        problem = f"as a file, the image is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"
        raise invalid("image_pil", f"{problem}; make it smaller, or give a JPEG just as Image.open returns it")
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}"}}


def _original_jpeg(image: Image.Image) -> bytes:
    """Returns the file of a JPEG that Pillow has yet to decode, and so cannot have changed. A photo's PNG is huge."""
    if not isinstance(image, JpegImagePlugin.JpegImageFile) or not image.tile or image.decoderconfig or image.tell():
        return b""
    if image.fp is None:
        raise ValueError("its file is closed")
    image.fp.seek(0)
    return image.fp.read()


def _as_png(image: Image.Image) -> bytes:
    file, exif = io.BytesIO(), image.getexif()
    (image if image.mode in _PNG_MODES else image.convert("RGB")).save(file, "PNG", compress_level=1, exif=exif)
    return file.getvalue()
