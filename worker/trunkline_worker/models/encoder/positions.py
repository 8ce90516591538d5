"""The three ways in which encoders know positions: learned embeddings, RoPE, and a bias for each distance."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline_worker.models.blocks.rope import Rope
from trunkline_worker.models.encoder.config import EncoderConfig

Text = Sequence[Any]  # It starts with the token ids, and then the token type ids.
_FARTHEST_BUCKET = 128  # MPNet gives all distances from here on the same bias.


def pack_inputs(texts: Sequence[Text], config: EncoderConfig, uses_type_ids: bool, out: NDArray[np.int32]) -> None:
    """Fill out [4, rows] with each token's id, its row in the table of types and positions, and its text's bounds.

    Rows after the texts become texts of one token. Kernels check no index, so any that is out of range raises here.
    """
    lengths = np.array([len(text[0]) for text in texts])
    ends = lengths.cumsum()
    ids, starts = np.concatenate([text[0] for text in texts]), np.repeat(ends - lengths, lengths)
    count = len(ids)
    places = np.arange(count) - starts
    if config.padding_id is not None:
        is_real = ids != config.padding_id
        seen = is_real.cumsum()
        places = (seen - (seen - is_real)[starts]) * is_real + config.padding_id
    _check("token id", ids, config.vocab_size)
    _check("position", np.append(places, lengths - 1), config.num_positions)
    if uses_type_ids and config.num_token_types:
        types = np.concatenate([text[1] for text in texts]).astype(np.int64)
        _check("token type id", types, config.num_token_types)
        places += types * config.num_positions
    out[:, :count] = ids, places, starts, np.repeat(ends, lengths)
    if count < out.shape[1]:
        out[:2, count:] = 0
        out[2:, count:] = np.arange(count, out.shape[1]) + np.arange(2)[:, None]


def _check(name: str, indices: NDArray[Any], size: int) -> None:
    if indices.max() >= size:
        raise IndexError(f"the {name} {indices.max()} is out of range, because the model has {size}")


def bias_by_offset(buckets: Tensor, num_positions: int) -> Tensor:
    """Expand MPNet's table [buckets, heads] to [heads, 2 * positions - 1].

    Keys on each side of the query have half of the buckets: one for each near distance, then logarithmic ones.
    """
    offsets, per_side = torch.arange(1 - num_positions, num_positions), len(buckets) // 2
    distances, num_near = offsets.abs(), per_side // 2
    fraction = (distances.clamp(min=num_near) / num_near).log() / math.log(_FARTHEST_BUCKET / num_near)
    far = (num_near + (fraction * (per_side - num_near)).long()).clamp(max=per_side - 1)
    return buckets[torch.where(distances < num_near, distances, far) + per_side * (offsets > 0)].T


def rope_table(theta: float, head_dim: int, num_positions: int) -> Tensor:
    return Rope(tuple((1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)).tolist())).table(num_positions)
