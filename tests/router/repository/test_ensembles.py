"""Tests ensembles through a router and a worker."""

import asyncio

import pytest

from tests.support import oneshots, repositories
from tests.support.cluster import until
from tests.support.repositories import (
    add_worker,
    declare,
    failure,
    infer,
    num_arrived,
    save_ensemble,
    save_scaler,
    step,
    stub,
)
from trunkline_protos.kserve import kserve_pb2 as pb

X_TO_Y = declare("input", "X", "INT64", [-1, -1]) + declare("output", "Y", "INT64", [-1, -1])


async def test_python_then_onnx_then_python_with_each_step_batched(cluster, tmp_path):
    repositories.save_pipeline(tmp_path)
    worker = await add_worker(cluster, tmp_path, allow_python_backend=True)
    service = stub(cluster)

    def line(*lines):
        request = oneshots.request("pipeline", LINE=list(lines))
        request.inputs[0].shape.append(1)
        return service.ModelInfer(request)

    found = oneshots.outputs_of(await line(b"1 2 3", b"10 0 7"))
    assert found["SUM"].tolist() == [[b"1+4+9=14"], [b"100+0+49=149"]]
    assert found["SQUARES"].tolist() == [[1, 4, 9], [100, 0, 49]]

    # Each step is held until all the requests that get so far wait for it, so it must then run them together.
    loaded = worker.service.one_shots.loaded
    gates = {name: oneshots.gate(loaded[name].versions[0]) for name in ("parse", "squares", "sum")}
    calls = [asyncio.ensure_future(line(each)) for each in (b"1 1", b"2 2", b"x 3", b"4 4", b"5 500", b"6 6")]
    for (name, (event, sizes)), count in zip(gates.items(), (6, 5, 4), strict=True):
        await until(lambda name=name, sizes=sizes, count=count: num_arrived(worker, name, sizes) == count)
        event.set()
    assert await failure(calls.pop(4)) == await failure(line(b"500"))
    assert await failure(calls.pop(2)) == "INVALID_ARGUMENT: in the step parse: expected numbers"
    sums = [oneshots.outputs_of(await call)["SUM"].item() for call in calls]
    assert sums == [b"1+1=2", b"4+4=8", b"16+16=32", b"36+36=72"]
    assert all(max(sizes) > 1 for _, sizes in gates.values())
    (statistics,) = (await service.ModelStatistics(pb.ModelStatisticsRequest(name="pipeline"))).model_stats
    assert (statistics.inference_count, statistics.inference_stats.fail.count) == (6, 3)


async def test_branches_nesting_and_a_model_from_the_command_line(cluster, tmp_path):
    root = tmp_path / "repository"
    save_scaler(root / "double", 2)
    add = oneshots.save_onnx(tmp_path / "add.onnx", "(int64[B, N] a, int64[B, N] b) => (int64[B, N] c) {c = Add(a, b)}")
    save_ensemble(
        root / "inner", X_TO_Y, step("double", {"x": "X"}, {"y": "t"}), step("double", {"x": "t"}, {"y": "Y"})
    )
    save_ensemble(
        root / "all",
        declare("input", "X", "INT64", [-1]) + declare("output", "Y", "INT64", [-1]),  # It has no batch dimension.
        step("double", {"x": "X"}, {"y": "twice"}),
        step("inner", {"X": "twice"}, {"Y": "eight"}),
        step("double", {"x": "twice"}, {"y": "four"}),
        step("add", {"a": "eight", "b": "four"}, {"c": "Y"}),
    )
    (root / "all/1").rmdir()
    await add_worker(cluster, root, oneshots.load(add))
    assert await infer(stub(cluster), "all", X=[1, 5]) == {"Y": [12, 60]}


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([step("absent", {"x": "X"}, {"y": "Y"})], "its step absent is not loaded"),
        ([step("broken", {"X": "X"}, {"Y": "Y"})], "its step broken is not loaded, or leads back to it"),
        ([step("double", {"z": "X"}, {"y": "Y"})], "has no tensor 'z'"),
        ([step("double", {}, {"y": "Y"})], "lacks 'x'"),
        ([step("double", {"x": "Y"}, {"y": "Y"})], "no input or earlier step gives the tensor 'Y'"),
        ([step("double", {"x": "X"}, {"y": "t"})], "no step gives the output 'Y'"),
        ([step("double", {"x": "X"}, {"y": "Y"})] * 2, "'Y' is given twice"),
        ([step("squares", {"x": "X"}, {"y": "Y"})], "Y is TYPE_FP32, but the ensemble's output is TYPE_INT64"),
        ([step("double", {"x": "X"}, {"y": "Y"}).replace("-1", "3")], "version 3 of double is not served"),
        ([step("double", {"x": "X"}, {"y": f"t{number}"}) for number in range(257)], "more than 256 steps"),
    ],
)
def test_a_wrong_ensemble_fails_alone(tmp_path, steps, message):
    save_scaler(tmp_path / "double", 2)
    oneshots.save_onnx(tmp_path / "squares/1/model.onnx")
    save_ensemble(tmp_path / "broken", X_TO_Y, *steps)
    states = repositories.start(tmp_path).states
    assert message in states["broken"].error
    assert {name for name, state in states.items() if state.versions} == {"double", "squares"}
