"""Tool calls and reasoning through both fronts, in every format."""

import asyncio
import json

import grpc
import jsonschema
import openai
import pytest

from tests.support import chat_models
from tests.support.chat_models import ChatModel, format_calls
from trunkline import FinishReason, TrunklineError
from trunkline_protos.v1 import inference_pb2 as pb

ASK = [{"role": "user", "content": "Book it"}]
FLOOR = {
    "type": "object",
    "properties": {"floor": {"enum": [12, 13]}},
    "required": ["floor"],
    "additionalProperties": False,
}
FUNCTIONS = [{"name": "book_room", "description": "Books", "parameters": FLOOR}, {"name": "leave"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
BOOK, LEAVE = ("book_room", {"floor": 12}), ("leave", {})


# The oldest formats, and one of each kind that is not JSON. test_round_trips.py has them all, without a cluster.
@pytest.fixture(params=[*chat_models.NAMES, "qwen3_coder", "gemma4"])
async def model(request, cluster):
    return await ChatModel(request.param).start(cluster)


async def ask(sdk, messages=ASK, tools=TOOLS, **options):
    """The reply, which must be the same whether streamed or not."""
    options = {"model": "fake", "messages": messages, "tools": tools, "max_tokens": 300, **options}
    choice = (await sdk.chat.completions.create(**options)).choices[0]
    content, reasoning, calls = "", "", {}
    async for chunk in await sdk.chat.completions.create(**options, stream=True):
        delta = chunk.choices[0].delta
        content, reasoning = content + (delta.content or ""), reasoning + getattr(delta, "reasoning", "")
        for call in delta.tool_calls or ():
            calls.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments
    message = choice.message
    assert (content, reasoning) == (message.content or "", getattr(message, "reasoning", ""))
    assert list(calls.values()) == [[call.function.name, call.function.arguments] for call in message.tool_calls or ()]
    assert chunk.choices[0].finish_reason == choice.finish_reason
    return choice


def calls_of(choice):
    assert choice.finish_reason == "tool_calls"
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


@pytest.mark.parametrize("mode", ["auto", "required"])
async def test_parallel_calls_and_their_return_as_history(cluster, model, mode):
    model.says, sdk = format_calls(model.tool_format, BOOK, LEAVE), cluster.sdk()
    choice = await ask(sdk, tool_choice=mode)
    assert (calls_of(choice), choice.message.content) == ([BOOK, LEAVE], None)
    assert "book_room" in model.prompt
    assert calls_of(await ask(sdk, tool_choice=mode, parallel_tool_calls=False)) == [BOOK]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "booked"} for call in choice.message.tool_calls]
    await ask(sdk, [*ASK, choice.message, *results], max_tokens=1)
    written = {"qwen3_coder": "<parameter=floor>\n12\n", "gemma4": "{floor:12}"}.get(model.tool_format, '{"floor": 12}')
    assert written in model.prompt  # An object, and not a string with escaped quotes.
    assert model.prompt.count("booked") == 2

    reply = await cluster.client.generate(ASK, tools=FUNCTIONS, tool_choice=mode)
    assert [(call.name, json.loads(call.arguments)) for call in reply.choices[0].tool_calls] == [BOOK, LEAVE]
    assert reply.choices[0].finish_reason == FinishReason.FINISH_REASON_TOOL_CALLS
    assert (await cluster.client.list_models())[0].tool_format == model.tool_format


@pytest.mark.usefixtures("fast_workers")
@pytest.mark.parametrize("tool_format", chat_models.NAMES)
async def test_every_cut_ends_with_length_and_can_be_sent_back(cluster, tool_format):
    model = await ChatModel(tool_format).start(cluster, max_num_seqs=128, num_pages=4096)
    model.says, sdk = format_calls(model.tool_format, BOOK), cluster.sdk()

    async def cut_and_send_back(limit):
        choice = await ask(sdk, max_tokens=limit)
        assert choice.finish_reason == "length"
        await sdk.chat.completions.create(
            model="fake", messages=[*ASK, choice.message, *ASK], tools=TOOLS, max_tokens=0
        )

    await asyncio.gather(*map(cut_and_send_back, range(1, len(model.token_ids))))
    assert calls_of(await ask(sdk, max_tokens=len(model.token_ids))) == [BOOK]


