"""Each HTTP front renders errors in its own format, and chooses their codes from reasons and not from their text."""

import contextlib
import json

import aiohttp
import pytest
from grpc import StatusCode
from prometheus_client import CollectorRegistry

from tests.support.cluster import ANY_PORTS
from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.transport.endpoint import Endpoint
from trunkline_router.api.auth import Authenticator
from trunkline_router.api.http import HttpServer, Route
from trunkline_router.api.http_errors import HttpError
from trunkline_router.api.openai.errors import render_error
from trunkline_router.api.sse import EventStream, encode_events
from trunkline_router.config import RouterConfig
from trunkline_router.dispatch import Dispatcher


@pytest.mark.parametrize(
    ("code", "retry_delay", "status", "error_type", "openai_code"),
    [
        (StatusCode.INVALID_ARGUMENT, None, 400, "invalid_request_error", "invalid_argument"),
        (StatusCode.UNAUTHENTICATED, None, 401, "authentication_error", "unauthenticated"),
        (StatusCode.NOT_FOUND, None, 404, "invalid_request_error", "model_not_found"),
        (StatusCode.ABORTED, None, 408, "invalid_request_error", "aborted"),
        (StatusCode.RESOURCE_EXHAUSTED, None, 413, "invalid_request_error", "resource_exhausted"),
        (StatusCode.RESOURCE_EXHAUSTED, 0.5, 429, "rate_limit_error", "resource_exhausted"),
        (StatusCode.INTERNAL, None, 500, "server_error", "internal"),
        (StatusCode.UNAVAILABLE, 1, 503, "server_error", "unavailable"),
        (StatusCode.DEADLINE_EXCEEDED, None, 504, "server_error", "deadline_exceeded"),
    ],
)
def test_statuses_and_openai_codes(code, retry_delay, status, error_type, openai_code):
    error = HttpError.from_exception(TrunklineError(code, "why", retry_delay=retry_delay))
    assert (error.status, error.headers.get("Retry-After")) == (status, retry_delay and "1")
    assert render_error(error) == {"error": {"message": "why", "type": error_type, "param": None, "code": openai_code}}


async def test_only_an_overlong_request_is_a_context_length_error(cluster):
    template = "{{ raise_exception('this quotes the context limit') }}"
    await cluster.start(max_model_len=64, config={"chat_template": template})
    for path, body, code in (
        ("/v1/completions", {"prompt": "a", "max_tokens": 64}, "context_length_exceeded"),
        ("/v1/completions", {"prompt": [3] * 64}, "context_length_exceeded"),
        ("/tokenize", {"prompt": "a" * 10_000}, "context_length_exceeded"),
        ("/detokenize", {"tokens": [3] * 65}, "context_length_exceeded"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "invalid_argument"),
    ):
        status, reply = await cluster.post(path, body)
        assert (status, reply["error"]["code"]) == (400, code), path


async def test_unknown_paths_and_wrong_methods_get_the_format_of_the_front_that_they_are_under(cluster):
    await cluster.start()

    def openai(message, code):
        return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}

    async with aiohttp.ClientSession(f"http://{cluster.router.endpoint.http_address}") as session:
        for path, status, allowed, body in (
            ("/nothing", 404, None, openai("Not Found: POST /nothing", "not_found")),
            ("/v1/models", 405, "GET", openai("Method Not Allowed: POST /v1/models", "method_not_allowed")),
            ("/v2/nothing", 404, None, {"error": "Not Found: POST /v2/nothing"}),
            ("/v2/health/live", 405, "GET,HEAD", {"error": "Method Not Allowed: POST /v2/health/live"}),
            ("/v2/models/fake/infer", 400, None, {"error": "body: must be a JSON object"}),
        ):
            async with session.post(path, json=[]) as response:
                assert (response.status, response.headers.get("Allow"), await response.json()) == (
                    status,
                    allowed,
                    body,
                )


async def test_tritons_generate_extension_is_refused_by_name(cluster):
    await cluster.start()
    for path in ("fake/generate", "org/model/generate_stream", "fake/versions/1/generate"):
        status, reply = await cluster.post(f"/v2/models/{path}", {"text_input": "a"})
        assert (status, "generate extension is not supported; use /v1/completions" in reply["error"]) == (400, True)


async def test_a_new_front_gets_its_own_error_format_before_and_during_a_stream():
    def render(error):
        return {"failure": error.message, "status": error.status}

    async def count(request, caller):
        async with EventStream(request, lambda error: encode_events([render(error)])) as stream:
            for number in range(int(request.query["events"])):
                await stream.send(encode_events([{"number": number, "text": "\u2028"}]))
            raise invalid("events", "no more")
        return stream.response

    endpoint, dispatcher = Endpoint(["test"], CollectorRegistry(), []), Dispatcher(RouterConfig(), None, lambda: None)
    http = HttpServer(endpoint, dispatcher, Authenticator({}, dispatcher.record_unidentified), render_error)
    http.add_routes([Route("GET", "/v1/count", count)], render)
    failure = {"failure": "events: no more", "status": 400}
    await endpoint.start(ANY_PORTS)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(endpoint.stop)
        client = await stack.enter_async_context(aiohttp.ClientSession(f"http://{endpoint.http_address}"))
        early = await client.get("/v1/count?events=0")
        assert (early.status, await early.json()) == (400, failure)
        late = await client.get("/v1/count?events=1")
        events = [json.loads(line.removeprefix("data: ")) for line in (await late.text()).splitlines() if line]
        assert (late.status, late.content_type) == (200, "text/event-stream")
        assert events == [{"number": 0, "text": "\u2028"}, failure]
