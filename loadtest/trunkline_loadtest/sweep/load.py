"""Puts one level of load on one server, and sums up what its clients saw."""

import asyncio
import itertools
import random
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trunkline_loadtest.driver import Percentiles, gaps_of
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.sweep.traffic import Traffic, Visit
from trunkline_loadtest.targets import GENERATE, RefusedError, Target, Trace

MAX_IN_FLIGHT = 10_000
QUANTILES = (*range(0, 99, 2), 99, 99.5, 100)
_RAMP = 0.2  # Of the time, over which a closed loop's clients begin.
_PAUSE_SECONDS = 0.1  # Of a closed loop's client after a refusal or an error.


@dataclass(frozen=True)
class Level:
    """Clients that each wait for their answer, or else visits a second that wait for nothing."""

    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.concurrency} at once" if self.rate is None else f"{self.rate:g} a second"


@dataclass(frozen=True)
class Goal:
    """For the 95th percentiles, in seconds. A one-shot model's whole answer counts as its first token."""

    first_token: float | None = None
    inter_token: float | None = None

    def strain(self, first_token: float, inter_token: float) -> float:
        """Above 1, it is missed."""
        pairs = (first_token, self.first_token), (inter_token, self.inter_token)
        return max((found / wanted for found, wanted in pairs if wanted), default=0.0)


@dataclass(frozen=True)
class Point:
    target: str
    level: Level
    seconds: float
    requests: int  # That were answered.
    refusals: int
    errors: int
    first_error: str
    requests_per_second: float
    tokens_per_second: float  # Output tokens, or a one-shot model's input tokens.
    tokens_per_second_within_goal: float
    first_token_seconds: Percentiles | None
    inter_token_seconds: Percentiles | None
    total_seconds: Percentiles | None
    hit_rate: float | None
    first_token_quantiles: list[float] = field(default_factory=list)  # At QUANTILES.
    inter_token_quantiles: list[float] = field(default_factory=list)
    watts: float | None = None

    def strain(self, goal: Goal) -> float:
        if self.refusals or self.errors or self.first_token_seconds is None:
            return float("inf")
        return goal.strain(
            self.first_token_seconds.p95, self.inter_token_seconds.p95 if self.inter_token_seconds else 0
        )


@dataclass
class _Run:
    target: Target
    model: str
    deadline: float
    traces: list[Trace] = field(default_factory=list)
    salt: str = field(default_factory=lambda: secrets.token_hex(8))  # Every run starts with a cold cache.
    refusals: int = 0
    errors: int = 0
    first_error: str = ""

    async def visit(self, visit: Visit, intended: float) -> bool:
        """Times run from when a request should have been sent, so that a client that falls behind hides nothing."""
        history: list[dict[str, Any]] = []
        for index, call in enumerate(visit):
            if index and intended >= self.deadline:
                break
            history += call.messages
            try:
                own = replace(
                    call, prompt=list(history) if index else call.prompt, cache_salt=self.salt + call.cache_salt
                )
                trace = await self.target.send(self.model, own)
                if not trace.arrivals or (call.task == GENERATE and not trace.completion_tokens):
                    raise BenchError(
                        f"{self.target.name} reported no tokens; it must honour stream_options.include_usage"
                    )
            except RefusedError:
                self.refusals += 1
                return False
            except BenchError as error:
                self.errors, self.first_error = self.errors + 1, self.first_error or str(error)
                return False
            history.append({"role": "assistant", "content": trace.text})
            trace.sent, trace.text, intended = intended, "", time.perf_counter()
            self.traces.append(trace)
        return True

    async def client(self, visits: Iterator[Visit], delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            if not await self.visit(next(visits), time.perf_counter()):
                await asyncio.sleep(_PAUSE_SECONDS)
            if time.perf_counter() >= self.deadline:
                return


async def apply(
    target: Target, model: str, traffic: Traffic, level: Level, seconds: float, goal: Goal, seed: int
) -> Point:
    """Requests begin for `seconds`, and all are waited for. Rates are over that whole time."""
    visits, arrivals, began = traffic.visits(random.Random(seed)), random.Random(seed), time.perf_counter()
    run, tasks = _Run(target, model, began + seconds), set[asyncio.Task[bool]]()
    async with asyncio.TaskGroup() as group:
        for index in range(count := level.concurrency or 0):
            group.create_task(run.client(visits, _RAMP * seconds * index / count))
        if (rate := level.rate) is not None:
            # A Poisson process, given its number of arrivals: so every run offers exactly the rate.
            for intended in sorted(began + arrivals.uniform(0, seconds) for _ in range(max(1, round(rate * seconds)))):
                await asyncio.sleep(intended - time.perf_counter())
                if len(tasks) >= MAX_IN_FLIGHT:
                    run.errors, run.first_error = run.errors + 1, f"more than {MAX_IN_FLIGHT:,} requests were open"
                    continue
                tasks.add(task := group.create_task(run.visit(next(visits), intended)))
                task.add_done_callback(tasks.discard)
    return _sum_up(run, traffic.task, level, max(time.perf_counter() - began, seconds), goal)


def _sum_up(run: _Run, task: str, level: Level, seconds: float, goal: Goal) -> Point:
    traces = run.traces
    firsts, gaps = [trace.arrivals[0][0] - trace.sent for trace in traces], list(map(gaps_of, traces))
    tokens = [trace.completion_tokens if task == GENERATE else trace.prompt_tokens for trace in traces]
    within = [
        goal.strain(first, float(np.percentile(own or [0], 95))) <= 1 for first, own in zip(firsts, gaps, strict=True)
    ]
    every_gap = list(itertools.chain.from_iterable(gaps))
    cached = [trace.cached_tokens for trace in traces if trace.cached_tokens is not None]
    return Point(
        target=run.target.name,
        level=level,
        seconds=seconds,
        requests=len(traces),
        refusals=run.refusals,
        errors=run.errors,
        first_error=run.first_error,
        requests_per_second=len(traces) / seconds,
        tokens_per_second=sum(tokens) / seconds,
        tokens_per_second_within_goal=sum(itertools.compress(tokens, within)) / seconds,
        first_token_seconds=Percentiles.of(firsts),
        inter_token_seconds=Percentiles.of(every_gap),
        total_seconds=Percentiles.of([trace.arrivals[-1][0] - trace.sent for trace in traces]),
        hit_rate=sum(cached) / max(1, sum(trace.prompt_tokens for trace in traces)) if cached else None,
        first_token_quantiles=np.percentile(firsts, QUANTILES).tolist() if firsts else [],
        inter_token_quantiles=np.percentile(every_gap, QUANTILES).tolist() if every_gap else [],
    )
