"""Validates the simulator by sending the same traffic to a real fleet on this CPU and to a simulation of it."""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import uvloop

from trunkline_loadtest.bench.baselines.ceilings import measure_ceilings
from trunkline_loadtest.bench.baselines.roofline import ModelSize, Roofline
from trunkline_loadtest.bench.throughput import read_shape
from trunkline_loadtest.client.addresses import resolve
from trunkline_loadtest.client.targets import GrpcTarget, RequestResult, RequestSpec
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.figures import Figure
from trunkline_loadtest.simulator.simulation import FleetConfig
from trunkline_loadtest.simulator.traffic import SimulatedTraffic, closed_loop
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.v1.inference_pb2 import Model
from trunkline_protos.wire import is_loopback
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig

_TRAFFIC = {
    "shared-prefixes": SimulatedTraffic(question_tokens=64, output_tokens=32, num_prefixes=12, prefix_tokens=512),
    "no-sharing": SimulatedTraffic(question_tokens=64, output_tokens=32),
}
_NUM_CLIENTS, _NUM_REQUESTS = 12, 150
_CPU_DEFAULTS = SchedulerConfig(max_num_seqs=64, max_num_batched_tokens=512)


def compare_with_real_fleet(
    address: str, credentials: Credentials, cache_dir: Path, progress: Callable[[str], None]
) -> list[Figure]:
    return uvloop.run(_compare(address, credentials, cache_dir, progress))


async def _compare(
    address: str, credentials: Credentials, cache_dir: Path, progress: Callable[[str], None]
) -> list[Figure]:
    figures = []
    server = await resolve(address, credentials)
    async with contextlib.aclosing(GrpcTarget(server.grpc_address(), server.credentials)) as target:
        models = await target.describe_models()
        if len(models) != 1 or not is_loopback(target.host) or any(w.device != "cpu" for w in models[0].workers):
            raise BenchError(f"{address} must serve one model on this machine's CPU")
        fleet = _simulated_fleet(models[0], cache_dir)
        for scenario, traffic in _TRAFFIC.items():
            progress(scenario)
            seed = secrets.randbits(31)  # New prompts, so that the real prefix caches start cold too.
            speed, hit_rate = await _drive(target, models[0], traffic, seed)
            simulated = closed_loop(fleet, traffic, _NUM_CLIENTS, _NUM_REQUESTS, seed)
            figures += [
                Figure(scenario=scenario, name="tokens a second", simulated=False, values=[speed]),
                Figure(scenario=scenario, name="tokens a second", simulated=True, values=[simulated.tokens_per_second]),
                Figure(scenario=scenario, name="hit rate", simulated=False, values=[hit_rate]),
                Figure(scenario=scenario, name="hit rate", simulated=True, values=[simulated.hit_rate]),
            ]
    return figures


def _simulated_fleet(model: Model, cache_dir: Path) -> FleetConfig:
    size = ModelSize.of(read_shape(model.name))
    ceilings = {threads: measure_ceilings(threads, cache_dir) for threads in {w.threads for w in model.workers}}
    rooflines = tuple(Roofline(size, ceilings[worker.threads]) for worker in model.workers)
    return FleetConfig(
        rooflines=rooflines,
        kv_tokens=min(w.kv_cache_tokens for w in model.workers),
        limits=_CPU_DEFAULTS,
        event_delay=0.001,
    )


async def _drive(target: GrpcTarget, model: Model, traffic: SimulatedTraffic, seed: int) -> tuple[float, float]:
    """Return tokens per second and the cache hit rate, over the same part of the run that `closed_loop` measures."""
    ended: list[tuple[float, RequestResult]] = []

    async def client(prompts: Iterator[list[int]]) -> None:
        while len(ended) < _NUM_REQUESTS:
            prompt = [token % model.vocab_size for token in next(prompts)]
            result = await target.send(model.name, RequestSpec(prompt=prompt, max_tokens=traffic.output_tokens))
            ended.append((time.perf_counter(), result))

    new_client = traffic.conversations(random.Random(seed))
    await asyncio.gather(*(client(new_client()) for _ in range(_NUM_CLIENTS)))
    start, end = ended[_NUM_REQUESTS // 3 - 1][0], ended[_NUM_REQUESTS - 1][0]
    tokens = sum(count for _, result in ended for moment, count in result.arrivals if start < moment <= end)
    measured = [result for _, result in ended[_NUM_REQUESTS // 3 : _NUM_REQUESTS]]
    cached = sum(result.cached_tokens or 0 for result in measured)
    return tokens / (end - start), cached / sum(result.prompt_tokens for result in measured)
