"""The arguments of `LLM`'s methods. The names and defaults are vLLM's."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, Self, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


@dataclass(kw_only=True, slots=True)
class StructuredOutputsParams:
    """Set one of these."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


@dataclass(slots=True)
class SamplingParams:
    """docs/api.md describes each parameter."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None allows the rest of the context.
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    truncate_prompt_tokens: int | None = None
    thinking_token_budget: int | None = None

    def clone(self) -> Self:
        return copy.deepcopy(self)


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """An adapter is known by its content, so the id is only a label. With no path, the name is of `lora_modules`."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""  # A folder, or a Hub id.
    base_model_name: str | None = None  # A label too, since an `LLM` has one model.
    load_inplace: bool = False  # Files that have changed are always read again.


@dataclass(kw_only=True, slots=True)
class PoolingParams:
    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    # These choose a prompt that the model was saved with, or give one.
    prompt_name: str | None = None
    input_type: str | None = None
    instruction: str | None = None
