"""The adapters that a worker keeps in host memory."""

import asyncio

import pytest

from tests.support.fake_adapters import packed
from trunkline_worker.service.adapters.host_cache import HostCache


class Cache(HostCache):
    def __init__(self, capacity):
        super().__init__(capacity, lambda: None)
        self.reads = []

    def take(self, name):
        async def load():
            self.reads.append(name)
            if name == "bad":
                raise ValueError("it is bad")
            return packed(name)

        return self.lease(name, name, load)


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_requests_share_a_load_and_the_least_recently_used_adapter_goes():
    cache = Cache(2)
    for name in "abacab":
        for lease in [cache.take(name), cache.take(name)]:
            assert (await lease.wait()).digest == name
            lease.close()
    assert (cache.reads, cache.in_use) == (list("abcb"), {})


async def test_a_busy_adapter_takes_no_new_requests_while_another_waits_for_its_place():
    cache = Cache(1)
    await (first := cache.take("busy")).wait()
    rare, second = cache.take("rare"), cache.take("busy")
    await settle()
    assert (rare.adapter, second.adapter) == (None, None)
    first.close()
    await rare.wait()
    assert second.adapter is None
    rare.close()
    await second.wait()
    assert cache.reads == ["busy", "rare", "busy"]


async def test_an_adapter_opens_again_when_the_request_that_wanted_its_place_is_cancelled():
    cache = Cache(1)
    await cache.take("busy").wait()
    rare, second = cache.take("rare"), cache.take("busy")
    rare.close()
    assert (second.adapter.digest, cache.reads) == ("busy", ["busy"])


async def test_a_failed_or_abandoned_load_frees_its_place():
    cache = Cache(1)
    cache.take("abandoned").close()
    bad, good = cache.take("bad"), cache.take("good")
    with pytest.raises(ValueError, match="it is bad"):
        await bad.wait()
    await good.wait()
    bad.close()
    assert [each.digest for each in cache.loaded] == ["good"]
