"""The ports that several router processes share spread their clients, and admit no other server."""

import contextlib
import socket
import sys

import pytest
from prometheus_client import CollectorRegistry

from tests.support.cluster import until
from trunkline_protos.transport.endpoint import Endpoint, ListenConfig, ListenError
from trunkline_protos.transport.guard import HTTP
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


async def test_a_burst_of_connections_is_spread_over_those_that_share_a_listener():
    async with contextlib.AsyncExitStack() as stack:
        (listener,) = stack.enter_context(shared()).http_listeners
        endpoints = [Endpoint((), CollectorRegistry(), ()) for _ in range(2)]
        for endpoint in endpoints:
            stack.push_async_callback(endpoint.stop)
            await endpoint.start(
                ListenConfig(host="127.0.0.1", grpc_port=0, http_port=0, http_listeners=[listener.dup()])
            )
        for _ in range(64):  # The event loop does not run meanwhile, so both find them all waiting.
            stack.enter_context(socket.create_connection(listener.getsockname()))
        await until(lambda: sum(endpoint.guard.num_connections[HTTP] for endpoint in endpoints) == 64)
        assert min(endpoint.guard.num_connections[HTTP] for endpoint in endpoints) >= 16
