"""Keeps a worker's loaded models in step with its repositories' files, and with what it was told to load."""

import contextlib
import logging
import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trunkline_protos.repository import EXPLICIT, NONE, with_steps
from trunkline_worker.config import StartupError
from trunkline_worker.config.repository_flags import RepositoryFlags
from trunkline_worker.oneshot.backend import OneShotModel
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.loading.repository import list_models, read_config, read_model
from trunkline_worker.oneshot.python.backend import close_models
from trunkline_worker.oneshot.repository.versions import load_versions

logger = logging.getLogger(__name__)

MAX_NESTING = 16
_MAX_ERROR_CHARS = 800

_Files = frozenset[tuple[str, int, int, int]]  # The path, size, mtime and ctime of each file in a model's folder.


@dataclass(frozen=True, kw_only=True)
class ModelState:
    """A model that should be loaded. If a reload fails, it has both its earlier `versions` and an `error`."""

    versions: Sequence[OneShotModel] = ()
    error: str = ""
    loaded_at: int = 0
    files: _Files | None = None  # As they were at the last attempt.
    steps: Mapping[str, Sequence[OneShotModel]] = field(default_factory=dict)  # Those that the last attempt saw.


class Repository:
    """All of a worker's repositories, as one. `update` blocks, and only one thread at a time may call it."""

    def __init__(self, roots: Sequence[Path], flags: RepositoryFlags, stands_alone: bool) -> None:
        """`stands_alone` means that the worker has no other models."""
        self.flags = flags
        self.states: Mapping[str, ModelState] = {}  # Replaced as a whole, so any thread may read it.
        self._roots = roots
        self._stands_alone = stands_alone
        self._named: dict[str, Sequence[OneShotModel]] = {}
        self._context: DeviceContext

    def start(self, context: DeviceContext, named: Sequence[OneShotModel]) -> None:
        """Load the first models. `named` are those of the command line, which ensembles may use too."""
        self._context, flags = context, self.flags
        self._named = {model.config.name: [model] for model in named}
        for root in self._roots:
            if flags.model_control_mode == NONE and not list_models(root):
                raise StartupError(f"--model-repository {root}: expected a folder with one subfolder per model")
        index = self.index()
        if taken := index.keys() & self._named.keys():
            raise StartupError(f"two models are both called {min(taken)}")
        if unknown := set(flags.load_model) - index.keys() - {"*"}:
            raise StartupError(f"--load-model {min(unknown)}: the repository has no such model")
        is_chosen = flags.model_control_mode == EXPLICIT and "*" not in flags.load_model
        self.update(with_steps(flags.load_model, index) if is_chosen else index, reload=())
        must_stop = flags.exit_on_error
        if must_stop is None:
            has_nothing = self._stands_alone and not any(state.versions for state in self.states.values())
            must_stop = has_nothing and flags.model_control_mode == NONE
        if must_stop and (errors := [state.error for state in self.states.values() if state.error]):
            self.close([model for state in self.states.values() for model in state.versions])
            raise StartupError("; ".join(errors))

    def index(self) -> dict[str, list[str]]:
        """Return each model that is in the repositories now, with the steps that its config names."""
        return {name: _step_names(folders) for name, folders in self._folders().items()}

    def update(self, wanted: Collection[str], reload: Collection[str]) -> None:
        """Load the `wanted` models that are not loaded, and drop all others.

        Those in `reload` are loaded again if their files have changed. An ensemble follows its steps.
        """
        folders, states = self._folders(), dict[str, ModelState]()

        def resolve(name: str, parents: tuple[str, ...]) -> Sequence[OneShotModel]:
            if name in self._named:
                return self._named[name]
            if name not in wanted or name in parents or len(parents) > MAX_NESTING:
                return ()
            if name not in states:
                old = self.states.get(name, ModelState())
                found = folders.get(name, [])
                files = _list_files(found) if name in reload or old.files is None else old.files
                names = _step_names(found) if files != old.files else old.steps
                steps = {step: resolve(step, (*parents, name)) for step in names}
                is_same = files == old.files and all(steps[step] is old.steps[step] for step in steps)
                states[name] = old if is_same else self._load(name, found, replace(old, files=files, steps=steps))
            return states[name].versions

        for name in sorted(wanted):
            resolve(name, ())
        for name in sorted(self.states.keys() - states.keys()):
            logger.info("Unloaded %s", name)
        self.states = states

    def forget_failures(self, names: Collection[str]) -> None:
        """Make the next update try these again even if their files are the same, since memory may have been freed."""
        self.states = {
            name: replace(state, files=None) if state.error and name in names else state
            for name, state in self.states.items()
        }

    def close(self, models: Sequence[OneShotModel]) -> None:
        """Release what the models hold besides memory. This blocks for a few seconds at most."""
        close_models(models)

    def _folders(self) -> dict[str, list[Path]]:
        """A name from a client is only ever looked up here, and never joined to a path."""
        folders: dict[str, list[Path]] = {}
        for folder in (folder for root in self._roots for folder in list_models(root)):
            folders.setdefault(folder.name, []).append(folder)
        return folders

    def _load(self, name: str, folders: Sequence[Path], state: ModelState) -> ModelState:
        try:
            if len(folders) != 1:
                raise StartupError(f"two models are both called {name}" if folders else f"{name} has no folder")
            if missing := [step for step, versions in state.steps.items() if not versions]:
                raise StartupError(f"{name}: its step {missing[0]} is not loaded, or leads back to it")
            versions = load_versions(read_model(folders[0]), state.steps, self.flags, self._context)
            return replace(state, versions=versions, error="", loaded_at=time.time_ns())
        except Exception as error:  # Whatever a model's files make a library raise, the other models go on.
            text = str(error) if isinstance(error, StartupError) else f"{name}: {type(error).__name__}: {error}"
            text = "".join(each if each.isprintable() else " " for each in text[:_MAX_ERROR_CHARS])
        # An ensemble cannot keep its earlier plan, whose steps may be about to stop.
        kept = () if any(model.config.ensemble_scheduling.step for model in state.versions) else state.versions
        logger.warning("%s %s: %s", name, "keeps its earlier files" if kept else "is unavailable", text)
        return replace(state, versions=kept, error=text)


def _step_names(folders: Sequence[Path]) -> list[str]:
    try:
        return [step.model_name for each in folders for step in read_config(each).ensemble_scheduling.step]
    except (StartupError, OSError):  # Loading the model reports it.
        return []


def _list_files(folders: Sequence[Path]) -> _Files:
    found = set()
    for folder in folders:
        # Links are followed only for the folders of versions, so that a loop of them cannot be walked for ever.
        with contextlib.suppress(OSError):
            for top in (folder, *(each for each in folder.iterdir() if each.is_symlink())):
                for parent, _, names in os.walk(top):
                    found.add((parent, 0, 0, 0))
                    for path in (os.path.join(parent, name) for name in names):
                        with contextlib.suppress(OSError):
                            status = os.stat(path)
                            # New weights have the old size, and `cp -p` or an image may give them the old mtime.
                            found.add((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return frozenset(each for each in found if "__pycache__" not in each[0])
