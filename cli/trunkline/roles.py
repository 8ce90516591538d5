"""`trunkline router` and `trunkline worker`."""

import asyncio
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from trunkline.process import Surroundings, until_first
from trunkline_protos.endpoint import Endpoint, ListenConfig
from trunkline_protos.wire import is_loopback
from trunkline_router.config import RouterConfig
from trunkline_worker.config import ServiceConfig, WorkerConfig

if TYPE_CHECKING:
    from trunkline_router.server import Router
    from trunkline_worker.served import Models
    from trunkline_worker.server import Worker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProcessConfig:
    listen: ListenConfig
    drain_seconds: float
    log_format: str


def log_addresses(endpoint: Endpoint, listen: ListenConfig, is_guarded: bool) -> None:
    logger.info("Listening: gRPC on %s, HTTP on %s", endpoint.grpc_address, endpoint.http_address)
    if not is_guarded and not is_loopback(listen.host):
        logger.warning("Anyone who can reach %s can use the model: see the security flags in --help", listen.host)


async def drain_when_told(role: "Router | Worker", terminating: asyncio.Event, seconds: float) -> None:
    await terminating.wait()
    logger.info("Draining for up to %g s", seconds)
    await role.drain(seconds)


async def run_router(config: RouterConfig, process: ProcessConfig, workers: list[str], around: Surroundings) -> None:
    from trunkline_router.server import Router

    router = Router(config, around.tracer)
    async with router.running(process.listen):
        log_addresses(router.endpoint, process.listen, is_guarded=bool(config.accounts))
        for address in dict.fromkeys(workers):
            router.add_worker(address)
        await drain_when_told(router, around.terminating, process.drain_seconds)


async def run_worker(
    config: WorkerConfig,
    process: ProcessConfig,
    service: ServiceConfig,
    around: Surroundings,
    on_loaded: Callable[[str], None] = lambda address: None,
) -> None:
    from trunkline_worker.server import Worker

    worker = Worker(partial(_load, config), service, around.tracer)

    async def work() -> None:
        await worker.wait_loaded()
        on_loaded(worker.endpoint.grpc_address)
        await worker.wait_failed()

    async with worker.running(process.listen):
        tls = process.listen.grpc_tls
        log_addresses(worker.endpoint, process.listen, is_guarded=bool(service.secret or (tls and tls.ca)))
        await until_first(work(), drain_when_told(worker, around.terminating, process.drain_seconds))


def _load(config: WorkerConfig) -> "Models":
    from trunkline_worker.assortment import load_models  # Here, so that probes answer while torch is imported.

    model = load_models(config)
    gc.collect()
    gc.freeze()  # Or each full collection would walk all of torch and Numba in the middle of a step.
    return model
