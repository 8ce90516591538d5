"""`from trunkline import LLM`, with real servers, against transformers and sentence-transformers."""

import contextlib
import gc
import io
import json
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import transformers
from tqdm import tqdm

from tests.support import SMOLLM
from tests.support.checkpoints import reference_model
from tests.support.processes import ENVIRONMENT
from trunkline import LLM, LoRARequest, PoolingParams, PromptError, SamplingParams, StructuredOutputsParams

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = ["The kettle is", "One, two, three,", "Oslo is the capital of"]
GREEDY = SamplingParams(temperature=0, max_tokens=6)
QUESTION = [{"role": "user", "content": "Name a fruit."}]
# It has no main guard, and it forks a child that would keep the server's standard input open.
SCRIPT = f"""
import os, sys, time
from trunkline import LLM, SamplingParams

llm = LLM(model={SMOLLM!r}, dtype="float32", device="cpu", kv_cache_tokens=1024)
for output in llm.generate({PROMPTS!r}, SamplingParams(temperature=0.8, top_p=0.95)):
    print(repr(output.prompt), repr(output.outputs[0].text), flush=True)
if sys.stdin.readline() == "fork" and not os.fork():
    os.close(1), os.close(2)
    time.sleep(60)
"""


def start(model, **options):
    with mock.patch.dict(os.environ, ENVIRONMENT):
        return LLM(model, device="cpu", dtype=torch.float32, **options)


def new_children(before):
    return [each for each in psutil.Process().children(recursive=True) if each not in before]


@pytest.fixture(scope="module")
def started():
    before = psutil.Process().children(recursive=True)
    with start(SMOLLM, max_model_len=256, kv_cache_tokens=4096, enforce_eager=True, tokenizer=None) as llm:
        yield llm, before
        assert (processes := new_children(before))
    assert not psutil.wait_procs(processes, 0)[1]
    with pytest.raises(RuntimeError, match="this LLM is closed"):
        llm.generate("a")


@pytest.fixture(scope="module")
def llm(started):
    return started[0]


def test_tokens_logprobs_and_ranks_are_those_of_transformers(llm):
    reference, tokenizer = reference_model(SMOLLM), llm.get_tokenizer()
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=2, prompt_logprobs=1)
    for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, params), strict=True):
        (output,) = result.outputs
        assert (result.prompt, result.prompt_token_ids) == (prompt, tokenizer.encode(prompt))
        ids, length = result.prompt_token_ids + output.token_ids, len(result.prompt_token_ids)
        with torch.no_grad():
            expected = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
        assert output.token_ids == expected[length - 1 : -1].argmax(-1).tolist()
        assert (output.text, output.finish_reason) == (tokenizer.decode(output.token_ids), "length")
        assert result.prompt_logprobs[0] is None
        for row, token, entries in zip(expected, ids[1:], result.prompt_logprobs[1:] + output.logprobs, strict=False):
            assert next(iter(entries)) == token
            for each, entry in entries.items():
                assert entry.logprob == pytest.approx(row[each].item(), abs=1e-3)
                assert (entry.rank, entry.decoded_token) == ((row >= row[each]).sum(), tokenizer.decode(each))
        total = sum(expected[length - 1 + offset, token] for offset, token in enumerate(output.token_ids))
        assert output.cumulative_logprob == pytest.approx(total.item(), abs=1e-2)


def test_every_form_of_a_prompt(llm):
    (expected,) = llm.generate(PROMPTS[0], GREEDY)
    ids = expected.prompt_token_ids
    forms = [{"prompt": PROMPTS[0]}, {"prompt_token_ids": np.array(ids)}, ids, [ids], np.array([PROMPTS[0]])]
    for form in [*forms, iter([PROMPTS[0]])]:
        assert [each.outputs for each in llm.generate(form, GREEDY)] == [expected.outputs]
    assert llm.generate([]) == []
    (cut,) = llm.generate(PROMPTS[0], GREEDY, tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert cut.prompt_token_ids == ids[-2:]


async def test_chat_inside_a_running_event_loop(llm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    rendered = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["pear", "fig"]), n=3)
    schema = {"type": "object", "properties": {"ripe": {"type": "boolean"}}, "required": ["ripe"]}
    schema["additionalProperties"] = False
    structured = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema), temperature=0, max_tokens=200)
    plain, chosen, parsed = llm.chat([QUESTION] * 3, [GREEDY, choice, structured])
    assert plain.prompt == rendered
    assert plain.outputs == llm.generate(rendered, GREEDY)[0].outputs == llm.chat(QUESTION, GREEDY)[0].outputs
    assert [(each.index, each.text in ("pear", "fig")) for each in chosen.outputs] == [(0, True), (1, True), (2, True)]
    assert list(json.loads(parsed.outputs[0].text)) == ["ripe"]


def test_stop_reasons(llm):
    (free,) = llm.generate(PROMPTS[1], GREEDY)[0].outputs
    token = free.token_ids[1]
    stops = [
        SamplingParams(temperature=0, stop=["zebra", "five"]),
        SamplingParams(temperature=0, stop_token_ids={token}),
    ]
    by_string, by_token = (each.outputs[0] for each in llm.generate([PROMPTS[1]] * 2, stops))
    assert (by_string.text, by_string.stop_reason) == (free.text.partition("five")[0], "five")
    assert (by_token.token_ids, by_token.stop_reason) == (free.token_ids[:2], token)
    assert (by_string.finish_reason, by_token.finish_reason, free.stop_reason) == ("stop", "stop", None)


