"""Tests decoupled Python models, and Python models that call others."""

import pytest

from tests.support import oneshots
from tests.support.cluster import until
from tests.support.repositories import add_worker, declare, failure, infer, save_python, save_scaler, stub
from trunkline_protos.repository import to_parameter
from trunkline_worker.service.repository import decoupled

# It counts up to n on a thread. After 1 it waits for the file `go`, or until it is cancelled.
COUNTER = """
import threading

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            n = int(request.inputs()[0].as_numpy().item())
            if n < 0:
                raise ValueError("negative")
            threading.Thread(target=self.count, args=(n, request.get_response_sender()), daemon=True).start()

    def count(self, n, sender):
        for number in range(1, n + 1):
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("i", np.array([number]))]))
            while n > 1 and not os.path.exists(os.path.join(pb_utils.get_model_dir(), "go")):
                if sender.is_cancelled():
                    return open(os.path.join(pb_utils.get_model_dir(), "cancelled"), "w").close()
                time.sleep(0.01)
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
CALLER = """
import asyncio

class TritonPythonModel:
    async def execute(self, requests):
        (request,) = requests
        names = json.loads(request.parameters())["models"].split()
        calls = [
            pb_utils.InferenceRequest(model_name=name, requested_output_names=["y"], inputs=request.inputs())
            for name in names
        ]
        responses = [calls[0].exec(), *await asyncio.gather(*(call.async_exec() for call in calls[1:]))]
        if failed := [each for each in responses if each.has_error()]:
            return [pb_utils.InferenceResponse(error=failed[0].error())]
        total = sum(pb_utils.get_output_tensor_by_name(each, "y").as_numpy() for each in responses)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", total)])]
"""


@pytest.fixture
async def worker(cluster, tmp_path):
    signature = declare("input", "n", "INT64", [1]) + declare("output", "i", "INT64", [1])
    save_python(tmp_path / "count", signature + "model_transaction_policy { decoupled: true }", COUNTER)
    return await add_worker(cluster, tmp_path, allow_python_backend=True)


def count(n, **parameters):
    request = oneshots.request("count", {name: to_parameter(value) for name, value in parameters.items()}, n=[n])
    request.id = str(n)
    return request


def summary(message):
    response = message.infer_response
    values = message.error_message or [each.item() for each in oneshots.outputs_of(response).values()]
    return response.id, values, response.parameters["triton_final_response"].bool_param


async def test_a_decoupled_models_responses_arrive_as_it_sends_them(cluster, worker, tmp_path):
    call = stub(cluster).ModelStreamInfer()
    await call.write(count(3))
    assert summary(await call.read()) == ("3", [1], False)
    await call.write(count(1, triton_enable_empty_final_response=True))  # It overtakes the first request.
    assert [summary(await call.read()) for _ in range(2)] == [("1", [1], False), ("1", [], True)]
    await call.write(count(-1))
    assert "execute raised ValueError: negative" in summary(await call.read())[1]
    (tmp_path / "count/1/go").touch()
    await call.done_writing()
    assert [summary(await call.read()) for _ in range(2)] == [("3", [2], False), ("3", [3], False)]
    assert not await call.read()
    assert "it needs gRPC's ModelStreamInfer" in await failure(infer(stub(cluster), "count", n=[1]))


async def test_a_cancellation_reaches_the_model_and_a_crash_reaches_the_client(cluster, worker, tmp_path):
    calls = [stub(cluster).ModelStreamInfer(iter([count(2)])) for _ in range(2)]
    for call in calls:
        await call.read()
    calls[0].cancel()
    await until((tmp_path / "count/1/cancelled").exists)
    (process,) = worker.service.one_shots.loaded["count"].versions[0].backend.processes
    process.kill()
    assert summary(await calls[1].read()) == ("2", "the model's process ended before its last response", True)
    assert summary(await stub(cluster).ModelStreamInfer(iter([count(1)])).read()) == ("1", [1], False)


async def test_a_lost_worker_never_makes_a_response_come_twice(cluster, worker, tmp_path):
    call = stub(cluster).ModelStreamInfer(iter([count(2)]))
    await call.read()
    await add_worker(cluster, tmp_path, allow_python_backend=True)
    await worker.stack.aclose()
    _, error, is_final = summary(await call.read())
    assert ("last response" in error, is_final) == (True, True)


async def test_unread_responses_are_bounded(cluster, worker, monkeypatch):
    monkeypatch.setattr(decoupled, "MAX_UNREAD_BYTES", -1)
    assert "responses are unread" in summary(await stub(cluster).ModelStreamInfer(iter([count(1)])).read())[1]


async def test_a_python_model_calls_others(cluster, tmp_path):
    signature = declare("input", "x", "INT64", [-1, -1]) + declare("output", "y", "INT64", [-1, -1])
    save_python(tmp_path / "caller", signature, CALLER)
    for name, factor in (("double", 2), ("triple", 3)):
        save_scaler(tmp_path / name, factor)
    await add_worker(cluster, tmp_path, allow_python_backend=True)

    def call(models):
        return infer(stub(cluster), "caller", {"models": to_parameter(models)}, x=[[1, 10]])

    assert await call("double triple triple") == {"y": [[8, 80]]}
    assert (await failure(call("double absent"))).startswith("NOT_FOUND: absent is not loaded")


async def test_an_open_decoupled_request_delays_no_other_request_and_no_unload(cluster, tmp_path):
    signature = declare("input", "n", "INT64", [1]) + declare("output", "i", "INT64", [1])
    for name in ("count", "other"):
        save_python(tmp_path / name, signature + "model_transaction_policy { decoupled: true }", COUNTER)
    save_scaler(tmp_path / "double", 2)
    flags = {"model_control_mode": "explicit", "load_model": ("*",), "allow_python_backend": True}
    worker, service = await add_worker(cluster, tmp_path, **flags), stub(cluster)
    other = worker.service.one_shots.loaded["other"].versions[0].backend
    call = service.ModelStreamInfer()
    await call.write(count(2))
    assert summary(await call.read()) == ("2", [1], False)
    await call.write(oneshots.request("double", x=[[4]]))
    assert summary(await call.read()) == ("", [8], True)

    for name in ("count", "other"):
        assert await cluster.post(f"/v2/repository/models/{name}/unload") == (200, "")
    await until(lambda: not other.processes)
    (tmp_path / "count/1/go").touch()
    assert summary(await call.read()) == ("2", [2], False)


async def test_a_model_that_hangs_on_a_call_to_itself_does_so_once(cluster, tmp_path):
    signature = declare("input", "x", "INT64", [-1, -1]) + declare("output", "y", "INT64", [-1, -1])
    save_python(tmp_path / "caller", signature, CALLER)
    save_scaler(tmp_path / "double", 2)
    worker = await add_worker(cluster, tmp_path, allow_python_backend=True)
    (model,) = worker.service.one_shots.loaded["caller"].versions
    event, sizes = oneshots.gate(model)
    event.set()
    model.backend._timeout = 1
    hung = infer(stub(cluster), "caller", {"models": to_parameter("caller")}, x=[[1]])
    assert (await failure(hung)).startswith("DEADLINE_EXCEEDED")
    model.backend._timeout = 60
    assert await infer(stub(cluster), "caller", {"models": to_parameter("double")}, x=[[1]]) == {"y": [[2]]}
    assert sizes == [1, 1]
