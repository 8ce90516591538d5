"""The request fields of vLLM and SGLang, through a router. The sampler's part is in tests/worker/runtime."""

import asyncio
import json

import grpc
import pytest
from tokenizers import processors

from tests.support import vocabularies
from tests.support.chat_models import ChatModel
from tests.support.cluster import collect, joined, until
from tests.support.fakes import scripted
from tests.support.vocabularies import BOS, EOS
from trunkline import TrunklineError
from trunkline_router.api.other_fields import NO_EFFECT, REFUSALS
from trunkline_router.generate.reply_memory import LOGPROB_BYTES
from trunkline_worker.core.bad_words import BadWords
from trunkline_worker.service import messages

pytestmark = pytest.mark.usefixtures("fast_workers")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": [{"role": "user", "content": "ab"}], "max_tokens": 2}


def ids(text, tokenizer=None):
    return (tokenizer or vocabularies.byte_level()).encode(text, add_special_tokens=False).ids


def last_sequence(worker):
    return [each for plan in worker.runner.plans for each in plan.new_sequences][-1]


async def served(cluster, path, body):
    status, reply = await cluster.post(path, body)
    assert status == 200, reply
    if body.get("stream"):
        return [json.loads(line.removeprefix("data: ")) for line in reply.splitlines()[:-2:2]]
    return reply


async def refusal(cluster, path, body):
    status, reply = await cluster.post(path, body)
    assert status == 400, reply
    return reply["error"]["param"], reply["error"]["message"]


@pytest.mark.parametrize("template", ["<s> $A", "$A", "<s> $A </s>"])
async def test_truncation_with_no_side_is_the_tokenizers_own(cluster, template):
    tokenizer, text = vocabularies.byte_level(), "The quick brown fox. " * 40
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    client = await cluster.start(tokenizer=tokenizer, max_model_len=64)
    for given, max_tokens, kept in ((2, 1, 2), (9, 1, 9), (-1, 4, 60), (-1, None, 63), (-1, 0, 63)):
        reply = await client.generate(text, truncate_prompt_tokens=given, max_tokens=max_tokens)
        tokenizer.enable_truncation(kept, direction="left")
        assert list(last_sequence(cluster.worker).token_ids) == tokenizer.encode(text).ids
        assert reply.usage.prompt_tokens == kept


async def test_truncation_by_side_and_of_every_kind_of_prompt(cluster):
    await cluster.start()
    options = {"truncate_prompt_tokens": 3, "return_token_ids": True, "max_tokens": 0, "echo": True}
    for side, text, first, second in (
        (None, "de", [BOS, *ids("de")], [6, 7, 8]),
        ("left", "cde", ids("cde"), [6, 7, 8]),
        ("right", "ab", [BOS, *ids("ab")], [5, 6, 7]),
    ):
        body = options | {"prompt": ["abcde", [5, 6, 7, 8], "a"], "truncation_side": side}
        choices = (await served(cluster, COMPLETIONS, body))["choices"]
        assert [each["prompt_token_ids"] for each in choices] == [first, second, [BOS, *ids("a")]]
        assert choices[0]["text"] == text
    assert (await served(cluster, CHAT, ASK | options | {"echo": False}))["prompt_token_ids"] == ids("nt:")
    reply = await served(cluster, "/v1/responses", {"input": "a", "max_output_tokens": 16, "truncate_prompt_tokens": 3})
    assert reply["usage"]["input_tokens"] == 3