async def test_history_as_clients_send_it(cluster, model):
    call = {"id": "x", "type": "function", "function": {"name": "leave", "arguments": ""}}
    turns = [{"content": None, "tool_calls": [call]}, {"content": "a", "tool_calls": []}, {"content": None}]
    await ask(cluster.sdk(), [*ASK, *({"role": "assistant", **turn} for turn in turns), *ASK], max_tokens=1)
    assert '""' not in model.prompt.partition("Book it")[2]
    assert "None" not in model.prompt


async def test_a_grammar_makes_an_unwilling_model_call(cluster, model):
    model.says, sdk = "No, thank you.", cluster.sdk()
    assert (await ask(sdk)).message.content == model.says
    named = {"type": "function", "function": {"name": "book_room"}}
    ((name, arguments),) = calls_of(await ask(sdk, tool_choice=named))
    assert name == "book_room"
    jsonschema.validate(arguments, FLOOR)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert calls_of(await ask(sdk, tool_choice=allowed, parallel_tool_calls=False)) == [LEAVE]


async def test_strict_tools_hold_in_auto_and_leave_text_free(cluster, model):
    sdk, strict = cluster.sdk(), [{"type": "function", "function": {**FUNCTIONS[0], "strict": True}}]
    model.says = format_calls(model.tool_format, ("book_room", {"floor": 10}))
    assert calls_of(await ask(sdk)) == [("book_room", {"floor": 10})]
    assert calls_of(await ask(sdk, tools=strict)) == [BOOK]
    model.says = "No <b>call</b>."
    assert (await ask(sdk, tools=strict)).message.content == model.says


async def test_tools_beside_a_format(cluster, model):
    sdk, options = cluster.sdk(), {"response_format": {"type": "json_object"}}
    model.says = "<|python_tag|>" * (model.tool_format == "llama3") + format_calls(model.tool_format, BOOK)
    assert calls_of(await ask(sdk, **options)) == [BOOK]
    model.says = '{"name": "Bob"}'
    assert (await ask(sdk, **options)).message.content == model.says


async def test_mistral_may_write_its_own_ids_and_a_cut_leaks_no_marker(cluster):
    model, sdk = await ChatModel("mistral").start(cluster), cluster.sdk()
    model.says = '[TOOL_CALLS][{"name": "leave", "arguments": {}, "id": "abcdefgh1"}]'
    reply = await cluster.client.generate(ASK, tools=FUNCTIONS, tool_choice="required")
    assert reply.choices[0].token_ids == model.token_ids
    assert not (await ask(sdk, tool_choice="required", max_tokens=6)).message.content


async def test_none_reads_no_calls(cluster):
    model = await ChatModel("hermes").start(cluster)
    model.says = format_calls("hermes", BOOK)
    choice = await ask(cluster.sdk(), tool_choice="none")
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (model.says, None, "stop")


async def test_reasoning_comes_apart_also_under_a_grammar(cluster):
    model, sdk = await ChatModel("hermes").start(cluster), cluster.sdk()
    model.says = '<think>\nNot {JSON\n</think>\n\n{"floor": 12}'
    schema = {"type": "json_schema", "json_schema": {"name": "floor", "schema": FLOOR}}
    for options in ({}, {"response_format": schema}):
        message = (await ask(sdk, tools=[], **options)).message
        assert (message.reasoning, message.reasoning_content, message.content) == (
            "Not {JSON",
            "Not {JSON",
            '{"floor": 12}',
        )
    await ask(sdk, [*ASK, message, *ASK], reasoning_effort="none", max_tokens=1)
    assert model.prompt.endswith("<think>Not {JSON</think>user:Book itassistant:<think></think>")

    model.says = f"Hm</think>{format_calls('hermes', BOOK)}"
    choice = await ask(sdk, tool_choice="required", extra_body={"chat_template_kwargs": {"open_thought": True}})
    assert (choice.message.reasoning, calls_of(choice)) == ("Hm", [BOOK])
    assert (await cluster.client.generate("raw")).choices[0].text == model.says


