"""What a plan is asked for: a model, its traffic, latency targets and prices."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trunkline_loadtest.bench.sweep.load import LatencyGoal
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.simulator.replica import LENGTH_SPREAD, Lengths
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.families.registry import parse_config
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.towers.memory import TowerMemory, estimate_tower
from trunkline_worker.models.weights.hub import fetch
from trunkline_worker.models.weights.quantized import QuantizationScheme
from trunkline_worker.models.weights.quantized_config import MODELOPT_FILE, parse_scheme

MAX_CONFIG_BYTES = 16 << 20
_USUAL = Lengths(prompt=1024, output=256)


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str  # As `trunkline serve` takes it. It is a placeholder if only a loose config file is known.
    is_local: bool
    folder: Path | None
    config: Settings
    shape: ModelConfig
    scheme: QuantizationScheme | None

    @property
    def is_16_bit(self) -> bool:
        places = self.config.values, self.config.get("text_config", {})
        return any(each.get(key) in ("bfloat16", "float16") for each in places for key in ("dtype", "torch_dtype"))

    def lengths(self, prompt: int | None, output: int | None, context: int | None) -> Lengths:
        """A length that is not given is the usual one, or less if the model's context needs that."""
        limit = (self.shape.long_context or self.shape).max_positions
        if context and context > limit:
            raise BenchError(f"--context {context} is more than the model's {limit} positions")
        if not prompt and not output:
            total = context or min(_USUAL.total, self.shape.max_positions)
            output = max(1, total * _USUAL.output // _USUAL.total)
            return Lengths(max(1, total - output), output)
        prompt = prompt or max(1, min(_USUAL.prompt, limit - (output or 0)))
        output = output or max(1, min(_USUAL.output, limit - prompt))
        if prompt + output > limit:
            raise BenchError(f"{prompt} prompt and {output} output tokens are more than the model's {limit} positions")
        return Lengths(prompt, output)

    def quantizations(self, asked: Sequence[str] | None, default: tuple[str, ...]) -> tuple[str, ...]:
        """From the most precise, which is "", to the least."""
        if self.scheme and asked:
            raise BenchError(f"--quantization: the checkpoint is quantized already, with {self.scheme.method}")
        if self.scheme:
            return (self.scheme.method,)
        return tuple(name for name in ("", "int8", "fp8", "int4") if (name or "none") in asked) if asked else default


@dataclass(frozen=True, kw_only=True)
class Question:
    model: Model
    lengths: Lengths
    rate: float | None
    goal: LatencyGoal
    prices: Mapping[str, float]  # For an hour of one GPU or CPU machine.
    quantizations: tuple[str, ...]
    memory_share: float

    @cached_property
    def shape(self) -> ModelConfig:
        return self.model.shape.for_context(self.lengths.total)

    @cached_property
    def tower(self) -> TowerMemory | None:
        return estimate_tower(self.model.config, self.shape)

    @property
    def longest(self) -> int:
        return min(int(self.lengths.total * (1 + LENGTH_SPREAD)), self.shape.max_positions)


def read_model(given: str) -> Model:
    path = Path(os.path.expanduser(given))
    folder: Path | None
    if not path.is_file():
        if given.endswith(".json") and not path.is_dir():
            raise BenchError(f"{given} is not a file")
        name, is_local, folder = given, path.is_dir(), fetch(given, ["config.json", MODELOPT_FILE])
        path = folder / "config.json"
    elif path.name == "config.json":
        name, is_local, folder = str(path.absolute().parent), True, path.parent
    else:
        name, is_local, folder = "MODEL", False, None
    if path.is_file() and path.stat().st_size > MAX_CONFIG_BYTES:
        raise BenchError(f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MiB, so it is not a model's config.json")
    config = Settings.read(path)
    shape, scheme = parse_config(config), parse_scheme(config, folder)
    return Model(name=name, is_local=is_local, folder=folder, config=config, shape=shape, scheme=scheme)
