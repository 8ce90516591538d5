"""Tests loading model files and Triton repositories."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import CACHE_DIR, oneshots
from trunkline_worker.config import StartupError
from trunkline_worker.oneshot.backends.onnx import choose_providers
from trunkline_worker.oneshot.device import DeviceContext

SIGNATURE = (
    'input [{name: "x" data_type: TYPE_INT64 dims: [-1]}]\noutput [{name: "y" data_type: TYPE_FP32 dims: [-1]}]\n'
)
BATCHED = f"max_batch_size: 4\n{SIGNATURE}"


class Difference(torch.nn.Module):
    def forward(self, first, second):
        return first - second, first.sum(1)


def run(model, *requests):
    return model.backend.run([model.backend.prepare(each, False)[0].payload for each in requests])


def repository(root, config, versions=(1,)):
    for version in versions:
        oneshots.save_onnx(root / "squares" / str(version) / "model.onnx")
    if config is not None:
        (root / "squares/config.pbtxt").write_bytes(config.encode())
    return root


def test_an_exported_program_describes_itself_and_is_batched(tmp_path):
    dynamic = {0: torch.export.Dim("batch")}
    program = torch.export.export(Difference(), (torch.ones(2, 3), torch.ones(2, 3)), dynamic_shapes=(dynamic, dynamic))
    torch.export.save(program, tmp_path / "difference.pt2")
    (model,) = oneshots.load(tmp_path / "difference.pt2")
    assert (model.config.name, model.config.max_batch_size > 1, model.config.input[1].dims) == ("difference", True, [3])
    ones = np.ones((2, 3), np.float32)
    outputs = run(model, {"first": ones[:1], "second": ones[:1]}, {"first": 3 * ones, "second": ones})
    assert (outputs[1]["OUTPUT__0"].tolist(), outputs[1]["OUTPUT__1"].tolist()) == ((2 * ones).tolist(), [9, 9])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_program_alone_and_with_tritons_numbered_names_and_reshape(tmp_path):
    (tmp_path / "difference/1").mkdir(parents=True)
    torch.jit.script(Difference()).save(path := tmp_path / "difference/1/model.pt")
    ones = np.ones((1, 2), np.float32)
    assert run(oneshots.load(path)[0], {"first": 3 * ones, "second": ones})[0]["OUTPUT__1"].tolist() == [6]
    (tmp_path / "difference/config.pbtxt").write_text("""
        backend: "pytorch" max_batch_size: 2
        input [{name: "B__1" data_type: TYPE_FP32 dims: 2}, {name: "A__0" data_type: TYPE_FP32 dims: 2}]
        output [{name: "SUM__1" data_type: TYPE_FP32 dims: 1 reshape {shape: []}}]""")
    assert run(oneshots.load(repository=tmp_path)[0], {"A__0": 3 * ones, "B__1": ones})[0]["SUM__1"].tolist() == [[6]]


@pytest.mark.parametrize(
    ("config", "versions"),
    [
        (None, [10]),
        (f"\ufeff# Saved on Windows\n\n{BATCHED}".replace("\n", "\r\n"), [10]),
        ("# Only carriage returns\rversion_policy { all {} }", [1, 2, 10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ('version_policy: { specific: { versions: [1] } } platform: "onnxruntime_onnx"', [1]),
    ],
)
def test_the_version_policy_selects_versions(tmp_path, config, versions):
    models = oneshots.load(repository=repository(tmp_path, config, (1, 2, 10, "old")))
    assert [model.version for model in models] == versions
    assert run(models[0], {"x": np.array([[2, 3]])})[0]["y"].tolist() == [[4, 9]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("max_batch_size: 4\nsequence_batching {}", "line 2: sequence_batching is not supported"),
        ('model_repository_agents { agents { name: "decrypt" } }', "model_repository_agents is not supported"),
        ("model_transaction_policy { decoupled: true }", "only a Python model can be decoupled"),
        (BATCHED.replace("INT64", "INT64 allow_ragged_batch: true"), "allow_ragged_batch is supported only"),
        (BATCHED.replace("FP32", 'FP32 label_filename: "../../labels.txt"'), "outside the repository"),
        ('parameters { key: "execution_mode" value { string_value: "fast" } }', "'fast', not a whole number"),
        ('platform: "tensorrt_plan"', "TensorRT provider"),
        ('backend: "tensorflow"', "tensorflow cannot be served"),
        ('name: "other"', "not its folder's"),
        ("max_batch_size: {", "config.pbtxt"),
        ("version_policy { specific { versions: 7 } }", "no version 7"),
        (BATCHED + "dynamic_batching { preferred_batch_size: 8 }", "preferred_batch_size"),
        (BATCHED.replace("INT64", "INT32"), "x is INT64 in the model"),
        (BATCHED.replace('"y"', '"z"'), "z is not among the model's tensors: y"),
        (SIGNATURE, r"x has shape \[-1, -1\] in the model"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, config, message):
    with pytest.raises(StartupError, match=message):
        oneshots.load(repository=repository(tmp_path, config))


def test_files_that_are_not_served(tmp_path):
    (tmp_path / "engine/1").mkdir(parents=True)
    (tmp_path / "engine/1/model.plan").touch()
    with pytest.raises(StartupError, match=r"model\.plan: .*TensorRT provider"):
        oneshots.load(repository=tmp_path)
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights.pt")
    with pytest.raises(StartupError, match="weights alone are not a model"):
        oneshots.load(tmp_path / "weights.pt")


def test_a_gpu_takes_its_providers_or_says_that_they_are_missing():
    context = DeviceContext(device=torch.device("cuda", 1), dtype=None, threads=1, cache_dir=Path())
    every = ["TensorrtExecutionProvider", "CUDAExecutionProvider"]
    chosen = choose_providers(context, {"trt_fp16_enable": "True"}, every)
    assert [(name[:4], options.get("device_id")) for name, options in chosen] == [
        ("Tens", "1"),
        ("CUDA", "1"),
        ("CPUE", None),
    ]
    with pytest.raises(StartupError, match="onnxruntime-gpu"):
        choose_providers(context, None, ["CPUExecutionProvider"])


BUDGET_PROGRAM = """
import sys
from pathlib import Path
from trunkline_worker.config import EngineConfig, OneShotConfig, ProcessSlot
from trunkline_worker.oneshot.loading.budget import load_within_budget

