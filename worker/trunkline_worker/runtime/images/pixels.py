"""Decodes an image's file, and cuts it into patches with the model's own processor. Any thread may do this."""

import io
from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image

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


class Preprocessor:
    def __init__(self, processor: Any, tiles: Callable[[Mapping[str, Any]], list[Tile]], shape: Shape) -> None:
        self._processor = processor
        self._tiles = tiles
        self._shape = shape

    def prepare(self, data: bytes, image: PromptImage) -> ImageJob:
        """Raises whatever Pillow does for a damaged file. The size is checked before any pixel is decoded."""
        pixels: Image.Image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        upright = pixels.size[::-1] if 5 <= image.orientation <= 8 else pixels.size
        if upright != (image.width, image.height):
            raise ValueError(f"its headers give two sizes, {image.width} by {image.height} and {pixels.size}")
        pixels.load()
        return self.cut(pixels.transpose(_TURNS[image.orientation]) if image.orientation in _TURNS else pixels, image)

    def cut(self, pixels: Image.Image, image: PromptImage) -> ImageJob:
        # Without the format, an image of one or three rows would be taken to have its channels first.
        options = {"do_convert_rgb": True, "input_data_format": "channels_last", **image.layout.processor_options()}
        if pixels.mode in ("RGB", "L") and "transparency" not in pixels.info:
            # The processor would copy the whole image three times, and then make this same call.
            size = image.layout.resized(*pixels.size) or (self._processor.size["width"], self._processor.size["height"])
            pixels, options["do_resize"] = pixels.resize(size, self._processor.resample), False
        tiles = self._tiles(self._processor(images=[pixels], return_tensors="np", **options))
        runs = image.layout.runs(image.width, image.height)
        expected = [(run * self._shape.patches_per_token, self._shape.patch_values) for run in runs]
        if (found := [tuple(tile.patches.shape) for tile in tiles]) != expected:
            raise ValueError(f"the image processor made patches of shape {found[:2]}, and {expected[:2]} were expected")
        return ImageJob(tiles)
