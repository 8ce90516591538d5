"""`--api-server-count`: several real router processes behind one pair of ports."""

import asyncio
import contextlib
import os
import signal
import socket
import ssl

import aiohttp
import psutil
import pytest
import trustme

from tests.support.checkpoints import make_checkpoint
from tests.support.cluster import collect, http_get, joined, read_metrics, until
from tests.support.fakes import scripted
from tests.support.processes import running, serving, trunkline
from trunkline import AsyncClient, Client

TWO = ("--api-server-count", 2)


def routers_of(server):
    routers = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            routers += [child] * any(word.endswith("router_main") for word in child.cmdline())
    return routers


def sockets_of(router, address, status):
    port = int(address.rpartition(":")[2])
    return [each for each in router.net_connections() if each.laddr.port == port and each.status == status]


async def eventually(check):
    async with asyncio.timeout(120):
        while not await check():
            await asyncio.sleep(0.02)


async def start(cluster, *flags, scheme="http", context=True):
    """Start two routers for the cluster's worker. Returns the server, and an HTTP connection to each router."""
    worker = cluster.workers[0].endpoint.grpc_address
    server = cluster.stack.enter_context(running("router", "--worker", worker, *TWO, *flags))
    server.url = f"{scheme}://{await asyncio.to_thread(lambda: server.http_address)}"
    sessions = [await connect_to(cluster, server, router, context) for router in routers_of(server)]
    for session in sessions:
        await eventually(lambda session=session: is_healthy(session))
    return server, sessions


async def connect_to(cluster, server, router, context=True):
    """The other routers are stopped for a moment, so only this one can accept the session's connection."""
    connector = aiohttp.TCPConnector(limit=1, keepalive_timeout=600, ssl=context)
    session = await cluster.stack.enter_async_context(aiohttp.ClientSession(server.url, connector=connector))
    async with stopped(*(other for other in routers_of(server) if other != router)):
        await is_healthy(session)
    return session


@contextlib.asynccontextmanager
async def stopped(*processes):
    try:
        for process in processes:
            process.suspend()
        await until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
        yield
    finally:
        for process in processes:
            process.resume()


async def is_healthy(session):
    async with session.get("/health") as response:
        await response.read()
        return response.status == 200


async def complete(session, max_tokens=3, tenant="a"):
    body = {"model": "fake", "prompt": [5, 6], "max_tokens": max_tokens, "ignore_eos": True}
    async with session.post("/v1/completions", json=body, headers={"x-tenant-id": tenant}) as response:
        return response.status, await response.text()


async def metric_is(server, name, value):
    return (await read_metrics(server.http_address)).get(name) == value


async def test_metrics_and_rate_limits_cover_all_processes_and_outlast_one(cluster):
    await cluster.add_worker()
    server, (first, second) = await start(cluster, "--vllm-metrics", "--tenant-tokens-per-minute", "small=1")
    for session in (first, second, second):
        assert (await complete(session))[0] == 200
    assert (await complete(first, tenant="small"))[0] == 200
    # A scrape's messages follow the charge through the parent.
    await eventually(lambda: metric_is(server, ("trunkline_requests_total", "OK"), 4))
    before = await read_metrics(server.http_address)
    assert (await complete(second, tenant="small"))[0] == 429
    assert before["trunkline_requests_total", "OK"] == before["vllm:e2e_request_latency_seconds_count"] == 4
    assert before["trunkline_router_generation_tokens_total"] == before["vllm:generation_tokens_total"] == 12
    assert (before["trunkline_router_workers"], before["trunkline_router_ready"]) == (1, 1)
    assert before["vllm:cache_config_info", "1024"] == 1

    # A frozen router delays a scrape, but does not fail it.
    victim, survivor = routers_of(server)
    async with stopped(victim):
        assert await metric_is(server, ("trunkline_requests_total", "OK"), 4)

    victim.kill()
    await until(lambda: not victim.is_running())
    await eventually(lambda: metric_is(server, "trunkline_router_restarts_total", 1))
    after = await read_metrics(server.http_address)
    counters = [name for name in before if isinstance(name, str) and name.endswith(("_total", "_bucket", "_sum"))]
    assert [name for name in counters if after[name] < before[name]] == []
    await until(lambda: len(routers_of(server)) == 2)
    (replacement,) = set(routers_of(server)) - {survivor}
    third = await connect_to(cluster, server, replacement)
    assert (await complete(third))[0] == 200  # It takes no client before it has its worker.
    assert (await complete(third, tenant="small"))[0] == 429
    await eventually(lambda: metric_is(server, ("trunkline_requests_total", "OK"), 5))

    # Each connection reaches either router, so that all 32 reach the same one is as good as impossible.
    host, _, port = server.address.rpartition(":")
    for _ in range(32):
        cluster.stack.enter_context(socket.create_connection((host, port)))
    await until(lambda: all(sockets_of(each, server.address, "ESTABLISHED") for each in (survivor, replacement)))

    # Neither another Trunkline nor a gRPC server, which sets SO_REUSEPORT, can join the port.
    with pytest.raises(OSError, match="Address already in use"):
        socket.create_server((host, int(port)), reuse_port=True).close()
    other = await asyncio.to_thread(
        trunkline, "router", "--worker", server.address, *TWO, "--port=0", "--grpc-port", port
    )
    assert other.stderr.endswith("(--host, --grpc-port): Address already in use\n")

    server.process.kill()
    await until(lambda: not any(each.is_running() and each.status() != "zombie" for each in (survivor, replacement)))
    assert "Traceback" not in server.log


