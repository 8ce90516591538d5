"""A model, as its workers serve it."""

from dataclasses import dataclass

from trunkline_router.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    name: str
    max_model_len: int  # The least among its workers, so that any of them can take any request.
    vocab_size: int
    page_size: int
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer
