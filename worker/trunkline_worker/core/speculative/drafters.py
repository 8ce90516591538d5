"""The sources of draft tokens: n-gram lookup in the sequence itself, and a smaller draft model."""

import math
from dataclasses import dataclass, field, replace

from trunkline_worker.core.cache.kv_cache import KVCache, PageTable
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.speculative.speculation import UNSEEN_DRAFT, Draft, DraftRequest, StepTimes
from trunkline_worker.core.step import Chunk, NewSequence, Runner, StepPlan

_NGRAM_SIZES = (12, 5, 3, 2, 1)
_MAX_MATCH_LENGTH = 16
_CONFIDENCE_LEVELS = 8
_PAYBACK_TOKENS = 64  # The draft model's prefill must pay off within this many tokens, since the output may end early.


@dataclass(slots=True)
class _NgramState:
    text: str = ""  # The sequence with one character per token, so that `str.rfind` can search it.
    match_end: int = 0  # Where the earlier occurrence ends. Draft tokens are copied from here.
    match_length: int = 0  # 0 if there is no earlier occurrence.


class NgramDrafter:
    """Prompt lookup: finds an earlier occurrence of the sequence's last tokens, and drafts what followed it.

    The confidence level is the length of the match.
    """

    priors = tuple(length / (length + 2.5) for length in range(_MAX_MATCH_LENGTH + 1))

    def __init__(self) -> None:
        self._states: dict[int, _NgramState] = {}

    def estimate_seconds(self, requests: list[DraftRequest]) -> float:
        return 0.0

    def draft(self, requests: list[DraftRequest]) -> list[Draft | None]:
        return [self._draft_one(sequence, drafts) for sequence, drafts in requests]

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence.id, None)

    def _draft_one(self, sequence: Sequence, drafts: list[int]) -> Draft | None:
        tokens = sequence.token_ids
        if not drafts:
            self._find_match(self._states.setdefault(sequence.id, _NgramState()), tokens)
        state = self._states[sequence.id]
        if not state.match_length:
            return None
        index = state.match_end + len(drafts)
        token = tokens[index] if index < len(tokens) else drafts[index - len(tokens)]
        return Draft(token, min(state.match_length + len(drafts), _MAX_MATCH_LENGTH))

    def _find_match(self, state: _NgramState, tokens: list[int]) -> None:
        """Find the latest occurrence of the largest n-gram that has one, then extend the match backwards."""
        state.text += "".join(map(chr, tokens[len(state.text) :]))
        state.match_length = 0
        for length in _NGRAM_SIZES:
            if (start := state.text.rfind(state.text[-length:], 0, -1)) >= 0:
                state.match_end = start + length
                max_length = min(state.match_end, _MAX_MATCH_LENGTH)
                while length < max_length and tokens[state.match_end - length - 1] == tokens[-length - 1]:
                    length += 1
                state.match_length = length
                return


@dataclass(slots=True, kw_only=True)
class _DraftSequence:
    """A sequence's row and KV in the draft model."""

    row: int
    table: PageTable
    num_accepted: int  # Computed positions that are known to hold the sequence's real tokens.
    drafts: list[int] = field(default_factory=list)  # Draft tokens computed after those. Some may have been rejected.


