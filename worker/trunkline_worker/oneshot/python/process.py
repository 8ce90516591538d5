"""The worker's handle on one process of a Python model."""

import contextlib
import os
import pickle
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any


class ModelError(Exception):
    """The model's code raised an exception. Its process is still usable."""


class ModelCrashError(Exception):
    """The process ended, or was ended because it did not answer in time."""


class ModelProcess:
    """One thread at a time may call it, while another waits for its end."""

    def __init__(self, path: Path, on_event: Callable[["ModelProcess", tuple[Any, ...]], None]) -> None:
        """`on_event` is called on a thread with each message of the child's `WorkerLink`, and last with ("ended",)."""
        self.has_run_a_batch = False
        self._socket, theirs = socket.socketpair()
        self._events, their_events = socket.socketpair()
        self._unsent = queue.SimpleQueue[tuple[Any, ...] | None]()
        pipe, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")
        self._reader = self._socket.makefile("rb")
        descriptors = theirs.fileno(), their_events.fileno(), pipe
        # -B keeps __pycache__ out of the repository. The new session lets everything that it starts be killed with it.
        command = [sys.executable, "-PBu", "-m", "trunkline_worker.oneshot.python.child", str(path.absolute())]
        try:
            self._process = subprocess.Popen(
                [*command, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=descriptors,
                start_new_session=True,
            )
        finally:
            theirs.close()
            their_events.close()
            os.close(pipe)
        threading.Thread(target=self._read_events, args=(on_event,), name="python", daemon=True).start()
        threading.Thread(target=self._write_events, name="python", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        """Between calls, the socket is readable only once the process has closed it."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(0)

    def call(self, method: str, argument: object, seconds: float) -> Any:
        """Call a method of the child's `Runner`. Raises TimeoutError, having killed it, if that takes too long."""
        self.has_run_a_batch |= method == "execute"
        try:
            self._socket.settimeout(seconds)
            self._socket.sendall(pickle.dumps((method, argument), pickle.HIGHEST_PROTOCOL))
            error, result = pickle.load(self._reader)
        except TimeoutError:
            self.kill()
            raise TimeoutError(f"{method} did not return within {seconds:g} s") from None
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise ModelCrashError(f"its process {self.wait(1)} in {method}") from None
        if error is not None:
            raise ModelError(f"{method} raised {error}")
        return result

    def send(self, *message: object) -> None:
        """Queue a message for the child's `WorkerLink`. This never blocks."""
        self._unsent.put(message)

    def wait(self, seconds: float | None = None) -> str:
        """Wait for the process to end, or kill it after `seconds`. Returns how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self.kill()
        status = self._process.wait()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def ask_to_end(self) -> None:
        """The model's `finalize` runs first."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        """Kill the process and all that it started."""
        if not self._lifeline.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._lifeline.close()

    def _read_events(self, on_event: Callable[["ModelProcess", tuple[Any, ...]], None]) -> None:
        try:
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), self._events.makefile("rb") as reader:
                while True:
                    on_event(self, pickle.load(reader))
        finally:
            self._unsent.put(None)
            on_event(self, ("ended",))

    def _write_events(self) -> None:
        with self._events, contextlib.suppress(OSError):
            while (message := self._unsent.get()) is not None:
                self._events.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
