"""What a family with a vision tower provides. `config` and `processor` are transformers' objects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trunkline_protos.images.layout import ImageLayout
from trunkline_worker.models.towers.network import Network, Shape, Tile
from trunkline_worker.models.towers.weights import TowerWeights


@dataclass(frozen=True, kw_only=True)
class TowerFamily:
    processor: str  # The name of its image processor in transformers.
    describe: Callable[[Any, Any], tuple[ImageLayout, Shape]]  # From the config and the processor.
    tiles: Callable[[Any, Mapping[str, Any]], list[Tile]]  # From the config and the processor's arrays for one image.
    load: Callable[[Any, Shape, TowerWeights], Network]
