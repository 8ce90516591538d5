"""Runs one level of load against one server, and summarizes what its clients measured."""

import asyncio
import itertools
import math
import random
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from trunkline_loadtest.bench.driver import inter_token_latencies
from trunkline_loadtest.bench.sweep.traffic import Conversation, Traffic
from trunkline_loadtest.client.targets import GENERATE, InvalidRequestError, OverloadedError, RequestResult, Target
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.percentiles import Percentiles

MAX_IN_FLIGHT = 10_000
QUANTILES = (*range(0, 99, 2), 99, 99.5, 100)
_RAMP = 0.15  # A closed loop's clients start one by one over this fraction of the run.
_PAUSE_SECONDS = 0.1  # How long a closed-loop client waits after a rejection or an error.


@dataclass(frozen=True)
class LoadLevel:
    """Either a closed loop of `concurrency` clients, or an open loop that starts `rate` conversations per second."""

    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        return f"concurrency {self.concurrency}" if self.rate is None else f"{self.rate:g} arrivals/s"


@dataclass(frozen=True)
class LatencyGoal:
    """Limits on P95 TTFT and P95 inter-token latency, in seconds.

    For embedding and reranking, `first_token` limits the latency of the whole request.
    """

    first_token: float | None = None
    inter_token: float | None = None

    def latency_ratio(self, first_token: float, inter_token: float) -> float:
        """Return the worst ratio of a latency to its limit. Above 1, the goal is missed."""
        pairs = (first_token, self.first_token), (inter_token, self.inter_token)
        return max((measured / limit for measured, limit in pairs if limit), default=0.0)


@dataclass(frozen=True, kw_only=True)
class TokenCounts:
    """The lengths of the requests that succeeded, as the server counted them."""

    min: int
    mean: float
    p95: float
    max: int

    @classmethod
    def of(cls, counts: list[int]) -> "TokenCounts | None":
        if not any(counts):
            return None
        return cls(min=min(counts), mean=float(np.mean(counts)), p95=float(np.percentile(counts, 95)), max=max(counts))


@dataclass(frozen=True, kw_only=True)
class SweepPoint:
    """What was measured on one server at one level of load."""

    target: str
    level: LoadLevel
    seconds: float
    requests: int  # Those that succeeded.
    refusals: int
    errors: int
    first_error: str
    requests_per_second: float
    tokens_per_second: float  # Output tokens, or input tokens for embedding and reranking.
    tokens_per_second_within_goal: float  # Goodput: only the requests that met the latency goal count.
    first_token_seconds: Percentiles | None
    inter_token_seconds: Percentiles | None
    total_seconds: Percentiles | None
    hit_rate: float | None
    first_token_quantiles: list[float] = field(default_factory=list)  # At QUANTILES.
    inter_token_quantiles: list[float] = field(default_factory=list)
    watts: float | None = None
    prompt_tokens: TokenCounts | None = None
    output_tokens: TokenCounts | None = None

    def latency_ratio(self, goal: LatencyGoal) -> float:
        if self.refusals or self.errors or self.first_token_seconds is None:
            return float("inf")
        return goal.latency_ratio(
            self.first_token_seconds.p95, self.inter_token_seconds.p95 if self.inter_token_seconds else 0
        )


@dataclass(kw_only=True)
class _Client:
    target: Target
    model: str
    traffic: Traffic
    salt: str
    deadline: float
    results: list[RequestResult] = field(default_factory=list)
    refusals: int = 0
    errors: list[str] = field(default_factory=list)
    seconds: float = 0.0  # The duration that its throughput is computed over. It is 0 until the client is done.

    async def send_conversation(self, conversation: Conversation, scheduled: float) -> bool:
        """Send each turn in order. Returns False after an overload rejection or an error.

        Latency is measured from when a request was scheduled, not from when it was sent, to avoid coordinated omission.
        """
        history: list[dict[str, Any]] = []
        for turn, request in enumerate(conversation):
            if turn and scheduled >= self.deadline:
                break
            history += request.messages
            sent = replace(
                request, prompt=list(history) if turn else request.prompt, cache_salt=self.salt + request.cache_salt
            )
            try:
                result = await self.target.send(self.model, sent)
                if not result.arrivals or (request.task == GENERATE and not result.completion_tokens):
                    raise BenchError(f"{self.target.name} reported no tokens; it must support include_usage")
            except OverloadedError:
                self.refusals += 1
                return False
            except BenchError as error:
                if isinstance(error, InvalidRequestError) and self.traffic.skip_rejected(request, turn, str(error)):
                    break
                self.errors.append(str(error))
                return False
            history.append({"role": "assistant", "content": result.text})
            result.sent, result.text, scheduled = scheduled, "", time.perf_counter()
            self.results.append(result)
        return True

    async def repeat(self, conversations: Iterator[Conversation], delay: float = 0) -> None:
        await asyncio.sleep(delay)
        began = time.perf_counter()
        while not self.seconds:
            if not await self.send_conversation(next(conversations), time.perf_counter()):
                await asyncio.sleep(_PAUSE_SECONDS)
            if time.perf_counter() >= self.deadline:
                self.seconds = time.perf_counter() - began


