"""Tiny one-shot models, and a worker that serves them in this process."""

import contextlib
import io
import threading

import numpy as np
import onnx
import torch
import transformers
from PIL import Image

from tests.support import CACHE_DIR
from tests.support.cluster import ANY_PORTS
from trunkline_protos import tensors
from trunkline_protos.kserve import kserve_pb2 as pb
from trunkline_protos.kserve.kserve_pb2_grpc import GRPCInferenceServiceStub
from trunkline_worker.config import BatchingConfig, OneShotConfig, ServiceConfig
from trunkline_worker.config.repository_flags import RepositoryFlags
from trunkline_worker.oneshot.backend import DATATYPES
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.loading.loader import load_one_shot_models
from trunkline_worker.oneshot.repository.manager import Repository
from trunkline_worker.server import Worker
from trunkline_worker.startup.loaded import Models

WORDS = ["blue", "mug", "a", "long", "text", "query", ":"]
# Looks its integers up in a table of 100 squares, so one that is out of range makes the model raise.
SQUARES = "(int64[B, N] x) => (float[B, N] y) <float[100] table = {%s}> { y = Gather(table, x) }" % ",".join(  # noqa: UP031
    str(each**2) for each in range(100)
)


def save_onnx(path, graph=SQUARES):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> graph {graph}'), path)
    return path


def save_encoder(folder, kind=transformers.AutoModel, **config):
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=32).save_pretrained(folder)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
    torch.manual_seed(0)
    kind.from_config(transformers.BertConfig(vocab_size=12, initializer_range=0.3, **sizes, **config)).save_pretrained(
        folder
    )
    return folder


def image_bytes(kind, size=(320, 240), mode="RGB", seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).convert(mode).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def load(*models, repository=None, name=None, **batching):
    config = OneShotConfig(
        models=tuple(map(str, models)),
        batching=BatchingConfig(**batching),
        names={str(model): (name,) for model in models if name},
    )
    context = DeviceContext(device=torch.device("cpu"), dtype=None, threads=2, cache_dir=CACHE_DIR)
    if repository is None:
        return load_one_shot_models(config, context)
    loaded = Repository([repository], RepositoryFlags(exit_on_error=True), stands_alone=True)
    loaded.start(context, [])
    return [model for state in loaded.states.values() for model in state.versions]


def gate(model):
    """Make a model's batches wait for an event. Returns the event, and a list that records each batch's size."""
    event, sizes, run = threading.Event(), [], model.backend.run

    def gated_run(payloads):
        sizes.append(len(payloads))
        event.wait()
        return run(payloads)

    model.backend.run = gated_run
    return event, sizes


async def add_worker(cluster, models):
    worker = Worker(lambda: Models(None, models), ServiceConfig(), cluster.tracer)
    worker.stack = await cluster.stack.enter_async_context(contextlib.AsyncExitStack())
    await worker.stack.enter_async_context(worker.running(ANY_PORTS))
    await worker.wait_loaded()
    return worker


async def serve(cluster, models, **router):
    from tests.support.cluster import until

    worker = await add_worker(cluster, models)
    (await cluster.add_router(**router)).add_worker(worker.endpoint.grpc_address)
    await until(lambda: len(cluster.connections()) > len(cluster.workers))
    return worker


def request(model="", parameters=(), **inputs):
    message = pb.ModelInferRequest(model_name=model, parameters=dict(parameters))
    for name, values in inputs.items():
        array = np.array(values, object if isinstance(values[0], bytes) else None)
        message.inputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        message.raw_input_contents.append(tensors.pack("BYTES", values) if array.dtype == object else array.tobytes())
    return message


def stub(cluster):
    return GRPCInferenceServiceStub(cluster.channel(("grpc.max_receive_message_length", -1)))


def outputs_of(response):
    return {
        each.name: np.array(tensors.unpack(each.datatype, data)).reshape(each.shape)
        for each, data in zip(response.outputs, response.raw_output_contents, strict=True)
    }
