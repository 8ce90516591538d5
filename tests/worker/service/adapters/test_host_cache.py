"""The adapters that a worker keeps in host memory."""

import asyncio
import random

import pytest

from tests.support.fake_adapters import packed
from trunkline_worker.service.adapters.host_cache import HostCache


class Cache(HostCache):
    def __init__(self, capacity, group_limit=None):
        super().__init__(capacity, group_limit or capacity, lambda: None)
        self.reads = []

    def take(self, name, tenant=""):
        async def load():
            self.reads.append(name)
            if name == "bad":
                raise ValueError("it is bad")
            return packed(name)

        return self.lease(name, name, load, tenant)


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


@pytest.mark.parametrize("flooder", [None, "flooder"])
async def test_batch_work_or_one_tenant_leaves_a_place_for_others(flooder):
    cache = Cache(3, group_limit=2)
    for name in "abc":  # Adapters that are loaded already count too.
        await (lease := cache.take(name)).wait()
        lease.close()
    flood = [cache.take(name, flooder) for name in "abcdefg"]
    cold = cache.take("cold", "other")
    await settle()
    assert [each.name for each in (*flood, cold) if each.adapter] == ["a", "b", "cold"]


async def test_waiting_batch_work_closes_no_adapter_to_interactive_requests():
    cache = Cache(1)
    await cache.take("busy").wait()
    cache.take("rare", None)
    assert cache.take("busy").adapter is not None


async def test_tenants_take_turns():
    cache = Cache(1)
    leases = [*(cache.take(name, "flooder") for name in "abcd"), cache.take("x", "other")]
    for _ in leases:
        await settle()
        next(each for each in leases if each.name == cache.reads[-1]).close()
    assert cache.reads.index("x") <= 2


@pytest.mark.parametrize("seed", range(20))
async def test_every_request_is_served_within_the_limits(seed):
    rng = random.Random(seed)
    capacity = rng.randint(1, 4)
    cache, leases = Cache(capacity, limit := rng.randint(1, capacity)), []
    for step in range(600):
        if step < 300 and rng.random() < 0.7:
            leases.append(cache.take(rng.choice([*"abcdef", "bad"]), rng.choice([None, "x", "y"])))
        await asyncio.sleep(0)
        held = {(each.tenant, each.name) for each in leases if each.adapter}
        assert {name for _, name in held} <= {each.digest for each in cache.loaded}
        assert len(cache.loaded) <= capacity
        assert all(sum(tenant == other for other, _ in held) <= limit for tenant, _ in held)
        may_cancel = step < 300 and rng.random() < 0.1
        if ending := [each for each in leases if may_cancel or each._has_outcome.is_set()]:
            leases.remove(lease := rng.choice(ending))
            lease.close()
    assert (leases, cache.in_use) == ([], {})
