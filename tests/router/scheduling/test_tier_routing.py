"""Routers know what each worker's tiers hold, and price a load against a prefill."""

import math

import pytest

from tests.support import cluster as clusters
from tests.support.cluster import read_metrics, until
from tests.support.engines import random_tokens
from tests.support.tiers import FakeCopier, tiered_engine
from trunkline_protos.cache_shape import PLAIN, CacheShape
from trunkline_protos.cache_tiers import DISK, HOST
from trunkline_protos.hashes import page_hashes
from trunkline_protos.load import Load, Speeds
from trunkline_router.scheduling.policy import LeastCost
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import Capacity, WorkerView
from trunkline_worker.core.speed import SpeedMeter

HASHES = page_hashes(b"", range(1024), 16)
SPEEDS = Speeds(step_seconds=0.005, token_seconds=0.001)  # 16 ms a page.


def worker(name, keys=(), host=0.0001, disk=0.002):
    view = WorkerView(name, Capacity(max_num_seqs=8, max_model_len=4096, num_pages=999, page_size=16), SPEEDS)
    view.index.update(keys)
    view.report(Load(host_page_seconds=host, disk_page_seconds=disk), SPEEDS, 0)
    return view


def test_a_request_goes_where_its_prefix_is_quickest_to_get():
    on_disk = [key + DISK for key in HASHES]
    best_first = [
        worker("cached", HASHES),
        worker("half cached, half on the host", HASHES[:32] + [key + HOST for key in HASHES[32:]], host=0.001),
        worker("disk", on_disk),
        worker("half cached", HASHES[:32], host=0, disk=0),
        worker("a hole on the disk", on_disk[:16] + on_disk[20:]),
        worker("a page cached, and a slow disk", HASHES[:4] + on_disk, disk=0.02),
        worker("a hung disk", on_disk, disk=math.inf),
    ]
    ticket = Ticket(hashes=HASHES, prompt_tokens=1030, max_tokens=1)
    assert [view.cached_tokens(ticket) for view in best_first] == [1024, 1024, 1024, 512, 256, 64, 0]
    for index, view in enumerate(best_first):
        assert LeastCost().choose(ticket, dict.fromkeys(reversed(best_first[index:]), 0.0)) is view


@pytest.mark.parametrize("shape", [PLAIN, CacheShape(2, 1, 3)], ids=["plain", "hybrid"])
async def test_hits_in_the_tiers_are_predicted_and_counted_also_on_a_new_worker(cluster, monkeypatch, shape):
    def with_tiers(runner, **limits):
        return tiered_engine(runner, FakeCopier(runner, disk), disk=999, **limits)

    disk, prompts = {}, [random_tokens(165, seed) for seed in range(6)]
    monkeypatch.setattr(clusters, "fake_engine", with_tiers)
    # Measured speeds would depend on the machine.
    monkeypatch.setattr(SpeedMeter, "speeds", property(lambda _: SPEEDS, lambda *_: None), raising=False)
    client = await cluster.start(shape=shape, num_pages=40, max_model_len=200)

    async def ask_all():
        return [await client.generate(prompt, max_tokens=2, seed=1) for prompt in prompts]

    cold = await ask_all()
    for tier in ("host", "disk"):
        await until(lambda: len(disk) >= 60 and not cluster.worker.service.model.engine.has_work)
        if tier == "disk":
            await cluster.stop_worker(cluster.worker)
            await until(lambda: not cluster.connections())
            cluster.worker = await cluster.add_worker(shape=shape, num_pages=40, max_model_len=200)
            cluster.router.add_worker(cluster.worker.endpoint.grpc_address)
            await until(lambda: any(len(each.view.index) == len(disk) for each in cluster.connections()))
        replies = await ask_all()
        assert [each.choices[0].token_ids for each in replies] == [each.choices[0].token_ids for each in cold]
        assert {each.usage.cached_tokens for each in replies} == {160}
        assert {each.routing.predicted_cached_tokens for each in replies} == {160}
        metrics = await read_metrics(cluster.worker.endpoint.http_address)
        assert metrics["trunkline_kv_offload_hit_tokens_total"] >= 320
        assert bool(metrics["trunkline_kv_offload_loaded_bytes_total", "disk"]) == (tier == "disk")
