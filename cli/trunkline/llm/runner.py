"""Turns one call of an `LLM` into requests, and their responses into its results."""

import contextlib
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from trunkline.llm import requests
from trunkline.llm.calls import run_calls
from trunkline.llm.outputs import PoolingRequestOutput, RequestOutput, request_output
from trunkline.llm.params import LoRARequest, PoolingParams, SamplingParams
from trunkline.llm.results import Results, UseTqdm
from trunkline.llm.server import Connection
from trunkline_protos.errors import TrunklineError
from trunkline_protos.v1 import inference_pb2 as pb

_T = TypeVar("_T")
Sampling = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
_TEXTS_IN_A_CALL = 32


class Runner:
    def __init__(self, connection: Connection, seed: int | None) -> None:
        self._connection = connection
        self._seeds = random.Random(seed)
        self._request_ids = map(str, itertools.count())

    def generate(
        self,
        prompts: list[Any],
        build: Callable[[object], pb.GenerateRequest],
        sampling_params: Sampling,
        lora_request: Adapters,
        priority: int | Sequence[int] | None,
        use_tqdm: UseTqdm,
    ) -> list[RequestOutput]:
        method = self._connection.stub.Generate
        defaults = requests.default_params(self._connection.model)
        given = one_for_each("sampling_params", sampling_params, len(prompts))
        params = [defaults if each is None else each for each in given]
        priorities = one_for_each("priority", priority or 0, len(prompts))
        adapters = one_for_each("lora_request", lora_request, len(prompts))
        shared = _convert_once(params, lambda each: requests.sampling_fields(each, self._connection.model.vocab_size))
        ids = list(itertools.islice(self._request_ids, len(prompts)))
        with (
            self._connection.model_names(adapters) as models,
            Results[RequestOutput](len(prompts), use_tqdm) as results,
        ):
            built: dict[int, pb.GenerateRequest] = {}
            for index, prompt in enumerate(prompts):
                request = pb.GenerateRequest(model=models[index], priority=priorities[index], return_prompt=True)
                request.sampling.seed = self._seeds.getrandbits(63)
                request.MergeFrom(shared[index])
                try:
                    request.MergeFrom(build(prompt))
                    request.pool = pb.POOL_BATCH  # It waits as long as it must.
                    request.cap_max_tokens = True  # vLLM's class stops at the end of the context.
                    built[index] = request
                except TrunklineError as error:
                    results.fail(index, error)
            indices = list(built)
            with contextlib.closing(run_calls(self._connection.server, method, list(built.values()))) as calls:
                for position, response in calls:
                    index = indices[position]
                    if isinstance(response, TrunklineError):
                        results.fail(index, _name_adapter(response, models[index], adapters[index]))
                        continue
                    detokenize = params[index].detokenize
                    results.count_tokens(response.usage.prompt_tokens, response.usage.completion_tokens)
                    results.add(index, request_output(ids[index], built[index], response, detokenize, adapters[index]))
        return results.outputs

    def pool(
        self,
        inputs: list[Any],
        build: Callable[[Sequence[Any], Mapping[str, Any]], object],
        method: object,
        read: Callable[[Any], list[_T]],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        use_tqdm: UseTqdm,
    ) -> list[PoolingRequestOutput[_T]]:
        """Sends the inputs in groups. A group that fails is split, so that only the input at fault is lost."""
        params = one_for_each("pooling_params", pooling_params, len(inputs))
        groups: list[list[int]] = []
        for index, each in enumerate(params):
            if not groups or len(groups[-1]) == _TEXTS_IN_A_CALL or each != params[index - 1]:
                groups.append([])
            groups[-1].append(index)
        ids = list(itertools.islice(self._request_ids, len(inputs)))
        options = _convert_once(params, lambda each: requests.pooling_fields(each, tokenization_kwargs or {}))
        with Results[PoolingRequestOutput[_T]](len(inputs), use_tqdm) as results:
            while groups:
                built: list[tuple[list[int], object]] = []
                failed: list[tuple[list[int], TrunklineError]] = []
                for group in groups:
                    try:
                        built.append((group, build([inputs[each] for each in group], options[group[0]])))
                    except TrunklineError as error:
                        failed.append((group, error))
                with contextlib.closing(run_calls(self._connection.server, method, [e for _, e in built])) as calls:
                    for position, response in calls:
                        if isinstance(response, TrunklineError):
                            failed.append((built[position][0], response))
                            continue
                        results.count_tokens(response.usage.prompt_tokens, 0)
                        for index, output in zip(built[position][0], read(response), strict=True):
                            results.add(index, PoolingRequestOutput(ids[index], output))
                groups = [[index] for group, _ in failed if len(group) > 1 for index in group]
                for group, cause in failed:
                    if len(group) == 1:
                        results.fail(group[0], cause)
        return results.outputs


def one_for_each(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries; give one, or one for each of the {count} prompts")
    return list(given)


def _name_adapter(error: TrunklineError, model: str, adapter: LoRARequest | None) -> TrunklineError:
    """The server knows an adapter only by the name of its copy."""
    if adapter is None:
        return error
    return TrunklineError(error.code, error.message.replace(model, adapter.lora_name), error.field, error.retry_delay)


def _convert_once(arguments: list[Any], convert: Callable[[Any], _T]) -> list[_T]:
    """Converts each distinct object once. A bad one stops the call before any prompt runs."""
    try:
        converted = {key: convert(each) for key, each in {id(each): each for each in arguments}.items()}
    except TrunklineError as error:
        raise ValueError(error.message) from None
    return [converted[id(each)] for each in arguments]
