"""Seeded pictures for benchmarks and chaos runs."""

import io
import random

from trunkline_loadtest.errors import BenchError


def random_picture(seed: int, width: int, height: int, kind: str = "JPEG") -> bytes:
    """Return the file of a few colored shapes on a colored ground."""
    try:
        from PIL import Image, ImageDraw
    except ImportError as error:
        raise BenchError("images need Pillow and transformers; install trunkline[oneshot]") from error
    rng = random.Random(seed)
    image = Image.new("RGB", (width, height), tuple(rng.randbytes(3)))
    draw = ImageDraw.Draw(image)
    for _ in range(5):
        left, top = rng.randrange(width * 2 // 3), rng.randrange(height * 2 // 3)
        rng.choice((draw.ellipse, draw.rectangle))(
            (left, top, left + width // 3, top + height // 3), tuple(rng.randbytes(3))
        )
    image.save(data := io.BytesIO(), kind)
    return data.getvalue()
