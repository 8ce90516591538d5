"""The Responses API, called by OpenAI's SDK with strict validation."""

import json
from itertools import groupby

import aiohttp
import openai
import pydantic
import pytest

from tests.router.api.agent_clients import CITY, LOOK, events_of, openai_sdk, weather_model
from tests.support.agent_model import AgentModel, call

pytestmark = pytest.mark.usefixtures("fast_workers")

TOOL = {"type": "function", "name": "look", "parameters": CITY}
MEDIA = [{"type": "input_image"}, {"type": "input_file", "file_data": "JVBERg=="}]


async def respond(sdk, stream, **options):
    """Return the response. A stream's deltas and finished items must add up to it."""
    if not stream:
        return await sdk.responses.create(model="fake", **options)
    events = [event async for event in await sdk.responses.create(model="fake", stream=True, **options)]
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{response.status}"
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert {event.output_index for event in deltas} <= {index}
        if item.type != "tool_search_call":
            assert "".join(event.delta for event in deltas) == text_of(item)
    return response


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.input if item.type == "custom_tool_call" else item.arguments


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_loop_finishes_and_its_second_turn_is_cached(cluster, stream):
    model, sdk = await weather_model().start(cluster), openai_sdk(cluster)
    history, options = [{"role": "user", "content": "Weather?"}], {"instructions": "Be brief.", "tools": [TOOL]}
    first = await respond(sdk, stream, input=history, **options)
    assert [(item.type, item.status, text_of(item)) for item in first.output] == [
        ("reasoning", "completed", "I need data."),
        ("message", "completed", "Wait."),
        ("function_call", "completed", '{"city": "Oslo"}'),
        ("function_call", "completed", '{"city": "Tromsø"}'),
    ]
    assert (first.instructions, first.tools[0].parameters) == ("Be brief.", CITY)
    assert first.usage.output_tokens_details.reasoning_tokens == len(model.encode("<think>I need data."))

    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "cold"} for item in first.output[2:]]
    history += [*first.output, *results]
    second = await respond(sdk, stream, input=history, **options)
    assert second.output_text == "It snows 雪\u2028."
    assert model.prompts[1] == f"{model.prompts[0]}{model.says}</s><s>tool\ncold</s><s>tool\ncold</s><s>assistant\n"
    assert second.usage.input_tokens_details.cached_tokens == (first.usage.total_tokens - 1) // 16 * 16
    counted = await sdk.responses.input_tokens.count(input=history, **options)
    assert counted.input_tokens == second.usage.input_tokens == len(model.encode(model.prompts[1]))


async def test_a_stream_has_the_events_of_each_item_in_order(cluster):
    await AgentModel(f"<think>a</think>b{LOOK}").start(cluster)
    _, text = await cluster.post("/v1/responses", {"input": "a", "tools": [TOOL], "stream": True})
    assert [name.removeprefix("response.") for name, _ in groupby(event["type"] for event in events_of(text))] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]


@pytest.mark.parametrize("stream", [False, True])
async def test_every_kind_of_tool_is_called_and_sent_back(cluster, caplog, stream):
    patch = 'a "line"\n+b'
    says = call("apply_patch", {"input": patch}) + call("maps__look", {}) + call("tool_search", {"query": "rain"})
    model, sdk = (
        await AgentModel(says, concludes=call("rain", {})).start(cluster, max_model_len=4096),
        openai_sdk(cluster),
    )
    tools = [
        {"type": "web_search_2025_08_26"},
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "regex", "definition": r"(?s)a.*\+b|x+y"},
        },
        {"type": "namespace", "name": "maps", "description": "All maps.", "tools": [TOOL]},
        {"type": "tool_search", "execution": "client"},
    ]
    first = await respond(sdk, stream, input="Go", tools=tools)
    custom, nested, search = first.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (nested.type, nested.namespace, nested.name) == ("function_call", "maps", "look")
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "rain"})
    assert [text in model.prompts[0] for text in ("x+y", "All maps.", "web_search")] == [True, True, False]

    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [{"type": "function", "name": "rain"}]}
    results = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"},
        {"type": "function_call_output", "call_id": nested.call_id, "output": MEDIA},
        *(found, found),
    ]
    second = await respond(sdk, stream, input=[{"role": "user", "content": "Go"}, *first.output, *results], tools=tools)
    assert [item.name for item in second.output] == ["rain"]
    assert says in model.prompts[1]
    assert "an image, which this model cannot see.]\n[The tool returned a file, which" in model.prompts[1]
    assert caplog.text.count("hosted tool web_search") == 1


