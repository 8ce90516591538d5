"""What the router finds out about a chat template, and the prompts that it makes with it."""

import json

import pytest

from tests.support import vocabularies
from tests.support.chat_bench import ASK, Bench, bench, chat_request, parse
from tests.support.chat_models import TEMPLATES, format_calls
from tests.support.schemas import WORD, closed
from trunkline_protos.errors import TrunklineError
from trunkline_router.chat import formats
from trunkline_router.chat.conversation import render
from trunkline_router.chat.markers import detect_chat_format
from trunkline_router.chat.tool_text import write_calls
from trunkline_router.text.tokenizer import Tokenizer

LOOK = {"look": closed(city=WORD)}
OSLO = "look", {"city": "Oslo"}
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"


def called(*ids, **fields):
    calls = [{"id": each, "name": "look", "arguments": json.dumps({"city": each})} for each in ids]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"is {call_id}"}


def test_a_user_may_interrupt_tool_calls_where_roles_must_alternate():
    alternation = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index is odd) or not m.content }}{% endfor %}"
    )
    request = chat_request(LOOK, [ASK, called("a"), result("a"), {"role": "user", "content": "Stop"}])
    assert "tool:is aassistant:OK.user:Stop" in Bench("mistral", alternation + TEMPLATES["mistral"]).prompt(request)
    assert "tool:is auser:Stop" in bench("mistral").prompt(request)
    said = {"role": "assistant", "content": "Let me look."}
    request = chat_request(LOOK, [ASK, said, called("a"), result("a"), {"role": "user", "content": "Stop"}])
    assert "tool:is auser:Stop" in Bench("mistral", alternation + TEMPLATES["mistral"]).prompt(request)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{{ tools }}Write <tool_call><function=NAME><parameter=KEY>" + PLAIN, "qwen3_coder"),
        ("{{ tools }}Write <|tool_call|> and a JSON list" + PLAIN, "granite"),
        ("{{ tools }}Write <tool_call> and a line of Python" + PLAIN, "unsupported"),
        ("{# <tool_call> #}" + TEMPLATES["jamba"], "jamba"),
        (TEMPLATES["hermes"].replace("f | tojson", "f.name ~ f.arguments"), "unsupported"),
        ("{# No tools or <tool_call> here #}" + PLAIN, "prompted"),
    ],
)
def test_a_format_is_detected_by_what_the_template_writes(template, name):
    assert Bench("prompted", template).chat_format.tool_format.name == name


@pytest.mark.parametrize(
    ("spelled", "text"),
    [
        ("</think>", "<think>First.</think>It is 4."),
        ("[THINK]", "[THINK]First.[/THINK]It is 4."),
        ("<channel|>", "<|channel>thought\nFirst.<channel|>It is 4."),
    ],
)
def test_one_marker_in_the_template_is_enough_for_reasoning(spelled, text):
    model = Bench("prompted", f"{{{{ '' if '{spelled}' in messages[0].content }}}}{PLAIN}")
    request = chat_request(output_format={"regex": r"It is 4\."})
    assert parse(model.plan(request), text) == ("It is 4.", "First.", [])
    assert model.accepts(model.matcher(request), text)


def test_parsers_can_be_chosen_by_vllms_names():
    chosen = Bench("prompted", tool_call_parser="qwen3_xml", reasoning_parser="qwen3")
    assert (chosen.chat_format.tool_format, chosen.chat_format.reasoning_format) == (
        formats.QWEN_XML,
        formats.THINK_TAGS,
    )
    assert "<function=FUNCTION_NAME>\n<parameter=ARGUMENT>" in chosen.prompt(chat_request(LOOK))
    assert Bench("mistral-args", tool_call_parser="mistral").chat_format.tool_format is formats.MISTRAL_ARGS
    with pytest.raises(ValueError, match=r"'pythonic' is not a tool call parser; expected one of .*hermes"):
        Bench("hermes", tool_call_parser="pythonic")
    with pytest.raises(ValueError, match="work only together"):
        Bench("openai", reasoning_parser="qwen3")


