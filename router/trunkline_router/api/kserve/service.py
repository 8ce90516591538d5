"""The methods of inference.GRPCInferenceService, KServe's gRPC API. The HTTP routes call them too."""

import asyncio
import logging
from collections.abc import AsyncIterator
from importlib.metadata import version

import grpc

from trunkline_protos import tensors
from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.kserve import kserve_pb2 as pb
from trunkline_protos.parsing import reject_unknown_fields
from trunkline_protos.transport.guard import Guard
from trunkline_router.api.kserve.stream import InferStream, Write
from trunkline_router.caller import Caller
from trunkline_router.dispatch import Dispatcher
from trunkline_router.oneshot.job import Send
from trunkline_router.workers.oneshot_model import ServedOneShotModel

logger = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
PUBLIC_METHODS = ("ServerLive", "ServerReady")
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "statistics",
)


class KServeService:
    """The servicer. It exposes the one-shot models only."""

    def __init__(self, dispatcher: Dispatcher, guard: Guard) -> None:
        self.dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._guard = guard

    async def ServerLive(self, request: pb.ServerLiveRequest, caller: Caller | None) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: pb.ServerReadyRequest, caller: Caller | None) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self.dispatcher.is_ready)

    async def ModelReady(self, request: pb.ModelReadyRequest, caller: Caller) -> pb.ModelReadyResponse:
        try:
            self._registry.find_one_shot(request.name).version(request.version)
        except TrunklineError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def ServerMetadata(self, request: pb.ServerMetadataRequest, caller: Caller) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(name="trunkline", version=version("trunkline"), extensions=_EXTENSIONS)

    async def ModelMetadata(self, request: pb.ModelMetadataRequest, caller: Caller) -> pb.ModelMetadataResponse:
        model = self._registry.find_one_shot(request.name)
        config, versions = model.version(request.version)[1], map(str, sorted(model.description.versions))
        response = pb.ModelMetadataResponse(name=model.name, versions=versions, platform=config.platform)
        for declared, described in ((config.input, response.inputs), (config.output, response.outputs)):
            for each in declared:
                shape = [-1] * (config.max_batch_size > 0) + list(each.dims)
                described.add(
                    name=each.name, datatype=tensors.datatype_of(pb.DataType.Name(each.data_type)), shape=shape
                )
        return response

    async def ModelConfig(self, request: pb.ModelConfigRequest, caller: Caller) -> pb.ModelConfigResponse:
        return pb.ModelConfigResponse(config=self._registry.find_one_shot(request.name).version(request.version)[1])

    async def ModelInfer(
        self, request: pb.ModelInferRequest, caller: Caller, send: Send | None = None
    ) -> pb.ModelInferResponse:
        reject_unknown_fields("request", request)
        while True:
            revision = self._registry.models.get(name := self._registry.served_name(request.model_name, None))
            try:
                return (await self.dispatcher.infer(request, caller, send=send)).response
            except TrunklineError as error:
                # If the model was reloaded while the request waited, check it against the new config and run it there.
                is_reloaded = revision and revision.is_reloadable and self._registry.models.get(name) is not revision
                if error.reason != "no_worker" or not is_reloaded:
                    raise

    async def ModelStreamInfer(self, messages: AsyncIterator[bytes], caller: Caller, write: Write) -> None:
        await InferStream(self.dispatcher, self._guard, self.ModelInfer, caller).serve(messages, write)

    async def RepositoryIndex(self, request: pb.RepositoryIndexRequest, caller: Caller) -> pb.RepositoryIndexResponse:
        repositories = self._registry.repositories
        await repositories.list_again()
        response, ready = pb.RepositoryIndexResponse(), {model.name: model for model in self._models()}
        for name in sorted(ready.keys() | (set() if request.ready else repositories.names())):
            reason = repositories.reason(name)
            for number in sorted(ready[name].description.versions) if name in ready else ():
                response.models.add(name=name, version=str(number), state="READY", reason=reason)
            if name not in ready:
                response.models.add(name=name, state="UNAVAILABLE" if reason else "", reason=reason)
        return response

    async def RepositoryModelLoad(
        self, request: pb.RepositoryModelLoadRequest, caller: Caller
    ) -> pb.RepositoryModelLoadResponse:
        self._check_control(request, allowed=())
        await self._registry.repositories.load(request.model_name)
        logger.info("Tenant %a loaded %s", caller.account.tenant, request.model_name)
        return pb.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(
        self, request: pb.RepositoryModelUnloadRequest, caller: Caller
    ) -> pb.RepositoryModelUnloadResponse:
        self._check_control(request, allowed=("unload_dependents",))
        with_dependents = request.parameters["unload_dependents"].bool_param
        await self._registry.repositories.unload(request.model_name, with_dependents)
        if request.model_name in self._registry.repositories.names():
            logger.info("Tenant %a unloaded %s", caller.account.tenant, request.model_name)
        return pb.RepositoryModelUnloadResponse()

    async def ModelStatistics(self, request: pb.ModelStatisticsRequest, caller: Caller) -> pb.ModelStatisticsResponse:
        models = [self._registry.find_one_shot(request.name)] if request.name else self._models()
        wanted = {
            (model.name, model.version(number)[0]): pb.ModelStatistics(name=model.name, version=number)
            for model in models
            for number in ([request.version] if request.version else map(str, sorted(model.description.versions)))
        }
        try:
            replies = await asyncio.gather(
                *(connection.statistics() for connection in {each for m in models for each in m.connections.values()})
            )
        except grpc.aio.AioRpcError as error:
            raise TrunklineError(
                grpc.StatusCode.UNAVAILABLE, f"a worker did not answer: {error.details()}", retry_delay=1
            ) from None
        for each in (each for reply in replies for each in reply.model_stats):
            if (each.name, each.version) in wanted:
                _add(wanted[each.name, each.version], each)
        return pb.ModelStatisticsResponse(model_stats=wanted.values())

    def _check_control(
        self, request: pb.RepositoryModelLoadRequest | pb.RepositoryModelUnloadRequest, allowed: tuple[str, ...]
    ) -> None:
        if request.repository_name:
            raise invalid("repository_name", "leave it empty: all repositories are searched")
        if others := set(request.parameters).difference(allowed):
            problem = "it is not supported; a model's config and files come only from the repository"
            raise invalid(f"parameters.{min(others)[:60]}", problem)
        name = request.model_name
        if (
            self._registry.served_name(name, None) in self._registry.models
            and name not in self._registry.repositories.names()
        ):
            raise invalid("model", f"{name!r} is not a model of a repository")

    def _models(self) -> list[ServedOneShotModel]:
        return [model for _, model in sorted(self._registry.models.items()) if isinstance(model, ServedOneShotModel)]


def _add(total: pb.ModelStatistics, part: pb.ModelStatistics) -> None:
    """Add one worker's statistics for a model to the total."""
    total.last_inference = max(total.last_inference, part.last_inference)
    total.inference_count += part.inference_count
    total.execution_count += part.execution_count
    names = pb.InferStatistics.DESCRIPTOR.fields_by_name
    pairs = [(getattr(total.inference_stats, name), getattr(part.inference_stats, name)) for name in names]
    by_size = {each.batch_size: each for each in total.batch_stats}
    for each in part.batch_stats:
        entry = by_size.get(each.batch_size) or total.batch_stats.add(batch_size=each.batch_size)
        pairs.append((entry.compute_infer, each.compute_infer))
    for ours, theirs in pairs:
        ours.count, ours.ns = ours.count + theirs.count, ours.ns + theirs.ns
