import pytest

from tests.support.metric_servers import MetricServers


@pytest.fixture
async def servers(monkeypatch):
    found = MetricServers(monkeypatch)
    async with found.stack:
        yield found
