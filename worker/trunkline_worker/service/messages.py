"""Converts between the worker protocol and the engine's own types."""

import json
import secrets
from collections.abc import Collection, Iterator
from dataclasses import fields
from typing import Any

import grpc
import numpy as np

from trunkline_protos import errors
from trunkline_protos.adapters import DIGEST_BYTES, LORA
from trunkline_protos.hashes import files_digest, root_hash
from trunkline_protos.images.messages import layout_to_proto
from trunkline_protos.load import Speeds
from trunkline_protos.v1 import inference_pb2, worker_pb2
from trunkline_protos.wire import ADDED_PARAMETERS, PROTOCOL_VERSION
from trunkline_worker.core.bad_words import BadWords
from trunkline_worker.core.sequence import FinishReason, Sequence, SequenceOutput
from trunkline_worker.core.step import Logprob, Sampling
from trunkline_worker.service.images import check_adapter, place_images
from trunkline_worker.startup.loaded import LoadedModel, RequestDefaults

_DERIVED_FIELDS = "choice", "suppressed_token_ids", "allowed_mask", "banned"
# Every other field of `Sampling` must be in the proto. If one is not, requests fail instead of ignoring it.
_PROTO_SAMPLING_FIELDS = [field for field in fields(Sampling) if field.name not in _DERIVED_FIELDS]
_FINISH_REASONS = {
    FinishReason.STOP: inference_pb2.FINISH_REASON_STOP,
    FinishReason.LENGTH: inference_pb2.FINISH_REASON_LENGTH,
}
_FAILURES = {
    FinishReason.INVALID_LOGITS: errors.TrunklineError(
        grpc.StatusCode.INTERNAL,
        "the model produced NaN or infinite logits; if float16 overflowed, use bfloat16 for the weights and KV cache",
    ),
    FinishReason.GRAMMAR_FAILED: errors.invalid(
        "output_format", "the grammar became too complex or too slow to evaluate"
    ),
    FinishReason.NO_ALLOWED_TOKEN: errors.invalid(
        "sampling.allowed_token_ids",
        "no token is left to sample, because the grammar, the thinking budget or min_tokens rules out all of these",
    ),
    FinishReason.ONLY_BAD_WORDS: errors.invalid(
        "sampling.bad_words", "no token is left to sample, because each one that is allowed would complete a bad word"
    ),
}


def make_hello(model: LoadedModel | None, boot_id: str, batch_pool: bool, speeds: Speeds) -> worker_pb2.Hello:
    """Return the first message of a router's stream, which describes the worker and its language model."""
    message = worker_pb2.Hello() if model is None else _describe(model, speeds)
    message.protocol_version = PROTOCOL_VERSION
    message.boot_id = boot_id
    message.info.pool = inference_pb2.POOL_BATCH if batch_pool else inference_pb2.POOL_INTERACTIVE
    return message


def _describe(model: LoadedModel, speeds: Speeds) -> worker_pb2.Hello:
    cache = model.engine.scheduler.cache
    language_model = worker_pb2.LanguageModel(
        name=model.name,
        max_model_len=model.max_model_len,
        vocab_size=model.vocab_size,
        eos_token_ids=model.eos_token_ids,
        tokenizer_digest=files_digest(model.tokenizer_files),
        page_size=cache.page_size,
        max_num_seqs=model.max_num_seqs,
        revision=model.revision,
        cache_shape=worker_pb2.CacheShape(**cache.shape._asdict()),
        aliases=model.aliases,
        defaults=_describe_defaults(model.defaults),
        added_parameters=[*ADDED_PARAMETERS, LORA] if model.adapter_sources else ADDED_PARAMETERS,
    )
    if model.images is not None:
        language_model.image_layout.CopyFrom(layout_to_proto(model.images.layout))
        language_model.max_images = model.images.max_images
        language_model.tower_digest = model.images.digest
    info = inference_pb2.WorkerInfo(
        device=model.device,
        kernels=model.kernels,
        kernel_fallback=model.kernel_fallback,
        kernel_choices=model.kernel_choices,
        dtype=model.dtype,
        kv_cache_dtype=model.kv_cache_dtype,
        kv_cache_tokens=model.kv_cache_tokens,
        quantization=model.quantization,
        speculative=model.speculative,
        tensor_parallel_size=model.tensor_parallel_size,
        pipeline_parallel_size=model.engine.scheduler.config.num_stages,
        threads=model.threads,
        max_num_seqs=model.max_num_seqs,
        max_num_batched_tokens=model.engine.scheduler.config.max_num_batched_tokens,
        itl_p95_seconds=limiter.target_seconds if (limiter := model.engine.scheduler.prefill_limiter) else 0,
        enable_prefix_caching=model.enable_prefix_caching,
    )
    return worker_pb2.Hello(
        language_model=language_model,
        info=info,
        speeds=worker_pb2.Speeds(**speeds._asdict()),
    )


def _describe_defaults(defaults: RequestDefaults) -> worker_pb2.RequestDefaults:
    sampling: dict[str, Any] = dict(defaults.sampling)
    return worker_pb2.RequestDefaults(
        sampling=inference_pb2.SamplingParams(**sampling),
        max_tokens=defaults.max_tokens,
        is_max_tokens_a_limit=defaults.is_max_tokens_a_limit,
        template_variables_json=json.dumps(defaults.template_variables) if defaults.template_variables else "",
        tool_call_parser=defaults.tool_call_parser,
        reasoning_parser=defaults.reasoning_parser,
    )


