"""The Python client for Trunkline."""

from trunkline.client import AsyncClient, Client, Message, Options, Prompt, Sampling, Tool
from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1.inference_pb2 import FinishReason, GenerateResponse, Model

__all__ = [
    "AsyncClient",
    "Client",
    "FinishReason",
    "GenerateResponse",
    "Message",
    "Model",
    "Options",
    "Prompt",
    "Sampling",
    "Tool",
    "TrunklineError",
]
