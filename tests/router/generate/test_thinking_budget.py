"""A thinking budget closes the model's reasoning, with the same tokens on every path."""

import asyncio

import pytest

from tests.router.api.agent_clients import anthropic_sdk, openai_sdk
from tests.support import vocabularies
from tests.support.chat_models import TEMPLATES, ChatModel, format_calls
from tests.support.cluster import collect, joined, read_metrics, until
from trunkline import TrunklineError
from trunkline_worker.service import messages

pytestmark = pytest.mark.usefixtures("fast_workers")

ASK = [{"role": "user", "content": "Go"}]
THOUGHT = "abcdefghijklmnopqrstuvwxyz"
FINAL = "<|start|>assistant<|channel|>final<|message|>"


class Thinker(ChatModel):
    """Writes `start`, `thought` and `end`. Whenever `end` comes, it goes on with `answer`."""

    def __init__(self, tool_format="hermes", start="<think>", end="</think>", template=None):
        super().__init__(tool_format, template)
        self.start_marker, self.end, self.thought, self.answer = start, end, THOUGHT, "Yes"

    def __call__(self, context, sequence):
        output, end = context[sequence.num_prompt_tokens :], self.encode(self.end)
        ends = [at + len(end) for at in range(len(output)) if output[at : at + len(end)] == end]
        text = self.answer if ends else self.start_marker + self.thought + self.end
        rest = self.encode(text)[len(output) - (ends[0] if ends else 0) :]
        return rest[0] if rest else vocabularies.EOS

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids


async def answer(cluster, budget, **options):
    (choice,) = (await cluster.client.generate(ASK, thinking_token_budget=budget, **options)).choices
    return choice.reasoning, choice.text


async def num_reached(cluster):
    return (await read_metrics(cluster.router.endpoint.http_address))["trunkline_thinking_budget_reached_total"]


def masked_steps(worker):
    return sum(plan.has_grammar for plan in worker.runner.plans)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"start": "", "template": TEMPLATES["hermes"] + "<think>"},
        {"tool_format": "jamba", "template": TEMPLATES["jamba"] + "{# <think> #}"},
        {"tool_format": "gemma4", "start": "<|channel>thought", "end": "<channel|>"},
        {"tool_format": "openai", "start": "<|channel|>analysis<|message|>", "end": "<|end|>" + FINAL},
    ],
    ids=["tokens", "opened by the prompt", "plain text", "gemma", "harmony"],
)
async def test_reasoning_is_cut_at_the_budget_and_the_answer_follows(cluster, options):
    await Thinker(**options).start(cluster)
    for budget in (100, 5, 0):
        await answer(cluster, budget)
    assert await num_reached(cluster) == 2
    for budget in (0, 1, 5, 25, 26, 27, 28, 33, 100):
        assert await answer(cluster, budget) == (THOUGHT[:budget], "Yes"), budget
        assert await answer(cluster, budget, regex="Yet") == (THOUGHT[:budget], "Yet"), budget


