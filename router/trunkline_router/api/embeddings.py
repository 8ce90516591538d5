"""Runs requests to text models, for the gRPC and HTTP fronts, by translating them to KServe inference requests."""

import contextlib
import json
import math
import operator
from collections.abc import Callable, Iterable, Sequence, Sized

from trunkline_protos import tensors
from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.kserve.kserve_pb2 import ModelInferRequest
from trunkline_protos.parsing import reject_unknown_fields
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.caller import Caller
from trunkline_router.dispatch import Dispatcher
from trunkline_router.oneshot.text_options import TOKENIZE, as_parameters
from trunkline_router.oneshot.validation import MAX_ROWS
from trunkline_router.oneshot.worker_call import field_header
from trunkline_router.workers.models import GENERATE
from trunkline_router.workers.oneshot_model import TEXT_TASKS

_Request = pb.EmbedRequest | pb.RerankRequest | pb.ScoreRequest | pb.ClassifyRequest
_Response = pb.EmbedResponse | pb.RerankResponse | pb.ScoreResponse | pb.ClassifyResponse
_Vector = Sequence[float]

# As sentence-transformers defines them. A distance is negated, so that a higher score is always better.
_SIMILARITIES: dict[str, Callable[[_Vector, _Vector], float]] = {
    "cosine": lambda a, b: sum(map(operator.mul, a, b)) / (math.hypot(*a) * math.hypot(*b) or 1),
    "dot": lambda a, b: sum(map(operator.mul, a, b)),
    "euclidean": lambda a, b: -math.dist(a, b),
    "manhattan": lambda a, b: -sum(map(abs, map(operator.sub, a, b))),
}


async def embed_raw(
    dispatcher: Dispatcher, request: pb.EmbedRequest, caller: Caller
) -> tuple[pb.EmbedResponse, list[memoryview]]:
    """Return a response with no embeddings, and each one's float32 bytes.

    Unless the caller keeps the request, it is freed once it is translated.
    """
    response, num_texts = pb.EmbedResponse(), len(request.texts)
    running = _run(dispatcher, request, caller, "embed", ["embedding"], response)
    del request
    return response, _split((await running)[0], num_texts)


