"""An image's place in a prompt, and the digest that stands for its pixels."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from hashlib import blake2b

from trunkline_protos.images.layout import GEMMA3, GEMMA4, IDEFICS3, Grid, ImageLayout

TILE_BORDER = "<fake_token_around_image>"


@dataclass(frozen=True, kw_only=True)
class PromptImage:
    """One image of a prompt. See `PromptImage` in worker.proto."""

    digest: bytes
    start: int
    end: int
    width: int
    height: int
    layout: ImageLayout
    orientation: int = 1
    field: str = "messages"

    @property
    def grid(self) -> Grid:
        return self.layout.grid(self.width, self.height)

    @property
    def num_tokens(self) -> int:
        return self.layout.num_tokens(self.width, self.height)

    def positions(self, token_ids: Sequence[int]) -> list[int]:
        """Return the positions that take its embeddings, in order. Text lies between an image's tiles."""
        return [at for at in range(self.start, self.end) if token_ids[at] == self.layout.token_id]


def image_digest(data: bytes, layout: ImageLayout, namespace: str) -> bytes:
    """Return the name of an image's embeddings.

    It covers the cache namespace, so that a quick answer does not reveal that another tenant sent the same image.
    """
    digest = blake2b(repr((astuple(layout), namespace)).encode(), digest_size=16, person=b"trunkline.image1")
    digest.update(data)
    return digest.digest()


def placeholder(layout: ImageLayout, spell: Callable[[int], str]) -> str:
    """Return the token that the chat template writes for an image. `spell` gives a token's text."""
    return spell(layout.start_token_id if layout.family == GEMMA3 else layout.token_id)


def expansion(layout: ImageLayout, width: int, height: int, spell: Callable[[int], str]) -> str:
    """Return the text that replaces the placeholder, with a single image token for each of `layout.runs`."""
    run = spell(layout.token_id)
    if layout.family in (GEMMA3, GEMMA4):
        text = spell(layout.start_token_id) + run + spell(layout.end_token_id)
        return f"\n\n{text}\n\n" if layout.family == GEMMA3 else text
    if layout.family != IDEFICS3:
        return run
    rows, columns = layout.grid(width, height)
    lines = [
        "".join(f"{TILE_BORDER}<row_{row}_col_{column}>{run}" for column in range(1, columns + 1))
        for row in range(1, rows + 1)
    ]
    return "\n".join([*lines, *([""] if rows else []), f"{TILE_BORDER}<global-img>{run}{TILE_BORDER}"])
