"""A tool finds the port that it needs from either of a router's addresses, and a model by any of its names."""

import contextlib
import socket
from dataclasses import replace

import pytest

from tests.support.cluster import ANY_PORTS
from tests.support.connections import make_tls
from trunkline_loadtest.client.addresses import http_address, resolve
from trunkline_loadtest.client.http import choose_model
from trunkline_loadtest.client.targets import open_target
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.transport.tls import Tls
from trunkline_router.api.auth import parse_keys

KEY = Credentials("alice-key-0123456789")


@pytest.mark.parametrize("form", ["{}", " {}/ ", "{}/v1", "http://{}", "HTTP://{}/v1/", "grpc://{}"])
async def test_each_address_gives_the_other(cluster, form):
    endpoint = (await cluster.add_router(accounts=parse_keys(KEY.secret))).endpoint
    http, grpc = endpoint.http_address, endpoint.grpc_address
    for given in (http, grpc):
        server = await resolve(form.format(given), KEY)
        assert (server.is_grpc, server.grpc_address()) == (given == grpc, grpc)
        assert server.url().rstrip("/").removesuffix("/v1") == f"http://{http}"
    with pytest.raises(BenchError, match="set TRUNKLINE_API_KEY"):
        await http_address(form.format(grpc), Credentials())


async def test_the_other_port_is_not_guessed_behind_a_port_mapping(cluster):
    endpoint = (await cluster.add_router()).endpoint
    http, grpc = endpoint.http_address, endpoint.grpc_address
    endpoint.http_address, endpoint.grpc_address = "0.0.0.0:8000", "0.0.0.0:50051"  # As it is inside a container.
    by_http, by_grpc = [await resolve(each, Credentials()) for each in (http, grpc)]
    assert (by_http.url(), by_grpc.grpc_address()) == (f"http://{http}", grpc)
    for find in (by_http.grpc_address, by_grpc.url):
        with pytest.raises(BenchError, match="is not a router's own port"):
            find()


@pytest.mark.parametrize("port", ["http_address", "grpc_address"])
async def test_a_mistake_with_tls_is_named(cluster, tmp_path, monkeypatch, port):
    plain, (listening, trusting) = getattr((await cluster.add_router()).endpoint, port), make_tls(tmp_path)
    monkeypatch.setattr("tests.support.cluster.ANY_PORTS", replace(ANY_PORTS, grpc_tls=listening, http_tls=listening))
    secured = getattr((await cluster.add_router()).endpoint, port)
    for address, tls, message in (
        (secured, None, "uses TLS"),
        (f"https://{secured}", None, "certificate that is not trusted"),
        (secured, Tls(), "certificate that is not trusted"),
        (plain, trusting, "does not use TLS"),
    ):
        with pytest.raises(BenchError, match=message):
            await resolve(address, Credentials(tls=tls))


async def test_a_closed_port_and_a_workers_port_are_named(cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(BenchError, match="cannot be reached"):
            await resolve(f"127.0.0.1:{closed.getsockname()[1]}", KEY)
    with pytest.raises(BenchError, match="is not a Trunkline router"):
        await resolve((await cluster.add_worker()).endpoint.grpc_address, KEY)


@pytest.mark.parametrize("address", ["", "8000", ":8000", "a:b", "a:99999", "ftp://a:1", "http://", "[::1", "a b:1"])
async def test_what_is_no_address_is_refused_before_any_connection(address):
    with pytest.raises(BenchError, match="is not an address"):
        await resolve(address, KEY)


async def test_a_model_with_two_names_is_still_the_only_model(cluster):
    await cluster.start(flags={"aliases": ("other",)})
    endpoint = cluster.router.endpoint
    for address in (endpoint.grpc_address, f"http://{endpoint.http_address}"):
        async with contextlib.aclosing(open_target(address, Credentials())) as target:
            models = await target.models()
        assert [choose_model(address, models, name).name for name in ("", "other")] == ["fake", "other"]
