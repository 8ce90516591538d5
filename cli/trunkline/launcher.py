"""`trunkline serve`: a router in this process, and a child process for each worker."""

import asyncio
import contextlib
import json
import pickle
import shlex
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from dataclasses import replace

from trunkline.process import ReportedError
from trunkline.roles import log_addresses
from trunkline_protos.endpoint import ListenConfig
from trunkline_router.config import RouterConfig
from trunkline_router.server import Router
from trunkline_worker import resources
from trunkline_worker.config import EngineConfig, StartupError

_STOP_SECONDS = 5.0
_POLL_SECONDS = 0.02


def divide_machine(models: list[EngineConfig], workers_each: int) -> list[EngineConfig]:
    """Memory is measured once, here: workers that start together would each see all of it."""
    names = [config.served_model_name or config.model for config in models]
    if len(set(names)) < len(names):
        raise StartupError(
            "each MODEL needs its own name; use --workers for copies, and --served-model-name with one model"
        )
    count = len(models) * workers_each
    threads, memory = max(1, resources.count_threads() // count), resources.available_memory() // count
    return [replace(config, threads=config.threads or threads, memory_bytes=memory) for config in models] * workers_each


async def serve(config: RouterConfig, listen: ListenConfig, models: list[EngineConfig], workers_each: int) -> None:
    workers = divide_machine(models, workers_each)
    router = Router(config)
    # The router is entered last so that it stops first, and does not report its workers' going as a fault.
    async with contextlib.AsyncExitStack() as children, router.running(listen):
        log_addresses(router.endpoint)
        processes = []
        for index, worker in enumerate(workers):
            role = "worker" if len(workers) == 1 else f"worker-{index + 1}"
            processes.append(await children.enter_async_context(_child(role, worker)))
        tasks = [asyncio.create_task(_attend(router, process)) for process in processes]
        tasks.append(asyncio.create_task(_announce(router, len(workers))))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


@contextlib.asynccontextmanager
async def _child(role: str, config: EngineConfig) -> AsyncIterator[Process]:
    # In a session of its own, Ctrl-C reaches only this process, which then stops things in order.
    command = sys.executable, "-P", "-m", "trunkline.child"
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, start_new_session=True)
    assert process.stdin is not None
    try:
        process.stdin.write(pickle.dumps((role, config)))
        yield process
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        except TimeoutError:
            process.kill()
            await process.wait()


async def _attend(router: Router, process: Process) -> None:
    assert process.stdout is not None
    if address := (await process.stdout.readline()).decode().strip():
        router.add_worker(address)
    status = await process.wait()
    if status == 1:
        raise ReportedError
    cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    raise StartupError(f"a worker (process {process.pid}) {cause}")


async def _announce(router: Router, num_workers: int) -> None:
    pool = router.dispatcher.pool
    while sum(map(len, pool.links.values())) < num_workers:
        for problem in pool.problems.values():
            raise StartupError(f"the router cannot use its worker: {problem}")
        await asyncio.sleep(_POLL_SECONDS)

    name, model = min(pool.models.items())
    address = router.endpoint.grpc_address.replace("0.0.0.0", "127.0.0.1")
    question = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    prompt = question if model.tokenizer.template else {"prompt": "The sky is blue because"}
    named = {"model": name} if len(pool.models) > 1 else {}
    request = json.dumps({**named, **prompt, "sampling": {"temperature": 0, "max_tokens": 64}})
    program = [sys.argv[0]] if sys.argv[0].endswith("trunkline") else [sys.executable, "-m", "trunkline"]
    chat = [*program, "chat", address, *(["--model", name] if named else [])]
    grpcurl = ["grpcurl", "-plaintext", "-d", request, address, "trunkline.v1.InferenceService/Generate"]
    heading = f"Serving {', '.join(sorted(pool.models))} on {address}. In another terminal, try:"
    print(f"\n{heading}\n\n  {shlex.join(chat)}\n\n  {shlex.join(grpcurl)}\n", flush=True)
