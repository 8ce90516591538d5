"""The Messages API, called by Anthropic's SDK with strict validation."""

from itertools import groupby

import anthropic
import pydantic
import pytest

from tests.router.api.agent_clients import CITY, LOOK, anthropic_sdk, events_of, weather_model
from tests.support.agent_model import AgentModel, call
from trunkline_router.api.auth import parse_keys
from trunkline_router.chat.conversation import MAX_CHAT_PARTS

pytestmark = pytest.mark.usefixtures("fast_workers")

TOOL = {"name": "look", "input_schema": CITY}
ASK = {"role": "user", "content": "Weather?"}


async def create(sdk, stream, **options):
    options = {"model": "fake", "max_tokens": 500, "messages": [ASK]} | options
    if not stream:
        return await sdk.messages.create(**options)
    async with sdk.messages.stream(**options) as events:
        return await events.get_final_message()


def text(value):
    return {"type": "text", "text": value}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_loop_finishes_and_its_second_turn_is_cached(cluster, stream, display):
    model, sdk = await weather_model().start(cluster), anthropic_sdk(cluster)
    options = {"system": "Be brief.", "tools": [TOOL], "thinking": {"type": "adaptive", "display": display}}
    first = await create(sdk, stream, **options)
    thinking, said, *calls = first.content
    assert (thinking.thinking, said.text) == ("" if display == "omitted" else "I need data.", "Wait.")
    assert (first.stop_reason, [each.input for each in calls]) == ("tool_use", [{"city": "Oslo"}, {"city": "Tromsø"}])

    results = [{"type": "tool_result", "tool_use_id": each.id, "content": [text("cold")]} for each in calls]
    history = [ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = await create(sdk, stream, messages=history, **options)
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", "It snows 雪\u2028.")
    assert model.prompts[1].startswith(f"{model.prompts[0]}{model.says}</s><s>tool\ncold</s><s>tool\ncold</s>")
    cached = second.usage.cache_read_input_tokens
    assert cached == (first.usage.input_tokens + first.usage.output_tokens - 1) // 16 * 16
    counted = await sdk.beta.messages.count_tokens(model="fake", messages=history, **options)
    assert counted.input_tokens == second.usage.input_tokens + cached == len(model.encode(model.prompts[1]))


async def test_a_stream_has_the_events_of_each_block_in_order(cluster):
    await AgentModel(f"<think>a</think>b{LOOK}").start(cluster)
    body = {"messages": [ASK], "max_tokens": 99, "tools": [TOOL], "stream": True}
    events = events_of((await cluster.post("/v1/messages?beta=true", body))[1])
    names = ((event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in events)
    assert [name for name, _ in groupby(names)] == [
        ("message_start", None),
        *((name, 0) for name in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")),
        *((name, 1) for name in ("content_block_start", "text_delta", "content_block_stop")),
        *((name, 2) for name in ("content_block_start", "input_json_delta", "content_block_stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]


async def test_a_billing_header_and_a_system_message_at_every_turn_keep_the_prefix(cluster):
    model, history = await AgentModel("Yes.").start(cluster), []
    for turn in range(3):
        history += [ASK, {"role": "system", "content": [text(f"It is turn {turn}.")]}]
        system = [text(f"x-anthropic-billing-header: cch={turn};"), text("Be brief.")]
        message = await create(anthropic_sdk(cluster), False, system=system, messages=history)
        history.append({"role": "assistant", "content": message.content})
    assert model.prompts[0] == "<s>system\nBe brief.</s><s>user\nWeather?\n\nIt is turn 0.</s><s>assistant\n"
    assert model.prompts[2].startswith(model.prompts[1])
    assert model.prompts[1].startswith(model.prompts[0])


async def test_results_and_system_messages_reach_the_prompt(cluster):
    model = await AgentModel().start(cluster)
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "gone"}}
    content = [{"type": "image", "source": {}}, {"type": "tool_reference", "tool_name": "look"}]
    messages = [
        ASK,
        {"role": "system", "content": "Only for now.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {"city": "Oslo"}}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": content, "is_error": True}],
        },
        {"role": "system", "content": [removal, text("Go on.")], "output_config": {"effort": "low"}},
    ]
    tools = [TOOL | {"defer_loading": True, "input_examples": [{"city": "Bodø"}]}, TOOL | {"name": "gone"}]
    tools.append({"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"})
    await create(anthropic_sdk(cluster), False, messages=messages, tools=tools, output_config={"effort": "high"})
    head, _, turns = model.prompts[0].partition("<s>")
    assert [word in head for word in ("effort: low", "Bodø", "gone", "bm25")] == [True, True, False, False]
    assert turns == (
        f"user\nWeather?</s><s>assistant\n{LOOK}</s><s>tool\nError: [The tool returned an image, which this model "
        "cannot see.]\nThe tool look is now available.</s><s>user\nGo on.</s><s>assistant\n"
    )


async def test_a_system_message_with_no_text_adds_no_turn(cluster):
    model = await AgentModel().start(cluster)
    messages = [
        ASK,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "cold"}]},
        {"role": "system", "content": "", "output_config": {"effort": "low"}},
    ]
    await create(anthropic_sdk(cluster), False, messages=messages)
    assert model.prompts[0].startswith("effort: low")
    assert model.prompts[0].endswith("<s>tool\ncold</s><s>assistant\n")


