import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import CACHE_DIR

# Tests run more threads than there are cores, where OpenMP's idle threads would spin in the way of the busy ones.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that live until exit, and every full collection would walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def kernel_cache():
    return CACHE_DIR / "kernels"


@pytest.fixture
async def cluster():
    """Every test that uses it also checks that all is given back at the end."""
    from tests.support.cluster import Cluster, until

    cluster = Cluster()
    async with cluster.stack:
        yield cluster
        for worker in cluster.workers:
            worker.runner.gate.set()
        await until(cluster.is_idle)
