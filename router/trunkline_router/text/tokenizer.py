"""A model's tokenizer and chat template, built from the files that a worker sent."""

import codecs
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

import tokenizers

from trunkline_router.text.cancellation import stop_if_cancelled
from trunkline_router.text.control_tokens import BREAK
from trunkline_router.text.pieces import Pieces
from trunkline_router.text.template import ChatTemplate

_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_SLICE_CHARS = 16 << 10


class TokenizerError(Exception):
    """A tokenizer file or chat template cannot be used. The message names the file."""


class Tokenizer:
    """Loads Hugging Face tokenizer files without transformers, and gives the same token ids."""

    def __init__(self, files: Mapping[str, bytes], now: Callable[[], datetime] = datetime.now) -> None:
        name = ""  # The file being processed, for the error message.

        def read(file: str) -> str | None:
            nonlocal name
            name = file
            if file not in files:
                return None
            if not (text := files[file].removeprefix(codecs.BOM_UTF8).decode()).strip():
                raise ValueError("it is empty")
            return text

        def read_json(file: str) -> dict[str, Any]:
            return dict(json.loads(read(file) or "{}"))

        try:
            # As in transformers, the two legacy files apply only if the config does not list its added tokens.
            older_specials = read_json("special_tokens_map.json")
            older_added = {token_id: {"content": text} for text, token_id in read_json("added_tokens.json").items()}
            config = read_json("tokenizer_config.json")
            if "added_tokens_decoder" not in config:
                config |= older_specials | {"added_tokens_decoder": older_added}
            named, specials = _special_tokens(config)
            added = _added_tokens(config)

            spec = _follow_config(read_json("tokenizer.json"), config)
            self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
            known = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
            self._tokenizer.add_tokens([token for token in added if token.content not in known])
            known.update(token.content for token in added)
            self._tokenizer.add_special_tokens([token for token in specials if token not in known])
            self._tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
            self.pieces = Pieces(self._tokenizer, spec.get("decoder"))

            tool_source = read("additional_chat_templates/tool_use.jinja")
            tool_template = ChatTemplate(tool_source, named, now) if tool_source else None
            if (source := read("chat_template.jinja")) is None:
                name, source = "tokenizer_config.json", config.get("chat_template")
                source = source or read_json("chat_template.json").get("chat_template")
            sources = (
                {each["name"]: each["template"] for each in source} if isinstance(source, list) else {"default": source}
            )
            templates = {
                key: ChatTemplate(text, named, now) for key in ("default", "tool_use") if (text := sources.get(key))
            }
            self.template = templates.get("default")
            self.tool_template = tool_template or templates.get("tool_use", self.template)
        except Exception as error:  # tokenizers raises a bare Exception.
            raise TokenizerError(f"{name} cannot be used: {error}") from error

        vocabulary = self._tokenizer.get_vocab()
        self.longest_token = max(map(len, vocabulary))
        self.eos_token_id: int | None = vocabulary.get(named.get("eos_token", ""))
        self.added_ids = {token.content: key for key, token in self._tokenizer.get_added_tokens_decoder().items()}
        self.special_ids = {self.pieces.raw(token).decode(errors="replace"): token for token in self.pieces.special}
        # This covers what was built from the files, so their layout and the settings that nothing reads do not count.
        used_sources = [each and each.source for each in (self.template, self.tool_template)]
        meaning = self._tokenizer.to_str(), self._tokenizer.encode_special_tokens, named, used_sources
        self.digest = hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()
        self._tokenizer.add_tokens([tokenizers.AddedToken(BREAK, normalized=False)])
        self._break_id = self._tokenizer.token_to_id(BREAK)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        token_ids = list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        return [each for each in token_ids if each != self._break_id] if BREAK in text else token_ids

    def spell(self, token_id: int) -> str:
        """Return the text of an added token."""
        return str(self._tokenizer.id_to_token(token_id))

    def estimate_tokens(self, text: str) -> float:
        """Estimate a long text's number of tokens from a few samples."""
        sample = "".join(text[start : start + 256] for start in range(0, len(text), len(text) // 16 + 1))
        return len(self.encode(sample, False)) * len(text) / len(sample)

    def surely_exceeds(self, text: str, max_tokens: int) -> bool:
        """Whether the text has more than `max_tokens` tokens. Near the limit, it may answer False.

        Tokenizing takes up to 300 bytes for each byte of text, so this counts a slice at a time and stops early.
        """
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            stop_if_cancelled()
            # A cut can break a token on each side of it into single characters.
            count += len(self.encode(text[start : start + _SLICE_CHARS], False)) - 2 * self.longest_token
            if count > max_tokens:
                return True
        return False

    def decode(self, token_ids: Sequence[int], skip_special: bool) -> str:
        data = b"".join(map(self.pieces.visible if skip_special else self.pieces.raw, token_ids))
        return (data.removeprefix(b" ") if self.pieces.strips_first_space else data).decode(errors="replace")


def _special_tokens(config: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Return the named special tokens, such as `eos_token`, which templates can use, and a list of all of them."""

    def content(token: Any) -> str:
        return token if isinstance(token, str) else token["content"]

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    entries = {key: value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)}
    named = {key: content(token) for key, token in (entries | extra if isinstance(extra, dict) else entries).items()}
    return named, [*named.values(), *([] if isinstance(extra, dict) else map(content, extra))]


def _added_tokens(config: Mapping[str, Any]) -> list[tokenizers.AddedToken]:
    entries = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0]))
    return [
        tokenizers.AddedToken(**{key: token[key] for key in _TOKEN_OPTIONS if key in token}) for _, token in entries
    ]


def _follow_config(spec: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return tokenizer.json with truncation and padding off, and with the config's rule for a leading space."""
    spec = spec | {"truncation": None, "padding": None}
    if str(config.get("tokenizer_class")).startswith("LlamaTokenizer") and spec["model"].get("byte_fallback"):
        # Older files add a space after every special token, which SentencePiece does only in legacy mode.
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        metaspace = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}
        spec |= {"normalizer": None, "pre_tokenizer": metaspace}
    elif str(config.get("tokenizer_class")).startswith("GPT2Tokenizer") and config.get("add_prefix_space"):
        spec |= {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}}
    return spec
