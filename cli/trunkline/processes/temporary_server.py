"""Runs `trunkline serve` for `tune`, `batch` or an `LLM`, on free loopback ports. It never outlives its caller."""

import asyncio
import contextlib
import io
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Sequence

from trunkline.processes.subprocess import end_with_parent
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials

# Names an inherited socket. Once its models are ready, the server writes its HTTP and gRPC addresses there.
_READY_FD_VARIABLE = "_TRUNKLINE_READY_FD"
_LISTEN_FLAGS = ("--host=127.0.0.1", "--port=0", "--grpc-port=0", "--log-format=text")
_STOP_SECONDS = 15.0


class TemporaryServer:
    """Starts `trunkline serve` with these arguments and a random API key. `on_log` is given each line of its log."""

    def __init__(self, arguments: Sequence[str], on_log: Callable[[str], object] = lambda line: None) -> None:
        key = secrets.token_hex(16)
        self.credentials = Credentials(key)
        self._ready, theirs = socket.socketpair()
        with theirs:  # Once it is closed here, reading `_ready` ends if the server exits.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trunkline", "serve", *arguments, *_LISTEN_FLAGS],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"TRUNKLINE_API_KEYS": key, _READY_FD_VARIABLE: str(theirs.fileno())},
                start_new_session=True,  # Ctrl-C reaches only the caller, which decides what to stop.
            )
        self.last_log_line = ""
        self._log_reader = threading.Thread(target=self._read_log, args=[on_log], daemon=True)
        self._log_reader.start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> tuple[str, str]:
        """Returns its HTTP and gRPC addresses."""
        with self._ready.makefile() as lines:
            http_address, _, grpc_address = lines.readline().strip().partition(" ")
        if not http_address:
            self._log_reader.join(_STOP_SECONDS)
            raise BenchError(f"the server did not start: {self.last_log_line.rpartition('error: ')[2]}")
        return http_address, grpc_address

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        # A child that the caller has forked holds that pipe open too.
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._ready.close()
        if self._log_reader is not threading.current_thread():  # The garbage collector may call this on any thread.
            self._log_reader.join(_STOP_SECONDS)  # The log ends when the last worker has exited.

    def _read_log(self, on_log: Callable[[str], object]) -> None:
        assert self._process.stdout is not None
        with io.TextIOWrapper(self._process.stdout, errors="replace", newline="") as lines:
            for line in lines:
                self.last_log_line = line.strip() or self.last_log_line
                with contextlib.suppress(OSError, ValueError):  # The server would block if its log were not read.
                    on_log(line)


@contextlib.asynccontextmanager
async def temporary_server(arguments: Sequence[str]) -> AsyncIterator[tuple[str, Credentials]]:
    """Yields a `TemporaryServer`'s URL and API key once it is ready."""
    server = TemporaryServer(arguments)
    try:
        http_address, _ = await asyncio.to_thread(server.wait_until_ready)
        yield f"http://{http_address}", server.credentials
    finally:
        await asyncio.to_thread(server.close)


def attach_to_parent() -> Callable[[str, str], object]:
    """The server's side of `TemporaryServer`. Returns a function to call with its two addresses when it is ready.

    If no tool started this server, nothing happens and the function does nothing.
    """
    if _READY_FD_VARIABLE not in os.environ:
        return lambda http_address, grpc_address: None
    descriptor = int(os.environ.pop(_READY_FD_VARIABLE))
    os.set_inheritable(descriptor, False)  # A worker that held it open would hide this process's exit.
    end_with_parent()
    return lambda http_address, grpc_address: os.write(descriptor, f"{http_address} {grpc_address}\n".encode())
