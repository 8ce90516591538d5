"""Loads the served versions of one model of a repository, whichever backend it has."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trunkline_protos.repository import NONE, to_json
from trunkline_worker.config import StartupError
from trunkline_worker.config.repository_flags import RepositoryFlags
from trunkline_worker.oneshot.backend import Backend, OneShotModel
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.loading import digests, hints, loader, sizing
from trunkline_worker.oneshot.loading.kinds import ModelKind
from trunkline_worker.oneshot.loading.repository import ENSEMBLE, PYTHON, ModelFile
from trunkline_worker.oneshot.python.backend import PythonBackend, close_models
from trunkline_worker.oneshot.repository.ensemble import plan_ensemble

logger = logging.getLogger(__name__)

_PYTHON_ROW_SECONDS = 0.001  # Assumed until it has served a request. Users' code is never run on made-up inputs.


def load_versions(
    files: Sequence[ModelFile],
    steps: Mapping[str, Sequence[OneShotModel]],
    flags: RepositoryFlags,
    context: DeviceContext,
) -> list[OneShotModel]:
    """Load all of the versions or none. `steps` has the models that an ensemble names."""
    models: list[OneShotModel] = []
    try:
        with loader.explain_failures(context):
            for file in files:
                models.append(_load_version(file, steps, flags, context))
    except BaseException:
        close_models(models)
        raise
    return models


def _load_version(
    file: ModelFile, steps: Mapping[str, Sequence[OneShotModel]], flags: RepositoryFlags, context: DeviceContext
) -> OneShotModel:
    backend, written = _backend_of(file), to_json(file.config)
    context = hints.apply_hints(file.config, backend, context)
    if backend == ENSEMBLE:
        model = _load_ensemble(file, steps, context)
    elif backend == PYTHON:
        model = _load_python(file, flags, context)
    else:
        model = loader.load_file(file, context)
        if flags.model_control_mode == NONE:
            return model  # Its revision covers only its files, so that it matches that of older workers.
    revision = f"{file.version}:{digests.digest_values(model.canonical_revision, written, file.labels)}"
    return replace(model, revision=revision, canonical_revision=revision)


def _backend_of(file: ModelFile) -> str:
    named = file.config.backend or file.config.platform
    if not named:
        return {".onnx": hints.ONNX, ".py": PYTHON}.get(file.path.suffix, hints.TORCH)
    return next(each for each in (hints.ONNX, hints.TORCH, PYTHON, ENSEMBLE) if named.startswith(each))


def _load_ensemble(
    file: ModelFile, steps: Mapping[str, Sequence[OneShotModel]], context: DeviceContext
) -> OneShotModel:
    sizing.check_settings(file.config)
    ensemble = plan_ensemble(file.config, steps)
    models = [step.model for step in ensemble.steps]
    names = ", ".join(model.config.name for model in models)
    logger.info("Loaded %s version %d: an ensemble of %s", file.config.name, file.version, names)
    revision = " ".join(model.canonical_revision for model in models)
    model = _unmeasured(file, ensemble, context, revision, sum(each.row_seconds for each in models))
    return replace(model, labels=ensemble.labels | file.labels)


def _load_python(file: ModelFile, flags: RepositoryFlags, context: DeviceContext) -> OneShotModel:
    if not flags.allow_python_backend:
        raise StartupError(f"{file.path} is a Python model; if you trust its code, use --allow-python-backend")
    # Other files may be logs or caches that the model writes, which would differ between workers.
    revision = digests.digest(sorted({file.path, *file.path.parent.rglob("*.py")}))
    backend = PythonBackend(file, context, flags.python_backend_timeout_seconds)
    logger.info("Loaded %s version %d: Python, instances %d", file.config.name, file.version, backend.num_instances)
    return _unmeasured(file, backend, context, revision, _PYTHON_ROW_SECONDS)


def _unmeasured(
    file: ModelFile, backend: Backend, context: DeviceContext, revision: str, row_seconds: float
) -> OneShotModel:
    return OneShotModel(
        config=file.config,
        version=file.version,
        task=ModelKind.FILE.value,
        revision=revision,
        canonical_revision=revision,
        backend=backend,
        limits=sizing.batch_limits(file.config, max(1, file.config.max_batch_size)),
        row_seconds=row_seconds,
        device=str(context.device),
        set_up_thread=context.set_up_thread,
        labels=file.labels,
    )
