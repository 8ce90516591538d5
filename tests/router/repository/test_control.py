"""Tests loading, unloading and polling, across workers and routers."""

import asyncio
import itertools
import os
import shutil

import pytest

from tests.support import oneshots, repositories
from tests.support.cluster import http_get, read_metrics, until
from tests.support.repositories import (
    add_worker,
    connect,
    declare,
    failure,
    index,
    infer,
    save_config,
    save_ensemble,
    save_scaler,
    step,
    stub,
)
from trunkline_protos.kserve import kserve_pb2 as pb
from trunkline_router.api.auth import parse_keys
from trunkline_worker.config import EngineConfig, StartupError, WorkerConfig
from trunkline_worker.config.repository_flags import RepositoryFlags

EXPLICIT = {"model_control_mode": "explicit"}
X_TO_Y = declare("input", "x", "INT64", [-1, -1]) + declare("output", "y", "INT64", [-1, -1])


def load(service, name, **fields):
    return service.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name=name, **fields))


def unload(service, name, **fields):
    return service.RepositoryModelUnload(pb.RepositoryModelUnloadRequest(model_name=name, **fields))


def loaded(worker):
    return set(worker.service.one_shots.loaded)


def served(router):
    return {name: len(model.balancer.views) for name, model in router.dispatcher.registry.models.items()}


async def test_loads_and_unloads_reach_every_worker_and_router_and_outlast_each(cluster, tmp_path):
    save_scaler(tmp_path / "double", 2)
    flags = EXPLICIT | {"load_model": ("double",)}
    workers = [await add_worker(cluster, tmp_path, **flags) for _ in range(2)]
    first, second = cluster.router, await cluster.add_router()
    for worker in workers:
        await connect(cluster, second, worker)
    save_scaler(tmp_path / "triple", 3)
    assert await index(stub(cluster)) == {"double": ("READY", ""), "triple": ("", "")}
    assert "NOT_FOUND: model: triple is in the repository" in await failure(infer(stub(cluster), "triple", x=[[1]]))

    await load(stub(cluster, first), "triple")
    assert served(first) == {"double": 2, "triple": 2}
    await unload(stub(cluster, second), "double")
    assert (served(second), list(map(loaded, workers))) == ({"triple": 2}, [{"triple"}] * 2)
    await until(lambda: served(first) == {"triple": 2})

    # Every worker is replaced, and the new one starts with the model that was unloaded.
    for worker in workers:
        await worker.stack.aclose()
    await until(lambda: not cluster.connections(first))
    replacement = await add_worker(cluster, tmp_path, **flags)
    assert "double" not in served(first)
    await until(lambda: loaded(replacement) == {"triple"})

    # Then every router is replaced, and the new one passes on what it learns from that worker.
    for router in (first, second):
        await router.stack.aclose()
    cluster.routers.clear()
    await connect(cluster, await cluster.add_router(), replacement)
    newest = await add_worker(cluster, tmp_path, **flags)
    await until(lambda: served(cluster.router) == {"triple": 2})
    assert (loaded(newest), await infer(stub(cluster), "triple", x=[[5]])) == ({"triple"}, {"y": [[15]]})
    assert await index(stub(cluster)) == {"double": ("UNAVAILABLE", "unloaded"), "triple": ("READY", "")}


async def test_reloads_lose_no_request_and_an_ensemble_never_mixes_revisions(cluster, tmp_path):
    save_scaler(tmp_path / "scale", 2)
    steps = step("scale", {"x": "x"}, {"y": "t"}), step("scale", {"x": "t"}, {"y": "y"})
    save_ensemble(tmp_path / "twice", X_TO_Y, *steps)
    for _ in range(2):
        await add_worker(cluster, tmp_path, load_model=("twice",), **EXPLICIT)
    service, seen, is_done = stub(cluster), {"scale": set(), "twice": set()}, asyncio.Event()

    async def repeat(name):
        while not is_done.is_set():
            seen[name].add((await infer(service, name, x=[[1]]))["y"][0][0])

    async with asyncio.TaskGroup() as group:
        for name in itertools.islice(itertools.cycle(seen), 8):
            group.create_task(repeat(name))
        await until(lambda: 4 in seen["twice"] and 2 in seen["scale"])
        for version, factor in ((2, 3), (3, 5), (4, 7)):
            save_scaler(tmp_path / "scale", factor, version)
            await load(service, "scale")
            assert await infer(service, "twice", x=[[1]]) == {"y": [[factor**2]]}
            await until(lambda factor=factor: factor**2 in seen["twice"] and factor in seen["scale"])
        is_done.set()
    assert seen == {"scale": {2, 3, 5, 7}, "twice": {4, 9, 25, 49}}


