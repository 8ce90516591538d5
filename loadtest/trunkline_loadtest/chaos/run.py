"""A chaos run from start to end."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence

from trunkline_loadtest.bench.processes import Program, local_servers, wait_until_idle
from trunkline_loadtest.chaos.faults import Faults
from trunkline_loadtest.chaos.fleet import TENANTS, WAIT_SECONDS, Connect, Fleet
from trunkline_loadtest.chaos.load import Expected, Load, find_expected
from trunkline_loadtest.chaos.report import Report, Settings
from trunkline_loadtest.chaos.requests import Draw, draw_requests
from trunkline_loadtest.chaos.variants.base import Setup
from trunkline_loadtest.errors import BenchError

_VARIANTS = 2  # Of each kind of request, for each front.
_TRACEBACK_CHARS = 3000
_SAMPLE_SECONDS = 1.0


async def run_chaos(report: Report, program: Program, connect: Connect, progress: Callable[[str], None]) -> None:
    """Fills in `report` as it goes, so that an interrupted run still has one."""
    settings = report.settings
    async with local_servers(program, TENANTS) as servers, contextlib.AsyncExitStack() as stack:
        progress(f"Starting {settings.workers} workers and 2 routers")
        setup = settings.setup or Setup(model=settings.models["generate"])
        fleet = Fleet(
            servers=servers,
            models=[*settings.models.values(), *setup.more_models],
            num_workers=settings.workers,
            connect=connect,
            stack=stack,
            worker_flags=setup.worker_flags,
        )
        await fleet.wait_until_ready()
        progress("Computing the undisturbed answers")
        try:
            expected = await _prepare(fleet, settings, setup)
            async with _counting(fleet, setup.must_count, report):
                await _disturb(fleet, expected, report, progress)
            for server in (*fleet.routers, *fleet.workers):
                await wait_until_idle(server, WAIT_SECONDS)
        except* BenchError as errors:
            report.fleet_problems += map(str, errors.exceptions)
        for server in servers.started:
            if (start := server.log.find("Traceback")) >= 0:
                report.fleet_problems.append(f"{server.name} logged: {server.log[start : start + _TRACEBACK_CHARS]}")


async def _prepare(fleet: Fleet, settings: Settings, setup: Setup) -> list[Expected]:
    client, model = fleet.grpc[0, TENANTS[0]], settings.models["generate"]
    letter_ids = {letter: (await client.tokenize(letter, model=model))[-1] for letter in "ab"}
    draw = Draw(random.Random(f"{settings.seed} requests"), settings.max_tokens, letter_ids, setup.images)
    requests = draw_requests(draw, settings.models, _VARIANTS)
    generating = [request for request in requests if request.task == "generate"]
    for request, name in zip(generating, itertools.cycle(setup.request_models), strict=False):
        request.arguments["model"] = name
    # Sorted by model, so that few of them wait for a wake.
    return await find_expected(fleet, sorted(requests, key=lambda request: request.arguments.get("model", "")))


@contextlib.asynccontextmanager
async def _counting(fleet: Fleet, counters: Sequence[str], report: Report) -> AsyncIterator[None]:
    """Report each counter that rises on no worker during the block. It samples, because a restart resets counters."""
    unseen = set(counters)

    async def sample() -> None:
        last: dict[tuple[str, str], float | None] = {}
        while unseen:
            for worker, name in itertools.product(fleet.workers, sorted(unseen)):
                before, last[worker.name, name] = last.get((worker.name, name)), None
                with contextlib.suppress(BenchError):  # It has been killed.
                    now = last[worker.name, name] = await worker.total(name)
                    if before is not None and now is not None and now > before:
                        unseen.discard(name)
            await asyncio.sleep(_SAMPLE_SECONDS)

    sampler = asyncio.create_task(sample())
    try:
        yield
    finally:
        sampler.cancel()
    report.fleet_problems += [f"no worker's {name} rose, so the variant was not tested" for name in sorted(unseen)]


async def _disturb(fleet: Fleet, expected: list[Expected], report: Report, progress: Callable[[str], None]) -> None:
    settings, began = report.settings, time.monotonic()

    def clock() -> float:
        return time.monotonic() - began

    load = Load(fleet, expected, report, clock)
    rng = random.Random(f"{settings.seed} faults")
    faults = Faults(fleet=fleet, rng=rng, load_in_full=load.in_full, report=report, clock=clock, progress=progress)
    async with asyncio.TaskGroup() as group:
        group.create_task(load.run(settings.seed))
        await faults.run(settings.seconds, settings.rounds)
        load.stop()
    report.failovers = await fleet.count_failovers()
