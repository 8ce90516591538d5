"""Command lines written for `vllm serve`."""

import shlex

import pytest

from trunkline.commands.router import router_config
from trunkline.commands.worker import worker_config
from trunkline.llm.server import server_arguments
from trunkline.main import command_parser, parse_arguments
from trunkline.options.command_line import UsageError
from trunkline.options.given import Takes
from trunkline.options.vllm import translate
from trunkline.options.vllm.table import RULES
from trunkline.processes.supervisor import plan_workers
from trunkline_worker.config import StartupError


def parsed(line, command="serve"):
    return parse_arguments([command, *shlex.split(line)])


def settings(line):
    return {name: value for name, value in vars(parsed(line)).items() if name not in ("notice", "arguments")}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m --max_num_batched_tokens 1024", "m --max-num-batched-tokens 1024"),
        (
            "m --model=m -tp 2 -pp=4 --dtype half",
            "m --tensor-parallel-size 2 --pipeline-parallel-size 4 --dtype float16",
        ),
        ("m --max-model-len 32k --max-num-batched-tokens 8K", "m --max-model-len 32000 --max-num-batched-tokens 8192"),
        ("m --max-model-len 25.6k", "m --max-model-len 25600"),
        ("m --max-model-len -1", "m"),
        ("m -q awq_marlin", "m --quantization awq"),
        ("m -dp 4 -tp 2", "m --workers 4 --tensor-parallel-size 2"),
        ("m -dp 4 -tp 2 -ep", "m --tensor-parallel-size 8"),
        ("m --ssl-certfile c --ssl_keyfile k --shutdown-timeout 5", "m --tls-cert c --tls-key k --drain-seconds 5"),
        ("""m -sc '{"method": "ngram", "num_speculative_tokens": 4}'""", "m --speculative ngram"),
        ("m --speculative-config.model org/small --spec-tokens 3", "m --speculative org/small"),
        ("m --speculative-config.method mtp", "m"),
        ("m --speculative-config.model org/EAGLE3-head", "m"),
        ("m --structured-outputs-config.reasoning_parser qwen3", "m --reasoning-parser qwen3"),
        (
            """m --rope-scaling '{"factor": 4}' --hf_overrides.text_config.is_on True""",
            """m --hf-overrides '{"rope_scaling": {"factor": 4}, "text_config": {"is_on": true}}'""",
        ),
        ("--trust-remote-code m --enable-chunked-prefill -O3 -cc.mode=3 --kernel-config.a 0", "m"),
        ("m --no-enable-lora --cpu-offload-gb 0 --tokenizer m --load_format safetensors --ignore-patterns a b", "m"),
        ("m --h11-max-header-count 512 --h11-max-incomplete-event-size 1048576", "m"),
        ("--served-model-name a m", "m --served-model-name a"),
        ("--served-model-name a b --model m", """m --served-model-name '["a", "b"]'"""),
        ("m --enable-prefix-caching False --enable-chunked-prefill true", "m --no-enable-prefix-caching"),
        ("--port 1 -- m", "m --port 1"),
    ],
)
def test_vllms_spelling_means_the_same(theirs, ours):
    assert settings(theirs) == settings(ours)
    assert settings(shlex.join(["m", *parsed(theirs).arguments])) == settings(ours)


def test_values_reach_the_config(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages }}")
    parsers = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser deepseek_r1"
    line = f"m {parsers} --no-enable-prefix-caching --max-model-len 2k --chat-template {tmp_path}/t.jinja"
    engine = worker_config(parsed(line)).engine
    assert (engine.tool_call_parser, engine.reasoning_parser) == ("hermes", "deepseek_r1")
    assert (engine.enable_prefix_caching, engine.max_model_len, engine.chat_template) == (False, 2000, "{{ messages }}")


def test_one_notice_names_every_flag_that_is_not_applied():
    assert parsed("m --max-num-seqs 2").notice == ""
    notice = parsed("m --trust-remote-code --enforce-eager --max-num-seqs 2 -cc.a=1 -cc.b=2").notice
    assert notice.partition(": ")[2] == (
        "--trust-remote-code (no code from a model is ever run); "
        "--enforce-eager, --compilation-config (Trunkline chooses its own kernels and CUDA graphs)"
    )


def test_all_refusals_come_at_once_and_show_no_secret(tmp_path):
    (tmp_path / "c.yaml").write_text("kv-cache-memory-bytes: 1G\nhf-token: secret-1")
    flags = "--api-key secret-2 secret-3 --uds s --port x --max-num-seq secret-4 --tool-call-parser own"
    with pytest.raises(UsageError) as refusal:
        parsed(f"m {flags} --config {tmp_path}/c.yaml")
    heading, *lines = str(refusal.value).splitlines()
    assert heading == "7 flags cannot be used:"
    advice = "--kv-cache-tokens", "HF_TOKEN", "VLLM_API_KEY", "--host", "whole number", "--max-num-seqs?", "hermes"
    assert [sum(each in line for line in lines) for each in advice] == [1] * 7
    assert "secret-" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-num-seqs", "needs a value"),
        ("--served-model-name --port 1", "needs a value"),
        ("--max-model-len 3G", "is not a whole number from 1"),
        ("'--api-key secret'", "^--api-key and its value are one argument; separate them, or use =$"),
        ("--port.a 1", "does not take a JSON object"),
        ("--enable-lora=maybe", "is not true or false"),
        ("--hf-overrides [1]", "is not a JSON object"),
        ("--hf-overrides {", "is not JSON"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "a has no keys"),
        ('--hf-overrides \'{"a": ' + "[" * 32 + "]" * 32 + "}'", "up to 32 levels"),
        ("--hf-overrides" + ".a" * 33 + " 1", "more than 32 levels"),
        ("--chat-template no/such.jinja", "No such file"),
        ("--default-chat-template-kwargs.tools 1", "only a request can set"),
        ("--tokenizer other", "one folder"),
        ("--load-format dummy", "safetensors"),
        ("--nnodes 2", "trunkline worker"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace is not supported"),
    ],
    ids=lambda each: each[:30],
)
def test_a_refusal_says_why(line, message):
    with pytest.raises(UsageError, match=message):
        parsed(f"m {line}")


