"""Shares a worker's memory: one-shot models load first, and the language model's KV cache gets what they leave."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch

from trunkline_kernels.driver import DRIVER
from trunkline_kernels.encoder.operations import EncoderKernels
from trunkline_worker import resources
from trunkline_worker.config import EngineConfig, OneShotConfig, StartupError
from trunkline_worker.oneshot.backend import DecoderEngine, OneShotModel, OpenDecoder
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.loading.loader import load_one_shot_models
from trunkline_worker.runtime.devices import find_gpu
from trunkline_worker.units import gibibytes


def load_within_budget(
    config: OneShotConfig,
    engine: EngineConfig,
    open_gpu_kernels: Callable[..., EncoderKernels] | None = None,
    has_language_model: bool = True,
    open_decoder: OpenDecoder | None = None,
    load_repository: Callable[[DeviceContext, list[OneShotModel]], None] = lambda context, named: None,
) -> tuple[list[OneShotModel], EngineConfig]:
    """Load the one-shot models. Returns them, and the engine's config with their memory taken off its budget.

    Beside a language model, --quantization is for that model alone, so that it does not change any embeddings.
    """
    quantization = "" if has_language_model else engine.quantization or ""
    if quantization not in ("", "int8"):
        raise StartupError(f"--quantization {quantization} applies to none of these models; encoders take only int8")
    share = find_gpu(engine, DRIVER)
    device = torch.device("cpu") if share is None else torch.device("cuda", share.index)
    dtype = None if engine.dtype == "auto" else getattr(torch, engine.dtype)
    decoders: list[DecoderEngine] = []
    context = DeviceContext(
        device=device,
        dtype=dtype,
        threads=engine.threads or resources.count_threads(),
        cache_dir=engine.cache_dir,
        quantization=quantization,
        open_decoder=open_decoder and partial(_open_and_list, open_decoder, decoders),
        open_gpu_kernels=open_gpu_kernels
        and partial(open_gpu_kernels, DRIVER, device.index, engine.cache_dir / "kernels"),
    )
    if share is None:
        process, budget = psutil.Process(), engine.slot.memory_bytes or resources.available_memory()
        before = process.memory_info().rss
        load_repository(context, models := _load(config, context))
        # A KV cache becomes resident only as it fills. The pages that start-up has touched are counted twice.
        cache_bytes = sum(each.kv_cache_bytes for each in decoders)
        remaining = _remaining(budget, max(0, process.memory_info().rss - before) + cache_bytes)
        return models, engine.with_memory(remaining)

    cuda: Any = torch.cuda
    free, total = cuda.mem_get_info(device)
    load_repository(context, models := _load(config, context))
    # The driver's count includes ONNX Runtime's memory, which torch does not see.
    used = max(0, free - cuda.mem_get_info(device)[0])
    budget = int(total * share.fraction)
    # Sizing the KV cache subtracts what torch has allocated, so that is added back here to count it only once.
    remaining = _remaining(budget, used) + cuda.memory_allocated(device)
    return models, replace(engine, slot=replace(engine.slot, gpu_memory_left=min(1.0, remaining / budget)))


def _open_and_list(open_decoder: OpenDecoder, decoders: list[DecoderEngine], *arguments: Any) -> DecoderEngine:
    decoders.append(open_decoder(*arguments))
    return decoders[-1]


def _load(config: OneShotConfig, context: DeviceContext) -> list[OneShotModel]:
    """A quantized model gets a revision of its own, so that a router never mixes its answers with the original's."""
    models = load_one_shot_models(config, context)
    if not (name := context.quantization):
        return models
    if not any(model.limits.is_packed for model in models):
        raise StartupError("--quantization applies to none of these models; it is for language models and encoders")
    return [
        replace(each, revision=f"{each.revision}-{name}", canonical_revision=f"{each.canonical_revision}-{name}")
        if each.limits.is_packed
        else each
        for each in models
    ]


def _remaining(budget: int, used: int) -> int:
    if used >= budget:
        raise StartupError(f"the one-shot models take {gibibytes(used)}, but this worker has only {gibibytes(budget)}")
    return budget - used