async def test_a_last_assistant_message_is_continued_and_thinking_can_be_turned_off(cluster):
    model, sdk = await AgentModel(" 4").start(cluster), anthropic_sdk(cluster)
    message = await create(sdk, False, messages=[ASK, {"role": "assistant", "content": "It is"}])
    await create(sdk, False, thinking={"type": "disabled"})
    assert message.content[0].text == " 4"
    assert [prompt.rpartition("assistant\n")[2] for prompt in model.prompts] == ["It is", "<think></think>"]


@pytest.mark.parametrize("stream", [False, True])
async def test_stop_reasons(cluster, stream):
    model, sdk = await AgentModel("one 雪 two " * 5).start(cluster, max_model_len=64), anthropic_sdk(cluster)
    for options, reason, sequence, said in (
        ({"stop_sequences": ["two", "雪 t", "x"]}, "stop_sequence", "雪 t", "one "),
        ({"max_tokens": 3}, "max_tokens", None, "one"),
        ({"max_tokens": 0}, "max_tokens", None, ""),
        ({"max_tokens": 500}, "model_context_window_exceeded", None, "one 雪 two " * 3 + "on"),
    ):
        message = await create(sdk, stream, **options)
        assert (message.stop_reason, message.stop_sequence, message.content[0].text) == (reason, sequence, said)
    model.says = "one"
    for stops, sequence in ((["x"], None), (["</"], None), (["<", "</s>"], "</s>")):  # The model ends with </s>.
        message = await create(sdk, stream, stop_sequences=stops)
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence" if sequence else "end_turn", sequence)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 80 prompt tokens"):
        await create(sdk, stream, messages=[{"role": "user", "content": "a" * 62}])


async def test_formats_and_tool_choices_are_enforced(cluster):
    class Place(pydantic.BaseModel):
        city: str

    model, sdk = await AgentModel('{"city": "Oslo"} and more').start(cluster), anthropic_sdk(cluster)
    parsed = await sdk.messages.parse(model="fake", max_tokens=99, messages=[ASK], output_format=Place)
    assert parsed.parsed_output == Place(city="Oslo")
    model.says = LOOK * 2
    for choice, types in (
        ({"type": "auto"}, ["tool_use"] * 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["tool_use"]),
        ({"type": "none"}, ["text"]),
    ):
        message = await create(sdk, False, tools=[TOOL], tool_choice=choice)
        assert [block.type for block in message.content] == types
    model.says = call("look", {"city": "Ozlo"})  # The grammar does not allow the z.
    for choice in ({"type": "any"}, {"type": "tool", "name": "look"}):
        assert (await create(sdk, False, tools=[TOOL], tool_choice=choice)).content[0].input == {"city": "Oslo"}


async def test_a_call_that_is_cut_off_has_no_input(cluster):
    model = await AgentModel(LOOK).start(cluster)
    message = await create(anthropic_sdk(cluster), False, tools=[TOOL], max_tokens=len(model.encode(LOOK)) - 7)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


async def test_a_call_whose_input_is_not_json_is_returned_as_text(cluster):
    await AgentModel(LOOK.replace('"Oslo"', "Oslo")).start(cluster)
    message = await create(anthropic_sdk(cluster), False, tools=[TOOL])
    assert (message.stop_reason, [block.text for block in message.content]) == ("end_turn", ['look({"city": Oslo})'])


