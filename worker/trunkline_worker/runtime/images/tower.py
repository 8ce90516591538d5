"""Runs a vision tower a few slices at a time, on the engine's thread, so that it never competes with a step."""

import math
from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from trunkline_protos.images.prompt import PromptImage
from trunkline_worker.core.image_parts import ImageJob
from trunkline_worker.models.towers.network import Network, Tile


class SlicedTower:
    """A `Tower`. One pass is under way at a time, with tiles of one image or of several."""

    def __init__(self, network: Network, token_flops: float) -> None:
        self.network = network
        self._token_flops = token_flops
        self._pass: Generator[float, None, list[Tensor]] | None = None
        self._owners: list[ImageJob] = []  # Of the pass's tiles.
        self._next_flops = 0.0
        self._done: dict[ImageJob, list[Tensor]] = {}  # The embeddings of unfinished images' first tiles.

    def cost(self, image: PromptImage) -> int:
        return math.ceil(self.network.shape.flops(image.num_tokens) / self._token_flops)

    @torch.no_grad()
    def advance(self, jobs: Sequence[ImageJob], budget: int) -> int:
        self._done = {job: self._done.get(job, []) for job in jobs}
        if not any(job in self._done for job in self._owners):
            self._pass, self._owners = None, []
        spent, allowed = 0.0, budget * self._token_flops
        while self._pass is not None or self._start(jobs):
            assert self._pass is not None
            if spent and spent + self._next_flops > allowed:
                break
            spent += self._next_flops
            try:
                self._next_flops = next(self._pass)
            except StopIteration as end:
                if self._finish(end.value):
                    break  # A shorter step starts the image's prefill sooner.
        return math.ceil(spent / self._token_flops)

    def _start(self, jobs: Sequence[ImageJob]) -> bool:
        room, tiles = self.network.operations.pass_patches, list[Tile]()
        for job, tile in ((each, tile) for each in jobs for tile in each.patches):
            if (room := room - len(tile.patches)) < 0 and tiles:
                break
            tiles.append(tile)
            self._owners.append(job)
        if tiles:
            self._pass, self._next_flops = self.network.forward(tiles), 0.0
        return bool(tiles)

    def _finish(self, embeddings: list[Tensor]) -> bool:
        """Return whether an image is complete."""
        owners, self._pass, self._owners = self._owners, None, []
        for job, values in zip(owners, embeddings, strict=True):
            if job in self._done:
                del job.patches[0]
                self._done[job].append(values)
                if not job.patches:
                    job.embeddings = torch.cat(self._done.pop(job))
        return any(job.embeddings is not None for job in owners)
