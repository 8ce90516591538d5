"""Tests the worker protocol directly, without a router."""

import threading
from types import SimpleNamespace

import grpc
import pytest
from llguidance import LLMatcher

from tests.support import vocabularies
from tests.support.cluster import until
from tests.support.engines import random_tokens
from trunkline_protos.v1 import worker_pb2, worker_pb2_grpc
from trunkline_worker.core.step import Sampling
from trunkline_worker.service import requests
from trunkline_worker.service.structured_output import grammar, mask_threads


async def connect(cluster, worker):
    channel = await cluster.stack.enter_async_context(grpc.aio.insecure_channel(worker.endpoint.grpc_address))
    return worker_pb2_grpc.WorkerServiceStub(channel).Connect()


async def write(call, request_id, **fields):
    fields = {"prompt_token_ids": [3], "choices": [{}], "sampling": {"max_tokens": 1}, **fields}
    await call.write(worker_pb2.RouterMessage(commands=[{"request_id": request_id, "submit": fields}]))


async def submit(call, request_id, **fields):
    """Submit a request and return its first output."""
    await write(call, request_id, **fields)
    while True:
        for output in (await call.read()).step.outputs:
            if output.request_id == request_id:
                return output


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_token_ids": []},
        {"prompt_token_ids": [320]},
        {"choices": []},
        {"choices": [{}, {}]},
        {"choices": [{"token_ids": [3]}]},
        {"choices": [{"token_ids": [320]}], "sampling": {"max_tokens": 5}},
        {"sampling": {"max_tokens": 1, "logit_bias": {320: 1}}},
        {"sampling": {"max_tokens": 1, "allowed_token_ids": [320]}},
        {"bad_words": [{"token_ids": [3, 320]}]},
        {"sampling": {"max_tokens": 2048}},
    ],
)
async def test_what_would_overrun_a_kernel_is_refused_and_the_stream_goes_on(cluster, fields):
    call = await connect(cluster, await cluster.add_worker())
    assert (await submit(call, 1, **fields)).error.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert len((await submit(call, 2)).token_ids) == 1


async def test_each_choice_gets_the_sampling_parameters_and_only_the_first_scores_the_prompt(cluster):
    worker = await cluster.add_worker()
    copied = {"temperature": 0.5, "top_p": 0.9, "repetition_penalty": 1.5, "seed": 7, "min_tokens": 1}
    converted = {"top_k": -1, "logit_bias": {5: 1.5}, "stop_token_ids": [9], "prompt_logprobs": 0}
    sampling = {"max_tokens": 1, **copied, **converted}
    await submit(await connect(cluster, worker), 1, sampling=sampling, choices=[{"index": 0}, {"index": 1}])
    expected = {**copied, "top_k": 0, "logit_bias": ((5, 1.5),), "suppressed_token_ids": (9,), "logprobs": None}
    assert [each.sampling for each in worker.runner.plans[0].new_sequences] == [
        Sampling(choice=0, prompt_logprobs=0, **expected),
        Sampling(choice=1, prompt_logprobs=None, **expected),
    ]


async def test_namespaces_share_no_pages(cluster):
    call, prompt = await connect(cluster, await cluster.add_worker()), random_tokens(40)
    outputs = [await submit(call, i, prompt_token_ids=prompt, cache_namespace=name) for i, name in enumerate("aba", 1)]
    assert [output.cached_tokens for output in outputs] == [0, 0, 32]


async def test_a_worker_takes_one_suspect_at_a_time_from_all_routers(cluster):
    worker = await cluster.add_worker()
    worker.runner.close_at = 2  # The first suspect gets one token, then stays running until the gate opens.
    first, second = await connect(cluster, worker), await connect(cluster, worker)
    assert (await submit(first, 1, suspect=True, sampling={"max_tokens": 2000})).token_ids
    assert (await submit(second, 1, suspect=True)).error.HasField("retry_delay_seconds")
    first.cancel()
    while (await second.read()).step.has_suspect:
        pass
    worker.runner.gate.set()
    assert (await submit(second, 2, suspect=True)).token_ids