async def test_the_queue_limit_covers_all_processes_and_sigterm_drains_them(cluster):
    worker = await cluster.add_worker(scripted(5), max_num_seqs=1)
    server, (first, _) = await start(cluster, "--max-queued-tokens", 150)
    routers = routers_of(server)
    client = await cluster.stack.enter_async_context(AsyncClient(server.address))
    worker.runner.close_at = 3
    stream = asyncio.create_task(collect(client.stream([5], max_tokens=20)))
    await until(lambda: not worker.runner.gate.is_set())
    await eventually(lambda: metric_is(server, "trunkline_router_worker_sequences", 1))
    queued = asyncio.create_task(complete(first, max_tokens=100))
    await eventually(lambda: metric_is(server, "trunkline_router_requests_waiting", 1))

    # The second router's own queue is empty. Until it hears of the first's, a request waits there and is given up.
    async def is_refused():
        with contextlib.suppress(TimeoutError):
            session = await connect_to(cluster, server, routers[1])
            status, text = await asyncio.wait_for(complete(session, max_tokens=100), 1)
            return status == 429 and "--max-queued-tokens 150" in text

    await eventually(is_refused)

    server.process.terminate()
    await asyncio.to_thread(server.wait_for, "Draining")

    async def fails_its_health_check():
        with contextlib.suppress(aiohttp.ClientError):  # The idle router may exit with this connection.
            return (await http_get(server.http_address, "/health"))[0] == 503

    await eventually(fails_its_health_check)
    worker.runner.gate.set()
    assert joined(await stream) == [5] * 20
    assert (await queued)[0] == 200
    assert await asyncio.to_thread(server.process.wait, 120) == 0
    assert not any(router.is_running() for router in routers)
    assert "Traceback" not in server.log
    assert "replacing" not in server.log


async def test_every_process_serves_tls(cluster, tmp_path):
    await cluster.add_worker()
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    server, sessions = await start(cluster, "--tls-cert", pem, "--tls-key", pem, scheme="https", context=context)
    assert [(await complete(session))[0] for session in sessions] == [200, 200]
    async with AsyncClient(server.address, tls=tmp_path / "ca") as client:
        assert (await client.generate([5], max_tokens=2, ignore_eos=True)).usage.completion_tokens == 2


def test_serve_keeps_every_router_connected_to_a_restarted_worker(tmp_path):
    with serving(make_checkpoint(tmp_path), *TWO, "--vllm-metrics") as server, Client(server.address) as client:
        answer = client.generate("Hi", max_tokens=4, temperature=0).choices[0].token_ids
        (worker,) = set(server.children()) - set(routers_of(server))
        worker.kill()
        server.wait_for(r"(?s)restarting it(.*?router-\d INFO Worker \S+ serves){2}")
        assert client.generate("Hi", max_tokens=4, temperature=0).choices[0].token_ids == answer
        asyncio.run(eventually(lambda: metric_is(server, "vllm:generation_tokens_total", 2 * len(answer))))
        asyncio.run(eventually(lambda: metric_is(server, "vllm:num_preemptions_total", 0)))
        children = server.children()
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(120) == 0
        assert [child.is_running() for child in children] == [False] * 3
        assert "Traceback" not in server.log
