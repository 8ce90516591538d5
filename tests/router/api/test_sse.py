"""Events that are written straight to the socket, against those that a handler encodes."""

import asyncio
import json
import re
import socket

import aiohttp
import pytest

from tests.support import vocabularies
from tests.support.agent_model import AgentModel, call
from tests.support.cluster import until
from tests.support.fakes import scripted
from trunkline_router.api.openai.replies import ReplyBuilder

TEXT = 'a"\\\n\x01é\u2028雨'
VARYING = rb'"id":"[^"]*"|"(created|cached_tokens)":\d+'
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CHAT = {"messages": [{"role": "user", "content": "x"}], "tools": TOOLS, "tool_choice": "auto"}


async def events_of_each_step(cluster, path, body):
    """The worker runs each step only after the event of the one before has arrived."""
    runner, events = cluster.worker.runner, []
    runner.close_at = runner.num_steps + 2
    url = f"http://{cluster.router.endpoint.http_address}{path}"
    async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
        while (event := await response.content.readuntil(b"\n\n")) != b"data: [DONE]\n\n":
            assert len(event.decode().splitlines()) == 2
            events.append(json.loads(re.sub(VARYING, b'"id":""', event.removeprefix(b"data: "))))
            if events[-1]["choices"] and not events[-1]["choices"][0]["finish_reason"]:
                await until(lambda: not runner.gate.is_set())
                runner.close_at += 1
                runner.gate.set()
    return events


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/v1/completions", {"prompt": "x"}),
        ("/v1/chat/completions", CHAT | {"stream_options": {"include_usage": True}}),
        ("/v1/chat/completions", CHAT | {"include_reasoning": False}),
    ],
)
async def test_text_events_equal_those_of_the_general_encoder(cluster, monkeypatch, path, options):
    model = AgentModel(f"<think>{TEXT}</think>{TEXT}{call('f', {})}")
    await model.start(cluster)
    body = {"model": "fake", "stream": True, "max_tokens": 200, **options}
    events = await events_of_each_step(cluster, path, body)
    assert len(events) > len(model.encode(model.says))
    monkeypatch.setattr(ReplyBuilder, "takes_text_deltas", False)
    assert events == await events_of_each_step(cluster, path, body)


@pytest.mark.parametrize("version", ["1.0", "1.1"])
async def test_a_client_that_stops_reading_pauses_its_request_and_loses_nothing(cluster, version):
    tokenizer = vocabularies.byte_level(["w" * 200])
    script = scripted(tokenizer.get_vocab_size() - 1)
    await cluster.start(script, tokenizer=tokenizer, step_seconds=0.001, router={"max_unread_tokens": 32})
    body = json.dumps({"model": "fake", "prompt": [5], "stream": True, "max_tokens": 1000})
    host, _, port = cluster.router.endpoint.http_address.rpartition(":")
    loop = asyncio.get_running_loop()
    cluster.router.endpoint._http_port._listeners[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        sock.connect((host, int(port)))
        headers = f"Host: x\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        sock.sendall(f"POST /v1/completions HTTP/{version}\r\n{headers}\r\n\r\n{body}".encode())
        sock.setblocking(False)
        await until(lambda: cluster.worker.service.load.paused_sequences)
        data = bytearray()
        while received := await loop.sock_recv(sock, 1 << 20):
            data += received
    events = data.partition(b"\r\n\r\n")[2]
    if version == "1.1":
        lines = events.split(b"\r\n")
        assert [int(size, 16) for size in lines[:-1:2]] == [len(chunk) for chunk in lines[1::2]]
        events = b"".join(lines[1::2])
    *chunks, done, _ = events.split(b"\n\n")
    assert "".join(json.loads(chunk[6:])["choices"][0]["text"] for chunk in chunks) == "w" * 200 * 1000
    assert done == b"data: [DONE]"
