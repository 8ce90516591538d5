"""The entry point of a worker that `trunkline serve` starts.

It reads a pickled WorkerSpec from standard input, writes its gRPC address to standard output once its models are
loaded, and stops when standard input closes.
"""

import os
import pickle
import sys

from trunkline.processes.lifecycle import ServerContext, run_server
from trunkline.processes.roles import WorkerSpec, run_worker
from trunkline.processes.subprocess import end_with_parent


def main() -> None:
    # The real standard output is kept for the address. Whatever a library prints goes to the log instead.
    to_parent = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        spec: WorkerSpec = pickle.load(sys.stdin.buffer)
    except EOFError:  # The router could not start, and reports why.
        return

    def report_address(address: str) -> None:
        os.write(to_parent, f"{address}\n".encode())

    async def serve(context: ServerContext) -> None:
        end_with_parent()
        await run_worker(spec.config, spec.process, spec.service, context, on_loaded=report_address)

    run_server(spec.name, spec.process.log_format, serve)


if __name__ == "__main__":
    main()
