"""Runs `trunkline serve`: the router, and each worker in a child process that restarts if it dies.

A single router runs in this process. Several are child processes too.
"""

import asyncio
import logging
import pickle
import secrets
from asyncio.subprocess import PIPE
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from trunkline.processes.banner import Banner
from trunkline.processes.config import ProcessConfig
from trunkline.processes.lifecycle import AlreadyReportedError, ServerContext, until_first
from trunkline.processes.roles import WorkerSpec, drain_on_sigterm, listen_config, log_addresses, new_router
from trunkline.processes.subprocess import child_process, describe_exit
from trunkline_protos.transport.channels import Credentials
from trunkline_router.config import RouterConfig
from trunkline_worker import resources
from trunkline_worker.config import ProcessSlot, ServiceConfig, StartupError, WorkerConfig

if TYPE_CHECKING:
    from trunkline.processes.routers.group import RouterGroup
    from trunkline_router.server import Router

logger = logging.getLogger(__name__)

_STOP_SECONDS = 5.0
_LAST_MESSAGES_SECONDS = 0.4
_MAX_RESTART_DELAY_SECONDS = 30.0
_POLL_SECONDS = 0.02


def plan_workers(config: WorkerConfig) -> list[WorkerConfig]:
    """Gives each language model its own worker, unless they load on demand. One-shot models share the first."""
    if len(set(config.models)) < len(config.models):
        raise StartupError("the same MODEL is given twice; use --workers to run several copies of a model")
    if len(config.models) < 2 or config.engine.max_loaded_models:
        return [config]
    from trunkline_worker.oneshot.loading.kinds import ModelKind, find_kind

    kinds = {model: find_kind(model, config.engine_for(model).hub) for model in config.models}
    later = [model for model, kind in kinds.items() if kind is ModelKind.LANGUAGE][1:]
    first = config.only(*(model for model in config.models if model not in later))
    return [first, *(WorkerConfig(models=(model,), engine=config.only(model).engine) for model in later)]


def divide_machine(plans: list[WorkerConfig], workers_per_model: int) -> list[WorkerConfig]:
    """Returns a config for each worker process, with an equal share of the machine's threads and memory.

    Free memory is measured once, here, because workers that start together would each see all of it.
    """
    count = len(plans) * workers_per_model
    threads = max(1, resources.count_threads() // (count * plans[0].engine.num_ranks))
    memory = resources.available_memory() // count
    # A model's copies are adjacent, so that assigning GPUs round-robin spreads every model over them.
    copies = [plan for plan in plans for _ in range(workers_per_model)]
    slots = [ProcessSlot(index=index, num_processes=count, memory_bytes=memory) for index in range(count)]
    return [
        replace(plan, engine=replace(plan.engine, threads=plan.engine.threads or threads, slot=slot))
        for plan, slot in zip(copies, slots, strict=True)
    ]


async def serve(
    *,
    process: ProcessConfig,
    router_config: RouterConfig,
    worker_config: WorkerConfig,
    workers_per_model: int,
    num_routers: int,
    context: ServerContext,
    on_ready: Callable[[str, str], object],
) -> None:
    """`on_ready` is called with the HTTP and gRPC addresses once every worker has connected."""
    workers = divide_machine(await asyncio.to_thread(plan_workers, worker_config), workers_per_model)
    # The workers require a random secret, so that nobody can bypass the router's API keys through their ports.
    service = ServiceConfig(secret=secrets.token_hex(16))
    worker_process = replace(process, host="127.0.0.1", grpc_port=0, port=0, grpc_tls=None, http_tls=None)
    router_config = replace(router_config, worker_credentials=Credentials(service.secret), owns_workers=True)
    needs_key = bool(router_config.accounts)
    listening: asyncio.Future[Router | RouterGroup] = asyncio.get_running_loop().create_future()
    supervisors: list[asyncio.Task[None]] = []
    for number, config in enumerate(workers, 1):
        name = "worker" if len(workers) == 1 else f"worker-{number}"
        spec = WorkerSpec(name=name, config=config, process=worker_process, service=service)
        supervisors.append(asyncio.create_task(_supervise_worker(listening, spec, context.terminating)))

    async def announce() -> None:
        await _wait_for_workers(router, len(workers))
        _show_banner(router, process, needs_key)
        on_ready(router.endpoint.http_address, router.endpoint.grpc_address)

    async def announce_and_drain() -> None:
        await until_first(announce(), context.terminating.wait())
        await drain_on_sigterm(router, context.terminating, process.drain_seconds)

    try:
        await asyncio.sleep(0)  # The workers' processes start here, and import their modules while this one does.
        router = new_router(router_config, process, num_routers, context)
        async with router.running(listen_config(process)):
            log_addresses(router.endpoint, process.host, is_authenticated=needs_key)
            listening.set_result(router)
            await until_first(announce_and_drain(), *map(asyncio.shield, supervisors))
    finally:
        # The workers stop after the router, which would otherwise log their exit as a failure.
        for task in supervisors:
            task.cancel()
        await asyncio.gather(*supervisors, return_exceptions=True)


async def _supervise_worker(
    listening: "asyncio.Future[Router | RouterGroup]", spec: WorkerSpec, terminating: asyncio.Event
) -> None:
    """Runs a worker, and restarts it whenever it exits. Only a failure of its first start stops the server."""
    has_served, delay = False, 0.0
    while not terminating.is_set():
        async with child_process("trunkline.processes.worker_main", stop_seconds=_STOP_SECONDS, stdout=PIPE) as process:
            assert process.stdin is not None
            assert process.stdout is not None
            router = await asyncio.shield(listening)  # If it cannot listen, the worker must not begin to load.
            if not process.stdin.is_closing():  # The worker may have died meanwhile.
                process.stdin.write(pickle.dumps(spec))
            if address := (await process.stdout.readline()).decode().strip():
                has_served, delay = True, 0.0
                connection = router.add_worker(address)
                await process.wait()
                # The worker's last messages may still be on their way to the router.
                asyncio.get_running_loop().call_later(_LAST_MESSAGES_SECONDS, connection.cancel)
            status = await process.wait()
        outcome = f"{spec.name} {describe_exit(status)}"
        if not has_served and not terminating.is_set():
            raise AlreadyReportedError if status == 1 else StartupError(f"{outcome} while loading its models")
        logger.warning("%s%s", outcome, "" if terminating.is_set() else "; restarting it")
        await asyncio.sleep(delay)
        delay = min(2 * delay + 1, _MAX_RESTART_DELAY_SECONDS)
    await asyncio.Event().wait()  # Returning would stop the server before it has drained.


async def _wait_for_workers(router: "Router | RouterGroup", num_workers: int) -> None:
    while (status := router.status).num_workers < num_workers:
        if status.problem:
            raise StartupError(status.problem)
        await asyncio.sleep(_POLL_SECONDS)


def _show_banner(router: "Router | RouterGroup", process: ProcessConfig, needs_key: bool) -> None:
    banner = Banner(
        models=router.status.models,
        has_chat_template=router.status.has_chat_template,
        http_address=router.endpoint.http_address,
        grpc_address=router.endpoint.grpc_address,
        uses_tls=process.http_tls is not None,
    )
    if banner.has_chat_template and process.log_format == "text" and not needs_key and not banner.uses_tls:
        print(banner.full(), flush=True)
    else:
        logger.info("%s", banner.short())
