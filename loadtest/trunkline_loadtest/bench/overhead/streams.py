"""Measures what a streamed token costs a real router process, on each front."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import psutil

from trunkline_loadtest.bench.overhead.clients import FRONTS, GRPC, Client, connect
from trunkline_loadtest.bench.overhead.fake_worker import Steps, script
from trunkline_loadtest.bench.overhead.servers import Server, run_bare, run_router, run_worker, server_process
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.figures import Figure
from trunkline_protos.transport.limits import raise_file_limit

_ROUND_SECONDS = 300
_CHECKED_STREAMS = 16  # How many of a round's streams have their text compared with the tokenizer's.


@dataclass(frozen=True)
class StreamLoad:
    num_streams: int
    num_tokens: int
    num_rounds: int


@dataclass(frozen=True, kw_only=True)
class _Round:
    tokens_per_cpu_second: float  # The CPU time includes admitting and ending the requests.
    tokens_per_message: float
    tokens_per_second: float  # From the first step until the last stream has ended. Only a paced round has it.
    megabytes: float  # The server's memory with all streams open. Only a round that is not paced has it.


async def _run_round(
    client: Client, server: Server, worker: Server | None, load: StreamLoad, rate: int | None = None
) -> _Round:
    """Stream through the server. The worker generates `rate` tokens a second, whether or not the router keeps up.

    Without a rate, each step waits until every client has the one before, so each token is a message of its own.
    """
    num_tokens, num_messages, memory = load.num_streams * load.num_tokens, 0, 0

    def on_messages(count: int) -> None:
        nonlocal num_messages, memory
        num_messages += count
        if worker and not rate and count and num_messages % load.num_streams == 0 and num_messages < num_tokens:
            if num_messages == num_tokens - load.num_streams:
                memory = server.process.memory_info().rss
            worker.pipe.send(Steps(num_streams=load.num_streams))

    before = server.cpu_seconds()
    if worker:
        count, seconds_apart = (load.num_tokens, load.num_streams / rate) if rate else (1, 0.0)
        worker.pipe.send(Steps(num_streams=load.num_streams, count=count, seconds_apart=seconds_apart))
    async with asyncio.timeout(_ROUND_SECONDS):
        streams = (client.stream(seed, load.num_tokens, on_messages) for seed in range(load.num_streams))
        received = await asyncio.gather(*streams)
    ended_at, cpu_seconds = time.monotonic(), server.cpu_seconds() - before
    if worker:
        _check_texts(client, received, load)
    return _Round(
        tokens_per_cpu_second=num_tokens / max(0.01, cpu_seconds),
        tokens_per_message=num_tokens / num_messages,
        tokens_per_second=num_tokens / (ended_at - worker.pipe.recv()) if worker and rate else 0.0,
        megabytes=memory / 1e6,
    )


def _check_texts(client: Client, received: Sequence[list[bytes]], load: StreamLoad) -> None:
    tokenizer, token_ids = script()
    for seed in range(0, load.num_streams, max(1, load.num_streams // _CHECKED_STREAMS)):
        if client.text_of(received[seed]) != tokenizer.decode(token_ids[seed : seed + load.num_tokens]):
            raise BenchError(f"stream {seed} did not get the text of the tokens that the worker sent")


async def measure_streams(
    throughput_load: StreamLoad, memory_load: StreamLoad, progress: Callable[[str], None]
) -> list[Figure]:
    """Compare the gRPC front with a bare grpc.aio server, and measure the router's memory with many open streams."""
    async with (
        server_process(run_worker) as worker,
        server_process(run_router, worker.grpc_address) as router,
        server_process(run_bare) as bare,
        connect(GRPC, router) as client,
        connect(GRPC, bare) as bare_client,
    ):
        progress(streams := f"{throughput_load.num_streams} streams")
        ours, theirs = [], []
        for _ in range(throughput_load.num_rounds):
            ours.append((await _run_round(client, router, worker, throughput_load)).tokens_per_cpu_second)
            theirs.append((await _run_round(bare_client, bare, None, throughput_load)).tokens_per_cpu_second)
        progress(many := f"{memory_load.num_streams} streams")
        memory = [
            (await _run_round(client, router, worker, memory_load)).megabytes for _ in range(memory_load.num_rounds)
        ]
    half = len(memory) // 2
    return [
        Figure.measured(streams, "router's messages a CPU second", ours),
        Figure.measured(streams, "bare server's messages a CPU second", theirs),
        Figure.measured(streams, "router's over the bare server's", [a / b for a, b in zip(ours, theirs, strict=True)]),
        Figure.measured(many, "router's MB, earlier rounds", memory[:half]),
        Figure.measured(many, "router's MB, later rounds", memory[half:]),
    ]


async def measure_fronts(
    load: StreamLoad, rates: Sequence[int | None], progress: Callable[[str], None], fronts: Sequence[str] = FRONTS
) -> list[Figure]:
    """Measure each front at each rate of tokens a second. None stands for one token in each message."""
    raise_file_limit()
    figures = []
    async with server_process(run_worker) as worker, server_process(run_router, worker.grpc_address) as router:
        with _own_core(router.process, [worker.process, psutil.Process()]):
            for front in fronts:
                async with connect(front, router) as client:
                    for rate in rates:
                        pace = f"{rate:,} tokens a second" if rate else "one step at a time"
                        progress(scenario := f"{front}, {load.num_streams} streams, {pace}")
                        rounds = [await _run_round(client, router, worker, load, rate) for _ in range(load.num_rounds)]
                        columns = {
                            "tokens a CPU second": [each.tokens_per_cpu_second for each in rounds],
                            "tokens a message": [each.tokens_per_message for each in rounds],
                        }
                        if rate:
                            columns["tokens delivered a second"] = [each.tokens_per_second for each in rounds]
                        figures += [Figure.measured(scenario, name, values) for name, values in columns.items()]
    return figures


@contextlib.contextmanager
def _own_core(router: psutil.Process, others: Sequence[psutil.Process]) -> Iterator[None]:
    """On Linux, confine all the router's threads to one core, and keep the other processes off it."""

    def confine(processes: Sequence[psutil.Process], cores: set[int]) -> None:
        for thread in (thread for process in processes for thread in process.threads()):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)

    if not hasattr(os, "sched_setaffinity") or len(cores := os.sched_getaffinity(0)) < 2:
        yield
        return
    confine([router], {max(cores)})
    confine(others, cores - {max(cores)})
    try:
        yield
    finally:
        confine(others, cores)
