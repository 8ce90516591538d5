"""Servers that doctor cannot diagnose, and pages that are malformed or too large."""

import pytest

from tests.support.metric_servers import dcgm_page, line
from trunkline.commands.doctor import polling
from trunkline.commands.doctor.external import history
from trunkline_loadtest.client.http import MAX_PAGE_BYTES
from trunkline_loadtest.errors import BenchError

IDLE = line("vllm:num_requests_running", 0, model_name="m")
EXPORTER = dcgm_page(DCGM_FI_DEV_GPU_UTIL=[0])


def owned_by(name):
    return {"/v1/models": {"data": [{"id": "m", "owned_by": name}]}}


@pytest.mark.parametrize(
    ("page", "routes", "message"),
    [
        (lambda _: "process_open_fds 9\n", owned_by("vllm"), "without --disable-log-stats"),
        (None, owned_by("sglang"), "with --enable-metrics"),
        (
            lambda _: "<html>",
            {"/v2": [], "/v1/models": {"data": []}},
            "no metrics of Trunkline, vLLM, SGLang or Triton",
        ),
        (EXPORTER, {}, "give it as --dcgm-url"),
        (lambda _: None, {}, "HTTP 503"),
        (lambda at: None if at else IDLE, {}, "could be read only once.*HTTP 503"),
        (lambda _: line("nv_cpu_utilization", 0), {}, "Triton has metrics for no model"),
        (lambda _: 'vllm:num_requests_running{model_name="m"} many\n', {}, "not in the Prometheus text format"),
        (lambda _: IDLE + "#" * MAX_PAGE_BYTES, {}, "larger than 32 MiB"),
    ],
)
async def test_the_error_names_the_cause(servers, page, routes, message):
    with pytest.raises(BenchError, match=message):
        await servers.diagnose(await servers.serve(page, routes))


async def test_a_wrong_exporter_is_refused_at_the_start(servers):
    url = await servers.serve(lambda _: IDLE)
    with pytest.raises(BenchError, match=r"--dcgm-url: .* has no metrics of a DCGM exporter"):
        await servers.watch(url, dcgm_url=url)
    with pytest.raises(BenchError, match=r"--dcgm-url: .* HTTP 404"):
        await servers.watch(url, dcgm_url=await servers.serve())


async def test_the_api_key_goes_only_to_the_server(servers):
    url, exporter = await servers.serve(lambda _: IDLE), await servers.serve(EXPORTER)
    await servers.watch(url, secret="key", dcgm_url=exporter)
    assert servers.authorizations == {url: {"Bearer key"}, exporter: {None}}


async def test_labels_stay_text(servers):
    name = "é\x1b[2J\u202e\r\\nBottleneck: none"
    report = await servers.diagnose(await servers.serve(lambda _: IDLE.replace('"m"', f'"{name}"')))
    assert report.text.startswith(r"é\x1b[2J\u202e\r\nBottleneck: none on vLLM")
    assert report.language_models[0]["model"] == name.replace("\\n", "\n")


async def test_unknown_values_are_left_out(servers):
    odd = [line("vllm:num_requests_waiting", each, model_name="m", engine=each) for each in ("NaN", "+Inf", "-1")]
    odd += [line("vllm:time_to_first_token_seconds_bucket", "{}", model_name="m", le=each) for each in ("x", "NaN")]
    report = await servers.diagnose(await servers.serve(lambda at: IDLE + "".join(odd).replace("{}", str(at))))
    assert (report.names, report.language_models[0]["first_token_seconds"]) == (["too little traffic"], None)


def test_series_are_limited_over_the_whole_watch(monkeypatch):
    monkeypatch.setattr(history, "MAX_SERIES", 10)
    parser = history.Parser("wanted")
    for scrape in range(10):
        assert len(parser.parse(line("wanted", 1, id=str(scrape)) + line("other", 1) * 20)) == 1
    with pytest.raises(BenchError, match="more than 10 series"):
        parser.parse(line("wanted", 1, id="new"))


async def test_a_long_watch_keeps_few_scrapes_and_every_count(servers, monkeypatch):
    monkeypatch.setattr(polling, "_MAX_SCRAPES", 8)
    url = await servers.serve(lambda at: IDLE + line("vllm:request_success_total", at, model_name="m"))
    watch = await servers.watch(url, times=range(31))
    assert len(watch._recording.scrapes) <= 9
    assert "30 requests in 30 s" in watch.report(as_json=False)
