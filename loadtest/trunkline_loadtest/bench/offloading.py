"""What KV offloading gains and costs. It starts a worker and a router for each tier, and a pair with none."""

import asyncio
import contextlib
import os
import random
import statistics
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from trunkline_loadtest.bench.driver import drive
from trunkline_loadtest.bench.processes import (
    START_SECONDS,
    LocalServers,
    Program,
    ServerProcess,
    local_servers,
    wait_until,
    wait_until_serving,
)
from trunkline_loadtest.bench.synthetic.workloads import WORKLOADS, Workload
from trunkline_loadtest.client.targets import GrpcTarget
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.figures import Figure
from trunkline_loadtest.reporting.tables import align
from trunkline_protos.transport.channels import Credentials

_CACHE_TOKENS = 4096
_RAG = replace(WORKLOADS["rag"], num_prefixes=4 * _CACHE_TOKENS // WORKLOADS["rag"].prefix_tokens)
# Short rounds, so that a noisy machine disturbs all servers alike. Prefill is what fills pages fastest.
_NO_REUSE = Workload(name="no-reuse", num_requests=4, concurrency=4, own_tokens=128, output_tokens=16)
_RESTART = replace(WORKLOADS["long"], name="restart", output_tokens=1)
_WARM_UP = Workload(name="warm-up", num_requests=1, concurrency=1, own_tokens=15, output_tokens=1)
_PAIRS_PER_ROUND = 8
_TRAILING_SECONDS = 0.05  # The last step's pages are copied after its tokens have been sent.


@dataclass(frozen=True, kw_only=True)
class OffloadingConfig:
    model: str
    checks: Sequence[str]
    tiers: Sequence[str]
    repeat: int
    seed: int
    host_gib: float
    folder: Path  # Empty, and on the disk to measure.
    threads: int | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The seconds of each round, with one tier and with none."""

    check: str
    tier: str
    measure: str
    without_tier: list[float]
    with_tier: list[float]

    @property
    def ratios(self) -> list[float]:
        return [own / max(1e-9, other) for own, other in zip(self.with_tier, self.without_tier, strict=True)]


@dataclass(frozen=True, kw_only=True)
class _Server:
    worker: ServerProcess
    router: ServerProcess
    target: GrpcTarget
    vocab_size: int

    async def time(self, workload: Workload, prompts: list[list[int]]) -> tuple[float, float]:
        """Return the run's seconds, and the CPU seconds of the worker and the router, with the copies that follow."""
        before = self._cpu_seconds()
        run = await drive(self.target, "", workload, prompts)
        await asyncio.sleep(_TRAILING_SECONDS)
        return run.seconds, self._cpu_seconds() - before

    async def has_written_all(self) -> bool:
        samples = {(name, tier): value for (name, _, tier), value in (await self.worker.metrics()).items()}
        stored, dropped = "kv_offload_stored_bytes_total", "kv_offload_dropped_bytes_total"
        return bool(samples) and samples[stored, "disk"] + samples[dropped, "disk"] >= samples[stored, "host"]

    def _cpu_seconds(self) -> float:
        return sum(sum(psutil.Process(each.process.pid).cpu_times()[:2]) for each in (self.worker, self.router))


class _Bench:
    def __init__(self, config: OffloadingConfig, program: Program, progress: Callable[[str], None]) -> None:
        self._config, self._program, self._progress = config, program, progress
        self._rng = random.Random(config.seed)

    async def rag(self) -> list[Comparison]:
        """The time is taken once every document has been seen, as on a server that has been running."""
        config, count = self._config, _RAG.num_requests
        async with self._serving(["none", *config.tiers], _CACHE_TOKENS) as servers:
            prompts = replace(_RAG, num_requests=count * config.repeat).prompts(servers["none"].vocab_size, self._rng)
            documents = list(map(list, dict.fromkeys(tuple(each[: _RAG.prefix_tokens]) for each in prompts)))
            self._rng.shuffle(documents)
            for tier, server in servers.items():
                self._progress(f"Reading the documents ({tier})")
                # Without a tier, only those that the KV cache holds would remain.
                await server.time(_WARM_UP, documents[-len(documents) // 4 :] if tier == "none" else documents)
            rounds = [prompts[start : start + count] for start in range(0, len(prompts), count)]
            times = await self._interleave(servers, _RAG, rounds)
        return _compare("rag", "time", times, 0)

    async def no_reuse(self) -> list[Comparison]:
        async with self._serving(["none", *self._config.tiers], _CACHE_TOKENS) as servers:
            count, vocab_size = 1 + _PAIRS_PER_ROUND * self._config.repeat, servers["none"].vocab_size
            rounds = [_NO_REUSE.prompts(vocab_size, self._rng) for _ in range(count)]
            await self._interleave(servers, _NO_REUSE, rounds[:1])
            times = await self._interleave(servers, _NO_REUSE, rounds[1:])
        return _compare("no-reuse", "CPU time", times, 1) + _compare("no-reuse", "time", times, 0)

    async def restart(self) -> list[Comparison]:
        """The worker is killed, and the system's page cache forgets the files, so that the disk itself is read."""
        async with self._serving(["disk"], 2 * _RESTART.own_tokens, has_small_buffer=False) as servers:
            server = servers["disk"]
            rounds = [_RESTART.prompts(server.vocab_size, self._rng) for _ in range(self._config.repeat)]
            cold = await self._interleave(servers, _RESTART, rounds)
            self._progress("Killing the worker, and starting it again")
            await wait_until(server.has_written_all, "the disk", START_SECONDS)
            server.worker.kill()
            _drop_from_page_cache(self._config.folder)
            server.worker.start()
            await wait_until(server.worker.metrics, "the worker to start", START_SECONDS)
            await self._warm_up(server)
            warm = await self._interleave(servers, _RESTART, rounds)
        return _compare("restart", "first token", {"none": cold["disk"], "disk": warm["disk"]}, 0)

    async def _interleave(
        self, servers: dict[str, _Server], workload: Workload, rounds: list[list[list[int]]]
    ) -> dict[str, list[tuple[float, float]]]:
        times: dict[str, list[tuple[float, float]]] = {tier: [] for tier in servers}
        self._progress(f"Running {workload.name}")
        for index, prompts in enumerate(rounds):
            for tier in reversed(servers) if index % 2 else servers:
                times[tier].append(await servers[tier].time(workload, prompts))
        return times

    @contextlib.asynccontextmanager
    async def _serving(
        self, tiers: Sequence[str], cache_tokens: int, *, has_small_buffer: bool = True
    ) -> AsyncIterator[dict[str, _Server]]:
        config = self._config
        flags = {
            "none": [],
            "host": [f"--kv-offloading-size={config.host_gib}"],
            # With the default buffer, many of a small model's hits would not come from the disk.
            "disk": [f"--kv-offloading-dir={config.folder}"]
            + [f"--kv-offloading-size={config.host_gib / 8}"] * has_small_buffer,
        }
        common = [f"--kv-cache-tokens={cache_tokens}"] + [f"--threads={config.threads}"] * bool(config.threads)
        self._progress(f"Starting a server for each of: {', '.join(tiers)}")
        async with local_servers(self._program, ["bench"]) as local, contextlib.AsyncExitStack() as stack:
            workers = [local.start_worker([config.model], *common, *flags[tier]) for tier in tiers]
            routers = [local.start_router([worker], f"--max-queue-seconds={START_SECONDS}") for worker in workers]
            servers = [await _connect(local, *pair, stack) for pair in zip(workers, routers, strict=True)]
            for server in servers:
                await self._warm_up(server)
            yield dict(zip(tiers, servers, strict=True))

    async def _warm_up(self, server: _Server) -> None:
        await wait_until_serving(server.router, server.worker, 1)
        await server.time(_WARM_UP, _WARM_UP.prompts(server.vocab_size, self._rng))


async def measure(config: OffloadingConfig, program: Program, progress: Callable[[str], None]) -> list[Comparison]:
    bench = _Bench(config, program, progress)
    checks = {"rag": bench.rag, "no-reuse": bench.no_reuse, "restart": bench.restart}
    return [comparison for name in config.checks for comparison in await checks[name]()]


def to_text(comparisons: Sequence[Comparison]) -> str:
    def effect(check: str, ratio: float) -> str:
        return f"{ratio - 1:+.1%}" if check == "no-reuse" else f"{1 / ratio:.1f}x as fast"

    titles = "check", "tier", "measure", "without (s)", "with (s)", "median effect", "best and worst round"
    rows: list[tuple[str, ...]] = [titles]
    for each in comparisons:
        middle, best, worst = (effect(each.check, pick(each.ratios)) for pick in (statistics.median, min, max))
        seconds = (f"{statistics.median(values):.3f}" for values in (each.without_tier, each.with_tier))
        rows.append((each.check, each.tier, each.measure, *seconds, middle, f"{best}, {worst}"))
    return "\n".join(align(rows))


def to_figures(comparisons: Sequence[Comparison]) -> list[Figure]:
    return [
        Figure.measured(f"{each.check}, {each.tier}", f"{each.measure} {side} the tier (s)", values)
        for each in comparisons
        for side, values in (("without", each.without_tier), ("with", each.with_tier))
    ]


async def _connect(
    local: LocalServers, worker: ServerProcess, router: ServerProcess, stack: contextlib.AsyncExitStack
) -> _Server:
    await wait_until_serving(router, worker, 1)
    target = GrpcTarget(router.address, Credentials(local.keys["bench"]))
    stack.push_async_callback(target.aclose)
    if not (models := await target.describe_models()):
        raise BenchError("--model must be a language model")
    return _Server(worker=worker, router=router, target=target, vocab_size=models[0].vocab_size)


def _compare(check: str, measure: str, times: dict[str, list[tuple[float, float]]], column: int) -> list[Comparison]:
    seconds = {tier: [each[column] for each in rounds] for tier, rounds in times.items()}
    baseline = seconds.pop("none")
    return [
        Comparison(check=check, tier=tier, measure=measure, without_tier=baseline, with_tier=own)
        for tier, own in seconds.items()
    ]


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
