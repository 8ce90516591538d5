"""Finds the adapter that a request names. The router remembers no names, so their number costs it nothing."""

import asyncio
import contextlib
import zlib
from collections import defaultdict
from dataclasses import dataclass

import grpc

from trunkline_protos import errors
from trunkline_protos.adapters import is_valid_name
from trunkline_protos.v1 import adapters_pb2, worker_pb2
from trunkline_router.scheduling.adapters import WantedAdapter
from trunkline_router.scheduling.admission import RefusalError
from trunkline_router.workers.adapters.links import CALL_ERRORS, AdapterLink, AdapterLinks
from trunkline_router.workers.directory import ModelDirectory
from trunkline_router.workers.models import GENERATE, ServedLanguageModel

MAX_FIND_SECONDS = 120
_HEDGE_SECONDS = 1.0

Answer = adapters_pb2.FindAdapterResponse | errors.TrunklineError | None  # None if the worker was lost.


@dataclass(frozen=True, kw_only=True)
class FoundAdapter:
    name: str
    path: str  # Set if it was loaded at run time.
    wanted: WantedAdapter

    def to_proto(self) -> worker_pb2.Adapter:
        return worker_pb2.Adapter(name=self.name, path=self.path, digest=self.wanted.digest)


async def ask(link: AdapterLink, name: str, path: str, load: bool = False, stamp: int | None = None) -> Answer:
    request = adapters_pb2.FindAdapterRequest(model=link.model_name, name=name, path=path, load=load, stamp=stamp)
    try:
        response: adapters_pb2.FindAdapterResponse = await link.call("FindAdapter", request, MAX_FIND_SECONDS)
    except CALL_ERRORS as error:
        is_verdict = isinstance(error, grpc.aio.AioRpcError) and (failure := errors.from_call(error)).field == "model"
        return failure if is_verdict else None
    return response


def is_missing(answer: Answer) -> bool:
    return isinstance(answer, errors.TrunklineError) and answer.code is grpc.StatusCode.NOT_FOUND


def choose_base(name: str, names_model: dict[str, bool]) -> str:
    """Of the models that have an adapter of this name, return the only one, or else the one that it names."""
    named = [model for model, is_named in names_model.items() if is_named or len(names_model) == 1]
    if len(named) != 1:
        problem = f"the adapter {name!r} could be for {' or '.join(sorted(named or names_model))}"
        raise errors.invalid("model", f"{problem}; set base_model_name_or_path in its adapter_config.json")
    return named[0]


