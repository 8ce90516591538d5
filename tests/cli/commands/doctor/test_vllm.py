"""doctor on vLLM. The files in vllm/ are scrapes of a real server, and each says how it was started and loaded."""

import re
from pathlib import Path

import pytest

from tests.support.metric_servers import dcgm_page, line, read_recording
from trunkline_loadtest.errors import BenchError


async def replay(servers, name, change=str, **options):
    times, pages = read_recording(Path(__file__).parent / "vllm" / f"{name}.txt")
    return await servers.diagnose(await servers.serve(lambda index: change(pages[index])), times=times, **options)


def engine(at, running, waiting=0, usage=0.1, model="m", index="0", tokens_a_second=100):
    values = {"num_requests_running": running, "num_requests_waiting": waiting, "kv_cache_usage_perc": usage}
    values |= dict.fromkeys(("prompt_tokens_total", "generation_tokens_total"), at * tokens_a_second)
    return "".join(line(f"vllm:{name}", value, engine=index, model_name=model) for name, value in values.items())


@pytest.mark.parametrize(
    ("recording", "bottleneck", "advice"),
    [
        ("sequence-limit", "batch cap", "--max-num-seqs to 16"),
        ("kv-pressure", "KV pressure", "--gpu-memory-utilization"),
        ("token-budget", "token budget", "--max-num-batched-tokens"),
        ("prefix-caching-off", "prefix caching off", "--enable-prefix-caching"),
    ],
)
async def test_a_real_bottleneck_is_named_with_the_flag_to_change(servers, recording, bottleneck, advice):
    report = await replay(servers, recording)
    assert report.names == [bottleneck]
    assert advice in report.findings[0]["change"]


@pytest.mark.parametrize("recording", ["healthy", "prefix-caching-on"])
async def test_a_healthy_server_raises_no_alarm(servers, recording):
    report = await replay(servers, recording)
    assert (report.server, report.names) == ("vLLM", [])
    assert "No bottleneck was found." in report.text
    assert "--dcgm-url" in report.text.partition("What doctor cannot see")[2]


async def test_the_figures_are_the_differences_between_the_first_and_last_page(servers):
    _, pages = read_recording(Path(__file__).parent / "vllm/kv-pressure.txt")
    (model,) = (await replay(servers, "kv-pressure")).language_models
    for field, name in ("preemptions", "num_preemptions_total"), ("generated_tokens", "generation_tokens_total"):
        first, last = (float(re.search(rf"(?m)^vllm:{name}\S* (.*)", pages[index])[1]) for index in (0, -1))
        assert model[field] == last - first > 0
    assert model["kv_cache_tokens"] == 41 * 32


@pytest.mark.parametrize("recording", ["kv-pressure", "prefix-caching-on"])
async def test_older_names_give_the_same_report(servers, recording):
    def older(page):
        page = page.replace(":kv_cache_usage", ":gpu_cache_usage").replace(":prefix_cache", ":gpu_prefix_cache")
        return page.replace("inter_token_latency", "time_per_output_token").replace("kv_cache_size_tokens", "other")

    assert (await replay(servers, recording, older)).text == (await replay(servers, recording)).text


async def test_requests_that_only_wait_for_the_next_step_are_no_queue(servers):
    assert (await servers.diagnose(await servers.serve(lambda at: engine(at, 100 + at, waiting=2)))).names == []


async def test_engines_are_judged_apart(servers):
    url = await servers.serve(lambda at: engine(at, 32, waiting=20) + engine(at, 2, index="1"))
    report = await servers.diagnose(url)
    assert report.names == ["batch cap", "uneven fleet"]
    assert "on engine 0" in report.findings[0]["evidence"]
    assert report.language_models[0]["generated_tokens"] == 2000


async def test_an_idle_server_is_called_idle_even_with_prefix_caching_off(servers):
    def page(at):
        requests = line("vllm:request_success_total", at, model_name="m")
        cache = line("vllm:cache_config_info", 1, enable_prefix_caching="False")
        return engine(at, int(at == 3), tokens_a_second=500) + requests + cache

    assert (await servers.diagnose(await servers.serve(page))).names == ["too little traffic", "prefix caching off"]


async def test_a_server_is_idle_only_if_all_its_models_are(servers):
    for running, expected in (0, ["too little traffic"]), (20, []):
        url = await servers.serve(lambda at, n=running: engine(0, 0, model="a") + engine(at * n, n, model="b"))
        assert (await servers.diagnose(url)).names == expected


@pytest.mark.parametrize(("seconds_a_prefill", "expected"), [(0.02, "batch cap"), (0.1, "token budget")])
async def test_a_steady_batch_is_a_cap_unless_prompts_are_chunked(servers, seconds_a_prefill, expected):
    """Each second has 50 steps of 500 tokens, and ends 100 requests."""
    rates = {"iteration_tokens_total_count": 50, "iteration_tokens_total_sum": 25_000, "request_success_total": 100}
    rates |= {"request_prefill_time_seconds_sum": 100 * seconds_a_prefill, "request_inference_time_seconds_sum": 100}

    def page(at):
        return engine(at, 100, 50) + "".join(line(f"vllm:{key}", at * n, model_name="m") for key, n in rates.items())

    assert (await servers.diagnose(await servers.serve(page))).names == [expected]


