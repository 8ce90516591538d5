"""Bad bodies for the Responses and Messages APIs get an error that names the field, and limits come before costs."""

import copy
import json

import msgspec
import pytest

from tests.router.api.agent_clients import CITY
from tests.support.agent_model import AgentModel
from tests.support.odd_values import ODD_VALUES, places
from trunkline_protos.errors import TrunklineError
from trunkline_router.api.anthropic.requests import read_messages
from trunkline_router.api.json_body import JsonFields
from trunkline_router.api.openai.responses.requests import read_responses

pytestmark = pytest.mark.usefixtures("fast_workers")

FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": CITY, "strict": False}
CUSTOM = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /a/"}}
RESPONSES = {
    "model": "fake",
    "instructions": "a",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}, {"type": "refusal", "refusal": "r"}]},
        {"type": "reasoning", "summary": [{"text": "s"}], "encrypted_content": "trunkline:YQ=="},
        {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "i"},
        {"type": "tool_search_call", "call_id": "3", "arguments": {"query": "q"}},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "o"}]},
        {"type": "tool_search_output", "call_id": "3", "tools": [{"type": "function", "name": "g"}]},
        {"type": "additional_tools", "tools": [{"type": "function", "name": "h"}]},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION]},
        {"type": "tool_search", "execution": "client"},
        CUSTOM,
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "c"}]},
    "text": {"format": {"type": "json_schema", "name": "n", "schema": CITY}},
    "reasoning": {"effort": "low"},
    "include": ["reasoning.encrypted_content"],
    "metadata": {"a": "b"},
    "chat_template_kwargs": {"a": 1},
    "max_output_tokens": 1,
    "temperature": 1,
}
TEXT = {"type": "text", "text": "a"}
MESSAGES = {
    "model": "fake",
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "a"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "trunkline:YQ=="},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}]},
    ],
    "tools": [{"name": "f", "description": "d", "input_schema": CITY, "input_examples": [{"a": "b"}]}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": CITY}},
    "stop_sequences": ["x"],
    "max_tokens": 1,
    "temperature": 1,
    "top_p": 1,
    "top_k": 1,
    "seed": 1,
    "priority": 0,
    "cache_salt": "s",
    "pool": "batch",
}
ASK = {"role": "user", "content": "a"}
DEEP = json.loads("[" * 101 + "]" * 101)


def user(*content):
    return [{"role": "user", "content": list(content)}]


def namespace(*tools):
    return {"type": "namespace", "name": "n", "tools": list(tools)}


BAD_RESPONSES = [
    ({"input": None}, "input: expected at least one message"),
    ({"input": 1}, "input: expected str | array, got int"),
    ({"input": [{"role": "user"}]}, "input[0].content: this field is required"),
    ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role: 'robot' is not supported"),
    ({"input": user({"type": "input_image"})}, "input[0].content: an input_image needs an image_url"),
    ({"input": [{"type": "compaction"}]}, "input[0].type: 'compaction' is not supported"),
    (
        {"input": [{"type": "reasoning", "encrypted_content": "trunkline:é"}]},
        "input[0].encrypted_content: the value is",
    ),
    ({"input": "\ud800"}, "body: a string has an unpaired"),
    ({"input": "a" * 3000}, "input: 3018 prompt tokens"),
    ({"max_output_tokens": 3000}, "max_output_tokens: 19 prompt tokens and 3000"),
    ({"tools": [{"type": "shell"}]}, "tools[0].type: 'shell' is not supported"),
    ({"tools": [FUNCTION, FUNCTION]}, "tools[1].name: another tool"),
    ({"tools": [{"type": "mcp"}, namespace(CUSTOM, FUNCTION | {"name": "a b"})]}, "tools[1].tools[1].name: expected"),
    ({"tools": [FUNCTION | {"parameters": {"type": "array"}, "strict": True}]}, "tools[0].parameters: "),
    ({"tool_choice": {"type": "web_search"}}, "tool_choice.type: 'web_search' is not supported"),
    ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice: 'f' is not among"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "text.format: "),
    ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "text.format: cannot be combined"),
    ({"text": {"verbosity": "low"}}, "text.verbosity: 'low' is not supported"),
    ({"include": ["message.output_text.logprobs"]}, "include: message.output_text.logprobs is not supported"),
    ({"metadata": {"a" * 513: "b"}}, "metadata: expected str of length <= 512"),
    ({"reasoning": {"effort": "great"}}, "reasoning.effort: 'great' is not supported"),
    ({"n": 2}, "n: this field is not supported"),
    ({"reasoning_effort": "none"}, "reasoning_effort: this field is not supported"),
    ({"continue_final_message": True}, "continue_final_message: this field is not supported"),
    ({"temperature": -1}, "temperature: -1.0 is not between"),
    ({"unknown": DEEP}, "body: the JSON is nested more than 100"),
]
BAD_MESSAGES = [
    ({"max_tokens": None}, "max_tokens: this field is required"),
    ({"max_tokens": -1}, "max_tokens: expected int >= 0"),
    ({"messages": []}, "messages: expected array of length >= 1"),
    ({"messages": user()}, "messages: expected at least one message with content"),
    ({"messages": user({"type": "image"})}, "messages[0].content[0].source: expected base64 data or a url"),
    ({"messages": user({"type": "tool_result"})}, "messages[0].content[0].tool_use_id: this field is required"),
    ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "tools[0].type: 'web_search_20250305' is not"),
    ({"tools": [{"name": "f"}]}, "tools[0].input_schema: this field is required"),
    ({"tools": [{"name": "f", "input_schema": {"type": "array"}, "strict": True}]}, "tools[0].input_schema: "),
    ({"tool_choice": {"type": "tool"}}, "tool_choice.name: this field is required"),
    ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "output_config.format: "),
    ({"stop_sequences": [""]}, "stop_sequences: each string"),
    ({"stop_sequences": ["a"] * 33}, "stop_sequences: expected array of length <= 32"),
    ({"min_p": 0, "repetition_penalty": 1.1}, "repetition_penalty: this field is not supported"),
    ({"enable_thinking": False}, "enable_thinking: this field is not supported"),
    ({"container": "c"}, "container: this needs stored state"),
    ({"mcp_servers": [{}]}, "mcp_servers: this field is not supported"),
    ({"system": "\ud800"}, "body: a string has an unpaired"),
    ({"unknown": DEEP}, "body: the JSON is nested more than 100"),
]


