"""Sends Poisson arrivals to one worker's real scheduler on virtual time, quickly enough to search for a plan.

Three shortcuts make the cost nearly independent of the requests' lengths:

- The run starts with the sequences that the worker has on average, so it needs no warm-up.
- While nothing but decoding happens, the clock jumps over some steps, and every sequence loses as many tokens.
- If a prompt would take many steps, all requests are shortened and arrive that much faster.
"""

import math
import random
from collections import deque
from dataclasses import dataclass

import numpy as np

from trunkline_loadtest.simulator.replica import LENGTH_SPREAD, Replica
from trunkline_worker.core.cache.kv_cache import KVCache
from trunkline_worker.core.engine import Engine, StepReport, work_of
from trunkline_worker.core.scheduling.pacing import PrefillLimiter
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.speed import calibrate
from trunkline_worker.core.step import ChunkResult, Masks, Sampling, StepPlan, StepResult

_RESULTS, _GREEDY = (ChunkResult(), ChunkResult((0,))), Sampling()
_MAX_JUMP = 1 / 8  # Of the mean context, because a step gets slower as contexts grow.
_MAX_PREFILL_STEPS = 24
# A run's cost is counted in decoding sequences, since that is repeatable and a time is not.
_STEP_COST, _MEAN_REQUEST_COST = 40, 400


@dataclass(frozen=True, kw_only=True)
class Service:
    """What the clients of a worker get at one rate."""

    first_token_p95: float
    inter_token_p95: float
    busy_share: float  # Of the time.
    mean_running: float


class _Runner:
    """Computes nothing. A plan takes an equal part of its time in each stage, and waits for a stage that is busy."""

    def __init__(self, replica: Replica) -> None:
        self.depth = replica.steps_in_flight
        self.now = 0.0
        self.token_gap = 0.0  # For the sequences that decoded in the plan that ended last.
        self.skipped_context = 0  # KV positions of the running sequences that the scheduler does not know of.
        self._step_seconds = replica.step_seconds
        self._free_at = [0.0] * replica.limits.num_stages
        self._in_flight: deque[tuple[float, float, StepResult]] = deque()

    def launch(self, plan: StepPlan) -> None:
        work, samples, stages = work_of(plan), [chunk.samples for chunk in plan.chunks], len(self._free_at)
        more = self.skipped_context / stages
        seconds = self._step_seconds(work.tokens, sum(samples), work.context_tokens + more, work.attention_pairs + more)
        end = self.now
        for stage in range(stages):
            end = self._free_at[stage] = max(end, self._free_at[stage]) + seconds / stages
        gap = seconds if stages == 1 else end - self.now
        self._in_flight.append((end, gap, StepResult(tuple(map(_RESULTS.__getitem__, samples)))))

    def sample_tokens(self, masks: Masks) -> None:
        raise TypeError("simulated requests have no grammar")

    def wait(self) -> StepResult:
        self.now, self.token_gap, result = self._in_flight.popleft()
        return result


