"""Turns a recording of another server into findings, and lists what its metrics cannot show."""

from collections.abc import Iterator
from dataclasses import dataclass

from trunkline.commands.doctor.external import sglang, triton, vllm
from trunkline.commands.doctor.external.gpus import Gpu, busiest, read_gpus
from trunkline.commands.doctor.external.history import History
from trunkline.commands.doctor.external.language import LanguageModel
from trunkline.commands.doctor.external.language_rules import SMALL_BATCH, LanguageRules
from trunkline.commands.doctor.external.source import Recording
from trunkline.commands.doctor.external.triton import BatchedModel
from trunkline.commands.doctor.verdicts import Finding, counted, listed
from trunkline_loadtest.errors import BenchError

_ADVICE = {"vLLM": vllm.ADVICE, "SGLang": sglang.ADVICE, "Triton": triton.ADVICE}
_REQUEST_COUNTERS = "vllm_prompt_tokens_total", "sglang_prompt_tokens_total", triton.SUCCESSES
_DCGM_REFRESH_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    server: str
    seconds: float
    language_models: list[LanguageModel]
    batched_models: list[BatchedModel]
    gpus: list[Gpu]
    findings: list[Finding]
    unseen: list[str]  # What could not be seen, in sentences.


def conclude(recording: Recording) -> Diagnosis:
    scrapes = [(each.at, each.server) for each in recording.scrapes if each.server is not None]
    if len(scrapes) < 2:
        raise BenchError(f"the metrics could be read only once: {recording.scrapes[-1].error}")
    history, advice = History.of(scrapes), _ADVICE[recording.kind]
    dcgm = [(each.at, each.dcgm) for each in recording.scrapes if each.dcgm is not None]
    gpus = read_gpus(History.of(dcgm) if dcgm else history, recording.options.dcgm_gpus)
    batched: list[BatchedModel] = []
    if recording.kind == "Triton":
        language, batched = triton.read_models(history, recording.configs)
    else:
        language = (
            vllm.read_models(history) if recording.kind == "vLLM" else sglang.read_models(history, recording.info)
        )
    if not language and not batched:
        raise BenchError(f"{recording.kind} has metrics for no model; load one, and send it a request")

    rules = [LanguageRules(model, advice, gpus) for model in language]
    findings = [finding for each in rules for finding in each.findings()]
    findings += filter(None, (triton.diagnose(model, gpus) for model in batched))
    # The models share the server's GPUs, so it is underused only if all of them are.
    spare = [each.spare_capacity() for each in rules] + [triton.spare_capacity(batched)] * bool(batched)
    # A prefix cache would only make an idle GPU idler, so the lack of one must not hide that it is idle.
    if all(spare) and all(each.bottleneck == "prefix caching off" for each in findings):
        evidence = " ".join(dict.fromkeys(spare))
        findings.insert(
            0, Finding(bottleneck="too little traffic", model="", evidence=evidence, change=advice.share_gpu)
        )
    return Diagnosis(
        server=recording.kind,
        seconds=history.seconds,
        language_models=language,
        batched_models=batched,
        gpus=gpus,
        findings=findings,
        unseen=[
            *_gaps_in_time(recording, history),
            *_unseen_of_gpus(recording, gpus, history.seconds, language),
            *dict.fromkeys(line for model in language for line in _unseen_of_language(recording.kind, model)),
            *_unseen_of_batched(batched),
        ],
    )


def _gaps_in_time(recording: Recording, history: History) -> Iterator[str]:
    if errors := [each.error for each in recording.scrapes if each.error]:
        yield f"{len(errors)} of {len(recording.scrapes)} scrapes, which failed: {errors[-1]}"
    if (resets := history.num_resets(*_REQUEST_COUNTERS)) == 1:
        yield "What happened around a restart: the server's counters were reset during the watch."
    elif resets:
        yield (
            f"One server: counters went down {resets} times, so this is probably a load balancer, and the figures "
            "above are wrong. Give the URL of one replica."
        )


def _unseen_of_gpus(
    recording: Recording, gpus: list[Gpu], seconds: float, language: list[LanguageModel]
) -> Iterator[str]:
    if not recording.options.dcgm_url:
        yield f"How busy the GPU's {'tensor cores are' if gpus else 'cores and memory are'}. Add --dcgm-url."
        for model in language:
            if 0 < max(each.running for each in model.engines) < SMALL_BATCH and not any(
                each.waiting for each in model.engines
            ):
                yield f"How much more {model.model} could serve. Batches this small usually leave a GPU underused."
        return
    if busiest(gpus, "tensor_active") is None:
        yield "How busy the tensor cores are: the exporter has no profiling (DCGM_FI_PROF) fields."
    if len(gpus) > 1 and not recording.options.dcgm_gpus:
        yield f"Which of the {len(gpus)} GPUs are this server's, so the busiest one is judged. Add --dcgm-gpu."
    if seconds < 2 * _DCGM_REFRESH_SECONDS:
        yield (
            f"Whether the GPU figures are current: by default, the exporter samples every {_DCGM_REFRESH_SECONDS} s. "
            f"Use --seconds {2 * _DCGM_REFRESH_SECONDS}."
        )


def _unseen_of_language(kind: str, model: LanguageModel) -> Iterator[str]:
    if model.is_frozen:
        cause = "idle with old gauges" if _ADVICE[kind].is_stale_when_idle else "in one long step"
        yield f"Whether {model.model} is stuck or {cause}: it reports requests, but no metric moved."
    if kind == "vLLM":
        yield "--max-num-seqs and --max-num-batched-tokens, which vLLM does not export. The load implies them."
    elif kind == "Triton":
        yield "TensorRT-LLM's latencies for each token, its prefix cache's hits, and its max_num_tokens."
    elif model.max_num_seqs is None:
        yield "SGLang's limits, as /server_info did not give them. If it needs an API key, set TRUNKLINE_API_KEY."
    if model.prefix_caching is False:
        yield "Whether prompts share prefixes, because prefix caching is off."
    elif model.prompt_tokens:
        yield "Whether the prompts that missed the prefix cache were new or had been evicted."


def _unseen_of_batched(models: list[BatchedModel]) -> Iterator[str]:
    active = [model for model in models if model.requests or model.generated_tokens or model.queue_share]
    if names := [model.model for model in active if model.scheduler is None]:
        yield (
            f"The {'configs' if names[1:] else 'config'} of {listed(names)}, so one instance is assumed. "
            "Give Triton's HTTP port as the URL, and its metrics port as --metrics-url."
        )
    if names := [model.model for model in active if model.scheduler == "decoupled"]:
        yield f"The queue and the KV cache inside the backend of {listed(names)}, which schedules its own requests."
    if any(model.requests and model.compute_seconds is None for model in active):
        yield "Queue and compute times. Start Triton with --metrics-config counter_latencies=true."
    if names := [model.model for model in active if not model.requests and model.scheduler != "decoupled"]:
        yield f"Why requests wait for {listed(names)}: none finished. Watch for longer."
    if failures := sum(model.failures - model.refusals for model in models):
        yield f"Why {counted(failures, 'request')} failed. See Triton's log."
