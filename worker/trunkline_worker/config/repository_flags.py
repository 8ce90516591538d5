"""The flags of a worker's Triton model repositories. Those that Triton has keep its spelling."""

from dataclasses import dataclass

from trunkline_protos.flags.fields import changed_flags, flag, validate_flags
from trunkline_protos.flags.values import OneOf, number, switch, utf8


@dataclass(frozen=True, kw_only=True)
class RepositoryFlags:
    model_control_mode: str = flag(
        "none",
        OneOf("none", "poll", "explicit"),
        "none loads every model at start-up; poll also follows changes to the files; explicit lets clients load and "
        "unload models",
    )
    load_model: tuple[str, ...] = flag(
        (), utf8, "in explicit mode, a model to load at start-up, or * for all", metavar="NAME"
    )
    repository_poll_secs: float = flag(
        15.0, number(0.1), "in poll mode, the time between two looks at the files", metavar="SECONDS"
    )
    exit_on_error: bool | None = flag(
        None,
        switch,
        "whether a model that cannot load stops the start; otherwise it is reported as unavailable",
        metavar="true|false",
        default_help="only if there is nothing else to serve",
    )
    allow_python_backend: bool = flag(
        False, switch, "run the model.py files of Python models, which can do anything that the worker can"
    )
    # A batch may wait this long for a restart and as long again to run, and the worker counts as hung after 300 s.
    python_backend_timeout_seconds: float = flag(
        60.0, number(0.1, 120), "restart a Python model whose batch takes longer than this", metavar="SECONDS"
    )

    def check(self, has_repository: bool, error_type: type[Exception]) -> None:
        """Refuse a bad value, or a flag that would have no effect."""
        validate_flags(self, error_type)
        modes = {"load-model": "explicit", "repository-poll-secs": "poll"}
        for given in changed_flags(self):
            if not has_repository:
                raise error_type(f"--{given.name} needs --model-repository")
            if modes.get(given.name, self.model_control_mode) != self.model_control_mode:
                raise error_type(f"--{given.name} needs --model-control-mode {modes[given.name]}")
