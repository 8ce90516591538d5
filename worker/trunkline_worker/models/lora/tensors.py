"""Parses an adapter's weights file, and finds the module and the role of each tensor."""

import io
import re
import zipfile
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from trunkline_worker.models.lora.files import AdapterError

MAX_TENSOR_NAME_LENGTH = 512
_FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64
_LFS_POINTER = b"version https://git-lfs"
# Some trainers save the state dict as it is, with the adapter's name in every key.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:lora_(?P<linear>[AB])(?:\.default)?\.weight|lora_embedding_(?P<lookup>[AB])(?:\.default)?"
    r"|(?:base_layer\.)?weight)"
)


class Key(NamedTuple):
    module: str  # As transformers names it.
    factor: str | None  # "A" or "B". None for a copy of the module's own weight.
    is_lookup: bool


def parse_key(key: str) -> Key | None:
    match = _KEY.fullmatch(key)
    return match and Key(match["module"], match["linear"] or match["lookup"], match["lookup"] is not None)


def parse_tensors(name: str, content: bytes, max_bytes: int) -> dict[str, Tensor]:
    """`name` is the file's. A .bin file is a pickle, from which torch builds nothing but tensors and containers."""
    if content.startswith(_LFS_POINTER):
        raise AdapterError(f"{name} is a Git LFS pointer; run `git lfs pull`")
    try:
        if name.endswith(".safetensors"):
            tensors = safetensors.torch.load(content)
        else:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > max_bytes:
                    raise ValueError(f"it unpacks to more than {max_bytes:,} bytes")
            tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle fails in many ways.
        # torch's text would advise loading it unsafely.
        reason = "it is damaged, or holds more than tensors" if "weights_only" in str(error) else f"{error!s:.200}"
        raise AdapterError(f"{name} cannot be read: {reason}") from error
    if not isinstance(tensors, dict):
        raise AdapterError(f"{name} does not hold named tensors")
    for key, tensor in tensors.items():
        if not isinstance(key, str) or len(key) > MAX_TENSOR_NAME_LENGTH:
            raise AdapterError(
                f"{name} has a tensor whose name is not text of up to {MAX_TENSOR_NAME_LENGTH} characters"
            )
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
            raise AdapterError(f"{name}: {key!r} is not a plain tensor")
        if tensor.dtype not in _FLOATS:
            raise AdapterError(f"{name}: {key!r} is {tensor.dtype}; expected a float of 16 bits or more")
    return {key: tensors[key].detach() for key in sorted(tensors)}
