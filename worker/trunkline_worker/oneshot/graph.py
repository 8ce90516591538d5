"""Models that take and give tensors, whichever runtime computes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trunkline_protos import tensors
from trunkline_protos.kserve.kserve_pb2 import DataType, ModelConfig, ModelInput, ModelOutput
from trunkline_worker.batching.model import Tensors, strings
from trunkline_worker.batching.queue import Item

_SAMPLE_SIZE = 16  # For a dimension that may have any.


@dataclass(frozen=True)
class Spec:
    name: str
    datatype: str | None = None
    shape: tuple[int, ...] | None = None  # -1 where any size goes.


class Graph(Protocol):
    platform: str
    inputs: list[Spec]
    outputs: list[Spec] | None  # None when only running it tells.

    def stage(self, array: NDArray[Any]) -> Any: ...

    def join(self, parts: Sequence[Any]) -> Any: ...

    def run(self, inputs: Sequence[Any]) -> list[NDArray[Any]]: ...


def datatype_in(declared: ModelInput | ModelOutput) -> str:
    return tensors.datatype_of(DataType.Name(declared.data_type))


def _reshape(array: NDArray[Any], old: Sequence[int], new: Sequence[int], is_batched: bool) -> NDArray[Any]:
    """The sizes that are free in `old` fill those that are free in `new`, in order."""
    batch, own = array.shape[: int(is_batched)], array.shape[int(is_batched) :]
    free = iter([size for size, declared in zip(own, old, strict=False) if declared == -1])
    return array.reshape((*batch, *(next(free, -1) if size == -1 else size for size in new)))


class GraphBackend:
    """Requests share a batch when their shapes are equal apart from the first dimension."""

    def __init__(self, graph: Graph, config: ModelConfig, inputs: list[int], outputs: list[int] | None) -> None:
        """`inputs` are indices into the config's, in the graph's order; `outputs` the other way round."""
        self._graph = graph
        self._inputs = [config.input[index] for index in inputs]
        self._outputs = None if outputs is None else list(zip(outputs, config.output, strict=True))
        self._is_batched = config.max_batch_size > 0

    def prepare(self, inputs: Tensors, truncate: bool) -> list[Item]:
        arrays = [
            _reshape(inputs[each.name], each.dims, each.reshape.shape, self._is_batched)
            if each.HasField("reshape")
            else inputs[each.name]
            for each in self._inputs
        ]
        rows = len(arrays[0]) if self._is_batched else 1
        group = tuple((array.dtype, array.shape[1:]) for array in arrays)
        return [Item((rows, list(map(self._graph.stage, arrays))), rows, group=group)]

    def run(self, payloads: Sequence[Any]) -> list[Tensors]:
        columns = zip(*(staged for _, staged in payloads), strict=True)
        outputs = self._name(
            self._graph.run([self._graph.join(parts) if len(parts) > 1 else parts[0] for parts in columns])
        )
        if not self._is_batched:
            return [outputs]
        edges = [0, *accumulate(rows for rows, _ in payloads)]
        for name, array in outputs.items():
            if array.shape[:1] != (edges[-1],):
                raise ValueError(f"{name} has shape {list(array.shape)} for {edges[-1]} rows; set max_batch_size to 0")
        return [{name: array[start:end] for name, array in outputs.items()} for start, end in pairwise(edges)]

    def sample(self) -> Item:
        inputs = {}
        for each in self._inputs:
            if not each.data_type:
                raise LookupError(f"the type of {each.name} is not known")
            shape = [1] * self._is_batched + [_SAMPLE_SIZE if size == -1 else size for size in each.dims]
            is_text = datatype_in(each) == tensors.BYTES
            flat = strings([b"1"] * math.prod(shape)) if is_text else np.ones(shape, tensors.CODES[datatype_in(each)])
            inputs[each.name] = flat.reshape(shape)
        return self.prepare(inputs, truncate=False)[0]

    def _name(self, results: list[NDArray[Any]]) -> Tensors:
        if self._outputs is None:
            return {f"OUTPUT__{index}": array for index, array in enumerate(results)}
        return {
            each.name: _reshape(results[index], each.reshape.shape, each.dims, self._is_batched)
            if each.HasField("reshape")
            else results[index]
            for index, each in self._outputs
        }
