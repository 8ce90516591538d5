"""The image tokens of one forward pass, and what they change in the decoder."""

from collections.abc import Sequence

from torch import Tensor


class ImageTokens:
    """A recording keeps this object, so the runner sets `runs` before each replay. Text rows are never touched."""

    def __init__(self, token_id: int) -> None:
        self._token_id = token_id
        # Each run of image tokens in the batch, with its [tokens, image width] values.
        self.runs: Sequence[tuple[slice, Tensor]] = ()

    def replace_ids(self, token_ids: Tensor) -> None:
        """A placeholder's own id may lie outside the embedding tables."""
        for tokens, _ in self.runs:
            token_ids[tokens].fill_(self._token_id)

    def replace_embeddings(self, embeddings: Tensor) -> None:
        for tokens, values in self.runs:
            embeddings[tokens].copy_(values[:, : embeddings.shape[1]])

    def add_deepstack(self, layer: int, states: Tensor) -> None:
        width = states.shape[1]
        for tokens, values in self.runs:
            states[tokens].add_(values[:, (layer + 1) * width : (layer + 2) * width])
