"""Replaces the chat template's placeholders with each image's tokens, and finds where they are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from trunkline_protos.errors import invalid
from trunkline_protos.images.layout import IDEFICS3, QWEN3_VL, ImageLayout
from trunkline_protos.images.prompt import TILE_BORDER, PromptImage, expansion, placeholder
from trunkline_router.chat.parts import ImageTokens
from trunkline_router.text.tokenizer import Tokenizer

_MAX_OPENING_TOKENS = 16  # A tokenizer may lack the token for a tile's row and column, and then spells it out.


@dataclass(frozen=True, kw_only=True)
class ChatImages:
    """A request's images, in the order of the chat, and their files."""

    images: Sequence[PromptImage] = ()  # Their places are filled in by `place`.
    files: dict[bytes, bytes] = field(default_factory=dict)  # By digest.
    feature: str = ""  # A worker must have this to run them.


NO_IMAGES = ChatImages()


def image_tokens(layout: ImageLayout, tokenizer: Tokenizer) -> ImageTokens:
    spell = tokenizer.spell
    mark = placeholder(layout, spell)
    # Qwen's template writes the tokens around an image. The other families' processors do.
    inline = spell(layout.start_token_id) + mark + spell(layout.end_token_id) if layout.family == QWEN3_VL else mark
    return ImageTokens(placeholder=mark, inline=inline, token=spell(layout.token_id))


def expand(text: str, images: Sequence[PromptImage], tokenizer: Tokenizer) -> str:
    """Return the text to tokenize, which has one image token for each run of them."""
    first, *rest = text.split(placeholder(images[0].layout, tokenizer.spell))
    parts = (expansion(image.layout, image.width, image.height, tokenizer.spell) for image in images)
    return first + "".join(part + after for part, after in zip(parts, rest, strict=True))


def place(token_ids: list[int], images: Sequence[PromptImage]) -> tuple[list[int], list[PromptImage]]:
    """Lengthen each run of image tokens, and return the prompt and the images with their places in it."""
    token_id, runs = images[0].layout.token_id, [image.layout.runs(image.width, image.height) for image in images]
    if token_ids.count(token_id) != sum(map(len, runs)):
        raise invalid("messages", "the prompt's image tokens do not match its images; a template variable may have one")
    prompt: list[int] = []
    placed, done = [], 0
    for image, lengths in zip(images, runs, strict=True):
        starts = []
        for length in lengths:
            at = token_ids.index(token_id, done)
            prompt += token_ids[done:at]
            starts.append(len(prompt))
            prompt += [token_id] * length
            done = at + 1
        placed.append(replace(image, start=starts[0], end=len(prompt)))
    return prompt + token_ids[done:], placed


def extents(prompt: Sequence[int], images: Sequence[PromptImage], tokenizer: Tokenizer) -> Iterator[range]:
    """Yield each image's positions, with the tokens that open and close it."""
    for image in images:
        is_tiled = image.layout.family == IDEFICS3
        opener = tokenizer.added_ids.get(TILE_BORDER) if is_tiled else image.layout.start_token_id
        before = range(image.start - 1, max(-1, image.start - 1 - (_MAX_OPENING_TOKENS if is_tiled else 1)), -1)
        yield range(next((at for at in before if prompt[at] == opener), image.start), min(image.end + 1, len(prompt)))