async def test_an_unload_finishes_running_requests_and_takes_an_ensembles_own_steps(cluster, tmp_path):
    for name, factor in (("double", 2), ("triple", 3)):
        save_scaler(tmp_path / name, factor)
    double = step("double", {"x": "t"}, {"y": "y"})
    save_ensemble(tmp_path / "six", X_TO_Y, step("triple", {"x": "x"}, {"y": "t"}), double)
    save_ensemble(tmp_path / "two", X_TO_Y, step("double", {"x": "x"}, {"y": "y"}))
    worker, service = await add_worker(cluster, tmp_path, **EXPLICIT), stub(cluster)
    assert await http_get(cluster.router.endpoint.http_address, "/v2/health/ready") == (200, '{"ready": true}')
    for name in ("six", "two"):
        assert await cluster.post(f"/v2/repository/models/{name}/load") == (200, "")
    event, sizes = oneshots.gate(worker.service.one_shots.loaded["triple"].versions[0])
    running = asyncio.ensure_future(infer(service, "six", x=[[1]]))
    await until(lambda: sizes)
    await cluster.post("/v2/repository/models/six/unload", {"parameters": {"unload_dependents": True}})
    assert loaded(worker) == {"two", "double"}
    await unload(service, "double")
    event.set()
    assert await running == {"y": [[6]]}
    assert "its step double is not loaded" in await failure(infer(service, "two", x=[[1]]))
    await load(service, "double")
    assert await cluster.post("/v2/repository/index", {"ready": True}) == (
        200,
        [{"name": name, "version": "1", "state": "READY"} for name in ("double", "two")],
    )


async def test_a_failed_reload_keeps_the_old_files_and_a_lone_worker_cannot_switch_the_fleet(cluster, tmp_path):
    save_scaler(tmp_path / "scale", 2)
    flags = EXPLICIT | {"load_model": ("*",)}
    old, service = await add_worker(cluster, tmp_path, **flags), stub(cluster)
    save_config(tmp_path / "scale", "sequence_batching {}")
    assert "failed to load on 1 of 1 workers" in (message := await failure(load(service, "scale")))
    assert message.endswith("line 1: sequence_batching is not supported")
    assert (await read_metrics(old.endpoint.http_address))["trunkline_repository_load_failed"] == 1

    (tmp_path / "scale/config.pbtxt").unlink()
    save_scaler(tmp_path / "scale", 3)
    new, other = await add_worker(cluster, tmp_path, **flags), await cluster.add_router()
    for worker in (new, old):  # In the other order.
        await connect(cluster, other, worker)
    for router in cluster.routers:
        assert await infer(stub(cluster, router), "scale", x=[[1]]) == {"y": [[2]]}
    await load(service, "scale")
    assert (served(cluster.router), await infer(service, "scale", x=[[1]])) == ({"scale": 2}, {"y": [[3]]})


async def test_polling_follows_new_changed_and_removed_models(cluster, tmp_path):
    worker = await add_worker(cluster, tmp_path, model_control_mode="poll", repository_poll_secs=0.1)
    service, models = stub(cluster), cluster.router.dispatcher.registry.models
    for version, factor in ((1, 2), (2, 3)):
        save_scaler(tmp_path / "scale", factor, version)
        await until(lambda version=version: "scale" in models and version in models["scale"].description.versions)
        assert await infer(service, "scale", x=[[1]]) == {"y": [[factor]]}
    assert "--model-control-mode explicit" in await failure(unload(service, "scale"))
    shutil.rmtree(tmp_path / "scale")
    await until(lambda: not models and not loaded(worker))
    assert (await failure(infer(service, "scale", x=[[1]]))).startswith("NOT_FOUND")


