"""Finds the revision that a worker's one-shot model belongs to, and chooses the revision that takes new requests."""

from collections.abc import Callable, Iterable, Mapping

from trunkline_protos.v1.worker_pb2 import OneShotModel
from trunkline_router.scheduling.balancer import Balancer
from trunkline_router.workers.models import ServedModel
from trunkline_router.workers.oneshot_model import ServedOneShotModel

Key = tuple[str, ...]


def one_shot_revision(
    name: str,
    description: OneShotModel,
    revisions: Mapping[Key, ServedModel],
    in_use: ServedModel | None,
    new_balancer: Callable[[], Balancer],
) -> tuple[Key, ServedOneShotModel]:
    """Return the known revision that shares a digest with the description, or else a new one."""
    digests = {description.revision, description.canonical_revision} - {""}
    matching = [
        (key, each)
        for key, each in revisions.items()
        if isinstance(each, ServedOneShotModel) and each.name == name and each.digests & digests
    ]
    if matching:
        key, model = max(matching, key=lambda entry: entry[1] is in_use)
    else:
        key = name, description.revision
        model = ServedOneShotModel(
            name=name,
            task=description.task,
            balancer=new_balancer(),
            description=description,
            max_model_len=description.max_length,
        )
        model.balancer.forecast.mean_output = 1  # A request holds its slot for a single step.
    model.description = description
    model.digests |= digests
    return key, model


def choose_revision(name: str, revisions: Iterable[ServedModel]) -> ServedModel | None:
    """Return the revision with the most workers, or in a tie the one that was loaded first.

    Only a model that can be reloaded ever has workers of two revisions. The rule uses nothing but what the workers
    report, so that all routers make the same choice.
    """
    candidates = [each for each in revisions if each.name == name and each.balancer.views]
    return min(
        candidates,
        key=lambda each: (-len(each.balancer.views), min(each.loaded_at.get(view, 0) for view in each.balancer.views)),
        default=None,
    )
