"""Small tokenizers of the two kinds that the supported families use."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIALS = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2
VOCAB_SIZE = 320
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_level(words=()):
    """Every byte is a token. `words` are further tokens, which a script can emit but encoding never gives."""
    alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [alphabet.pre_tokenize_str(word)[0][0] for word in words]
    tokenizer = Tokenizer(models.BPE(_numbered([*SPECIALS, *sorted(alphabet.alphabet()), *spelled]), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = alphabet, decoders.ByteLevel()
    return _with_specials(tokenizer)


def sentencepiece(words=()):
    """Laid out like Llama 2's tokenizer.json."""
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *words]
    tokenizer = Tokenizer(models.BPE(_numbered(pieces), [], unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _with_specials(tokenizer)


def files_of(tokenizer, **config):
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps({**defaults, "chat_template": TEMPLATE, **config}).encode(),
    }


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def _with_specials(tokenizer):
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer
