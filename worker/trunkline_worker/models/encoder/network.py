"""An encoder's forward pass over packed texts. The weights can be shared by several kernels of one kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from trunkline_kernels.encoder.operations import BidirectionalSpec, EncoderKernels, TextBounds
from trunkline_kernels.operands import Matrix, Norm
from trunkline_kernels.operations import Kernels
from trunkline_worker.models.encoder.config import EncoderConfig, HeadConfig, LayerConfig, Task
from trunkline_worker.models.encoder.positions import bias_by_offset, rope_table
from trunkline_worker.models.encoder.weights import EncoderWeights


class Buffers:
    """The activations of a pass of up to `capacity` tokens."""

    def __init__(self, config: EncoderConfig, kernels: Kernels, capacity: int) -> None:
        def allocate(width: int) -> Tensor:
            return torch.empty(capacity * width, dtype=kernels.activation_dtype, device=kernels.device)

        self.inputs = torch.zeros(4 * capacity, dtype=torch.int32, device=kernels.device)
        self.residual, self.delta = allocate(config.hidden_size), allocate(config.hidden_size)
        self.hidden = allocate(config.hidden_size) if config.is_pre_norm else self.residual
        # Attention and the MLP take turns with this one, so that more of a pass stays in the cache.
        self.wide = allocate(max(4 * config.hidden_size, config.inner_size))
        self.product = allocate(config.up_size)
        self._width = config.hidden_size

    def inputs_of(self, count: int) -> Tensor:
        """What `pack_inputs` fills."""
        return _rows(self.inputs, 4, count)

    def states_of(self, count: int) -> Tensor:
        """The last hidden states, after a pass."""
        return _rows(self.hidden, count, self._width)


def _rows(memory: Tensor, count: int, width: int) -> Tensor:
    return memory[: count * width].view(count, width)


@dataclass(frozen=True, kw_only=True)
class _Layer:
    attention: BidirectionalSpec
    qkv: Matrix
    attention_output: Matrix
    attention_norm: Norm
    up: Matrix
    down: Matrix
    mlp_norm: Norm


class Encoder:
    def __init__(self, config: EncoderConfig, weights: EncoderWeights, task: Task, num_labels: int) -> None:
        self.config, width = config, config.hidden_size
        self._words = weights.table(weights.read(f"{config.words}.weight", config.vocab_size, width))
        self._places = weights.table(_read_places(config, weights)) if config.positions else None
        self._embedding_norm = weights.norm(config.embedding_norm)
        bias = None
        if config.num_bias_buckets:
            buckets = weights.read("encoder.relative_attention_bias.weight", config.num_bias_buckets, config.num_heads)
            bias = weights.floats(bias_by_offset(buckets, config.num_positions))

        @cache
        def attention(reach: int, theta: float) -> BidirectionalSpec:
            table = weights.floats(rope_table(theta, config.head_dim, config.num_positions)) if theta else None
            return BidirectionalSpec(
                num_heads=config.num_heads, head_dim=config.head_dim, reach=reach, rope_table=table, position_bias=bias
            )

        self._layers = [
            _load_layer(config, layer, weights, attention(layer.reach, layer.rope_theta)) for layer in config.layers
        ]
        head = {Task.SEQUENCE: config.sequence_head, Task.TOKENS: config.token_head}.get(task)
        self._head = _Head(head, weights, width, num_labels, is_per_token=task is Task.TOKENS) if head else None

    def forward(self, kernels: EncoderKernels, buffers: Buffers, count: int) -> None:
        """Compute the states of `count` tokens from their inputs. It only calls kernels, so it can be recorded."""
        config, width = self.config, self.config.hidden_size
        ids, places, starts, ends = buffers.inputs_of(count)
        residual, delta, hidden = (
            _rows(each, count, width) for each in (buffers.residual, buffers.delta, buffers.hidden)
        )
        qkv, heads = _rows(buffers.wide, count, 3 * width), _rows(buffers.wide[count * 3 * width :], count, width)
        product, inner = _rows(buffers.product, count, config.up_size), _rows(buffers.wide, count, config.inner_size)

        kernels.gather(self._words, ids, residual)
        if self._places is not None:
            kernels.gather(self._places, places, delta)
        kernels.norm(residual, None if self._places is None else delta, self._embedding_norm, residual)
        for index, layer in enumerate(self._layers):
            kernels.linear(hidden if index else residual, layer.qkv, qkv)
            kernels.attend_bidirectional(qkv, layer.attention, TextBounds(starts, ends), heads)
            kernels.linear(heads, layer.attention_output, delta)
            kernels.norm(residual, delta, layer.attention_norm, hidden)
            if config.activation is None:
                kernels.gelu_linear(hidden, layer.up, product, inner)
            else:
                kernels.activated_linear(hidden, layer.up, config.activation, product, inner)
            kernels.linear(inner, layer.down, delta)
            kernels.norm(residual, delta, layer.mlp_norm, hidden)

    @property
    def has_head(self) -> bool:
        return self._head is not None

    def output(self, kernels: Kernels, states: Tensor, lengths: Sequence[int]) -> Tensor:
        """Return transformers' first output for the texts at the start of `states`: padded, and in new memory."""
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        rows = torch.from_numpy(mask.cumsum() - 1).to(states.device)  # Padding repeats its text's last token.
        padded = states.index_select(0, rows).view(*mask.shape, -1)
        if self._head is None:
            return padded
        return self._head.logits(kernels, padded, torch.from_numpy(mask).to(states.device))


