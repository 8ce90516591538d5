"""Triton repositories of tiny models, and workers in this process that serve them."""

import contextlib
import textwrap

import grpc
import pytest
import torch

from tests.support import CACHE_DIR, oneshots
from tests.support.cluster import ANY_PORTS, until
from trunkline_protos.kserve import kserve_pb2 as pb
from trunkline_protos.kserve.kserve_pb2_grpc import GRPCInferenceServiceStub
from trunkline_worker.config import ServiceConfig
from trunkline_worker.config.repository_flags import RepositoryFlags
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.repository.manager import Repository
from trunkline_worker.server import Worker
from trunkline_worker.startup.loaded import Models

CONTEXT = DeviceContext(device=torch.device("cpu"), dtype=None, threads=2, cache_dir=CACHE_DIR)


def declare(kind, name, datatype, dims, more=""):
    return f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {more} }}\n'


def step(model, inputs, outputs):
    pairs = [("input", *each) for each in inputs.items()] + [("output", *each) for each in outputs.items()]
    maps = " ".join(f'{kind}_map {{ key: "{key}" value: "{value}" }}' for kind, key, value in pairs)
    return f'step {{ model_name: "{model}" model_version: -1 {maps} }}\n'


def save_config(folder, config):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(config)


def save_ensemble(folder, config, *steps):
    save_config(folder, f'platform: "ensemble"\n{config}ensemble_scheduling {{ {"".join(steps)} }}')


def save_python(folder, config, source):
    save_config(folder, f'backend: "python"\n{config}')
    header = "import json, os, time\nimport numpy as np\nimport triton_python_backend_utils as pb_utils\n"
    (folder / "1/model.py").write_text(header + textwrap.dedent(source))


def save_scaler(folder, factor, version=1):
    """An ONNX model whose y is x times `factor`. Its version appears at once, as it should in a polled repository."""
    graph = f"(int64[B, N] x) => (int64[B, N] y) <int64 factor = {{{factor}}}> {{ y = Mul(x, factor) }}"
    staged = oneshots.save_onnx(folder.parent / ".staged.onnx", graph)
    (folder / str(version)).mkdir(parents=True, exist_ok=True)
    staged.rename(folder / str(version) / "model.onnx")


def save_pipeline(root):
    """The ensemble `pipeline` maps "1 2 3" to "1+4+9=14": Python parses, ONNX squares, and Python sums."""
    batched = "max_batch_size: 8\ndynamic_batching {}\n"
    save_python(
        root / "parse",
        batched + declare("input", "line", "STRING", [1]) + declare("output", "numbers", "INT64", [-1]),
        """
        class TritonPythonModel:
            def initialize(self, args):
                output = pb_utils.get_output_config_by_name(json.loads(args["model_config"]), "numbers")
                self.dtype = pb_utils.triton_string_to_numpy(output["data_type"])

            def execute(self, requests):
                return [self.parse(pb_utils.get_input_tensor_by_name(each, "line").as_numpy()) for each in requests]

            def parse(self, lines):
                if not all(word.isdigit() for (line,) in lines for word in line.split()):
                    error = pb_utils.TritonError("expected numbers", pb_utils.TritonError.INVALID_ARG)
                    return pb_utils.InferenceResponse(error=error)
                numbers = np.array([[int(word) for word in line.split()] for (line,) in lines], self.dtype)
                return pb_utils.InferenceResponse([pb_utils.Tensor("numbers", numbers)])
        """,
    )
    oneshots.save_onnx(root / "squares/1/model.onnx")
    save_config(root / "squares", batched + declare("input", "x", "INT64", [-1]) + declare("output", "y", "FP32", [-1]))
    save_python(
        root / "sum",
        batched + declare("input", "terms", "FP32", [-1]) + declare("output", "text", "STRING", [1]),
        """
        class TritonPythonModel:
            def execute(self, requests):
                responses = []
                for request in requests:
                    rows = request.inputs()[0].as_numpy().astype(int)
                    texts = np.array([["+".join(map(str, row)) + f"={row.sum()}"] for row in rows])
                    responses.append(pb_utils.InferenceResponse(output_tensors=[pb_utils.Tensor("text", texts)]))
                return responses
        """,
    )
    save_ensemble(
        root / "pipeline",
        "max_batch_size: 8\n"
        + declare("input", "LINE", "STRING", [1])
        + declare("output", "SUM", "STRING", [1])
        + declare("output", "SQUARES", "FP32", [-1]),
        step("sum", {"terms": "SQUARES"}, {"text": "SUM"}),
        step("parse", {"line": "LINE"}, {"numbers": "numbers"}),
        step("squares", {"x": "numbers"}, {"y": "SQUARES"}),
    )


def start(root, named=(), **flags):
    repository = Repository([root], RepositoryFlags(**flags), stands_alone=not named)
    repository.start(CONTEXT, named)
    return repository


async def add_worker(cluster, root, named=(), **flags):
    """Start a worker, and connect the cluster's routers to it. If there is no router yet, start one."""
    worker = Worker(lambda: Models(None, named, start(root, named, **flags)), ServiceConfig(), cluster.tracer)
    worker.stack = await cluster.stack.enter_async_context(contextlib.AsyncExitStack())
    await worker.stack.enter_async_context(worker.running(ANY_PORTS))
    await worker.wait_loaded()
    for router in cluster.routers or [await cluster.add_router()]:
        await connect(cluster, router, worker)
    return worker


async def connect(cluster, router, worker):
    router.add_worker(address := worker.endpoint.grpc_address)
    await until(lambda: address in [each.address for each in cluster.connections(router)])


def num_arrived(worker, name, sizes):
    """Count the requests that wait for a gated model. `sizes` is the list that `oneshots.gate` returned."""
    return {row[0]: row[2] for row in worker.service.one_shots.metrics()[name]}["batcher_waiting"] + sum(sizes)


def stub(cluster, router=None):
    channel = grpc.aio.insecure_channel((router or cluster.router).endpoint.grpc_address)
    cluster.stack.push_async_callback(channel.close)
    return GRPCInferenceServiceStub(channel)


async def infer(service, model, parameters=(), **inputs):
    response = await service.ModelInfer(oneshots.request(model, parameters, **inputs))
    return {name: array.tolist() for name, array in oneshots.outputs_of(response).items()}


async def index(service):
    models = (await service.RepositoryIndex(pb.RepositoryIndexRequest())).models
    return {each.name: (each.state, each.reason) for each in models}


async def failure(call):
    """Return a failed call's status and message, as one string."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return f"{caught.value.code().name}: {caught.value.details()}"