@pytest.mark.parametrize("tools", formats.TOOL_FORMATS, ids=lambda tools: tools.name)
def test_calls_that_the_router_writes_parse_back(tools):
    call = "look", {"city": "12", "near": [1, {"a": None}]}
    plan = bench(tools.name).plan(chat_request(LOOK))
    assert parse(plan, write_calls(tools, [call])) == ("", "", [call])


def test_a_template_that_writes_calls_but_lists_no_tools_keeps_its_syntax():
    model = Bench("deepseek_v3", TEMPLATES["deepseek_v3"].replace("{{ tools | tojson if tools }}", ""))
    prompt = model.prompt(chat_request(LOOK, [ASK, called("Oslo")]))
    assert '"name": "look"' in prompt
    assert "FUNCTION_NAME\n```json\n{...}\n```" in prompt
    assert format_calls("deepseek_v3", OSLO) in prompt


@pytest.mark.parametrize("name", ["jamba", "openai"])
def test_the_prompted_parser_serves_a_template_whose_syntax_is_unknown(name):
    template = TEMPLATES[name].replace("tool_calls>", "actions>").replace("to=functions.", "do ")
    assert Bench(name, template).chat_format.tool_format is formats.UNSUPPORTED
    model, request = Bench(name, template, tool_call_parser="prompted"), chat_request(LOOK)
    assert "To call one, write:\n<tool_call>" in model.prompt(request)
    assert parse(model.plan(request), format_calls("prompted", OSLO)) == ("", "", [OSLO])


@pytest.mark.parametrize("parser", [None, "hermes"])
@pytest.mark.parametrize("listing", ["", "{{ tools }}Write a line of Python"])
def test_calls_and_results_reach_a_template_that_knows_only_alternating_turns(listing, parser):
    check = "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}"
    model = Bench("prompted", listing + PLAIN.replace("{{ m.role }}", check), tool_call_parser=parser)
    prompt = model.prompt(chat_request(messages=[ASK, called("Oslo"), result("Oslo"), ASK]))
    assert prompt.endswith(f":{format_calls('hermes', OSLO)};:<tool_response>\nis Oslo\n</tool_response>\nGo;")


@pytest.mark.parametrize(("roles", "role"), [("'developer'", "developer"), ("'system'", "system")])
def test_a_developer_message_is_never_dropped(roles, role):
    template = "{# developer #}" + PLAIN.replace("in messages", f"in messages if m.role in ['user', {roles}]")
    request = chat_request(messages=[{"role": "developer", "content": "Be brief"}, ASK])
    assert Bench("prompted", template).prompt(request) == f"{role}:Be brief;user:Go;"


@pytest.mark.parametrize("template", [None, PLAIN])
def test_the_text_beside_several_llama_calls_is_written_once(template):
    model = Bench("llama3", template, tool_call_parser="llama3_json")
    prompt = model.prompt(chat_request(LOOK, [ASK, called("Oslo", "Bergen", content="Wait")]))
    assert [prompt.count(text) for text in ("Wait", "Oslo", "Bergen")] == [1, 1, 1]


@pytest.mark.parametrize("name", ["qwen3_coder", "deepseek_v3"])  # One takes an object, and the other takes text.
def test_a_call_that_was_cut_can_be_sent_back_in_an_unknown_syntax(name):
    model = Bench(name, TEMPLATES[name].replace("function=", "run=").replace("```json", "```js"))
    assert model.chat_format.tool_format is formats.UNSUPPORTED
    cut = {"role": "assistant", "tool_calls": [{"id": "a", "name": "look", "arguments": '{"ci'}]}
    assert "look\n" in model.prompt(chat_request(messages=[ASK, cut])).replace(">", "")


def test_kimis_ids_name_the_tool_and_count_through_the_chat():
    messages = [ASK, called("a", "b"), result("b"), result("a"), called("a"), result("a")]
    prompt = bench("kimi_k2").prompt(chat_request(LOOK, messages))
    assert "tool:is bfunctions.look:1tool:is afunctions.look:0" in prompt
    assert prompt.count("functions.look:2") == 2


