"""Runs one workload against one server, with a fixed number of requests in flight."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise

from trunkline_loadtest.bench.synthetic.workloads import Workload
from trunkline_loadtest.client.targets import RequestResult, RequestSpec, Target
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.percentiles import Percentiles


@dataclass(frozen=True, kw_only=True)
class Run:
    seconds: float
    tokens_per_second: float
    first_token_seconds: Percentiles | None
    inter_token_seconds: Percentiles | None
    hit_rate: float | None  # The prefix cache hit rate, or None when the server does not report it.


async def drive(
    target: Target, model: str, workload: Workload, prompts: list[list[int]], adapters: Sequence[str] = ()
) -> Run:
    """With `adapters`, the requests name those in turn in place of the model."""
    remaining = zip(prompts, cycle(adapters or [model]), strict=False)
    results: list[RequestResult] = []

    async def client() -> None:
        for prompt, name in remaining:
            result = await target.send(
                name,
                RequestSpec(
                    prompt=prompt,
                    max_tokens=workload.output_tokens,
                    ignore_eos=not workload.json_schema,
                    json_schema=workload.json_schema,
                ),
            )
            if result.completion_tokens != workload.output_tokens or not result.arrivals:
                raise BenchError(
                    f"{target.name} reported {result.completion_tokens} of {workload.output_tokens} tokens; "
                    "it must support ignore_eos and stream_options.include_usage"
                )
            results.append(result)

    started = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(workload.concurrency):
                group.create_task(client())
    except* BenchError as failures:
        raise failures.exceptions[0] from None
    return summarize(results, time.perf_counter() - started)


def inter_token_latencies(result: RequestResult) -> list[float]:
    """Return a latency for each token after the first message. Tokens that arrive together split their wait evenly."""
    return [(end - start) / count for (start, _), (end, count) in pairwise(result.arrivals) for _ in range(count)]


def summarize(results: list[RequestResult], seconds: float) -> Run:
    gaps = [gap for result in results for gap in inter_token_latencies(result)]
    cached = [result.cached_tokens for result in results if result.cached_tokens is not None]
    return Run(
        seconds=seconds,
        tokens_per_second=sum(result.completion_tokens for result in results) / seconds,
        first_token_seconds=Percentiles.of([result.arrivals[0][0] - result.sent for result in results]),
        inter_token_seconds=Percentiles.of(gaps),
        hit_rate=sum(cached) / max(1, sum(result.prompt_tokens for result in results)) if cached else None,
    )
