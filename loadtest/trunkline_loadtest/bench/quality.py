"""`trunkline bench quality`: the accuracy that quantized weights and KV lose on a text, and what they save."""

import gc
import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trunkline_kernels.cases.common import Setup, make_batch
from trunkline_kernels.driver import DRIVER
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.tables import align
from trunkline_router.text.tokenizer import Tokenizer
from trunkline_worker.config import EngineConfig
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.core.step import Sampling
from trunkline_worker.models.decoder import Workspace
from trunkline_worker.models.weights.source import ModelSource
from trunkline_worker.startup.draft import vocabulary_of
from trunkline_worker.startup.engine import load_model
from trunkline_worker.startup.loaded import LoadedModel
from trunkline_worker.startup.plan import plan_model

FORMAT_VERSION = 1
_WINDOW = 512
_SLICE = 64
_TIMED_PROMPT, _TIMED_OUTPUT, _TIMED_RUNS = 128, 32, 3
_CHARACTERS_PER_TOKEN = 32  # More than any text needs, so that a large file is not tokenized whole.


@dataclass(frozen=True, kw_only=True)
class Quality:
    variant: str
    tokens: int
    perplexity: float
    kl_divergence: float  # From full precision, in nats a token.
    top_1_agreement: float
    weight_bytes: int
    kv_bytes_a_token: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


def characters_needed(max_tokens: int) -> int:
    return max_tokens * _CHARACTERS_PER_TOKEN


def compare(
    full: EngineConfig, variants: dict[str, EngineConfig], text: str, max_tokens: int, progress: Callable[[str], None]
) -> Iterator[Quality]:
    """Full precision comes first. One model is in memory at a time; its log-probabilities wait in a temporary file."""
    source = _check(full, variants)
    tokenizer = Tokenizer(source.tokenizer_files())
    tokens = tokenizer.encode(text, add_special_tokens=False)[:max_tokens]
    opening = tokenizer.encode("", add_special_tokens=True)[:1]  # The BOS that a served prompt gets.
    if len(tokens) < 2:
        raise BenchError("the text needs at least two tokens")
    with tempfile.TemporaryFile() as file:
        kept = None
        for name, config in {"full precision": full, **variants}.items():
            progress(f"Scoring {len(tokens)} tokens with {name}")
            window = min(_WINDOW, plan_model(config, DRIVER).model.max_positions)
            model = load_model(
                replace(
                    config,
                    kv_cache_tokens=window,
                    max_model_len=window,
                    max_num_seqs=1,
                    disable_hybrid_kv_cache_manager=True,
                )
            )
            if model.engine.scheduler.adapters.default is not None:
                raise BenchError(f"{model.name} is a LoRA adapter; measure its base model, or merge it first")
            if is_full := kept is None:
                _reserve(file.fileno(), 2 * len(tokens) * model.vocab_size)
                kept = torch.from_numpy(np.memmap(file, np.float16, "w+", shape=(len(tokens), model.vocab_size)))
            if kept.shape[1] != model.vocab_size:
                raise BenchError(f"{name} has {model.vocab_size} tokens in its vocabulary, not {kept.shape[1]}")
            sums, count = torch.zeros(3, dtype=torch.float64), 0
            for targets, logprobs in _predictions(model, tokens, opening):
                rows = kept[count : count + len(targets)]
                if is_full:
                    rows.copy_(logprobs.clamp(min=-1e4))
                sums += _differences(logprobs if is_full else rows.float().log_softmax(dim=1), logprobs, targets)
                count += len(targets)
            loss, divergence, agreement = (sums / count).tolist()
            if not math.isfinite(loss + divergence):
                raise BenchError(f"{name} gives NaN or infinite logits on this text")
            prefill_speed, decode_speed = _speeds(model, tokens)
            yield Quality(
                variant=name,
                tokens=count,
                perplexity=math.exp(loss),
                kl_divergence=divergence,
                top_1_agreement=agreement,
                weight_bytes=model.weight_bytes,
                kv_bytes_a_token=model.costs.kv_token_bytes,
                prefill_tokens_per_second=prefill_speed,
                decode_tokens_per_second=decode_speed,
            )
            del model
            gc.collect()