def test_a_worker_has_ranks_on_other_machines_but_no_copies():
    assert parsed("m -n 2 -r 1", "worker").node_rank == 1
    with pytest.raises(UsageError, match="trunkline serve --workers"):
        parsed("m -dp 2", "worker")


def test_every_listed_flag_is_noted_or_refused_and_none_is_our_own():
    own = {name.lstrip("-") for name in command_parser("serve")._option_string_actions}
    assert own.isdisjoint([*RULES, *translate.OTHER_NAMES])
    for name in (*translate.SHORT_NAMES.values(), *translate.OTHER_NAMES.values()):
        assert name.partition(".")[0] in own or translate.takes_of(name.partition(".")[0])
    words = {name: f"--{name}" + " x" * (rule.takes is not Takes.NONE) for name, rule in RULES.items()}
    refused = [name for name, rule in RULES.items() if rule.is_refused]
    with pytest.raises(UsageError, match=f"^{len(refused)} flags"):
        parsed(f"m {' '.join(words.values())}")
    args = parsed("m " + " ".join(word for name, word in words.items() if name not in refused))
    assert args.models == ["m"]
    assert [name for name in words if name not in refused and f"--{name}" not in args.notice] == []


def test_each_of_several_models_has_its_own_names_and_revision():
    names = "--served-model-name a=x a=y --served-model-name b=z"
    config = worker_config(parsed(f"a b c {names} --revision b=v2 --download-dir /models"))
    for each in (config, config.only("a", "b")):
        engines = [each.engine_for(model) for model in "ab"]
        assert [(engine.served_model_name, engine.hub.revision) for engine in engines] == [
            (("x", "y"), None),
            (("z",), "v2"),
        ]
    alone = config.only("c").engine_for("c")
    assert (alone.served_model_name, alone.hub.revision, str(alone.hub.download_dir)) == (None, None, "/models")


def test_the_name_of_a_single_model_may_have_an_equals_sign():
    config = worker_config(parsed("runs/lr=1 --served-model-name runs/lr=1 a=b"))
    assert config.engine_for("runs/lr=1").served_model_name == ("runs/lr=1", "a=b")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a b --revision v2", "write MODEL=v2"),
        ("a b --served-model-name a=x b=x", "x would name two models"),
        ("a b --served-model-name a=b", "b would name two models"),
    ],
)
def test_a_value_that_fits_no_single_model_is_refused(line, message):
    with pytest.raises(StartupError, match=message):
        worker_config(parsed(line))


def test_each_language_models_worker_gets_only_its_own_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).mkdir()
    plans = plan_workers(worker_config(parsed("a b c.onnx --served-model-name b=y b=z c.onnx=x")))
    names = [{model: plan.engine_for(model).served_model_name for model in plan.models} for plan in plans]
    assert names == [{"a": None, "c.onnx": ("x",)}, {"b": ("y", "z")}]


def test_the_routers_flags_for_images_take_vllms_forms_and_do_not_stop_a_worker():
    flags = "m --allowed-media-domains a.example b.example:9000 --media-io-kwargs.video.num_frames 3"
    args = parsed(flags)
    assert args.allowed_media_domains == ["a.example", "b.example:9000"]
    assert args.media_io_kwargs == {"video": {"num_frames": 3}}
    assert "--allowed-media-domains, --media-io-kwargs" in parsed(flags, "worker").notice


def test_a_content_format_reaches_the_router_or_is_refused():
    flag = "--chat-template-content-format"
    assert router_config(parsed(f"m {flag}=string")).chat_template_content_format == "string"
    assert f"{flag} (it is for `trunkline serve` and" in parsed(f"m {flag} string", "worker").notice
    for command in ("serve", "worker"):
        with pytest.raises(UsageError, match=f"^{flag}: 'openai' is not auto or string"):
            parsed(f"m {flag} openai", command)


def test_keyword_arguments_become_the_same_flags():
    options = {"dtype": "torch.float16", "revision": None, "kv_cache_dtype": None, "enable_prefix_caching": False}
    options |= {"hf_overrides": {"a": True}, "enable_lora": True, "lora_modules": ("a=b", "c=d"), "max_loras": 2}
    flags = """--dtype float16 --no-enable-prefix-caching --hf-overrides '{"a": true}' --enable-lora --max-loras 2"""
    expected = settings(f"m {flags} --lora-modules a=b c=d --max-queued-tokens {2**31 - 1}")
    assert settings(shlex.join(server_arguments("m", options))) == expected


def test_a_routers_switch_takes_a_value_as_a_workers_does(capsys):
    for command in ("router --worker a:1", "worker m"):
        name, rest = command.split(maxsplit=1)
        forms = "--vllm-metrics=true", "--no-vllm-metrics=false", "--vllm-metrics --vllm-metrics=false"
        assert [parsed(f"{rest} {form}", name).vllm_metrics for form in forms] == [True, True, False]
    with pytest.raises(SystemExit, match="2"):
        parsed("--worker a:1 --vllm-metrics=maybe", "router")
    assert "--vllm-metrics: 'maybe' is not true or false" in capsys.readouterr().err
