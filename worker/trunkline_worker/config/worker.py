"""The settings of a whole worker: its service, its list of models, and the batching of its one-shot models."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trunkline_protos.flags.fields import Scope, changed_flags, flag, validate_flags
from trunkline_protos.flags.values import integer, switch
from trunkline_worker.config.engine import EngineConfig, StartupError
from trunkline_worker.config.model_flags import HubOptions
from trunkline_worker.config.repository_flags import RepositoryFlags


@dataclass(frozen=True)
class ServiceConfig:
    batch_pool: bool = False  # Whether this worker runs only batch requests.
    secret: str | None = field(default=None, repr=False)  # The secret that routers must send.
    stuck_seconds: float = 30  # The engine counts as stuck when it has work but makes no progress for this long.
    vllm_metrics: bool = flag(False, switch, "also report preemptions and draft tokens under vLLM's metric names")


@dataclass(frozen=True, kw_only=True)
class BatchingConfig:
    """Dynamic batching of one-shot models. A model in a Triton repository uses its config.pbtxt instead."""

    max_batch_size: int | None = flag(
        None,
        integer(0, 16384),
        "the maximum number of rows in a batch; 1 turns batching off, and 0 means that the model file's inputs have "
        "no batch dimension",
        metavar="N",
        default_help="measured at start-up",
        scope=Scope.ONE_SHOT,
    )
    preferred_batch_size: tuple[int, ...] = flag(
        (),
        integer(1, 16384),
        "run a batch of this size at once, without waiting for more requests",
        metavar="N",
        scope=Scope.ONE_SHOT,
    )
    max_queue_delay_microseconds: int = flag(
        0, integer(0), "how long a batch waits for more requests before it runs", metavar="N", scope=Scope.ONE_SHOT
    )
    priority_levels: int = flag(
        0,
        integer(0, 2**30),
        "the number of priority levels, or 0 for no priorities; a request that sets none gets the lowest",
        metavar="N",
        scope=Scope.ONE_SHOT,
    )
    max_queue_size: int = flag(
        0,
        integer(0),
        "the maximum number of requests in a worker's queue; 0 means no limit",
        metavar="N",
        scope=Scope.ONE_SHOT,
    )
    queue_timeout_microseconds: int = flag(
        0,
        integer(0),
        "how long a request may wait in a worker's queue; 0 means no limit",
        metavar="N",
        scope=Scope.ONE_SHOT,
    )
    instance_count: int = flag(
        1, integer(1, 64), "the number of batches that run concurrently", metavar="N", scope=Scope.ONE_SHOT
    )

    def __post_init__(self) -> None:
        validate_flags(self, StartupError)


@dataclass(frozen=True, kw_only=True)
class OneShotConfig:
    """A worker's one-shot models: those that answer in one forward pass, such as embedding models and classifiers."""

    models: tuple[str, ...]
    batching: BatchingConfig = field(default_factory=BatchingConfig)
    # These two are by model, and may leave a model out.
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    hubs: Mapping[str, HubOptions] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """All of a worker's models share the device and the memory budget in `engine`. `engine.model` is not used."""

    models: tuple[str, ...]
    engine: EngineConfig
    repositories: tuple[Path, ...] = ()
    repository_flags: RepositoryFlags = field(default_factory=RepositoryFlags)
    batching: BatchingConfig = field(default_factory=BatchingConfig)

    def __post_init__(self) -> None:
        self.repository_flags.check(bool(self.repositories), StartupError)
        prefixes = tuple(f"{model}=" for model in self.models)
        for name, values in (("served-model-name", self.engine.served_model_name), ("revision", self.engine.revision)):
            for value in values or ():
                if len(self.models) != 1 and not value.startswith(prefixes):
                    raise StartupError(f"--{name} {value} needs exactly one MODEL; with several, write MODEL={value}")
        names = [name for model in set(self.models) for name in self.engine_for(model).served_model_name or [model]]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise StartupError(f"--served-model-name: {min(repeated)} would name two models")

    def only(self, *models: str) -> "WorkerConfig":
        """The same config for some of its models, without the `MODEL=` values of the others."""
        return replace(self, models=models, engine=self._engine_of(models))

    def engine_for(self, model: str) -> EngineConfig:
        """The flags as they apply to one of the models."""
        engine = self._engine_of((model,))
        names = tuple(name.removeprefix(f"{model}=") for name in engine.served_model_name or ())
        revision = tuple(each.removeprefix(f"{model}=") for each in engine.revision)
        return replace(engine, model=model, served_model_name=names or None, revision=revision)

    def _engine_of(self, models: tuple[str, ...]) -> EngineConfig:
        others = tuple(f"{model}=" for model in self.models if model not in models)
        names = tuple(name for name in self.engine.served_model_name or () if not name.startswith(others))
        revision = tuple(each for each in self.engine.revision if not each.startswith(others))
        left_out = {each.removesuffix("=") for each in others}
        left_out |= {name.partition("=")[2] for name in self.engine.served_model_name or () if name.startswith(others)}
        other_models = self.engine.other_models | {name.rstrip("/") for name in left_out if self.engine.enable_lora}
        return replace(self.engine, served_model_name=names or None, revision=revision, other_models=other_models)

    def check_flags(self, has_language_model: bool, has_named_one_shots: bool) -> None:
        """Refuses a flag that affects none of this worker's models, since it would be silently ignored."""
        applies = {Scope.ANY: True, Scope.LANGUAGE: has_language_model, Scope.ONE_SHOT: has_named_one_shots}
        for given in (*changed_flags(self.batching), *changed_flags(self.engine)):
            if not applies[given.scope]:
                raise StartupError(f"--{given.name} applies to none of these models; it is for {given.scope.value}")
