"""Runs step plans on a CPU. A pass is recorded once for each number of tokens, and replayed from then on."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice

import torch
from torch import Tensor

from trunkline_kernels.operands import SamplingBatch
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.core.step import Chunk, Logprob, Masks, NewSequence, StepPlan, StepResult, verify_drafts
from trunkline_worker.models.decoder import Decoder, Workspace
from trunkline_worker.runtime.cpu.inputs import Inputs, upload
from trunkline_worker.runtime.images.inputs import ImageInputs
from trunkline_worker.runtime.kv_pool import KVPool
from trunkline_worker.runtime.lora.slots import fill_on_host, update_slots
from trunkline_worker.runtime.sampler import Sampler, edits_logits, sampling_columns
from trunkline_worker.runtime.snapshots import restore_states, save_states

_MAX_RECORDINGS = 128


class CpuRunner:
    depth = 1

    def __init__(self, model: Decoder, kv_pool: KVPool, limits: SchedulerConfig, max_model_len: int) -> None:
        kernels, max_tokens, max_logits = model.kernels, limits.max_num_batched_tokens, limits.max_logit_rows
        self._model = model
        self._kv_pool = kv_pool
        self._inputs = Inputs(kv_pool.layout, limits.max_num_seqs + 1, max_model_len, max_tokens)
        self._images = ImageInputs(model, max_tokens, fill_on_host)
        self._space = Workspace(model, max_tokens)
        self._sampler = Sampler(kernels, self._inputs.token_table)
        self._logits = self._space.hidden.new_empty(max_logits, model.config.vocab_size)
        # For each row of logits: its token's index in the batch, the sampled token, and the sampling settings.
        kinds = torch.int32, torch.int32, torch.float32, torch.int32, torch.float32, torch.float32, torch.int64
        self._indices, self._tokens, *self._settings = columns = [torch.zeros(max_logits, dtype=kind) for kind in kinds]
        self._views = [column.numpy() for column in (*columns, self._inputs.token_table)]
        self._rows: dict[int, NewSequence] = {}
        self._newest: tuple[StepPlan, dict[int, int]] = StepPlan((), ()), {}
        self._results: deque[StepResult] = deque()
        self._forward = lru_cache(_MAX_RECORDINGS)(self._record_forward)
        self._head = lru_cache(_MAX_RECORDINGS)(self._record_head)

    def launch(self, plan: StepPlan) -> None:
        for sequence in plan.new_sequences:
            self._rows[sequence.row] = sequence
        if self._model.adapters is not None:
            update_slots(self._model.adapters, plan, fill_on_host)
        ends = self._inputs.load(plan)
        self._images.load(plan, (ends[chunk.row] for chunk in plan.chunks))
        count = max(ends.values())
        restore_states(plan, self._kv_pool, upload)
        self._model.run_stage(self._forward(count, bool(self._images.tokens.runs)), self._space, count)
        save_states(plan, self._kv_pool, upload)
        self._newest = plan, ends
        if not plan.has_grammar:
            self.sample_tokens({})

    def sample_tokens(self, masks: Masks) -> None:
        plan, ends = self._newest
        places = [(chunk, position) for chunk in plan.chunks for position in chunk.sampled_positions]
        indices = [ends[chunk.row] - 1 - chunk.end + position for chunk, position in places]
        targets = [(self._rows[chunk.row], position) for chunk, position in places]
        tokens, scores = self._sample(targets, indices, masks) if places else ([], [])

        results, token_ids, logprobs = [], iter(tokens), iter(scores)
        for chunk in plan.chunks:
            count, end = chunk.num_drafts + chunk.samples, ends[chunk.row]
            own_tokens = list(islice(token_ids, count))
            own_logprobs = [each for each in islice(logprobs, count) if each is not None]
            scored = self._score_prompt(chunk, end) if chunk.num_scored else ()
            # A NaN spreads to earlier positions of its chunk (0 x NaN in attention), so no page of it may be cached.
            has_nan = (
                not chunk.samples and self._model.head is not None and not self._space.hidden[end - 1].isfinite().all()
            )
            results.append(verify_drafts(chunk, own_tokens, own_logprobs, scored, has_nan))
        self._results.append(StepResult(tuple(results)))

    def wait(self) -> StepResult:
        return self._results.popleft()

    def final_states(self, rows: Sequence[int]) -> Tensor:
        """The hidden state of each row's last token in the newest plan."""
        return self._space.hidden[[self._newest[1][row] - 1 for row in rows]]

    def _sample(
        self, targets: list[tuple[NewSequence, int]], indices: list[int], masks: Masks
    ) -> tuple[list[int], list[Logprob | None]]:
        count, settings = len(targets), [sequence.sampling for sequence, _ in targets]
        if masks or self._logits.dtype is not torch.float32 or any(map(edits_logits, settings)):
            logits = self._compute_logits(indices)
            self._tokens[:count] = self._sampler.sample(logits, targets, masks)
            tokens: list[int] = self._views[1][:count].tolist()
        else:
            logits, tokens = self._logits, self._sample_unedited(targets, indices)
        wanted = [each.logprobs for each in settings]
        if wanted.count(None) == count:
            return tokens, []
        scores = self._sampler.score(logits[:count], self._tokens[:count], [each or 0 for each in wanted])
        return tokens, [None if each is None else score for score, each in zip(scores, wanted, strict=True)]

    def _sample_unedited(self, targets: list[tuple[NewSequence, int]], indices: list[int]) -> list[int]:
        """With no penalties, biases or masks to apply, the head and the sampling replay as one recording."""
        count, (index_view, token_view, *setting_views, token_table) = len(targets), self._views
        index_view[:count] = indices
        for view, column in zip(setting_views, sampling_columns(targets), strict=True):
            view[:count] = column
        self._head(count, True)()
        tokens: list[int] = token_view[:count].tolist()
        for (sequence, position), token in zip(targets, tokens, strict=True):
            token_table[sequence.row, position] = max(token, 0)
        return tokens

    def _score_prompt(self, chunk: Chunk, end: int) -> tuple[Logprob, ...]:
        """Compute prompt logprobs in slices, so that a prompt's logits are never all in memory at once."""
        sampling = self._rows[chunk.row].sampling
        num_top = sampling.prompt_logprobs or 0
        following = self._inputs.token_table[chunk.row, chunk.start + 1 : chunk.start + 1 + chunk.num_scored]
        scores: list[Logprob] = []
        for token_ids in torch.split(following, len(self._logits)):
            first = end - (chunk.end - chunk.start) + len(scores)
            logits = self._compute_logits(range(first, first + len(token_ids)))
            scores += self._sampler.score(logits, token_ids, [num_top] * len(token_ids), sampling.prompt_ranks)
        return tuple(scores)

    def _compute_logits(self, indices: Sequence[int]) -> Tensor:
        self._views[0][: len(indices)] = indices
        self._head(len(indices), False)()
        return self._logits[: len(indices)].float()

    def _record_forward(self, num_tokens: int, has_images: bool) -> Callable[[], None]:
        batch = self._images.extend(self._inputs.batch(num_tokens), has_images=has_images)
        tables, images = self._inputs.window_tables.by_block, self._images.tokens if has_images else None
        forward = partial(self._model.forward, batch, self._kv_pool.caches, self._space, tables, images)
        return self._model.kernels.record(forward)

    def _record_head(self, count: int, samples: bool) -> Callable[[], None]:
        indices, logits, tokens = self._indices[:count], self._logits[:count], self._tokens[:count]
        temperature, top_k, top_p, min_p, noise_key = (column[:count] for column in self._settings)
        settings = SamplingBatch(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, noise_key=noise_key)

        def head() -> None:
            self._model.logits(indices, self._space, logits)
            if samples:
                self._model.kernels.sample(logits, settings, tokens)

        return self._model.kernels.record(head)
