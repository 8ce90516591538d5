"""Sends generated and damaged one-shot requests over real sockets. None may get a server error, or no answer."""

import asyncio
import contextlib
import copy
import http.client
import json
import math
from collections import Counter

import grpc
import pytest
import transformers
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import oneshots
from tests.support.odd_values import ODD_VALUES, places
from trunkline_protos import tensors
from trunkline_protos.kserve.kserve_pb2 import ModelInferRequest
from trunkline_protos.v1.inference_pb2 import EmbedRequest, RerankRequest
from trunkline_router.api.kserve.bodies import HEADER_LENGTH

NUM_EXAMPLES = 120
HANG_SECONDS = 120
# Each has a model, named for it, that returns its input.
ONNX_TYPES = {"FP16": "float16", "FP32": "float", "INT64": "int64", "UINT8": "uint8", "BOOL": "bool", "BYTES": "string"}

texts = st.text(max_size=8) | st.sampled_from(["blue mug", "a " * 31, "[SEP]", "a " * 5000, " " * 9000])
text_lists = st.lists(texts, min_size=1, max_size=3)
shared = {"truncate": st.booleans(), "priority_level": st.integers(0, 1)}
embed_fields = st.fixed_dictionaries({"texts": text_lists}, optional=shared)
rerank_fields = st.fixed_dictionaries(
    {"query": texts, "documents": text_lists}, optional=shared | {"top_n": st.integers(0, 5)}
)
parameters = st.fixed_dictionaries(
    {}, optional={"truncate": st.booleans(), "timeout": st.just(0), "pool": st.just("batch"), "priority": st.just(0)}
)
classifications = st.fixed_dictionaries({}, optional={"classification": st.sampled_from([0, 1, 3, 2**62])})


@st.composite
def tensor_requests(draw):
    """Return a valid request's model, input, the input's raw bytes, and output."""
    datatype = draw(st.sampled_from(list(ONNX_TYPES)))
    model, name, output = datatype, "x", "y"
    shape = [draw(st.integers(1, 3)), draw(st.integers(0, 3))]
    if datatype == "BYTES" and draw(st.booleans()):
        model, name, output, shape[1] = "embedder", "text", "embedding", 1
    elements = {"BYTES": texts, "BOOL": st.booleans(), "INT64": st.integers(-(2**63), 2**63 - 1)}
    element = st.floats(width=16) if datatype.startswith("FP") else elements.get(datatype, st.integers(0, 255))
    data = draw(st.lists(element, min_size=math.prod(shape), max_size=math.prod(shape)))
    raw = tensors.pack(datatype, [each.encode() for each in data] if datatype == "BYTES" else data)
    return model, {"name": name, "datatype": datatype, "shape": shape, "data": data}, raw, output


def with_odd_values(draw, body):
    body = copy.deepcopy(body)
    for _ in range(draw(st.integers(0, 2))):
        parent, key = draw(st.sampled_from(list(places(body))))
        parent[key] = copy.deepcopy(draw(st.sampled_from(ODD_VALUES)))
    return json.dumps(body).encode()


def damaged(draw, data):
    """Half of the time, replace a few bytes with others."""
    if draw(st.booleans()):
        start = draw(st.integers(0, len(data)))
        return data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.integers(0, 4)) :]
    return data


@st.composite
def openai_posts(draw):
    extras = {
        "encoding_format": st.just("base64"),
        "truncate_prompt_tokens": st.integers(-1, 33),
        "truncation_side": st.just("left"),
        "max_tokens_per_doc": st.integers(0, 40),
        "instruction": texts,
        "use_activation": st.booleans(),
        "return_documents": st.booleans(),
        "pool": st.just("batch"),
        "model": st.just(""),
    }
    body = draw(embed_fields | rerank_fields) | draw(st.fixed_dictionaries({}, optional=extras))
    if "texts" in body:
        path = draw(st.sampled_from(["/v1/embeddings", "/v2/embed", "/classify", "/pooling", "/tokenize"]))
        body |= {"input": body["texts"], "prompt": body["texts"][0]}
        body |= draw(
            st.fixed_dictionaries({}, optional={"dimensions": st.integers(1, 25), "input_type": st.just("query")})
        )
    else:
        path = draw(st.sampled_from(["/v1/rerank", "/v2/rerank", "/score"]))
        body |= {"queries": body["query"], "documents": [{"text": each} for each in body["documents"]]}
    return path, damaged(draw, with_odd_values(draw, body)), {}


