"""Validation of generation requests, and the shape of their responses."""

import asyncio
import math

import grpc
import pytest

from tests.support import vocabularies
from tests.support.cluster import collect, joined, read_metrics
from tests.support.engines import random_tokens
from tests.support.fakes import scripted
from trunkline import TrunklineError
from trunkline_protos import errors
from trunkline_protos.v1.inference_pb2 import GenerateRequest
from trunkline_protos.wire import MAX_REQUEST_BYTES

Code = grpc.StatusCode

BAD_REQUESTS = [
    ({}, "prompt"),
    ({"prompt": "a", "token_ids": [3]}, "prompt"),
    ({"token_ids": [3, 320]}, "token_ids"),
    ({"prompt": "a" * 100_000}, "prompt"),
    ({"messages": [{"content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}] * 10_001}, "messages"),
    *(
        ({"prompt": "a", "sampling": {name: value}}, f"sampling.{name}")
        for name, values in {
            "temperature": [-0.1, math.nan, math.inf],
            "top_k": [-2],
            "top_p": [1.1, -0.1],
            "min_p": [2],
            "repetition_penalty": [0],
            "frequency_penalty": [2.5],
            "presence_penalty": [-2.5],
            "logit_bias": [{320: 1}, {3: 101}, {3: math.nan}],
            "n": [0, 129],
            "logprobs": [21],
            "prompt_logprobs": [21],
            "max_tokens": [2**32 - 1],
            "stop": [[""], ["a"] * 33, ["a" * 257]],
            "stop_token_ids": [[320], [3] * 1025],
        }.items()
        for value in values
    ),
]


async def test_a_bad_request_names_its_field_and_fails_alone(cluster):
    client, stub = await cluster.start(step_seconds=0.002), cluster.stub()
    neighbour = asyncio.create_task(client.generate("a", max_tokens=200, seed=1))
    for fields, field in BAD_REQUESTS:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await stub.Generate(GenerateRequest(**fields))
        error = errors.from_call(caught.value)
        assert (error.code, error.field) == (Code.INVALID_ARGUMENT, field)
        assert error.message.startswith(field)
    assert (await neighbour).choices == (await client.generate("a", max_tokens=200, seed=1)).choices


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        (b"Hi", {}, "prompt"),
        ({"role": "user", "content": "Hi"}, {}, "prompt"),
        ([-1], {}, "token_ids"),
        ("Hi", {"max_tokens": -1}, "max_tokens"),
        ("Hi", {"temprature": 1}, "temprature"),
        ("Hi", {"pool": "fast"}, "pool"),
        ("Hi", {"tenant": "é"}, "tenant"),
        ("Hi", {"tenant": "t" * 129}, "x-tenant-id"),
    ],
)
async def test_mistakes_in_the_python_client_name_their_field(cluster, prompt, options, field):
    client = await cluster.start()
    with pytest.raises(TrunklineError, match=f"INVALID_ARGUMENT: {field}: "):
        await client.generate(prompt, **options)


async def test_a_field_from_a_newer_client_is_not_dropped_silently(cluster):
    await cluster.start()
    request = GenerateRequest(prompt="a")
    request.sampling.MergeFromString(b"\xf8\x07\x01")
    with pytest.raises(grpc.aio.AioRpcError, match="field number 127 is unknown"):
        await cluster.stub().Generate(request)


@pytest.mark.parametrize("length", [0, 63, 64, 65])
@pytest.mark.parametrize("max_tokens", [None, 1, 2])
async def test_the_workers_limit_is_advertised_and_enforced(cluster, length, max_tokens):
    client = await cluster.start(max_model_len=64, num_pages=4)
    assert (await client.list_models())[0].max_model_len == 64
    answer = client.generate(random_tokens(length), max_tokens=max_tokens)
    if length == 63 and max_tokens != 2:
        assert (await answer).usage.completion_tokens == 1
    else:
        with pytest.raises(
            TrunklineError, match=f"INVALID_ARGUMENT.*{length} prompt.* 64" if length else "INVALID_ARG"
        ):
            await answer


async def test_no_limit_means_the_space_left(cluster):
    client = await cluster.start(max_model_len=64)
    assert (await client.generate([3] * 10)).usage.completion_tokens == 54


async def test_choices_differ_share_their_prompt_and_repeat_with_a_seed(cluster):
    client, prompt = await cluster.start(), random_tokens(65)
    before = cluster.worker.runner.num_computed
    whole = await client.generate(prompt, n=3, max_tokens=5, seed=0)
    assert cluster.worker.runner.num_computed - before == 64 + 3 * 5
    assert (whole.usage.prompt_tokens, whole.usage.cached_tokens, whole.usage.completion_tokens) == (65, 0, 15)
    assert len({tuple(choice.token_ids) for choice in whole.choices}) == 3
    deltas = await collect(client.stream(prompt, n=3, max_tokens=5, seed=0))
    assert [joined(deltas, index=index) for index in range(3)] == [choice.token_ids for choice in whole.choices]
    assert [delta.usage.cached_tokens for delta in deltas if delta.HasField("usage")] == [64]
    unseeded = [(await client.generate(prompt, max_tokens=5)).choices for _ in range(2)]
    assert unseeded[0] != unseeded[1]
    assert 0 < whole.timings.queue_seconds < whole.timings.first_token_seconds <= whole.timings.total_seconds


async def test_more_choices_than_a_batch_holds(cluster):
    client = await cluster.start(max_num_seqs=2, router={"max_queued_tokens": 0})
    assert len((await client.generate("a", n=9, max_tokens=3)).choices) == 9


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_prompt_logprobs_have_an_entry_for_every_token(cluster, max_tokens):
    client, prompt = await cluster.start(budget=9), random_tokens(40)
    for _ in range(2):
        deltas = await collect(client.stream(prompt, prompt_logprobs=0, max_tokens=max_tokens, n=2))
        entries = [entry for delta in deltas for entry in delta.prompt_logprobs]
        assert [entry.token_id for entry in entries] == prompt
        assert [entry.logprob if entry.HasField("logprob") else None for entry in entries] == [
            None,
            *range(-1, -40, -1),
        ]
        assert (deltas[-1].usage.cached_tokens, deltas[-1].usage.completion_tokens) == (0, 2 * max_tokens)


async def test_nan_logits_are_an_error_and_a_count_and_never_a_token(cluster):
    client = await cluster.start(lambda context, a: scripted(5, None)(context, a) if context[0] == 9 else 6)
    bad, good = await asyncio.gather(
        *(client.generate([first], max_tokens=4) for first in (9, 8)), return_exceptions=True
    )
    assert (bad.code, good.choices[0].token_ids) == (Code.INTERNAL, [6] * 4)
    assert "NaN" in bad.message
    assert (await read_metrics(cluster.worker.endpoint.http_address))["trunkline_invalid_logits_total"] == 1


async def test_requests_are_routed_by_model(cluster):
    await cluster.add_worker(scripted(5), name="five")
    await cluster.add_worker(scripted(6), name="six")
    client = (await cluster.add_router()).client
    assert [model.name for model in await client.list_models()] == ["five", "six"]
    assert (await client.generate("a", model="six", max_tokens=1)).choices[0].token_ids == [6]
    for name, code in (("", "INVALID_ARGUMENT"), ("seven\n" + "雨" * 9000, "NOT_FOUND")):
        with pytest.raises(TrunklineError, match=f"{code}.* five, six"):
            await client.generate("a", model=name)


async def test_an_oversized_message_is_named_and_has_no_retry_delay(cluster):
    client = await cluster.start()
    with pytest.raises(TrunklineError, match=f"RESOURCE_EXHAUSTED.*larger than max.*{MAX_REQUEST_BYTES}") as caught:
        await client.generate("a" * MAX_REQUEST_BYTES)
    assert caught.value.retry_delay is None


async def test_a_reply_may_be_larger_than_grpcs_default_limit(cluster):
    tokenizer = vocabularies.byte_level(["x" * 250])
    client = await cluster.start(scripted(tokenizer.get_vocab_size() - 1), tokenizer=tokenizer)
    assert (await client.generate("a", n=16, max_tokens=620, logprobs=0)).ByteSize() > 5_000_000


async def test_a_request_may_ask_for_its_lengths_to_be_capped_at_the_context(cluster):
    (model,) = await (await cluster.start()).list_models()

    async def generate(room, **sampling):
        prompt, sampling = [3] * (model.max_model_len - room), {"ignore_eos": True, **sampling}
        request = GenerateRequest(token_ids=prompt, sampling=sampling, cap_max_tokens=True)
        try:
            return len((await cluster.stub().Generate(request)).choices[0].token_ids)
        except grpc.aio.AioRpcError as error:
            return errors.from_call(error).field

    assert await generate(5, max_tokens=2**32 - 1, min_tokens=9) == await generate(5, min_tokens=9) == 5
    assert [await generate(5, max_tokens=count) for count in (0, 4, 5, 6)] == [0, 4, 5, 5]
    assert await generate(5, max_tokens=8, min_tokens=9) == "sampling.min_tokens"
    assert await generate(0, max_tokens=8) == await generate(-1, max_tokens=8) == "token_ids"