config = OneShotConfig(models=(sys.argv[1],))
engine = EngineConfig("", Path(sys.argv[2]), device="cpu", slot=ProcessSlot(memory_bytes=1 << 30))
models, left = load_within_budget(config, engine)
print(len(models), left.slot.memory_bytes)
load_within_budget(config, engine.with_memory(1 << 20))
"""


def test_a_language_model_gets_the_memory_that_one_shot_models_leave(tmp_path):
    """This loads in a new process, as a worker does. An old one reuses freed memory, so it may not grow at all."""
    torch.jit.script(torch.nn.Linear(4096, 4096)).save(tmp_path / "large.pt")
    command = [sys.executable, "-c", BUDGET_PROGRAM, tmp_path / "large.pt", CACHE_DIR]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "StartupError: the one-shot models take" in result.stderr
    num_models, bytes_left = map(int, result.stdout.split())
    assert (num_models, bytes_left < (1 << 30) - (50 << 20)) == (1, True)


class Named(torch.nn.Module):
    def forward(self, x, shift: torch.Tensor | None = None):
        return {"scores": x + 100, "boxes": x if shift is None else x + shift}


@pytest.mark.parametrize("file", ["model.pt", "model.pt2"])
def test_named_outputs_keep_their_names_and_are_checked_at_the_start(tmp_path, file):
    (folder := tmp_path / "named/1").mkdir(parents=True)
    ones, config = np.ones(2, np.float32), tmp_path / "named/config.pbtxt"
    if file == "model.pt":
        torch.jit.script(Named()).save(folder / file)
    else:
        torch.export.save(torch.export.export(Named(), (torch.ones(2), torch.ones(2))), folder / file)
    parts = (("input", "x"), ("input", "shift"), ("output", "boxes"), ("output", "scores"))
    text = "".join(f'{kind} {{name: "{name}" data_type: TYPE_FP32 dims: 2}}\n' for kind, name in parts)
    config.write_text(text)
    found = run(oneshots.load(repository=tmp_path)[0], {"x": ones, "shift": ones})[0]
    assert (found["boxes"].tolist(), found["scores"].tolist()) == ([2, 2], [101, 101])
    for old, new in (('"boxes"', '"labels"'), ('"scores" data_type: TYPE_FP32', '"scores" data_type: TYPE_INT64')):
        config.write_text(text.replace(old, new))
        with pytest.raises(StartupError, match=r"labels is not among|scores is FP32"):
            oneshots.load(repository=tmp_path)


def test_a_first_dimension_that_is_not_a_batch_dimension_is_not_batched(tmp_path):
    softmax = oneshots.save_onnx(tmp_path / "softmax.onnx", "(float[T] x) => (float[T] y) { y = Softmax(x) }")
    assert oneshots.load(softmax)[0].config.max_batch_size == 0
    assert oneshots.load(repository=repository(tmp_path, "# max_batch_size: 0"))[0].config.max_batch_size > 1
    assert oneshots.load(repository=repository(tmp_path, "max_batch_size: 0"))[0].config.max_batch_size == 0
