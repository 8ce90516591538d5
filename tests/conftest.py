import pytest
from hypothesis import HealthCheck, settings

from tests.support import CACHE_DIR

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def kernel_cache():
    return CACHE_DIR / "kernels"