def _check(full: EngineConfig, variants: dict[str, EngineConfig]) -> ModelSource:
    plan = plan_model(full, DRIVER)
    if plan.scheme:
        raise BenchError(f"{full.model} is quantized; give the original as MODEL, and this one as --checkpoint")
    for name, config in variants.items():
        if config.model != full.model and vocabulary_of(plan_model(config, DRIVER).source) != vocabulary_of(
            plan.source
        ):
            raise BenchError(f"{name} does not have the vocabulary of {full.model}")
    return plan.source


def _reserve(descriptor: int, size: int) -> None:
    """Allocate the file now. Writing to a memory-mapped file on a full disk would be a bus error."""
    try:
        getattr(os, "posix_fallocate", lambda *_: None)(descriptor, 0, size)
    except OSError as error:
        raise BenchError(f"{size / 1e9:.1f} GB do not fit in TMPDIR ({error.strerror}); lower --max-tokens") from None


def _differences(expected: Tensor, found: Tensor, targets: Tensor) -> Tensor:
    loss = -found.gather(1, targets[:, None]).sum()
    divergence = (expected.exp() * (expected - found)).sum()
    return torch.stack([loss, divergence, (expected.argmax(dim=1) == found.argmax(dim=1)).sum()])


def _predictions(model: LoadedModel, tokens: list[int], opening: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Slices of next tokens and the log-probabilities before them. Each window starts with no context."""
    decoder, kv_pool, window = model.decoder, model.kv_pool, model.max_model_len
    assert decoder is not None
    assert kv_pool is not None
    setup = Setup(decoder.kernels, decoder.kernels.activation_dtype)
    # The engine has not run yet, so all of its pages are free to use.
    space, pages = Workspace(decoder, window), setup.ints(range(1, 1 + kv_pool.num_pages))[None]
    for start in range(0, len(tokens) - (not opening), window):
        part = (opening + tokens[start : start + window + 1])[: window + 1]
        batch = replace(
            make_batch(setup, [(0, 0, len(part) - 1)], pages),
            token_ids=setup.ints(part[:-1]),
            state_positions=setup.ints([0, len(part) - 1])[None],
        )
        decoder.forward(batch, kv_pool.caches, space)
        for first in range(0, len(part) - 1, _SLICE):
            targets = part[first + 1 : first + 1 + _SLICE]
            logits = space.hidden.new_empty(len(targets), model.vocab_size)
            decoder.logits(setup.ints(range(first, first + len(targets))), space, logits)
            yield torch.tensor(targets), logits.float().log_softmax(dim=1).cpu()


def _speeds(model: LoadedModel, tokens: list[int]) -> tuple[float, float]:
    """The best prefill and decode tokens a second of one request, in the engine alone."""
    length = min(_TIMED_PROMPT, model.max_model_len // 2)
    prompt, count = (tokens * length)[:length], min(_TIMED_OUTPUT, length)
    engine, prefill, decode = model.engine, 0.0, 0.0
    for run in range(_TIMED_RUNS):
        engine.scheduler.add(
            Sequence(
                id=run,
                token_ids=list(prompt),
                num_prompt_tokens=length,
                max_tokens=count,
                sampling=Sampling(),
                root_hash=bytes([run]),
            )
        )
        times = [time.perf_counter()]
        while engine.has_work:
            if engine.step().outputs:
                times.append(time.perf_counter())
        prefill = max(prefill, length / (times[1] - times[0]))
        decode = max(decode, (len(times) - 2) / max(times[-1] - times[1], 1e-9))
    return prefill, decode


def to_json(results: list[Quality], is_complete: bool) -> str:
    content = {"format": "trunkline.quality", "version": FORMAT_VERSION, "complete": is_complete}
    return json.dumps({**content, "results": list(map(asdict, results))}, indent=2)


def to_table(results: list[Quality]) -> str:
    rows = [("variant", "perplexity", "KL", "top-1", "weights", "KV a token", "prefill/s", "decode/s")]
    for each in results:
        full = results[0]
        rows.append(
            (
                each.variant,
                f"{each.perplexity:.3f} ({each.perplexity / full.perplexity - 1:+.2%})",
                f"{each.kl_divergence:.5f}",
                f"{each.top_1_agreement:.1%}",
                f"{each.weight_bytes / 1e6:,.0f} MB ({each.weight_bytes / full.weight_bytes:.1%})",
                f"{each.kv_bytes_a_token:,} B ({each.kv_bytes_a_token / full.kv_bytes_a_token:.0%})",
                f"{each.prefill_tokens_per_second:.0f}",
                f"{each.decode_tokens_per_second:.1f}",
            )
        )
    return "\n".join(align(rows))
