"""The shape of a decoder, whichever family it comes from."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trunkline_kernels.operations import Activation
from trunkline_worker.config import StartupError

_T = TypeVar("_T", int, float, bool, str, list[Any], dict[str, Any])
_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


def lfs_hint(path: Path) -> str:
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

    @classmethod
    def read(cls, path: Path) -> "Settings":
        values = read_json(path)
        if not isinstance(values, dict):
            raise StartupError(f"{path} must hold a JSON object")
        return cls(values, path.name)

    def get(self, key: str, default: _T) -> _T:
        """The value, which must be of the default's type. Null counts as absent."""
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

    def activation(self, key: str, default: str) -> Activation:
        if (name := self.get(key, default)) not in _ACTIVATIONS:
            raise self.refuse(key, f"supported: {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def refuse(self, key: str, reason: str) -> StartupError:
        found = f"= {json.dumps(self.values[key])[:200]}" if key in self.values else "is missing"
        return StartupError(f"{self.source}: {key} {found} ({reason})")


@dataclass(frozen=True)
class Rope:
    inverse_frequencies: tuple[float, ...]
    magnitude: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    activation: Activation
    gated: bool
    tied_embeddings: bool
    windows: tuple[int | None, ...]  # One for each layer.
    attention_scales: tuple[float, ...]  # One for each layer.
    rope: Rope | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    def outline(self) -> str:
        """What decides the model's output besides its weights, rounded so that every machine writes the same."""
        rope = self.rope and f"{sum(map(math.log, self.rope.inverse_frequencies)):.4g} {self.rope.magnitude:.4g}"
        scales = [f"{scale:.4g}" for scale in self.attention_scales]
        return repr(
            (self.num_heads, self.num_kv_heads, self.norm_eps, self.activation.name, self.windows, scales, rope)
        )

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def qkv_size(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim

    @property
    def up_size(self) -> int:
        return self.intermediate_size * (2 if self.gated else 1)

    @property
    def num_layer_weights(self) -> int:
        """In the matrices of all layers together."""
        width = self.qkv_size + self.num_heads * self.head_dim + self.up_size + self.intermediate_size
        return self.num_layers * self.hidden_size * width

    @property
    def num_head_weights(self) -> int:
        return self.vocab_size * self.hidden_size
