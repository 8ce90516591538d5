"""The ports that several router processes share admit nobody else."""

import contextlib
import socket
import sys

import pytest

from trunkline_protos.transport.endpoint import ListenConfig, ListenError
from trunkline_protos.transport.shared_ports import SharedPorts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sharing ports needs Linux")


def shared(host="127.0.0.1", grpc_port=0):
    return contextlib.closing(SharedPorts(ListenConfig(host=host, grpc_port=grpc_port, http_port=0)))


def join(port, host="127.0.0.1"):
    """Listen as gRPC does by default."""
    return socket.create_server((host, port), reuse_port=True)


def test_a_port_that_another_grpc_server_has_is_refused():
    with join(0) as other, pytest.raises(ListenError, match="--grpc-port"):
        shared(grpc_port=other.getsockname()[1])


def test_a_socket_can_join_only_while_the_gate_is_open():
    with shared() as ports, contextlib.ExitStack() as members:
        for count in (1, 2):
            with pytest.raises(OSError, match="in use"):
                join(ports.grpc_port)
            ports.set_gate(is_open=True)
            with pytest.raises(ListenError):
                shared(grpc_port=ports.grpc_port)
            members.enter_context(join(ports.grpc_port))
            ports.set_gate(is_open=False)
            assert ports.count_grpc_listeners() == count
