"""Checks an ensemble against the models of its steps, and orders the steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from trunkline_protos.kserve.kserve_pb2 import DataType, ModelConfig, ModelEnsembling
from trunkline_worker.config import StartupError
from trunkline_worker.oneshot.backend import OneShotModel

MAX_STEPS = 256  # Including those of nested ensembles.


@dataclass(frozen=True, kw_only=True)
class Step:
    model: OneShotModel
    # Both map the model's names for its tensors to the ensemble's.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class Ensemble:
    """It stands where a model's backend does, but has no batches of its own: each step joins its model's queue."""

    steps: list[Step]  # Each needs only the outputs of earlier ones.
    num_steps: int  # With those of nested ensembles.

    @property
    def labels(self) -> dict[str, Sequence[str]]:
        """The class labels that the steps have for their outputs, under the ensemble's names."""
        return {
            tensor: step.model.labels[name]
            for step in self.steps
            for name, tensor in step.outputs.items()
            if name in step.model.labels
        }

    def prepare(self, *_: object) -> NoReturn:
        raise TypeError("an ensemble runs through its steps")

    run = sample = prepare


def plan_ensemble(config: ModelConfig, models: Mapping[str, Sequence[OneShotModel]]) -> Ensemble:
    """`models` has the served versions of each step's model, in ascending order."""
    if not config.input or not config.output:
        raise StartupError(f"{config.name}: an ensemble must list its inputs and outputs")
    pending = [_bind(config, step, models[step.model_name]) for step in config.ensemble_scheduling.step]
    nested = [step.model.backend for step in pending]
    if (num_steps := len(pending) + sum(each.num_steps for each in nested if isinstance(each, Ensemble))) > MAX_STEPS:
        raise StartupError(f"{config.name}: it has more than {MAX_STEPS} steps, with those of nested ensembles")
    types = {each.name: each.data_type for each in config.input}  # Of the tensors that exist so far.
    ordered = []
    while pending:
        if not (stage := [step for step in pending if types.keys() >= set(step.inputs.values())]):
            missing = min({tensor for step in pending for tensor in step.inputs.values()} - types.keys())
            raise StartupError(f"{config.name}: no input or earlier step gives the tensor {missing!r}")
        for step in stage:
            _connect(config, step, types)
        ordered += stage
        pending = [step for step in pending if not any(step is each for each in stage)]
    for output in config.output:
        if output.name not in types:
            raise StartupError(f"{config.name}: no step gives the output {output.name!r}")
        _check_type(config, output.name, types[output.name], output.data_type, "the ensemble's output")
    return Ensemble(ordered, num_steps)


def _bind(config: ModelConfig, step: ModelEnsembling.Step, versions: Sequence[OneShotModel]) -> Step:
    matching = [model for model in versions if step.model_version in (-1, model.version)]
    if not matching:
        raise StartupError(f"{config.name}: version {step.model_version} of {step.model_name} is not served")
    own = matching[-1].config
    if own.model_transaction_policy.decoupled:
        raise StartupError(f"{config.name}: its step {own.name} is decoupled, which ensembles do not support")
    if 0 < own.max_batch_size < config.max_batch_size and own.platform != "huggingface":
        raise StartupError(f"{config.name}: its max_batch_size is greater than that of its step {own.name}")
    unknown = set(step.input_map).difference(each.name for each in own.input)
    if own.output:  # A TorchScript file with no config does not list them.
        unknown |= set(step.output_map).difference(each.name for each in own.output)
    if unknown:
        raise StartupError(f"{config.name}: its step {own.name} has no tensor {min(unknown)!r}")
    if missing := [each.name for each in own.input if not each.optional and each.name not in step.input_map]:
        raise StartupError(f"{config.name}: the input_map of its step {own.name} lacks {missing[0]!r}")
    return Step(model=matching[-1], inputs=dict(step.input_map), outputs=dict(step.output_map))


def _connect(config: ModelConfig, step: Step, types: dict[str, DataType.ValueType]) -> None:
    """Check the types of a step's inputs, and add those of its outputs."""
    own = step.model.config
    for each in own.input:
        if tensor := step.inputs.get(each.name):
            _check_type(config, tensor, types[tensor], each.data_type, f"{each.name} of {own.name}")
    declared = {each.name: each.data_type for each in own.output}
    for name, tensor in step.outputs.items():
        if tensor in types:
            raise StartupError(f"{config.name}: the tensor {tensor!r} is given twice")
        types[tensor] = declared.get(name, DataType.TYPE_INVALID)


def _check_type(
    config: ModelConfig, tensor: str, found: DataType.ValueType, wanted: DataType.ValueType, user: str
) -> None:
    if found and wanted and found != wanted:
        raise StartupError(f"{config.name}: {tensor} is {DataType.Name(found)}, but {user} is {DataType.Name(wanted)}")
