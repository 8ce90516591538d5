"""Reads each family's transformers config, which has its defaults filled in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from trunkline_kernels.encoder.operations import UNLIMITED_REACH
from trunkline_kernels.operands import Activation
from trunkline_worker.models.encoder.config import EncoderConfig, HeadConfig, LayerConfig, UnsupportedEncoderError

_ACTIVATIONS = {
    "gelu": None,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "silu": Activation.SILU,
}
# The values that are obeyed, for settings that any family may have. An absent setting is always obeyed.
_OBEYED: dict[str, tuple[object, ...]] = {
    "is_decoder": (False,),
    "is_causal": (False,),
    "add_cross_attention": (False,),
    "position_embedding_type": ("absolute",),
    "pruned_heads": ({},),
    "quantization_config": (),
    "transformers_weights": (),  # It names another file of weights.
}
_TWO_LAYER_HEAD = HeadConfig(dense="classifier.dense", classifier="classifier.out_proj")


def read_config(config: Any) -> EncoderConfig:
    """Raises UnsupportedEncoderError for another family, or for a setting that is not obeyed."""
    read = _FAMILIES[_one_of(config, "model_type", _FAMILIES)]
    for key, values in _OBEYED.items():
        if getattr(config, key, None) is not None:
            _one_of(config, key, values)
    result = read(config)
    if not result.layers or result.hidden_size % result.num_heads:
        raise UnsupportedEncoderError("it has no layers, or its heads do not divide its hidden size")
    return result


def _one_of(config: Any, key: str, supported: Any) -> Any:
    if (value := getattr(config, key)) not in supported:
        raise UnsupportedEncoderError(f"its {key} is {value!r:.80}")
    return value


def _bert_layers(count: int, qkv: tuple[str, ...], output: str, norm: str) -> tuple[LayerConfig, ...]:
    return tuple(
        LayerConfig(
            qkv=tuple(f"{layer}.attention.{name}" for name in qkv),
            attention_output=f"{layer}.attention.{output}",
            attention_norm=f"{layer}.attention.{norm}",
            up=f"{layer}.intermediate.dense",
            down=f"{layer}.output.dense",
            mlp_norm=f"{layer}.output.LayerNorm",
        )
        for layer in (f"encoder.layer.{index}" for index in range(count))
    )


def _bert(config: Any) -> EncoderConfig:
    qkv = "self.query", "self.key", "self.value"
    return EncoderConfig(
        prefix="bert.",
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_positions=config.max_position_embeddings,
        layers=_bert_layers(config.num_hidden_layers, qkv, "output.dense", "output.LayerNorm"),
        sequence_head=HeadConfig(dense="pooler.dense"),
        token_head=HeadConfig(),
        eps=config.layer_norm_eps,
        activation=_ACTIVATIONS[_one_of(config, "hidden_act", _ACTIVATIONS)],
        num_token_types=getattr(config, "type_vocab_size", 0),
    )


def _roberta(config: Any) -> EncoderConfig:
    padding_id = _one_of(config, "pad_token_id", range(config.max_position_embeddings))
    return replace(_bert(config), prefix="roberta.", sequence_head=_TWO_LAYER_HEAD, padding_id=padding_id)


def _mpnet(config: Any) -> EncoderConfig:
    return replace(
        _bert(config),
        prefix="mpnet.",
        layers=_bert_layers(config.num_hidden_layers, ("attn.q", "attn.k", "attn.v"), "attn.o", "LayerNorm"),
        sequence_head=_TWO_LAYER_HEAD,
        num_token_types=0,
        padding_id=1,  # transformers ignores pad_token_id here.
        num_bias_buckets=_one_of(config, "relative_attention_num_buckets", (32,)),
    )


def _distilbert(config: Any) -> EncoderConfig:
    layers = tuple(
        LayerConfig(
            qkv=tuple(f"{layer}.attention.{name}_lin" for name in "qkv"),
            attention_output=f"{layer}.attention.out_lin",
            attention_norm=f"{layer}.sa_layer_norm",
            up=f"{layer}.ffn.lin1",
            down=f"{layer}.ffn.lin2",
            mlp_norm=f"{layer}.output_layer_norm",
        )
        for layer in (f"transformer.layer.{index}" for index in range(config.n_layers))
    )
    return EncoderConfig(
        prefix="distilbert.",
        vocab_size=config.vocab_size,
        hidden_size=config.dim,
        inner_size=config.hidden_dim,
        num_heads=config.n_heads,
        num_positions=config.max_position_embeddings,
        layers=layers,
        sequence_head=HeadConfig(dense="pre_classifier", activation=Tensor.relu),
        token_head=HeadConfig(),
        eps=1e-12,
        activation=_ACTIVATIONS[_one_of(config, "activation", _ACTIVATIONS)],
    )


def _modernbert_layer(config: Any, index: int) -> LayerConfig:
    kind, layer = config.layer_types[index], f"layers.{index}"
    rope = config.rope_parameters.get(kind) or {}
    if rope.get("rope_type") != "default" or rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedEncoderError(f"its rope_parameters for {kind} are {rope!r:.80}")
    return LayerConfig(
        qkv=(f"{layer}.attn.Wqkv",),
        attention_output=f"{layer}.attn.Wo",
        attention_norm=f"{layer}.mlp_norm",
        up=f"{layer}.mlp.Wi",
        down=f"{layer}.mlp.Wo",
        mlp_norm=f"layers.{index + 1}.attn_norm" if index + 1 < config.num_hidden_layers else "final_norm",
        reach=min(config.local_attention // 2, UNLIMITED_REACH) if kind == "sliding_attention" else UNLIMITED_REACH,
        rope_theta=rope["rope_theta"],
    )


def _modernbert(config: Any) -> EncoderConfig:
    _one_of(config, "classifier_activation", ("gelu",))
    _one_of(config, "local_attention", range(2**62))
    if config.hidden_size % (2 * config.num_attention_heads):
        raise UnsupportedEncoderError("its head size is odd")
    head = HeadConfig(
        dense="head.dense", activation=functional.gelu, has_dense_bias=config.classifier_bias, norm="head.norm"
    )
    return EncoderConfig(
        prefix="model.",
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_positions=config.max_position_embeddings,
        layers=tuple(_modernbert_layer(config, index) for index in range(config.num_hidden_layers)),
        sequence_head=replace(head, takes_mean=_one_of(config, "classifier_pooling", ("cls", "mean")) == "mean"),
        token_head=head,
        eps=config.norm_eps,
        activation=_ACTIVATIONS[_one_of(config, "hidden_activation", _ACTIVATIONS)],
        words="embeddings.tok_embeddings",
        positions="",
        embedding_norm="embeddings.norm",
        is_pre_norm=True,
        is_gated=True,
        has_attention_bias=config.attention_bias,
        has_mlp_bias=config.mlp_bias,
        has_norm_bias=config.norm_bias,
    )


_FAMILIES: dict[str, Callable[[Any], EncoderConfig]] = {
    "bert": _bert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
    "distilbert": _distilbert,
    "mpnet": _mpnet,
    "modernbert": _modernbert,
}
