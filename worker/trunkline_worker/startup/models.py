"""Loads everything that one worker serves: one-shot models, and at most one language model."""

from dataclasses import replace
from functools import partial

from trunkline_worker.config import OneShotConfig, StartupError, WorkerConfig
from trunkline_worker.oneshot.backend import OneShotModel
from trunkline_worker.oneshot.loading.kinds import ModelKind, find_kind
from trunkline_worker.startup.engine import load_model
from trunkline_worker.startup.loaded import Models
from trunkline_worker.startup.rank import Connect


def load_models(config: WorkerConfig, connect: Connect | None = None) -> Models:
    engines = {model: config.engine_for(model) for model in config.models}
    languages = [model for model in config.models if find_kind(model, engines[model].hub) is ModelKind.LANGUAGE]
    others, engine = tuple(model for model in config.models if model not in languages), config.engine
    if len(languages) > 1:
        raise StartupError(f"a worker runs one language model, and {' and '.join(languages)} both seem to be one")
    config.check_flags(has_language_model=bool(languages), has_named_one_shots=bool(others))
    one_shots: list[OneShotModel] = []
    repository = None
    if others or config.repositories:
        from trunkline_worker.oneshot.loading.budget import load_within_budget
        from trunkline_worker.oneshot.repository.manager import Repository
        from trunkline_worker.startup.encoder_kernels import open_encoder_kernels
        from trunkline_worker.startup.pooling_engine import open_decoder

        one_shot_config = OneShotConfig(
            models=others,
            batching=config.batching,
            names={model: engines[model].served_model_name or () for model in others},
            hubs={model: engines[model].hub for model in others},
        )
        load = partial(load_within_budget, one_shot_config, engine, open_encoder_kernels, bool(languages))
        if config.repositories:
            repository = Repository(config.repositories, config.repository_flags, stands_alone=not config.models)
            load = partial(load, load_repository=repository.start)
        one_shots, engine = load(partial(open_decoder, engine))
    if not languages:
        return Models(None, one_shots, repository)
    language = load_model(replace(config, engine=engine).engine_for(languages[0]), connect=connect)
    return Models(language, one_shots, repository)
