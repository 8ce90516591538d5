"""Runs the isolation benchmark's two passes on a server of its own.

The first pass sends each shape to an idle server, and measures CPU and memory. The second sends it beside another
tenant's stream, and measures delays. One pass could not tell the shape's cost from the stream's, which varies with it.
"""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from trunkline_loadtest.bench.isolation.images import add_tower
from trunkline_loadtest.bench.isolation.meter import Meter
from trunkline_loadtest.bench.isolation.models import CONTEXT_TOKENS, write_stand_in
from trunkline_loadtest.bench.isolation.neighbor import neighbor
from trunkline_loadtest.bench.isolation.report import Measurement, describe
from trunkline_loadtest.bench.isolation.requests import Target
from trunkline_loadtest.bench.isolation.shapes import MAX_CONNECTIONS, WARM_UPS, Shape
from trunkline_loadtest.bench.isolation.traffic import TIMED_OUT, Statuses, Traffic
from trunkline_loadtest.bench.processes import LocalServers, Program, ServerProcess, local_servers, wait_until_serving
from trunkline_loadtest.errors import BenchError

_COSTLY, _STEADY = "costly", "steady"
_CRASHED = "server exited"
_TIMEOUT_SECONDS = 120.0
_SAMPLE_SECONDS = 0.05
_QUIET_CPU_SECONDS = 0.015  # One clock tick, which an idle server's heartbeats can take.
_MAX_KEPT_BYTES = 40_000_000
# The batch size is fixed, because a model without layers would be measured to take batches that no real one does.
_ONE_SHOT_FLAGS = ("--max-batch-size=16",)
_WORKER_FLAGS = ("--threads=1", f"--kv-cache-tokens={CONTEXT_TOKENS}")


class _Server:
    """A router and one worker that holds every model, as `trunkline serve` arranges them."""

    def __init__(self, servers: LocalServers, models: Mapping[str, str]) -> None:
        self.keys, self._models = servers.keys, models
        flags = _WORKER_FLAGS + _ONE_SHOT_FLAGS * (len(models) > 1)
        self.worker = servers.start_worker(list(models.values()), *flags)
        self.router = servers.start_router([self.worker], f"--max-connections={MAX_CONNECTIONS}")
        self.meters: dict[ServerProcess, Meter] = {}
        self._is_stuck = False
        self._num_sent = 0

    def target(self) -> Target:
        self._num_sent += 1
        return Target(self._models, self._num_sent)

    async def prepare(self, *, for_memory: bool) -> None:
        """Restarts a process that has exited or is stuck, or whose kept memory would blur a measurement."""
        for server, meter in list(self.meters.items()):
            is_bloated = for_memory and meter.kept_bytes() > _MAX_KEPT_BYTES
            if is_bloated or self._is_stuck or server.process.poll() is not None:
                server.kill()
                server.start()
                del self.meters[server]
        self._is_stuck = False
        if new := [server for server in (self.worker, self.router) if server not in self.meters]:
            while self.worker in new and await self.worker.total("kv_cache_usage_perc") is None:
                await asyncio.sleep(_SAMPLE_SECONDS)  # Until then, the router may still list the old worker.
            await wait_until_serving(self.router, self.worker, len(self._models))
            for task in self._models:  # What a server loads on first use is not the cost of any shape.
                statuses = await WARM_UPS[task](self.target()).send(self.router, self.keys[_COSTLY])
                if "200" not in statuses:
                    raise BenchError(f"an ordinary {task} request got {describe(statuses)}")
            self.meters |= {server: Meter(server.process.pid) for server in new}

    def cpu_seconds(self) -> float:
        return sum(meter.cpu_seconds() for meter in self.meters.values())

    async def send(self, traffic: Traffic, *, until_quiet: bool) -> Statuses:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                statuses = await traffic.send(self.router, self.keys[_COSTLY])
                if until_quiet:
                    await self.wait_until_quiet()
        except TimeoutError:
            statuses, self._is_stuck = Counter([TIMED_OUT]), True
        except ConnectionError:
            statuses, self._is_stuck = Counter([_CRASHED]), True
        has_crashed = any(server.process.poll() is not None for server in self.meters)
        return Counter([_CRASHED]) if has_crashed else statuses

    async def wait_until_quiet(self) -> None:
        """So that work which goes on after its client has left is counted too."""
        while True:
            before = self.cpu_seconds()
            await asyncio.sleep(2 * _SAMPLE_SECONDS)
            is_runnable = any(meter.is_runnable() for meter in self.meters.values())
            if not is_runnable and self.cpu_seconds() - before < _QUIET_CPU_SECONDS:
                return


async def measure(
    *,
    shapes: Sequence[Shape],
    models: Mapping[str, str],
    program: Program,
    measurements: list[Measurement],
    progress: Callable[[str], None],
) -> None:
    """Adds to `measurements` as it goes, so that an interrupted run still has some."""
    if sys.platform != "linux":
        raise BenchError("this benchmark reads peak memory from /proc, so it needs Linux")
    tasks = {"generate", *(shape.task for shape in shapes)}
    async with local_servers(program, (_COSTLY, _STEADY)) as servers:
        folders = {task: str(write_stand_in(task, models[task], servers.folder / task)) for task in sorted(tasks)}
        if any(shape.has_images for shape in shapes):
            add_tower(servers.folder / "generate")
        progress("Starting a router and a worker")
        server = _Server(servers, folders)
        for shape in shapes:
            for level, size in shape.sizes().items():
                measurements.append(each := await _measure_alone(server, shape, level, size))
                costs = f"{each.cpu_seconds:.2f} CPU seconds, {each.added_mb:.0f} MB"
                progress(f"{each.label}: {describe(each.statuses)}, {costs}")
        for each in measurements:
            await server.prepare(for_memory=False)
            traffic = each.shape.build(server.target(), each.level)
            async with neighbor(server.router.http_port, server.keys[_STEADY]) as delays:
                each.statuses_beside = await server.send(traffic, until_quiet=False)
                await asyncio.sleep(2 * _SAMPLE_SECONDS)  # Cleaning up after a client can stall the stream too.
            each.delays = delays
            gap = f"longest gap {delays.longest_gap_seconds:.2f} s"
            progress(f"{each.label}, beside a stream: {describe(each.statuses_beside)}, {gap}")


async def _measure_alone(server: _Server, shape: Shape, level: str, size: int) -> Measurement:
    await server.prepare(for_memory=True)
    traffic, meters = shape.build(server.target(), level), list(server.meters.values())
    for meter in meters:
        meter.reset_peak()
    before = server.cpu_seconds()
    sending = asyncio.create_task(server.send(traffic, until_quiet=True))
    try:
        while not sending.done():
            await asyncio.wait([sending], timeout=_SAMPLE_SECONDS)
            for meter in meters:
                meter.sample_peak()
    finally:
        sending.cancel()
    return Measurement(
        shape=shape,
        level=level,
        size=size,
        statuses=sending.result(),
        cpu_seconds=max(0.0, server.cpu_seconds() - before),
        added_mb=sum(meter.added_peak_bytes for meter in meters) / 1e6,
    )