async def test_a_custom_tools_input_follows_its_grammar(cluster):
    await AgentModel(call("dial", {"input": "12x"})).start(cluster)
    sdk, grammar = openai_sdk(cluster), {"type": "grammar", "syntax": "lark", "definition": "start: /[0-9]{2}[y-z]/"}
    tools = [{"type": "web_search"}, {"type": "custom", "name": "dial", "format": grammar}]
    response = await respond(sdk, True, input="Go", tools=tools, max_output_tokens=99.0)
    assert [item.input for item in response.output] == ["12y"]
    grammar["definition"] = "start: missing"
    with pytest.raises(openai.BadRequestError, match="missing") as caught:
        await respond(sdk, False, input="Go", tools=tools)
    assert caught.value.param == "tools[1].format"


async def test_a_developer_message_stays_where_it_is(cluster):
    model = await AgentModel().start(cluster)
    turns = [("developer", "b"), ("user", "c"), ("user", "d"), ("assistant", "e"), ("developer", "f"), ("user", "g")]
    history = [{"role": role, "content": [{"type": "input_text", "text": text}]} for role, text in turns]
    response = await respond(openai_sdk(cluster), True, instructions="a", input=history)
    assert model.prompts == [
        "<s>system\na\n\nb</s><s>user\nc\n\nd</s><s>assistant\ne</s><s>user\nf\n\ng</s><s>assistant\n"
    ]
    assert [text_of(item) for item in response.output] == [""]


async def test_reasoning_is_set_by_effort_and_returns_in_encrypted_content(cluster):
    model, sdk = await AgentModel("<think>Hm é.</think>Yes").start(cluster), openai_sdk(cluster)
    first = await respond(sdk, False, input="a", reasoning={"effort": "low"}, include=["reasoning.encrypted_content"])
    packed = {"type": "reasoning", "summary": [], "encrypted_content": first.output[0].encrypted_content}
    foreign = packed | {"encrypted_content": "gAAAA"}
    history = [{"role": "user", "content": "a"}, foreign, packed, first.output[1], {"role": "user", "content": "b"}]
    await respond(sdk, False, input=history, reasoning={"effort": "none"})
    assert model.prompts[0].startswith("effort: low\n")
    assert model.prompts[1].endswith("<think>Hm é.</think>Yes</s><s>user\nb</s><s>assistant\n<think></think>")


async def test_formats_and_tool_choices_are_enforced(cluster):
    class Place(pydantic.BaseModel):
        city: str

    model, sdk = await AgentModel('{"city": "Oslo"} and more').start(cluster), openai_sdk(cluster)
    async with sdk.responses.stream(model="fake", input="a", text_format=Place) as stream:
        assert (await stream.get_final_response()).output_parsed == Place(city="Oslo")
    any_object = await respond(sdk, False, input="a", text={"format": {"type": "json_object"}})
    assert json.loads(any_object.output_text) == {"city": "Oslo"}

    model.says, named = LOOK * 2, {"type": "function", "name": "look"}
    for options, types in (
        ({"tool_choice": named}, ["function_call"]),
        ({"parallel_tool_calls": False}, ["function_call"]),
        ({"tool_choice": "none"}, ["message"]),
    ):
        response = await respond(sdk, False, input="a", tools=[TOOL], **options)
        assert [item.type for item in response.output] == types
    model.says = call("look", {"city": "Ozlo"})  # The grammar does not allow the z.
    for choice in ("required", {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        response = await respond(sdk, False, input="a", tools=[TOOL], tool_choice=choice, max_output_tokens=200)
        assert response.output[0].arguments == '{"city": "Oslo"}'


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_that_is_cut_off_is_incomplete(cluster, stream):
    model = await AgentModel(f"Wait.{LOOK}").start(cluster)
    limit = len(model.encode(model.says)) - 7
    response = await respond(openai_sdk(cluster), stream, input="a", tools=[TOOL], max_output_tokens=limit)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]


async def test_what_needs_stored_state_is_refused_by_name(cluster):
    await AgentModel().start(cluster)
    sdk = openai_sdk(cluster)
    assert (await respond(sdk, False, input="a", store=True)).store is False
    for options, name in (
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
    ):
        with pytest.raises(openai.BadRequestError, match=f"{name}: this needs stored state"):
            await respond(sdk, False, **{"input": "a"} | options)
    with pytest.raises(openai.BadRequestError, match="stored responses"):
        await sdk.responses.retrieve("resp_1")
    with pytest.raises(openai.BadRequestError, match="conversations: this needs stored state"):
        await sdk.conversations.create()
    async with aiohttp.ClientSession(f"http://{cluster.router.endpoint.http_address}") as session:
        response = await session.get("/v1/responses", headers={"Connection": "Upgrade", "Upgrade": "websocket"})
        assert (await response.json())["error"]["message"].startswith("WebSocket mode: ")
