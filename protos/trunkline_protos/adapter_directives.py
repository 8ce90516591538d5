"""Run-time loads and unloads of LoRA adapters, which routers and workers merge by the same rule."""

import heapq
from collections.abc import Mapping

from trunkline_protos.v1.adapters_pb2 import AdapterDirective

MAX_LOADS = 1024
MAX_UNLOADS = 1024  # Older ones are forgotten.

Directives = Mapping[str, AdapterDirective]  # By the adapter's name.


def newer(given: Directives, known: Directives) -> Directives:
    """Return those of `given` that win over what is known."""
    return {
        name: each
        for name, each in given.items()
        if name not in known or (each.stamp, each.path) > (known[name].stamp, known[name].path)
    }


def merged(known: Directives, given: Directives) -> Directives:
    """Return the newest directive for each name. Every process forgets the same unloads, so they come to agree."""
    # They are copied, because a part of a message keeps all of it in memory.
    news = {
        name: AdapterDirective(stamp=each.stamp, path=each.path, model=each.model)
        for name, each in newer(given, known).items()
    }
    directives = {**known, **news}
    unloads = [(each.stamp, name) for name, each in directives.items() if not each.path]
    for _, name in heapq.nsmallest(len(unloads) - MAX_UNLOADS, unloads):
        del directives[name]
    return directives
