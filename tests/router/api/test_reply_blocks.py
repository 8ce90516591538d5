"""A stream's blocks, when a slow client makes one response hold the end of one block and the start of others."""

from types import SimpleNamespace

import msgspec

from tests.router.api.agent_clients import events_of
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.anthropic.replies import MessageReply
from trunkline_router.api.sse import encode_named_events


def test_the_rest_of_a_call_comes_before_the_text_and_calls_that_arrive_with_it():
    reply = MessageReply(None, SimpleNamespace(request=SimpleNamespace(model_name="fake")))
    first = pb.Choice(reasoning="r", text="a", tool_calls=[pb.ToolCall(id="1", name="f", arguments='{"x"')])
    calls = [pb.ToolCall(arguments=": 1}"), pb.ToolCall(index=1, id="2", name="g", arguments="{}")]
    added = [
        (block.index, text)
        for choice in (first, pb.Choice(text="b", tool_calls=calls))
        for block, text in reply.add(pb.GenerateResponse(choices=[choice]))
    ]
    assert added == [(0, "r"), (1, "a"), (2, '{"x"'), (2, ": 1}"), (3, "b"), (4, "{}")]
    assert [block.arguments() for block in reply.blocks if block.name] == [{"x": 1}, {}]


def test_json_that_a_model_wrote_on_several_lines_stays_in_one_event():
    data = encode_named_events([{"type": "call", "arguments": msgspec.Raw('{\r\n"a": "b\\n\u2028"\n\n}')}])
    assert events_of(data.decode()) == [{"type": "call", "arguments": {"a": "b\n\u2028"}}]
