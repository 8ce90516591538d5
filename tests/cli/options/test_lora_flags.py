"""vLLM's LoRA flags and variables."""

import shlex
from pathlib import Path

import pytest

from trunkline.commands.router import router_config
from trunkline.commands.worker import worker_config
from trunkline.main import parse_arguments
from trunkline.options.command_line import UsageError
from trunkline_worker.config import StartupError


def configs(line):
    args = parse_arguments(["serve", *shlex.split(line)])
    return worker_config(args), router_config(args)


def test_modules_are_read_in_both_of_vllms_forms_and_from_a_config_file(tmp_path):
    as_json = '{"name": "b", "path": "org/b", "base_model_name": "m", "is_3d_lora_weight": false}'
    (tmp_path / "c.yaml").write_text(f"enable-lora: true\nlora-modules:\n- a=/x=y\n- {as_json}")
    for line in (f"--enable-lora --lora-modules a=/x=y '{as_json}' --max-loras 2", f"--config {tmp_path}/c.yaml"):
        assert configs(f"m {line}")[0].engine.lora_modules == (("a", "/x=y", ""), ("b", "org/b", "m"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lora-modules a=b", "--lora-modules needs --enable-lora"),
        ("--lora-dir d", "--lora-dir needs --enable-lora"),
        ("--enable-lora --lora-modules a", "is not NAME=PATH"),
        ("--enable-lora --lora-modules =a", "printable NAME"),
        ("""--enable-lora --lora-modules '{"name": "a", "path": 1}'""", "is not NAME=PATH"),
        ("""--enable-lora --lora-modules '{"name": "a", "path": "b", "scale": 2}'""", "scale is not supported"),
        ("--enable-lora --lora-modules a=b a=c", "a would name two adapters"),
        ("--enable-lora --max-loras 4 --max-cpu-loras 3", "less than --max-loras"),
        ("--enable-lora --lora-target-modules q_proj", "all of its modules"),
        ("--allow-runtime-lora-updating", "needs API keys"),
        ("--lora-admin a", "needs --allow-runtime-lora-updating"),
    ],
)
def test_a_mistake_is_refused_by_name(line, message):
    with pytest.raises((StartupError, UsageError), match=message):
        configs(f"m {line}")


def test_flags_that_tune_lora_are_accepted_while_it_is_off():
    assert configs("m --max-loras 4 --max-cpu-loras 1 --lora-dtype float16")[0].engine.num_lora_slots == 0


def test_vllms_variables_count_only_with_lora_and_yield_to_flags(monkeypatch):
    monkeypatch.setenv("VLLM_LORA_RESOLVER_CACHE_DIR", "/adapters")
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    worker, router = configs("m")
    assert (worker.engine.lora_dir, router.allow_runtime_lora_updating) == (None, False)
    monkeypatch.setenv("VLLM_API_KEY", "some-key-0123456789")
    worker, router = configs("m --enable-lora")
    assert (worker.engine.lora_dir, router.allow_runtime_lora_updating) == (Path("/adapters"), True)
    assert configs("m --enable-lora --lora-dir /own")[0].engine.lora_dir == Path("/own")
    monkeypatch.setenv("VLLM_LORA_RESOLVER_HF_REPO_LIST", "org/repo")
    with pytest.raises(StartupError, match="VLLM_LORA_RESOLVER_HF_REPO_LIST"):
        configs("m --enable-lora")
