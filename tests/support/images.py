"""Image files, and the parts that carry them in each API."""

import base64
import io
import random

from PIL import ExifTags, Image


def image_file(width, height, kind="PNG", orientation=1, seed=0, mode="RGB"):
    """A file of noise. `width` and `height` are those of the stored pixels."""
    image = Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height))
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    image.convert(mode).save(file, kind, **({"exif": exif} if orientation != 1 else {}))
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def grpc_parts(*parts):
    return [{"text": part} if isinstance(part, str) else {"image": {"data": part}} for part in parts]


def chat_parts(*parts, **options):
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part), **options}}
        for part in parts
    ]


def responses_parts(*parts):
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
        for part in parts
    ]


def anthropic_parts(*parts):
    source = {"type": "base64", "media_type": "image/png"}
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "source": source | {"data": base64.b64encode(part).decode()}}
        for part in parts
    ]
