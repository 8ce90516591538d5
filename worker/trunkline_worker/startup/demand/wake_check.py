"""Checks that a model that was loaded again is the one that the routers were told about."""

import math
from dataclasses import dataclass
from itertools import zip_longest

from trunkline_protos.hashes import files_digest
from trunkline_worker.config import StartupError
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.step import Sampling
from trunkline_worker.startup.loaded import LoadedModel

_PROMPT_LENGTHS = (8, 1)  # A prefill, and a step of a decode's shape. They run on different kernels.
_TOKEN_STRIDE = 7919
_GPU_TOLERANCE = 0.05  # A GPU's libraries may sum in another order after a wake. A CPU must give the same bits.


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    facts: dict[str, object]  # By the name that an error gives each.
    logprobs: tuple[float, ...]


def take_fingerprint(model: LoadedModel) -> Fingerprint:
    facts: dict[str, object] = {
        "revision": model.revision,
        "tokenizer": files_digest(model.tokenizer_files),
        "list of end-of-sequence tokens": model.eos_token_ids,
        "vision tower": model.images and (model.images.digest, model.images.layout),
        "context length": model.max_model_len,
        "batch size": model.max_num_seqs,
        "KV cache size": model.kv_cache_tokens,
        "choice of kernels and types": (model.kernels, model.dtype, model.kv_cache_dtype, model.quantization),
    }
    return Fingerprint(facts=facts, logprobs=_score_fixed_prompts(model))


def check_fingerprint(model: LoadedModel, expected: Fingerprint) -> None:
    found = take_fingerprint(model)
    for name, value in expected.facts.items():
        if found.facts[name] != value:
            raise StartupError(
                f"its {name} was {value} at start-up, and is now {found.facts[name]}; "
                "restore its files, or restart the worker to serve the new ones"
            )
    tolerance = 0.0 if model.device == "cpu" else _GPU_TOLERANCE
    pairs = zip_longest(found.logprobs, expected.logprobs, fillvalue=math.nan)
    if not all(abs(now - before) <= tolerance for now, before in pairs):
        raise StartupError("it answers a fixed prompt differently than at start-up, so its weights may be damaged")


def _score_fixed_prompts(model: LoadedModel) -> tuple[float, ...]:
    """Logprobs are compared, not tokens, because a small error seldom changes a token and a near tie may."""
    scheduler = model.engine.scheduler
    probe = Engine(Scheduler(scheduler.config, scheduler.cache.emptied()), model.engine.runner)
    logprobs: list[float] = []
    for length in _PROMPT_LENGTHS:
        length = min(length, model.max_model_len - 1)
        token_ids = [_TOKEN_STRIDE * (1 + position) % model.vocab_size for position in range(length)]
        sampling = Sampling(temperature=0, logprobs=0, prompt_logprobs=0 if length > 1 else None)
        probe.scheduler.add(
            Sequence(id=0, token_ids=token_ids, num_prompt_tokens=length, max_tokens=1, sampling=sampling)
        )
        while probe.has_work:
            for output in probe.step().outputs:
                logprobs += [each.logprob for each in (*output.prompt_logprobs, *output.logprobs)]
    return tuple(logprobs)
