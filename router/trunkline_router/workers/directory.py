"""Finds the served model that a request names."""

from typing import cast

import grpc

from trunkline_protos.errors import TrunklineError, invalid
from trunkline_router.scheduling.admission import RefusalError
from trunkline_router.workers.connection import WorkerConnection
from trunkline_router.workers.models import GENERATE, ServedLanguageModel, ServedModel
from trunkline_router.workers.oneshot_model import ServedOneShotModel
from trunkline_router.workers.repositories import Repositories, RepositoryLink


class ModelDirectory:
    """What is served now. `WorkerRegistry` keeps it up to date."""

    def __init__(self) -> None:
        self.models: dict[str, ServedModel] = {}  # The revisions that take new requests, by name.
        self.tasks: dict[str, str] = {}  # The task of every model that has ever had a worker, by name.
        self.repositories = Repositories()
        self.links: dict[WorkerConnection, RepositoryLink] = {}  # Of every worker in use.
        self._aliases: dict[str, str] = {}  # To models' names. They outlast a model's workers, as `tasks` does.

    @property
    def is_ready(self) -> bool:
        """A worker that can still load models counts, or a load could never reach it through a Service."""
        return bool(self.models) or any(link.can_change and not each.draining for each, link in self.links.items())

    def served_name(self, name: str, task: str | None) -> str:
        """Return the name of the model that a request refers to, or "" if there is none.

        The result is safe as a metric label, because it is never arbitrary text from a client.
        """
        if name:
            return self._aliases.get(name, name if name in self.tasks else "")
        # Consider every model ever seen, so that a request with no model name does not go to another model while its
        # usual one is down.
        matching = [each for each, served_task in self.tasks.items() if _task_matches(served_task, task)]
        return matching[0] if len(matching) == 1 else ""

    def find(self, name: str) -> ServedLanguageModel:
        """Return the language model with this name, or raise. The name may be empty if there is only one."""
        return cast(ServedLanguageModel, self._find(name, GENERATE))

    def find_one_shot(self, name: str, task: str | None = None) -> ServedOneShotModel:
        """Like `find`, for a one-shot model. A `task` of None accepts any one-shot task."""
        return cast(ServedOneShotModel, self._find(name, task))

    def _find(self, name: str, task: str | None) -> ServedModel:
        if (known := self.served_name(name, task)) and not _task_matches(self.tasks[known], task):
            raise invalid("model", f"{known}'s task is {self.tasks[known]}, so it cannot serve this kind of request")
        if known in self.models:
            return self.models[known]
        if refusal := self.repositories.refusal(name):
            raise refusal
        if known or not self.is_ready:
            raise RefusalError("no_worker", "no worker is ready", 1.0)
        served = ", ".join(sorted(each for each, served_task in self.tasks.items() if _task_matches(served_task, task)))
        if name or not served:
            problem = f"{name[:200]!r} is not one of the served models: {served}"
            if not served:
                tasks = ", ".join(f"{each} ({served_task})" for each, served_task in sorted(self.tasks.items()))
                problem = f"no served model can take this kind of request; the models and their tasks are {tasks}"
            raise TrunklineError(grpc.StatusCode.NOT_FOUND, f"model: {problem}", "model")
        raise invalid("model", f"several models are served; choose one of {served}")


def _task_matches(task: str, wanted: str | None) -> bool:
    """A `wanted` of None matches any one-shot task."""
    return task == wanted if wanted else task != GENERATE
