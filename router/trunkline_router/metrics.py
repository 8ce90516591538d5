"""The router's metrics. Labels hold only the names of served models and status codes, so they are bounded."""

from collections.abc import Callable, Iterable, Iterator

import grpc
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_GAUGES = (
    ("trunkline_router_workers", "Workers that are ready."),
    ("trunkline_router_requests_waiting", "Requests admitted and not yet sent to a worker."),
    ("trunkline_router_requests_running", "Requests that this router has on workers."),
)


class RouterMetrics(Collector):
    def __init__(self, read_gauges: Callable[[], Iterable[tuple[str, int, int, int]]]) -> None:
        """`read_gauges` gives each model's name, workers, and waiting and running requests."""
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._read_gauges = read_gauges
        self._requests = Counter(
            "trunkline_requests", "Requests that have ended.", ["model_name", "code"], registry=self.registry
        )
        self._moves = Counter(
            "trunkline_request_moves", "Times that a request lost its worker.", ["model_name"], registry=self.registry
        )
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._total = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")

    def count(self, model: str, code: grpc.StatusCode) -> None:
        self._requests.labels(model, code.name).inc()

    def count_moves(self, model: str, count: int) -> None:
        self._moves.labels(model).inc(count)

    def observe(self, model: str, first_token_seconds: float | None, total_seconds: float) -> None:
        if first_token_seconds is not None:
            self._first_token.labels(model).observe(first_token_seconds)
        self._total.labels(model).observe(total_seconds)

    def collect(self) -> Iterator[Metric]:
        gauges = [GaugeMetricFamily(name, description, labels=["model_name"]) for name, description in _GAUGES]
        for model, *values in self._read_gauges():
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric([model], value)
        yield from gauges

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"trunkline_{name}", description, ["model_name"], buckets=_SECONDS, registry=self.registry)
