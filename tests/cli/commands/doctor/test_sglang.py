"""doctor on SGLang. The pages are written here, with the names and labels of SGLang's metrics collector."""

import pytest

from tests.support.metric_servers import line

INFO = {
    "api_key": "hunter2",
    "chunked_prefill_size": 8192,
    "disable_radix_cache": False,
    "max_running_requests": None,
    "internal_states": [{"effective_max_running_requests_per_dp": 48}],
}


def scheduler(at, running, waiting=0, usage=0.3, prefill=1000, retracted=0, adapters=0, **ranks):
    labels = {"model_name": "m", "engine_type": "unified", "tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"} | ranks
    values = {"num_running_reqs": running, "num_queue_reqs": waiting, "token_usage": usage}
    values |= {"num_retracted_requests_total": retracted} if retracted else {}  # It appears at the first retraction.
    values |= {"lora_pool_slots_used": adapters, "lora_pool_slots_total": 4} if adapters else {}
    modes = {"decode": 500, "prefill_compute": prefill, "prefill_cache": 0}
    return "".join(line(f"sglang:{name}", value, **labels) for name, value in values.items()) + "".join(
        line("sglang:realtime_tokens_total", at * rate, mode=mode, **labels) for mode, rate in modes.items()
    )


def requests(at):
    return "".join(
        line("sglang:num_requests_total", at, model_name="m", is_streaming=each) for each in ("true", "false")
    )


@pytest.mark.parametrize(
    ("load", "info", "bottleneck", "advice"),
    [
        ({"running": 30}, {}, None, "No bottleneck"),
        ({"running": 48, "waiting": 9}, {}, "batch cap", "--max-running-requests to 96"),
        ({"running": 20, "waiting": 9, "usage": 0.97}, {}, "KV pressure", "--mem-fraction-static"),
        ({"running": 20, "waiting": 9}, {}, "cautious admission", "--schedule-conservativeness to 0.3"),
        ({"running": 20, "waiting": 9, "adapters": 4}, {}, "adapter slots", "--max-loras-per-batch"),
        ({"running": 3, "waiting": 9, "prefill": 9000}, {}, "out of capacity", "--dp-size"),
        ({"running": 3, "waiting": 9, "prefill": 9000}, {"chunked_prefill_size": 256}, "token budget", "--chunked-"),
        ({"running": 30}, {"disable_radix_cache": True}, "prefix caching off", "remove --disable-radix-cache"),
    ],
)
async def test_bottlenecks(servers, load, info, bottleneck, advice):
    url = await servers.serve(lambda at: scheduler(at, **load) + requests(at), {"/server_info": INFO | info})
    report = await servers.diagnose(url)
    assert (report.server, report.names) == ("SGLang", [bottleneck] if bottleneck else [])
    assert advice in report.text
    assert "hunter2" not in str(report)


async def test_a_counter_that_appears_during_the_watch_started_from_zero(servers):
    report = await servers.diagnose(await servers.serve(lambda at: scheduler(at, 20, retracted=7 * (at > 4))))
    assert (report.names, report.language_models[0]["preemptions"]) == (["KV pressure"], 7)


async def test_ranks_and_priorities_are_not_counted_twice(servers):
    def page(at):
        ranks = [scheduler(at, 10, dp_rank=str(rank // 2), tp_rank=str(rank), priority="") for rank in range(4)]
        return "".join(ranks) + scheduler(at, 4, dp_rank="0", priority="1")

    (model,) = (await servers.diagnose(await servers.serve(page))).language_models
    assert [(each["name"], each["running"]) for each in model["engines"]] == [("0", 10), ("1", 10)]
    assert model["generated_tokens"] == 2 * 500 * 10


@pytest.mark.parametrize("prefix", ["sglang:", "sglang_"])
async def test_an_older_server(servers, prefix):
    def page(at):
        values = {"num_running_reqs": 48, "num_queue_reqs": 5, "token_usage": 0.2, "prompt_tokens_total": 400 * at}
        values |= {"generation_tokens_total": 200 * at, "cached_tokens_total": 100 * at}
        buckets = [("0.01", 0), ("0.02", 50 * at), ("+Inf", 50 * at)]
        return "".join(line(prefix + name, value, model_name="m") for name, value in values.items()) + "".join(
            line(f"{prefix}time_per_output_token_seconds_bucket", count, le=le, model_name="m") for le, count in buckets
        )

    report = await servers.diagnose(await servers.serve(page, {"/get_server_info": {"max_running_requests": 48}}))
    (model,) = report.language_models
    assert (report.names, model["max_num_seqs"], model["hit_rate"]) == (["batch cap"], 48, 0.25)
    assert model["inter_token_seconds"]["p50"] == pytest.approx(0.015)


async def test_gauges_that_an_idle_server_left_behind_are_not_load(servers):
    report = await servers.diagnose(await servers.serve(lambda _: scheduler(5, 48, waiting=2)))
    assert (report.names, "old gauges" in report.text) == (["too little traffic"], True)


@pytest.mark.parametrize("info", [None, [], {"internal_states": 3, "max_running_requests": -1}])
async def test_without_its_settings_the_limit_is_inferred(servers, info):
    report = await servers.diagnose(await servers.serve(lambda at: scheduler(at, 40, 9), {"/server_info": info}))
    assert (report.names, "/server_info did not give them" in report.text) == (["batch cap"], True)
