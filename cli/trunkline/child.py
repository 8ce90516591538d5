"""A worker that `trunkline serve` started. Its config comes on standard input, and it ends when that closes."""

import os
import pickle
import signal
import sys
import threading

from trunkline.process import run_server
from trunkline.roles import run_worker
from trunkline_protos.endpoint import ListenConfig
from trunkline_worker.config import EngineConfig


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


async def _run(config: EngineConfig, report: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def report_address(address: str) -> None:
        os.write(report, f"{address}\n".encode())

    await run_worker(config, ListenConfig("127.0.0.1", 0, 0), report_address)


def main() -> None:
    # Standard output is kept for the address, so whatever a library prints goes to the log.
    report = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    role, config = pickle.load(sys.stdin.buffer)
    run_server(role, _run(config, report))


if __name__ == "__main__":
    main()
