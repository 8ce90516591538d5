"""Runs a parsed request through the dispatcher, and sends its reply."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web

from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1.inference_pb2 import GenerateRequest, TokenizeRequest
from trunkline_router.api.agent.reply import Reply
from trunkline_router.api.sse import EventStream, encode_named_events
from trunkline_router.caller import Caller
from trunkline_router.dispatch import Dispatcher
from trunkline_router.generate.job import GenerateJob


@dataclass(frozen=True, kw_only=True)
class Call:
    """A parsed HTTP request."""

    request: GenerateRequest
    stream: bool
    tool_paths: Sequence[str]  # Where each of the request's tools is in the body.


async def answer(
    dispatcher: Dispatcher, request: web.Request, caller: Caller, call: Call, new_reply: Callable[[GenerateJob], Reply]
) -> web.StreamResponse:
    """`new_reply` makes the front's reply, once the request has been admitted."""
    reply: Reply
    with dispatcher.reply_memory(caller) as memory, _tools_located(call):
        generation = dispatcher.generate(call.request, caller, call.stream, memory)
        if not call.stream:
            async with generation as job:
                reply = new_reply(job)
                reply.add(await job.next())
            return web.Response(body=msgspec.json.encode(reply.whole()), content_type="application/json")
        stream = EventStream(request, lambda error: encode_named_events(reply.failure(error)))
        async with stream, generation as job:
            reply = new_reply(job)
            while not job.is_finished:
                await stream.send(encode_named_events(reply.events(await job.next())))
        return stream.response


async def count_tokens(dispatcher: Dispatcher, caller: Caller, call: Call) -> int:
    """Return the length of the prompt that `answer` would run."""
    with _tools_located(call):
        tenant, size = caller.account.tenant, call.request.ByteSize()
        request = await dispatcher.threads.run_if_long(tenant, size, _to_tokenize, call.request)
        return len(await dispatcher.tokenize(request, caller))


def _to_tokenize(given: GenerateRequest) -> TokenizeRequest:
    return TokenizeRequest(model=given.model, messages=given.messages, tools=given.tools, template=given.template)


@contextlib.contextmanager
def _tools_located(call: Call) -> Iterator[None]:
    """Name a faulty tool by its place in the body, which may have nested tools and skipped ones."""
    try:
        yield
    except TrunklineError as error:
        if found := re.match(r"tools\[(\d+)\]", error.field):
            path = call.tool_paths[int(found[1])]
            error.field, error.message = (text.replace(found[0], path, 1) for text in (error.field, error.message))
        raise
