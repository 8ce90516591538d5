"""What an adapter's folder may not hold, and the forms that it may take."""

import dataclasses
import json
import os
import shutil
from itertools import count

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support import engines
from tests.support.adapters import WEIGHTS, edit_factors, make_adapter
from tests.support.checkpoints import edit_config, make_checkpoint
from tests.support.families import VARIANTS
from trunkline_worker.config import ProcessSlot, StartupError
from trunkline_worker.models.lora import options
from trunkline_worker.models.lora.files import (
    CONFIG_NAME,
    AdapterError,
    base_model_of,
    content_digest,
    warn_of_other_base,
)
from trunkline_worker.models.lora.patterns import Patterns

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
EMBEDDING = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("base"), dtype=torch.float16)


@pytest.fixture(scope="module")
def read(base):
    return engines.load(base, enable_lora=True, max_lora_rank=8, kernels="torch", dtype="float16").read_adapter


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    return make_adapter(base, tmp_path_factory.mktemp("saved"), target_modules=["q_proj", "up_proj", "embed_tokens"])


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def test_every_option_of_peft_is_decided():
    decided = {*options.NO_EFFECT, *options.REFUSED, *options.ALLOWED_VALUES, *options.LoraOptions.__struct_fields__}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= decided


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *((name, ["x"], f"'{name}' is set") for name in (*options.REFUSED, "an_option_of_tomorrow")),
        ("peft_type", "IA3", "peft_type 'IA3'"),
        ("task_type", "SEQ_CLS", "task_type 'SEQ_CLS'"),
        ("bias", "lora_only", "bias 'lora_only'"),
        ("init_lora_weights", "pissa_niter_4", "init_lora_weights 'pissa_niter_4'"),
        ("r", 9, "r has rank 9, which is over --max-lora-rank 8"),
        ("rank_pattern", {"q_proj": 64}, "rank_pattern has rank 64, which is over --max-lora-rank 8"),
        ("r", 0, r"\$\.r"),
        ("r", "4", r"\$\.r"),
        ("lora_alpha", float("nan"), r"\$\.lora_alpha"),
        ("target_modules", [1], r"\$\.target_modules"),
    ],
)
def test_an_option_is_refused_by_name_before_the_weights_are_opened(read, folder, name, value, message):
    edit_config(folder, file=CONFIG_NAME, **{name: value})
    (folder / WEIGHTS).unlink()
    with pytest.raises(AdapterError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"r": 8}, "gives it rank 8"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "up_proj' has LoRA factors, but .* leave it out"),
        ({"layers_to_transform": [0]}, "leave it out"),
        ({"exclude_modules": ".*q_proj"}, "leave it out"),
        ({"target_modules": "("}, "target_modules has an invalid regular expression"),
        ({"alpha_pattern": {"(a{999}){999}": 1}}, "alpha_pattern has a pattern that repeats"),
        ({"exclude_modules": "a" * 9000}, "exclude_modules has a pattern of more than"),
    ],
)
def test_a_config_that_does_not_describe_the_tensors(read, folder, values, message):
    edit_config(folder, file=CONFIG_NAME, **values)
    with pytest.raises(AdapterError, match=message):
        read(folder)


def test_a_slow_pattern_is_interrupted():
    """The clock leaves it a millisecond."""
    patterns = Patterns(count(0, 4.999).__next__)
    assert patterns.matches("target_modules", "a", "a")
    with pytest.raises(AdapterError, match="target_modules takes more than 5 s"):
        patterns.matches("target_modules", r"(a|aa)+\1$", "a" * 200 + "b")


def renamed(old, new):
    return lambda tensors: tensors.update({key.replace(old, new): tensors.pop(key) for key in [*tensors] if old in key})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[A][1].fill_(torch.nan), "q_proj.lora_A.weight' has NaN"),
        (lambda t: t[B][1].fill_(1e6), "too large for torch.float16"),
        (lambda t: t.update({A: t[A].int()}), "is torch.int32"),
        (lambda t: t.update({A: torch.zeros(4, 64)}), r"\[4, 64\], not \[4, 48\]: .* another base model"),
        (lambda t: t.pop(B), "only one of its two"),
        (lambda t: (t.pop(A), t.pop(B)), "selects 'model.layers.0.self_attn.q_proj', which has no"),
        (lambda t: t.clear(), "no LoRA factors"),
        (lambda t: t.update({f"{QUERY}.lora_magnitude_vector": t[A][0].clone()}), "vector' is not a LoRA factor"),
        (lambda t: t.update({"model.norm.weight": torch.ones(48)}), "'model.norm.weight' is not a LoRA factor"),
        (lambda t: t.update({A.removeprefix("base_model.model."): t[A].clone()}), "are the same factor"),
        (renamed("layers.1", "layers.2"), "this model does not have: .* another base model"),
        (renamed("q_proj", "wq"), "these do: down_proj, embed_tokens"),
        (renamed("mlp.", "mlp.experts.0."), "adapts an expert"),
        (lambda t: t[EMBEDDING][7].add_(0.01), "replaces the base model's weights"),
        (lambda t: t.update({EMBEDDING: t[EMBEDDING][1:].clone()}), "or adds tokens"),
    ],
)
def test_a_tensor_is_refused_by_name(read, folder, change, message):
    edit_factors(folder, change)
    with pytest.raises(AdapterError, match=message):
        read(folder)