async def run_level(
    target: Target, model: str, traffic: Traffic, level: LoadLevel, *, seconds: float, goal: LatencyGoal, seed: int
) -> SweepPoint:
    """Start requests for `seconds`, and wait for all of them. A new cache salt gives each run a cold prefix cache."""
    conversations, began = traffic.conversations(random.Random(seed)), time.perf_counter()
    make = partial(_Client, target=target, model=model, traffic=traffic, salt=secrets.token_hex(8))
    clients = [make(deadline=began + seconds) for _ in range(level.concurrency or 1)]
    try:
        if level.rate is None:
            await _closed_loop(clients, make(deadline=math.inf), conversations, seconds)
        else:
            await _open_loop(
                clients[0], conversations, max(1, round(level.rate * seconds)), seconds, random.Random(seed)
            )
    except* BenchError as failures:
        raise failures.exceptions[0] from None
    return _summarize(clients, level, time.perf_counter() - began, goal)


async def _closed_loop(
    clients: list[_Client], uncounted: _Client, conversations: Iterator[Conversation], seconds: float
) -> None:
    """Run the clients. An uncounted client replaces each one that finishes, so the last requests see the full load."""
    async with asyncio.TaskGroup() as group:
        delays = [_RAMP * seconds * index / len(clients) for index in range(len(clients))]
        counted = [
            group.create_task(client.repeat(conversations, delay))
            for client, delay in zip(clients, delays, strict=True)
        ]
        uncounted_tasks = []
        for done in asyncio.as_completed(counted):
            await done
            uncounted_tasks.append(group.create_task(uncounted.repeat(conversations)))
        for task in uncounted_tasks:
            task.cancel()


async def _open_loop(
    client: _Client, conversations: Iterator[Conversation], count: int, seconds: float, rng: random.Random
) -> None:
    """Start exactly `count` conversations at uniformly random times: a Poisson process with exactly that rate."""
    began, tasks = time.perf_counter(), set[asyncio.Task[bool]]()
    async with asyncio.TaskGroup() as group:
        for scheduled in sorted(began + rng.uniform(0, seconds) for _ in range(count)):
            await asyncio.sleep(scheduled - time.perf_counter())
            if len(tasks) >= MAX_IN_FLIGHT:
                client.errors.append(f"more than {MAX_IN_FLIGHT:,} requests were in flight")
                continue
            tasks.add(task := group.create_task(client.send_conversation(next(conversations), scheduled)))
            task.add_done_callback(tasks.discard)
    # Even a server that keeps up needs one request's latency after the last arrival, so that time is not counted.
    # Requests that outlast the arrivals never reach a steady state, so at most `seconds` is left out.
    quickest = min((result.arrivals[-1][0] - result.sent for result in client.results), default=0)
    client.seconds = max(seconds, time.perf_counter() - began - min(quickest, seconds))


def _summarize(clients: list[_Client], level: LoadLevel, seconds: float, goal: LatencyGoal) -> SweepPoint:
    """Throughput is the sum of the clients' own rates, because each client ran for a different time."""
    results, task = [result for client in clients for result in client.results], clients[0].traffic.task
    request_rates = [1 / client.seconds for client in clients for _ in client.results]
    errors = [error for client in clients for error in client.errors]
    ttfts, gaps = [result.arrivals[0][0] - result.sent for result in results], list(map(inter_token_latencies, results))
    tokens = [result.completion_tokens if task == GENERATE else result.prompt_tokens for result in results]
    rates = [count * request_rate for count, request_rate in zip(tokens, request_rates, strict=True)]
    within = [
        goal.latency_ratio(first, float(np.percentile(its_gaps or [0], 95))) <= 1
        for first, its_gaps in zip(ttfts, gaps, strict=True)
    ]
    every_gap = list(itertools.chain.from_iterable(gaps))
    cached = [result.cached_tokens for result in results if result.cached_tokens is not None]
    return SweepPoint(
        target=clients[0].target.name,
        level=level,
        seconds=seconds,
        requests=len(results),
        refusals=sum(client.refusals for client in clients),
        errors=len(errors),
        first_error="".join(errors[:1]),
        requests_per_second=sum(request_rates),
        tokens_per_second=sum(rates),
        tokens_per_second_within_goal=sum(itertools.compress(rates, within)),
        first_token_seconds=Percentiles.of(ttfts),
        inter_token_seconds=Percentiles.of(every_gap),
        total_seconds=Percentiles.of([result.arrivals[-1][0] - result.sent for result in results]),
        hit_rate=sum(cached) / max(1, sum(result.prompt_tokens for result in results)) if cached else None,
        first_token_quantiles=np.percentile(ttfts, QUANTILES).tolist() if ttfts else [],
        inter_token_quantiles=np.percentile(every_gap, QUANTILES).tolist() if every_gap else [],
        prompt_tokens=TokenCounts.of([result.prompt_tokens for result in results]),
        output_tokens=TokenCounts.of([result.completion_tokens for result in results]),
    )
