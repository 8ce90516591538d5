"""The rendered commands, environment and probes, as local processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from tests.deploy.node import injected_variables
from tests.deploy.tools import wait_for
from trunkline import TrunklineError


def test_the_pods_serve_with_the_variables_that_kubernetes_injects(release):
    assert injected_variables(release.objects)["TRUNKLINE_PORT"].startswith("tcp://")
    with release.client() as client:
        reply = client.generate("Hi", max_tokens=8, ignore_eos=True)
    assert (reply.model, reply.usage.completion_tokens) == ("tiny", 8)
    assert release.request_logs()[-1]["tenant"] == "main"
    with release.client("not-a-listed-key") as client, pytest.raises(TrunklineError) as refused:
        client.generate("Hi", max_tokens=1)
    assert refused.value.code == grpc.StatusCode.UNAUTHENTICATED


def test_an_adapter_on_the_model_volume_is_served_and_its_pages_reach_the_shared_disk(release):
    prompt, options = "A prompt of several pages. " * 20, {"max_tokens": 1, "temperature": 0, "logprobs": 0}
    with release.client() as client:
        base, tuned = (client.generate(prompt, model=name, **options) for name in ("tiny", "tuned"))
    assert (tuned.model, tuned.usage.cached_tokens) == ("tuned", 0)
    assert tuned.choices[0].logprobs != base.choices[0].logprobs
    wait_for(lambda: any(path.is_file() and path.stat().st_size for path in release.claims["pages"].rglob("*")))


def test_a_router_without_workers_is_alive_but_not_ready(release):
    assert release.router_alone == {"liveness": True, "readiness": False}
    for pod in release.router, *release.workers.values():
        assert [pod.probe(kind) for kind in ("startup", "liveness", "readiness")] == [True] * 3


def test_the_pods_write_only_to_their_volumes_and_need_little_shared_memory(release):
    assert any(release.claims["kernels"].rglob("*"))
    for pod in release.router, *release.workers.values():
        assert not list(pod.root.iterdir())
        maps = psutil.Process(pod.process.pid).memory_maps()
        assert sum(each.size for each in maps if each.path.startswith("/dev/shm/")) < 2**20  # A pod gets 64 MiB.


def test_replacing_each_worker_in_turn_under_load_changes_no_answer(release):
    done, options = threading.Event(), {"max_tokens": 600, "ignore_eos": True, "seed": 1}
    with release.client() as client, ThreadPoolExecutor() as threads:
        expected = client.generate("Hi", **options).choices[0].token_ids

        def load():
            moves = 0
            while not done.is_set():
                reply = client.generate("Hi", **options)
                assert reply.choices[0].token_ids == expected
                moves += reply.routing.moves
            return moves

        loads = [threads.submit(load) for _ in range(6)]
        try:
            # Routing may send all the load to one worker. That one goes first, so that there are streams to move.
            busy = wait_for(lambda: [ip for ip, pod in release.workers.items() if pod.is_generating()])
            for ip in dict.fromkeys([*busy, *release.workers]):
                assert release.workers[ip].terminate() == 0
                release.start_worker(ip)
                release.wait_for_workers()
        finally:
            done.set()
        assert sum(each.result() for each in loads) > 0
