"""Decodes an image's file, and cuts it into patches with the model's own processor. Any thread may do this."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from transformers.image_transforms import convert_to_rgb

from trunkline_protos.images.limits import IMAGE_FORMATS
from trunkline_protos.images.prompt import PromptImage
from trunkline_worker.core.image_parts import ImageJob
from trunkline_worker.models.towers.network import Shape, Tile

# What makes an image upright, for each EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRIP_PIXELS = 1 << 20


class Preprocessor:
    def __init__(self, processor: Any, tiles: Callable[[Mapping[str, Any]], list[Tile]], shape: Shape) -> None:
        self._processor = processor
        self._to_rgb = getattr(processor, "convert_to_rgb", convert_to_rgb)
        self._tiles = tiles
        self._shape = shape

    def prepare(self, data: bytes, image: PromptImage) -> ImageJob:
        """Raises whatever Pillow does for a damaged file. The size is checked before any pixel is decoded."""
        pixels: Image.Image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        upright = pixels.size[::-1] if 5 <= image.orientation <= 8 else pixels.size
        if upright != (image.width, image.height):
            raise ValueError(f"its headers give two sizes, {image.width} by {image.height} and {pixels.size}")
        pixels.load()
        if image.orientation in _TURNS or not _is_plain(pixels):
            pixels = self._upright_rgb(pixels, image)
        # The processor would copy the whole image three times, and then make this same call.
        size = image.layout.resized(*pixels.size) or (self._processor.size["width"], self._processor.size["height"])
        pixels = pixels.resize(size, self._processor.resample)
        # Without the format, an image of one or three rows would be taken to have its channels first.
        options = {"do_convert_rgb": True, "do_resize": False, "input_data_format": "channels_last"}
        options |= image.layout.processor_options()
        tiles = self._tiles(self._processor(images=[pixels], return_tensors="np", **options))
        runs = image.layout.runs(image.width, image.height)
        expected = [(run * self._shape.patches_per_token, self._shape.patch_values) for run in runs]
        if (found := [tuple(tile.patches.shape) for tile in tiles]) != expected:
            raise ValueError(f"the image processor made patches of shape {found[:2]}, and {expected[:2]} were expected")
        return ImageJob(tiles)

    def _upright_rgb(self, stored: Image.Image, image: PromptImage) -> Image.Image:
        """Works a strip at a time, because the processor makes five copies of what has transparency."""
        result, step = Image.new("RGB", (image.width, image.height)), max(1, _STRIP_PIXELS // image.width)
        for top in range(0, image.height, step):
            strip = _upright_rows(stored, image, top, min(top + step, image.height))
            result.paste(strip if _is_plain(strip) else Image.fromarray(np.asarray(self._to_rgb(strip))), (0, top))
        return result


def _is_plain(pixels: Image.Image) -> bool:
    """Whether it may be resized before it is converted to RGB."""
    return pixels.mode in ("RGB", "L") and "transparency" not in pixels.info


def _upright_rows(stored: Image.Image, image: PromptImage, top: int, bottom: int) -> Image.Image:
    if image.orientation in (3, 4, 7, 8):  # The last row or column is the top.
        top, bottom = image.height - bottom, image.height - top
    strip = stored.crop((top, 0, bottom, image.width) if 5 <= image.orientation <= 8 else (0, top, image.width, bottom))
    return strip.transpose(_TURNS[image.orientation]) if image.orientation in _TURNS else strip
