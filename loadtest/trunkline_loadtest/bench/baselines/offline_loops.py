"""Loops that embed batches of texts in this process, on the CPU: what a user would write instead of serving."""

import importlib
import importlib.util
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from trunkline_loadtest.errors import BenchError
from trunkline_worker.resources import count_threads

Loop = Callable[[Sequence[str]], object]  # Tokenizes a batch, runs the model and takes each text's mean.
_BATCH_TOKENS = (128, 256, 512, 1024, 2048)
_INPUTS = ["input_ids", "attention_mask"]


def load_loops(model: str, onnx_file: Path | None, progress: Callable[[str], None]) -> dict[str, Loop]:
    """Return a loop for each library that is installed. Without `onnx_file`, the model is exported."""
    torch.set_num_threads(count_threads())
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        networks = {name: transformers.AutoModel.from_pretrained(model, dtype=name) for name in ("float32", "bfloat16")}
    except (OSError, ValueError) as error:
        raise BenchError(f"the offline loop cannot load {model}: {error}") from error

    def run_torch(network: Any, texts: Sequence[str]) -> object:
        with torch.inference_mode():
            return network(**tokenizer(list(texts), return_tensors="pt", padding=True))[0].mean(1)

    def tokenize(names: Sequence[str], texts: Sequence[str]) -> dict[str, Any]:
        batch = tokenizer(list(texts), return_tensors="np", padding=True, return_token_type_ids=True)
        return {name: batch[name] for name in names}

    loops: dict[str, Loop] = {f"transformers in {name}": partial(run_torch, each) for name, each in networks.items()}
    with tempfile.TemporaryDirectory() as folder:
        for package, load in (("onnxruntime", _onnx_runtime), ("openvino", _openvino)):
            if importlib.util.find_spec(package) is None:
                progress(f"{package} is not installed, so its loop is left out")
                continue
            try:
                onnx_file = onnx_file or _export(networks["float32"], Path(folder))
                loops |= load(importlib.import_module(package), str(onnx_file), tokenize)
            except Exception as error:  # Exporters and runtimes raise many kinds of exception.
                progress(f"The {package} loop is left out: {' '.join(str(error).split())[:300]}; try --onnx")
    return loops


def _export(network: Any, folder: Path) -> Path:
    class States(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
            return self.network(input_ids=input_ids, attention_mask=attention_mask)[0]

    sample, axes = torch.ones(2, 8, dtype=torch.int64).tril(6), {name: {0: "texts", 1: "tokens"} for name in _INPUTS}
    with warnings.catch_warnings(action="ignore"):
        path = folder / "model.onnx"
        torch.onnx.export(States().eval(), (sample, sample), path, input_names=_INPUTS, dynamic_axes=axes, dynamo=False)
    return path


def _onnx_runtime(package: Any, path: str, tokenize: Callable[..., Any]) -> dict[str, Loop]:
    options = package.SessionOptions()
    options.intra_op_num_threads = count_threads()
    session = package.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return {"ONNX Runtime": lambda texts: session.run(None, tokenize(names, texts))[0].mean(1)}


def _openvino(package: Any, path: str, tokenize: Callable[..., Any]) -> dict[str, Loop]:
    """Its two modes: all threads on one batch, or the batch divided among streams."""

    def loop(hint: str) -> Loop:
        compiled = package.Core().compile_model(path, "CPU", {"PERFORMANCE_HINT": hint})
        names, queue = [each.any_name for each in compiled.inputs], package.AsyncInferQueue(compiled)
        queue.set_callback(lambda request, _: request.get_output_tensor(0).data.mean(1))

        def run(texts: Sequence[str]) -> None:
            for stream in range(min(len(queue), len(texts))):
                queue.start_async(tokenize(names, texts[stream :: len(queue)]))
            queue.wait_all()

        return run

    return {f"OpenVINO for {hint.lower()}": loop(hint) for hint in ("LATENCY", "THROUGHPUT")}


def texts_per_second(loop: Loop, batch: Sequence[str], seconds: float) -> float:
    started, count = time.perf_counter(), 0
    while not count or time.perf_counter() - started < seconds:
        loop(batch)
        count += len(batch)
    return count / (time.perf_counter() - started)


def best_batch(loop: Loop, next_text: Callable[[], str], tokens: int, seconds: float) -> list[str]:
    """Return a batch of the loop's fastest size. It tries no larger size once a batch takes `seconds`."""
    trials = []
    for size in dict.fromkeys(max(1, each // tokens) for each in _BATCH_TOKENS):
        loop(batch := [next_text() for _ in range(size)])  # The first run of a shape may compile it.
        trials.append((speed := texts_per_second(loop, batch, seconds / len(_BATCH_TOKENS)), batch))
        if size / speed > seconds:
            break
    return max(trials)[1]
