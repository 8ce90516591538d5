"""`trunkline serve` on a repository, under NVIDIA's perf_analyzer, tritonclient and KServe's client."""

import re
import subprocess
from pathlib import Path

import grpc
import pytest

from tests.support import ROOT, repositories
from tests.support.oneshots import outputs_of, request
from tests.support.processes import running
from trunkline_protos.kserve import kserve_pb2 as pb
from trunkline_protos.kserve.kserve_pb2_grpc import GRPCInferenceServiceStub


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repositories.save_pipeline(root := tmp_path_factory.mktemp("repository"))
    repositories.save_scaler(root / "double", 2)
    repositories.save_config(root / "sequences", "sequence_batching {}")
    flags = "--model-control-mode=explicit --load-model=pipeline --load-model=sequences --exit-on-error=false"
    with running(
        "serve", "--model-repository", root, *flags.split(), "--allow-python-backend", "--device=cpu"
    ) as server:
        server.wait_for("Serving")
        yield server


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def outcomes(server, model):
    """Return how many of the model's requests have succeeded, and how many have failed."""
    with grpc.insecure_channel(server.address) as channel:
        (found,) = GRPCInferenceServiceStub(channel).ModelStatistics(pb.ModelStatisticsRequest(name=model)).model_stats
    return found.inference_stats.success.count, found.inference_stats.fail.count


@pytest.mark.parametrize(("environment", "program"), [("kserve", "kserve_user"), ("tritonclient", "triton_operator")])
def test_python_clients(server, environment, program):
    path = Path(__file__).with_name(f"{program}.py")
    output_of(ROOT / ".venv" / environment / "bin/python", "-P", path, server.address, server.http_address)


@pytest.mark.parametrize("protocol", ["grpc", "grpc --streaming --async", "http"])
@pytest.mark.parametrize("model", ["squares --shape x:4 --input-data zero", "pipeline --string-data 12"])
def test_perf_analyzer(server, tmp_path, protocol, model):
    address = server.http_address if protocol == "http" else server.address
    flags = f"-u {address} -i {protocol} -m {model} --concurrency-range 4 --request-count 40"
    before = outcomes(server, name := model.split()[0])
    report = output_of(ROOT / ".venv/perf-analyzer/perf_analyzer", *flags.split(), cwd=tmp_path)
    # Its own reading of the server's counts starts after its first requests, so it may miss any number of them.
    assert outcomes(server, name) == (before[0] + 40, before[1])
    assert re.search(r"Client: \s+Request count: (\d+)", report)[1] == "40"
    assert float(re.search(r"Throughput: ([\d.e+]+) infer/sec", report)[1]) > 0
    assert "error" not in report.lower()
    assert ("Composing models" in report) == model.startswith("pipeline")


def test_a_restarted_worker_gets_the_models_that_were_loaded(server):
    with grpc.insecure_channel(server.address) as channel:
        service = GRPCInferenceServiceStub(channel)
        service.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name="double"))
        server.children()[0].kill()
        server.wait_for(r"(?s)restarting it.*Loaded double")
        service.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name="squares"))  # It waits for its turn.
        assert outputs_of(service.ModelInfer(request("double", x=[[4]])))["y"].item() == 8
