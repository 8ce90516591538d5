"""doctor on Triton. The pages are written here, with the names and labels that Triton documents."""

import pytest

from tests.support.metric_servers import line
from trunkline.commands.doctor.external import source
from trunkline_loadtest.errors import BenchError

SERVER = {"/v2": {"name": "triton", "version": "2.60.0"}}
DYNAMIC = {"max_batch_size": 8, "dynamic_batching": {}, "instance_group": [{"count": 1, "gpus": [0]}]}


def model(at, rate, batch=1, queue_ms=0.1, compute_ms=9, copy_ms=0.2, name="m", version="1", **labels):
    """`rate` is in requests a second."""
    times = {"queue": queue_ms, "compute_infer": compute_ms, "compute_input": copy_ms, "compute_output": 0}
    times["request"] = sum(times.values())
    values = {"request_success": rate, "count": rate, "exec_count": rate / batch}
    values |= {f"{stage}_duration_us": 1000 * ms * rate for stage, ms in times.items()}
    return "".join(line(f"nv_inference_{k}", at * v, model=name, version=version, **labels) for k, v in values.items())


async def diagnose(servers, page, **configs):
    routes = SERVER | {f"/v2/models/{name}/versions/1/config": config for name, config in configs.items()}
    url, metrics_url = await servers.serve(routes=routes, missing=400), await servers.serve(page)
    return await servers.diagnose(url, metrics_url=metrics_url)


@pytest.mark.parametrize(
    ("load", "config", "utilization", "bottleneck", "advice"),
    [
        ({"rate": 300, "batch": 4, "queue_ms": 4}, DYNAMIC, 0.7, None, "No bottleneck"),
        ({"rate": 10}, DYNAMIC, 0.1, "too little traffic", "--model-repository"),
        ({"rate": 100, "queue_ms": 80}, {"max_batch_size": 8}, 0.9, "no batching", "add dynamic_batching { }."),
        ({"rate": 100, "queue_ms": 80}, {"max_batch_size": 0}, 0.9, "no batching", "and a max_batch_size"),
        ({"rate": 800, "batch": 8, "queue_ms": 80}, DYNAMIC, 0.9, "batch cap", "max_batch_size to 16"),
        ({"rate": 400, "batch": 4, "queue_ms": 80}, DYNAMIC, 0.3, "too few instances", "instance_group"),
        ({"rate": 400, "batch": 4, "queue_ms": 80}, DYNAMIC, 0.95, "out of capacity", "Add GPUs"),
        ({"rate": 40, "copy_ms": 12}, DYNAMIC, 0.3, "input and output copies", "--pinned-memory-pool-byte-size"),
        (
            {"rate": 10, "queue_ms": 100},
            DYNAMIC | {"dynamic_batching": {"max_queue_delay_microseconds": "100000"}},
            0.1,
            "queue delay",
            "lower max_queue_delay_microseconds",
        ),
    ],
)
async def test_bottlenecks(servers, load, config, utilization, bottleneck, advice):
    gpu = line("nv_gpu_utilization", utilization, gpu_uuid="GPU-0")
    report = await diagnose(servers, lambda at: model(at, **load) + gpu, m=config)
    assert (report.server, report.names) == ("Triton", [bottleneck] if bottleneck else [])
    assert advice in report.text


async def test_gpus_are_summed_and_versions_are_not(servers):
    def page(at):
        return "".join(model(at, 100, batch=2, gpu_uuid=each) for each in "ab") + model(at, 1, version="2")

    config = DYNAMIC | {"instance_group": [{"count": 2, "gpus": [0, 1]}]}
    first, second = (await diagnose(servers, page, m=config)).batched_models
    assert (first["requests"], first["batch_size"], first["instances"]) == (2000, 2, 4)
    assert first["busy_instances"] == pytest.approx(100 * 0.0092)  # 100 executions a second, of 9.2 ms each.
    assert (second["model"], second["requests"]) == ("m version 2", 10)


async def test_models_that_fill_the_server_together_are_not_idle(servers):
    def page(at):
        return model(at, 40, name="a") + model(at, 40, name="b")

    assert (await diagnose(servers, page, a=DYNAMIC, b=DYNAMIC)).names == []
    # An ensemble only repeats its steps' times.
    assert (await diagnose(servers, page, a=DYNAMIC, b={"ensemble_scheduling": {}})).names == ["too little traffic"]


async def test_summaries_stand_in_for_counters_and_their_absence_is_reported(servers):
    def page(suffix):
        return lambda at: model(at, 100, queue_ms=80).replace("_duration_us", suffix)

    assert (await diagnose(servers, page("_summary_us_sum"))).names == ["no batching"]
    report = await diagnose(servers, page("_unknown"))
    assert (report.names, "counter_latencies=true" in report.text) == ([], True)


@pytest.mark.parametrize(
    ("scheduled", "used", "advice"), [(64, 20, "max_batch_size to 128"), (10, 98, "kv_cache_free_gpu_mem_fraction")]
)
async def test_tensorrt_llm(servers, scheduled, used, advice):
    def page(at):
        requests = {"active": scheduled + 9, "scheduled": scheduled, "max": 64, "context": 0}.items()
        blocks = {"used": used, "max": 100, "tokens_per": 64}.items()
        labels = {"model": "m", "version": "1"}
        rows = [line("nv_trt_llm_request_metrics", value, request_type=kind, **labels) for kind, value in requests]
        rows += [line("nv_trt_llm_kv_cache_block_metrics", n, kv_cache_block_type=kind, **labels) for kind, n in blocks]
        return model(at, 5) + "".join(rows)

    (finding,) = (await diagnose(servers, page)).findings
    assert advice in finding["change"]


async def test_a_busy_vllm_backend_is_not_called_idle(servers):
    def page(at):
        return model(at, 1) + line("vllm:generation_tokens_total", 900 * at, model="m", version="1")

    report = await diagnose(servers, page)
    assert (report.server, report.names, "schedules its own requests" in report.text) == ("Triton", [], True)


async def test_the_metrics_port_alone_is_enough(servers):
    report = await servers.diagnose(await servers.serve(lambda at: model(at, 100, queue_ms=80), missing=400))
    assert (report.names, "The config of m" in report.text) == (["no batching"], True)


async def test_the_default_metrics_port_is_tried_only_beside_the_default_http_port(servers, monkeypatch):
    url, metrics_url = await servers.serve(routes=SERVER, missing=400), await servers.serve(lambda at: model(at, 1))
    monkeypatch.setattr(source, "_TRITON_METRICS_PORT", int(metrics_url.rpartition(":")[2]))
    with pytest.raises(BenchError, match=r"is Triton.*--allow-metrics.*--metrics-url"):
        await servers.watch(url)
    assert metrics_url not in servers.authorizations
    monkeypatch.setattr(source, "_TRITON_HTTP_PORT", int(url.rpartition(":")[2]))
    assert (await servers.diagnose(url, secret="key")).names == ["too little traffic"]
    assert servers.authorizations[metrics_url] == {None}
