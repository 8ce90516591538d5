"""Reads an image's size and orientation from its header, and checks the limits. No pixel is decoded."""

import contextlib
import io
import re
import struct
from typing import Any, NamedTuple

from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from trunkline_protos.images.limits import MAX_IMAGE_ASPECT_RATIO, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGE_SCANS
from trunkline_router.text.cancellation import stop_if_cancelled

# Pillow walks a header in Python, a few bytes at a time, and a file may be nothing but header.
MAX_HEADER_READS = 20_000
MAX_PNG_CHUNKS = 100_000
MAX_PNG_COMPRESSED_CHUNKS = 32  # Of text and color profiles. Pillow inflates each, from 1 KiB to as much as 1 MiB.

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
# These classes, unlike `Image.open`, try no other format and leave the limit on pixels to us.
_READERS: dict[bytes, Any] = {
    _JPEG: JpegImagePlugin.JpegImageFile,
    _PNG: PngImagePlugin.PngImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
_JPEG_SCAN = b"\xff\xda"
_PLAIN_TEXT = re.compile(rb"[^\0]{1,79}\0\0")
_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
_MAX_EXIF_BYTES = 1 << 20


class BadImageError(Exception):
    """The message completes the sentence "The image ..."."""


class Header(NamedTuple):
    """An image's upright size, and the EXIF orientation that makes it upright."""

    width: int
    height: int
    orientation: int


class _CountedFile(io.BytesIO):
    num_reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.num_reads += 1
        if self.num_reads > MAX_HEADER_READS:
            raise BadImageError("has a header with too many parts")
        return super().read(size)


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        raise BadImageError(f"is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")


def read_header(data: bytes) -> Header:
    check_size(len(data))
    reader = next((reader for start, reader in _READERS.items() if data.startswith(start)), None)
    if reader is None or (data.startswith(b"RIFF") and data[8:12] != b"WEBP"):
        raise BadImageError("is not a JPEG, PNG, WebP, GIF or BMP file")
    png_exif = _scan_png(data) if data.startswith(_PNG) else b""
    try:
        image = reader(_CountedFile(data))
    except BadImageError:
        raise
    except Image.DecompressionBombError:
        raise BadImageError(f"has more than the limit of {MAX_IMAGE_PIXELS} pixels") from None
    except Exception:  # Pillow raises many kinds for a damaged file.
        raise BadImageError(f"is a damaged {reader.format} file") from None
    width, height = image.size
    if width * height > MAX_IMAGE_PIXELS:
        raise BadImageError(f"is {width} by {height}, which is more than the limit of {MAX_IMAGE_PIXELS} pixels")
    if max(width, height) > MAX_IMAGE_ASPECT_RATIO * min(width, height):
        raise BadImageError(f"is {width} by {height}; one side may be at most {MAX_IMAGE_ASPECT_RATIO} times the other")
    if data.startswith(_JPEG) and data.count(_JPEG_SCAN) > MAX_IMAGE_SCANS:
        raise BadImageError(f"has more than the limit of {MAX_IMAGE_SCANS} scans")
    if png_exif:
        image.info["exif"] = png_exif
    orientation = _orientation(image)
    return Header(height, width, orientation) if orientation in _SIDEWAYS else Header(width, height, orientation)


def _orientation(image: Image.Image) -> int:
    """Damaged EXIF data leaves the image as it is stored."""
    if len(image.info.get("exif") or b"") <= _MAX_EXIF_BYTES:
        with contextlib.suppress(Exception):
            # The PNG class overrides this method, to decode the image and look behind it.
            if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in range(1, 9):
                return int(orientation or 1)
    return 1


def _scan_png(data: bytes) -> bytes:
    """Check the limits on chunks, and return the EXIF chunk. It may follow the pixels, where Pillow's header ends."""
    at, exif, num_compressed = len(_PNG), b"", 0
    for _ in range(MAX_PNG_CHUNKS):
        stop_if_cancelled()
        length, kind = struct.unpack_from(">I4s", data, at) if at + 8 <= len(data) else (0, b"IEND")
        if kind == b"IEND":
            return exif
        if kind == b"eXIf":
            exif = data[at + 8 : at + 8 + length]
        # An iTXt chunk has a keyword, a zero byte, and then whether it is compressed.
        if kind in (b"iCCP", b"zTXt") or (kind == b"iTXt" and not _PLAIN_TEXT.match(data, at + 8)):
            num_compressed += 1
            if num_compressed > MAX_PNG_COMPRESSED_CHUNKS:
                raise BadImageError(f"has more than the limit of {MAX_PNG_COMPRESSED_CHUNKS} compressed text chunks")
        at += length + 12
    raise BadImageError(f"has more than the limit of {MAX_PNG_CHUNKS} chunks")
