"""`trunkline bench` against a real router and a fake OpenAI-compatible server."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from aiohttp import web

from tests.support import CACHE_DIR
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import load
from trunkline_loadtest.bench import throughput
from trunkline_loadtest.bench.baselines.roofline import Ceilings
from trunkline_loadtest.bench.report import to_table
from trunkline_loadtest.bench.synthetic.workloads import WORKLOADS
from trunkline_loadtest.errors import BenchError


@pytest.fixture
async def openai_server(cluster):
    """A fake third-party server. It records the prompts, and misbehaves as `state` tells it to."""
    state = {"prompts": [], "models": [], "missing": 0, "status": 200}

    async def models(_):
        return web.json_response({"data": [{"id": "peer"}]})

    async def completions(request):
        body = await request.json()
        state["prompts"].append(body["prompt"])
        state["models"].append(body["model"])
        count = body["max_tokens"] - state["missing"]
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": count}
        events = [{"choices": [{"text": "x"}]}] * count + [{"choices": [], "usage": usage}]
        text = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)
        return web.Response(text=f": hello\n\n{text}data: [DONE]\n\n", status=state["status"])

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", completions)])
    runner = web.AppRunner(app)
    await runner.setup()
    cluster.stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}", state


@pytest.fixture
def config(tmp_path):
    return throughput.BenchConfig(
        targets=[], workloads=[WORKLOADS["rag"]], cache_dir=CACHE_DIR, checkpoint=str(make_checkpoint(tmp_path)), seed=1
    )


async def test_both_kinds_of_target_get_the_same_work(cluster, openai_server, config, monkeypatch):
    monkeypatch.setattr(throughput, "measure_ceilings", lambda *_: Ceilings(2, 1e9, 1e9))
    url, state = openai_server
    await cluster.start(budget=512)
    result = await throughput.measure(replace(config, targets=[cluster.router.endpoint.grpc_address, url]), print)
    ours, peer = (each.median for each in result.results)
    assert (ours.hit_rate, peer.hit_rate) == (28 * 1024 / (32 * 1056), None)
    admitted = [list(admission.token_ids) for plan in cluster.worker.runner.plans for admission in plan.new_sequences]
    assert sorted(admitted) == sorted(state["prompts"])
    assert "85%" in to_table(result).splitlines()[1]


@pytest.mark.parametrize(("fault", "message"), [({"missing": 1}, "7 of 8 tokens"), ({"status": 429}, "HTTP 429")])
async def test_a_server_that_does_less_work_gets_no_figure(openai_server, config, fault, message):
    url, state = openai_server
    state.update(fault)
    with pytest.raises(BenchError, match=message):
        await throughput.measure(replace(config, targets=[f"{url}/v1/"]), print)


async def test_random_adapters_take_turns_after_the_base_model(openai_server, config, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(throughput, "measure_ceilings", lambda *_: Ceilings(2, 1e9, 1e9))
    (url, state), folder = openai_server, tmp_path_factory.mktemp("adapters")
    read, digests = load(config.checkpoint, enable_lora=True, kernels="torch").read_adapter, set()
    config = replace(config, targets=[url], workloads=[WORKLOADS["batch"]], lora_dir=folder, num_random_adapters=4)
    result = await throughput.measure(
        config, lambda _: digests.update(read(each).digest for each in folder.glob("*/*"))
    )
    assert state["models"][-64:-32] == ["peer"] * 32
    assert list(Counter(state["models"][-32:]).values()) == [8] * len(digests) == [8] * 4
    base, adapted = result.results
    assert adapted.share_of_base == adapted.median.tokens_per_second / base.median.tokens_per_second
    assert "batch, 4 adapters" in to_table(result)
    assert not list(folder.iterdir())