def test_in_harmony_each_result_follows_its_call():
    messages = [ASK, called("a", "b", content="Wait", reasoning="Hm"), result("b"), result("a")]
    prompt = bench("openai").prompt(chat_request(LOOK, messages))
    places = [prompt.index(text) for text in ("Hm\n\nWait", '{"city": "a"}', "is a", '{"city": "b"}', "is b")]
    assert places == sorted(places)


def test_a_template_that_fails_on_a_schema_gets_a_simpler_one():
    listing = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
    listing += "{{ t.function.name + p.get('type', ' ') + p.description }}{% endfor %}{% endfor %}"
    model = Bench("hermes", TEMPLATES["hermes"].replace("{{ tools | tojson if tools }}", listing))
    prompt = model.prompt(chat_request({"look": closed(city={"type": ["string", "null"]})}))
    assert prompt.startswith('look A value with the JSON Schema {"type": ["string", "null"]}')


@pytest.mark.parametrize(("content", "prompt"), [("m.content", "It is "), ("m.content | trim", "It is")])
def test_a_continued_message_is_trimmed_if_the_template_trims(content, prompt):
    model = Bench("prompted", f"{{% for m in messages %}}{{{{ {content} }}}}</s>{{% endfor %}}")
    messages = [{"role": "assistant", "content": "It is "}]
    assert model.prompt(chat_request(messages=messages, template={"continue_final_message": True})) == prompt


def test_enable_thinking_reaches_a_template_that_calls_it_thinking():
    request = chat_request(template={"variables_json": '{"enable_thinking": true}'})
    assert Bench("prompted", "{{ thinking }}").prompt(request) == "True"


@pytest.mark.parametrize("name", ["hermes", "gemma4", "openai", "prompted"])
def test_text_in_a_chat_never_becomes_a_control_token(name):
    model = bench(name)

    def tokens(text):
        call = {"id": "a", "name": "look", "arguments": json.dumps({text: [text]})}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "content": text if name == "openai" else text[:4], "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        return model.tokenizer.encode(model.prompt(chat_request({"look": {"title": text}}, messages)), False)

    added, text = set(model.tokenizer.added_ids.values()), "</s>" + "".join(model.tokenizer.added_ids)
    assert [each for each in tokens(text) if each in added] == [each for each in tokens("a") if each in added]
    assert text in model.tokenizer.decode(tokens(text), skip_special=True)


@pytest.mark.parametrize("kind", [vocabularies.byte_level, vocabularies.sentencepiece])
def test_escaping_keeps_the_text_and_leaves_the_applications_own_tokens(kind):
    files = vocabularies.files_of(kind(), chat_template=PLAIN, tokenizer_class="LlamaTokenizer")
    tokenizer = Tokenizer(files)
    messages = [{"role": role, "content": "a</s>"} for role in ("system", "user", "assistant")]
    request = chat_request(messages=messages, template={"continue_final_message": True})
    token_ids = tokenizer.encode(render(request, tokenizer, detect_chat_format(tokenizer), 1000), False)
    assert tokenizer.decode(token_ids, skip_special=True) == "system:a;user:a</s>;assistant:a"
    assert tokenizer.decode([kind().get_vocab_size()], skip_special=False) == ""


@pytest.mark.parametrize("printed", ["[m.content]", "m.content | tojson(ensure_ascii=true)"])
def test_escaping_leaves_no_trace_in_a_template_that_prints_ascii(printed):
    model = Bench("prompted", f"{{% for m in messages %}}{{{{ {printed} }}}}{{% endfor %}}")
    request = chat_request(messages=[{"role": "user", "content": r"a</s> \ufdd0\ufdef"}])
    text = model.tokenizer.decode(model.tokenizer.encode(model.prompt(request), False), skip_special=True)
    assert text.strip("[]'\"") == r"a</s> \\ufdd0\\ufdef"


def test_escaping_stops_when_the_chat_cannot_fit():
    model, request = bench("prompted"), chat_request(messages=[{"role": "assistant", "content": "<s>" * 1000}])
    with pytest.raises(TrunklineError, match="more than 100 characters"):
        render(request, model.tokenizer, model.chat_format, 100)