async def test_a_bad_word_is_banned_after_a_space_only_if_that_has_as_many_tokens(cluster):
    tokenizer = vocabularies.byte_level()
    tokenizer.add_tokens(["cat", " cat"])
    client = await cluster.start(tokenizer=tokenizer)
    await client.generate("x", bad_words=["  cats", "dog"], max_tokens=1)
    expected = [ids(text, tokenizer) for text in ("cats", " cats", "dog")]
    assert last_sequence(cluster.worker).sampling.banned == BadWords.of(expected)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"allowed_token_ids": [320]}, "outside the vocabulary"),
        ({"allowed_token_ids": [3] * 262_145}, "limit of 262144"),
        ({"bad_words": ["a"] * 129}, "limit of 128"),
        ({"bad_words": ["a" * 257]}, "256 characters"),
        ({"bad_words": ["a" * 256] * 9}, "2048 tokens"),
        ({"bad_words": [" "]}, "no tokens"),
        ({"truncate_prompt_tokens": 0}, "no prompt"),
        ({"truncate_prompt_tokens": -2}, "-1"),
        ({"truncation_side": "middle"}, "left or right"),
        ({"prompt_logprobs": 21}, "20"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
async def test_a_bad_value_is_refused_by_name_before_the_model_runs(cluster, fields, problem):
    client, (name,) = await cluster.start(), fields
    param, message = await refusal(cluster, CHAT, ASK | fields)
    assert (param, problem in message) == (name, True)
    with pytest.raises(TrunklineError, match=f"INVALID_ARGUMENT.*{name}.*{problem}"):
        await client.generate("a", **fields)
    assert cluster.worker.runner.num_steps == 0


async def test_empty_values_restrict_nothing(cluster):
    await cluster.start()
    fields = "allowed_token_ids", "bad_words", "truncate_prompt_tokens", "prompt_logprobs"
    for empty in ([], "", {}):
        await served(cluster, CHAT, ASK | dict.fromkeys(fields, empty))
        assert last_sequence(cluster.worker).sampling.allowed_mask == b""


async def test_reasoning_may_be_a_switch_or_an_effort(cluster):
    await cluster.start()
    for reasoning in (True, False, "high", {"effort": "default"}):
        await served(cluster, CHAT, ASK | {"reasoning": reasoning})
    assert "include_reasoning" in (await refusal(cluster, CHAT, ASK | {"reasoning": {"exclude": True}}))[1]
    for fields in ({"reasoning": {"max_tokens": "9"}}, {"reasoning": {"max_tokens": 9}, "thinking_token_budget": 8}):
        assert (await refusal(cluster, CHAT, ASK | fields))[0] == "reasoning.max_tokens"
    for effort in ("", "default"):
        assert (await refusal(cluster, CHAT, ASK | {"reasoning_effort": effort}))[0] == "reasoning_effort"


async def test_an_image_becomes_a_note_only_in_a_tools_result(cluster):
    model, content = await ChatModel("hermes").start(cluster), [{"type": "image_url", "image_url": {"url": "data:,"}}]
    await served(cluster, CHAT, ASK | {"messages": [{"role": "tool", "content": content}]})
    assert "tool:[The tool returned an image, which this model cannot see.]" in model.prompt
    body = {"messages": [{"role": "user", "content": content}]}
    assert (await refusal(cluster, CHAT, body))[0] == "messages[0].content[0]"


async def test_too_many_repeated_logprobs_are_refused_before_the_model_runs(cluster):
    await cluster.start()
    body = {"prompt": [[5] * 250] * 100, "n": 4, "prompt_logprobs": 20, "max_tokens": 1}
    assert "would repeat 2100000 logprobs" in (await refusal(cluster, COMPLETIONS, body))[1]
    assert cluster.worker.runner.num_steps == 0


@pytest.mark.parametrize("fields", [{"guided_regex": "a"}, {"include_reasoning": False}, {"stop_regex": "a"}])
async def test_messages_refuses_chat_fields_that_would_change_the_answer(cluster, fields):
    await cluster.start()
    status, reply = await cluster.post("/v1/messages", ASK | fields)
    assert (status, next(iter(fields)) in reply["error"]["message"]) == (400, True)


async def test_a_request_with_no_token_left_gets_a_400(cluster):
    await cluster.start(scripted(None))  # What the sampler gives for a row with every token masked.
    body = {"prompt": "x", "allowed_token_ids": ids("a")}
    for extra, expected in (({"guided_regex": "b"}, "allowed_token_ids"), ({"bad_words": ["a"]}, "bad_words")):
        param, message = await refusal(cluster, COMPLETIONS, body | extra)
        assert (param, "no token is left" in message) == (expected, True)


@pytest.mark.parametrize("stream", [False, True])
async def test_prompt_logprobs_and_token_ids_are_where_vllm_has_them(cluster, stream):
    await cluster.start()
    options = {"n": 2, "prompt_logprobs": 0, "return_token_ids": True, "stream": stream, "max_tokens": 2}
    a, b = ids("ab")
    expected = [
        None,
        {str(a): {"logprob": -1.0, "rank": 1, "decoded_token": "a"}},
        {str(b): {"logprob": -2.0, "rank": 2, "decoded_token": "b"}},
    ]
    reply = await served(cluster, COMPLETIONS, options | {"prompt": "ab"})
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk["choices"]]
    found = [(each["prompt_token_ids"], each["prompt_logprobs"]) for each in choices if "prompt_logprobs" in each]
    assert found == [([BOS, a, b], expected)] * 2

    reply = await served(cluster, CHAT, ASK | options)
    first, *later = reply if stream else [reply]
    assert first["prompt_token_ids"] == (await served(cluster, "/tokenize", ASK))["tokens"]
    assert [int(*entry) for entry in first["prompt_logprobs"][1:]] == first["prompt_token_ids"][1:]
    assert not any({"prompt_logprobs", "prompt_token_ids"} & chunk.keys() for chunk in later)


