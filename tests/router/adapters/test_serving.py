"""Requests for LoRA adapters, through real routers and workers with fake runners."""

import asyncio
import json
import os
import shutil
import threading
from functools import partial

import grpc
import pytest

from tests.support.cluster import collect, http_get, joined, read_metrics, until
from tests.support.fake_adapters import add_lora_worker, expected_tokens, read_adapter, write_adapter
from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1.inference_pb2 import ListModelsRequest

pytestmark = pytest.mark.usefixtures("fast_workers")
PROMPT = list(range(10, 50))


async def generate(client, model, count=4, **options):
    return await client.generate(PROMPT, model=model, max_tokens=count, ignore_eos=True, **options)


async def check(client, model, content, **options):
    response = await generate(client, model, **options)
    assert (response.model, joined([response])) == (model, expected_tokens(PROMPT, content, 4))
    return response


async def failure(client, model):
    with pytest.raises(TrunklineError) as raised:
        await generate(client, model)
    return raised.value


async def start(cluster, folder, workers=1, router=(), **options):
    for _ in range(workers):
        await add_lora_worker(cluster, folder, **options)
    return (await cluster.add_router(**dict(router))).client


async def test_more_adapters_than_slots_or_host_memory_are_all_served(cluster, tmp_path):
    names = [f"team/{index}" for index in range(12)]
    for name in names:
        write_adapter(tmp_path / name, name)
    client = await start(cluster, tmp_path, slots=2, host=3)
    await asyncio.gather(check(client, "fake", None), *(check(client, name, name) for name in names * 3))
    await until(cluster.is_idle)
    metrics = await read_metrics(cluster.workers[0].endpoint.http_address)
    assert (metrics["trunkline_lora_host_adapters"], metrics["trunkline_lora_waiting_adapters"]) == (3, 0)
    assert metrics["trunkline_lora_loads_total"] >= 12
    text = (await http_get(cluster.router.endpoint.http_address, "/metrics"))[1]
    assert "team/" not in text
    assert 'code="OK",model_name="fake"} 37' in text


async def test_another_base_model_is_logged_once(cluster, tmp_path, caplog):
    client = await start(cluster, tmp_path)
    for name, base in (("own", "org/fake"), ("first", "org/other"), ("second", "org/other")):
        write_adapter(tmp_path / name, name, base)
        await check(client, name, name)
    assert [each.args[0] for each in caplog.records if "was made for" in each.msg] == ["first"]


async def test_every_front_takes_an_adapter_and_lists_it_with_its_parent(cluster, tmp_path):
    write_adapter(tmp_path / "dir/org/sql", "sql")
    modules = {"module": write_adapter(tmp_path / "elsewhere", "module")}
    client = await start(
        cluster, tmp_path / "dir", modules=modules, config={"chat_template": "{{messages[0].content}}"}
    )
    await check(client, "module", "module")
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}
    bodies = {
        "/v1/completions": {"prompt": "hi", "max_tokens": 4},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "hi", "max_output_tokens": 16},
    }
    for path, body in bodies.items():
        status, reply = await cluster.post(path, body | {"model": "org/sql"})
        assert (status, reply["model"]) == (200, "org/sql")
    rows = [new for plan in cluster.workers[0].runner.plans for new in plan.new_sequences]
    assert [row.adapter_slot for row in rows] == [1, 2, 2, 2, 2]
    counted = ("/tokenize", {"prompt": "hi"}), ("/detokenize", {"tokens": [9]}), ("/v1/messages/count_tokens", chat)
    for path, body in counted:
        assert await cluster.post(path, body | {"model": "org/sql"}) == await cluster.post(
            path, body | {"model": "fake"}
        )
    assert await client.tokenize("hi", model="org/sql") == await client.tokenize("hi")

    expected = [("fake", None), ("module", "fake"), ("org/sql", "fake")]
    assert [(card.id, card.parent) async for card in cluster.sdk().models.list()] == expected
    assert [
        (e.name, e.parent or None) for e in (await cluster.stub().ListModels(ListModelsRequest())).models
    ] == expected
    assert (await cluster.sdk().models.retrieve("org/sql")).parent == "fake"


