"""A decoder's architecture as a list of block specs, whichever family it comes from."""

from collections import defaultdict
from dataclasses import dataclass

from trunkline_worker.models.blocks.base import EMBEDDED, BlockSpec
from trunkline_worker.models.blocks.rope import Rope
from trunkline_worker.models.shard import WHOLE
from trunkline_worker.models.weights.loader import NO_NORM, NormSpec


@dataclass(frozen=True)
class SublayerSpec:
    """residual += multiplier * post_norm(block(norm(residual)))"""

    norm: NormSpec
    block: BlockSpec
    post_norm: NormSpec | None = None
    multiplier: float = 1
    residual_scalar_name: str | None = None  # A stored number that then multiplies the whole residual.
    kv_layer: int | None = None  # The earlier layer whose KV cache the block reads, if it has none of its own.


LayerSpec = tuple[SublayerSpec, ...]


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """How a decoder reads image embeddings. None of it affects text, so it is not part of the revision."""

    is_bidirectional: bool = False  # In some layers, a token attends to its whole image.
    rope: Rope | None = None  # Given if it is multimodal. Every attention layer has this one.
    rope_axes: tuple[int, ...] = ()  # Each rotated pair's axis: 0 is time, 1 rows and 2 columns.
    num_deepstack: int = 0  # How many of the first layers have more image features added to their output.
    token_id: int = 0  # What an image's tokens look up in the embedding tables.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Always the whole model. partition.py and the specs say which part of it one rank holds."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied_embeddings: bool
    embedding_name: str = "embed_tokens"
    embedding_norm: NormSpec = NO_NORM
    logit_cap: float | None = None  # Logits become cap * tanh(logits / cap).
    position_embedding_name: str | None = None  # For learned positions.
    overflows_float16: bool = False  # Its activations do.
    unused_prefixes: tuple[str, ...] = ()  # Of tensors that a checkpoint may have, and that the model does not need.
    # The same weights with the RoPE that a context beyond `max_positions` needs, for models with LongRoPE.
    long_context: "ModelConfig | None" = None
    images: ImageInput | None = None  # None if it cannot read images.

    def for_context(self, max_model_len: int | None) -> "ModelConfig":
        """The variant to serve. It is chosen once, because cached keys are valid for one RoPE only."""
        if self.long_context and max_model_len and max_model_len > self.max_positions:
            return self.long_context
        return self

    @property
    def image_width(self) -> int:
        """The values for one image token: its embedding, and then each deepstack feature."""
        return self.hidden_size * (1 + self.images.num_deepstack) if self.images else 0

    @property
    def blocks(self) -> list[BlockSpec]:
        return [sublayer.block for layer in self.layers for sublayer in layer]

    @property
    def reuses_embedding(self) -> bool:
        """Whether later layers read the tokens' embeddings too. Then every pipeline stage needs the table."""
        return any(EMBEDDED in block.costs(WHOLE).scratch_widths for block in self.blocks)

    def outline(self) -> str:
        """What decides the model's output besides its weights. It is hashed into the revision.

        Routers refuse a worker whose revision differs from its peers', so the text for a released family must never
        change: that would stop a rolling upgrade. New settings go after the first seven, and only where they are used.
        """
        settings: defaultdict[str, list[object]] = defaultdict(list)
        for layer in self.layers:
            for sublayer in layer:
                settings["norm_eps"] += [norm.eps for norm in (sublayer.norm, sublayer.post_norm) if norm]
                for name, value in sublayer.block.outline().items():
                    settings[name].append(value)
        multipliers = [self.embedding_norm.multiplier, self.final_norm.multiplier]
        multipliers += [sublayer.multiplier for layer in self.layers for sublayer in layer]
        if set(multipliers) != {1}:
            settings["multipliers"] += [f"{each:.4g}" for each in multipliers]
        if self.logit_cap:
            settings["logit_cap"].append(f"{self.logit_cap:.4g}")
        if kv_layers := [each.kv_layer for layer in self.layers for each in layer if each.kv_layer is not None]:
            settings["kv_layers"] += kv_layers

        def collapsed(name: str) -> object:
            values = settings.pop(name, [])
            return values[0] if len(set(values)) == 1 else values

        released = (
            collapsed("num_heads"),
            collapsed("num_kv_heads"),
            collapsed("norm_eps"),
            collapsed("activation"),
            tuple(settings.pop("window", ())),
            settings.pop("scale", []),
            collapsed("rope"),
        )
        return repr((*released, *sorted(settings.items())))