def make_sequences(submit: worker_pb2.Submit, model: LoadedModel, ids: Iterator[int]) -> list[Sequence]:
    """Return one sequence for each choice. A choice that failed over from another worker comes with its output."""
    params, prompt = submit.sampling, list(submit.prompt_token_ids)
    outputs = [list(choice.token_ids) for choice in submit.choices]
    bad_words = [list(word.token_ids) for word in submit.bad_words if word.token_ids]
    _check_bounds(prompt, outputs, bad_words, params, model)
    images = place_images(submit, prompt, model.images)
    check_adapter(submit, model.engine.scheduler.adapters.default)
    stop_token_ids = frozenset(params.stop_token_ids)
    # In a namespace of its own, a request finds no other's pages. Its choices still share their prompt.
    namespace = submit.cache_namespace if model.enable_prefix_caching else secrets.token_hex(16)
    if submit.HasField("adapter") and (model.adapter_sources is None or len(submit.adapter.digest) != DIGEST_BYTES):
        raise errors.invalid("model", "this worker cannot serve the adapter")
    root = root_hash(model.name, namespace, submit.adapter.digest)
    samplings = _read_sampling(params, bad_words, model.vocab_size, [choice.index for choice in submit.choices])
    sequences = [
        Sequence(
            id=next(ids),
            token_ids=prompt + output,
            num_prompt_tokens=len(prompt),
            max_tokens=params.max_tokens,
            sampling=sampling,
            stop_token_ids=stop_token_ids,
            root_hash=root,
            tenant=submit.tenant,
            weight=submit.tenant_weight if submit.tenant_weight > 0 else 1.0,
            priority=submit.priority,
            is_batch=submit.background,
            images=images,
        )
        for output, sampling in zip(outputs, samplings, strict=True)
    ]
    for sequence in sequences[1:]:
        sequence.share_prompt_hashes(sequences[0], model.engine.scheduler.cache.page_size)
    return sequences


def _check_bounds(
    prompt: list[int],
    outputs: list[list[int]],
    bad_words: list[list[int]],
    params: inference_pb2.SamplingParams,
    model: LoadedModel,
) -> None:
    """The kernels do no bounds checks, so the worker repeats those of the router's checks that they rely on."""
    if not prompt or not outputs:
        raise errors.invalid("token_ids", "a request needs a prompt and at least one choice")
    if len(prompt) + params.max_tokens > model.max_model_len:
        problem = (
            f"{len(prompt)} prompt tokens and {params.max_tokens} output tokens exceed "
            f"this worker's context length of {model.max_model_len}"
        )
        raise errors.invalid("sampling.max_tokens", problem)
    if any(len(output) >= max(params.max_tokens, 1) for output in outputs):
        raise errors.invalid("sampling.max_tokens", "a resumed choice already has this many tokens")
    token_lists = prompt, params.logit_bias, params.stop_token_ids, params.allowed_token_ids, *bad_words, *outputs
    if any(max(tokens, default=0) >= model.vocab_size for tokens in token_lists):
        raise errors.invalid("token_ids", f"a token id is outside the vocabulary of {model.vocab_size}")


def _read_sampling(
    params: inference_pb2.SamplingParams, bad_words: list[list[int]], vocab_size: int, choices: list[int]
) -> list[Sampling]:
    """Return each choice's `Sampling`. Fields are copied by name, so a new parameter needs no code here."""
    present = {field.name for field, _ in params.ListFields()}
    values: dict[str, Any] = {}
    for field in _PROTO_SAMPLING_FIELDS:
        # The router fills in the defaults, except where leaving a parameter out has its own meaning.
        is_absent = field.default is None and field.name not in present
        values[field.name] = None if is_absent else getattr(params, field.name)
    values["top_k"] = max(params.top_k, 0)  # The API takes both -1 and 0 for no limit.
    values["logit_bias"] = tuple(params.logit_bias.items())
    values["suppressed_token_ids"] = tuple(frozenset(params.stop_token_ids)) if params.min_tokens else ()
    values["allowed_mask"] = token_mask(params.allowed_token_ids, vocab_size) if params.allowed_token_ids else b""
    values["banned"] = BadWords.of(bad_words) if bad_words else None
    # The choices share their prompt, so only the first computes its logprobs.
    later_values = values | {"prompt_logprobs": None}
    return [Sampling(choice=choice, **(later_values if choice else values)) for choice in choices]


def token_mask(token_ids: Collection[int], vocab_size: int) -> bytes:
    """Return a bitmask in the layout of a grammar's. Applying it costs the same however many tokens it has."""
    is_allowed = np.zeros(vocab_size, dtype=np.bool_)
    is_allowed[np.fromiter(token_ids, np.int64, len(token_ids))] = True
    return np.packbits(is_allowed, bitorder="little").tobytes()


def add_output(step: worker_pb2.Step, request_id: int, choice: int, output: SequenceOutput) -> None:
    """Append one sequence's new tokens, or its failure, to a step message."""
    message = step.outputs.add(
        request_id=request_id, choice=choice, token_ids=output.token_ids, cached_tokens=output.num_cached_tokens
    )
    if output.finish in _FAILURES:
        message.error.CopyFrom(errors.to_proto(_FAILURES[output.finish]))
        return
    if output.finish is not None:
        message.finish_reason = _FINISH_REASONS[output.finish]
    if output.logprobs or output.prompt_logprobs:
        message.logprobs.extend(map(_logprob, output.logprobs))
        message.prompt_logprobs.extend(map(_logprob, output.prompt_logprobs))


def _logprob(entry: Logprob) -> inference_pb2.TokenLogprob:
    top = [inference_pb2.TokenLogprob(token_id=token, logprob=logprob) for token, logprob in entry.top]
    return inference_pb2.TokenLogprob(token_id=entry.token_id, logprob=entry.logprob, top=top, rank=entry.rank)
