"""Loads one-shot models from Hugging Face names and from model files."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from trunkline_protos.kserve.kserve_pb2 import TYPE_STRING, ModelConfig
from trunkline_protos.tensors import config_type_of
from trunkline_worker.config import BatchingConfig, OneShotConfig, StartupError
from trunkline_worker.oneshot.backend import DATATYPES, LoadedBackend, OneShotModel
from trunkline_worker.oneshot.backends.tensor import Graph
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.loading import digests, hints, signature, sizing
from trunkline_worker.oneshot.loading.kinds import ModelKind, find_kind
from trunkline_worker.oneshot.loading.repository import PLAN_ADVICE, ModelFile

logger = logging.getLogger(__name__)

_UNMEASURED_BATCH_SIZE = 2**30  # Stands in for `max_batch_size` until the real one has been measured.


def load_one_shot_models(config: OneShotConfig, context: DeviceContext) -> list[OneShotModel]:
    """Load the models named on the command line."""
    with explain_failures(context):
        models = [
            replace(_load_named(model, config, context), aliases=config.names.get(model, ())[1:])
            for model in config.models
        ]
    names = [model.config.name for model in models]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise StartupError(f"two models are both called {min(repeated)}")
    return models


@contextlib.contextmanager
def explain_failures(context: DeviceContext) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise StartupError(f"{error.name} is not installed; in a clone, run: pip install '.[oneshot]'") from error
    except torch.OutOfMemoryError as error:
        raise StartupError(f"{context.device} ran out of memory while loading; serve fewer models on it") from error


def _config_from_flags(name: str, flags: BatchingConfig) -> ModelConfig:
    """Build the Triton config of a model that has no config.pbtxt, from the batching flags."""
    config = ModelConfig(name=name, max_batch_size=flags.max_batch_size or 0)
    config.instance_group.add(count=flags.instance_count)
    batching = config.dynamic_batching
    batching.preferred_batch_size.extend(flags.preferred_batch_size)
    batching.max_queue_delay_microseconds = flags.max_queue_delay_microseconds
    batching.priority_levels = flags.priority_levels
    policy = batching.default_queue_policy
    policy.max_queue_size = flags.max_queue_size
    policy.default_timeout_microseconds = flags.queue_timeout_microseconds
    policy.allow_timeout_override = True
    return config


def _load_named(model: str, options: OneShotConfig, context: DeviceContext) -> OneShotModel:
    """Load a model that the command line names: a file, a local folder or a Hugging Face id."""
    hub = options.hubs.get(model)
    kind, path = find_kind(model, hub), Path(os.path.expanduser(model))
    has_batch_size = options.batching.max_batch_size is not None
    name, *_ = options.names.get(model) or [path.stem if kind is ModelKind.FILE else model]
    config = _config_from_flags(name, options.batching)
    if kind is ModelKind.FILE:
        return load_file(ModelFile(config=config, version=1, path=path, has_batch_size=has_batch_size), context)

    # Imported here because transformers is slow to import, and optional.
    from trunkline_worker.oneshot.backends import cpu_linear
    from trunkline_worker.oneshot.loading.huggingface import load_hub_model

    if (
        kind is not ModelKind.IMAGE_CLASSIFIER
        and context.device.type == "cpu"
        and context.dtype in (None, torch.float32)
    ):
        context = replace(context, uses_kernels=cpu_linear.should_use_kernels(context.threads))
    context.set_up_thread()
    config.platform = "huggingface"
    config.max_batch_size = config.max_batch_size or (1 if has_batch_size else _UNMEASURED_BATCH_SIZE)
    sizing.check_settings(config)
    loaded = load_hub_model(model, kind, context, hub)
    for input_name in loaded.input_names:
        config.input.add(name=input_name, data_type=TYPE_STRING, dims=[1])
    try:
        outputs = loaded.backend.run([loaded.backend.sample().payload])[0]
    except Exception as error:
        raise StartupError(f"{model} loads but cannot run: {error}") from error
    for output_name, array in outputs.items():
        config.output.add(name=output_name, data_type=config_type_of(DATATYPES[array.dtype]), dims=array.shape[1:])
    return _size_batches(loaded, config, context, version=1, kind=kind, has_batch_size=has_batch_size)


def load_file(file: ModelFile, context: DeviceContext) -> OneShotModel:
    config, path, has_batch_size = file.config, file.path, file.has_batch_size
    graph = _load_graph(file, context)
    if not has_batch_size:
        can_batch = signature.can_batch(graph, config)
        config.max_batch_size = _UNMEASURED_BATCH_SIZE if can_batch else 0
        has_batch_size = not can_batch
    config.platform = graph.platform
    sizing.check_settings(config)
    loaded = LoadedBackend(
        backend=signature.bind(graph, config),
        # This includes external weights, such as model.onnx.data.
        files=sorted(each for each in path.parent.iterdir() if each.name.startswith(path.name) and each.is_file()),
        description=graph.platform,
        labels=file.labels,
    )
    return _size_batches(
        loaded, config, context, version=file.version, kind=ModelKind.FILE, has_batch_size=has_batch_size
    )


def _load_graph(file: ModelFile, context: DeviceContext) -> Graph:
    config, path, tensorrt = file.config, file.path, hints.tensorrt_options(file.config)
    if path.suffix in (".plan", ".engine", ".trt"):
        raise StartupError(f"{path}: {PLAN_ADVICE}")
    if not path.is_file():
        raise StartupError(f"{path} is not a file")
    context.set_up_thread()
    if path.suffix == ".onnx" or "onnx" in config.platform + config.backend:
        from trunkline_worker.oneshot.backends.onnx import OnnxGraph

        return OnnxGraph(path, context, tensorrt, config)
    if tensorrt is not None:
        raise StartupError(f"{config.name}: the TensorRT accelerator needs an ONNX model")
    from trunkline_worker.oneshot.backends.torch_files import TorchGraph

    return TorchGraph(path, context, len(config.input))


def _size_batches(
    loaded: LoadedBackend,
    config: ModelConfig,
    context: DeviceContext,
    *,
    version: int,
    kind: ModelKind,
    has_batch_size: bool,
) -> OneShotModel:
    """Measure a backend's batch limits, which is the last step of loading any model."""
    limits, row_seconds = sizing.measure(loaded.backend, config, has_batch_size, loaded.max_length)
    if config.max_batch_size:
        batching = f"batches of up to {limits.max_rows} rows"
    else:
        batching = "no batching, because it is not known to have a batch dimension"
    if loaded.max_length:
        batching += f" and {limits.max_tokens} tokens, texts of up to {loaded.max_length} tokens"
    logger.info(
        f"Loaded {config.name} version {version}: task {kind.value}, {loaded.description}, device {context.device}, "
        f"threads {context.threads}, {batching}"
    )
    return OneShotModel(
        config=config,
        version=version,
        task=kind.value,
        revision=f"{version}:{digests.digest(loaded.files)}",
        canonical_revision=f"{version}:{digests.canonical_digest(loaded.files)}",
        backend=loaded.backend,
        limits=limits,
        row_seconds=row_seconds,
        device=str(context.device),
        set_up_thread=context.set_up_thread,
        max_length=loaded.max_length,
        labels=loaded.labels,
        gpu_uuid=context.gpu_uuid,
    )
