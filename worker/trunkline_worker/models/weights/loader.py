"""Reads one rank's slices of a checkpoint's matrices and norms, and packs them in the kernels' layout."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor

from trunkline_kernels.operands import NO_NORMALIZING, Matrix, Norm
from trunkline_kernels.operations import Kernels
from trunkline_kernels.quantized import GROUP, Code, Quantized, quantize, stack
from trunkline_worker.config import StartupError
from trunkline_worker.models.shard import WHOLE, GatheredMatrix, Part, RowParallelMatrix, Shard, VocabParallelMatrix
from trunkline_worker.models.weights.checkpoint import Weights
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.models.weights.targets import Piece, Targets, Use

HEAD = "lm_head"
# How many times its own size a padded matrix may be. Up to there, padding costs about 8% of a layer and saves an
# exchange between the ranks.
_MAX_PADDING = 2


@dataclass(frozen=True)
class NormSpec:
    """RMSNorm, or LayerNorm when it has a bias."""

    name: str | None  # In the checkpoint. With None, the stored weights count as 1.
    eps: float
    has_bias: bool = False
    offset: float = 0  # The weight that is applied is (stored + offset) * multiplier.
    multiplier: float = 1
    weight_name: str = "weight"


def multiplier(factor: float) -> NormSpec:
    """A norm that only multiplies."""
    return NormSpec(None, NO_NORMALIZING, multiplier=factor)


NO_NORM = multiplier(1)


@dataclass(frozen=True, kw_only=True)
class Loader:
    checkpoint: Weights
    kernels: Kernels
    precision: Precision
    max_model_len: int
    shard: Shard = WHOLE
    targets: Targets | None = None  # Given if the model takes LoRA adapters.
    _constants: dict[Hashable, Tensor] = field(default_factory=dict)

    @property
    def quantizes(self) -> bool:
        """Whether linear layers are quantized as they are loaded."""
        return self.precision.scheme is None and self.precision.layer_code is not None

    def without_quantizing(self) -> "Loader":
        """A loader that keeps weights as the checkpoint has them."""
        return replace(self, precision=replace(self.precision, quantization=""))

    def is_stored_alike(self, prefix: str, names: Sequence[str], *, inputs: Part, outputs: Sequence[Part]) -> bool:
        """Whether the checkpoint has these layers in one format, which `linear` needs to stack them."""
        first_rows = (part._replace(stop=part.start + 1) for part in outputs)
        layers = zip(names, first_rows, strict=True)
        return _are_alike([self._read(f"{prefix}.{name}", part, inputs) for name, part in layers])

    def linear(
        self,
        prefix: str,
        names: Sequence[str],
        *,
        inputs: Part,
        outputs: Sequence[Part],
        has_bias: bool = False,
        transposed: bool = False,
    ) -> Matrix:
        """Stack these parts of several linear layers into one matrix.

        There is a name for each of `outputs`, or a single name for a tensor that stores them one after another.
        """
        if len(names) < len(outputs):
            *offsets, total = accumulate((part.total for part in outputs), initial=0)
            outputs = [part.inside(total, offset) for part, offset in zip(outputs, offsets, strict=True)]
            names = [names[0]] * len(outputs)
        layers = [(f"{prefix}.{name}".lstrip("."), part) for name, part in zip(names, outputs, strict=True)]
        if self._splits_groups_too_finely(layers[0][0], inputs):
            layers, inputs = [(name, self.shard.split(part.total)) for name, part in layers], Part.whole(inputs.total)
            matrix: Matrix = GatheredMatrix(**vars(self._stacked(layers, inputs, has_bias, transposed)))
        else:
            matrix = self._stacked(layers, inputs, has_bias, transposed)
            matrix = matrix if inputs.size == inputs.total else RowParallelMatrix(**vars(matrix))
        return self._as_target(matrix, *(Piece(name, part, inputs) for name, part in layers))

    def router(self, name: str, num_experts: int, width: int, has_bias: bool) -> Matrix:
        """A small error in a router can change which experts run, so it is never quantized at load."""
        experts = Part.whole(num_experts)
        weight = self._read(name, experts, Part.whole(width))
        bias = self.vector(f"{name}.bias", experts) if has_bias else None
        matrix = self.kernels.matrix(weight.float() if isinstance(weight, Tensor) else weight, bias)
        return self._as_target(matrix, Piece(name, experts, Part.whole(width)))

    def vector(self, name: str, part: Part) -> Tensor:
        return self.checkpoint.read(name, part.total)[part.span].to(self.kernels.device, torch.float32, copy=True)

    def norm(self, spec: NormSpec, width: int | Part) -> Norm:
        part = width if isinstance(width, Part) else Part.whole(width)
        if spec.name is None:
            factor = float(spec.multiplier)
            return Norm(self.constant((factor, part.size), lambda: torch.full((part.size,), factor)), spec.eps)
        weight = (self.vector(f"{spec.name}.{spec.weight_name}", part) + spec.offset) * spec.multiplier
        return Norm(weight, spec.eps, self.vector(f"{spec.name}.bias", part) if spec.has_bias else None)

    def scalar(self, name: str, width: int) -> Norm:
        """A norm that only multiplies, by a stored number."""
        return Norm(self.vector(name, Part.whole(1)).repeat(width), NO_NORMALIZING)

    def constant(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """A computed tensor, such as a RoPE table. All the blocks that ask with an equal key share one copy."""
        if key not in self._constants:
            self._constants[key] = make().to(self.kernels.device)
        return self._constants[key]

    def table(self, name: str, num_rows: int, width: int) -> Matrix:
        """A lookup table that every rank holds whole and unquantized."""
        return self._pack(self.checkpoint.read(f"{name}.weight", num_rows, width))

    def columns(self, name: str, num_rows: int, part: Part) -> Matrix:
        """Some columns of a lookup table, in the embedding's type."""
        table = self.checkpoint.read(f"{name}.weight", num_rows, part.total)[:, part.span]
        return self._pack(table.contiguous(), code=self.precision.table_code)

    def embedding_and_head(
        self, name: str, vocab_size: int, width: int, tied: bool, has_embedding: bool
    ) -> tuple[Matrix | None, Matrix | None]:
        """Tied matrices may be stored under either name or both. If both are there and differ, each is used."""
        names, shard = [name, HEAD], self.shard
        if tied:
            names = [stored for stored in names if f"{stored}.weight" in self.checkpoint] or [name]
        own = shard.split(vocab_size)

        def place(weight: Tensor | Quantized) -> Matrix:
            matrix = self._pack(weight, code=self.precision.table_code)
            return matrix if own.size == own.total else VocabParallelMatrix(**vars(matrix), start=own.start)

        def as_head(matrix: Matrix) -> Matrix:
            return self._as_target(matrix, Piece(HEAD, own, Part.whole(width)))

        head = self._read(names[-1], own, Part.whole(width)) if shard.is_last else None
        if not has_embedding:
            return None, None if head is None else as_head(place(head))
        table = self.checkpoint.read(f"{names[0]}.weight", vocab_size, width)[own.span]
        embedding = self._as_target(place(table), Piece(name, Part.whole(width), own, Use.LOOKUP))
        if isinstance(head, Tensor) and (len(names) == 1 or torch.equal(head, table)):
            return embedding, as_head(embedding)
        return embedding, None if head is None else as_head(place(head))

    def in_group_order(self, name: str, inputs: Part) -> Part:
        """Reorder a rank's share of a layer's inputs so that it holds whole quantization groups.

        GPTQ's act-order scatters each group over the inputs, so a plain split would give every rank a piece of each.
        """
        scheme = self.precision.scheme
        if scheme is None or inputs.size == inputs.total:
            return inputs
        return inputs._replace(order=scheme.group_order(self.checkpoint, name, inputs.total))

    def _as_target(self, matrix: Matrix, *pieces: Piece) -> Matrix:
        if self.targets is not None:
            self.targets.add_stacked(matrix, pieces)
        return matrix

    def _splits_groups_too_finely(self, name: str, inputs: Part) -> bool:
        """Whether padding this rank's pieces of scattered groups to GROUP inputs each would exceed _MAX_PADDING."""
        scheme = self.precision.scheme
        if scheme is None or GROUP * self.shard.tensor_size <= _MAX_PADDING * scheme.group_size:
            return False
        return inputs.order is None and self.in_group_order(name, inputs).order is not None

    def _stacked(self, layers: list[tuple[str, Part]], inputs: Part, has_bias: bool, transposed: bool) -> Matrix:
        names = [name for name, _ in layers]
        weight = _stack(names, [self._read(name, outputs, inputs, transposed) for name, outputs in layers])
        # AutoGPTQ gives every layer a bias, mostly of zeros.
        has_stray_bias = self.precision.scheme is not None and f"{names[0]}.bias" in self.checkpoint
        bias = None
        if (has_bias or has_stray_bias) and inputs.start == 0:  # The sum over ranks must count the bias only once.
            bias = torch.cat([self.checkpoint.read(f"{name}.bias", part.total)[part.span] for name, part in layers])
            bias = bias if has_bias or bias.any() else None
        return self._pack(weight, bias, self.precision.layer_code if self.quantizes else None)

    def _read(self, name: str, outputs: Part, inputs: Part, transposed: bool = False) -> Tensor | Quantized:
        scheme = self.precision.scheme
        if scheme and (weight := scheme.read(self.checkpoint, name, outputs, inputs, transposed)) is not None:
            return weight
        if transposed:
            return self.checkpoint.read(f"{name}.weight", inputs.total, outputs.total)[inputs.span, outputs.span].T
        return self.checkpoint.read(f"{name}.weight", outputs.total, inputs.total)[outputs.span, inputs.span]

    def _pack(self, weight: Tensor | Quantized, bias: Tensor | None = None, code: Code | None = None) -> Matrix:
        if isinstance(weight, Tensor) and code is None:
            weight = weight.to(self.precision.dtype)
        elif isinstance(weight, Tensor) and code is not None:
            weight = quantize(weight, code, self.kernels.device, self.precision.may_rotate)
        return self.kernels.matrix(weight, bias)


def _stack(names: list[str], weights: list[Tensor | Quantized]) -> Tensor | Quantized:
    if len(weights) == 1:
        return weights[0]
    if not _are_alike(weights):
        raise StartupError(f"{', '.join(names)} run as one product, so they must be quantized alike")
    if quantized := [weight for weight in weights if isinstance(weight, Quantized)]:
        return stack(quantized)
    return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])


def _are_alike(weights: list[Tensor | Quantized]) -> bool:
    if isinstance(first := weights[0], Tensor):
        return all(isinstance(each, Tensor) for each in weights)
    return all(
        isinstance(each, Quantized) and each.code is first.code and each.groups.equal(first.groups) for each in weights
    )
