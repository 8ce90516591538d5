"""Trunkline from Python: `Client` calls a running server, and `LLM` runs a model for this process alone."""

from typing import TYPE_CHECKING

from trunkline.client import AsyncClient, Client
from trunkline.llm.outputs import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from trunkline.llm.params import (
    LoRARequest,
    PoolingParams,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from trunkline.llm.results import PromptError
from trunkline.requests import Message, Options, Prompt, Sampling, Tool
from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1.inference_pb2 import EmbedResponse, FinishReason, GenerateResponse, Model, RerankResponse

if TYPE_CHECKING:
    from trunkline.llm.llm import LLM

__all__ = [
    "LLM",
    "AsyncClient",
    "ClassificationOutput",
    "Client",
    "CompletionOutput",
    "EmbedResponse",
    "EmbeddingOutput",
    "FinishReason",
    "GenerateResponse",
    "LoRARequest",
    "Logprob",
    "Message",
    "Model",
    "Options",
    "PoolingParams",
    "PoolingRequestOutput",
    "Prompt",
    "PromptError",
    "RequestOutput",
    "RerankResponse",
    "Sampling",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "Tool",
    "TrunklineError",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports `LLM` on first use, since it brings in the router, which would slow every command's start."""
        if name != "LLM":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from trunkline.llm.llm import LLM

        return LLM
