"""The further names that workers give their models with --served-model-name."""

from collections.abc import Iterable, Mapping

from trunkline_router.workers.connection import WorkerConnection, WorkerConnectionError
from trunkline_router.workers.models import ServedModel


class NameConflictError(WorkerConnectionError):
    """One name would stand for two models."""


def aliases_from(connection: WorkerConnection, name: str) -> Iterable[str]:
    """Return the aliases that one worker gives its model of this name."""
    return connection.one_shot_models.get(name, connection.model).aliases


def check_names(offered: list[tuple[WorkerConnection, str]], in_use: Mapping[str, ServedModel]) -> None:
    """Refuse a new worker, with these streams and model names, if it gives any name to a second model."""
    if len({name for _, name in offered}) < len(offered):
        raise NameConflictError("two of its models have the same name")
    owners = {each: model.name for model in in_use.values() for each in (model.name, *model.aliases)}
    for connection, name in offered:
        for each in (name, *aliases_from(connection, name)):
            if (owner := owners.setdefault(each, name)) != name:
                raise NameConflictError(f"{each} cannot be a name of both {owner} and {name}")
