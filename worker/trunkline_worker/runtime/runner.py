"""Runs a step plan on the model."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from trunkline_kernels.operations import INVALID_TOKEN, KVLayer
from trunkline_worker.core.scheduler import SchedulerConfig
from trunkline_worker.core.step import Admission, Chunk, ChunkResult, Logprob, StepPlan, StepResult
from trunkline_worker.models.decoder import Decoder, Workspace
from trunkline_worker.runtime.inputs import Inputs
from trunkline_worker.runtime.sampler import Sampler

_SCORED_PER_SLICE = 32  # A prompt's logits are never all in memory at once.
_MAX_RECORDINGS = 128


class ModelRunner:
    depth = 1

    def __init__(self, model: Decoder, caches: list[KVLayer], limits: SchedulerConfig, max_model_len: int) -> None:
        kernels, max_tokens = model.kernels, limits.max_num_batched_tokens
        max_logits = max(limits.max_num_seqs, _SCORED_PER_SLICE)
        self._model = model
        self._caches = caches
        self._inputs = Inputs(kernels.device, limits.max_num_seqs + 1, max_model_len, max_tokens)
        self._space = Workspace(model.config, kernels, max_tokens)
        self._sampler = Sampler(kernels, self._inputs.token_table)
        self._indices = torch.zeros(max_logits, dtype=torch.int32, device=kernels.device)
        self._logits = self._space.hidden.new_empty(max_logits, model.config.vocab_size)
        self._rows: dict[int, Admission] = {}
        self._newest = StepPlan((), ())
        self._results: deque[StepResult] = deque()
        self._forward = lru_cache(_MAX_RECORDINGS)(self._record_forward)
        self._head = lru_cache(_MAX_RECORDINGS)(self._record_head)

    def launch(self, plan: StepPlan) -> None:
        self._rows.update((admission.row, admission) for admission in plan.admissions)
        self._forward(self._inputs.load(plan))()
        self._newest = plan
        if not plan.guided:
            self.constrain({})

    def constrain(self, masks: Mapping[int, bytes]) -> None:
        plan, offset = self._newest, 0
        prompt_logprobs, last_tokens, spoilt = [], [], set()
        for chunk in plan.chunks:
            prompt_logprobs.append(self._score_prompt(chunk, offset) if chunk.num_scored else ())
            offset += chunk.end - chunk.start
            if chunk.samples:
                last_tokens.append(offset - 1)
            elif not self._space.hidden[offset - 1].isfinite().all():
                # Zero times NaN reaches earlier positions of the chunk, so none of its pages may be shared.
                spoilt.add(chunk.row)
        sampled = iter(self._sample([chunk for chunk in plan.chunks if chunk.samples], last_tokens, masks))

        results = []
        for chunk, scored in zip(plan.chunks, prompt_logprobs, strict=True):
            token_ids, logprobs = next(sampled) if chunk.samples else ((), ())
            invalid = (
                chunk.row in spoilt or INVALID_TOKEN in token_ids or any(math.isnan(entry.logprob) for entry in scored)
            )
            results.append(ChunkResult(token_ids, logprobs, scored, invalid))
        self._results.append(StepResult(tuple(results)))

    def wait(self) -> StepResult:
        return self._results.popleft()

    def _sample(
        self, chunks: list[Chunk], indices: list[int], masks: Mapping[int, bytes]
    ) -> list[tuple[tuple[int, ...], tuple[Logprob, ...]]]:
        if not chunks:
            return []
        logits = self._compute_logits(indices)
        targets = [(self._rows[chunk.row], chunk.end) for chunk in chunks]
        tokens = self._sampler.sample(logits, targets, masks)
        wanted = [admission.sampling.logprobs for admission, _ in targets]
        if all(count is None for count in wanted):
            return [((token,), ()) for token in tokens.tolist()]
        scores = self._sampler.score(logits, tokens, [count or 0 for count in wanted])
        return [
            ((score.token_id,), () if count is None else (score,)) for score, count in zip(scores, wanted, strict=True)
        ]

    def _score_prompt(self, chunk: Chunk, offset: int) -> tuple[Logprob, ...]:
        num_top = self._rows[chunk.row].sampling.prompt_logprobs or 0
        following = self._inputs.token_table[chunk.row, chunk.start + 1 : chunk.start + 1 + chunk.num_scored]
        scores: list[Logprob] = []
        for token_ids in torch.split(following, _SCORED_PER_SLICE):
            first = offset + len(scores)
            logits = self._compute_logits(range(first, first + len(token_ids)))
            scores += self._sampler.score(logits, token_ids, [num_top] * len(token_ids))
        return tuple(scores)

    def _compute_logits(self, indices: Sequence[int]) -> Tensor:
        self._indices[: len(indices)] = torch.tensor(indices)
        self._head(len(indices))()
        return self._logits[: len(indices)].float()

    def _record_forward(self, num_tokens: int) -> Callable[[], None]:
        batch = self._inputs.batch(num_tokens)
        return self._model.kernels.record(lambda: self._model.forward(batch, self._caches, self._space))

    def _record_head(self, count: int) -> Callable[[], None]:
        indices, out = self._indices[:count], self._logits[:count]
        return self._model.kernels.record(lambda: self._model.logits(indices, self._space, out))
