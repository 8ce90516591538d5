"""Runs the same levels of load against each target in turn."""

import contextlib
import itertools
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from trunkline_loadtest.bench.sweep import power
from trunkline_loadtest.bench.sweep.load import LatencyGoal, LoadLevel, SweepPoint, run_level
from trunkline_loadtest.bench.sweep.setup import Machines, ServerSetup, describe_client, describe_server
from trunkline_loadtest.bench.sweep.traffic import Traffic, TrafficConfig
from trunkline_loadtest.client.http import choose_model
from trunkline_loadtest.client.targets import GENERATE, InvalidRequestError, OverloadedError, Target, connect_target
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials

_EXAMPLES, _EXAMPLE_CHARACTERS = 3, 400
_WARM_UP_TRIES = 20


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    targets: list[str]
    levels: list[LoadLevel]
    traffic: TrafficConfig = field(default_factory=TrafficConfig)
    goal: LatencyGoal = field(default_factory=LatencyGoal)
    seconds: float = 10
    model: str = ""
    task: str | None = None
    seed: int = 0
    credentials: Credentials = field(default_factory=Credentials)


@dataclass(kw_only=True)
class SweepResult:
    """A sweep's results. They are filled in as it runs, so an interrupted sweep can still report its points."""

    goal: LatencyGoal
    seed: int
    price_per_hour: float | None
    model: str = ""
    task: str = ""
    workload: str = ""
    examples: list[str] = field(default_factory=list)
    points: list[SweepPoint] = field(default_factory=list)
    complete: bool = False
    # Reports of release 0.1.0 lack the rest.
    date: str | None = None
    seconds_a_level: float | None = None
    client: Machines | None = None
    servers: list[ServerSetup] = field(default_factory=list)


async def warm_up(target: Target, model: str, traffic: Traffic, seed: int) -> None:
    """Send one short request, so that a server that cannot serve this traffic fails before anything is measured."""
    for request, *_ in itertools.islice(traffic.conversations(random.Random(-1 - seed)), _WARM_UP_TRIES):
        try:
            with contextlib.suppress(OverloadedError):
                await target.send(model, replace(request, max_tokens=min(request.max_tokens, 4)))
            return
        except InvalidRequestError as error:
            if not traffic.skip_rejected(request, 0, str(error)):
                raise
    raise BenchError(f"{target.name} rejected all {_WARM_UP_TRIES} rows that were tried")


async def sweep(config: SweepConfig, result: SweepResult, progress: Callable[[str], None]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        models = {}
        for address in dict.fromkeys(config.targets):
            target = await connect_target(address, config.credentials)
            stack.push_async_callback(target.aclose)
            models[target] = choose_model(target.name, await target.models(), config.model)
        result.model = next(iter(models.values())).name
        result.task = config.task or next((model.task for model in models.values() if model.task), GENERATE)
        if config.goal.inter_token and result.task != GENERATE:
            raise BenchError("--itl-p95 applies only to text generation models")
        traffic = Traffic(config.traffic, result.task, progress)
        result.workload = traffic.name
        result.examples = [text[:_EXAMPLE_CHARACTERS] for text in traffic.examples(_EXAMPLES)]
        result.date, result.seconds_a_level = datetime.now(UTC).isoformat(timespec="seconds"), config.seconds
        result.client = describe_client()
        for target, model in models.items():
            await warm_up(target, model.name, traffic, config.seed)
            result.servers.append(await describe_server(target, _without_login(target.name), model.name))
        for index, level in enumerate(config.levels):
            for target, model in models.items():
                before, began = await power.read_joules(target), time.perf_counter()
                seed = config.seed * len(config.levels) + index + 1
                point = await run_level(
                    target, model.name, traffic, level, seconds=config.seconds, goal=config.goal, seed=seed
                )
                after = await power.read_joules(target)
                point = replace(
                    point,
                    target=_without_login(point.target),
                    first_error=_without_keys(point.first_error, config.credentials),
                    watts=power.watts(before, after, time.perf_counter() - began),
                )
                result.points.append(point)
                progress(
                    f"{index + 1}/{len(config.levels)} {level}, {point.target}: {point.tokens_per_second:.1f} tokens/s"
                )
    result.complete = True


def _without_login(text: str) -> str:
    """Remove the user and password from every URL."""
    return re.sub(r"://[^/\s]*@", "://", text)


def _without_keys(error: str, credentials: Credentials) -> str:
    """Some servers quote the API key in an error."""
    return _without_login(error.replace(credentials.secret, "***") if credentials.secret else error)