def as_pickle(folder, content):
    (folder / WEIGHTS).unlink()
    torch.save(content, folder / "adapter_model.bin")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: (f / CONFIG_NAME).unlink(), "adapter_config.json cannot be read"),
        (lambda f: (f / CONFIG_NAME).write_text("[" * 100_000), "not valid JSON"),
        (lambda f: (f / CONFIG_NAME).write_text("[]"), "not a JSON object"),
        (lambda f: (f / CONFIG_NAME).write_text("{}"), "no peft_type"),
        (lambda f: os.truncate(f / CONFIG_NAME, 1 << 30), "the limit is"),
        (lambda f: (f / WEIGHTS).unlink(), "has no adapter_model.safetensors or"),
        (lambda f: os.truncate(f / WEIGHTS, 5000), "adapter_model.safetensors cannot be read"),
        (lambda f: os.truncate(f / WEIGHTS, 1 << 32), "the limit is .* --max-lora-rank 8"),
        (lambda f: (f / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda f: ((f / WEIGHTS).unlink(), os.mkfifo(f / WEIGHTS)), "not a regular file"),
        (lambda f: as_pickle(f, {A: f}), "holds more than tensors"),
        (lambda f: as_pickle(f, {A: 1}), "not a plain tensor"),
        (lambda f: as_pickle(f, [torch.ones(1)]), "does not hold named tensors"),
    ],
)
def test_a_bad_file_is_named_without_its_path(read, folder, change, message):
    change(folder)
    with pytest.raises(AdapterError, match=message) as error:
        read(folder)
    assert str(folder) not in str(error.value)


@pytest.mark.parametrize(
    "change",
    [
        lambda f: as_pickle(f, {key: each.clone().requires_grad_() for key, each in load_file(f / WEIGHTS).items()}),
        lambda f: edit_factors(f, renamed("lora_A.", "lora_A.default.")),
        lambda f: edit_factors(f, renamed("model.model.model.", "model.model.language_model.model.")),
        lambda f: edit_factors(f, lambda t: t.update({key: each.half() for key, each in t.items()})),
        lambda f: edit_config(f, file=CONFIG_NAME, target_modules="all-linear", an_option_of_tomorrow=None),
        lambda f: edit_config(f, file=CONFIG_NAME, task_type="SEQ_2_SEQ_LM", enable_lora=None, merge_weights=False),
        lambda f: edit_factors(f, lambda t: t.update({EMBEDDING: t[EMBEDDING].bfloat16().float()})),
        lambda f: (f / CONFIG_NAME).write_text(json.dumps(json.loads((f / CONFIG_NAME).read_text())), "utf-8-sig"),
    ],
)
def test_other_forms_give_the_same_slot_under_another_digest(base, read, saved, folder, change):
    change(folder)
    found, expected = read(folder), read(saved)
    assert (found.images, found.rank) == (expected.images, 4)
    assert content_digest(folder) == found.digest != expected.digest
    assert base_model_of(folder) == str(base)


@pytest.mark.parametrize(
    ("named", "is_other"),
    [
        ("org/Model-1B", True),
        ("mirror/model-1b-instruct", False),
        ("D:\\models\\Model-1B-Instruct\\", False),
        ("/hub/models--org--Model-1B-Instruct/snapshots/0a1b", False),
        ("", False),
    ],
)
def test_another_base_is_logged_but_a_copy_is_not(caplog, named, is_other):
    warn_of_other_base("sql", named, ["org/Model-1B-Instruct"])
    assert ("'sql' was made for" in caplog.text) == is_other


def test_peft_on_experts_is_refused(tmp_path):
    model_type, overrides = VARIANTS["qwen3-moe"]
    base = make_checkpoint(tmp_path / "base", model_type, **overrides)
    with pytest.raises(AdapterError, match="experts"):
        engines.load(base, enable_lora=True, kernels="torch").read_adapter(make_adapter(base, tmp_path / "adapter"))


def test_a_store_that_does_not_fit_is_refused_before_it_is_allocated(base):
    with pytest.raises(StartupError, match="--max-loras 255 with --max-lora-rank 512 needs"):
        engines.load(base, enable_lora=True, max_loras=255, max_lora_rank=512, slot=ProcessSlot(memory_bytes=1 << 27))