async def test_control_needs_a_key_and_stays_inside_the_repository(cluster, tmp_path):
    root, key = tmp_path / "repository", "0123456789abcdef"
    save_scaler(root / "double", 2)
    save_scaler(tmp_path / "outside", 3)
    save_config(root / "borrower", 'default_model_filename: "../../../outside/1/model.onnx"')
    await cluster.add_router(accounts=parse_keys(key))
    worker = await add_worker(cluster, root, oneshots.load(tmp_path / "outside/1/model.onnx"), **EXPLICIT)
    service, headers = stub(cluster), {"authorization": f"Bearer {key}"}
    for call in (load, unload):
        assert (await failure(call(service, "double"))).startswith("UNAUTHENTICATED")
    assert (await cluster.post("/v2/repository/models/double/load"))[0] == 401
    for name in ("../outside", str(tmp_path / "outside"), "double/..", "."):
        call = service.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name=name), metadata=[*headers.items()])
        assert "is not in the repository" in await failure(call)
    for path, body, message in (
        ("double/load", {"parameters": {"config": "{}"}}, "parameters.config: it is not supported"),
        ("double/load", {"parameters": {"file:1/model.onnx": "AA=="}}, "parameters.file:1/model.onnx: it is not"),
        ("borrower/load", None, "is outside the repository"),
        ("model/unload", None, "'model' is not a model of a repository"),
    ):
        status, reply = await cluster.post(f"/v2/repository/models/{path}", body, headers=headers)
        assert (status, message in reply["error"]) == (400, True), reply
    assert not loaded(worker)


def test_a_flag_decides_whether_a_broken_model_stops_the_start(tmp_path):
    save_config(tmp_path / "broken", 'platform: "tensorrt_plan"')
    with pytest.raises(StartupError, match="TensorRT engines are not supported"):
        repositories.start(tmp_path)
    assert repositories.start(tmp_path, exit_on_error=False).states["broken"].error
    save_scaler(tmp_path / "double", 2)
    assert repositories.start(tmp_path).states["double"].versions
    with pytest.raises(StartupError, match="TensorRT engines are not supported"):
        repositories.start(tmp_path, exit_on_error=True)
    with pytest.raises(StartupError, match="--load-model triple: the repository has no such model"):
        repositories.start(tmp_path, load_model=("triple",), **EXPLICIT)


@pytest.mark.parametrize(
    ("flags", "has_repository", "message"),
    [
        ({"allow_python_backend": True}, False, "--allow-python-backend needs --model-repository"),
        ({"load_model": ("a",)}, True, "--load-model needs --model-control-mode explicit"),
        ({"repository_poll_secs": 1}, True, "--repository-poll-secs needs --model-control-mode poll"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(tmp_path, flags, has_repository, message):
    with pytest.raises(StartupError, match=message):
        WorkerConfig(
            models=("a",),
            engine=EngineConfig("", tmp_path),
            repositories=(tmp_path,) * has_repository,
            repository_flags=RepositoryFlags(**flags),
        )


async def test_a_load_sees_new_weights_with_the_old_size_and_mtime_and_a_removed_folder(cluster, tmp_path):
    for name, factor in (("repository/scale", 2), ("staged/scale", 3)):
        save_scaler(tmp_path / name, factor)
        os.utime(tmp_path / name / "1/model.onnx", (0, 0))
    await add_worker(cluster, tmp_path / "repository", load_model=("scale",), **EXPLICIT)
    shutil.copy2(tmp_path / "staged/scale/1/model.onnx", tmp_path / "repository/scale/1")
    await load(stub(cluster), "scale")
    assert await infer(stub(cluster), "scale", x=[[1]]) == {"y": [[3]]}
    shutil.rmtree(tmp_path / "repository/scale")
    assert "scale has no folder" in await failure(load(stub(cluster), "scale"))


@pytest.mark.parametrize("config", ["instance_group { kind: 99999999999 }", "instance_group { kind: 99 }"])
def test_a_number_for_an_enum_that_has_no_such_value_fails_only_its_model(tmp_path, config):
    for name in ("good", "bad"):
        save_scaler(tmp_path / name, 2)
    save_config(tmp_path / "bad", config)
    states = repositories.start(tmp_path).states
    assert (bool(states["good"].versions), "config.pbtxt" in states["bad"].error) == (True, True)