@pytest.mark.parametrize(("for_echo", "for_prompt"), [(1, 3), (3, 1)])
async def test_echo_and_prompt_logprobs_each_get_their_own_number_of_alternatives(cluster, for_echo, for_prompt):
    await cluster.start()
    body = {"prompt": [5, 6], "max_tokens": 0, "echo": True, "logprobs": for_echo, "prompt_logprobs": for_prompt}
    (choice,) = (await served(cluster, COMPLETIONS, body | {"return_tokens_as_token_ids": True}))["choices"]
    assert list(choice["logprobs"]["top_logprobs"][1]) == [f"token_id:{token}" for token in (*range(for_echo), 6)]
    ranks = {int(token): entry["rank"] for token, entry in choice["prompt_logprobs"][1].items()}
    assert ranks == {6: 1} | {token: token + 1 for token in range(for_prompt)}


async def test_prompt_logprobs_are_charged_before_a_worker_computes_them(cluster):
    await cluster.start()
    shared, runner = cluster.router.dispatcher.reply_bytes, cluster.worker.runner
    body = {"prompt": [5] * 1024, "prompt_logprobs": 15, "max_tokens": 0}
    assert (await refusal(cluster, COMPLETIONS, body | {"n": 64}))[0] == "prompt_logprobs"
    await until(cluster.is_idle)
    runner.gate.clear()
    call = asyncio.create_task(served(cluster, COMPLETIONS, body))
    await until(lambda: shared.total == 1024 * 16 * LOGPROB_BYTES)
    runner.gate.set()
    assert len((await call)["choices"][0]["prompt_logprobs"]) == 1024
    await until(lambda: shared.total == 0)


@pytest.fixture
def add_old_worker(cluster, monkeypatch):
    async def add():
        with monkeypatch.context() as patch:
            patch.setattr(messages, "ADDED_PARAMETERS", ())
            worker = await cluster.add_worker()
            if cluster.routers:
                cluster.router.add_worker(worker.endpoint.grpc_address)
                await until(lambda: len(cluster.connections()) == len(cluster.workers))
            else:
                await cluster.add_router()
        return worker

    return add


@pytest.mark.parametrize(
    "options", [{"allowed_token_ids": [5]}, {"bad_words": ["a"]}, {"prompt_ranks": True, "prompt_logprobs": 0}]
)
async def test_a_worker_that_would_ignore_a_parameter_never_gets_it(cluster, add_old_worker, options):
    old = await add_old_worker()
    with pytest.raises(TrunklineError, match=f"supports {next(iter(options))}; upgrade") as refused:
        await cluster.client.generate("x", **options)
    assert (refused.value.code, old.runner.num_steps) == (grpc.StatusCode.UNAVAILABLE, 0)
    await cluster.client.generate("xy", max_tokens=1, truncate_prompt_tokens=2, prompt_logprobs=1, bad_words=[])


