"""Records what a sweep ran on. All that it says of a server is what that server reported."""

import contextlib
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.json_format import MessageToDict

from trunkline_loadtest.client.http import FAILURES, HttpServer
from trunkline_loadtest.client.scrape import parse
from trunkline_loadtest.client.targets import GrpcTarget, Target
from trunkline_loadtest.errors import BenchError
from trunkline_worker.telemetry.machine import describe_hardware, software_versions

# Only these fields of WorkerInfo are recorded, so that nothing secret can ever reach a report.
_SETTINGS = (
    *("device", "kernels", "kernel_fallback", "threads", "dtype", "quantization", "kv_cache_dtype", "kv_cache_tokens"),
    *("max_num_seqs", "max_num_batched_tokens", "itl_p95_seconds", "speculative", "enable_prefix_caching"),
    *("tensor_parallel_size", "pipeline_parallel_size"),
)
_SETTING_METRICS = ("max_num_seqs", "max_num_batched_tokens", "num_ranks")  # Every release's workers have these.
_CLIENT_PACKAGES = ("trunkline", "python")
_MAX_CHARACTERS = 200  # Of one value from a server.


@dataclass(frozen=True, kw_only=True)
class Machines:
    """Some workers that are all alike, or the client. None and empty values are unknown."""

    count: int = 1
    hardware: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class ServerSetup:
    target: str
    model: str
    server: str | None = None  # Such as "trunkline" or "vllm".
    version: str | None = None
    max_model_len: str | None = None
    workers: list[Machines] = field(default_factory=list)


def describe_client() -> Machines:
    versions = {name: each for name, each in software_versions().items() if name in _CLIENT_PACKAGES}
    return Machines(hardware=describe_hardware(), versions=versions)


async def describe_server(target: Target, name: str, model: str) -> ServerSetup:
    """Never fails: whatever the server does not answer stays unknown."""
    setup = ServerSetup(target=name, model=model)
    if isinstance(target, HttpServer):
        for read in (_read_model_card, _read_version, _read_workers):
            with contextlib.suppress(BenchError, RecursionError, *FAILURES):
                await read(target, setup)
    elif isinstance(target, GrpcTarget):
        with contextlib.suppress(BenchError):
            await _read_over_grpc(target, setup)
    return setup


async def _read_model_card(server: HttpServer, setup: ServerSetup) -> None:
    for card in await server.get_list(f"{server.api}/models", "data"):
        if card.get("id") == setup.model:
            setup.server, setup.max_model_len = _text(card.get("owned_by")), _text(card.get("max_model_len"))


async def _read_version(server: HttpServer, setup: ServerSetup) -> None:
    setup.version = _text(json.loads(await server.get(f"{server.root}/version"))["version"])


async def _read_workers(server: HttpServer, setup: ServerSetup) -> None:
    infos = []
    for worker in await server.get_list(f"{server.root}/metrics/workers", "workers"):
        if "models" not in worker:  # An older router relays only the metrics.
            samples = parse(str(worker.get("metrics", "")))
            if any(model == setup.model for _, model, _ in samples):
                values = {name: samples.get((name, setup.model, "")) for name in _SETTING_METRICS}
                infos.append({name: value and int(value) for name, value in values.items()})
        elif setup.model in worker["models"]:
            infos.append(worker["models"][setup.model])
    setup.workers = _group(infos)


async def _read_over_grpc(target: GrpcTarget, setup: ServerSetup) -> None:
    reply = await target.list_models()
    setup.server, setup.version = "trunkline", _text(reply.router_version)
    for model in reply.models:
        if setup.model in (model.name, *model.aliases):
            setup.max_model_len = _text(model.max_model_len or None)
            setup.workers = _group([MessageToDict(each, preserving_proto_field_name=True) for each in model.workers])


def _group(infos: list[dict[str, Any]]) -> list[Machines]:
    counts = Counter(
        (
            _text(info.get("hardware")),
            tuple(sorted((_text(name) or "", _text(each) or "") for name, each in info.get("versions", {}).items())),
            tuple((name, text) for name in _SETTINGS if (text := _text(info.get(name)))),
        )
        for info in infos
    )
    return [
        Machines(count=count, hardware=hardware, versions=dict(versions), settings=dict(settings))
        for (hardware, versions, settings), count in counts.items()
    ]


def _text(value: object) -> str | None:
    return (str(value)[:_MAX_CHARACTERS] or None) if isinstance(value, str | int | float) else None
