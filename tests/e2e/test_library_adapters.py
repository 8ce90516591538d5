"""`LLM` with LoRA adapters, against peft, and what else needs only a tiny model."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.support.adapters import WEIGHTS, make_adapter, peft_logprobs
from tests.support.checkpoints import make_checkpoint
from tests.support.processes import ENVIRONMENT
from trunkline import LLM, LoRARequest, PromptError, SamplingParams
from trunkline.llm.adapters import AdapterFolder

CONTEXT = 64
GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return [make_adapter(base, tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]


@pytest.fixture(scope="module")
def llm(base, adapters):
    options = {"device": "cpu", "dtype": "float32", "kv_cache_dtype": "float32", "kv_cache_tokens": 1024}
    options |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": 4, "lora_modules": [f"fixed={adapters[0]}"]}
    options["override_generation_config"] = {"temperature": 0.0, "top_p": 0.7, "max_new_tokens": 100}
    with mock.patch.dict(os.environ, ENVIRONMENT):
        started = LLM(base, max_model_len=CONTEXT, **options)
    with started:
        yield started


def assert_as_peft(result, base, adapter):
    (output,) = result.outputs
    expected = peft_logprobs(base, adapter, result.prompt_token_ids + output.token_ids)[-6:-1].max(-1)
    assert output.token_ids == expected.indices.tolist()
    assert output.cumulative_logprob == pytest.approx(expected.values.sum().item(), abs=1e-3)


def test_each_prompt_gets_its_own_adapter(llm, base, adapters):
    requests = [LoRARequest("a", 1, adapters[0]), LoRARequest("b", 2, str(adapters[1])), LoRARequest("fixed"), None]
    first, second, fixed, plain = results = llm.generate(["Hello"] * 4, GREEDY, lora_request=requests)
    assert_as_peft(first, base, adapters[0])
    assert_as_peft(second, base, adapters[1])
    assert fixed.outputs == first.outputs != plain.outputs == llm.generate("Hello", GREEDY)[0].outputs
    assert [each.lora_request for each in results] == requests
    assert_as_peft(llm.chat([{"role": "user", "content": "Hi"}], GREEDY, False, requests[1])[0], base, adapters[1])


def test_an_adapter_that_is_saved_again_is_read_again(llm, base, adapters, tmp_path):
    request = LoRARequest("a", 1, tmp_path, load_inplace=True)
    for adapter in adapters:
        shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
        for file in tmp_path.iterdir():
            os.utime(file, (0, 0))  # As after unpacking a reproducible archive.
        assert_as_peft(llm.generate("Hello", GREEDY, lora_request=request)[0], base, adapter)


def test_a_bad_adapter_is_named_and_fails_alone(llm, base, tmp_path):
    request = LoRARequest("wide", 1, make_adapter(base, tmp_path, r=8))
    with pytest.raises(PromptError, match=r"prompt 1: .*wide.*--max-lora-rank") as caught:
        llm.generate(["a", "a"], GREEDY, lora_request=[None, request])
    assert caught.value.outputs[0].outputs == llm.generate("a", GREEDY)[0].outputs
    (tmp_path / WEIGHTS).unlink()
    for bad, problem in ((request, f"is not a folder with {WEIGHTS}"), (str(tmp_path), "expected trunkline.LoRA")):
        with pytest.raises(ValueError, match=problem):
            llm.generate("a", lora_request=bad)


def test_only_copies_in_use_and_the_latest_others_are_kept(adapters, tmp_path, monkeypatch):
    monkeypatch.setattr("trunkline.llm.adapters.MAX_IDLE_COPIES", 1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = AdapterFolder()
    with folder.copy(LoRARequest("held", 1, adapters[0])) as held:
        for step in range(3):
            with folder.copy(LoRARequest("a", 1, shutil.copytree(adapters[1], tmp_path / str(step)))) as latest:
                pass
        assert {each.name for each in folder.path.iterdir()} == {held, latest}


def test_the_defaults_are_the_models_and_an_answer_stops_at_the_end_of_the_context(llm):
    params = llm.get_default_sampling_params()
    assert params == SamplingParams(temperature=0, top_p=0.7, max_tokens=100)
    assert llm.generate("a")[0].outputs == llm.generate("a", params)[0].outputs
    params.ignore_eos = True
    with pytest.raises(PromptError, match="prompt 2:") as caught:
        llm.generate([[5] * length for length in (1, CONTEXT - 1, CONTEXT)], params)
    outputs = [each.outputs[0] for each in caught.value.outputs[:2]]
    assert [(len(each.token_ids), each.finish_reason) for each in outputs] == [(CONTEXT - 1, "length"), (1, "length")]


def test_ctrl_c_never_lands_inside_grpc_and_threads_then_share_the_llm(llm, monkeypatch):
    prompts, calls = [str(number) for number in range(20)], []
    expected = [each.outputs for each in llm.generate(prompts, GREEDY)]
    method = llm._connection.stub.Generate

    def interrupted(*arguments, **options):
        if not calls:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        calls.append(method.future(*arguments, **options))
        return calls[-1]

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(llm._connection.stub, "Generate", mock.Mock(future=interrupted))
            with pytest.raises(KeyboardInterrupt):
                llm.generate(prompts, GREEDY)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert calls
    assert all(call.done() for call in calls)
    with ThreadPoolExecutor(4) as threads:
        assert [each.outputs for (each,) in threads.map(llm.generate, prompts, [GREEDY] * 20)] == expected