class AdapterDirectory:
    def __init__(self, models: ModelDirectory, links: AdapterLinks) -> None:
        self.links = links
        self._models = models

    def is_model(self, name: str) -> bool:
        """A model's name always wins over an adapter's."""
        return bool(self._models.served_name(name, GENERATE)) or name in self._models.repositories.names()

    def links_by_model(self) -> dict[str, list[AdapterLink]]:
        """Return the links to the workers that take new requests."""
        found = defaultdict[str, list[AdapterLink]](list)
        for connection, link in self.links.links.items():
            if (model := self._models.models.get(link.model_name)) and connection.view in model.balancer.views:
                found[link.model_name].append(link)
        return found

    async def find(self, name: str) -> tuple[ServedLanguageModel, FoundAdapter | None]:
        """Return the language model of this name, or else the adapter and its base model, or raise."""
        if not (self.links.links or self.links.held) or self.is_model(name) or not is_valid_name(name):
            return self._models.find(name), None
        directive = self.links.directives.get(name)
        if (found := await self._find(name, directive)) is None and (groups := self.links_by_model()):
            # Another router may have loaded it a moment ago.
            with contextlib.suppress(*CALL_ERRORS):
                await self.links.refresh(next(iter(groups.values()))[0])
            if (latest := self.links.directives.get(name)) != directive:
                found = await self._find(name, latest)
        if found is not None:
            return found
        if self._is_a_model_down():  # The adapter may be one of its own.
            raise RefusalError("no_worker", "no worker is ready", 1.0)
        try:
            return self._models.find(name), None
        except errors.TrunklineError as error:
            if error.code is grpc.StatusCode.NOT_FOUND:
                error.message += "; nor is it one of their adapters"
            raise

    async def list_adapters(self) -> list[tuple[str, ServedLanguageModel]]:
        """Return each adapter's name and base model, as one worker of each model lists them."""
        groups, directives = self.links_by_model(), self.links.directives
        bases = defaultdict[str, dict[str, bool]](dict)
        for model, listed in zip(groups, await asyncio.gather(*map(_list, groups.values())), strict=True):
            for each in listed.adapters:
                if each.name not in directives:
                    bases[each.name][model] = each.names_model
        for name, directive in directives.items():
            if directive.model in groups:
                bases[name][directive.model] = True
        found = []
        for name in sorted(bases.keys() - self._models.repositories.names()):
            with contextlib.suppress(errors.TrunklineError):
                if not self._models.served_name(name, GENERATE):
                    found.append((name, self._models.find(choose_base(name, bases[name]))))
        return found

    def _is_a_model_down(self) -> bool:
        known = self.links.recent_models | {link.model_name for link in self.links.links.values()}
        return any(model in self._models.tasks for model in known - self.links_by_model().keys())

    async def _find(
        self, name: str, directive: adapters_pb2.AdapterDirective | None
    ) -> tuple[ServedLanguageModel, FoundAdapter] | None:
        groups, path, stamp = self.links_by_model(), "", 0
        if directive is not None:
            path, stamp = directive.path, directive.stamp
            groups = {model: links for model, links in groups.items() if model == directive.model}
        answers = await asyncio.gather(*(_ask_in_turn(links, name, path, stamp) for links in groups.values()))
        found = {
            model: answer
            for model, answer in zip(groups, answers, strict=True)
            if isinstance(answer, adapters_pb2.FindAdapterResponse)
        }
        failure = next((each for each in answers if isinstance(each, Exception) and not is_missing(each)), None)
        if not any(each.names_model for each in found.values()):
            # It might be meant for the model that has no answer, so it must not fall to another one.
            if failure is not None:
                raise failure
            if None in answers or (found and self._is_a_model_down()):
                raise RefusalError("no_worker", "no worker is ready", 1.0)
        if not found:
            return None
        model = choose_base(name, {model: answer.names_model for model, answer in found.items()})
        wanted = WantedAdapter(
            digest=found[model].digest, num_bytes=found[model].file_bytes, held=self.links.held[model]
        )
        return self._models.find(model), FoundAdapter(name=name, path=path, wanted=wanted)


async def _ask_in_turn(links: list[AdapterLink], name: str, path: str, stamp: int) -> Answer:
    """Ask the next worker as well if one lacks the adapter, is lost or is slow.

    All routers begin with the same worker for a name, so they agree on its content even if the workers' files differ.
    """
    unasked = sorted(links, key=lambda link: zlib.crc32(name.encode(), link.connection.view.salt) * 0x9E3779B1 % 2**32)
    pending: set[asyncio.Task[Answer]] = set()
    missing: Answer = None
    try:
        while unasked or pending:
            if unasked:
                pending.add(asyncio.create_task(ask(unasked.pop(), name, path, stamp=stamp)))
            done, pending = await asyncio.wait(pending, timeout=_HEDGE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for answer in [task.result() for task in done]:
                if answer is not None and not is_missing(answer):
                    return answer
                missing = answer or missing
        return missing
    finally:
        for task in pending:
            task.cancel()


async def _list(links: list[AdapterLink]) -> adapters_pb2.ListAdaptersResponse:
    for link in links:
        with contextlib.suppress(*CALL_ERRORS):
            request = adapters_pb2.ListAdaptersRequest(model=link.model_name)
            listed: adapters_pb2.ListAdaptersResponse = await link.call("ListAdapters", request)
            return listed
    return adapters_pb2.ListAdaptersResponse()
