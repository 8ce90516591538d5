"""Typed reading of a checkpoint's JSON files. Each refusal names the file, the key and its value."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any, TypeVar

from trunkline_kernels.operands import Activation
from trunkline_worker.config import StartupError

_T = TypeVar("_T", int, float, bool, str, list[Any], dict[str, Any])
_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


def lfs_hint(path: Path) -> str:
    """Advice to append to an error, if the file is a Git LFS pointer instead of the real content."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            return "; it is a Git LFS pointer, so run `git lfs pull`"
    return ""


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}{lfs_hint(path)}") from error


class Settings:
    """A JSON object from a checkpoint. A value of the wrong type is refused by name."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.values = values
        self.source = source
        self.keys_read: set[str] = set()

    @classmethod
    def read(cls, path: Path) -> "Settings":
        values = read_json(path)
        if not isinstance(values, dict):
            raise StartupError(f"{path} must hold a JSON object")
        return cls(values, path.name)

    def with_defaults(self, **defaults: object) -> "Settings":
        """A family's defaults for the keys that the file leaves out. An explicit null is kept."""
        return self.with_values(**(defaults | self.values))

    def with_values(self, **values: object) -> "Settings":
        """A copy with these keys set. What is read from it counts as read from this one."""
        copy = Settings(self.values | values, self.source)
        copy.keys_read = self.keys_read
        return copy

    def get(self, key: str, default: _T) -> _T:
        """The value, which must be of the default's type. Null counts as absent."""
        self.keys_read.add(key)
        value = self.values.get(key)
        if value is None:
            return default
        kind = type(default)
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.refuse(key, f"expected {kind.__name__}")
        return kind(value)

    def size(self, key: str, default: int = 0) -> int:
        if (value := self.get(key, default)) <= 0:
            raise self.refuse(key, "expected a positive integer")
        return value

    def positive(self, key: str, default: float = 0.0) -> float:
        if not 0 < (value := self.get(key, float(default))) < math.inf:
            raise self.refuse(key, "expected a positive number")
        return value

    def require(self, key: str, value: _T) -> None:
        """Refuse any other value. The key may be left out."""
        if self.get(key, value) != value:
            raise self.refuse(key, f"only {json.dumps(value)} is supported")

    def activation(self, key: str, default: str) -> Activation:
        if (name := self.get(key, default)) not in _ACTIVATIONS:
            raise self.refuse(key, f"supported: {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def refuse(self, key: str, reason: str) -> StartupError:
        found = f"= {json.dumps(self.values[key])[:200]}" if key in self.values else "is missing"
        return StartupError(f"{self.source}: {key} {found} ({reason})")
