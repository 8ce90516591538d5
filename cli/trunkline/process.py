"""What every server process does: logging, signals, and turning known failures into one line."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn

import uvloop
from aiohttp.http_exceptions import HttpProcessingError

from trunkline_protos.endpoint import ListenError
from trunkline_worker.config import StartupError
from trunkline_worker.resources import count_threads

logger = logging.getLogger(__name__)

Server = Callable[[asyncio.Event], Coroutine[Any, Any, None]]  # SIGTERM sets the event, and asks it to drain.


class ReportedError(Exception):
    """Another process has printed the reason already."""


def run_server(role: str, server: Server) -> NoReturn:
    """Run until the server ends. SIGINT and SIGHUP cancel it at once."""
    logging.basicConfig(
        level=logging.WARNING, format=f"%(asctime)s {role} %(levelname)s %(message)s", datefmt="%H:%M:%S"
    )
    for package in ("trunkline", "trunkline_router", "trunkline_worker"):
        logging.getLogger(package).setLevel(logging.INFO)
    # A gRPC client on the HTTP port, or a port scanner, is not worth a traceback.
    logging.getLogger("aiohttp.server").addFilter(lambda record: not _is_bad_http(record))
    # The tokenizer's thread pool sizes itself from the host, not from the quota.
    os.environ.setdefault("RAYON_NUM_THREADS", str(count_threads()))
    uvloop.run(_supervise(server))
    raise AssertionError("unreachable")


def _is_bad_http(record: logging.LogRecord) -> bool:
    return isinstance(record.exc_info, tuple) and isinstance(record.exc_info[1], HttpProcessingError)


async def _supervise(server: Server) -> NoReturn:
    terminating = asyncio.Event()
    task = asyncio.create_task(server(terminating))

    def stop() -> None:
        if not task.cancelling():  # A second signal must not interrupt the clean-up.
            task.cancel()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, terminating.set)
    loop.add_signal_handler(signal.SIGINT, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        loop.add_signal_handler(signal.SIGHUP, stop)
    status = 1
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await task
        status = 0
    except (ListenError, StartupError) as error:
        print(f"trunkline: error: {error}", file=sys.stderr)
    except ReportedError:
        pass
    except Exception:
        logger.exception("Stopping after a failure")
    # A thread may be deep in a download, a compiler or a kernel. Tearing the interpreter down under it can crash.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


async def until_first(*steps: Awaitable[object]) -> None:
    """Wait until one of them returns or raises, and cancel the rest."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
