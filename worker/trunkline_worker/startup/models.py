"""Loads everything that one worker serves: one-shot models, and one language model or several on demand."""

from dataclasses import replace
from functools import partial

from trunkline_kernels.driver import DRIVER, Driver
from trunkline_protos.wire import MAX_LANGUAGE_MODELS
from trunkline_worker.config import EngineConfig, OneShotConfig, StartupError, WorkerConfig
from trunkline_worker.oneshot.backend import OneShotModel
from trunkline_worker.oneshot.loading.kinds import ModelKind, find_kind
from trunkline_worker.startup.demand.on_demand import open_on_demand
from trunkline_worker.startup.engine import load_model
from trunkline_worker.startup.loaded import Models
from trunkline_worker.startup.rank import Connect


def load_models(config: WorkerConfig, connect: Connect | None = None, driver: Driver = DRIVER) -> Models:
    engines = {model: config.engine_for(model) for model in config.models}
    languages = [model for model in config.models if find_kind(model, engines[model].hub) is ModelKind.LANGUAGE]
    others, engine = tuple(model for model in config.models if model not in languages), config.engine
    _check_count(languages, engine)
    config.check_flags(has_language_model=bool(languages), has_named_one_shots=bool(others))
    one_shots: list[OneShotModel] = []
    repository = None
    if others or config.repositories:
        from trunkline_worker.oneshot.loading.budget import load_within_budget
        from trunkline_worker.oneshot.repository.manager import Repository
        from trunkline_worker.startup.device.encoder_kernels import open_encoder_kernels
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
    configs = [replace(config, engine=engine).engine_for(model) for model in languages]
    if engine.max_loaded_models is None:
        return Models(load_model(configs[0], driver, connect), one_shots, repository)
    max_loaded = min(engine.max_loaded_models, len(languages))
    on_demand = open_on_demand([replace(each, max_loaded_models=max_loaded) for each in configs], max_loaded, driver)
    return Models(None, one_shots, repository, on_demand=on_demand, max_loaded=max_loaded)


def _check_count(languages: list[str], engine: EngineConfig) -> None:
    if len(languages) > 1 and engine.max_loaded_models is None:
        raise StartupError(
            f"a worker runs one language model, and {' and '.join(languages)} both seem to be one; "
            "--max-loaded-models lets it offer several"
        )
    if len(set(languages)) < len(languages):
        raise StartupError("the same MODEL is given twice")
    if len(languages) > MAX_LANGUAGE_MODELS:
        raise StartupError(f"a worker offers at most {MAX_LANGUAGE_MODELS} language models, not {len(languages)}")