async def embed(dispatcher: Dispatcher, request: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
    running = embed_raw(dispatcher, request, caller)
    del request
    response, vectors = await running
    prefix = field_header(pb.Embedding.VALUES_FIELD_NUMBER, len(vectors[0]))
    for vector in vectors:
        # A packed float field is a header plus the raw floats, so no value has to become a Python object.
        response.embeddings.add().MergeFromString(prefix + vector)
    return response


async def rerank(dispatcher: Dispatcher, request: pb.RerankRequest, caller: Caller) -> pb.RerankResponse:
    """Score each document against the query, and return them best first."""
    response = pb.RerankResponse()
    (data,) = await _run(dispatcher, request, caller, "rerank", ["score"], response)
    ranked = sorted(enumerate(floats(data)), key=lambda pair: -pair[1])
    for index, each in ranked[: request.top_n or None]:
        response.results.add(index=index, score=each)
    return response


async def score(dispatcher: Dispatcher, request: pb.ScoreRequest, caller: Caller) -> pb.ScoreResponse:
    if _task_of(dispatcher, request.model, "rerank", "embed") == "embed":
        return await _score_by_similarity(dispatcher, request, caller)
    response = pb.ScoreResponse()
    (data,) = await _run(dispatcher, request, caller, "rerank", ["score"], response)
    response.scores.extend(floats(data))
    return response


async def classify(dispatcher: Dispatcher, request: pb.ClassifyRequest, caller: Caller) -> pb.ClassifyResponse:
    response, task = pb.ClassifyResponse(), _task_of(dispatcher, request.model, "classify-text", "classify-tokens")
    is_text = task == "classify-text"
    names = ["label", "probabilities"] if is_text else ["entities", "token_probabilities"]
    if not (is_text or request.token_probabilities):
        names.pop()
    with contextlib.suppress(TrunklineError):  # If there is no such model, the dispatcher will say so.
        response.labels.extend(dispatcher.registry.find_one_shot(request.model, task).description.text.labels)
    outputs = await _run(dispatcher, request, caller, task, names, response)

    def fill() -> None:
        for each in tensors.unpack(tensors.BYTES, outputs[0]):
            response.results.add(**{"label": each.decode()} if is_text else {"entities": json.loads(each)})
        for data in outputs[1:]:
            rows = _split(data, len(response.results)) if is_text else tensors.unpack(tensors.BYTES, data)
            for result, row in zip(response.results, rows, strict=True):
                result.MergeFromString(field_header(pb.Classification.PROBABILITIES_FIELD_NUMBER, len(row)) + row)

    await dispatcher.threads.run_if_long(caller.account.tenant, sum(map(len, outputs)), fill)
    return response


def is_text_model(dispatcher: Dispatcher, name: str) -> bool:
    """Whether a request to tokenize is for a one-shot model. With no name, a language model comes first."""
    return _task_of(dispatcher, name, GENERATE, *TEXT_TASKS) != GENERATE


async def tokenize(
    dispatcher: Dispatcher, request: pb.TokenizeRequest, caller: Caller
) -> tuple[list[int], Iterable[bytes], int]:
    """Return a one-shot model's token ids for a text, their strings, and the most tokens that the model takes."""
    reject_unknown_fields("request", request)
    model = dispatcher.registry.find_one_shot(request.model, _task_of(dispatcher, request.model, *TEXT_TASKS))
    if not request.HasField("prompt") or request.messages or request.tools or request.template.ListFields():
        raise invalid("prompt", f"{model.name}'s task is {model.task}, so give a prompt, and no messages or tools")
    call = ModelInferRequest(model_name=model.name)
    for index, each in enumerate(model.version("")[1].input):
        _add_input(call, each.name, [b"" if index else request.prompt.encode()], 1)
    call.parameters[TOKENIZE].bool_param = True
    if request.HasField("add_special_tokens"):
        call.parameters["add_special_tokens"].bool_param = request.add_special_tokens
    try:
        ids, packed = (await dispatcher.infer(call, caller, model.task)).response.raw_output_contents
    except TrunklineError as error:
        raise renamed(error, "prompt" if error.field.endswith("[0]") else error.field) from None
    (strings,) = tensors.unpack(tensors.BYTES, packed)
    pieces = (strings[start:end] for start, end in tensors.spans(strings))
    return tensors.unpack("INT32", ids), pieces, model.max_model_len


def floats(data: bytes | memoryview) -> list[float]:
    return tensors.unpack("FP32", bytes(data))


def check_num_rows(field: str, rows: Sized) -> None:
    if not 0 < len(rows) <= MAX_ROWS:
        raise invalid(field, f"expected 1 to {MAX_ROWS} entries")


def _task_of(dispatcher: Dispatcher, name: str, *tasks: str) -> str:
    """Return the named model's task, or with no name the first of `tasks` that a model has. Default: the first."""
    registry = dispatcher.registry
    served = [registry.tasks.get(registry.served_name(name, None))] if name else registry.tasks.values()
    return next((task for task in tasks if task in served), tasks[0])


def _split(data: bytes, count: int) -> list[memoryview]:
    view, width = memoryview(data), len(data) // count
    return [view[start : start + width] for start in range(0, len(data), width)]


async def _score_by_similarity(dispatcher: Dispatcher, request: pb.ScoreRequest, caller: Caller) -> pb.ScoreResponse:
    """Embed the queries and the documents, each with their own prompt, and compare the vectors."""
    try:
        _check(request, dispatcher.config.max_message_bytes)
        if request.options.input_type:
            raise invalid("options.input_type", "queries and documents each have their own")
        model = dispatcher.registry.find_one_shot(request.model, "embed")
    except TrunklineError as error:
        dispatcher.record_unparsed(caller, error)
        raise
    similarity = _SIMILARITIES[model.description.text.similarity or "cosine"]

    async def embed_side(field: str, input_type: str, max_tokens: int) -> tuple[pb.EmbedResponse, list[memoryview]]:
        side = pb.EmbedRequest(model=model.name, texts=getattr(request, field), options=request.options)
        side.truncate, side.priority_level, side.pool = request.truncate, request.priority_level, request.pool
        options = side.options
        options.input_type, options.max_tokens_per_query, options.max_tokens_per_doc = input_type, 0, max_tokens
        if input_type == "document":  # A request's own prompt is for its queries.
            options.ClearField("instruction")
            options.ClearField("prompt_name")
        try:
            return await embed_raw(dispatcher, side, caller)
        except TrunklineError as error:
            raise renamed(error, error.field.replace("texts", field)) from None

    first, queries = await embed_side("queries", "query", request.options.max_tokens_per_query)
    second, documents = await embed_side("documents", "document", request.options.max_tokens_per_doc)

    def compare() -> list[float]:
        pairs = zip(queries * (len(documents) // len(queries)), documents, strict=True)
        return [similarity(floats(query), floats(document)) for query, document in pairs]

    scores = await dispatcher.threads.run_if_long(caller.account.tenant, sum(map(len, documents)), compare)
    response = pb.ScoreResponse(scores=scores, model=second.model, timings=second.timings, routing=second.routing)
    response.batching.CopyFrom(second.batching)
    response.usage.prompt_tokens = first.usage.prompt_tokens + second.usage.prompt_tokens
    response.usage.cached_tokens = first.usage.cached_tokens + second.usage.cached_tokens
    return response


def _check(request: _Request, max_bytes: int) -> int:
    """Check what a KServe request cannot express, and return about how many bytes it will have."""
    reject_unknown_fields("request", request)
    if request.pool not in pb.Pool.values():
        raise invalid("pool", f"{request.pool} is not a valid pool")
    reject_unknown_fields("options", request.options)
    if isinstance(request, pb.EmbedRequest | pb.ClassifyRequest):
        check_num_rows("texts", request.texts)
        return request.ByteSize()
    check_num_rows("documents", request.documents)
    field, queries = "query" if isinstance(request, pb.RerankRequest) else "queries", _queries_of(request)
    if len(queries) not in (1, len(request.documents)):
        raise invalid(field, f"expected one query, or one for each of the {len(request.documents)} documents")
    if (query_bytes := len(queries[0].encode()) * len(request.documents) * (len(queries) == 1)) > max_bytes:
        raise invalid(field, "repeated once for each document, it would exceed --max-message-mib")
    return request.ByteSize() + query_bytes


def _queries_of(request: pb.RerankRequest | pb.ScoreRequest) -> Sequence[str]:
    return [request.query] if isinstance(request, pb.RerankRequest) else request.queries


def _add_input(call: ModelInferRequest, name: str, values: Iterable[bytes], num_rows: int) -> None:
    call.inputs.add(name=name, datatype=tensors.BYTES, shape=[num_rows, 1])
    call.raw_input_contents.append(tensors.pack_strings(values))


def _to_kserve(request: _Request, outputs: Sequence[str]) -> ModelInferRequest:
    call = ModelInferRequest(model_name=request.model, parameters=as_parameters(request.options))
    for name in outputs:
        call.outputs.add(name=name)
    if isinstance(request, pb.EmbedRequest | pb.ClassifyRequest):
        _add_input(call, "text", map(str.encode, request.texts), len(request.texts))
    else:
        queries, count = _queries_of(request), len(request.documents)
        _add_input(call, "query", [each.encode() for each in queries] * (count // len(queries)), count)
        _add_input(call, "document", map(str.encode, request.documents), count)
    if request.truncate:
        call.parameters["truncate"].bool_param = True
    call.parameters["priority"].uint64_param = request.priority_level
    call.parameters["pool"].string_param = "batch" if request.pool == pb.POOL_BATCH else "interactive"
    return call


async def _translate(
    dispatcher: Dispatcher, request: _Request, caller: Caller, outputs: Sequence[str]
) -> ModelInferRequest:
    try:
        size = _check(request, dispatcher.config.max_message_bytes)
        return await dispatcher.threads.run_if_long(caller.account.tenant, size, _to_kserve, request, outputs)
    except TrunklineError as error:
        dispatcher.record_unparsed(caller, error)
        raise


async def _run(
    dispatcher: Dispatcher, request: _Request, caller: Caller, task: str, outputs: Sequence[str], response: _Response
) -> Sequence[bytes]:
    """Run the request, and return the raw bytes of its output tensors.

    It also fills in the response's model, usage and timings, and renames an error's field to the one in `request`.
    """
    has_queries = isinstance(request, pb.ScoreRequest)
    # The translation has no name here, so that the dispatcher can free it once it has been checked.
    inference = dispatcher.infer(await _translate(dispatcher, request, caller, outputs), caller, task, response)
    del request
    try:
        reply = await inference
    except TrunklineError as error:
        field = error.field.replace("text[", "texts[").replace("document[", "documents[")
        field = field.replace("parameters.priority", "priority_level").replace("parameters.", "options.")
        if field.startswith("query["):
            field = field.replace("query", "queries") if has_queries else "query"
        raise renamed(error, field) from None
    response.model, response.usage.prompt_tokens = reply.response.model_name, reply.prompt_tokens
    response.usage.cached_tokens = reply.cached_tokens
    response.batching.CopyFrom(reply.batching)
    return list(reply.response.raw_output_contents)


def renamed(error: TrunklineError, field: str) -> TrunklineError:
    copy = TrunklineError(error.code, field + error.message.removeprefix(error.field), field, error.retry_delay)
    copy.reason = error.reason
    return copy
