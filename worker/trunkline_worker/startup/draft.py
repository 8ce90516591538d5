"""Sets up speculative decoding: the draft model or prompt lookup, and the step times that choose draft lengths."""

import json
import time
from collections.abc import Callable
from dataclasses import replace

from trunkline_kernels.operands import PAGE_SIZE
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.config.lora_flags import LoraFlags
from trunkline_worker.config.model_flags import HubOptions, ModelFlags
from trunkline_worker.core.speculative.drafters import DeviceDrafter, ModelDrafter, NgramDrafter
from trunkline_worker.core.speculative.speculation import Drafter, Speculator, StepTimes, time_steps
from trunkline_worker.models.weights.precision import CODES
from trunkline_worker.models.weights.quantized_config import parse_scheme
from trunkline_worker.models.weights.source import ModelSource
from trunkline_worker.runtime.gpu.runner import GpuRunner
from trunkline_worker.startup.loaded import LoadedModel

NGRAM = "ngram"
_DRAFT_KV_TOKENS = 32768  # Speculation helps only a few sequences at a time, so the target gets the rest.


def load_draft(
    config: EngineConfig, target: ModelSource, load: Callable[[EngineConfig], LoadedModel]
) -> LoadedModel | None:
    """Load the draft model that --speculative names, if it names one."""
    if config.speculative in (None, NGRAM):
        return None
    assert config.speculative is not None
    try:
        source = ModelSource(config.speculative, HubOptions(download_dir=config.download_dir))
        if vocabulary_of(source) != vocabulary_of(target):
            raise StartupError(f"its tokenizer's vocabulary is not that of {config.model}")
        is_quantized = parse_scheme(source.config, source.folder) is not None
        return load(
            replace(
                config,
                model=config.speculative,
                speculative=None,
                quantization=None if is_quantized or config.quantization not in CODES else "int8",
                kv_cache_tokens=None,
                max_kv_cache_tokens=min(config.kv_cache_tokens or _DRAFT_KV_TOKENS, _DRAFT_KV_TOKENS),
                max_model_len=None,
                is_draft=True,
                batch_invariant=False,  # Draft tokens never change the output.
                measures_peaks=False,
                **vars(ModelFlags(download_dir=config.download_dir)),  # The others describe the target.
                **vars(LoraFlags()),
            )
        )
    except StartupError as error:
        raise StartupError(f"--speculative {config.speculative}: {error}") from error


def make_speculator(target: LoadedModel, draft: LoadedModel | None, *, can_look_up: bool) -> Speculator:
    drafter: Drafter = NgramDrafter()
    if draft is not None:
        scheduler, vocab = draft.engine.scheduler, min(draft.vocab_size, target.vocab_size)
        can_look_up = can_look_up and _attach(draft, target)
        drafter = (DeviceDrafter if can_look_up else ModelDrafter)(
            runner=draft.engine.runner,
            cache=scheduler.cache,
            step_times=_times(draft),
            max_num_seqs=scheduler.config.max_num_seqs,
            max_num_batched_tokens=scheduler.config.max_num_batched_tokens,
            max_model_len=draft.max_model_len,
            vocab_size=vocab,
        )
    costs = target.costs
    context_weight = costs.attention_pair_flops / (costs.token_flops + costs.sample_flops)
    overlaps = target.engine.runner.depth > target.engine.scheduler.config.num_stages
    return Speculator(
        drafter,
        _times(target),
        context_weight=context_weight,
        runner_overlaps=overlaps,
        runner_looks_up=can_look_up,
    )


def _attach(draft: LoadedModel, target: LoadedModel) -> bool:
    """Have the target's runner run the draft model, if that can do without knowing its positions on the host."""
    own, other = target.engine.runner, draft.engine.runner
    if not (isinstance(own, GpuRunner) and isinstance(other, GpuRunner)):
        return False
    if draft.engine.scheduler.cache.shape.is_hybrid or not (draft.decoder and draft.decoder.kernels.can_capture):
        return False
    own.draft_with(other)
    return True


def _times(model: LoadedModel) -> StepTimes:
    config = model.engine.scheduler.config
    if (largest := min(config.max_logit_rows, config.max_num_batched_tokens, model.max_model_len - 1)) < 2:
        raise StartupError("--speculative needs --max-num-batched-tokens of at least 2, and a context of at least 3")
    return time_steps(model.engine.runner, largest, PAGE_SIZE, model.vocab_size, time.perf_counter)


def vocabulary_of(source: ModelSource) -> object:
    model = json.loads(source.tokenizer_files()["tokenizer.json"]).get("model")
    return model.get("vocab") if isinstance(model, dict) else None
