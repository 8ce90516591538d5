"""Speculative decoding: chooses how many draft tokens each sequence verifies, to maximise tokens per second.

The target model samples every position with that position's own noise, and a draft token is accepted only if it
equals the sampled token. So nothing here affects the output, only how many steps it takes.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.step import Chunk, NewSequence, Runner, Sampling, StepPlan

MAX_DRAFTS = 15  # For one sequence in one step.
_MARGIN = 1.1  # The estimates are rough, so drafting must be expected to beat plain decoding by this factor.
_SEQUENCE_RATE = 0.1  # The smoothing factor of one sequence's acceptance rates.
_GLOBAL_RATE = 0.02  # The same for the rates over all sequences, which new sequences start from.
_OVERHEAD_RATE = 0.1  # The same for the measured overhead of a step.
_PRIOR_ACCEPTANCE = 0.75
_RECOVERY_RATE = 0.005  # While nothing is drafted, bad estimates fade at this rate, so that drafting is tried again.
_MAX_IDLE_STEPS = 8  # After this many steps without drafts, speculation turns off.
_RETRY_STEPS = 32  # While it is off, it is tried again once in this many steps.
_LONGEST_PROBE_SECONDS = 0.15
_OVERALL = -1  # The index of the acceptance rate over all confidence levels.

DraftRequest = tuple[Sequence, list[int]]  # A sequence, and the draft tokens already proposed for it in this step.


class Draft(NamedTuple):
    token: int
    confidence: int  # A level defined by the drafter. The acceptance rate is tracked separately for each level.


UNSEEN_DRAFT = Draft(token=-1, confidence=_OVERALL)  # The runner will draft it, and the host learns only its verdict.


class Drafter(Protocol):
    """A cheap source of draft tokens."""

    @property
    def priors(self) -> tuple[float, ...]:
        """The acceptance rate to assume at first, for each confidence level."""

    def estimate_seconds(self, requests: list[DraftRequest]) -> float:
        """Estimate how long `draft` would take."""

    def draft(self, requests: list[DraftRequest]) -> list[Draft | None]:
        """Return one more draft token for each request, or None where there is none to offer."""

    def forget(self, sequence: Sequence) -> None:
        """Drop the state of a sequence that has stopped running."""


@runtime_checkable
class DraftPlanner(Protocol):
    """A drafter whose model is run by the target's runner."""

    def plan(self, sequence: Sequence, chunk: Chunk, num_drafts: int, num_planned_tokens: int) -> Chunk | None:
        """Plan the draft model's catch-up with a decode chunk. There are drafts only if the result samples."""


@dataclass(frozen=True)
class StepTimes:
    """Estimates a step's seconds from its token count, by linear interpolation and extrapolation of measurements."""

    sizes: tuple[int, ...]
    seconds: tuple[float, ...]

    def __call__(self, size: float) -> float:
        index = min(max(bisect_left(self.sizes, size), 1), len(self.sizes) - 1)
        left, right = self.sizes[index - 1], self.sizes[index]
        low, high = self.seconds[index - 1], self.seconds[index]
        return low + (high - low) * (size - left) / (right - left)


