"""Output formats through real workers and llguidance, on a runner that takes the nearest allowed token."""

import asyncio
import json
import re
import threading

import pytest

from tests.support.cluster import collect, joined, until
from tests.support.engines import always_speculate
from trunkline import FinishReason, TrunklineError
from trunkline_router.grammar import checker
from trunkline_worker.service.structured_output import grammar, mask_threads

LONG = {"regex": "[a-f]{20}-[0-9]{20}", "seed": 3}
CHAIN = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(20_000)} | {"20000": {}}


@pytest.fixture(autouse=True)
def _masks_are_never_late(monkeypatch):
    """A sequence whose mask is late sits out, which would change the counts of drafts and preemptions."""
    monkeypatch.setattr(mask_threads, "STEP_WAIT_SECONDS", 120)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{3}/[A-Z]é"}, r"[0-9]{3}/[A-Z]é"),
        ({"choice": ["yes", 'n"o', "雨🦊"]}, 'yes|n"o|雨🦊'),
        ({"choice": ["a", "", "\x7f"]}, "[a\x7f]?"),
        ({"json_schema": {"const": "a</s>b<s>"}}, '"a</s>b<s>"'),
        ({"grammar": 'start: "(" X "," X ")"\nX: /[xy]/'}, r"\([xy],[xy]\)"),
        ({"grammar": '# GBNF\r\nroot ::= "<" item ">"\r\nitem ::= [ab] [cd]\r\n'}, "<[ab][cd]>"),
        ({"json_schema": {"enum": [1, None]}}, "1|null"),
    ],
)
async def test_each_kind(cluster, options, pattern):
    reply = await (await cluster.start()).generate("a", n=6, seed=1, **options)
    for choice in reply.choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == FinishReason.FINISH_REASON_STOP


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "strng"}}, "json_schema: Invalid type: strng"),
        ({"json_schema": {"type": "array", "contains": {}}}, "contains"),
        ({"json_schema": {"propertyNames": {"enum": 3}}}, "wrong type in .*propertyNames"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": "[" * 101 + "]" * 101}, "nested more than 100"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "references go too deep"),
        ({"json_schema": {"enum": [2**60 + 1]}}, "would be rounded"),
        ({"regex": "("}, "output_format.regex"),
        ({"regex": "a" * (1 << 20)}, "the limit is 1048576"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "output_format.grammar"),
        ({"choice": []}, "choice: must not be empty"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a", "min_tokens": 1}, "min_tokens"),
    ],
)
async def test_a_bad_format_is_refused_before_admission_while_streams_go_on(cluster, options, message):
    client = await cluster.start()
    cluster.worker.runner.gate.clear()
    streams = [asyncio.create_task(collect(client.stream("a", max_tokens=20, ignore_eos=True))) for _ in range(3)]
    await until(lambda: cluster.worker.service.num_sequences == 3)
    with pytest.raises(TrunklineError, match=f"(?s)INVALID_ARGUMENT.*{message}"):
        await client.generate("a", **options)
    cluster.worker.runner.gate.set()
    assert [len(joined(deltas)) for deltas in await asyncio.gather(*streams)] == [20] * 3
    assert (await client.generate("a", choice=["ok"])).choices[0].text == "ok"
    assert cluster.worker.service.totals.prompt_tokens == 4 * 2


async def test_a_grammar_that_compiles_too_slowly_is_refused_and_the_next_one_works(cluster, monkeypatch):
    client = await cluster.start()
    with monkeypatch.context() as patch:
        patch.setattr(checker, "MAX_CHECK_SECONDS", 0)
        with pytest.raises(TrunklineError, match="INVALID_ARGUMENT: output_format: the grammar takes more than 0 s"):
            await client.generate("a", choice=["ok"])
    assert (await client.generate("a", choice=["ok"])).choices[0].text == "ok"


async def test_what_only_the_vocabulary_can_refuse(cluster):
    with pytest.raises(TrunklineError, match=r"INVALID_ARGUMENT: output_format.*no_such"):
        await (await cluster.start()).generate("a", grammar="start: <no_such>")


async def test_a_grammar_that_fails_midway_is_an_error_and_not_an_end(cluster):
    ambiguous = 'start: a "!"\na: ' + " | ".join(f'"x" "y" b{i}' for i in range(3)) + "\n"
    rules = "".join(f"b{i}: " + " | ".join(f'"z" "{i}_{j}"' for j in range(900)) + "\n" for i in range(3))
    with pytest.raises(TrunklineError, match="INVALID_ARGUMENT: output_format"):
        await (await cluster.start()).generate("a", grammar=ambiguous + rules)


async def test_speculation_changes_no_constrained_answer(cluster):
    client = await cluster.start()
    options = {"regex": "(ab?c|[0-3]{2})+x{40}", "n": 3, "max_tokens": 200, "seed": 1}
    expected = (await client.generate("abc12abc", **options)).choices
    always_speculate(cluster.worker.service.engine.loaded.result().engine)
    assert (await client.generate("abc12abc", **options)).choices == expected
    assert 30 < cluster.worker.service.totals.accepted_draft_tokens < cluster.worker.service.totals.draft_tokens


async def test_masks_survive_preemption_and_a_move(cluster):
    client = await cluster.start(num_pages=8, max_model_len=128)
    expected = (await client.generate("a", n=4, **LONG)).choices
    assert cluster.worker.service.totals.preemptions > 0
    assert all(re.fullmatch(LONG["regex"], choice.text) for choice in expected)

    runner = cluster.worker.runner
    runner.close_at = runner.num_steps + 25
    call = asyncio.create_task(client.generate("a", n=4, **LONG))
    await until(lambda: runner.num_steps == runner.close_at)
    cluster.router.add_worker((await cluster.add_worker()).endpoint.grpc_address)
    await cluster.stop_worker(cluster.worker)
    assert ((await call).choices, (await call).routing.moves) == (expected, 1)


async def test_compiling_holds_up_no_other_request_and_can_be_cancelled(cluster, monkeypatch):
    entered, release, real = threading.Event(), threading.Event(), grammar._compile

    def slow(*arguments):
        entered.set()
        release.wait()
        return real(*arguments)

    monkeypatch.setattr(grammar, "_compile", slow)
    client = await cluster.start()
    call = asyncio.create_task(client.generate("abc", json_schema=json.dumps({"type": "null"})))
    try:
        await until(entered.is_set)
        assert (await client.generate([4], max_tokens=9, ignore_eos=True)).usage.completion_tokens == 9
        call.cancel()
        await until(lambda: not cluster.worker.service.num_sequences)
    finally:
        release.set()
    assert (await client.generate([4], json_schema={"type": "null"})).choices[0].text == "null"
    assert cluster.worker.service.totals.prompt_tokens == 2
