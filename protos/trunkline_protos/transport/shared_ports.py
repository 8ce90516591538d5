"""Ports that several processes of one server listen on. It needs Linux.

The processes inherit the HTTP listeners. gRPC cannot adopt a socket, so each process binds that port with SO_REUSEPORT,
and the kernel spreads connections over them. Other gRPC servers set that option by default, so they would join in
silently. A gate, which is a bound socket that never accepts, lets a process in only while one of ours is starting.
"""

import contextlib
import socket
from itertools import islice, takewhile
from pathlib import Path

from trunkline_protos.transport.endpoint import ListenConfig, listen
from trunkline_protos.wire import join_address

_WILDCARDS = ("0.0.0.0", "::")
_SPARE_HOST = "127.255.255.254"
_LISTEN_STATE = "0A"


class SharedPorts:
    """Holds both ports, or raises ListenError if anything else has either of them."""

    def __init__(self, config: ListenConfig) -> None:
        self.is_wildcard = config.host in _WILDCARDS
        grpc_host = "" if self.is_wildcard else config.host  # gRPC takes either wildcard to mean both.
        with contextlib.ExitStack() as stack:
            self.http_listeners = list(map(stack.enter_context, listen(config.host, config.http_port, "--port")))
            # A socket that stops listening keeps its port only if it asked for that number.
            for trial in reversed(listen(grpc_host, config.grpc_port, "--grpc-port")):
                with trial:
                    self.grpc_port: int = trial.getsockname()[1]
            self._gates = list(map(stack.enter_context, listen(grpc_host, self.grpc_port, "--grpc-port")))
            for gate in self._gates:
                gate.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
                gate.shutdown(socket.SHUT_RD)
            self._sockets = stack.pop_all()
        self.grpc_address = join_address(config.host, self.grpc_port)
        self.http_address = join_address(config.host, self.http_listeners[0].getsockname()[1])

    def close(self) -> None:
        self._sockets.close()

    def set_gate(self, is_open: bool) -> None:
        for gate in self._gates:
            gate.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_open)
        if not is_open:
            # The kernel admits a socket without looking at the others if the port's latest one had SO_REUSEPORT too.
            # A plain bind to another address ends that. A wildcard leaves no other address, so its gate stays open.
            with contextlib.suppress(OSError), socket.socket() as plain:
                plain.bind((_SPARE_HOST, self.grpc_port))

    def count_grpc_listeners(self) -> int:
        """Count the sockets that listen on the gRPC port, whichever program they belong to."""
        count = 0
        for table in ("tcp", "tcp6"):
            with contextlib.suppress(OSError), Path("/proc/net", table).open() as lines:
                rows = map(str.split, islice(lines, 1, None))
                listeners = takewhile(lambda row: row[3] == _LISTEN_STATE, rows)  # They come before all connections.
                count += sum(row[1].endswith(f":{self.grpc_port:04X}") for row in listeners)
        return count