class ModelDrafter:
    """Drafts with a smaller model, which has its own KV cache and prefills a sequence only when first asked for it.

    It samples with the sequence's own seed, so it tends to pick the same token as the target model even at a high
    temperature. The confidence level is the probability that it gave the token.
    """

    priors = tuple(0.25 + 0.7 * (level + 0.5) / _CONFIDENCE_LEVELS for level in range(_CONFIDENCE_LEVELS))

    def __init__(
        self,
        *,
        runner: Runner,
        cache: KVCache,
        step_times: StepTimes,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        max_model_len: int,
        vocab_size: int,
    ) -> None:
        """`vocab_size` is the smaller of the two models' sizes, which can differ in their padding."""
        self.cache = cache
        self._runner = runner
        self._step_times = step_times
        self._free_rows = list(range(max_num_seqs, 0, -1))
        self._max_num_batched_tokens = max_num_batched_tokens
        self._max_model_len = max_model_len
        self._vocab_size = vocab_size
        self._states: dict[int, _DraftSequence] = {}

    def estimate_seconds(self, requests: list[DraftRequest]) -> float:
        """One decode step, plus a share of the prefill of each sequence that the draft model is behind on."""
        seconds = self._step_times(len(requests))
        for sequence, drafts in requests:
            if not drafts and (num_behind := len(sequence.token_ids) - self._num_computed(sequence)) > 2:
                num_remaining = sequence.max_length - len(sequence.token_ids)
                seconds += self._step_times(num_behind) / min(_PAYBACK_TOKENS, num_remaining)
        return seconds

    def draft(self, requests: list[DraftRequest]) -> list[Draft | None]:
        new_sequences: list[NewSequence] = []
        chunks: dict[int, Chunk] = {}  # By index in `requests`.
        budget = self._max_num_batched_tokens
        for index, (sequence, drafts) in enumerate(requests):
            if budget and (state := self._allocate(sequence, len(drafts), new_sequences)):
                chunk = chunks[index] = self._next_chunk(state, sequence, drafts, budget)
                budget -= chunk.end - chunk.start
        results: list[Draft | None] = [None] * len(requests)
        if chunks:
            self._runner.launch(StepPlan(tuple(new_sequences), tuple(chunks.values())))
            for index, result in zip(chunks, self._runner.wait().chunks, strict=True):
                if result.token_ids and not result.invalid_logits and result.token_ids[0] < self._vocab_size:
                    level = int(math.exp(result.logprobs[0].logprob) * _CONFIDENCE_LEVELS)
                    results[index] = Draft(result.token_ids[0], min(level, _CONFIDENCE_LEVELS - 1))
        return results

    def forget(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence.id, None):
            self._free_rows.append(state.row)
            self.cache.close(state.table)

    def _num_computed(self, sequence: Sequence) -> int:
        """Count the sequence's positions that the draft model has KV for, in its row or in its prefix cache."""
        if state := self._states.get(sequence.id):
            return state.num_accepted + len(state.drafts)
        hashes = sequence.hashes(self.cache.page_size)
        return self.cache.match(hashes, len(hashes)) * self.cache.page_size

    def _allocate(self, sequence: Sequence, num_drafts: int, new_sequences: list[NewSequence]) -> _DraftSequence | None:
        """Get a row and pages for a sequence and its drafts, or return None if they do not fit.

        A sequence that had no row yet is appended to `new_sequences`.
        """
        page_size = self.cache.page_size
        length = len(sequence.token_ids) + num_drafts
        state = self._states.get(sequence.id)
        if length >= self._max_model_len or (state is not None and not self.cache.grow(state.table, length)):
            self.forget(sequence)
            return None
        if state is None:
            num_reusable_pages = (len(sequence.token_ids) - 1) // page_size
            if not self._free_rows or (table := self.cache.open(sequence, num_reusable_pages, length)) is None:
                return None
            state = _DraftSequence(row=self._free_rows.pop(), table=table, num_accepted=table.num_shared * page_size)
            self._states[sequence.id] = state
            new_sequences.append(self._new_sequence(sequence, state))
        return state

    def _next_chunk(self, state: _DraftSequence, sequence: Sequence, drafts: list[int], budget: int) -> Chunk:
        """Plan the positions that the draft model lacks. The chunk samples only if the budget covers them all."""
        tokens, table = sequence.token_ids, state.table
        length = len(tokens) + len(drafts)

        # The KV of earlier draft tokens stays valid up to the first one that turned out wrong.
        start = state.num_accepted
        for computed, wanted in zip(state.drafts, [*tokens[start:], *drafts], strict=False):
            if computed != wanted:
                break
            start += 1
        start = min(start, length - 1)  # The last position is always computed, for its logits.
        self.cache.cache_pages(table, min(start, len(tokens) - 1))

        end = self.cache.end_of_prefill(table, start, min(length, start + budget), waiting=())
        state.num_accepted = min(end, len(tokens))
        state.drafts = drafts[: max(0, end - len(tokens))]
        inputs = [*tokens[start:end], *state.drafts[max(0, start - len(tokens)) :]]
        pages, window = table.take_update()
        return Chunk(
            row=state.row,
            start=start,
            end=end,
            pages=pages,
            samples=end == length,
            tail_token_ids=self._within_vocabulary(inputs),
            window=window,
            state=self.cache.plan_state(table, end, num_final=min(end, len(tokens) - 1)),
        )

    def _new_sequence(self, sequence: Sequence, state: _DraftSequence) -> NewSequence:
        sampling, vocab_size, banned = sequence.sampling, self._vocab_size, sequence.sampling.banned
        return NewSequence(
            row=state.row,
            state_pages=state.table.initial_state,
            token_ids=self._within_vocabulary(sequence.token_ids),
            num_prompt_tokens=sequence.num_prompt_tokens,
            sampling=replace(
                sampling,
                logprobs=0,  # The sampled token's logprob gives the confidence level.
                logit_bias=tuple((token, bias) for token, bias in sampling.logit_bias if token < vocab_size),
                suppressed_token_ids=tuple(token for token in sampling.suppressed_token_ids if token < vocab_size),
                banned=banned if banned and max(banned.last_ids) < vocab_size else None,
            ),
        )

    def _within_vocabulary(self, tokens: list[int]) -> tuple[int, ...]:
        """Replace the ids that only the target model has with 0."""
        return tuple(token if token < self._vocab_size else 0 for token in tokens)


class DeviceDrafter(ModelDrafter):
    """Plans a draft model's work, for the target's GPU runner to queue. The model must have no recurrent state.

    A grammar's masks depend on the draft tokens, so a sequence that has one is drafted for by the base class.
    """

    def draft(self, requests: list[DraftRequest]) -> list[Draft | None]:
        seen = iter(super().draft([each for each in requests if each[0].grammar is not None]))
        return [self._promise(*each) if each[0].grammar is None else next(seen) for each in requests]

    def plan(self, sequence: Sequence, chunk: Chunk, num_drafts: int, num_planned_tokens: int) -> Chunk | None:
        budget, num_known = self._max_num_batched_tokens - num_planned_tokens, len(sequence.token_ids)
        length = chunk.start + num_drafts  # The last draft token does not go through the draft model.
        if budget < 2 or (state := self._allocate(sequence, length - num_known, [])) is None:
            return None
        self.cache.cache_pages(state.table, min(state.num_accepted, num_known) - 1)
        # Whichever of the drafts in flight are accepted, the draft model lacks at most the last two positions.
        start = chunk.start - 1 if chunk.max_rejected else state.num_accepted
        end = min(chunk.end, start + budget)
        samples = end == chunk.end
        state.num_accepted = end - chunk.max_rejected
        state.drafts = [UNSEEN_DRAFT.token] * (length - state.num_accepted) if samples else []
        return Chunk(row=state.row, start=start, end=end, pages=state.table.take_update()[0], samples=samples)

    def _promise(self, sequence: Sequence, drafts: list[int]) -> Draft | None:
        return UNSEEN_DRAFT if len(sequence.token_ids) + len(drafts) < self._max_model_len else None
