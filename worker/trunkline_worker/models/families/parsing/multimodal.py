"""The text model of a multimodal checkpoint, and how it reads images. weights/names.py finds its tensors."""

from collections.abc import Callable
from dataclasses import replace

from trunkline_worker.models.blocks.attention import SelfAttentionSpec
from trunkline_worker.models.blocks.rope import rope_settings
from trunkline_worker.models.config import ImageInput, ModelConfig, SublayerSpec
from trunkline_worker.models.families.parsing.unread import parse_strictly
from trunkline_worker.models.settings import Settings

Parser = Callable[[Settings], ModelConfig]
# Takes config.json, its `text_config` and the text model, and returns that model with its `images` set.
ImageParser = Callable[[Settings, Settings, ModelConfig], ModelConfig]
_TIED = "tie_word_embeddings"


def text_model(*, is_tied: bool, images: ImageParser | None = None, **parsers: Parser) -> Parser:
    """Read `text_config` with the parser for its `model_type`, which is the first one if it does not say.

    `is_tied` applies if neither the outer config nor `text_config` says whether the embeddings are tied.
    """

    def parse(config: Settings) -> ModelConfig:
        if not (values := config.get("text_config", {})):
            raise config.refuse("text_config", "expected the text model's settings")
        text = Settings(values, f"{config.source} (text_config)")
        text = text.with_values(tie_word_embeddings=config.get(_TIED, text.get(_TIED, is_tied)))
        if (model_type := text.get("model_type", next(iter(parsers)))) not in parsers:
            raise text.refuse("model_type", f"supported here: {', '.join(parsers)}")
        for key in ("rope_scaling", "rope_parameters"):  # Guides for long contexts say to add these at the top level.
            if config.values.get(key) not in (None, values.get("rope_scaling"), values.get("rope_parameters")):
                raise config.refuse(key, "it has no effect here; move it into text_config")
        model = parse_strictly(parsers[model_type], text)
        # The top level may repeat the text model's settings.
        config.keys_read.update(key for key in text.keys_read if config.values.get(key) == values.get(key))
        return images(config, text, model) if images else model

    return parse


def causal_images(config: Settings, text: Settings, model: ModelConfig) -> ModelConfig:
    """Image tokens differ from text only in their embeddings."""
    return replace(model, images=ImageInput())


def gemma3_images(config: Settings, text: Settings, model: ModelConfig) -> ModelConfig:
    return replace(_bidirectional(model, only_sliding=False), images=ImageInput(is_bidirectional=True))


def gemma4_images(config: Settings, text: Settings, model: ModelConfig) -> ModelConfig:
    """An image token's per-layer embeddings are those of the padding token."""
    is_bidirectional = text.values.get("use_bidirectional_attention") == "vision"
    if not 0 <= (token_id := text.get("pad_token_id", 0)) < model.vocab_size:
        raise text.refuse("pad_token_id", "it must be in the vocabulary")
    model = _bidirectional(model, only_sliding=True) if is_bidirectional else model
    return replace(model, images=ImageInput(is_bidirectional=is_bidirectional, token_id=token_id))


def qwen3_vl_images(config: Settings, text: Settings, model: ModelConfig) -> ModelConfig:
    tower = Settings(config.get("vision_config", {}), f"{config.source} (vision_config)")
    num_deepstack = len(tower.get("deepstack_visual_indexes", [8, 16, 24]))
    images = _with_rope(text, model, default_sections=[24, 20, 20])
    return replace(model, images=replace(images, num_deepstack=num_deepstack))


def qwen3_5_images(config: Settings, text: Settings, model: ModelConfig) -> ModelConfig:
    return replace(model, images=_with_rope(text, model, default_sections=[11, 11, 10]))


def _with_rope(text: Settings, model: ModelConfig, default_sections: list[int]) -> ImageInput:
    """Pairs take time, rows and columns in turn. Once the section of rows or columns is used up, time stands in.

    These families interleave whatever `mrope_interleaved` says, as they do in transformers.
    """
    settings = rope_settings(text)
    sections = settings.get("mrope_section", default_sections)
    if len(sections) != 3 or not all(type(each) is int and each >= 0 for each in sections):
        raise settings.refuse("mrope_section", "expected the numbers of pairs for time, rows and columns")
    rope = next((block.rope for block in model.blocks if isinstance(block, SelfAttentionSpec)), None)
    pairs = range(len(rope.inverse_frequencies) if rope else 0)
    return ImageInput(rope=rope, rope_axes=tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs))


def _bidirectional(model: ModelConfig, *, only_sliding: bool) -> ModelConfig:
    def change(sublayer: SublayerSpec) -> SublayerSpec:
        if isinstance(block := sublayer.block, SelfAttentionSpec) and (block.window or not only_sliding):
            return replace(sublayer, block=replace(block, sees_whole_images=True))
        return sublayer

    return replace(model, layers=tuple(tuple(map(change, layer)) for layer in model.layers))
