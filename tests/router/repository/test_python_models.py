"""Tests the Python backend through a router and a worker."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import oneshots, repositories
from tests.support.cluster import read_metrics, until
from tests.support.repositories import add_worker, declare, failure, index, infer, save_python, save_scaler, stub
from trunkline_protos.repository import to_parameter

X_TO_Y = declare("input", "x", "INT64", [1]) + declare("output", "y", "INT64", [-1])
BATCHED = f"max_batch_size: 8\ndynamic_batching {{}}\n{X_TO_Y}"
# It answers with x, its process id and the number of requests in the batch. Some values of x make it misbehave.
MOODY = """
class TritonPythonModel:
    def execute(self, requests):
        values = [int(request.inputs()[0].as_numpy().item()) for request in requests]
        if -1 in values:
            raise KeyError("unlucky")
        if -2 in values:
            os.kill(os.getpid(), 9)
        if -3 in values:
            time.sleep(1000)
        rows = [np.array([[value, os.getpid(), len(requests)]]) for value in values]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", row)]) for row in rows]

    def finalize(self):
        open(os.path.join(pb_utils.get_model_dir(), "finalized"), "w").close()
"""


def is_gone(pid):
    """A process is a zombie once its main thread ends, but its sockets stay open until its other threads do."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


async def test_without_the_flag_its_code_never_runs(cluster, tmp_path):
    save_python(tmp_path / "code", X_TO_Y, f"open({str(tmp_path / 'ran')!r}, 'w')")
    save_scaler(tmp_path / "double", 2)
    await add_worker(cluster, tmp_path)
    state, reason = (await index(service := stub(cluster)))["code"]
    assert (state, "--allow-python-backend" in reason, (tmp_path / "ran").exists()) == ("UNAVAILABLE", True, False)
    assert await failure(infer(service, "code", x=[1])) == f"UNAVAILABLE: model: code is unavailable: {reason}"
    assert await infer(service, "double", x=[[4]]) == {"y": [[8]]}


async def test_an_exception_or_a_crash_fails_only_the_request_that_causes_it(cluster, tmp_path):
    save_python(tmp_path / "moody", BATCHED, MOODY)
    worker = await add_worker(cluster, tmp_path, allow_python_backend=True)
    service = stub(cluster)
    event, sizes = oneshots.gate(worker.service.one_shots.loaded["moody"].versions[0])
    calls = [asyncio.ensure_future(infer(service, "moody", x=[[x]])) for x in (1, 2, -1, -2, 3)]
    await until(lambda: worker.service.one_shots.num_requests == len(calls) and sizes)
    event.set()
    assert "its process was killed by signal 9 in execute" in await failure(calls.pop(3))
    assert "execute raised KeyError: 'unlucky' (line 9 of model.py)" in await failure(calls.pop(2))
    assert [(await call)["y"][0][0] for call in calls] == [1, 2, 3]

    os.kill(pid := (await infer(service, "moody", x=[[4]]))["y"][0][1], signal.SIGKILL)  # While it is idle.
    await until(lambda: is_gone(pid))
    last = (await infer(service, "moody", x=[[5]]))["y"][0][1]
    assert last not in (pid, os.getpid())
    assert (await read_metrics(worker.endpoint.http_address))["trunkline_python_restarts_total"] >= 2
    await worker.stack.aclose()
    assert (is_gone(last), (tmp_path / "moody/1/finalized").exists()) == (True, True)


async def test_a_hang_ends_at_the_timeout_while_other_models_serve(cluster, tmp_path):
    save_python(tmp_path / "moody", BATCHED, MOODY)
    save_scaler(tmp_path / "double", 2)
    worker = await add_worker(cluster, tmp_path, allow_python_backend=True, python_backend_timeout_seconds=1)
    service, backend = stub(cluster), worker.service.one_shots.loaded["moody"].versions[0].backend
    (first,) = backend.processes
    hung = asyncio.ensure_future(infer(service, "moody", x=[[-3]]))
    assert await infer(service, "double", x=[[4]]) == {"y": [[8]]}
    assert "DEADLINE_EXCEEDED: the model is being restarted: execute did not return within 1 s" in await failure(hung)
    backend._timeout = 60  # A restart may take longer than a second on a busy machine.
    assert (await infer(service, "moody", x=[[7]]))["y"][0][0] == 7
    assert first.wait(0) == "was killed by signal 9"


