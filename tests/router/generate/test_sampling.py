"""A sampling parameter is named in the proto, the router's table, the client and the worker. These must agree."""

import dataclasses

import pytest

from tests.support import vocabularies
from tests.support.fakes import scripted
from tests.support.vocabularies import BOS, EOS
from trunkline import requests
from trunkline_protos.v1.inference_pb2 import SamplingParams
from trunkline_protos.wire import ADDED_PARAMETERS
from trunkline_router.generate.sampling import PARAMETERS, check_sampling
from trunkline_worker.core import step
from trunkline_worker.core.bad_words import BadWords

ROWS = {row.name: row for row in PARAMETERS}
A, B, C = vocabularies.byte_level().encode("abc", add_special_tokens=False).ids
SCRIPT = [A, B, BOS, C, EOS]

# The worker keeps these on its Sequence, and not in its Sampling, because they only decide when a sequence ends.
STOP_CONDITIONS = {"max_tokens", "stop_token_ids"}
# The worker derives these fields of its Sampling. They are not parameters.
DERIVED = {"choice", "suppressed_token_ids", "allowed_mask", "banned"}
# The worker gets these in another form: each one's value, its field of Sampling, and the value there.
CONVERTED = {
    "allowed_token_ids": ([1, 8], "allowed_mask", bytes([2, 1, *[0] * 38])),
    "bad_words": (["ab"], "banned", BadWords.of([[A, B]])),
}
# These change the prompt, which tests/router/api/test_request_fields.py checks.
TRUNCATION = {"truncate_prompt_tokens": 1, "truncation_side": "left"}
# The worker gets this with the grammar, which test_thinking_budget.py checks.
BUDGET = {"thinking_token_budget": 1}
LAST_FIELD_OF_THE_FIRST_RELEASE = 19

# A value other than the default for each parameter that must arrive in the runner's Sampling.
FORWARDED = {
    "temperature": 0.5,
    "top_k": 7,
    "top_p": 0.6,
    "min_p": 0.1,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": -0.4,
    "logit_bias": {5: 1.5},
    "seed": -3,
    "logprobs": 2,
    "prompt_logprobs": 1,
    "prompt_ranks": True,
    "min_tokens": 1,
}
# For each other parameter, a request that sets it and the text of each choice. By default the text is "abc".
OBEYED = {
    "max_tokens": ({"max_tokens": 1}, ["a"]),
    "stop_token_ids": ({"stop_token_ids": [C]}, ["ab"]),
    "n": ({"n": 2}, ["abc", "abc"]),
    "stop": ({"stop": ["b"]}, ["a"]),
    "include_stop": ({"stop": ["b"], "include_stop": True}, ["ab"]),
    "ignore_eos": ({"ignore_eos": True, "max_tokens": 6}, ["abca"]),
    "skip_special_tokens": ({"skip_special_tokens": False}, ["ab<s>c"]),
}


async def over_grpc(cluster, options):
    return [choice.text for choice in (await cluster.client.generate("x", **options)).choices]


async def over_http(cluster, options):
    body = {ROWS[name].http_name: value for name, value in options.items() if ROWS[name].http_name}
    status, reply = await cluster.post("/v1/completions", {"prompt": "x", **body})
    assert status == 200, reply
    return [choice["text"] for choice in reply["choices"]]


def test_the_proto_the_table_the_client_and_the_worker_have_the_same_parameters():
    assert sorted(row.name for row in PARAMETERS) == sorted(SamplingParams.DESCRIPTOR.fields_by_name)
    assert set(requests.Sampling.__annotations__) == set(ROWS)
    in_worker = {field.name for field in dataclasses.fields(step.Sampling)} - DERIVED | STOP_CONDITIONS
    assert in_worker == {row.name for row in PARAMETERS if not row.router_only} - set(CONVERTED)
    added = {field.name for field in SamplingParams.DESCRIPTOR.fields if field.number > LAST_FIELD_OF_THE_FIRST_RELEASE}
    assert set(ADDED_PARAMETERS) == added & (in_worker | set(CONVERTED) | set(BUDGET))


def test_the_cases_in_this_file_give_every_parameter_a_value_other_than_its_default():
    given = FORWARDED | {name: options[name] for name, (options, _) in OBEYED.items()}
    given |= TRUNCATION | BUDGET | {name: value for name, (value, _, _) in CONVERTED.items()}
    assert set(given) == set(ROWS)
    defaults = check_sampling(SamplingParams(), vocabularies.VOCAB_SIZE)
    assert [name for name, value in given.items() if value == getattr(defaults, name)] == []
    assert [name for name, value in FORWARDED.items() if value == getattr(step.Sampling(), name)] == []


@pytest.mark.parametrize("send", [over_grpc, over_http])
async def test_every_parameter_of_the_sampler_reaches_the_runner(cluster, send):
    await cluster.start(scripted(*SCRIPT))
    options = {name: value for name, value in FORWARDED.items() if send is over_grpc or ROWS[name].http_name}
    await send(cluster, options | {name: value for name, (value, _, _) in CONVERTED.items()})
    (sequence,) = [sequence for plan in cluster.worker.runner.plans for sequence in plan.new_sequences]
    expected = options | {"logit_bias": ((5, 1.5),), "suppressed_token_ids": (EOS,)}
    expected |= {field: value for _, field, value in CONVERTED.values()}
    assert sequence.sampling == step.Sampling(**expected)


@pytest.mark.parametrize("send", [over_grpc, over_http])
async def test_every_other_parameter_changes_the_output(cluster, send):
    await cluster.start(scripted(*SCRIPT))
    assert await send(cluster, {}) == ["abc"]
    for name, (options, expected) in OBEYED.items():
        assert await send(cluster, options) == expected, name


async def test_a_value_out_of_range_is_named_as_the_http_client_wrote_it(cluster):
    await cluster.start()
    for row in PARAMETERS:
        if row.http_name and row.range:
            value = {5: row.range[1] + 1} if row.max_items else row.range[1] + 1
            status, reply = await cluster.post("/v1/completions", {"prompt": "x", row.http_name: value})
            assert (status, reply["error"]["param"]) == (400, row.http_name)