async def test_the_prefix_cache_follows_the_content_and_not_the_name(cluster, tmp_path):
    write_adapter(tmp_path / "a", "first")
    write_adapter(tmp_path / "copy", "first")
    client = await start(cluster, tmp_path)
    await check(client, "fake", None)
    assert (await check(client, "a", "first")).usage.cached_tokens == 0
    hit = await check(client, "copy", "first")
    assert hit.usage.cached_tokens == hit.routing.predicted_cached_tokens == 32
    for content in ("again", "third"):  # In place, at once, and of the same size.
        (tmp_path / "a/adapter_model.safetensors").write_text(content)
        assert (await check(client, "a", content)).usage.cached_tokens == 0


async def test_a_name_never_reaches_outside_the_folder(cluster, tmp_path):
    folder, secret = tmp_path / "dir", write_adapter(tmp_path / "dir-secret", "secret")
    write_adapter(folder / "good", "good")
    write_adapter(folder / ".hidden", "hidden")
    (folder / "outside").symlink_to(secret)
    (folder / "inside").symlink_to("good")
    (folder / "loop").symlink_to("loop")
    (linked := write_adapter(folder / "linked", "") / "adapter_model.safetensors").unlink()
    linked.symlink_to(secret / "adapter_model.safetensors")
    client = await start(cluster, folder)
    await check(client, "inside", "good")
    names = "../dir-secret", "good/../../dir-secret", str(secret), str(folder / "good"), "outside", ".hidden", "loop"
    for name in (*names, ".", "good/", "good\0", "x" * 256, "x" * 5000):
        assert (await failure(client, name)).code is grpc.StatusCode.NOT_FOUND, name
    assert "a link to a file outside --lora-dir" in (await failure(client, "linked")).message
    assert [card.id async for card in cluster.sdk().models.list()] == ["fake", "good", "inside"]


async def test_a_bad_adapter_fails_alone_with_its_cause_and_is_read_once(cluster, tmp_path):
    for name in ("good", "bad", "pipe", "json"):
        write_adapter(tmp_path / name, name)
    (tmp_path / "json/adapter_config.json").write_text("{")
    (tmp_path / "pipe/adapter_model.safetensors").unlink()
    os.mkfifo(tmp_path / "pipe/adapter_model.safetensors")
    client = await start(cluster, tmp_path)
    for name, cause in [("bad", "use_dora"), ("bad", "use_dora"), ("pipe", "regular file"), ("json", "not valid JSON")]:
        error, _ = await asyncio.gather(failure(client, name), check(client, "good", "good"))
        assert (error.code, cause in error.message) == (grpc.StatusCode.INVALID_ARGUMENT, True), error
    assert (await read_metrics(cluster.workers[0].endpoint.http_address))["trunkline_lora_load_failures_total"] == 1
    write_adapter(tmp_path / "bad", "mended")
    await check(client, "bad", "mended")


async def test_a_slow_load_delays_no_other_request_and_may_be_abandoned(cluster, tmp_path):
    began, may_end = threading.Event(), threading.Event()

    def read(folder):
        if folder.name == "slow":
            began.set()
            may_end.wait(120)
        return read_adapter(folder)

    for name in ("quick", "slow"):
        write_adapter(tmp_path / name, name)
    client = await start(cluster, tmp_path, read=read)
    await check(client, "quick", "quick")
    abandoned, slow = (asyncio.create_task(check(client, "slow", "slow")) for _ in range(2))
    await until(began.is_set)
    await asyncio.gather(check(client, "quick", "quick"), check(client, "fake", None))
    abandoned.cancel()
    may_end.set()
    await slow


