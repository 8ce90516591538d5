"""The metric for the image files that the router holds."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trunkline_router.scheduling.shares import SharedBytes


class ImageMetrics(Collector):
    def __init__(self, held: SharedBytes) -> None:
        self._held = held

    def collect(self) -> Iterator[Metric]:
        text = "Bytes of image files that the router holds for requests in flight."
        yield GaugeMetricFamily("trunkline_router_image_bytes", text, self._held.total)