class _Run:
    def __init__(self, replica: Replica, rng: random.Random) -> None:
        self._lengths, self._rng = replica.lengths, rng
        self._runner = runner = _Runner(replica)
        # Memory is not the limit here, and a few large pages take less time to hash than many small ones.
        page_size = max(256, self._lengths.total // 2)
        scheduler = Scheduler(replica.limits, KVCache(4 * (replica.limits.max_num_seqs + 1), page_size))
        self.engine = Engine(scheduler, runner)
        self._meter = calibrate(self.engine, 4 * page_size, lambda: runner.now) if replica.itl_p95 else None
        scheduler.prefill_limiter = PrefillLimiter(replica.itl_p95) if replica.itl_p95 else None
        self._offset = -runner.now  # The runner's clock leaves out idle time and jumps.
        self._skipped: dict[int, int] = {}
        self._arrived: dict[int, float] = {}  # The requests that have no token yet.
        self._next_id = self._steady_steps = self.cost = 0
        self.first_tokens: list[float] = []
        self.gaps: list[tuple[float, int]] = []  # With how many tokens had each.
        self.idle_seconds = self.sequence_seconds = 0.0

    @property
    def now(self) -> float:
        return self._runner.now + self._offset

    def add_half_done(self) -> None:
        output = self._vary(self._lengths.output)
        done = int(self._rng.random() * output)
        self._add(1, output - done, skipped=self._lengths.prompt + done)

    def arrive(self, time: float) -> None:
        self._arrived[self._next_id] = time
        self._add(self._vary(self._lengths.prompt), self._vary(self._lengths.output), skipped=0)

    def idle_until(self, time: float) -> None:
        self.idle_seconds += time - self.now
        self._offset = time - self._runner.now

    def step(self, next_arrival: float, may_jump: bool) -> None:
        runner, before = self._runner, self.now
        report = self.engine.step()
        self._pace(report, self.now - before)
        self.cost += _STEP_COST + report.num_sequences
        is_steady = may_jump and report.num_decoding == report.num_sequences > 0
        for output in report.outputs:
            if output.sequence_id in self._arrived:
                self.first_tokens.append(self.now - self._arrived.pop(output.sequence_id))
            if output.finish is not None:
                runner.skipped_context -= self._skipped.pop(output.sequence_id)
                is_steady = False
        scheduler, repeats = self.engine.scheduler, 1
        is_steady &= len(self._arrived) == scheduler.num_waiting
        self._steady_steps = self._steady_steps + 1 if is_steady else 0
        # In a pipeline, a prefill also delays the steps behind it.
        if self._steady_steps >= 2 * scheduler.config.num_stages - 1:
            repeats += self._jump(next_arrival)
        self.gaps.append((runner.token_gap, report.num_decoding * repeats))
        self.sequence_seconds += len(scheduler.running) * (self.now - before)

    def _jump(self, next_arrival: float) -> int:
        """Skip the decode steps before the next sequence arrives or ends, and return their number."""
        runner = self._runner
        count = int(min((next_arrival - self.now) / runner.token_gap, _MAX_JUMP * self._lengths.context))
        if count < 1:
            return 0
        sequences = [each.sequence for each in self.engine.scheduler.running.values()]
        count = min(count, min(each.max_length - len(each.token_ids) for each in sequences) - runner.depth - 1)
        if count < 1:
            return 0
        for sequence in sequences:
            sequence.max_length -= count
            self._skipped[sequence.id] += count
        runner.skipped_context += count * len(sequences)
        self._offset += count * runner.token_gap
        return count

    def _pace(self, report: StepReport, seconds: float) -> None:
        if self._meter is None or (work := report.work) is None:
            return
        more = self._runner.skipped_context / self.engine.scheduler.config.num_stages
        work = work._replace(context_tokens=work.context_tokens + more, attention_pairs=work.attention_pairs + more)
        self._meter.observe(work, seconds)
        speeds = self._meter.speeds
        speeds = speeds._replace(step_seconds=speeds.step_seconds + speeds.decode_seconds(0, more))
        self.engine.observe(report, seconds, speeds)

    def _add(self, prompt: int, output: int, skipped: int) -> None:
        number, self._next_id = self._next_id, self._next_id + 1
        tokens = [number + 1] * prompt  # No two prompts share a prefix.
        sequence = Sequence(id=number, token_ids=tokens, num_prompt_tokens=prompt, max_tokens=output, sampling=_GREEDY)
        self.engine.scheduler.add(sequence)
        self._skipped[number] = skipped
        self._runner.skipped_context += skipped

    def _vary(self, mean: int) -> int:
        spread = int(mean * LENGTH_SPREAD)
        return mean - spread + int(self._rng.random() * (2 * spread + 1))


def simulate(
    replica: Replica, rate: float, num_requests: int, *, give_up_after: float = math.inf, is_exact: bool = False
) -> Service:
    """The same arguments give the same result. With `is_exact`, no step is left out.

    Costly requests cut a run to as little as a quarter. It also ends once P95 TTFT is sure to exceed `give_up_after`.
    """
    running = replica.running_at(rate)
    factor = 1 if is_exact else max(1, replica.prefill_steps(running) / _MAX_PREFILL_STEPS)
    rng, rate, max_cost = random.Random(0), rate * factor, math.inf if is_exact else num_requests * _MEAN_REQUEST_COST
    arrivals = deque(sorted(rng.uniform(0, num_requests / rate) for _ in range(num_requests)))
    run = _Run(replica.shortened(factor), rng)
    for _ in range(running - 1):
        run.add_half_done()
    num_late = 0
    while len(run.first_tokens) < num_requests and num_late <= 0.05 * num_requests + 1:
        if not run.engine.has_work and arrivals[0] > run.now:
            run.idle_until(arrivals[0])
            run.arrive(arrivals.popleft())
        while arrivals and arrivals[0] <= run.now:
            run.arrive(arrivals.popleft())
        seen = len(run.first_tokens)
        run.step(arrivals[0] if arrivals else math.inf, may_jump=not is_exact)
        num_late += sum(factor * seconds > give_up_after for seconds in run.first_tokens[seen:])
        if run.cost > max_cost and seen >= num_requests / 4:
            break
    gaps, counts = np.array(sorted(run.gaps)).T
    at_p95 = np.searchsorted(counts.cumsum(), 0.95 * counts.sum())
    return Service(
        first_token_p95=factor * float(np.percentile(run.first_tokens, 95)),
        inter_token_p95=float(gaps[at_p95]) if replica.lengths.output > 1 else 0.0,
        busy_share=1 - run.idle_seconds / run.now,
        mean_running=run.sequence_seconds / run.now,
    )
