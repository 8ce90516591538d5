"""The backend of models whose inputs and outputs are plain tensors, on either ONNX Runtime or PyTorch."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trunkline_protos import tensors
from trunkline_protos.kserve.kserve_pb2 import DataType, ModelConfig, ModelInput, ModelOutput
from trunkline_worker.oneshot.backend import DATATYPES, Tensors, strings
from trunkline_worker.oneshot.queue import Item

_SAMPLE_SIZE = 16  # The size of each dynamic dimension in a sample input.


@dataclass(frozen=True)
class TensorSpec:
    """An input or output as the model file describes it. None means that the file does not say."""

    name: str
    datatype: str | None = None
    shape: tuple[int, ...] | None = None  # -1 marks a dynamic dimension.


class Graph(Protocol):
    """A model file that a runtime has loaded."""

    platform: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec] | None  # None if they are unknown until the model has run.

    def to_device(self, array: NDArray[Any]) -> Any:
        """Convert an input to the runtime's own type, on its device."""

    def concatenate(self, parts: Sequence[Any]) -> Any:
        """Concatenate converted inputs along the batch dimension."""

    def run(self, inputs: Sequence[Any]) -> Tensors:
        """Run the model on converted inputs, given in the order of `self.inputs`."""


class OutputMismatchError(Exception):
    """A model's outputs do not match its config."""


def find_tensor(name: str, position: int, names: Sequence[str], in_order: bool | None = None) -> int | None:
    """Return the index in `names` of a config's tensor, or None if the model has no such tensor.

    As in Triton, it is matched by name, or else by a suffix such as the 1 in "INPUT__1". Failing that, `in_order`
    allows it to match by its `position` in the config. That defaults to true if the model's tensors are unnamed.
    """
    if name in names:
        return names.index(name)
    in_order = all(each.startswith("OUTPUT__") for each in names) if in_order is None else in_order
    if number := re.search(r"__([0-9]{1,4})$", name):
        index = int(number[1])
    elif in_order:
        index = position
    else:
        return None
    return index if index < len(names) else None


def shape_matches(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    """Whether a shape matches a pattern in which -1 stands for any size."""
    return len(shape) == len(pattern) and all(
        dynamic in (-1, size) for size, dynamic in zip(shape, pattern, strict=True)
    )


def declared_datatype(declared: ModelInput | ModelOutput) -> str:
    return tensors.datatype_of(DataType.Name(declared.data_type))


def reshape(array: NDArray[Any], old: Sequence[int], new: Sequence[int], is_batched: bool) -> NDArray[Any]:
    """Apply a config's `reshape`. The dynamic dimensions of `new` take the sizes of those of `old`, in order."""
    batch, dims = array.shape[: int(is_batched)], array.shape[int(is_batched) :]
    dynamic = iter([size for size, declared in zip(dims, old, strict=False) if declared == -1])
    return array.reshape((*batch, *(next(dynamic, -1) if size == -1 else size for size in new)))


class TensorBackend:
    """Each request is one item. Requests can share a batch if their shapes match after the first dimension."""

    def __init__(self, graph: Graph, config: ModelConfig, inputs: list[int]) -> None:
        """`inputs` gives, for each of the graph's inputs in order, its index in `config.input`."""
        self._graph = graph
        self._inputs = [config.input[index] for index in inputs]
        self._outputs = list(config.output)
        self._is_batched = config.max_batch_size > 0

    def prepare(self, inputs: Tensors, truncate: bool) -> list[Item]:
        arrays = [
            reshape(inputs[each.name], each.dims, each.reshape.shape, self._is_batched)
            if each.HasField("reshape")
            else inputs[each.name]
            for each in self._inputs
        ]
        rows = len(arrays[0]) if self._is_batched else 1
        group = tuple((array.dtype, array.shape[1:]) for array in arrays)
        payload = rows, [self._graph.to_device(array) for array in arrays]
        return [Item(payload=payload, rows=rows, group=group)]

    def run(self, payloads: Sequence[Any]) -> list[Tensors]:
        columns = zip(*(staged for _, staged in payloads), strict=True)
        inputs = [self._graph.concatenate(parts) if len(parts) > 1 else parts[0] for parts in columns]
        outputs = self._match_outputs(self._graph.run(inputs))
        if not self._is_batched:
            return [outputs]
        edges = [0, *accumulate(rows for rows, _ in payloads)]
        for name, array in outputs.items():
            if array.shape[:1] != (edges[-1],):
                raise ValueError(f"{name} has shape {list(array.shape)} for {edges[-1]} rows; set max_batch_size to 0")
        return [{name: array[start:end] for name, array in outputs.items()} for start, end in pairwise(edges)]

    def sample(self, fill: int = 1) -> Item:
        inputs = {}
        for each in self._inputs:
            if not each.data_type:
                raise LookupError(f"the type of {each.name} is not known")
            shape = [1] * self._is_batched + [_SAMPLE_SIZE if size == -1 else size for size in each.dims]
            is_text, count = declared_datatype(each) == tensors.BYTES, math.prod(shape)
            flat = (
                strings([b"%d" % fill] * count)
                if is_text
                else np.full(count, fill, tensors.CODES[declared_datatype(each)])
            )
            inputs[each.name] = flat.reshape(shape)
        return self.prepare(inputs, truncate=False)[0]

    def has_independent_rows(self) -> bool:
        """Check that two sample rows give the same outputs in one batch as they do alone.

        A dynamic first dimension need not be a batch dimension. It could be time, for example.
        """
        try:
            payloads = [self.sample(fill).payload for fill in (1, 0)]
            pairs = zip(self.run(payloads), (self.run([each])[0] for each in payloads), strict=True)
            return all(_is_close(together[name], alone[name]) for together, alone in pairs for name in alone)
        except Exception:  # If the samples do not run, batching cannot be shown to be safe.
            return False

    def _match_outputs(self, results: Tensors) -> Tensors:
        """Name and reshape the outputs as the config declares them. If it declares none, return them all."""
        named = {}
        for position, declared in enumerate(self._outputs):
            if (index := find_tensor(declared.name, position, list(results))) is None:
                raise OutputMismatchError(f"{declared.name} is not among the model's outputs: {', '.join(results)}")
            array = list(results.values())[index]
            if declared.HasField("reshape"):
                array = reshape(array, declared.reshape.shape, declared.dims, self._is_batched)
            # Outputs that the file describes were checked at load time. The others can only be checked here.
            shape = [-1] * self._is_batched + list(declared.dims)
            if self._graph.outputs is None and (
                DATATYPES[array.dtype] != declared_datatype(declared) or not shape_matches(array.shape, shape)
            ):
                raise OutputMismatchError(
                    f"{declared.name} is {DATATYPES[array.dtype]} {list(array.shape)}, which does not match its config"
                )
            named[declared.name] = array
        return named or results


def _is_close(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=1e-2, atol=1e-3 * float(np.abs(second).max(initial=0)), equal_nan=True)