async def test_failover_passes_over_an_old_worker_and_keeps_the_restrictions(cluster, add_old_worker):
    client = await cluster.start()
    options = {"allowed_token_ids": [5], "bad_words": ["ab"], "truncate_prompt_tokens": 3, "max_tokens": 9, "seed": 1}
    expected = joined(await collect(client.stream("abcde", **options)))
    old, runner = await add_old_worker(), cluster.worker.runner
    runner.close_at = runner.num_steps + 4
    call = asyncio.create_task(collect(client.stream("abcde", **options)))
    await until(lambda: runner.num_steps == runner.close_at)
    sampling = last_sequence(cluster.worker).sampling
    await cluster.stop_worker(cluster.worker)
    await until(cluster.num_waiting)
    new = await cluster.add_worker()
    cluster.router.add_worker(new.endpoint.grpc_address)
    assert joined(await call) == expected
    assert (last_sequence(new).sampling, old.runner.num_steps) == (sampling, 0)


async def test_reasoning_can_be_left_out_or_turned_off(cluster):
    model = await ChatModel("hermes").start(cluster)
    model.says, body = "<think>a</think>b", ASK | {"max_tokens": 20, "include_reasoning": False}
    message = (await served(cluster, CHAT, body))["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "b", "refusal": None}
    assert "reasoning" not in json.dumps(await served(cluster, CHAT, body | {"stream": True}))
    assert (await refusal(cluster, CHAT, body | {"logprobs": True}))[0] == "include_reasoning"
    assert not model.prompt.endswith("</think>")
    for off in ({"enable_thinking": False}, {"reasoning": {"effort": "none"}}, {"reasoning": {"enabled": False}}):
        await served(cluster, CHAT, ASK | off)
        assert model.prompt.endswith("<think></think>")


async def test_sglangs_names(cluster):
    await cluster.start(scripted(*ids("abc"), EOS))
    for fields, expected in (
        ({"regex": "x"}, "x"),
        ({"ebnf": 'root ::= "y"'}, "y"),
        ({"json_schema": '{"const": 7}'}, "7"),
        ({"stop": "b", "no_stop_trim": True}, "ab"),
    ):
        assert (await served(cluster, COMPLETIONS, {"prompt": "a", **fields}))["choices"][0]["text"] == expected
    assert "prompt_token_ids" in await served(cluster, CHAT, ASK | {"return_prompt_token_ids": True})


async def test_every_other_field_is_accepted_in_silence_or_refused_with_advice(cluster, caplog):
    await cluster.start()
    harmless = {key: each.unless[0] if each.unless else [] for each in REFUSALS for key in each.keys.split()}
    await served(cluster, CHAT, ASK | harmless | dict.fromkeys(NO_EFFECT, "a") | {"prompt_logprobs": None})
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    for each in REFUSALS:
        for key in each.keys.split():
            path, body = ("/v1/responses", {"input": "a"}) if each.advice.endswith(CHAT) else (CHAT, ASK)
            param, message = await refusal(cluster, path, body | {key: 7})
            assert (param, message.endswith(each.advice)) == (key, True)


async def test_cache_control_is_accepted_in_silence_in_the_body_and_in_a_part(cluster, caplog):
    await cluster.start()
    hint = {"cache_control": {"type": "ephemeral"}}
    message = {"role": "user", "content": [{"type": "text", "text": "ab"} | hint]}
    await served(cluster, CHAT, ASK | hint | {"messages": [message]})
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


async def test_sglangs_lora_path_is_told_how_to_choose_an_adapter(cluster):
    await cluster.start()
    assert "adapter's name as model" in (await refusal(cluster, CHAT, ASK | {"lora_path": "sql"}))[1]


async def test_a_completion_is_not_answered_without_the_images_of_its_multi_modal_data(cluster):
    await cluster.start()
    body = {"prompt": "<image>a", "multi_modal_data": {"image": "data:;base64,AAAA"}}
    assert (await refusal(cluster, COMPLETIONS, body))[0] == "multi_modal_data"
