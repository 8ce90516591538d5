"""Loads and unloads adapters at run time, on every worker."""

import asyncio
import contextlib
import time

import grpc

from trunkline_protos.adapter_directives import MAX_LOADS
from trunkline_protos.adapters import MAX_NAME_BYTES, MAX_PATH_BYTES, is_valid_name
from trunkline_protos.errors import TrunklineError, invalid
from trunkline_protos.v1.adapters_pb2 import AdapterDirective, FindAdapterResponse
from trunkline_router.workers.adapters.directory import AdapterDirectory, Answer, ask, choose_base
from trunkline_router.workers.adapters.links import CALL_ERRORS, AdapterLink


async def load_adapter(directory: AdapterDirectory, name: str, path: str, in_place: bool) -> None:
    """Give a name to a folder inside --lora-dir, if every worker of its base model can load it."""
    _check_text("lora_name", name, MAX_NAME_BYTES)
    _check_text("lora_path", path, MAX_PATH_BYTES)
    if directory.is_model(name):
        raise invalid("lora_name", f"{name!r} is the name of a served model")
    groups = await _up_to_date(directory)
    known = directory.links.directives.get(name)
    is_loaded = bool(known.path) if known else any(each.is_module for each in await _found(groups, name))
    if is_loaded and not in_place:
        # vLLM's clients look for these words.
        raise invalid("lora_name", f"the adapter {name!r} has already been loaded; set load_inplace to replace it")
    if not (known and known.path) and sum(bool(e.path) for e in directory.links.directives.values()) >= MAX_LOADS:
        raise invalid("lora_name", f"{MAX_LOADS} adapters are loaded already; unload one, or use its folder's name")

    answers = {model: await _ask_all(links, name, path) for model, links in groups.items()}
    bases = {
        model: found[0].names_model
        for model, each in answers.items()
        if (found := [answer for answer in each if isinstance(answer, FindAdapterResponse)])
    }
    if not bases:
        _check_answers([answer for each in answers.values() for answer in each])
    model = choose_base(name, bases)
    _check_answers(await _ask_all(groups[model], name, path, load=True))
    await _direct(directory, name, AdapterDirective(path=path, model=model))


async def unload_adapter(directory: AdapterDirectory, name: str) -> None:
    """Refuse new requests for a name, wherever it came from, until it is loaded again. Running ones go on."""
    _check_text("lora_name", name, MAX_NAME_BYTES)
    groups = await _up_to_date(directory)
    known = directory.links.directives.get(name)
    if not (known.path if known else await _found(groups, name)):
        raise TrunklineError(grpc.StatusCode.NOT_FOUND, f"lora_name: the adapter {name!r} is not loaded", "lora_name")
    await _direct(directory, name, AdapterDirective())


def _check_text(field: str, text: str, max_bytes: int) -> None:
    if not is_valid_name(text, max_bytes):
        raise invalid(field, f"expected 1 to {max_bytes} bytes of printable text")


def _unavailable(problem: str) -> TrunklineError:
    return TrunklineError(grpc.StatusCode.UNAVAILABLE, problem, retry_delay=1.0)


async def _up_to_date(directory: AdapterDirectory) -> dict[str, list[AdapterLink]]:
    """Return each model's workers, after learning what other routers have just told them."""
    if not (groups := directory.links_by_model()):
        raise _unavailable("no worker with --enable-lora is ready")
    with contextlib.suppress(*CALL_ERRORS):
        await directory.links.refresh(next(iter(groups.values()))[0])
    return groups


async def _ask_all(links: list[AdapterLink], name: str, path: str, load: bool = False) -> list[Answer]:
    return await asyncio.gather(*(ask(link, name, path, load) for link in links))


async def _found(groups: dict[str, list[AdapterLink]], name: str) -> list[FindAdapterResponse]:
    answers = await _ask_all([link for links in groups.values() for link in links], name, "")
    return [answer for answer in answers if isinstance(answer, FindAdapterResponse)]


def _check_answers(answers: list[Answer]) -> None:
    if failures := [answer for answer in answers if isinstance(answer, TrunklineError)]:
        problem = f"{failures[0].message.removeprefix('model: ')} (on {len(failures)} of {len(answers)} workers)"
        if failures[0].code is grpc.StatusCode.FAILED_PRECONDITION:
            raise _unavailable(problem)
        raise TrunklineError(failures[0].code, f"lora_path: {problem}", "lora_path")
    if not (digests := {answer.digest for answer in answers if isinstance(answer, FindAdapterResponse)}):
        raise _unavailable("the workers were lost before they had loaded the adapter")
    if len(digests) > 1:
        raise invalid("lora_path", "the workers have different files in this folder")


async def _direct(directory: AdapterDirectory, name: str, directive: AdapterDirective) -> None:
    directive.stamp = max([time.time_ns(), *(each.stamp + 1 for each in directory.links.directives.values())])
    if not await directory.links.direct({name: directive}):
        raise _unavailable("the workers were lost; they get the change if they come back")
