"""Completes a config's inputs and outputs from the model's file, and checks that the two agree."""

import re
from collections.abc import Sequence

from trunkline_protos import tensors
from trunkline_protos.kserve.kserve_pb2 import ModelConfig, ModelInput, ModelOutput
from trunkline_worker.config import StartupError
from trunkline_worker.oneshot.graph import Graph, GraphBackend, Spec, datatype_in

_Declared = Sequence[ModelInput | ModelOutput]


def can_batch(graph: Graph) -> bool:
    specs = [*graph.inputs, *(graph.outputs or [Spec("unknown")])]
    return all(spec.shape and spec.shape[0] == -1 for spec in specs)


def bind(graph: Graph, config: ModelConfig) -> GraphBackend:
    """`config.max_batch_size` must already say whether there is a batch dimension."""
    is_batched = config.max_batch_size > 0
    for declared, specs in ((config.input, graph.inputs), (config.output, graph.outputs or [])):
        for spec in () if declared else specs:
            added = declared.add(name=spec.name, dims=(spec.shape or ())[int(is_batched) :])
            if spec.datatype is not None:
                added.data_type = tensors.config_type_of(spec.datatype)  # type: ignore[assignment]
    by_name = graph.platform.startswith("onnx")
    inputs = _match(config, config.input, graph.inputs, by_name)
    if not inputs or sorted(inputs) != list(range(len(graph.inputs))):
        raise StartupError(f"{config.name}: its inputs must be the model's: {', '.join(s.name for s in graph.inputs)}")
    outputs = _match(config, config.output, graph.outputs, by_name) if config.output else None
    return GraphBackend(graph, config, [inputs.index(index) for index in range(len(inputs))], outputs)


def _match(config: ModelConfig, declared: _Declared, specs: list[Spec] | None, by_name: bool) -> list[int]:
    """For PyTorch, as in Triton: by name, or else by the number after two underscores, or else in order."""
    names, indices = [spec.name for spec in specs or ()], []
    for position, each in enumerate(declared):
        number = re.search(r"__([0-9]{1,4})$", each.name)
        index = names.index(each.name) if each.name in names else int(number[1]) if number else position
        if specs is not None:
            if index >= len(specs) or (by_name and each.name not in names):
                raise StartupError(f"{config.name}: {each.name} is not among the model's {', '.join(names)}")
            _check(config, each, specs[index])
        indices.append(index)
    return indices


def _check(config: ModelConfig, declared: ModelInput | ModelOutput, spec: Spec) -> None:
    if spec.datatype not in (None, datatype_in(declared)):
        raise StartupError(
            f"{config.name}: {declared.name} is {spec.datatype} in the model, not {datatype_in(declared)}"
        )
    shape = [-1] * (config.max_batch_size > 0) + list(
        declared.reshape.shape if declared.HasField("reshape") else declared.dims
    )
    # ONNX Runtime gives no dimensions both for a scalar and when it does not know them.
    if spec.shape and (
        len(shape) != len(spec.shape)
        or any(real not in (-1, size) for real, size in zip(spec.shape, shape, strict=True))
    ):
        problem = (
            f"{declared.name} has shape {list(spec.shape)} in the model, but its dims and max_batch_size make {shape}"
        )
        raise StartupError(f"{config.name}: {problem}")