async def test_harmony_may_call_a_tool_but_not_reason_again(cluster):
    model = await Thinker("openai", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant").start(cluster)
    model.answer, tools = format_calls("openai", ("look", {})), [{"name": "look"}]
    (choice,) = (await cluster.client.generate(ASK, thinking_token_budget=2, tools=tools)).choices
    assert (choice.reasoning, [call.name for call in choice.tool_calls]) == ("ab", ["look"])
    model.answer = "<|channel|>analysis<|message|>More"
    assert (await answer(cluster, 2))[0] == "ab"


async def test_a_character_is_finished_first(cluster):
    model = await Thinker().start(cluster)
    model.thought = "雪🙂雪"
    for options in ({}, {"regex": "Yes"}):
        assert await answer(cluster, 4, **options) == ("雪🙂", "Yes")


async def test_an_answer_without_reasoning_is_left_alone(cluster):
    model = await Thinker(start="").start(cluster)
    model.thought = "Write <think> first, and then "
    assert await answer(cluster, 2) == ("", "Write <think> first, and then </think>Yes")
    assert await num_reached(cluster) == 0


async def test_reasoning_that_the_client_began_is_cut_too(cluster):
    await Thinker(start="").start(cluster)
    sdk, extra = openai_sdk(cluster), {"thinking_token_budget": 3}
    cut, whole = "abc</think>Yes", f"{THOUGHT}</think>Yes"
    prompts = {f"<think>{'Well, ' * 9}": cut, "<think>Well</think>So": whole, "Is <think> a tag?</s>": whole}
    for prompt, expected in prompts.items():
        reply = await sdk.completions.create(model="fake", prompt=prompt, max_tokens=50, extra_body=extra)
        assert reply.choices[0].text == expected
    begun, thinking = {"role": "assistant", "content": "<think>Well,"}, {"type": "enabled", "budget_tokens": 3}
    create = anthropic_sdk(cluster).messages.create
    message = await create(model="fake", messages=[*ASK, begun], max_tokens=50, thinking=thinking)
    assert message.content[0].text == cut


async def test_only_the_steps_that_close_the_reasoning_wait_for_a_mask(cluster):
    model = await Thinker().start(cluster)
    model.answer = THOUGHT
    assert (await answer(cluster, 100), masked_steps(cluster.worker)) == ((THOUGHT, THOUGHT), 0)
    assert (await answer(cluster, 9), masked_steps(cluster.worker)) == ((THOUGHT[:9], THOUGHT), 2)


@pytest.mark.parametrize("tool_format", ["hermes", "mistral"])
async def test_a_budget_that_cannot_bind_runs_on_a_worker_that_knows_none(cluster, monkeypatch, tool_format):
    monkeypatch.setattr(messages, "ADDED_PARAMETERS", ())
    await Thinker(tool_format).start(cluster)
    await answer(cluster, -1)
    await answer(cluster, 49, max_tokens=50)
    sdk, thinking = anthropic_sdk(cluster), {"type": "enabled", "budget_tokens": 49}
    await sdk.messages.create(model="fake", messages=ASK, max_tokens=50, thinking=thinking)
    off = {"messages": ASK, "thinking_token_budget": 0, "enable_thinking": False}
    assert (await cluster.post("/v1/chat/completions", off))[0] == 200
    if tool_format == "mistral":  # It has no reasoning.
        await answer(cluster, 0)
    else:
        with pytest.raises(TrunklineError, match="supports thinking_token_budget; upgrade"):
            await answer(cluster, 0)


async def test_every_api_obeys_it(cluster):
    model = await Thinker().start(cluster)
    sdk, extra = openai_sdk(cluster), {"thinking_token_budget": 3}
    thinking = {"type": "enabled", "budget_tokens": 3}
    message = await anthropic_sdk(cluster).messages.create(model="fake", messages=ASK, max_tokens=50, thinking=thinking)
    assert (message.content[0].thinking, message.content[1].text) == ("abc", "Yes")
    for fields in (extra, {"reasoning": {"max_tokens": 3}}):
        response = await sdk.responses.create(model="fake", input="Go", extra_body=fields)
        assert (response.output[0].content[0].text, response.output_text) == ("abc", "Yes")
        reply = await sdk.chat.completions.create(model="fake", messages=ASK, extra_body=fields)
        assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("abc", "Yes")
    _, chat = await cluster.post("/v1/chat/completions", {"messages": ASK, "n": 2, "return_token_ids": True, **extra})
    assert [each["token_ids"][:-1] for each in chat["choices"]] == [model.encode("<think>abc</think>Yes")] * 2
    _, text = await cluster.post("/v1/completions", {"prompt": "Go", **extra})
    assert text["choices"][0]["text"] == "<think>abc</think>Yes"


@pytest.mark.parametrize("steps", [10, 15, 25], ids=["before", "inside", "after the end marker"])
async def test_failover_gives_the_same_tokens(cluster, steps):
    model = Thinker("jamba", template=TEMPLATES["jamba"] + "{# <think> #}")
    model.answer = THOUGHT
    await model.start(cluster)
    runner = cluster.worker.runner
    runner.close_at = steps
    call = asyncio.create_task(collect(cluster.client.stream(ASK, thinking_token_budget=4)))
    await until(lambda: runner.num_steps == steps)
    await cluster.stop_worker(cluster.worker)
    cluster.router.add_worker((await cluster.add_worker(model, **model.options)).endpoint.grpc_address)
    assert joined(await call)[:-1] == model.encode(f"<think>abcd</think>{THOUGHT}")
