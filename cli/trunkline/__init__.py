"""The Python client for Trunkline."""

from trunkline.client import AsyncClient, Client
from trunkline.requests import Message, Options, Prompt, Sampling, Tool
from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1.inference_pb2 import EmbedResponse, FinishReason, GenerateResponse, Model, RerankResponse

__all__ = [
    "AsyncClient",
    "Client",
    "EmbedResponse",
    "FinishReason",
    "GenerateResponse",
    "Message",
    "Model",
    "Options",
    "Prompt",
    "RerankResponse",
    "Sampling",
    "Tool",
    "TrunklineError",
]