@pytest.mark.parametrize(
    ("path", "valid", "cases"),
    [
        ("/v1/responses", {"input": "a"}, BAD_RESPONSES),
        ("/v1/messages", {"messages": [ASK], "max_tokens": 1}, BAD_MESSAGES),
    ],
)
async def test_an_error_names_the_field_as_the_client_does(cluster, path, valid, cases):
    await AgentModel().start(cluster)
    found = [await cluster.post(path, valid | changes) for changes, _ in cases]
    assert [
        (status, reply["error"]["message"][: len(start)])
        for (status, reply), (_, start) in zip(found, cases, strict=True)
    ] == [(400, start) for _, start in cases]


@pytest.mark.parametrize(
    ("read", "body", "message"),
    [
        (read_responses, {"input": [ASK] * 25_001}, "input: 25001 items and content parts exceed"),
        (read_responses, {"input": [{"output": [0] * 25_000}]}, "input: 25001 items and content parts exceed"),
        (read_responses, {"input": [{"tools": [namespace(*[0] * 24_999)]}]}, "input: 25001 items"),
        (read_responses, {"tools": [0] * 513}, "tools: 513 tools exceed"),
        (read_responses, {"tools": [namespace(*[0] * 257)] * 2}, "tools: 514 tools exceed"),
        (read_responses, {"tool_choice": {"tools": [0] * 513}}, "tool_choice: 513 tools exceed"),
        (read_messages, {"messages": [ASK] * 10_001}, "messages: 10001 messages exceed"),
        (read_messages, {"system": [0] * 25_001}, "messages: 25001 content blocks exceed"),
        (read_messages, {"messages": user({"content": [0] * 25_000})}, "messages: 25001 content blocks exceed"),
        (read_messages, {"tools": [0] * 513}, "tools: 513 tools exceed"),
    ],
)
def test_lists_are_counted_before_they_are_validated(monkeypatch, read, body, message):
    monkeypatch.delattr(msgspec, "convert")
    with pytest.raises(TrunklineError, match=message):
        read(JsonFields(body), 2048)


def test_a_schema_with_a_huge_string_is_refused_before_it_is_encoded():
    text = {"format": {"type": "json_schema", "schema": {"description": "a" * (1 << 20)}}}
    with pytest.raises(TrunklineError, match=r"text\.format: the schema is too large"):
        read_responses(JsonFields({"input": "a", "text": text}), 2048)


def test_text_that_cannot_fit_is_refused_before_it_is_copied_into_a_request():
    with pytest.raises(TrunklineError, match="cannot fit the context limit"):
        read_responses(JsonFields({"input": [{"role": "user", "content": "a" * (1 << 20)}] * 3}), 2048)


@pytest.mark.parametrize(("read", "valid"), [(read_responses, RESPONSES), (read_messages, MESSAGES)])
def test_any_value_in_any_place_is_read_or_refused(read, valid):
    body, outcomes = copy.deepcopy(valid), set()
    for parent, key in list(places(body)):
        original = parent[key]
        for parent[key] in ODD_VALUES:
            try:
                read(JsonFields(json.loads(json.dumps(body))), 2048)
                outcomes.add("OK")
            except TrunklineError as error:
                outcomes.add(error.code.name)
        parent[key] = original
    assert outcomes == {"OK", "INVALID_ARGUMENT"}


@pytest.mark.parametrize(("path", "valid"), [("/v1/responses", RESPONSES), ("/v1/messages", MESSAGES)])
async def test_no_string_in_any_place_gives_a_server_error(cluster, path, valid):
    await AgentModel().start(cluster)
    body = copy.deepcopy(valid)
    assert (await cluster.post(path, body))[0] == 200
    for parent, key in list(places(body)):
        if isinstance(original := parent[key], str):
            for parent[key] in ("", "\ud800"):
                assert (await cluster.post(path, body))[0] in (200, 400, 404), body
            parent[key] = original