@pytest.mark.parametrize(("newest", "expected"), [("a,b,c", "adapter slots"), ("a,b", "batch cap")])
async def test_only_the_newest_state_of_the_adapters_counts(servers, newest, expected):
    def page(at):
        states = ("a,b,c,d", 100), (newest, 200 + at), ("", 50)
        return engine(at, 4, waiting=9) + "".join(
            line("vllm:lora_requests_info", time, max_lora="2", running_lora_adapters=each, waiting_lora_adapters=each)
            for each, time in states
        )

    assert (await servers.diagnose(await servers.serve(page))).names == [expected]


async def test_a_restart_loses_no_counts_and_is_reported(servers):
    counts = [1000, 1001, 1002, None, None, 1, 2]
    url = await servers.serve(lambda at: counts[at] and engine(counts[at], 20))
    report = await servers.diagnose(url, times=range(7))
    assert report.language_models[0]["generated_tokens"] == 400
    assert "2 of 7 scrapes" in report.text
    assert "counters were reset" in report.text


async def test_a_load_balancer_is_noticed(servers):
    url = await servers.serve(lambda at: engine(at + 1000 * (at % 2), 20))
    assert "load balancer" in (await servers.diagnose(url)).text


async def test_a_server_that_makes_no_progress_gets_no_verdict(servers):
    report = await servers.diagnose(await servers.serve(lambda _: engine(5, 8, waiting=3)))
    assert (report.names, "is stuck" in report.text) == ([], True)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"DCGM_FI_DEV_GPU_UTIL": [95], "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": [0.3]}, []),
        ({"DCGM_FI_DEV_GPU_UTIL": [95], "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": [0.02]}, ["too little traffic"]),
        ({"DCGM_FI_DEV_GPU_UTIL_RATIO": [0.95], "DCGM_FI_PROF_TENSOR_UTIL_RATIO": [0.02]}, ["too little traffic"]),
        ({"DCGM_FI_DEV_GPU_UTIL": [30]}, ["CPU-bound server"]),
        ({"DCGM_FI_DEV_GPU_UTIL_RATIO": [0.3]}, ["CPU-bound server"]),
        ({"dcgm_gpu_utilization": [30]}, ["CPU-bound server"]),
        ({"DCGM_FI_DEV_GPU_UTIL": [30, 95]}, []),  # The second GPU may be the server's.
        ({"DCGM_FI_DEV_GPU_UTIL": [2147483634], "DCGM_FI_PROF_GR_ENGINE_ACTIVE": [0.3]}, ["CPU-bound server"]),
    ],
)
async def test_what_the_gpu_adds_to_a_healthy_server(servers, fields, expected):
    assert (await replay(servers, "healthy", dcgm_url=await servers.serve(dcgm_page(**fields)))).names == expected


async def test_a_larger_batch_is_not_advised_for_a_saturated_gpu(servers):
    page = dcgm_page(DCGM_FI_DEV_GPU_UTIL=[100, 0], DCGM_FI_PROF_PIPE_TENSOR_ACTIVE=[0.7, 0])
    report = await replay(servers, "sequence-limit", dcgm_url=await servers.serve(page))
    assert report.names == ["out of capacity"]
    assert report.findings[0]["change"].endswith("Idle GPUs on this machine: 1.")


async def test_gpus_are_chosen_by_index_or_uuid(servers):
    exporter = await servers.serve(dcgm_page(DCGM_FI_DEV_GPU_UTIL=[30, 95], DCGM_FI_DEV_FB_USED=[2048, 0]))
    for name in "0", "GPU-0":
        report = await replay(servers, "healthy", dcgm_url=exporter.removeprefix("http://"), dcgm_gpus=[name])
        assert (report.names, [gpu["used_bytes"] for gpu in report.gpus]) == (["CPU-bound server"], [2 << 30])
    with pytest.raises(BenchError, match="--dcgm-gpu 2: the exporter has GPUs 0 and 1"):
        await replay(servers, "healthy", dcgm_url=exporter, dcgm_gpus=["2"])


async def test_mig_slices_are_gpus_and_pods_are_not(servers):
    rows = ("1", "a", 0.2), ("1", "b", 0.2), ("2", "c", 0.9)
    text = "".join(
        line("DCGM_FI_PROF_GR_ENGINE_ACTIVE", value, gpu="0", UUID="GPU-0", GPU_I_ID=mig, pod=pod)
        for mig, pod, value in rows
    )
    report = await replay(servers, "healthy", dcgm_url=await servers.serve(lambda _: text))
    assert {gpu["index"]: gpu["utilization"] for gpu in report.gpus} == pytest.approx({"0:1": 0.2, "0:2": 0.9})