async def test_a_suspect_that_gets_through_its_first_tokens_makes_way_for_the_next(cluster):
    worker = await cluster.add_worker()
    worker.runner.close_at = 17
    call = await connect(cluster, worker)
    await submit(call, 1, suspect=True, sampling={"max_tokens": 2000})
    await until(lambda: worker.service.totals.generated_tokens == 16)
    await write(call, 2, suspect=True)
    await until(lambda: worker.service.num_sequences == 2)
    call.cancel()


async def test_a_tenant_cannot_take_all_of_a_workers_memory_for_sequences(cluster, monkeypatch):
    monkeypatch.setattr(requests, "MAX_SEQUENCES", 16)
    monkeypatch.setattr(requests, "TOKENS_PER_SEQUENCE", 10)
    worker = await cluster.add_worker()
    worker.runner.gate.clear()
    call = await connect(cluster, worker)
    await write(call, 1, tenant="a", prompt_token_ids=[3] * 35)
    await write(call, 2, tenant="a", prompt_token_ids=[3] * 35)
    assert (await submit(call, 3, tenant="a")).error.HasField("retry_delay_seconds")
    await write(call, 4, tenant="b")
    await until(lambda: worker.service.num_sequences == 3)
    call.cancel()


async def test_a_busy_worker_takes_one_request_that_is_larger_than_any_share(cluster, monkeypatch):
    monkeypatch.setattr(requests, "MAX_SEQUENCES", 32)
    monkeypatch.setattr(requests, "TOKENS_PER_SEQUENCE", 10)
    worker = await cluster.add_worker()
    worker.runner.gate.clear()
    call = await connect(cluster, worker)
    huge = {"prompt_token_ids": [3] * 500, "choices": [{"index": 0}, {"index": 1}]}
    await write(call, 1, tenant="a")
    await write(call, 2, tenant="a", **huge)
    await write(call, 3, tenant="b")
    assert (await submit(call, 4, tenant="c", **huge)).error.HasField("retry_delay_seconds")
    assert worker.service.num_sequences == 4
    call.cancel()


@pytest.fixture
def slow_compiles(monkeypatch):
    """Holds every compilation of a grammar of digits until `release` is set."""
    real, state = grammar._compile, SimpleNamespace(release=threading.Event(), begun=[])

    def compile_slowly(vocabulary, definition):
        if "0-9" in definition:
            state.begun.append(definition)
            state.release.wait()
        return real(vocabulary, definition)

    monkeypatch.setattr(grammar, "_compile", compile_slowly)
    yield state
    state.release.set()


def regex(pattern):
    return {"definition": LLMatcher.grammar_from_regex(pattern), "eos_token_ids": [vocabularies.EOS]}


async def test_each_request_is_acknowledged_when_it_is_added(cluster, slow_compiles, monkeypatch):
    monkeypatch.setattr(mask_threads, "STEP_WAIT_SECONDS", 120)  # With a late mask, its first step has no output.
    call = await connect(cluster, await cluster.add_worker())
    await write(call, 1, grammar=regex("[0-9]"))
    await write(call, 2)
    while not (step := (await call.read()).step).outputs:
        pass
    assert (step.acknowledged_request_id, step.unacknowledged_request_ids) == (2, [1])
    slow_compiles.release.set()
    while not (step := (await call.read()).step).outputs:
        assert step.unacknowledged_request_ids == [1]
    assert (step.acknowledged_request_id, step.unacknowledged_request_ids) == (2, [])


async def test_slow_compilations_leave_threads_for_other_tenants_and_stop_when_cancelled(cluster, slow_compiles):
    worker = await cluster.add_worker()
    call = await connect(cluster, worker)
    for request_id in range(1, 9):
        await write(call, request_id, tenant="a", grammar=regex(f"[0-9]{{{request_id}}}"))
    await until(lambda: len(slow_compiles.begun) == 2)
    assert (await submit(call, 9, tenant="b", grammar=regex("b"))).token_ids
    await call.write(worker_pb2.RouterMessage(commands=[{"request_id": each, "cancel": {}} for each in range(1, 9)]))
    await until(lambda: not worker.service.num_sequences)
    slow_compiles.release.set()
    assert (await submit(call, 10, tenant="a", grammar=regex("a"))).token_ids
    assert len(slow_compiles.begun) == 2
