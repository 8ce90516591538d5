"""What every server process does: logging, signals, and turning known failures into one line."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Any, NoReturn

import uvloop

from trunkline_protos.endpoint import ListenError
from trunkline_worker.config import StartupError
from trunkline_worker.resources import count_threads

logger = logging.getLogger(__name__)


class ReportedError(Exception):
    """Another process has printed the reason already."""


def run_server(role: str, server: Coroutine[Any, Any, None]) -> NoReturn:
    """Run until the server ends or SIGINT, SIGTERM or SIGHUP cancels it."""
    logging.basicConfig(
        level=logging.WARNING, format=f"%(asctime)s {role} %(levelname)s %(message)s", datefmt="%H:%M:%S"
    )
    for package in ("trunkline", "trunkline_router", "trunkline_worker"):
        logging.getLogger(package).setLevel(logging.INFO)
    # The tokenizer's thread pool sizes itself from the host, not from the quota.
    os.environ.setdefault("RAYON_NUM_THREADS", str(count_threads()))
    uvloop.run(_supervise(server))
    raise AssertionError("unreachable")


async def _supervise(server: Coroutine[Any, Any, None]) -> NoReturn:
    task = asyncio.create_task(server)

    def stop() -> None:
        if not task.cancelling():  # A second signal must not interrupt the clean-up.
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, stop)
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
