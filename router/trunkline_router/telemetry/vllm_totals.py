"""Counts a router's requests as vLLM does, in vLLM's histogram buckets. Each choice counts as one request."""

import time
from dataclasses import dataclass

from trunkline_protos.telemetry.metrics import Histogram
from trunkline_protos.v1.inference_pb2 import FINISH_REASON_LENGTH

# Queries name buckets by their bounds, and sum them over servers, so these must equal vLLM's.
_REQUEST_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_CHOICES = (1, 2, 5, 10, 20)
_LENGTHS = tuple(digit * 10**power for power in range(10) for digit in (1, 2, 5))


class VllmTotals:
    """One language model's counters and histograms."""

    def __init__(self, max_model_len: int) -> None:
        lengths = [length for length in _LENGTHS if length <= max_model_len]
        self.finish_reasons = {"stop": 0, "length": 0, "error": 0}
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.first_token_seconds = Histogram(_FIRST_TOKEN_SECONDS)
        self.inter_token_seconds = Histogram(_TOKEN_SECONDS)
        self.mean_token_seconds = Histogram(_TOKEN_SECONDS)
        self.total_seconds = Histogram(_REQUEST_SECONDS)
        self.queue_seconds = Histogram(_REQUEST_SECONDS)
        self.prefill_seconds = Histogram(_REQUEST_SECONDS)
        self.decode_seconds = Histogram(_REQUEST_SECONDS)
        self.inference_seconds = Histogram(_REQUEST_SECONDS)
        self.prompt_lengths = Histogram(lengths)
        self.uncached_lengths = Histogram(lengths)
        self.output_lengths = Histogram(lengths)
        self.longest_outputs = Histogram(lengths)
        self.max_tokens = Histogram(lengths)
        self.num_choices = Histogram(_CHOICES)


@dataclass(slots=True, kw_only=True)
class _Choice:
    dispatched_at: float
    first_token_at: float
    last_token_at: float
    cached_tokens: int
    num_tokens: int = 0


class VllmRequest:
    """Adds one generation request to its model's totals. It is created when the request is ready to be queued."""

    def __init__(self, totals: VllmTotals, *, arrived_at: float, prompt_tokens: int, max_tokens: int, n: int) -> None:
        self.num_unfinished = n
        self._totals = totals
        self._arrived_at = arrived_at
        self._queued_at = self._dispatched_at = time.monotonic()
        self._prompt_tokens = prompt_tokens
        self._max_tokens = max_tokens
        self._choices: dict[int, _Choice] = {}  # Those that have had an output.

    def on_dispatched(self) -> None:
        self._dispatched_at = time.monotonic()

    def on_output(self, index: int, num_tokens: int, cached_tokens: int, finish_reason: int) -> None:
        """Note a choice's new tokens. `finish_reason` is 0 until its last output."""
        now, totals = time.monotonic(), self._totals
        if (choice := self._choices.get(index)) is None:
            choice = self._choices[index] = _Choice(
                dispatched_at=self._dispatched_at, first_token_at=now, last_token_at=now, cached_tokens=cached_tokens
            )
            totals.first_token_seconds.add(now - self._arrived_at)
            totals.prompt_tokens += self._prompt_tokens
            totals.cached_tokens += cached_tokens
            totals.inter_token_seconds.add(0.0, max(0, num_tokens - 1))  # These arrived with the first token.
        elif num_tokens:
            totals.inter_token_seconds.add((now - choice.last_token_at) / num_tokens, num_tokens)
        choice.last_token_at = now
        choice.num_tokens += num_tokens
        totals.generated_tokens += num_tokens
        if finish_reason:
            self._finish(choice, "length" if finish_reason == FINISH_REASON_LENGTH else "stop")

    def on_failed(self) -> None:
        """Note that a worker could not compute the request."""
        self._totals.finish_reasons["error"] += self.num_unfinished

    def _finish(self, choice: _Choice, reason: str) -> None:
        totals, decode_seconds = self._totals, choice.last_token_at - choice.first_token_at
        totals.finish_reasons[reason] += 1
        totals.total_seconds.add(choice.last_token_at - self._arrived_at)
        totals.queue_seconds.add(choice.dispatched_at - self._queued_at)
        totals.prefill_seconds.add(choice.first_token_at - choice.dispatched_at)
        totals.decode_seconds.add(decode_seconds)
        totals.inference_seconds.add(choice.last_token_at - choice.dispatched_at)
        totals.mean_token_seconds.add(decode_seconds / max(1, choice.num_tokens - 1))
        totals.prompt_lengths.add(self._prompt_tokens)
        totals.uncached_lengths.add(self._prompt_tokens - choice.cached_tokens)
        totals.output_lengths.add(choice.num_tokens)
        if self._max_tokens:
            totals.max_tokens.add(self._max_tokens)
        self.num_unfinished -= 1
        if not self.num_unfinished:
            totals.num_choices.add(len(self._choices))
            totals.longest_outputs.add(max(each.num_tokens for each in self._choices.values()))
