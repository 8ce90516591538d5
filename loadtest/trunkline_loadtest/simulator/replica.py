"""One worker and its traffic, with the averages that bound what it can serve. `arrivals.py` simulates it."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from trunkline_worker.core.scheduling.scheduler import SchedulerConfig

# Takes a step's tokens, sampled positions, KV positions read and attention pairs, as `Roofline.step_seconds` does.
# Returns its time through all pipeline stages.
StepSeconds = Callable[[float, float, float, float], float]

LENGTH_SPREAD = 0.25  # Lengths vary evenly by this much to either side, as in `bench sweep`.
_BATCH_RATIO = 1.15  # Between the batch sizes that are tried.
_MIN_CHUNK = 8  # --itl-p95 never gives prefill fewer tokens.


@dataclass(frozen=True)
class Lengths:
    """The mean tokens of a request."""

    prompt: int
    output: int

    @property
    def total(self) -> int:
        return self.prompt + self.output

    @property
    def context(self) -> float:
        """Of a decoding sequence, on average."""
        return self.prompt + self.output / 2


@dataclass(frozen=True, kw_only=True)
class Replica:
    """`limits.max_num_seqs` of these requests must fit the KV cache, because preemption is not modeled."""

    step_seconds: StepSeconds
    limits: SchedulerConfig
    lengths: Lengths
    steps_in_flight: int = 1
    itl_p95: float | None = None  # The worker's --itl-p95.

    @property
    def lone_first_token_seconds(self) -> float:
        """P95 TTFT on an idle worker. A prompt's chunks follow each other through a pipeline."""
        prompt, budget = math.ceil(self.lengths.prompt * (1 + 0.9 * LENGTH_SPREAD)), self.limits.max_num_batched_tokens
        chunks = [(start, min(start + budget, prompt)) for start in range(0, prompt, budget)]
        times = [self.step_seconds(end - start, 1, end, (end - start) * (start + end) / 2) for start, end in chunks]
        return times[0] + sum(times[1:]) / self.limits.num_stages

    @property
    def lone_inter_token_seconds(self) -> float:
        return self._mixed_step(1, 0) if self.lengths.output > 1 else 0

    @property
    def max_rate(self) -> float:
        """The requests per second that it serves when some are always waiting."""
        return max(self._rates.values())

    def running_at(self, rate: float) -> int:
        """How many sequences it runs on average."""
        return next(count for count, most in self._rates.items() if most >= min(rate, self.max_rate))

    def prefill_steps(self, running: int) -> float:
        """About how many steps a prompt takes beside others. It is paced only until they have finished."""
        unpaced = self.lengths.prompt / self.limits.max_num_batched_tokens
        return min(self.lengths.prompt / self._chunk_beside(max(2, running)), unpaced + self.lengths.output)

    def _chunk_beside(self, running: int) -> int:
        """The prompt tokens in a step that has any, while so many sequences run."""
        batch, prompt, output = max(1, running / self.limits.num_stages), self.lengths.prompt, self.lengths.output
        chunk = max(1, int(min(self.limits.max_num_batched_tokens - batch, prompt * max(1, batch / output))))
        if not self.itl_p95 or output == 1 or running == 1:
            return chunk
        limit = self.itl_p95 * self.limits.num_stages
        fitting = bisect_right(range(1, chunk + 1), limit, key=lambda size: self._mixed_step(batch, size))
        return max(fitting, min(chunk, _MIN_CHUNK))

    def shortened(self, factor: float) -> "Replica":
        """The same steps, but `factor` times fewer for each request. Each position counts `factor` times."""

        def step_seconds(tokens: float, sampled: float, kv_tokens: float, pairs: float) -> float:
            return self.step_seconds(tokens, sampled, kv_tokens * factor, pairs * factor)

        lengths = Lengths(math.ceil(self.lengths.prompt / factor), 1 + math.ceil((self.lengths.output - 1) / factor))
        return replace(self, step_seconds=step_seconds, lengths=lengths)

    @cached_property
    def _rates(self) -> dict[int, float]:
        most = self.limits.max_num_seqs
        counts = {round(most / _BATCH_RATIO**power) for power in range(1 + int(math.log(most, _BATCH_RATIO)))}
        return {count: self._rate_with(count) for count in sorted({1, *counts})}

    def _rate_with(self, running: int) -> float:
        """A request has its share of the steps, and those that include its prefill take longer."""
        lanes = min(running, self.limits.num_stages)
        batch, chunk = running / lanes, self._chunk_beside(running)
        mixed = self.lengths.prompt / chunk
        steps, decode = max(mixed, self.lengths.output / batch), self._mixed_step(batch, 0)
        overlap = 1 + (lanes - 1) * mixed / steps  # A long step stalls a pipeline, unless its neighbors are long too.
        return 1 / (steps * decode / lanes + mixed * (self._mixed_step(batch, chunk) - decode) / overlap)

    def _mixed_step(self, batch: float, chunk: int) -> float:
        read, position = batch * self.lengths.context, self.lengths.prompt / 2
        return self.step_seconds(
            batch + chunk, batch, read + max(chunk, position) * bool(chunk), read + chunk * position
        )
