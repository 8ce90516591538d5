"""`trunkline router` and `trunkline worker`."""

import asyncio
import gc
import logging
from collections.abc import Callable
from functools import partial

from trunkline_protos.endpoint import Endpoint, ListenConfig
from trunkline_router.config import RouterConfig
from trunkline_worker.config import EngineConfig
from trunkline_worker.loaded import LoadedModel

logger = logging.getLogger(__name__)


def log_addresses(endpoint: Endpoint) -> None:
    logger.info("Listening: gRPC on %s, HTTP on %s", endpoint.grpc_address, endpoint.http_address)


async def run_router(config: RouterConfig, listen: ListenConfig, workers: list[str]) -> None:
    from trunkline_router.server import Router

    router = Router(config)
    async with router.running(listen):
        log_addresses(router.endpoint)
        for address in dict.fromkeys(workers):
            router.add_worker(address)
        await asyncio.Event().wait()


async def run_worker(
    config: EngineConfig, listen: ListenConfig, on_loaded: Callable[[str], None] | None = None
) -> None:
    from trunkline_worker.server import Worker

    worker = Worker(partial(_load, config))
    async with worker.running(listen):
        log_addresses(worker.endpoint)
        await worker.wait_loaded()
        if on_loaded is not None:
            on_loaded(worker.endpoint.grpc_address)
        await worker.wait_failed()


def _load(config: EngineConfig) -> LoadedModel:
    from trunkline_worker.startup import load_model  # Here, so that probes answer while torch is imported.

    model = load_model(config)
    gc.collect()
    gc.freeze()  # Or each full collection would walk all of torch and Numba in the middle of a step.
    return model