async def test_raw_output_is_not_parsed_and_the_prompt_is_returned(cluster):
    model, stub = await ChatModel("hermes").start(cluster), cluster.client._stub
    model.says = f"<think>Hm</think>{format_calls('hermes', BOOK)}"
    request = pb.GenerateRequest(messages=ASK, tools=[{"name": "book_room"}], raw_output=True, return_prompt=True)
    response = await stub.Generate(request)
    (choice,) = response.choices
    assert (choice.text, choice.reasoning, len(choice.tool_calls)) == (model.says, "", 0)
    assert response.prompt == model.prompt == model.tokenizer.decode(response.prompt_token_ids, False)
    request.tool_choice.mode = pb.TOOL_MODE_REQUIRED
    with pytest.raises(grpc.RpcError, match="cannot be combined with raw_output"):
        await stub.Generate(request)


async def test_harmony(cluster):
    model, sdk = await ChatModel("openai").start(cluster), cluster.sdk()
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    model.says = thought + format_calls("openai", BOOK) + "<|end|>more"
    for mode in ("auto", "required"):
        choice = await ask(sdk, tool_choice=mode, reasoning_effort="low")
        assert (choice.message.reasoning, choice.message.content, calls_of(choice)) == ("Hm", None, [BOOK])
    assert "]low<|start|>" in model.prompt

    model.says = thought + '<|channel|>final<|message|>{"floor": 12}'
    for options in ({}, {"response_format": {"type": "json_object"}}):
        message = (await ask(sdk, tools=[], **options)).message
        assert (message.reasoning, message.content) == ("Hm", '{"floor": 12}')
    assert calls_of(await ask(sdk, tools=TOOLS[1:], tool_choice="required")) == [LEAVE]


async def test_a_schema_that_is_not_strict_never_fails_a_request(cluster):
    template = chat_models.TEMPLATES["qwen3_coder"].replace("tools | tojson", "tools[0].function.name")
    model, sdk = await ChatModel("qwen3_coder", template).start(cluster), cluster.sdk()
    model.says = format_calls("qwen3_coder", BOOK)
    chain = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(20_000)} | {"20000": {}}
    for schema in ({"type": "array"}, {"$ref": "#/$defs/0", "$defs": chain}):  # The chain crashes the compiler.
        tools = [{"type": "function", "function": {"name": "book_room", "parameters": schema}}]
        reply = await sdk.chat.completions.create(model="fake", messages=ASK, tools=tools, tool_choice="required")
        assert calls_of(reply.choices[0]) == [BOOK]


async def test_tools_are_refused_if_the_template_has_a_syntax_of_its_own(cluster):
    template = chat_models.TEMPLATES["jamba"].replace("tool_calls>", "actions>")
    model, sdk = await ChatModel("jamba", template).start(cluster), cluster.sdk()
    model.says = "Hi"
    with pytest.raises(openai.BadRequestError, match=r"tool call syntax.*--tool-call-parser prompted") as caught:
        await ask(sdk)
    assert (caught.value.param, (await cluster.client.list_models())[0].tool_format) == ("tools", "unsupported")
    assert (await ask(sdk, tool_choice="none")).message.content == "Hi"


async def test_thinking_options_reach_the_template(cluster):
    model = await ChatModel("prompted", "{{ reasoning_effort }},{{ enable_thinking }}").start(cluster)
    for options, prompt in [
        ({"reasoning_effort": "low"}, "low,True"),
        ({"reasoning_effort": "none"}, "none,False"),
        ({"enable_thinking": False}, ",False"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}, "high,True"),
    ]:
        status, _ = await cluster.post("/v1/chat/completions", {"messages": ASK, "max_tokens": 1, **options})
        assert (status, model.prompt) == (200, prompt)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"tool_choice": "required", "tools": []}, "tool_choice"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"tools": [TOOLS[0], TOOLS[0]]}, "tools[1].function.name"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        (
            {"tools": [TOOLS[1], {"function": {"name": "a", "parameters": {"if": {}}, "strict": True}}]},
            "tools[1].function.parameters",
        ),
    ],
)
async def test_refusals(cluster, options, param):
    await ChatModel("hermes").start(cluster)
    with pytest.raises(openai.BadRequestError) as caught:
        await ask(cluster.sdk(), **options)
    assert caught.value.param == param
    with pytest.raises(TrunklineError, match="tools: this field requires messages"):
        await cluster.client.generate("a", tools=FUNCTIONS)
