"""What routers and workers share about LoRA adapters: their names, and the run-time loads and unloads."""

import heapq
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The command line imports this file for its flags, which must not load protobuf.
    from trunkline_protos.v1.adapters_pb2 import AdapterDirective

# A worker lists this in `LanguageModel.added_parameters` if it obeys `Submit.adapter`. Any other would ignore it.
LORA = "lora"
DIGEST_BYTES = 32
MAX_NAME_BYTES = 256
MAX_PATH_BYTES = 1024
MAX_LOADS = 1024
MAX_UNLOADS = 1024  # Older ones are forgotten.

Directives = Mapping[str, "AdapterDirective"]  # By the adapter's name.


def is_valid_name(name: str, max_bytes: int = MAX_NAME_BYTES) -> bool:
    return 0 < len(name) <= max_bytes and name.isprintable() and len(name.encode()) <= max_bytes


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
        name: type(each)(stamp=each.stamp, path=each.path, model=each.model)
        for name, each in newer(given, known).items()
    }
    directives = {**known, **news}
    unloads = [(each.stamp, name) for name, each in directives.items() if not each.path]
    for _, name in heapq.nsmallest(len(unloads) - MAX_UNLOADS, unloads):
        del directives[name]
    return directives
