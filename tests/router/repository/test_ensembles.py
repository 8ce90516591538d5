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
    save_config,
    save_ensemble,
    save_python,
    save_scaler,
    step,
    stub,
)
from trunkline_protos.kserve import kserve_pb2 as pb
from trunkline_protos.repository import to_parameter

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


async def test_a_step_waits_only_for_its_own_inputs(cluster, tmp_path):
    for name, factor in (("slow", 2), ("first", 3), ("second", 5)):
        save_scaler(tmp_path / name, factor)
    steps = step("slow", {"x": "X"}, {"y": "Y"}), step("first", {"x": "X"}, {"y": "t"})
    outputs = X_TO_Y + declare("output", "Z", "INT64", [-1, -1])
    save_ensemble(tmp_path / "both", outputs, *steps, step("second", {"x": "t"}, {"y": "Z"}))
    loaded = (await add_worker(cluster, tmp_path)).service.one_shots.loaded
    (slow, _), (second, sizes) = (oneshots.gate(loaded[name].versions[0]) for name in ("slow", "second"))
    second.set()
    call = asyncio.ensure_future(infer(stub(cluster), "both", X=[[1]]))
    await until(lambda: sizes)
    slow.set()
    assert await call == {"Y": [[2]], "Z": [[15]]}


async def test_the_rows_of_a_batch_are_never_taken_for_one_row(cluster, tmp_path):
    source = """
    class TritonPythonModel:
        def execute(self, requests):
            flat = requests[0].inputs()[0].as_numpy().ravel()
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", flat)])]
    """
    signature = "max_batch_size: 8\n" + declare("input", "x", "INT64", [-1]) + declare("output", "y", "INT64", [-1])
    save_python(tmp_path / "flatten", signature, source)
    save_scaler(tmp_path / "double", 2)
    steps = step("flatten", {"x": "x"}, {"y": "t"}), step("double", {"x": "t"}, {"y": "y"})
    save_ensemble(tmp_path / "both", signature, *steps)
    await add_worker(cluster, tmp_path, allow_python_backend=True)
    assert "in the step double: x is INT64 [3], not" in await failure(infer(stub(cluster), "both", x=[[1], [2], [3]]))


async def test_a_steps_labels_and_queue_policy_apply_through_nested_ensembles(cluster, tmp_path):
    save_scaler(tmp_path / "double", 2)
    (tmp_path / "double/labels").write_text("cat\ndog\n")
    config = "max_batch_size: 8\ndynamic_batching { default_queue_policy { allow_timeout_override: true } }\n"
    config += declare("input", "x", "INT64", [-1]) + declare("output", "y", "INT64", [-1], 'label_filename: "labels"')
    save_config(tmp_path / "double", config)
    save_ensemble(tmp_path / "inner", X_TO_Y, step("double", {"x": "X"}, {"y": "Y"}))
    save_ensemble(tmp_path / "outer", X_TO_Y, step("inner", {"X": "X"}, {"Y": "Y"}))
    worker, service = await add_worker(cluster, tmp_path), stub(cluster)
    event, sizes = oneshots.gate(worker.service.one_shots.loaded["double"].versions[0])
    request = oneshots.request("outer", X=[[1, 4]])
    request.outputs.add(name="Y").parameters["classification"].int64_param = 1
    classified = service.ModelInfer(request)
    await until(lambda: sizes)
    late = asyncio.wait_for(infer(service, "outer", {"timeout": to_parameter(1)}, X=[[1]]), 60)
    assert "in the step double: the request timed out" in await failure(late)
    event.set()
    assert oneshots.outputs_of(await classified)["Y"].tolist() == [b"8.000000:1:dog"]


async def test_a_text_step_truncates_as_it_would_alone(cluster, tmp_path):
    (encoder,) = models = oneshots.load(oneshots.save_encoder(tmp_path / "encoder"), name="encoder")
    signature = declare("input", "text", "STRING", [1]) + declare("output", "embedding", "FP32", [24])
    only = step("encoder", {encoder.config.input[0].name: "text"}, {"embedding": "embedding"})
    save_ensemble(tmp_path / "repository/embed", signature, only)
    routers = [await cluster.add_router(auto_truncate=each) for each in (False, True)]
    await add_worker(cluster, tmp_path / "repository", models)

    def embed(router, words, **given):
        parameters = {name: to_parameter(value) for name, value in given.items()}
        return infer(stub(cluster, router), "embed", parameters, text=[b"mug " * words])

    expected = await embed(routers[0], 30)
    assert await embed(routers[0], 99, truncate=True) == await embed(routers[1], 99) == expected
    assert "truncate" in await failure(embed(routers[0], 99))
    assert "truncate" in await failure(embed(routers[1], 99, truncate=False))
