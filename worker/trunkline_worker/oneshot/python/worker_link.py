"""A Python model's line to its worker, for what it starts itself: decoupled responses, and calls to other models."""

import itertools
import pickle
import socket
import threading
from concurrent.futures import Future
from typing import Any


class WorkerLink:
    """Runs in the model's process. Any of its threads may call it. `ModelEvents` is the other end."""

    def __init__(self, connection: socket.socket) -> None:
        self.cancelled: set[int] = set()  # The open streams that nobody reads any more.
        self._connection = connection
        self._sending = threading.Lock()
        self._call_ids = itertools.count()
        self._calls: dict[int, Future[dict[str, Any]]] = {}
        threading.Thread(target=self._read, daemon=True).start()

    def respond(self, stream: int, response: dict[str, Any] | None, is_final: bool) -> None:
        if stream not in self.cancelled:
            self._send("response", stream, response, is_final)
        if is_final:
            self.cancelled.discard(stream)

    def call_model(self, *request: object) -> dict[str, Any]:
        """`request` has the fields of a `ModelCall`."""
        reply = self._calls[call_id := next(self._call_ids)] = Future()
        self._send("call", call_id, *request)
        return reply.result()

    def _send(self, *message: object) -> None:
        with self._sending:
            self._connection.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def _read(self) -> None:
        reader = self._connection.makefile("rb")
        while reader.peek(1):
            match pickle.load(reader):
                case "cancel", stream:
                    self.cancelled.add(stream)
                case "reply", call_id, reply:
                    self._calls.pop(call_id).set_result(reply)