async def test_a_file_that_a_tool_read_is_noted_but_the_users_own_is_refused(cluster):
    model, sdk = await AgentModel().start(cluster), anthropic_sdk(cluster)
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}
    text = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Snow"}, "title": "Oslo"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [pdf, text]}
    await sdk.messages.create(model="fake", max_tokens=1, messages=[{"role": "user", "content": [result, pdf]}])
    note = "[The tool returned a file, which this model cannot see.]"
    assert model.prompts == [f"<s>tool\n{note}\nOslo\nSnow</s><s>user\n{note}</s><s>assistant\n"]
    with pytest.raises(anthropic.BadRequestError, match=r"content\[1\].type: .*document.* is not supported"):
        await sdk.messages.create(model="fake", max_tokens=1, messages=[{"role": "user", "content": [text, pdf]}])


async def test_a_document_of_text_blocks_is_read_but_not_cited(cluster):
    model, sdk = await AgentModel().start(cluster), anthropic_sdk(cluster)
    snow, image = {"type": "text", "text": "Snow"}, {"type": "image", "source": {"type": "url", "url": "data:,"}}

    async def send(*parts, **fields):
        document = {"type": "document", "source": {"type": "content", "content": parts}, **fields}
        await sdk.messages.create(model="fake", max_tokens=1, messages=[{"role": "user", "content": [document]}])

    await send(snow, snow, citations={"enabled": False})
    assert model.prompts == ["<s>user\nSnow\nSnow</s><s>assistant\n"]
    with pytest.raises(anthropic.BadRequestError, match=r"content\[0\].citations: not supported"):
        await send(snow, citations={"enabled": True})
    with pytest.raises(anthropic.BadRequestError, match="images are not supported by this model"):
        await send(snow, image)
    document = {"type": "document", "source": {"type": "content", "content": [0] * MAX_CHAT_PARTS}}
    body = {"max_tokens": 1, "messages": [{"role": "user", "content": [document]}]}
    assert "content blocks" in (await cluster.post("/v1/messages", body))[1]["error"]["message"]


async def test_the_key_is_sent_in_either_header(cluster):
    key = "alice-key-0123456789"
    await AgentModel("Yes").start(cluster, router={"accounts": parse_keys(f"{key} alice")})
    for credentials in (
        {"api_key": key},
        {"auth_token": key},
        {"auth_token": key, "default_headers": {"x-api-key": "-"}},
    ):
        message = await create(anthropic_sdk(cluster, **credentials), False)
        assert (message.content[0].text, len(message._request_id)) == ("Yes", 24)
        models = anthropic_sdk(cluster, **credentials).models
        assert [each async for each in models.list()] == [await models.retrieve("fake")]
    with pytest.raises(anthropic.AuthenticationError) as caught:
        await create(anthropic_sdk(cluster, api_key="wrong"), False)
    assert caught.value.body["error"] == {"type": "authentication_error", "message": "the API key is not valid"}
    for path, headers in (
        ("/v1/messages/count_tokens", []),
        ("/v1/messages", [("x-api-key", "wrong"), ("x-api-key", key)]),
        ("/v1/responses", [("x-api-key", key)]),
    ):
        status, reply = await cluster.post(path, {}, headers=headers)
        assert (status, reply["error"]["message"][:16]) == (401, "send one API key")


async def test_errors_have_anthropics_shape(cluster):
    await AgentModel().start(cluster, router={"max_message_mib": 1})
    body = {"messages": [ASK], "max_tokens": 1}
    for path, changes, status, kind in (
        ("/v1/messages", {"model": "claude"}, 404, "not_found_error"),
        ("/v1/messages/batches", {}, 404, "not_found_error"),
        ("/v1/messages", {"top_p": 2}, 400, "invalid_request_error"),
        ("/v1/messages", {"system": "a" * (1 << 20)}, 413, "request_too_large"),
    ):
        found, reply = await cluster.post(path, body | changes)
        assert (found, reply["type"], reply["error"]["type"]) == (status, "error", kind)
    cluster.router.dispatcher.draining.set()
    assert (await cluster.post("/v1/messages", body))[1]["error"]["type"] == "overloaded_error"
