"""Reads one model's folder in a Triton model repository."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import text_format

from trunkline_protos.kserve.kserve_pb2 import ModelConfig, ModelInput, ModelOutput
from trunkline_protos.repository import to_json
from trunkline_worker.config import StartupError

PLAN_ADVICE = (
    "TensorRT engines are not supported; serve the ONNX file instead. ONNX Runtime's TensorRT provider can run it if "
    "you install TensorRT's libraries, which Trunkline's image does not have"
)
PYTHON, ENSEMBLE = "python", "ensemble"
MAX_CONFIG_BYTES = 1 << 20
MAX_LABEL_BYTES = 64 << 20

_ONNX, _TORCH, _PYTHON = ("model.onnx",), ("model.pt", "model.pt2"), ("model.py",)
_FILES = {
    "onnxruntime_onnx": _ONNX,
    "onnxruntime": _ONNX,
    "pytorch_libtorch": _TORCH,
    "pytorch": _TORCH,
    PYTHON: _PYTHON,
    ENSEMBLE: (),
}
# Settings that are not supported, as some tools write them when they are off.
_SWITCHED_OFF = re.compile(
    r"\b(?:(?:is_shape_tensor|is_non_linear_format_io) *: *false\b|"
    r"(?:batch_input|batch_output|secondary_devices) *:? *\[ *\]),?"
)


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    """One version of a model that is stored as a file, before it is loaded."""

    config: ModelConfig
    version: int
    path: Path  # An ensemble has no file, so this is its version's folder.
    has_batch_size: bool  # If `max_batch_size` was not given, the file decides whether there is a batch dimension.
    labels: dict[str, list[str]] = field(default_factory=dict)  # The class labels of each output.


def list_models(root: Path) -> list[Path]:
    try:
        return sorted(each for each in root.iterdir() if _is_model_name(each.name) and each.is_dir())
    except OSError as error:
        raise StartupError(f"--model-repository {root} cannot be read: {error.strerror}") from None


def read_model(folder: Path) -> list[ModelFile]:
    """Return each version that the model's version policy selects."""
    config, path = read_config(folder), folder / "config.pbtxt"
    # The parsed config cannot tell an explicit 0 from a missing value, so look at the text.
    is_written = path.exists() and re.search(r"(?m)^[^#\n]*\bmax_batch_size\b", _read_text(path, MAX_CONFIG_BYTES))
    labels = {
        each.name: _read_labels(_inside(folder.parent, folder, "label_filename", each.label_filename))
        for each in config.output
        if each.label_filename
    }
    return [
        ModelFile(
            config=ModelConfig.FromString(config.SerializeToString()),
            version=version,
            path=_model_file(folder / str(version), config),
            has_batch_size=bool(is_written or config.input or config.output),
            labels=labels,
        )
        for version in _versions(folder, config)
    ]


def read_config(folder: Path) -> ModelConfig:
    """Parse a model's config.pbtxt, if it has one. A setting that kserve.proto does not declare is an error."""
    path, config = folder / "config.pbtxt", ModelConfig()
    if path.exists() or path.is_symlink():
        text = _SWITCHED_OFF.sub("", _read_text(path, MAX_CONFIG_BYTES))
        try:
            to_json(text_format.Parse(text, config))  # The parser takes any number for an enum, and this does not.
        except text_format.ParseError as error:
            if any(word in text for word in ('"tensorrt_plan"', 'backend: "tensorrt"')):
                raise StartupError(f"{path}: {PLAN_ADVICE}") from None
            unknown = re.search(r'has no (?:field|value) named "?(\w+)', str(error))
            problem = f"line {error.GetLine()}: {unknown[1]} is not supported" if unknown else str(error)[:300]
            raise StartupError(f"{path}: {problem}") from None
        except (KeyError, ValueError, OverflowError) as error:
            raise StartupError(f"{path}: a setting has a value that it cannot take: {str(error)[:300]}") from None
    if config.name not in ("", folder.name):
        raise StartupError(f"{path}: its name, {config.name!r}, is not its folder's name")
    config.name = folder.name
    for runtime in filter(None, (config.platform, config.backend)):
        if runtime not in _FILES:
            advice = PLAN_ADVICE if runtime.startswith("tensorrt") else f"supported: {', '.join(_FILES)}"
            raise StartupError(f"{path}: {runtime} cannot be served: {advice}")
    if (config.platform == ENSEMBLE) != bool(config.ensemble_scheduling.step):
        raise StartupError(f'{path}: platform "ensemble" and ensemble_scheduling with a step must be given together')
    check_tensors(config, path)
    return config


def check_tensors(config: ModelConfig, source: Path) -> None:
    declared: list[ModelInput | ModelOutput] = [*config.input, *config.output]
    for each in declared:
        if not each.data_type or any(size < -1 or size == 0 for size in each.dims):
            raise StartupError(f"{source}: {each.name} needs a data_type, and dims that are positive or -1")


def _is_model_name(name: str) -> bool:
    return name.isprintable() and not name.startswith(".") and name != "__pycache__"


def _inside(root: Path, folder: Path, setting: str, name: str) -> Path:
    """Return the file that a setting names, which must be in the repository. A link that is there is followed."""
    path = Path(os.path.abspath(folder / name))
    if not path.is_relative_to(os.path.abspath(root)) or "\0" in name:
        raise StartupError(f"{folder}: {setting} {name!r} is outside the repository")
    return path


def _read_labels(path: Path) -> list[str]:
    text = _read_text(path, MAX_LABEL_BYTES).rstrip("\n")
    return text.split("\n") if text else []


def _read_text(path: Path, max_bytes: int) -> str:
    try:
        if not path.is_file() or path.stat().st_size > max_bytes:
            raise StartupError(f"{path} cannot be read: expected a file of up to {max_bytes >> 20} MiB")
        return path.read_text(json.detect_encoding(path.read_bytes()))  # Windows editors write UTF-16 or a BOM.
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"{path} cannot be read: {error}") from error


def _versions(folder: Path, config: ModelConfig) -> list[int]:
    """Apply the config's `version_policy`. The default is the latest version only."""
    present = sorted(
        int(each.name) for each in folder.iterdir() if each.is_dir() and re.fullmatch("0|[1-9][0-9]{0,17}", each.name)
    )
    if config.platform == ENSEMBLE:
        present = present or [1]  # Its version folder is empty, so git and object stores drop it.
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
    if config.platform == ENSEMBLE:
        return folder
    names = (
        [config.default_model_filename]
        if config.default_model_filename
        else _FILES.get(config.backend or config.platform, _ONNX + _TORCH + _PYTHON)
    )
    for name in names:
        if (path := _inside(folder.parent.parent, folder, "default_model_filename", name)).exists():
            return path / "model.onnx" if path.is_dir() else path  # Triton keeps a multi-file ONNX model in a folder.
    if (folder / "model.plan").exists():
        raise StartupError(f"{folder / 'model.plan'}: {PLAN_ADVICE}")
    raise StartupError(f"{folder} has no {' or '.join(names)}")
