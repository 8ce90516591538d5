"""The metrics of several router processes, read as one router's."""

from collections import Counter

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from trunkline_router.telemetry.merged_metrics import MergedMetrics, Snapshot


def values(collector):
    families = text_string_to_metric_families(generate_latest(collector).decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def total(collector, name):
    return sum(value for key, value in values(collector).items() if key[0] == name)


async def test_own_counts_are_summed_and_the_workers_gauges_are_not(cluster):
    await cluster.start(router={"vllm_metrics": True})
    await cluster.add_router(vllm_metrics=True)
    merged = MergedMetrics()
    for number, router in enumerate(cluster.routers, 1):
        await router.client.generate("x", max_tokens=number, ignore_eos=True)
        merged.update(number, Snapshot(list(router.metrics.collect()), {}))
    assert values(merged).keys() - values(cluster.router.metrics).keys() == {("trunkline_router_restarts_total",)}
    for _ in range(2):
        assert total(merged, "trunkline_router_generation_tokens_total") == 3
        assert total(merged, "vllm:request_generation_tokens_sum") == 3
        assert total(merged, "trunkline_router_workers") == total(merged, "vllm:cache_config_info") == 1
        merged.retire(1)
    assert total(merged, "trunkline_max_connections") == total(cluster.router.metrics, "trunkline_max_connections")


def test_a_workers_counter_counts_once_even_if_a_replacement_never_saw_that_worker():
    def snapshot(**by_boot_id):
        return Snapshot([], {key: Counter({("m", "num_preemptions_total"): n}) for key, n in by_boot_id.items()})

    merged = MergedMetrics()
    merged.update(1, snapshot(old=5, new=2))
    merged.update(2, snapshot(old=4, new=1))
    assert total(merged, "vllm:num_preemptions_total") == 7
    for number in (1, 2):
        merged.retire(number)
    merged.update(1, snapshot(new=3))
    assert total(merged, "vllm:num_preemptions_total") == 8


def test_the_loops_time_follows_the_busiest_process():
    merged, name = MergedMetrics(), "trunkline_router_loop_seconds_total"

    def scrape(*seconds):
        for number, each in enumerate(seconds):
            merged.update(number, Snapshot([CounterMetricFamily(name, "", each)], {}))
        return total(merged, name)

    assert [scrape(1, 30), scrape(11, 31), scrape(11, 31)] == [30, 40, 40]
    merged.retire(1)
    assert [scrape(12), scrape(13, 5)] == [41, 46]
