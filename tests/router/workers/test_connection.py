import asyncio

import pytest

from tests.support import vocabularies
from tests.support.cluster import collect, joined, read_metrics, until
from tests.support.fakes import scripted
from trunkline_protos.v1 import worker_pb2
from trunkline_router.workers import connection
from trunkline_router.workers.reports import load_from_proto, speeds_from_proto


@pytest.mark.parametrize(
    ("message_type", "convert"), [(worker_pb2.Load, load_from_proto), (worker_pb2.Speeds, speeds_from_proto)]
)
def test_every_field_of_a_workers_report_is_read_under_its_own_name(message_type, convert):
    values = {field.name: field.number for field in message_type.DESCRIPTOR.fields}
    if "largest_tenant" in values:
        values["largest_tenant"] = "a"
    assert convert(message_type(**values))._asdict() == values


async def test_a_router_that_has_fallen_behind_catches_up_in_a_few_messages(cluster, monkeypatch):
    may_read, messages, read = asyncio.Event(), [], connection._read

    async def read_when_allowed(call):
        await may_read.wait()
        messages.append(await read(call))
        return messages[-1]

    monkeypatch.setattr(connection, "_read", read_when_allowed)
    may_read.set()
    client = await cluster.start(step_seconds=0.001, num_pages=80, max_model_len=1024, router={"silence_seconds": 600})
    options = {"max_tokens": 1000, "ignore_eos": True, "seed": 1}
    expected = await client.generate([3], **options)
    await client.generate([4], **options)  # This fills the cache, so that the next request evicts pages.
    may_read.clear()
    messages.clear()
    reply = asyncio.create_task(client.generate([3], **options))
    await until(lambda: cluster.worker.service.totals.generated_tokens == 3000)
    may_read.set()
    assert (await reply).choices == expected.choices
    assert len(messages) < 100
    await until(cluster.is_idle)
    (link,) = cluster.connections()
    assert set(link.view.index._pages) == cluster.worker.service._cached_hashes
    assert not any(message.HasField("snapshot") for message in messages)


async def test_joined_steps_give_the_same_reply_and_metrics_as_single_ones(cluster, monkeypatch):
    token_ids, read = vocabularies.byte_level().encode("a雨bé!cd").ids, connection._read

    async def read_a_whole_request(call):
        message = await read(call)
        while 0 < len(message.step.outputs) < 2 * len(token_ids):
            outputs, message = message.step.outputs, await read(call)
            outputs.extend(message.step.outputs)
            del message.step.outputs[:]
            message.step.outputs.extend(outputs)
        return message

    monkeypatch.setattr(connection, "_read", read_a_whole_request)
    client = await cluster.start(scripted(*token_ids), router={"vllm_metrics": True})
    deltas = await collect(client.stream([5], n=2, max_tokens=len(token_ids), stop=["!c"], logprobs=1))
    kept = token_ids[:-1]
    for index in range(2):
        assert (joined(deltas, "text", index), joined(deltas, index=index)) == ("a雨bé", kept)
        assert [each.token_id for each in joined(deltas, "logprobs", index)] == kept
    assert deltas[-1].usage.completion_tokens == 2 * len(kept)
    found = await read_metrics(cluster.router.endpoint.http_address)
    for prefix in ("trunkline_", "vllm:"):
        assert found[f"{prefix}inter_token_latency_seconds_count"] == 2 * (len(kept) - 1)
