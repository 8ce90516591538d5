"""Runs a router or a worker in this process, until it has drained or fails."""

import asyncio
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from trunkline.processes import ranks
from trunkline.processes.config import ProcessConfig
from trunkline.processes.lifecycle import ServerContext, until_first
from trunkline_protos.transport.endpoint import Endpoint, ListenConfig
from trunkline_protos.wire import is_loopback
from trunkline_router.config import RouterConfig
from trunkline_worker.config import RANK_BEAT_SECONDS, EngineConfig, ServiceConfig, StartupError, WorkerConfig

if TYPE_CHECKING:
    from trunkline.processes.routers.group import RouterGroup
    from trunkline_protos.transport.shared_ports import SharedPorts
    from trunkline_router.server import Router
    from trunkline_worker.server import Worker
    from trunkline_worker.startup.loaded import Models
    from trunkline_worker.startup.rank import Connect

logger = logging.getLogger(__name__)

_DRAIN_NOTICE_SECONDS = 2.4 * RANK_BEAT_SECONDS  # It takes two heartbeats for every rank to learn of a drain.


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What `trunkline serve` sends to a worker process that it starts."""

    name: str  # The worker's name in the log.
    config: WorkerConfig
    process: ProcessConfig
    service: ServiceConfig


def listen_config(process: ProcessConfig) -> ListenConfig:
    return ListenConfig(
        host=process.host,
        grpc_port=process.grpc_port,
        http_port=process.port,
        grpc_tls=process.grpc_tls,
        http_tls=process.http_tls,
    )


def log_addresses(endpoint: "Endpoint | SharedPorts", host: str, is_authenticated: bool) -> None:
    logger.info("Listening: gRPC on %s, HTTP on %s", endpoint.grpc_address, endpoint.http_address)
    if not is_authenticated and not is_loopback(host):
        logger.warning("Anyone who can reach %s can use the model: see the security flags in --help", host)


async def drain_on_sigterm(role: "Router | RouterGroup | Worker", terminating: asyncio.Event, seconds: float) -> None:
    await terminating.wait()
    logger.info("Draining for up to %g s", seconds)
    await role.drain(seconds)


def new_router(
    config: RouterConfig, process: ProcessConfig, num_processes: int, context: ServerContext
) -> "Router | RouterGroup":
    """Builds a router in this process, or a group of router processes."""
    from trunkline.processes.routers.group import RouterGroup
    from trunkline_router.server import Router, tune_memory

    if num_processes > 1:
        return RouterGroup(config, process, num_processes)
    tune_memory()
    return Router(config, context.tracer)


async def run_router(
    config: RouterConfig, process: ProcessConfig, num_processes: int, workers: list[str], context: ServerContext
) -> None:
    router = new_router(config, process, num_processes, context)
    async with router.running(listen_config(process)):
        log_addresses(router.endpoint, process.host, is_authenticated=bool(config.accounts))
        for address in dict.fromkeys(workers):
            router.add_worker(address)
        await drain_on_sigterm(router, context.terminating, process.drain_seconds)


async def run_worker(
    config: WorkerConfig,
    process: ProcessConfig,
    service: ServiceConfig,
    context: ServerContext,
    *,
    on_loaded: Callable[[str], None] = lambda address: None,
    node: ranks.Node | None = None,
) -> None:
    from trunkline_worker.server import Worker

    plan = partial(_plan_ranks, config, node or ranks.Node(num_ranks=config.engine.num_ranks), process, context)
    worker = Worker(partial(_load, config, plan), service, context.tracer)

    async def work() -> None:
        await worker.wait_loaded()
        on_loaded(worker.endpoint.grpc_address)
        await worker.wait_failed()

    async with worker.running(listen_config(process)):
        tls = process.grpc_tls
        log_addresses(worker.endpoint, process.host, is_authenticated=bool(service.secret or (tls and tls.ca)))
        await until_first(work(), drain_on_sigterm(worker, context.terminating, process.drain_seconds))
        if config.engine.num_ranks > 1:
            await asyncio.sleep(_DRAIN_NOTICE_SECONDS)


async def run_follower(config: WorkerConfig, process: ProcessConfig, node: ranks.Node, context: ServerContext) -> None:
    """Runs the first rank on a node other than node 0. It serves only health probes, and exits when rank 0 does."""

    def follow() -> None:
        own, connect = _plan_ranks(config, node, process, context)
        ranks.follow(own, connect)

    endpoint = Endpoint(["trunkline.v1.WorkerService"], CollectorRegistry(), [])
    if node.local_rank is None:  # Under torchrun, all of a machine's ranks would try to bind the same ports.
        await endpoint.start(listen_config(process))
        await endpoint.set_ready(True)  # Otherwise a rolling update would never reach node 0.
        logger.info("Health probes are on %s. Routers should connect to node 0", endpoint.http_address)
    await until_first(asyncio.to_thread(follow), _wait_out_drain(context.terminating, process.drain_seconds))


async def _wait_out_drain(terminating: asyncio.Event, seconds: float) -> None:
    await terminating.wait()
    await asyncio.sleep(seconds + 3 * _DRAIN_NOTICE_SECONDS)


def _plan_ranks(
    config: WorkerConfig, node: ranks.Node, process: ProcessConfig, context: ServerContext
) -> tuple[EngineConfig, "Connect"]:
    from trunkline_worker.oneshot.loading.kinds import ModelKind, find_kind

    engine = config.engine_for(config.models[0]) if len(config.models) == 1 and not config.repositories else None
    if engine is None or find_kind(engine.model, engine.hub) is not ModelKind.LANGUAGE:
        raise StartupError(
            "with tensor or pipeline parallelism, a worker runs one language model and no one-shot models"
        )
    configs = ranks.rank_configs(engine, node)
    monitor = ranks.RankMonitor(context.terminating.is_set)
    return configs[node.local_rank or 0], partial(ranks.connect, configs, node, process.log_format, monitor)


def _load(config: WorkerConfig, plan_ranks: Callable[[], tuple[EngineConfig, "Connect"]]) -> "Models":
    # Imported here, on the loading thread, so that health probes are answered while torch is being imported.
    gc.disable()  # Imports make many objects and no garbage, so collections would only slow them.
    from trunkline_worker.startup.models import load_models

    gc.freeze()
    gc.enable()
    engine, connect = plan_ranks() if config.engine.num_ranks > 1 else (config.engine, None)
    models = load_models(replace(config, engine=engine), connect)
    gc.collect()
    gc.freeze()  # Otherwise each full collection would walk all of torch and Numba in the middle of a step.
    return models