@st.composite
def kserve_posts(draw):
    model, tensor, raw, output = draw(tensor_requests())
    wanted = {"name": output, "parameters": draw(classifications) | {"binary_data": draw(st.booleans())}}
    body = {"id": "a", "inputs": [tensor], "outputs": [wanted], "parameters": draw(parameters)}
    path = f"/v2/models/{model}/infer"
    if draw(st.booleans()):
        return path, damaged(draw, with_odd_values(draw, body)), {}
    del tensor["data"]
    raw = damaged(draw, raw)
    tensor["parameters"] = {"binary_data_size": len(raw)}
    head = with_odd_values(draw, body)
    length = draw(st.just(len(head)) | st.sampled_from([len(head), 0, -1, len(head) + 1, 10**10, "", "1e3"]))
    return path, head + raw, {HEADER_LENGTH: str(length)}


@st.composite
def grpc_calls(draw):
    if draw(st.booleans()):
        fields = draw(embed_fields | rerank_fields)
        name, kind = ("Embed", EmbedRequest) if "texts" in fields else ("Rerank", RerankRequest)
        return f"/trunkline.v1.InferenceService/{name}", damaged(draw, kind(**fields).SerializeToString())
    model, tensor, raw, output = draw(tensor_requests())
    data, message = tensor.pop("data"), ModelInferRequest(model_name=model)
    tensor["shape"] = draw(st.just(tensor["shape"]) | st.lists(st.sampled_from([0, 1, 2, -1, 2**31 - 1]), max_size=3))
    given = json_format.ParseDict(tensor, message.inputs.add())
    if draw(st.booleans()):
        message.raw_input_contents.append(damaged(draw, raw))
    else:  # Typed contents, which need not suit the datatype.
        field = draw(st.sampled_from(["uint_contents", "int64_contents", "fp32_contents"]))
        getattr(given.contents, field).extend(draw(st.integers(0, 300)) for _ in data)
    for name, count in draw(classifications).items():
        message.outputs.add(name=output).parameters[name].int64_param = count
    return "/inference.GRPCInferenceService/ModelInfer", damaged(draw, message.SerializeToString())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    oneshots.save_encoder(folder / "embedder")
    oneshots.save_encoder(folder / "reranker", transformers.AutoModelForSequenceClassification, num_labels=1)
    oneshots.save_encoder(folder / "tagger", transformers.AutoModelForTokenClassification)
    paths = {name: folder / name for name in ("embedder", "reranker", "tagger")}
    for name, kind in ONNX_TYPES.items():
        graph = f"({kind}[B, N] x) => ({kind}[B, N] y) {{ y = Identity(x) }}"
        paths[name] = oneshots.save_onnx(folder / f"{name}.onnx", graph)
    return [oneshots.load(path, name=name, max_batch_size=4)[0] for name, path in paths.items()]


async def fuzz(requests, send):
    """Call `send` with each generated request on a thread, and count the outcomes that it returns."""
    outcomes = Counter()

    @settings(max_examples=NUM_EXAMPLES)
    @given(requests)
    def check(request):
        outcomes[send(*request)] += 1

    await asyncio.to_thread(check)
    return outcomes


@pytest.mark.parametrize("posts", [openai_posts, kserve_posts])
async def test_http_bodies(cluster, models, posts):
    await oneshots.serve(cluster, models)

    def send(path, body, headers):
        connection = http.client.HTTPConnection(cluster.router.endpoint.http_address, timeout=HANG_SECONDS)
        with contextlib.closing(connection):
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            data = response.read()
        assert response.status in (200, 400, 404), data
        assert isinstance(json.loads(data[: int(response.getheader(HEADER_LENGTH, len(data)))]), dict)
        return response.status

    outcomes = await fuzz(posts(), send)
    assert min(outcomes[200], outcomes[400]) > 0


async def test_grpc_messages(cluster, models):
    await oneshots.serve(cluster, models)

    def send(method, message):
        try:
            channel.unary_unary(method)(message, timeout=HANG_SECONDS)
        except grpc.RpcError as error:
            code, details = error.code().name, error.details()
        else:
            return "OK"
        assert code in ("INVALID_ARGUMENT", "NOT_FOUND"), details
        return code

    with grpc.insecure_channel(cluster.router.endpoint.grpc_address) as channel:
        outcomes = await fuzz(grpc_calls(), send)
    assert min(outcomes["OK"], outcomes["INVALID_ARGUMENT"]) > 0
