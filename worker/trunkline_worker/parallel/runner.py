"""Rank 0 sends each plan to the other ranks, and every rank runs it on its own part of the model."""

from dataclasses import replace

import torch

from trunkline_worker.core.step import ImageEmbeddings, Masks, Runner, StepPlan, StepResult, without_sampling
from trunkline_worker.core.tiers.copies import Copier, Exchange
from trunkline_worker.parallel.group import Group
from trunkline_worker.runtime.images.inputs import clip_embeddings

_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


def _pack_images(plan: StepPlan) -> StepPlan:
    """A message cannot hold a tensor, so the embeddings that the chunks need travel as bytes."""
    if not plan.image_embeddings:
        return plan
    packed = []
    for each in clip_embeddings(plan):
        data = each.values.cpu().contiguous().view(torch.uint8).numpy().tobytes()
        packed.append(each._replace(values=(data, _FLOATS.index(each.values.dtype), len(each.values))))
    return replace(plan, image_embeddings=tuple(packed))


def _unpack_images(plan: StepPlan) -> StepPlan:
    if not plan.image_embeddings:
        return plan
    unpacked = []
    for row, start, (data, kind, count) in plan.image_embeddings:
        values = torch.frombuffer(bytearray(data), dtype=_FLOATS[kind]).view(count, -1)
        unpacked.append(ImageEmbeddings(row, start, values))
    return replace(plan, image_embeddings=tuple(unpacked))


class _Follower:
    """Runs plans on a rank that does not schedule. The last stage's first rank sends its results to rank 0."""

    def __init__(self, runner: Runner, group: Group) -> None:
        self._runner, self._group = runner, group
        self._reports = group.shard.is_last and group.shard.tensor_rank == 0
        self._num_pending = 0

    def launch(self, plan: StepPlan) -> None:
        own = plan if self._group.shard.is_last else without_sampling(plan)
        self._runner.launch(own)
        if not own.has_grammar:
            self._finish()

    def sample_tokens(self, masks: Masks) -> None:
        self._runner.sample_tokens(masks)
        self._finish()

    def _finish(self) -> None:
        self._num_pending += 1
        if self._reports or self._num_pending == self._runner.depth:
            result, self._num_pending = self._runner.wait(), self._num_pending - 1
            if self._reports:
                self._group.post(result, [0])


class GroupRunner:
    """Rank 0's runner, which drives the others. In a pipeline, each stage works on a different plan."""

    def __init__(self, runner: Runner, group: Group) -> None:
        shard = group.shard
        self.depth = runner.depth if shard.is_last else shard.num_stages
        self._runner, self._group = runner, group
        self._own = runner if shard.is_last else _Follower(runner, group)
        self._samplers = range(group.size - shard.tensor_size, group.size)

    def launch(self, plan: StepPlan) -> None:
        self._group.post(_pack_images(plan), range(1, self._group.size))
        self._own.launch(plan)

    def sample_tokens(self, masks: Masks) -> None:
        self._group.post(dict(masks), filter(None, self._samplers))
        if 0 in self._samplers:
            self._runner.sample_tokens(masks)

    def wait(self) -> StepResult:
        result: StepResult = self._runner.wait() if 0 in self._samplers else self._group.take(self._samplers[0])
        return result


def follow(runner: Runner, group: Group, copier: Copier | None = None) -> None:
    """The main loop of every rank but 0. It returns when rank 0 posts None."""
    follower = _Follower(runner, group)
    while (message := group.take(0)) is not None:
        if isinstance(message, StepPlan):
            follower.launch(_unpack_images(message))
        elif isinstance(message, Exchange) and copier is not None:
            group.post(copier.exchange(message), [0])
        else:
            follower.sample_tokens(message)
    if copier is not None:
        copier.close()
