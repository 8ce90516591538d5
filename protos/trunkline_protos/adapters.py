"""What routers and workers share about LoRA adapters."""

# A worker lists this in `LanguageModel.added_parameters` if it obeys `Submit.adapter`. Any other would ignore it.
LORA = "lora"
DIGEST_BYTES = 32
MAX_NAME_BYTES = 256
MAX_PATH_BYTES = 1024


def is_valid_name(name: str, max_bytes: int = MAX_NAME_BYTES) -> bool:
    return 0 < len(name) <= max_bytes and name.isprintable() and len(name.encode()) <= max_bytes
