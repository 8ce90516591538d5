"""Runs a causal decoder on the language-model engine, for the final state of each text's last token.

The engine's prefix cache computes a prefix that texts share only once, such as a reranker's instruction and query.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor

from trunkline_protos.hashes import root_hash
from trunkline_worker.core import sequence as core
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.core.step import Masks, Runner, Sampling, StepPlan, StepResult
from trunkline_worker.models.weights.checkpoint import Checkpoint
from trunkline_worker.models.weights.source import ModelSource
from trunkline_worker.oneshot.backend import CACHED_TOKEN_COUNT, TOKEN_COUNT, DecoderEngine, Tensors
from trunkline_worker.oneshot.backends.text import split_rows
from trunkline_worker.oneshot.texts.answers import VALUES, Row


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
    """Each text is a sequence that generates no token."""

    is_packed = True

    def __init__(self, parts: DecoderEngine, head: Callable[[Tensor], Tensor], pad_id: int | None = None) -> None:
        """`head` maps one state, on the CPU, to the text's values. A `pad_id` at the end of a text is skipped."""
        self.max_length = parts.max_length
        self._parts = parts
        self._head = head
        self._pad_id = pad_id
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._reset()

    def run(self, payloads: Sequence[Row]) -> list[Tensors]:
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)  # Its idle threads would spin against the kernels' own.
        with self._lock:
            return self._run(payloads)

    def _reset(self) -> None:
        scheduler = self._parts.new_scheduler()
        self._collector = _StateCollector(cast(_ReadsStates, self._parts.runner), scheduler)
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
    checkpoint = Checkpoint(ModelSource(str(folder)).weight_files(), takes_samples=False)
    name = next((each for each in names if each in checkpoint), names[0])
    matrix = checkpoint.read(name, *checkpoint.shape_of(name))
    return matrix[list(range(len(matrix)) if rows is None else rows)].float()
