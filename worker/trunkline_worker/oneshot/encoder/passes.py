"""What the runners share: their interface, and how they divide a batch into forward passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from trunkline_worker.models.encoder.positions import Text
from trunkline_worker.oneshot.backend import Tensors

# Takes some of the texts and their padded output, and returns each one's outputs. No text's may depend on the others.
FinishTexts = Callable[[Sequence[Text], Tensor], list[Tensors]]


class PackedEncoder(ABC):
    """An encoder that takes texts end to end, with no padding."""

    @abstractmethod
    def run(self, texts: Sequence[Text], uses_type_ids: bool, finish: FinishTexts) -> list[Tensors]:
        """Return what `finish` makes of each text. This is thread-safe."""


def count_tokens(texts: Iterable[Text]) -> int:
    return sum(len(text[0]) for text in texts)


def split_passes(texts: Iterable[Text], max_tokens: int) -> list[list[Text]]:
    """Group consecutive texts into passes of up to `max_tokens`. A longer text is a pass by itself."""
    passes: list[list[Text]] = []
    room = 0
    for text in texts:
        if len(text[0]) > room:
            passes.append([])
            room = max_tokens
        passes[-1].append(text)
        room -= len(text[0])
    return passes
