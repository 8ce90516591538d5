"""An engine that is ready to run, and what a router needs to know about it."""

from dataclasses import dataclass

from trunkline_worker.core.engine import Engine


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    name: str
    max_model_len: int
    max_num_seqs: int
    vocab_size: int
    eos_token_ids: list[int]
    tokenizer_files: dict[str, bytes]
    device: str
    kernels: str
    dtype: str
    kv_cache_dtype: str
    threads: int
    revision: str
    kernel_fallback: str = ""  # Why a GPU serves on the torch path, when that was not asked for.
