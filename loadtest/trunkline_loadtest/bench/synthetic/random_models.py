"""Models with random weights on the real scheduler and GPU runner. They need no checkpoint and no network."""

import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trunkline_kernels.driver import Gpu
from trunkline_kernels.operands import PAGE_SIZE
from trunkline_kernels.operations import Kernels
from trunkline_kernels.step import StepKernels
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduling.scheduler import Scheduler, SchedulerConfig
from trunkline_worker.core.sequence import Sequence, SequenceOutput
from trunkline_worker.core.speculative.speculation import MAX_DRAFTS
from trunkline_worker.core.step import Sampling
from trunkline_worker.models.cache_layout import plan_layout
from trunkline_worker.models.decoder import Decoder, load_decoder
from trunkline_worker.models.families.registry import parse_config
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.shard import WHOLE
from trunkline_worker.models.weights.loader import Loader
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.runtime.kv_pool import KVPool
from trunkline_worker.startup.cache.cache_plan import make_cache
from trunkline_worker.startup.cache.kv_size import measure_spare_gpu_bytes
from trunkline_worker.startup.device.placement import Placement
from trunkline_worker.startup.rank import make_runner

DTYPE = torch.bfloat16
_MEMORY_SHARE = 0.9


class RandomWeights:
    """Makes each tensor up when it is read, unless it is in `tensors`. With `keeps`, it is then put there."""

    def __init__(self, device: torch.device, tensors: Mapping[str, Tensor] | None = None, keeps: bool = False) -> None:
        self.tensors = dict(tensors or {})
        self._device, self._keeps = device, keeps

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensors[name].shape)

    def read(self, name: str, *shape: int, kinds: tuple[torch.dtype, ...] = ()) -> Tensor:
        if name in self.tensors:
            return self.tensors[name].view(shape)
        tensor = torch.ones(shape, dtype=DTYPE, device=self._device)
        if len(shape) > 1:
            tensor.normal_(std=shape[-1] ** -0.5)
        if self._keeps:
            self.tensors[name] = tensor
        return tensor


def load_random(
    config: Mapping[str, Any], kernels: Kernels, weights: RandomWeights | None = None, quantization: str = ""
) -> Decoder:
    """`config` is the content of a config.json."""
    shape = parse_config(Settings(dict(config), "the config"))
    loader = Loader(
        checkpoint=weights or RandomWeights(kernels.device),
        kernels=kernels,
        precision=Precision(DTYPE, quantization),
        max_model_len=shape.max_positions,
    )
    return load_decoder(shape, loader)


class Server:
    """An engine that starts as a worker's does, with the model's whole context, and takes random prompts."""

    def __init__(
        self,
        gpu: Gpu,
        model: Decoder,
        limits: SchedulerConfig,
        *,
        kv_cache_tokens: int,
        step_kernels: StepKernels | None,
        choose_kernels: Callable[[], bool] = bool,
        is_invariant: bool = False,
    ) -> None:
        def gather(own: Any) -> list[Any]:
            return [own]

        self.model, self._ids, self._random = model, itertools.count(), random.Random(0)
        context = model.config.max_positions
        layout = plan_layout(model.config, WHOLE, model.kernels, DTYPE, context=context, max_pending=1 + MAX_DRAFTS)
        placement = Placement(
            kernels=model.kernels, dtype=DTYPE, kv_dtype=DTYPE, threads=1, memory_bytes=0, limits=limits, gpu=gpu
        )
        placement = replace(placement, step_kernels=step_kernels, is_invariant=is_invariant)
        spare_bytes = measure_spare_gpu_bytes(placement, model, layout, context, _MEMORY_SHARE, gather, choose_kernels)
        wanted = kv_cache_tokens // PAGE_SIZE * layout.shape.width + limits.max_num_seqs * layout.shape.state_pages
        num_pages = min(wanted, spare_bytes // layout.page_bytes)
        kv_pool = KVPool(model.kernels, layout, num_pages=num_pages, num_rows=limits.max_num_seqs, weights_id="")
        runner = make_runner(model, kv_pool, placement, context, gather)
        self.engine = Engine(Scheduler(limits, make_cache(kv_pool, limits)), runner)

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(range(self.model.config.vocab_size), k=length)

    def add(self, prompt: list[int], max_tokens: int, sampling: Sampling, root_hash: bytes = b"") -> Sequence:
        sequence = Sequence(
            id=next(self._ids),
            token_ids=list(prompt),
            num_prompt_tokens=len(prompt),
            max_tokens=max_tokens,
            sampling=sampling,
            root_hash=root_hash,
        )
        self.engine.scheduler.add(sequence)
        return sequence

    def prefill(self, count: int, prompt_tokens: int, max_tokens: int, sampling: Sampling) -> list[Sequence]:
        """Add sequences, and run until every one has its first token."""
        sequences = [self.add(self.prompt(prompt_tokens), max_tokens, sampling) for _ in range(count)]
        while self.engine.has_work and any(len(each.token_ids) == prompt_tokens for each in sequences):
            self.engine.step()
        return sequences

    def finish(self) -> list[SequenceOutput]:
        outputs = []
        while self.engine.has_work:
            outputs += self.engine.step().outputs
        return outputs
