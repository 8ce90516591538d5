"""The plain data of images in the scheduler, and the interface of the vision tower."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from trunkline_protos.images.prompt import PromptImage
from trunkline_worker.core.step import ImageSpan


@dataclass(frozen=True, slots=True, kw_only=True)
class PlacedImage:
    """An image of a prompt, with the runs of tokens that take its embeddings."""

    image: PromptImage
    spans: tuple[ImageSpan, ...]
    num_tokens: int

    @property
    def digest(self) -> bytes:
        return self.image.digest

    @property
    def end(self) -> int:
        return self.spans[-1].end


@dataclass(eq=False, slots=True)
class ImageJob:
    """A decoded image on its way through the tower, which takes its `patches` and then sets its `embeddings`."""

    patches: list[Any]  # One entry for each tile.
    embeddings: Any = None  # A tensor with a row for each token.


class Tower(Protocol):
    """Its work is counted in tokens: as many as the language model could prefill with the same FLOPs."""

    def cost(self, image: PromptImage) -> int:
        """Return the work for a whole image."""

    def advance(self, jobs: Sequence[ImageJob], budget: int) -> int:
        """Work on these jobs in order, and return the work done. That is at least one slice, whatever the budget."""


@dataclass(slots=True, kw_only=True)
class ImageTotals:
    """Counts since the worker started, and then the state after the last step."""

    prompt_images: int = 0  # In admitted sequences. A preempted one is counted once.
    prefix_hits: int = 0  # Those of them that lay wholly in cached KV pages.
    computed: int = 0
    evictions: int = 0
    tower_tokens: int = 0
    capacity_tokens: int = 0
    cached_tokens: int = 0
    num_pending: int = 0
