"""One verdict for each worker, and the rules for adapters, models on demand and cache tiers, from chosen metrics."""

import pytest

from trunkline.commands.doctor import report
from trunkline_loadtest.client.scrape import Scrape, WorkerScrape

GIB = 1 << 30
CHAT = {"max_num_seqs": 64, "weight_bytes": GIB, "kv_cache_bytes": 2 * GIB}
MISSES = CHAT | {"prefix_cache_queries_total": 1000, "prefix_cache_evicted_misses_total": 900}


def chat(busy, **more):
    return CHAT | {"engine_busy_seconds_total": 10 * busy, "num_requests_running": 30 * busy} | more


def encoder(busy):
    return {"batcher_busy_seconds_total": 10 * busy}


def diagnose(*workers, gpu_uuid=""):
    """A worker is its metrics by model, each under a name or a (name, label). Counters are increases over 10 s."""

    def scrape(at):
        router, scraped = {}, []
        for index, models in enumerate(workers):
            samples = {}
            for model, metrics in models.items():
                router["router_workers", model, ""], router["requests_total", model, "OK"] = 1, 10 * at
                for key, value in metrics.items():
                    name, label = key if isinstance(key, tuple) else (key, "")
                    samples[name, model, label] = value * at / 10 if name.endswith(("_total", "_sum")) else value
            address = f"w{index}"
            scraped.append(
                WorkerScrape(address=address, boot_id=address, batch_pool=False, gpu_uuid=gpu_uuid, samples=samples)
            )
        return Scrape(at, router, scraped)

    return report.conclude([scrape(0), scrape(10)])


def verdicts(diagnosis):
    return [each.verdict for each in diagnosis.workers]


@pytest.mark.parametrize("busy", [(0.94, 0, 0), (0, 0.94, 0), (0.3, 0.3, 0.3)])
def test_a_busy_worker_is_not_underused_for_its_idle_models(busy):
    diagnosis = diagnose({"chat": chat(busy[0]), "embed": encoder(busy[1]), "rerank": encoder(busy[2])})
    assert (diagnosis.findings, verdicts(diagnosis)) == ([], ["no bottleneck"])
    assert f"w0  {sum(busy):.0%} busy  no bottleneck  chat, embed and rerank" in report.to_text(diagnosis)


def test_an_idle_worker_with_several_models_has_one_finding():
    (finding,) = diagnose({"a": encoder(0.1), "chat": chat(0.1), "rerank": encoder(0)}).findings
    assert (finding.bottleneck, finding.model, finding.workers) == ("too little traffic", "chat", ("w0",))
    assert "busy 20% of the time with a, chat and rerank together" in finding.evidence


def test_a_worker_with_a_bottleneck_is_not_also_underused():
    diagnosis = diagnose({"chat": MISSES, "embed": encoder(0)}, {"rerank": encoder(0)})
    assert verdicts(diagnosis) == ["cache misses", "too little traffic"]
    assert [finding.workers for finding in diagnosis.findings] == [("w0",), ("w1",)]


def test_small_batches_are_too_little_traffic_unless_another_model_uses_the_time():
    small = chat(0.6, num_requests_running=1, model_flops_total=10, device_peak_flops_per_second=100)
    assert verdicts(diagnose({"chat": small, "embed": encoder(0)})) == ["too little traffic"]
    assert verdicts(diagnose({"chat": small, "embed": encoder(0.3)})) == ["no bottleneck"]


@pytest.mark.parametrize(("waiting", "verdict"), [(1, "no bottleneck"), (5, "out of capacity")])
def test_a_lone_request_is_not_a_queue(waiting, verdict):
    assert verdicts(diagnose({"chat": chat(0.9, num_requests_running=0, num_requests_waiting=waiting)})) == [verdict]


def test_idle_models_on_separate_gpus_should_share_one():
    fleet = {"a": chat(0.1)}, {"b": chat(0.2)}, {"c": chat(0.1, weight_bytes=3 * GIB)}, {"d": chat(0.45)}
    *sharing, alone = (finding.change for finding in diagnose(*fleet).findings)
    assert len(set(sharing)) == 1
    assert "Serve a, b and c from one worker instead of 3, which would be 40% busy" in sharing[0]
    assert "--max-loaded-models 3" in sharing[0]
    assert "a and b are the same size" in sharing[0]
    assert alone.startswith("Use a smaller GPU")
    assert all("from one worker" not in each.change for each in diagnose(*fleet, gpu_uuid="GPU-0").findings)


def test_an_encoder_joins_a_language_model_without_any_flag():
    change = diagnose({"chat": chat(0.1)}, {"embed": encoder(0.1)}).findings[0].change
    assert change.startswith("Serve chat and embed from one worker instead of 2, which would be 20% busy. ")


@pytest.mark.parametrize(
    ("metrics", "change"),
    [
        ({"lora_slot_evictions_total": 3, "lora_loads_total": 3}, None),
        ({"lora_waiting_adapters": 2}, "Raise --max-loras to 8."),
        ({"lora_slot_evictions_total": 80}, "Raise --max-loras to 8."),
        ({"lora_slot_evictions_total": 80, "lora_loads_total": 80}, "keeps them in memory."),
    ],
)
def test_adapter_slots(metrics, change):
    diagnosis = diagnose({"chat": chat(0.9, lora_slots=4, lora_slots_used=4, **metrics)})
    assert verdicts(diagnosis) == ["adapter slots" if change else "no bottleneck"]
    assert all(each.change.endswith(change) for each in diagnosis.findings)


@pytest.mark.parametrize(
    ("wakes", "seconds", "verdict"),
    [(3, 2, "model swapping"), (1, 2, "too little traffic"), (3, 0.1, "too little traffic")],
)
def test_model_swapping(wakes, seconds, verdict):
    swaps = {"max_loaded_models": 1, "model_wakes_total": wakes, "model_wake_seconds_sum": seconds}
    (finding,) = diagnose({name: chat(0.1, **swaps) for name in "abc"}).findings
    assert finding.bottleneck == verdict
    assert ("--max-loaded-models from 1 to 3" in finding.change) == (verdict == "model swapping")


def tier(name, gibibytes, used=1.0):
    size = gibibytes * GIB
    return {("kv_offload_capacity_bytes", name): size, ("kv_offload_used_bytes", name): used * size}


@pytest.mark.parametrize(
    ("metrics", "verdict", "change"),
    [
        (MISSES, "cache misses", "--kv-offloading-size 8,"),
        (MISSES | tier("host", 6), "small cache tier", "--kv-offloading-size to 12"),
        (MISSES | tier("host", 1) | tier("disk", 16), "small cache tier", "--kv-offloading-disk-size to 32"),
        (MISSES | tier("disk", 16, used=0.1), "cache misses", "the worker's log"),
        (MISSES | tier("disk", 16) | {"kv_offload_disk_stalled": 1}, "slow cache tier", "faster disk"),
        (CHAT | tier("disk", 16) | {("kv_offload_misses_total", "slower"): 90}, "slow cache tier", "faster disk"),
        (MISSES | tier("host", 6) | {("kv_offload_misses_total", "slower"): 1}, "small cache tier", "-size to 12"),
    ],
)
def test_cache_tiers(metrics, verdict, change):
    (finding,) = diagnose({"chat": metrics}).findings
    assert finding.bottleneck == verdict
    assert change in finding.change


def test_a_full_tier_that_serves_its_hits_is_healthy():
    assert diagnose({"chat": chat(0.9, kv_offload_hit_tokens_total=9000) | tier("host", 6)}).findings == []
