"""Reads the settings that the families with recurrent layers have in common."""

import json
import math
from collections.abc import Mapping, Sequence

from trunkline_kernels.operands import Activation
from trunkline_kernels.recurrent import RecurrentShape
from trunkline_worker.models.blocks.recurrent import Field, RecurrentSpec, StoredLayer
from trunkline_worker.models.settings import Settings

RECURRENT, ATTENTION = "linear_attention", "full_attention"
LAYER_KINDS = {RECURRENT: RECURRENT, ATTENTION: ATTENTION, "mamba": RECURRENT, "attention": ATTENTION}
_MAMBA_CONVOLVED = Field.VALUES, Field.KEYS, Field.QUERIES
_INFINITY = {"__float__": "Infinity"}  # As transformers 5 writes it. Older versions wrote a bare Infinity.


def layer_kinds(
    config: Settings, key: str, found: Sequence[object], count: int, names: Mapping[str, str] = LAYER_KINDS
) -> list[str]:
    """What each layer is, given the value that was found for `key` and what its entries may be."""
    if len(found) != count or not all(isinstance(each, str) and each in names for each in found):
        raise config.refuse(key, f"expected one of {', '.join(map(json.dumps, names))} for each of {count} layers")
    return [names[str(each)] for each in found]


def require_silu(config: Settings, key: str) -> None:
    if config.activation(key, "silu") is not Activation.SILU:
        raise config.refuse(key, 'recurrent layers support only "silu"')


def heads(config: Settings, key_heads_key: str, value_heads_key: str) -> tuple[int, int]:
    num_key_heads, num_value_heads = config.size(key_heads_key), config.size(value_heads_key)
    if num_value_heads % num_key_heads:
        raise config.refuse(key_heads_key, f"it must divide {value_heads_key}, which is {num_value_heads}")
    return num_key_heads, num_value_heads


def mamba(config: Settings, prefix: str, shape: RecurrentShape, norm_eps: float, limits_key: str) -> RecurrentSpec:
    return RecurrentSpec(
        prefix=prefix,
        hidden_size=config.size("hidden_size"),
        shape=shape,
        norm_eps=norm_eps,
        step_limits=_step_limits(config, limits_key),
        projections=(StoredLayer("in_proj", (Field.GATES, *_MAMBA_CONVOLVED, Field.STEPS)),),
        conv=StoredLayer("conv1d", _MAMBA_CONVOLVED),
    )


def _step_limits(config: Settings, key: str) -> tuple[float, float]:
    match [math.inf if each == _INFINITY else each for each in config.get(key, [0, math.inf])]:
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high and low < math.inf:
            return float(low), float(high)
    raise config.refuse(key, "expected a lower and an upper limit, neither of them negative")