@pytest.mark.parametrize("others", [["other", "first"], ["other"]])
async def test_a_stream_keeps_its_content_and_moves_only_to_a_worker_that_has_it(cluster, tmp_path, others):
    write_adapter(tmp_path / "own/a", "first")
    client, (worker,) = await start(cluster, tmp_path / "own"), cluster.workers
    worker.runner.close_at = 3
    stream = asyncio.create_task(collect(client.stream(PROMPT, model="a", max_tokens=12, ignore_eos=True)))
    await until(lambda: not worker.runner.gate.is_set())
    shutil.rmtree(tmp_path / "own/a")
    worker.runner.close_at = 6
    worker.runner.gate.set()
    await until(lambda: worker.runner.num_steps == 6)
    for content in others:
        write_adapter(tmp_path / content / "a", content)
        cluster.router.add_worker((await add_lora_worker(cluster, tmp_path / content)).endpoint.grpc_address)
    cluster.router.add_worker((plain := await cluster.add_worker()).endpoint.grpc_address)
    await until(lambda: len(cluster.connections()) == 2 + len(others))
    await cluster.stop_worker(worker)
    if "first" in others:
        assert joined(await stream) == expected_tokens(PROMPT, "first", 12)
    else:
        with pytest.raises(TrunklineError, match="UNAVAILABLE: model: the adapter 'a' was replaced or removed"):
            await stream
    assert plain.runner.num_steps == 0


async def test_an_adapters_requests_stay_on_the_worker_that_has_loaded_it(cluster, tmp_path):
    for name in "abcd":
        write_adapter(tmp_path / name, name)
    for _ in range(3):  # With a slot for each adapter, a late report of those in use changes no cost.
        await add_lora_worker(cluster, tmp_path, slots=4)
    routers = [await cluster.add_router() for _ in range(2)]

    def have_heard_of(count):
        held = (router.dispatcher.adapters.links.held["fake"].values() for router in routers)
        return all(sum(len(each.loaded) for each in workers) >= count for workers in held)

    for index in range(16):
        await routers[index // 4 % 2].client.generate([index + 5] * 20, model="abcd"[index % 4], max_tokens=1)
        await until(cluster.is_idle)
        await until(partial(have_heard_of, min(index + 1, 4)))
    loads = [(await read_metrics(each.endpoint.http_address))["trunkline_lora_loads_total"] for each in cluster.workers]
    assert sum(loads) == 4


async def test_with_several_models_an_adapter_goes_to_the_one_that_it_names(cluster, tmp_path):
    write_adapter(tmp_path / "for-second", "x", base="second")
    write_adapter(tmp_path / "unclear", "y", base="/some/path")
    first, second = [await add_lora_worker(cluster, tmp_path, name=name) for name in ("first", "second")]
    client = (await cluster.add_router()).client
    await check(client, "for-second", "x")
    assert "could be for first or second" in (await failure(client, "unclear")).message
    await cluster.stop_worker(second)
    await until(lambda: len(cluster.connections()) == 1)
    assert (await failure(client, "for-second")).code is grpc.StatusCode.UNAVAILABLE
    assert first.runner.num_steps == 0


async def test_vllms_metric_names_the_running_and_the_waiting_adapters(cluster, tmp_path):
    for name in "ab":
        write_adapter(tmp_path / name, name)
    client, (worker,) = await start(cluster, tmp_path, slots=1, router={"vllm_metrics": True}), cluster.workers
    worker.runner.close_at = 3
    running = asyncio.create_task(generate(client, "a", 8))
    await until(lambda: not worker.runner.gate.is_set())
    waiting = asyncio.create_task(generate(client, "b"))
    (link,) = cluster.router.dispatcher.adapters.links.links.values()
    await until(lambda: (link.report.running_names, link.report.waiting_names) == (["a"], ["b"]))
    text = (await http_get(cluster.router.endpoint.http_address, "/metrics"))[1]
    assert 'vllm:lora_requests_info{max_lora="1",running_lora_adapters="a",waiting_lora_adapters="b"}' in text
    worker.runner.gate.set()
    await asyncio.gather(running, waiting)


async def test_an_adapter_works_with_a_grammar(cluster, tmp_path):
    write_adapter(tmp_path / "a", "a")
    client = await start(cluster, tmp_path)
    response = await client.generate(PROMPT, model="a", json_schema={"enum": ["x", "y"]}, n=2)
    assert {json.loads(choice.text) for choice in response.choices} <= {"x", "y"}
    assert {new.adapter_slot for plan in cluster.workers[0].runner.plans for new in plan.new_sequences} == {1}
