"""Runs a causal decoder on the language-model engine, for the final state of each text's last token.

The engine's prefix cache computes a prefix that texts share only once, such as a reranker's instruction and query.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from trunkline_kernels.driver import DRIVER, Driver
from trunkline_kernels.operations import PAGE_SIZE
from trunkline_protos.hashes import root_hash
from trunkline_worker.config import EngineConfig
from trunkline_worker.core import sequence as core
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduler import Scheduler
from trunkline_worker.core.step import Masks, Runner, Sampling, StepPlan, StepResult
from trunkline_worker.models.families.registry import FAMILIES
from trunkline_worker.models.weights.checkpoint import Checkpoint
from trunkline_worker.oneshot.backend import CACHED_TOKEN_COUNT, TOKEN_COUNT, Tensors
from trunkline_worker.oneshot.backends.text import split_rows
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.texts.answers import VALUES, Row
from trunkline_worker.resources import available_memory
from trunkline_worker.startup.cache_plan import make_cache
from trunkline_worker.startup.plan import ModelPlan, plan_model
from trunkline_worker.startup.rank import LoadedRank, load_rank

_MIN_CACHE_TOKENS = 16384  # By default the KV cache holds this many tokens, or the longest text if that is more,
_MEMORY_SHARE = 0.125  # but it takes no more than this share of the worker's memory.
_MAX_SEQUENCES = 32


class _ReadsStates(Runner, Protocol):
    def final_states(self, rows: Sequence[int]) -> Tensor: ...


class _StateCollector:
    """A runner that keeps the last state of each sequence that a step completes. One step is in flight at a time."""

    depth = 1

    def __init__(self, runner: _ReadsStates, scheduler: Scheduler) -> None:
        self.states: dict[int, Tensor] = {}  # By sequence id.
        self._runner = runner
        self._scheduler = scheduler

    def launch(self, plan: StepPlan) -> None:
        self._runner.launch(plan)

    def sample_tokens(self, masks: Masks) -> None:
        self._runner.sample_tokens(masks)

    def wait(self) -> StepResult:
        result = self._runner.wait()
        if done := [each for each in self._scheduler.running.values() if each.num_scheduled == each.num_tokens]:
            states = self._runner.final_states([each.row for each in done]).float().cpu()
            self.states.update(zip((each.sequence.id for each in done), states, strict=True))
        return result


class DecoderRunner:
    """Each text is a sequence that generates no token. An engine is used only by the thread that loaded it."""

    is_packed = True

    def __init__(
        self,
        folder: Path,
        config: Any,
        context: DeviceContext,
        *,
        max_length: int,
        head: Callable[[Tensor], Tensor],
        pad_id: int | None = None,
        driver: Driver = DRIVER,
    ) -> None:
        """`config` is transformers'. `head` maps one state on the CPU to its values. A trailing `pad_id` is skipped."""
        self._head = head
        self._pad_id = pad_id
        self._ids = itertools.count()
        self._thread = ThreadPoolExecutor(1, "decoder")
        self._rank = self._thread.submit(_load, folder, config, context, max_length, driver).result()
        self._reset()
        self.max_length = self._rank.max_model_len

    def run(self, payloads: Sequence[Row]) -> list[Tensors]:
        return self._thread.submit(self._run, payloads).result()

    def _reset(self) -> None:
        limits = self._rank.placement.limits
        scheduler = Scheduler(limits, make_cache(self._rank.kv_pool, limits))
        self._collector = _StateCollector(cast(_ReadsStates, self._rank.runner), scheduler)
        self.engine = Engine(scheduler, self._collector)

    def _run(self, rows: Sequence[Row]) -> list[Tensors]:
        sequences, outputs = [self._sequence(row) for row in rows], []
        try:
            for sequence in sequences:
                self.engine.scheduler.add(sequence)
            while self.engine.has_work:
                outputs += self.engine.step().outputs
        except Exception:
            self._reset()  # A step was left half done, so nothing in the cache can be trusted.
            raise
        states, self._collector.states = self._collector.states, {}
        if any(output.finish is not core.FinishReason.LENGTH for output in outputs):
            raise FloatingPointError("its output has NaN or infinite values")
        with torch.inference_mode():
            values = torch.stack([self._head(states[sequence.id]) for sequence in sequences])
        return split_rows(
            {
                VALUES: values.numpy(),
                TOKEN_COUNT: np.array([[len(row.ids)] for row in rows], np.int32),
                CACHED_TOKEN_COUNT: np.array([[each.num_cached_tokens] for each in sequences], np.int32),
            }
        )

    def _sequence(self, row: Row) -> core.Sequence:
        sequence_id, token_ids = next(self._ids), row.ids.tolist()
        while len(token_ids) > 1 and token_ids[-1] == self._pad_id:
            token_ids.pop()
        return core.Sequence(
            id=sequence_id,
            token_ids=token_ids,
            num_prompt_tokens=len(token_ids),
            max_tokens=0,
            sampling=Sampling(),
            root_hash=root_hash("", str(sequence_id) if row.cache_namespace is None else row.cache_namespace),
        )


def read_head_rows(folder: Path, names: Sequence[str], rows: Sequence[int] | None = None) -> Tensor:
    """Read rows of a matrix, in float32, under the first of `names` that the checkpoint has."""
    checkpoint = Checkpoint(sorted(folder.glob("model*.safetensors")), takes_samples=False)
    name = next((each for each in names if each in checkpoint), names[0])
    matrix = checkpoint.read(name, *checkpoint.shape_of(name))
    return matrix[list(range(len(matrix)) if rows is None else rows)].float()


def _load(folder: Path, config: Any, context: DeviceContext, max_length: int, driver: Driver) -> LoadedRank:
    flags = context.flags or EngineConfig("", context.cache_dir, device=str(context.device))
    engine = EngineConfig(
        str(folder),
        context.cache_dir,
        device=flags.device,
        dtype="auto" if context.dtype is None else str(context.dtype).removeprefix("torch."),
        quantization=context.quantization or None,
        threads=context.threads,
        gpu_memory_utilization=flags.gpu_memory_utilization,
        slot=flags.slot,
        kv_cache_tokens=flags.pooling_kv_cache_tokens,
        max_num_seqs=_MAX_SEQUENCES,
        disable_hybrid_kv_cache_manager=True,
        # The checkpoint may have another head than a language model's, or none.
        hf_overrides={"architectures": [FAMILIES[config.model_type].architecture], "tie_word_embeddings": True},
    )
    plan = plan_model(engine, driver)
    model = replace(plan.model, unused_prefixes=(*plan.model.unused_prefixes, "score."))
    plan = replace(plan, model=model, max_model_len=min(max_length, plan.max_model_len))
    affordable = int(_memory_bytes(engine, plan, driver) * _MEMORY_SHARE) // _kv_bytes_per_token(config, context)
    cache_tokens = max(PAGE_SIZE, min(max(_MIN_CACHE_TOKENS, max_length), affordable))
    return load_rank(replace(engine, max_kv_cache_tokens=cache_tokens), plan, driver, None)


def _memory_bytes(engine: EngineConfig, plan: ModelPlan, driver: Driver) -> float:
    if plan.gpu_share is None:
        return engine.slot.memory_bytes or available_memory()
    return driver.open(plan.gpu_share.index).memory().total * plan.gpu_share.fraction


def _kv_bytes_per_token(config: Any, context: DeviceContext) -> int:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    dtype = context.dtype or config.dtype or torch.float32
    return int(2 * config.num_hidden_layers * config.num_key_value_heads * head_dim * dtype.itemsize)
