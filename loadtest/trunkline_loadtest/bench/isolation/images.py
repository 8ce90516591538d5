"""The costly requests with images, and the stand-in for a model that reads them."""

import base64
import io
import json
import math
import random
from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers import Tokenizer

from trunkline_loadtest.bench.isolation.requests import Target
from trunkline_loadtest.bench.isolation.traffic import Post
from trunkline_loadtest.errors import BenchError
from trunkline_protos.images.limits import MAX_IMAGE_PIXELS

_TILE_PIXELS, _PATCH_PIXELS, _MERGED_PATCHES = 64, 16, 2


def add_tower(folder: Path) -> None:
    """Turns the language model's stand-in into a SmolVLM with one narrow vision layer and tiny tiles."""
    try:
        import transformers
    except ImportError:
        raise BenchError("the shapes with images need transformers; install trunkline[oneshot]") from None
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    text = json.loads((folder / "config.json").read_text()) | {"vocab_size": tokenizer.get_vocab_size()}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=text | {"tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": None},
        vision_config=tower | {"image_size": _TILE_PIXELS, "patch_size": _PATCH_PIXELS},
        image_token_id=tokenizer.token_to_id("<image>"),
        scale_factor=_MERGED_PATCHES,
        pad_token_id=0,
    )
    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    sizes = {"size": {"longest_edge": 2 * _TILE_PIXELS}, "max_image_size": {"longest_edge": _TILE_PIXELS}}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    tile_tokens = (_TILE_PIXELS // _PATCH_PIXELS // _MERGED_PATCHES) ** 2
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": tile_tokens}))


def plain_png(target: Target, pixels: int) -> Post:
    side = math.isqrt(pixels)
    mode = "RGB" if pixels <= MAX_IMAGE_PIXELS else "1"  # One that is refused need not take the client's memory.
    return _chat(target, [_saved(Image.new(mode, (side, side)), "PNG")])


def noisy_png(target: Target, kib: int) -> Post:
    side = math.isqrt((kib << 10) // 3)
    noise = Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side))
    return _chat(target, [_saved(noise, "PNG", compress_level=0)])


def many_photos(target: Target, count: int) -> Post:
    photos = (Image.new("RGB", (640, 480), (index % 16 * 16, index // 16 % 16 * 16, 0)) for index in range(count))
    return _chat(target, [_saved(photo, "JPEG") for photo in photos])


def long_header(target: Target, comments: int) -> Post:
    jpeg = _saved(Image.new("RGB", (64, 64)), "JPEG")
    return _chat(target, [jpeg[:2] + b"\xff\xfe\x00\x02" * comments + jpeg[2:]])


def _saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _chat(target: Target, files: list[bytes]) -> Post:
    urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "cache_salt": str(target.serial)}
    return Post("/v1/chat/completions", body)
