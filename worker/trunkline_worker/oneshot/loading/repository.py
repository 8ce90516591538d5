"""Reads a Triton model repository."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import text_format

from trunkline_protos.kserve.kserve_pb2 import ModelConfig, ModelInput, ModelOutput
from trunkline_worker.config import StartupError

PLAN_ADVICE = (
    "TensorRT engines are not supported; serve the ONNX file instead. ONNX Runtime's TensorRT provider can run it if "
    "you install TensorRT's libraries, which Trunkline's image does not have"
)

_ONNX, _TORCH = ("model.onnx",), ("model.pt", "model.pt2")
_FILES = {"onnxruntime_onnx": _ONNX, "onnxruntime": _ONNX, "pytorch_libtorch": _TORCH, "pytorch": _TORCH}
_TENSORRT_OPTIONS = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "trt_engine_cache_enable": "trt_engine_cache_enable",
    "trt_engine_cache_path": "trt_engine_cache_path",
}


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    """One version of a model that is stored as a file, before it is loaded."""

    config: ModelConfig
    version: int
    path: Path
    has_batch_size: bool  # If `max_batch_size` was not given, the file decides whether there is a batch dimension.
    labels: dict[str, list[str]] = field(default_factory=dict)  # The class labels of each output.


def read_repository(root: Path) -> Iterator[ModelFile]:
    """Yield each version of each model that the repository's version policies select."""
    folders = sorted(each for each in root.iterdir() if each.is_dir() and each.name[0] != ".") if root.is_dir() else []
    if not folders:
        raise StartupError(f"--model-repository {root}: expected a folder with one subfolder per model")
    for folder in folders:
        config, path = _read_config(folder), folder / "config.pbtxt"
        # The parsed config cannot tell an explicit 0 from a missing value, so look at the text.
        is_written = path.exists() and re.search(r"(?m)^[^#\n]*\bmax_batch_size\b", _read_text(path))
        has_batch_size = bool(is_written or config.input or config.output)
        labels = {
            each.name: re.split(r"\r\n?|\n", _read_text(folder / each.label_filename).rstrip("\r\n"))
            for each in config.output
            if each.label_filename
        }
        for version in _versions(folder, config):
            version_config = ModelConfig()
            version_config.CopyFrom(config)
            yield ModelFile(
                config=version_config,
                version=version,
                path=_model_file(folder / str(version), config),
                has_batch_size=has_batch_size,
                labels=labels,
            )


def tensorrt_options(config: ModelConfig) -> dict[str, str] | None:
    """Return the options for ONNX Runtime's TensorRT provider, or None if the config does not ask for it."""
    options = None
    for accelerator in config.optimization.execution_accelerators.gpu_execution_accelerator:
        if accelerator.name != "tensorrt":
            raise StartupError(f"{config.name}: the accelerator {accelerator.name!r} is not supported; use tensorrt")
        options = {}
        for key, value in accelerator.parameters.items():
            if key == "precision_mode" and value in ("FP16", "FP32"):
                options["trt_fp16_enable"] = str(value == "FP16")
            elif key in _TENSORRT_OPTIONS:
                options[_TENSORRT_OPTIONS[key]] = value
            else:
                raise StartupError(f"{config.name}: TensorRT's {key} = {value!r} is not supported")
    return options


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))  # Windows editors write UTF-16 or a byte-order mark.
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"{path} cannot be read: {error}") from error


def _read_config(folder: Path) -> ModelConfig:
    """Parse a model's config.pbtxt, if it has one. A setting that is not supported is an error."""
    path, config = folder / "config.pbtxt", ModelConfig()
    if path.exists() or path.is_symlink():
        # These settings are not supported, but some tools write them out as false, which is harmless.
        text = re.sub(
            r"\b(optional|allow_ragged_batch|is_shape_tensor|preserve_ordering)\s*:\s*false\b,?", "", _read_text(path)
        )
        try:
            text_format.Parse(text, config)
        except text_format.ParseError as error:
            if any(word in text for word in ('"tensorrt_plan"', 'backend: "tensorrt"')):
                raise StartupError(f"{path}: {PLAN_ADVICE}") from None
            unknown = re.search(r'has no (?:field|value) named "?(\w+)', str(error))
            problem = f"line {error.GetLine()}: {unknown[1]} is not supported" if unknown else str(error)
            raise StartupError(f"{path}: {problem}") from None
    if config.name not in ("", folder.name):
        raise StartupError(f"{path}: its name, {config.name!r}, is not its folder's name")
    config.name = folder.name
    for runtime in filter(None, (config.platform, config.backend)):
        if runtime not in _FILES:
            advice = PLAN_ADVICE if runtime.startswith("tensorrt") else f"supported: {', '.join(_FILES)}"
            raise StartupError(f"{path}: {runtime} cannot be served: {advice}")
    declared: list[ModelInput | ModelOutput] = [*config.input, *config.output]
    for each in declared:
        if not each.data_type or any(size < -1 or size == 0 for size in each.dims):
            raise StartupError(f"{path}: {each.name} needs a data_type, and dims that are positive or -1")
    return config


def _versions(folder: Path, config: ModelConfig) -> list[int]:
    """Apply the config's `version_policy`. The default is the latest version only."""
    present = sorted(
        int(each.name) for each in folder.iterdir() if each.is_dir() and re.fullmatch("0|[1-9][0-9]{0,17}", each.name)
    )
    policy = config.version_policy
    if policy.HasField("specific"):
        if missing := set(policy.specific.versions) - set(present):
            raise StartupError(f"{folder} has no version {min(missing)}, which its version_policy names")
        present = sorted(set(policy.specific.versions))
    elif not policy.HasField("all"):
        present = present[-(policy.latest.num_versions or 1) :]
    if not present:
        raise StartupError(f"{folder} has no version folder, such as 1")
    return present


def _model_file(folder: Path, config: ModelConfig) -> Path:
    names = (
        [config.default_model_filename]
        if config.default_model_filename
        else _FILES.get(config.platform or config.backend, _ONNX + _TORCH)
    )
    for name in names:
        if (path := folder / name).exists():
            return path / "model.onnx" if path.is_dir() else path  # Triton keeps a multi-file ONNX model in a folder.
    if (folder / "model.plan").exists():
        raise StartupError(f"{folder / 'model.plan'}: {PLAN_ADVICE}")
    raise StartupError(f"{folder} has no {' or '.join(names)}")