def time_steps(runner: Runner, largest: int, page_size: int, vocab_size: int, clock: Callable[[], float]) -> StepTimes:
    """Time verification steps of 1, 2, 4... tokens, up to `largest`, which must be at least 2.

    They run on the padding row and page, so they leave the KV cache as it was.
    """
    padding = NewSequence(row=0, token_ids=(0,), num_prompt_tokens=1, sampling=Sampling())
    fastest: dict[int, float] = {}
    for size in (1 << power for power in range(largest.bit_length())):
        pages = (0,) * -(-size // page_size)
        tokens = tuple(index * vocab_size // size for index in range(size))  # Equal ones would share their experts.
        chunk = Chunk(row=0, start=0, end=size, pages=pages, samples=True, tail_token_ids=tokens, num_drafts=size - 1)
        for _ in range(4):
            started = clock()
            runner.launch(StepPlan((padding,), (chunk,)))
            runner.wait()
            fastest[size] = min(clock() - started, fastest.get(size, float("inf")))
        if size >= 16 and fastest[size] > _LONGEST_PROBE_SECONDS:
            break
    times = list(fastest.values())
    # Noise must not make a smaller step look slower than a larger one.
    return StepTimes(tuple(fastest), tuple(min(times[index:]) for index in range(len(times))))


@dataclass(slots=True)
class _Acceptance:
    """One sequence's acceptance rates, and the drafts that it has yet to learn from."""

    rates: list[float]  # One for each confidence level, then the overall rate.
    position: int = 0  # Where `pending` starts in the sequence.
    pending: list[Draft] = field(default_factory=list)  # Includes a draft that was not verified: it teaches as much.
    verdicts: list[bool] = field(default_factory=list)  # Whether each unseen draft was accepted.


@dataclass(slots=True, kw_only=True)
class _Proposal:
    """The draft tokens chosen so far for one sequence in this step."""

    sequence: Sequence
    acceptance: _Acceptance
    weight: float  # The cost of one of its tokens, relative to a token with no context.
    drafts: list[int] = field(default_factory=list)
    probability: float = 1.0  # The probability that all of `drafts` are accepted.

    def can_grow(self) -> bool:
        return len(self.drafts) < min(MAX_DRAFTS, self.sequence.max_length - len(self.sequence.token_ids) - 1)


@dataclass(slots=True)
class _StepOverhead:
    """The seconds by which real steps exceed their estimates, with and without draft tokens.

    On a GPU, even one draft token from the host costs a step its overlap with scheduling.
    """

    plain: float = 0.0
    speculative: float = 0.0

    def observe(self, excess_seconds: float, had_drafts: bool) -> None:
        if had_drafts:
            self.speculative += _OVERHEAD_RATE * (excess_seconds - self.speculative)
        else:
            self.plain += _OVERHEAD_RATE * (excess_seconds - self.plain)
            self.speculative += _RECOVERY_RATE * (self.plain - self.speculative)

    def outweighs(self, gain: float, plain_seconds: float, verify_seconds: float) -> bool:
        """Whether the overhead cancels `gain`, the ratio of the tokens expected with drafts to those without."""
        if self.speculative <= self.plain:
            return False
        return gain * (plain_seconds + self.plain) < verify_seconds + self.speculative


class Speculator:
    """Asks a drafter for tokens for as long as their expected yield is worth the time that they add to the step."""

    def __init__(
        self,
        drafter: Drafter,
        step_times: StepTimes,
        *,
        context_weight: float,
        runner_overlaps: bool = False,
        runner_looks_up: bool = False,
    ) -> None:
        """`context_weight` is the FLOPs of attending to one position, as a fraction of the other FLOPs of a token.

        `runner_overlaps` says that the runner normally overlaps steps with scheduling, which drafting prevents.
        `runner_looks_up` says that it makes the drafts by itself, and so keeps that overlap. The drafter then works on
        tokens that are a step old, and decides only how many drafts a sequence gets.
        """
        self.drafter = drafter
        self.planner = drafter if isinstance(drafter, DraftPlanner) else None
        self.runner_looks_up = runner_looks_up
        self._step_times = step_times
        self._context_weight = context_weight
        self._overhead = _StepOverhead() if runner_overlaps and not runner_looks_up else None
        self._global_rates = [*drafter.priors, _PRIOR_ACCEPTANCE]
        self._acceptance: dict[int, _Acceptance] = {}
        self._drafting_seconds = 0.0  # The drafter's estimated time in the last step.
        self._idle_steps = 0

    @property
    def is_active(self) -> bool:
        """Whether sequences should wait for their last token, which drafting needs but which prevents overlap."""
        return self._idle_steps < _MAX_IDLE_STEPS or self._idle_steps % _RETRY_STEPS == 0

    def propose(self, sequences: list[Sequence], *, num_tokens: int, max_drafts: int) -> dict[int, list[int]]:
        """Return draft tokens by sequence id, at most `max_drafts` in all, for a step that has `num_tokens` so far.

        Each round drafts one more token for every sequence whose previous draft was kept. A draft is kept if its
        chance of acceptance exceeds the tokens that the step would otherwise generate in the time that it adds.
        """
        # A full batch has no room for drafts, and is where the host's time matters most.
        proposals = [self._start_proposal(sequence) for sequence in sequences] if max_drafts > 0 else []
        step_times = self._step_times
        self._drafting_seconds = 0.0
        expected_tokens = float(len(proposals))
        size = num_tokens + sum(each.weight - 1 for each in proposals)  # In tokens, weighted by their context.
        seconds = plain_seconds = step_times(size - num_tokens + len(proposals))
        growing = proposals
        while max_drafts > 0 and (growing := [each for each in growing if each.can_grow()]):
            requests = [(each.sequence, each.drafts) for each in growing]
            tokens_per_second = _MARGIN * expected_tokens / seconds
            draft_seconds = self.drafter.estimate_seconds(requests)
            added_seconds = step_times(size + sum(each.weight for each in growing)) - step_times(size)
            # A drafter that costs nothing is judged by its best case, since weak drafts are dropped below anyway.
            gain = sum(each.probability * (each.acceptance.rates[_OVERALL] if draft_seconds else 1) for each in growing)
            if gain <= tokens_per_second * (draft_seconds + added_seconds):
                break
            seconds += draft_seconds
            self._drafting_seconds += draft_seconds
            candidates = self._draft_round(growing, requests)
            growing = []
            for probability, proposal, token in candidates:
                added_seconds = step_times(size + proposal.weight) - step_times(size)
                if max_drafts > 0 and probability > tokens_per_second * added_seconds:
                    proposal.drafts.append(token)
                    proposal.probability = probability
                    growing.append(proposal)
                    size += proposal.weight
                    seconds += added_seconds
                    expected_tokens += probability
                    max_drafts -= 1
        drafts = {each.sequence.id: each.drafts for each in proposals if each.drafts}
        if drafts and self._overhead:
            verify_seconds = seconds - self._drafting_seconds
            if self._overhead.outweighs(expected_tokens / len(proposals), plain_seconds, verify_seconds):
                drafts = {}
        if sequences or not self.is_active:
            self._idle_steps = 0 if drafts else self._idle_steps + 1
        return drafts

    def observe(self, seconds: float, num_tokens: float, had_drafts: bool) -> None:
        """Learn from the time of a step that had no prefill."""
        if self._overhead:
            excess_seconds = seconds - self._step_times(num_tokens) - had_drafts * self._drafting_seconds
            self._overhead.observe(excess_seconds, had_drafts)

    def observe_verdicts(self, sequence: Sequence, num_drafts: int, num_accepted: int) -> None:
        """Learn from unseen drafts, up to the first that was rejected."""
        if acceptance := self._acceptance.get(sequence.id):
            acceptance.verdicts += ([True] * num_accepted + [False])[:num_drafts]

    def forget(self, sequence: Sequence) -> None:
        self._acceptance.pop(sequence.id, None)
        self.drafter.forget(sequence)

    def _draft_round(
        self, proposals: list[_Proposal], requests: list[DraftRequest]
    ) -> list[tuple[float, _Proposal, int]]:
        """Draft a token for each proposal. Returns (probability of acceptance, proposal, token), likeliest first."""
        candidates = []
        for proposal, draft in zip(proposals, self.drafter.draft(requests), strict=True):
            if draft is not None:
                if draft is not UNSEEN_DRAFT:
                    proposal.acceptance.pending.append(draft)
                probability = proposal.probability * proposal.acceptance.rates[draft.confidence]
                candidates.append((probability, proposal, draft.token))
        return sorted(candidates, key=lambda candidate: -candidate[0])

    def _start_proposal(self, sequence: Sequence) -> _Proposal:
        if (acceptance := self._acceptance.get(sequence.id)) is None:
            acceptance = self._acceptance[sequence.id] = _Acceptance(list(self._global_rates))
        self._update_rates(acceptance, sequence)
        weight = 1 + self._context_weight * len(sequence.token_ids)
        return _Proposal(sequence=sequence, acceptance=acceptance, weight=weight)

    def _update_rates(self, acceptance: _Acceptance, sequence: Sequence) -> None:
        """Compare the pending drafts with the tokens that were generated, up to the first mismatch."""
        averages = (acceptance.rates, _SEQUENCE_RATE), (self._global_rates, _GLOBAL_RATE)
        generated = sequence.token_ids[acceptance.position : acceptance.position + len(acceptance.pending)]
        for draft, token in zip(acceptance.pending, generated, strict=False):
            for rates, smoothing in averages:
                for index in (draft.confidence, _OVERALL):
                    rates[index] += smoothing * ((draft.token == token) - rates[index])
            if draft.token != token:
                break
        for is_accepted in acceptance.verdicts:
            for rates, smoothing in averages:
                rates[_OVERALL] += smoothing * (is_accepted - rates[_OVERALL])
        if not acceptance.pending and not acceptance.verdicts:
            for rates, _ in averages:
                rates[_OVERALL] += _RECOVERY_RATE * max(0, _PRIOR_ACCEPTANCE - rates[_OVERALL])
        acceptance.position = len(sequence.token_ids)
        acceptance.pending, acceptance.verdicts = [], []
