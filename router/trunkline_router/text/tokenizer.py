"""A model's tokenizer and chat template, built from the files that a worker sent."""

import codecs
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

import tokenizers

from trunkline_protos.errors import invalid
from trunkline_router.text.pieces import Pieces
from trunkline_router.text.template import ChatTemplate

_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerError(Exception):
    pass


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes], now: Callable[[], datetime] = datetime.now) -> None:
        name = ""

        def read(file: str) -> str:
            nonlocal name
            name = file
            return files.get(file, b"").removeprefix(codecs.BOM_UTF8).decode()

        def read_json(file: str) -> dict[str, Any]:
            return dict(json.loads(read(file) or "{}"))

        try:
            legacy_specials, config = read_json("special_tokens_map.json"), read_json("tokenizer_config.json")
            # As in transformers, the older file counts only where the config does not list its added tokens.
            config = config if "added_tokens_decoder" in config else config | legacy_specials
            specials = {key: _content(config[key]) for key in _SPECIAL_NAMES if config.get(key)}
            added = _added_tokens(config)

            spec = _follow_config(read_json("tokenizer.json"), config)
            self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
            known = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
            self._tokenizer.add_tokens([token for token in added if token.content not in known])
            known.update(token.content for token in added)
            self._tokenizer.add_special_tokens([token for token in specials.values() if token not in known])
            self.pieces = Pieces(self._tokenizer, spec.get("decoder"))

            source = read("chat_template.jinja") or read_json("chat_template.json").get("chat_template")
            if not source:
                name, source = "tokenizer_config.json", config.get("chat_template")
            if isinstance(source, list):
                source = {entry["name"]: entry["template"] for entry in source}.get("default")
            self.template = ChatTemplate(source, specials, now) if source else None
        except Exception as error:  # tokenizers raises a bare Exception.
            raise TokenizerError(f"{name} cannot be used: {error}") from error

        vocabulary = self._tokenizer.get_vocab()
        self.longest_token = max(map(len, vocabulary))
        self.eos_token_id: int | None = vocabulary.get(specials.get("eos_token", ""))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if self.template is None:
            raise invalid("messages", "this model has no chat template; send a prompt instead")
        return self.template.render(messages)


def _content(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _added_tokens(config: Mapping[str, Any]) -> list[tokenizers.AddedToken]:
    entries = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0]))
    return [
        tokenizers.AddedToken(**{key: token[key] for key in _TOKEN_OPTIONS if key in token}) for _, token in entries
    ]


def _follow_config(spec: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """tokenizer.json as it stands, but for batch settings and what the config says about SentencePiece's spaces."""
    spec = spec | {"truncation": None, "padding": None}
    if str(config.get("tokenizer_class")).startswith("LlamaTokenizer") and spec["model"].get("byte_fallback"):
        # Older files add a space after every special token, which SentencePiece does only in legacy mode.
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        metaspace = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}
        spec |= {"normalizer": None, "pre_tokenizer": metaspace}
    return spec
