"""From a model's name to an engine that is ready to run."""

import logging
from dataclasses import replace
from functools import partial

import torch

from trunkline_kernels.gpu import DRIVER, Driver
from trunkline_kernels.operations import PAGE_SIZE
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.kv_cache import KVCache
from trunkline_worker.core.pacing import Pacer
from trunkline_worker.core.scheduler import Scheduler
from trunkline_worker.core.step import Admission, Chunk, Runner, Sampling, StepPlan
from trunkline_worker.loaded import Costs, LoadedModel, Peaks
from trunkline_worker.models.checkpoint import Checkpoint
from trunkline_worker.models.decoder import Decoder
from trunkline_worker.models.families import find_family
from trunkline_worker.models.loader import Loader
from trunkline_worker.models.precision import Precision, quantization_name
from trunkline_worker.models.published import parse_scheme
from trunkline_worker.models.shard import Shard
from trunkline_worker.models.source import ModelSource
from trunkline_worker.resources import available_memory
from trunkline_worker.runtime.assembly import Assembly, Placement
from trunkline_worker.runtime.device import find_gpu, place_on_cpu, place_on_gpu
from trunkline_worker.runtime.memory import gibibytes
from trunkline_worker.runtime.peaks import measure_peaks, published_peaks
from trunkline_worker.speculating import load_draft, make_speculator

logger = logging.getLogger(__name__)


def load_model(config: EngineConfig, driver: Driver = DRIVER) -> LoadedModel:
    """Whatever can be refused from the config is refused before the weights are fetched."""
    share = find_gpu(config, driver)
    source = ModelSource(config.model)
    family = find_family(source.config)
    shape = family.parse(source.config)
    published = parse_scheme(source.config)
    quantization = quantization_name(config.quantization, published)
    tokenizer_files, eos_token_ids = source.tokenizer_files(), source.eos_token_ids()
    draft = load_draft(config, source, partial(load_model, driver=driver))
    if draft is not None and share is None:
        taken = draft.weight_bytes + draft.kv_cache_tokens * draft.costs.kv_token_bytes
        config = replace(config, memory_bytes=max(1, (config.memory_bytes or available_memory()) - taken))
    checkpoint = Checkpoint(source.weight_files(), published.skips if published else None)

    if share is None:
        placement = place_on_cpu(config, checkpoint.dtype)
    else:
        placement = place_on_gpu(replace(config, quantization=quantization), driver, share, shape, checkpoint.dtype)
    precision = Precision(placement.dtype, quantization, published)
    weight_bytes = precision.weight_bytes(shape, Shard())
    if weight_bytes >= placement.memory_bytes:
        raise StartupError(
            f"the weights need {gibibytes(weight_bytes)}; {gibibytes(placement.memory_bytes)} is available"
        )

    logger.info("Preparing the kernels; a first start compiles them")
    peaks = _find_peaks(config, placement)  # Before the weights, so that its buffer never adds to them.

    model: Decoder | None = None

    def load(max_model_len: int) -> Decoder:
        nonlocal model
        serving_threads = torch.get_num_threads()
        torch.set_num_threads(placement.threads if quantization else serving_threads)
        model = family.load(Loader(checkpoint, shape, placement.kernels, precision, max_model_len))
        torch.set_num_threads(serving_threads)
        checkpoint.finish()
        return model

    assembly = Assembly(config, placement, shape, load)
    runner, pool = assembly.on_cpu(weight_bytes) if share is None else assembly.on_gpu(share.fraction)
    if not config.max_model_len and pool.max_model_len < shape.max_positions:
        logger.warning(
            "The model has %d positions, but the KV cache holds only %d", shape.max_positions, pool.max_model_len
        )
    assert model is not None
    limits, page_bytes = assembly.limits, assembly.page_bytes
    _warm_up(runner)

    loaded = LoadedModel(
        engine=Engine(Scheduler(limits, KVCache(pool.num_pages, PAGE_SIZE)), runner),
        name=config.served_model_name or config.model,
        max_model_len=pool.max_model_len,
        max_num_seqs=limits.max_num_seqs,
        vocab_size=shape.vocab_size,
        eos_token_ids=[token for token in eos_token_ids if token < shape.vocab_size],
        tokenizer_files=tokenizer_files,
        device=str(placement.kernels.device),
        kernels=placement.kernels.name,
        dtype=_name(placement.dtype),
        kv_cache_dtype=_name(placement.kv_dtype),
        threads=placement.threads,
        revision=checkpoint.revision(shape),
        kernel_fallback=placement.kernel_fallback,
        costs=Costs(
            step_bytes=precision.step_bytes(shape),
            kv_token_bytes=page_bytes // PAGE_SIZE,
            token_flops=2 * shape.num_layer_weights,
            sample_flops=2 * shape.num_head_weights,
            attention_pair_flops=4 * shape.num_layers * shape.num_heads * shape.head_dim,
        ),
        peaks=peaks,
        gpu_uuid=placement.gpu.card.uuid if placement.gpu else "",
        quantization=quantization,
        speculative=config.speculative or "",
        weight_bytes=model.num_bytes,
        decoder=model,
        kv_dtype=placement.kv_dtype,
    )
    if config.itl_p95:
        loaded.engine.scheduler.pacer = Pacer(config.itl_p95)
    if config.speculative:
        loaded.engine.scheduler.speculator = make_speculator(loaded, draft)
    weights = f"{loaded.dtype} with {quantization} weights" if quantization else loaded.dtype
    logger.info(
        f"Loaded {loaded.name}: device {loaded.device}, kernels {loaded.kernels}, threads {loaded.threads}, "
        f"dtype {weights} ({gibibytes(loaded.weight_bytes)}), context limit {loaded.max_model_len}, KV capacity "
        f"{pool.num_pages * PAGE_SIZE} tokens ({loaded.kv_cache_dtype}, {gibibytes(pool.num_pages * page_bytes)})"
    )
    return loaded


def _find_peaks(config: EngineConfig, placement: Placement) -> Peaks:
    if placement.gpu is not None:
        return published_peaks(placement.gpu.card.name)
    if not config.measures_peaks:
        return Peaks()
    streamed_bytes = 256 << 20 if placement.memory_bytes > 1 << 30 else 32 << 20
    return measure_peaks(placement.kernels, placement.dtype, streamed_bytes, trial_seconds=0.05)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").replace("float8_e4m3fn", "fp8")


def _warm_up(runner: Runner) -> None:
    """Run every kernel once on the padding row and page, so that no request waits for a compiler."""
    admission = Admission(0, (0,), 1, Sampling(temperature=1.0, logprobs=1))
    runner.launch(StepPlan((admission,), (Chunk(0, 0, 1, (0,), samples=True),)))
    if runner.wait().chunks[0].invalid_logits:
        raise StartupError("the model gives NaN or infinite logits; check its weights, or try --dtype float32")