def _read_places(config: EncoderConfig, weights: EncoderWeights) -> Tensor:
    """Return the sum of each token type's embedding and each position's: [types * positions, width]."""
    positions = weights.read(f"{config.positions}.weight", config.num_positions, config.hidden_size).float()
    if not config.num_token_types:
        return positions
    types = weights.read("embeddings.token_type_embeddings.weight", config.num_token_types, config.hidden_size)
    return (types[:, None] + positions).flatten(0, 1)


def _load_layer(config: EncoderConfig, layer: LayerConfig, weights: EncoderWeights, spec: BidirectionalSpec) -> _Layer:
    width, attention_bias, mlp_bias = config.hidden_size, config.has_attention_bias, config.has_mlp_bias
    return _Layer(
        attention=spec,
        qkv=weights.matrix(*layer.qkv, outputs=3 * width, inputs=width, has_bias=attention_bias),
        attention_output=weights.matrix(layer.attention_output, outputs=width, inputs=width, has_bias=attention_bias),
        attention_norm=weights.norm(layer.attention_norm),
        up=weights.matrix(layer.up, outputs=config.up_size, inputs=width, has_bias=mlp_bias),
        down=weights.matrix(layer.down, outputs=width, inputs=config.inner_size, has_bias=mlp_bias),
        mlp_norm=weights.norm(layer.mlp_norm),
    )


class _Head:
    """A classification head. It is never quantized, because its errors would reach the logits undamped."""

    def __init__(
        self, config: HeadConfig, weights: EncoderWeights, width: int, num_labels: int, is_per_token: bool
    ) -> None:
        def matrix(module: str, outputs: int, has_bias: bool) -> Matrix:
            return weights.matrix(module, outputs=outputs, inputs=width, has_bias=has_bias, may_quantize=False)

        self._config = config
        self._is_per_token = is_per_token
        self._dense = matrix(config.dense, width, config.has_dense_bias) if config.dense else None
        self._norm = weights.norm(config.norm) if config.norm else None
        self._classifier = matrix(config.classifier, num_labels, has_bias=True)

    def logits(self, kernels: Kernels, states: Tensor, mask: Tensor) -> Tensor:
        def linear(x: Tensor, matrix: Matrix) -> Tensor:
            kernels.linear(x, matrix, out := x.new_empty(len(x), matrix.num_outputs))
            return out

        if self._is_per_token:
            x = states.flatten(0, 1)
        elif self._config.takes_mean:
            x = ((states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).to(states.dtype)
        else:
            x = states[:, 0].contiguous()
        if self._dense is not None:
            x = self._config.activation(linear(x, self._dense))
        if self._norm is not None:
            kernels.norm(x, None, self._norm, x)
        logits = linear(x, self._classifier)
        return logits.view(*states.shape[:2], -1) if self._is_per_token else logits
