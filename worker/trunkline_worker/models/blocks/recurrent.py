"""Gated DeltaNet and Mamba-2: a projection, a recurrence over a state of fixed size, a gated norm, and a projection."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor

from trunkline_kernels.operands import NO_NORMALIZING, Activation, ForwardBatch, Matrix, Norm
from trunkline_kernels.operations import Kernels
from trunkline_kernels.recurrent import Recurrence, RecurrentShape, StateLayer
from trunkline_worker.models.blocks.base import BlockCosts, Cache, Scratch
from trunkline_worker.models.shard import WHOLE, Part, Shard
from trunkline_worker.models.weights.loader import Loader, NormSpec


class Field(Enum):
    """What is projected from a token. Mamba-2 calls the first five C, B, x, z and dt."""

    QUERIES = auto()
    KEYS = auto()
    VALUES = auto()
    GATES = auto()
    STEPS = auto()
    BETAS = auto()


CONVOLVED = Field.QUERIES, Field.KEYS, Field.VALUES


@dataclass(frozen=True)
class StoredLayer:
    """A layer in the checkpoint whose outputs are these fields, one after another."""

    name: str
    fields: tuple[Field, ...]
    by_key_head: bool = False  # The first key head's share of every field comes first, then the second's, and so on.


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    inputs: Matrix
    # The steps and betas, if they have another format than the rest. They overwrite the last outputs of `inputs`.
    steps: Matrix | None
    recurrence: Recurrence
    gate: Matrix
    norms: tuple[Norm, ...]  # Each is applied to every run of as many values as it has weights.
    norm_spans_ranks: bool
    output: Matrix

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(filter(None, (self.inputs, self.steps, self.gate, self.output)))

    def forward(
        self, kernels: Kernels, x: Tensor, out: Tensor, batch: ForwardBatch, cache: Cache, scratch: Scratch
    ) -> None:
        assert isinstance(cache, StateLayer)
        shape = self.recurrence.shape
        inputs, heads = scratch("qkv", shape.input_size), scratch("heads", shape.value_size)
        kernels.linear(x, self.inputs, inputs)
        if self.steps is not None:
            _linear_into_columns(kernels, x, self.steps, inputs[:, shape.conv_channels :], scratch)
        kernels.recur(inputs, self.recurrence, batch, cache, heads)
        kernels.linear(x, self.gate, gates := scratch("qkv", shape.value_size))
        if shape.delta_rule:
            self._normalize(kernels, heads)
            kernels.gate(gates, Activation.SILU, heads, heads)
        else:
            kernels.gate(gates, Activation.SILU, heads, heads)
            self._normalize(kernels, heads)
        kernels.linear(heads, self.output, out)

    def _normalize(self, kernels: Kernels, heads: Tensor) -> None:
        for norm in self.norms:
            if self.norm_spans_ranks:
                kernels.norm_columns(heads, 0, norm)
            else:
                kernels.norm(runs := heads.view(-1, len(norm.weight)), None, norm, runs)


def _linear_into_columns(kernels: Kernels, x: Tensor, matrix: Matrix, columns: Tensor, scratch: Scratch) -> None:
    """Kernels write only contiguous tensors, so the outputs of more than one token are copied into place."""
    if columns.is_contiguous():
        kernels.linear(x, matrix, columns)
    else:
        kernels.linear(x, matrix, product := scratch("steps", matrix.num_outputs))
        kernels.in_order(partial(columns.copy_, product))


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec:
    """DeltaNet normalizes each value head, and then gates it. Mamba-2 gates, and then normalizes each key head's group.

    Only Mamba-2 has the skip connection, D.
    """

    hidden_size: int
    shape: RecurrentShape  # Of the whole layer.
    norm_eps: float
    step_limits: tuple[float, float] = (0.0, math.inf)

    # Where the weights are in the checkpoint.
    prefix: str
    projections: tuple[StoredLayer, ...]
    conv: StoredLayer = StoredLayer("conv1d", CONVOLVED)
    has_bias: bool = False
    conv_bias: bool = False

    def own_shape(self, shard: Shard) -> RecurrentShape:
        """With fewer key heads than ranks, each key head is copied to all the ranks whose value heads use it."""
        return replace(
            self.shape,
            num_key_heads=max(1, self.shape.num_key_heads // shard.tensor_size),
            num_value_heads=self.shape.num_value_heads // shard.tensor_size,
        )

    def costs(self, shard: Shard) -> BlockCosts:
        own = self.own_shape(shard)
        weights = self.hidden_size * (own.input_size + 2 * own.value_size)
        state_products = 3 if own.delta_rule else 2
        # The last is for the steps' placeholder, which a quantized model has.
        steps = [own.num_value_heads] * (1 + own.delta_rule) + [own.input_size - own.conv_channels]
        widths = [own.key_size] * 2 + [own.value_size] * 3 + steps
        return BlockCosts(
            stored_weights=weights,
            active_weights=weights,
            token_flops=2 * weights + 2 * state_products * own.matrix_size,
            scratch_widths={
                "qkv": own.input_size,
                "heads": own.value_size,
                "steps": own.input_size - own.conv_channels,
            },
            projections=tuple((self.hidden_size, width) for width in widths),
            state=own,
        )

    def cannot_split(self, tensor_size: int) -> str | None:
        keys, values = self.shape.num_key_heads, self.shape.num_value_heads
        # Mamba-2's norm spans a group. It can be summed over all ranks, but not over only some.
        can_copy = tensor_size % keys == 0 and (self.shape.delta_rule or keys == 1)
        if values % tensor_size == 0 and (keys % tensor_size == 0 or can_copy):
            return None
        if self.shape.delta_rule:
            return f"{values} value heads and {keys} key heads of linear attention"
        return f"{values} Mamba heads in {keys} groups"

    def outline(self) -> Mapping[str, object]:
        limits = tuple(f"{limit:.4g}" for limit in self.step_limits)
        return {"recurrence": (self.shape.num_key_heads, self.shape.key_dim, self.norm_eps, limits)}

    def load(self, loader: Loader) -> Recurrent:
        shard, hidden = loader.shard, Part.whole(self.hidden_size)
        linear = partial(loader.linear, self.prefix, has_bias=self.has_bias)
        (gate_name,), gates = self._find([Field.GATES], shard)
        inputs, steps = self._load_inputs(loader)
        return Recurrent(
            inputs=inputs,
            steps=steps,
            recurrence=self._load_recurrence(loader),
            gate=linear([gate_name], inputs=hidden, outputs=gates),
            norms=self._load_norms(loader),
            norm_spans_ranks=not self.shape.delta_rule and self.shape.num_key_heads < shard.tensor_size,
            output=linear(["out_proj"], inputs=self._part(Field.VALUES, shard), outputs=[hidden]),
        )

    def _load_inputs(self, loader: Loader) -> tuple[Matrix, Matrix | None]:
        """An error in a step or a beta compounds over the sequence, so their few rows are never quantized at load."""
        hidden, step_fields = Part.whole(self.hidden_size), [Field.STEPS, Field.BETAS][: 1 + self.shape.delta_rule]
        (names, parts), (step_names, steps) = (self._find(each, loader.shard) for each in (CONVOLVED, step_fields))

        def linear(source: Loader, names: list[str], outputs: list[Part]) -> Matrix:
            return source.linear(self.prefix, names, inputs=hidden, outputs=outputs, has_bias=self.has_bias)

        is_alike = loader.is_stored_alike(self.prefix, names + step_names, inputs=hidden, outputs=parts + steps)
        if is_alike and not loader.quantizes:
            return linear(loader, names + step_names, parts + steps), None
        count = sum(part.size for part in steps)
        placeholder = Part(parts[0].total, 0, count, torch.zeros(count, dtype=torch.long))
        padded = linear(loader, [*names, names[0]], [*parts, placeholder])
        return padded, linear(loader.without_quantizing(), step_names, steps)

    def _load_recurrence(self, loader: Loader) -> Recurrence:
        shape, heads, conv = self.shape, self._part(Field.STEPS, loader.shard), f"{self.prefix}.{self.conv.name}"
        own = torch.cat([self._rows(self.conv, field, loader.shard).indices for field in CONVOLVED])
        channels = Part(shape.conv_channels, 0, len(own), own)
        weight = loader.checkpoint.read(f"{conv}.weight", shape.conv_channels, 1, shape.conv_size)[own, 0]
        return Recurrence(
            shape=self.own_shape(loader.shard),
            conv_weight=weight.T.contiguous().to(loader.kernels.device, torch.float32),
            conv_bias=loader.vector(f"{conv}.bias", channels) if self.conv_bias else None,
            rates=loader.vector(f"{self.prefix}.A_log", heads).exp(),
            step_bias=loader.vector(f"{self.prefix}.dt_bias", heads),
            skip=None if shape.delta_rule else loader.vector(f"{self.prefix}.D", heads),
            step_limits=self.step_limits,
        )

    def _load_norms(self, loader: Loader) -> tuple[Norm, ...]:
        stored, own = NormSpec(f"{self.prefix}.norm", self.norm_eps), self.own_shape(loader.shard)
        if own.delta_rule:
            return (loader.norm(stored, own.value_dim),)
        values = self._part(Field.VALUES, loader.shard)
        if own.num_key_heads == 1:
            return (loader.norm(stored, values),)
        # The groups have different weights, so those are applied afterwards.
        unweighted = loader.norm(replace(stored, name=None), own.value_size // own.num_key_heads)
        return unweighted, loader.norm(replace(stored, eps=NO_NORMALIZING), values)

    def _part(self, field: Field, shard: Shard) -> Part:
        """A rank's share of a field."""
        shape = self.shape
        if field in (Field.QUERIES, Field.KEYS):
            start = shard.split(shape.num_key_heads).start * shape.key_dim
            return Part(shape.key_size, start, start + self.own_shape(shard).key_size)
        return shard.split(shape.value_size if field in (Field.VALUES, Field.GATES) else shape.num_value_heads)

    def _rows(self, layer: StoredLayer, field: Field, shard: Shard) -> Part:
        """Where that share is among a stored layer's outputs."""
        sizes, index = [self._part(each, WHOLE).total for each in layer.fields], layer.fields.index(field)
        if not layer.by_key_head:
            return self._part(field, shard).inside(sum(sizes), sum(sizes[:index]))
        count = self.shape.num_key_heads
        by_field = torch.split(torch.arange(sum(sizes)).view(count, -1), [size // count for size in sizes], dim=1)
        return self._part(field, shard)._replace(total=sum(sizes), order=by_field[index].flatten())

    def _find(self, fields: Sequence[Field], shard: Shard) -> tuple[list[str], list[Part]]:
        """The projection that has each field, and a rank's rows of it."""
        found = [(layer, field) for field in fields for layer in self.projections if field in layer.fields]
        return [layer.name for layer, _ in found], [self._rows(layer, field, shard) for layer, field in found]
