"""Detokenization and stop conditions through a real router. Streamed and unary responses must have the same text."""

import pytest

from tests.support import vocabularies
from tests.support.cluster import collect, joined
from tests.support.fakes import scripted
from tests.support.vocabularies import BOS, EOS
from trunkline import FinishReason

STOP, LENGTH = FinishReason.FINISH_REASON_STOP, FinishReason.FINISH_REASON_LENGTH
KINDS = [vocabularies.byte_level, vocabularies.sentencepiece]


def spell(tokenizer, text):
    """One token for each byte."""
    if tokenizer.token_to_id("<0x00>"):
        return [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in text.encode()]
    return tokenizer.encode(text, add_special_tokens=False).ids


def ids_of(tokenizer, words):
    by_text = {tokenizer.decode([token]): token for token in range(tokenizer.get_vocab_size())}
    return [by_text.get(word, word) for word in words]


async def both_ways(client, prompt, **sampling):
    whole, deltas = await client.generate(prompt, **sampling), await collect(client.stream(prompt, **sampling))
    (choice,) = whole.choices
    assert (joined(deltas, "text"), joined(deltas)) == (choice.text, choice.token_ids)
    assert deltas[-1].choices[0].finish_reason == choice.finish_reason
    assert deltas[-1].usage.completion_tokens == whole.usage.completion_tokens == len(choice.token_ids)
    return choice


@pytest.mark.parametrize("kind", KINDS)
async def test_characters_split_over_tokens(cluster, kind):
    script = spell(kind(), "雨の日 🦊")
    client = await cluster.start(scripted(*script), tokenizer=kind(), step_seconds=0.002)
    assert (await both_ways(client, "x", max_tokens=len(script))).text == "雨の日 🦊"
    assert (await both_ways(client, "x", max_tokens=len(script) - 2)).text == "雨の日 \ufffd"


@pytest.mark.parametrize("kind", KINDS)
async def test_a_prompt_that_ends_inside_a_character(cluster, kind):
    tokens = spell(kind(), "ab雨!")
    client = await cluster.start(scripted(*tokens[4:]), tokenizer=kind())
    assert (await both_ways(client, tokens[:4], max_tokens=2)).text == "雨!"
    assert (await both_ways(client, tokens[:4], max_tokens=0)).text == ""
    assert (await both_ways(client, tokens[:3], max_tokens=2)).text == "!"


async def test_leading_spaces(cluster):
    words = ["▁is", "▁on", "<0x0A>", "▁▁▁▁", "ok"]
    tokenizer = vocabularies.sentencepiece(["▁The", "▁kettle", *words])
    prompt, script = [BOS, *map(tokenizer.token_to_id, ["▁The", "▁kettle"])], [*map(tokenizer.token_to_id, words)]
    client = await cluster.start(scripted(*script), tokenizer=tokenizer)
    assert (await both_ways(client, prompt, max_tokens=1)).text == " is"
    text = (await both_ways(client, prompt, max_tokens=5)).text
    assert "The kettle" + text == tokenizer.decode(prompt + script) == "The kettle is on\n    ok"
    assert (await both_ways(client, [BOS], max_tokens=5)).text == tokenizer.decode([BOS, *script])


@pytest.mark.parametrize(
    ("words", "stop", "max_tokens", "text", "reason", "count"),
    [
        (["go E", "ND", "!x"], "END!", 99, "go ", STOP, 3),
        (["go EN", EOS], "END!", 99, "go EN", STOP, 2),
        (["go E", "ND", "!x"], "END!", 2, "go END", LENGTH, 2),
        (["go E", "ND", "!x"], "END!", 3, "go ", STOP, 3),
        (["?\n"], "\n", 99, "?", STOP, 1),
    ],
)
async def test_stop_strings(cluster, words, stop, max_tokens, text, reason, count):
    tokenizer = vocabularies.byte_level(word for word in words if word != EOS)
    client = await cluster.start(scripted(*ids_of(tokenizer, words)), tokenizer=tokenizer)
    choice = await both_ways(client, "x", stop=stop, max_tokens=max_tokens, logprobs=0)
    assert (choice.text, choice.finish_reason, len(choice.token_ids), len(choice.logprobs)) == (
        text,
        reason,
        count,
        count,
    )
    assert choice.stop_string == (stop if reason == STOP and EOS not in words else "")


async def test_every_listed_eos_stops_and_ignore_eos_ignores_them_all(cluster):
    tokenizer = vocabularies.byte_level()
    client = await cluster.start(scripted(5, 9, 6, EOS), eos=[9])
    stopped = await both_ways(client, "x", max_tokens=6)
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([5, 9], tokenizer.decode([5]), STOP)
    ignored = await both_ways(client, "x", max_tokens=6, ignore_eos=True)
    assert (ignored.text, ignored.finish_reason) == (tokenizer.decode([5, 9, 6, 5, 9]), LENGTH)
    assert (await both_ways(client, "x", ignore_eos=True, stop_token_ids=[6])).token_ids == [5, 9, 6]
    assert (await both_ways(client, "x", ignore_eos=True, stop="</s>")).token_ids == [5, 9, 6, EOS]


async def test_the_tokenizers_eos_stops_too(cluster):
    client = await cluster.start(scripted(5, EOS), eos=[])
    assert (await both_ways(client, "x", max_tokens=6)).token_ids == [5, EOS]


async def test_bos_is_never_doubled(cluster):
    client, hello = await cluster.start(), spell(vocabularies.byte_level(), "hello")
    chat = [{"role": "user", "content": "hello"}]
    for prompt in (chat, "hello", hello):
        await client.generate(prompt, max_tokens=1)
    seen = [list(sequence.token_ids) for plan in cluster.worker.runner.plans for sequence in plan.new_sequences][-3:]
    assert seen == [await client.tokenize(chat), [BOS, *hello], hello]
    assert (seen[0][0], seen[0].count(BOS)) == (BOS, 1)
    assert await client.tokenize("hello") == seen[1]