async def test_parameters_optional_inputs_and_a_completed_config(cluster, tmp_path):
    source = """
    from helper import GREETING

    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_INT64", "dims": [-1]})
            config.add_input({"name": "extra", "data_type": "TYPE_INT64", "dims": [1], "optional": True})
            config.add_output({"name": "seen", "data_type": "TYPE_STRING", "dims": [1]})
            return config

        def initialize(self, args):
            self.facts = [GREETING, json.loads(args["model_config"])["parameters"]["mood"]["string_value"]]
            self.facts += [os.path.basename(args["model_repository"]), args["model_version"]]

        async def execute(self, requests):
            (request,) = requests
            seen = [*self.facts, json.loads(request.parameters()), [each.name() for each in request.inputs()]]
            tensor = pb_utils.Tensor("seen", np.array([json.dumps(seen)], object))
            response = pb_utils.InferenceResponse([tensor], parameters={"id": request.request_id(), "score": 0.5})
            request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    save_python(tmp_path / "echo", 'parameters { key: "mood" value { string_value: "calm" } }', source)
    (tmp_path / "echo/1/helper.py").write_text("GREETING = 'hello'")
    await add_worker(cluster, tmp_path, allow_python_backend=True, model_control_mode="poll")
    given = {"top_p": 0.9, "offset": -3, "stop": "x", "truncate": True}
    body = {"id": "7", "parameters": given, "inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [1]}]}
    status, reply = await cluster.post("/v2/models/echo/infer", body)
    assert (status, reply["parameters"]) == (200, {"id": "7", "score": 0.5})
    assert json.loads(reply["outputs"][0]["data"][0]) == ["hello", "calm", "echo", "1", given, ["x"]]
    found = await infer(stub(cluster), "echo", {"priority": to_parameter(2)}, x=[1, 2], extra=[3])
    assert json.loads(found["seen"][0])[4:] == [{}, ["x", "extra"]]
    assert "x, extra (optional)" in await failure(infer(stub(cluster), "echo", extra=[3]))


@pytest.mark.parametrize(
    ("config", "source", "message"),
    [
        (X_TO_Y, "import missing_package", "No module named 'missing_package' (line 4 of model.py)"),
        (X_TO_Y, "class TritonPythonModel: pass", "has no execute method"),
        (X_TO_Y, "os._exit(3)", "its process exited with status 3"),
        ("", MOODY, "must list the inputs and outputs"),
        (X_TO_Y + 'parameters { key: "EXECUTION_ENV_PATH" value {} }', MOODY, "EXECUTION_ENV_PATH is not supported"),
    ],
)
def test_a_model_that_cannot_start_says_why(tmp_path, config, source, message):
    save_python(tmp_path / "code", config, source)
    assert message in repositories.start(tmp_path, allow_python_backend=True, exit_on_error=False).states["code"].error


def test_a_process_that_holds_the_gil_ends_with_a_killed_worker(tmp_path):
    (tmp_path / "model.py").write_text("import os, re\nprint(os.getpid())\nre.match('(a+)+b', 'a' * 99)")
    program = (
        "import pathlib, sys\nfrom trunkline_worker.oneshot.python.process import ModelProcess\n"
        "ModelProcess(pathlib.Path(sys.argv[1]), print).call('configure', '{}', 100)"
    )
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "model.py"], stderr=subprocess.PIPE) as worker:
        pid = int(worker.stderr.readline())
        worker.kill()
    try:
        asyncio.run(until(lambda: is_gone(pid), seconds=20))
    except TimeoutError:
        os.kill(pid, signal.SIGKILL)
        raise


async def test_imports_and_helpers_that_tritons_models_use(cluster, tmp_path):
    source = """
    import concurrent.futures, multiprocessing
    from shared import ONE
    from .own import TWO

    def two():
        return TWO

    class TritonPythonModel:
        def execute(self, requests):
            (request,) = requests
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                assert pool.submit(two).result() == 2
            packed = pb_utils.serialize_byte_tensor(np.array([["ab", ""]]))
            assert packed == bytes([2, 0, 0, 0]) + b"ab" + bytes(4)
            assert pb_utils.deserialize_bytes_tensor(packed).tolist() == [b"ab", b""]
            call = pb_utils.InferenceRequest(
                model_name="double",
                requested_output_names=["y"],
                inputs=[pb_utils.Tensor("x", np.array([ONE, TWO]))],
                preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
                trace=request.trace(),
                parameters=request.parameters(),
            )
            return [call.exec()]
    """
    save_python(tmp_path / "code", X_TO_Y, source)
    (tmp_path / "code/shared.py").write_text("ONE = 1")
    (tmp_path / "code/1/own.py").write_text("TWO = 2")
    save_scaler(tmp_path / "double", 2)
    await add_worker(cluster, tmp_path, allow_python_backend=True)
    assert await infer(stub(cluster), "code", {"mine": to_parameter(1)}, x=[0]) == {"y": [[2, 4]]}
