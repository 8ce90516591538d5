"""vllm:lora_requests_info, from which llm-d and the Gateway API's endpoint picker learn where an adapter runs."""

import time
from collections.abc import Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from trunkline_router.workers.adapters.links import AdapterLinks

MAX_LABELED_ADAPTERS = 64


def lora_requests_info(adapters: AdapterLinks) -> Iterator[Metric]:
    """It has one series. Its value is the time, because vLLM keeps old series and readers take the newest."""
    if reports := [link.report for link in adapters.links.values()]:
        running = {name for report in reports for name in report.running_names}
        waiting = {name for report in reports for name in report.waiting_names} - running
        labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        family = GaugeMetricFamily("vllm:lora_requests_info", "The adapters that have requests.", labels=labels)
        family.add_metric(
            [str(sum(each.num_slots for each in reports)), _joined(running), _joined(waiting)], time.time()
        )
        yield family


def _joined(names: Iterable[str]) -> str:
    """A name with a comma is left out, as it would be read as two."""
    return ",".join(sorted(name for name in names if "," not in name)[:MAX_LABELED_ADAPTERS])
