"""How many tokens an image becomes in each model family, from its width and height alone.

The arithmetic gives the same sizes as the families' processors in transformers, including their rounding.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

FAMILIES = IDEFICS3, QWEN3_VL, GEMMA3, GEMMA4 = "idefics3", "qwen3_vl", "gemma3", "gemma4"

_GEMMA4_BUDGETS = (70, 140, 280, 560, 1120)
_IDEFICS3_LONGEST_EDGE = 4096
# vLLM takes these in the same object as the options for images, on which they have no effect.
_VIDEO_OPTIONS = ("fps", "num_frames", "do_sample_frames", "max_frames", "min_frames", "use_audio_in_video")


class Grid(NamedTuple):
    """An image's rows and columns: of tiles for Idefics3, where (0, 0) is an unsplit image, and otherwise of tokens."""

    rows: int
    columns: int


@dataclass(frozen=True, kw_only=True)
class ImageLayout:
    """The settings of a model's image processor that decide the prompt. See `ImageLayout` in worker.proto."""

    family: str
    token_id: int
    start_token_id: int = 0
    end_token_id: int = 0
    cell_pixels: int = 0
    tokens: int = 0
    min_pixels: int = 0
    max_pixels: int = 0
    longest_edge: int = 0
    splits: bool = False

    def grid(self, width: int, height: int) -> Grid:
        """Return the grid of an image whose upright size this is."""
        if self.family == IDEFICS3:
            return self._tiles(width, height)
        if self.family == QWEN3_VL:
            return self._within_pixels(width, height)
        if self.family == GEMMA4:
            return self._within_tokens(width, height)
        side = math.isqrt(self.tokens)
        return Grid(side, self.tokens // side)

    def resized(self, width: int, height: int) -> tuple[int, int] | None:
        """Return the width and height after the processor's first resize. Gemma 3's is not part of its layout."""
        if self.family == IDEFICS3:
            return self._within_edge(width, height)
        rows, columns = self.grid(width, height)
        return None if self.family == GEMMA3 else (columns * self.cell_pixels, rows * self.cell_pixels)

    def runs(self, width: int, height: int) -> list[int]:
        """Return the length of each run of image tokens. Only tiles have several, with the whole image last."""
        rows, columns = self.grid(width, height)
        return [self.tokens] * (rows * columns + 1) if self.family == IDEFICS3 else [rows * columns]

    def num_tokens(self, width: int, height: int) -> int:
        """Return how many embeddings the vision tower makes of the image."""
        return sum(self.runs(width, height))

    @property
    def max_tokens(self) -> int:
        """The tokens of the largest square image, which no other shape exceeds unless `max_pixels` is tiny."""
        if self.family == IDEFICS3:
            return self.num_tokens(1, 1)
        return self.max_pixels // self.cell_pixels**2 if self.family == QWEN3_VL else self.tokens

    def processor_options(self) -> dict[str, Any]:
        """Return the keyword arguments that make the family's image processor in transformers follow this layout."""
        if self.family == IDEFICS3:
            return {"do_image_splitting": self.splits, "size": {"longest_edge": self.longest_edge}}
        if self.family == QWEN3_VL:
            return {"size": {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}}
        return {"max_soft_tokens": self.tokens} if self.family == GEMMA4 else {"do_pan_and_scan": False}

    def with_options(self, options: Mapping[str, Any]) -> "ImageLayout":
        """Apply vLLM's `mm_processor_kwargs`. Raises a ValueError that names an option that cannot be obeyed."""
        layout = self
        for name, value in _flattened(options).items():
            if value is not None and name not in _VIDEO_OPTIONS:
                layout = layout._with_option(name, value)
        if layout.min_pixels > layout.max_pixels:
            raise ValueError(f"min_pixels, {layout.min_pixels}, is more than max_pixels, {layout.max_pixels}")
        return layout

    def low_detail(self) -> "ImageLayout":
        """Return the layout for OpenAI's `detail: low`, which is about 512 by 512 pixels. Gemma 3 has only one size."""
        if self.family == QWEN3_VL:
            return replace(self, min_pixels=min(self.min_pixels, 512**2), max_pixels=min(self.max_pixels, 512**2))
        if self.family == GEMMA4:
            return replace(self, tokens=min(self.tokens, _GEMMA4_BUDGETS[0]))
        return replace(self, splits=False)

    def _with_option(self, name: str, value: Any) -> "ImageLayout":
        def number(lowest: int, highest: int) -> int:
            if type(value) is not int or not lowest <= value <= highest:
                raise ValueError(f"{name} must be an integer from {lowest} to {highest}")
            return value

        if self.family == QWEN3_VL and name in ("min_pixels", "size.shortest_edge"):
            return replace(self, min_pixels=number(1, 2**31))
        if self.family == QWEN3_VL and name in ("max_pixels", "size.longest_edge"):
            return replace(self, max_pixels=number(self.cell_pixels**2, 2**31))
        if self.family == IDEFICS3 and name == "size.longest_edge":
            return replace(self, longest_edge=number(1, _IDEFICS3_LONGEST_EDGE))
        if self.family == IDEFICS3 and name == "do_image_splitting" and isinstance(value, bool):
            return replace(self, splits=value)
        if self.family == GEMMA4 and name == "max_soft_tokens":
            if type(value) is not int or value not in _GEMMA4_BUDGETS:
                raise ValueError(f"{name} must be one of {', '.join(map(str, _GEMMA4_BUDGETS))}")
            return replace(self, tokens=value)
        if self.family == GEMMA3 and name == "do_pan_and_scan" and value is False:
            return self
        known = ", ".join(_flattened(self.processor_options()))
        raise ValueError(f"{name[:80]!r} is not supported, or not with this value; this model's options are {known}")

    def _tiles(self, width: int, height: int) -> Grid:
        """After its first resize, each side is scaled up to whole tiles."""
        if not self.splits:
            return Grid(0, 0)
        (width, height), tile = self._within_edge(width, height), self.cell_pixels
        width, height = _with_long_side(math.ceil(max(width, height) / tile) * tile, width, height)
        grid = Grid(math.ceil(height / tile), math.ceil(width / tile))
        return grid if max(grid) > 1 else Grid(0, 0)

    def _within_edge(self, width: int, height: int) -> tuple[int, int]:
        """The long side becomes `longest_edge`, and the short side an even number."""
        is_wide = width >= height
        width, height = _with_long_side(self.longest_edge, width, height)
        width, height = (width, height + height % 2) if is_wide else (width + width % 2, height)
        if max(width, height) > _IDEFICS3_LONGEST_EDGE:
            width, height = _with_long_side(_IDEFICS3_LONGEST_EDGE, max(width, 1), max(height, 1))
        return max(width, 1), max(height, 1)

    def _within_pixels(self, width: int, height: int) -> Grid:
        """Each side is rounded to whole cells, and both are scaled if the area is then out of range."""
        cell = self.cell_pixels
        grid = Grid(round(height / cell), round(width / cell))
        area = grid.rows * grid.columns * cell**2
        if area > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            return Grid(*(max(1, math.floor(side / shrink / cell)) for side in (height, width)))
        if area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            return Grid(*(math.ceil(side * grow / cell) for side in (height, width)))
        return grid

    def _within_tokens(self, width: int, height: int) -> Grid:
        """The image is scaled, up or down, to the most cells that the budget of tokens allows."""
        scale = math.sqrt(self.tokens * self.cell_pixels**2 / (width * height))
        rows, columns = (math.floor(scale * side / self.cell_pixels) for side in (height, width))
        if not rows:
            return Grid(1, min(width // height, self.tokens))
        return Grid(rows, columns) if columns else Grid(min(height // width, self.tokens), 1)


def _with_long_side(length: int, width: int, height: int) -> tuple[int, int]:
    ratio = width / height
    return (length, int(length / ratio)) if width >= height else (int(length * ratio), length)


def _flattened(options: Mapping[str, Any]) -> dict[str, Any]:
    """Spell `{"size": {"longest_edge": 1}}` as `{"size.longest_edge": 1}`."""
    flat = dict(options)
    if isinstance(flat.get("size"), dict):
        flat = {f"size.{name}": value for name, value in flat.pop("size").items()} | flat
    return flat
