"""What images add to a forward pass in either runner: embeddings, multimodal RoPE, and bidirectional attention.

In multimodal RoPE, an image's tokens have the positions of their rows and columns. The text after it goes on from the
largest of those, so its RoPE position is less than its place in the sequence, by a shift that the spans alone give.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trunkline_kernels.operands import OWN_ANGLES, ForwardBatch
from trunkline_worker.core.step import Chunk, ImageEmbeddings, ImageSpan, StepPlan
from trunkline_worker.models.config import ImageInput
from trunkline_worker.models.decoder import Decoder
from trunkline_worker.models.image_tokens import ImageTokens
from trunkline_worker.models.lora.store import Fill


def clip_embeddings(plan: StepPlan) -> list[ImageEmbeddings]:
    """Return the parts of a plan's embeddings that lie inside its chunks."""
    chunks, parts = {chunk.row: chunk for chunk in plan.chunks}, []
    for row, start, values in plan.image_embeddings:
        first, end = max(start, chunks[row].start), min(start + len(values), chunks[row].end)
        if first < end:
            parts.append(ImageEmbeddings(row, first, values[first - start : end - start].detach()))
    return parts


class _Prompt:
    """The positions of a row up to the end of its last image."""

    def __init__(self, images: Sequence[ImageSpan], has_rope: bool) -> None:
        self.end, self.last_shift = images[-1].end, 0
        self.lookahead = np.full(self.end, -1, np.int32)  # The later tokens of the same image, or -1 for text.
        self.shifts = np.zeros(self.end, np.int32)
        self.coordinates = np.zeros((self.end if has_rope else 0, 3), np.int32)  # Time, row and column.
        text_start = 0
        for image in images:
            own, indices = slice(image.start, image.end), np.arange(image.length)
            self.lookahead[own] = indices[::-1]
            if has_rope:
                if image.grid[0] * image.grid[1] != image.length:
                    raise ValueError(f"the grid of {image} does not have its number of tokens")
                self.shifts[text_start : image.start], self.shifts[own] = self.last_shift, OWN_ANGLES
                self.coordinates[own] = image.start + self.last_shift
                self.coordinates[own, 1:] += np.stack(np.divmod(indices, image.grid[1]), axis=1)
                self.last_shift += max(image.grid) - image.length
            text_start = image.end


class ImageInputs:
    """Its tensors stay at fixed addresses, so one recording serves text whether or not images came before it."""

    def __init__(self, model: Decoder, max_tokens: int, fill: Fill) -> None:
        self._settings = settings = model.config.images or ImageInput()
        self._device, self._dtype, self._fill = model.kernels.device, model.kernels.activation_dtype, fill
        self.tokens = ImageTokens(settings.token_id)
        self._prompts: dict[int, _Prompt] = {}  # For the rows that have images.
        self._rope_table = model.multimodal_rope_table
        self._lookahead, self._shifts = torch.zeros(2, max_tokens, dtype=torch.int32, device=self._device)
        self._num_shifts = 0  # All later ones are zero.
        self._angles = torch.zeros(max_tokens, 2 * len(settings.rope_axes), device=self._device)
        self._axes = torch.tensor(2 * settings.rope_axes, dtype=torch.int64, device=self._device)

    def extend(self, batch: ForwardBatch, *, has_images: bool) -> ForwardBatch:
        count = len(batch.token_ids)
        if self._rope_table is not None:
            batch = replace(batch, rope_shifts=self._shifts[:count], rope_angles=self._angles[:count])
        if has_images and self._settings.is_bidirectional:
            batch = replace(batch, lookahead=self._lookahead[:count])
        return batch

    def load(self, plan: StepPlan, ends: Iterable[int]) -> None:
        """Fill the tensors for a plan. `ends` has where each of its chunks ends in the batch."""
        for sequence in plan.new_sequences:
            self._prompts.pop(sequence.row, None)
            if sequence.images:
                self._prompts[sequence.row] = _Prompt(sequence.images, self._rope_table is not None)
        self.tokens.runs = ()
        if not self._prompts and not self._num_shifts:
            return
        placed = [
            (chunk, int(end) - (chunk.end - chunk.start))
            for chunk, end in zip(plan.chunks, ends, strict=True)
            if chunk.row in self._prompts
        ]
        if self._rope_table is not None:
            self._load_shifts(placed)
        if early := [(chunk, first) for chunk, first in placed if chunk.start < self._prompts[chunk.row].end]:
            self._load_images(early, clip_embeddings(plan))

    def _load_shifts(self, placed: list[tuple[Chunk, int]]) -> None:
        count = max((first + chunk.end - chunk.start for chunk, first in placed), default=0)
        shifts = np.zeros(max(count, self._num_shifts), np.int32)
        for chunk, first in placed:
            prompt = self._prompts[chunk.row]
            shifts[first : first + chunk.end - chunk.start] = prompt.last_shift
            if len(known := prompt.shifts[chunk.start : chunk.end]):
                shifts[first : first + len(known)] = known
        if len(shifts):
            self._fill(self._shifts, shifts)
        self._num_shifts = count

    def _load_images(self, placed: list[tuple[Chunk, int]], embeddings: list[ImageEmbeddings]) -> None:
        lookahead, runs = np.zeros(len(self._lookahead), np.int32), []
        for chunk, first in placed:
            prompt, parts = self._prompts[chunk.row], [each for each in embeddings if each.row == chunk.row]
            ahead = prompt.lookahead[chunk.start : chunk.end]
            if sum(len(each.values) for each in parts) != np.count_nonzero(ahead >= 0):
                raise ValueError(f"the plan's embeddings do not match the images in {chunk.start}..{chunk.end}")
            if self._settings.is_bidirectional and ahead[-1] > 0:
                raise ValueError(f"a chunk ends at {chunk.end}, inside an image with bidirectional attention")
            lookahead[first : first + len(ahead)] = ahead.clip(min=0)
            for _, start, values in parts:
                tokens = slice(first + start - chunk.start, first + start - chunk.start + len(values))
                runs.append((tokens, self._to_device(values.to(self._dtype))))
                if self._rope_table is not None:
                    coordinates = self._to_device(torch.from_numpy(prompt.coordinates[start : start + len(values)]))
                    positions = coordinates.long().index_select(1, self._axes)
                    torch.gather(self._rope_table, 0, positions, out=self._angles[tokens])
        if runs and self._settings.is_bidirectional:
            self._fill(self._lookahead, lookahead)
        self.tokens.runs = runs

    def _to_device(self, values: Tensor) -> Tensor:
        """Goes through `fill`, because a plain copy would wait for the GPU."""
        if values.device == self._device:
            return values
        moved = torch.empty(values.shape, dtype=values.dtype, device=self._device)
        self._fill(moved.view(torch.uint8).view(-1), values.cpu().contiguous().view(torch.uint8).numpy().ravel())
        return moved