def test_an_answer_stops_at_the_end_of_the_context(llm):
    (output,) = llm.generate([7] * 250, SamplingParams(max_tokens=1000, min_tokens=500))[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (6, "length")


def test_a_bad_prompt_fails_alone(llm, capsys):
    prompts = [PROMPTS[0], "word " * 300, None, {"prompt": "a", "prompt_embeds": [1.0]}, PROMPTS[1]]
    with pytest.raises(ValueError, match=r"prompt 1: .* exceed the context limit of 256 \(3 of 5") as caught:
        llm.generate(prompts, GREEDY)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), list(error.errors)) == (PromptError, [1, 2, 3])
    assert [each and each.prompt for each in error.outputs] == [PROMPTS[0], None, None, None, PROMPTS[1]]
    assert "failed, and the others continue" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda llm: llm.generate(PROMPTS, SamplingParams(top_p=2)), "^sampling.top_p: 2.0 is not between"),
        (lambda llm: llm.generate(PROMPTS, SamplingParams(logprobs=-1)), "^logprobs: .* from 0 to 20$"),
        (lambda llm: llm.generate(PROMPTS, [GREEDY]), "sampling_params has 1 entries"),
        (lambda llm: llm.generate(PROMPTS, {"n": 2}), "expected trunkline.SamplingParams"),
        (lambda llm: llm.generate("a", lora_request=LoRARequest("a", 1, "b")), "needs LLM.model, enable_lora=True"),
        (lambda llm: llm.chat(QUESTION, chat_template="{{ messages }}"), "cannot bring its own template"),
        (lambda llm: llm.embed("a"), "whose task is generate"),
        (lambda llm: LLM(SMOLLM, max_modl_len=1, dtype="int3"), "(?s)2 flags.*did you mean --max-model-len.*int3"),
        (lambda llm: LLM(SMOLLM, port=8000), "server is private"),
    ],
)
def test_a_bad_argument_stops_the_call_before_it_starts(llm, call, problem):
    with pytest.raises(ValueError, match=problem):
        call(llm)


def test_the_progress_bar_counts_prompts(llm, capsys):
    llm.generate(PROMPTS, GREEDY, use_tqdm=partial(tqdm, file=(shown := io.StringIO())))
    llm.generate(PROMPTS, GREEDY, use_tqdm=False)
    assert "3/3" in shown.getvalue()
    assert "Processed" not in capsys.readouterr().err


def test_answers_survive_the_workers_death(started):
    llm, before = started
    params = [SamplingParams(max_tokens=length, ignore_eos=True, seed=3) for length in (1, 40, 60)]
    expected = [each.outputs for each in llm.generate(PROMPTS, params)]
    workers = [each for each in new_children(before) if "worker_main" in " ".join(each.cmdline())]

    class Killer(tqdm):
        def update(self):
            while workers:
                workers.pop().kill()

    assert workers
    assert [each.outputs for each in llm.generate(PROMPTS, params, use_tqdm=Killer)] == expected


def test_embed_and_score_match_sentence_transformers_and_collection_ends_the_server():
    from sentence_transformers import SentenceTransformer

    texts, before = [f"{count} green bottles" for count in range(40)], psutil.Process().children(recursive=True)
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts)
    llm = start(MINILM, runner="pooling")
    np.testing.assert_allclose([each.outputs.embedding for each in llm.embed(texts)], expected, atol=1e-4)
    scores = [each.outputs.score for each in llm.score(texts[0], texts)]
    np.testing.assert_allclose(scores, expected @ expected[0], atol=1e-4)
    (paired, _) = llm.score(texts[1:3], texts[3:5])
    assert paired.outputs.score == pytest.approx(expected[1] @ expected[3], abs=1e-4)
    with pytest.raises(PromptError, match="prompt 2:") as caught:
        llm.embed([*texts[:2], "word " * 600])
    np.testing.assert_allclose([each.outputs.embedding for each in caught.value.outputs[:2]], expected[:2], atol=1e-4)
    (cut,) = llm.embed("word " * 600, pooling_params=PoolingParams(truncate_prompt_tokens=-1))
    assert cut.outputs.hidden_size == 384
    assert (processes := new_children(before))
    del llm, caught
    gc.collect()
    assert not psutil.wait_procs(processes, 0)[1]


def test_a_model_that_cannot_load_raises_its_reason(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(RuntimeError, match=r"did not start: .*config\.json"):
        start(tmp_path)


def test_a_script_repeats_its_samples_and_leaves_no_process_however_it_ends(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    printed = []
    for is_killed in (False, True):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, script], env=ENVIRONMENT, process_group=0, **pipes) as process:
            try:
                printed.append([process.stdout.readline() for _ in PROMPTS])
                processes = psutil.Process(process.pid).children(recursive=True)
                assert len(processes) >= 2
                process.kill() if is_killed else process.communicate("fork")
                assert process.wait() == (-signal.SIGKILL if is_killed else 0)
                alive = psutil.wait_procs(processes, 0)[1]
                while is_killed and any(map(is_working, alive)):
                    psutil.wait_procs(alive, 0.1)
                assert not any(map(is_working, alive))
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    assert printed[0] == printed[1]
    assert printed[0][0].startswith(repr(PROMPTS[0]))


def is_working(process):
    """An orphan stays a zombie in a container that has no init."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
