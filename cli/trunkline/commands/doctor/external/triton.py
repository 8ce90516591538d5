"""Reads Triton's metrics and model configs, and names the bottleneck of a model that Triton itself batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from trunkline.commands.doctor.external.gpus import Gpu, busiest
from trunkline.commands.doctor.external.history import History, positive, setting
from trunkline.commands.doctor.external.language import Advice, LanguageModel, measure_engine
from trunkline.commands.doctor.verdicts import COMPUTE_BOUND, IDLE, NEARLY_FULL, OFTEN, Finding, counted, ratio

METRICS = (
    r"nv_inference_(?:request_success|request_failure|count|exec_count|pending_request_count"
    r"|(?:request|queue|compute_(?:input|infer|output))_(?:duration_us|summary_us_sum))"
    r"|nv_trt_llm_(?:request|kv_cache_block)_metrics"
)
SUCCESSES = "nv_inference_request_success"
_LLM_REQUESTS, _LLM_BLOCKS = "nv_trt_llm_request_metrics", "nv_trt_llm_kv_cache_block_metrics"
_LONG_WAIT_SECONDS = 0.002
_UNBATCHED = 1.05  # Requests in an execution.
ADVICE = Advice(
    batch_flag="max_batch_size",
    batch_cap="Raise max_batch_size to {twice}, in the TensorRT-LLM engine and in config.pbtxt.",
    kv_pressure="In config.pbtxt, raise kv_cache_free_gpu_mem_fraction, remove any max_tokens_in_paged_kv_cache, or "
    "set batch_scheduler_policy to max_utilization. An engine with an FP8 KV cache holds twice the tokens.",
    token_budget="Raise the TensorRT-LLM engine's max_num_tokens.",
    prefix_caching="Set enable_kv_cache_reuse in config.pbtxt.",
    adapter_slots="Raise lora_cache_gpu_memory_fraction in config.pbtxt.",
    prefill_stalls="Set enable_chunked_context in config.pbtxt.",
    host_bound="Give Triton more cores, and raise the instance_group count of the pre- and postprocessing models.",
    capacity="Add GPUs or replicas, or quantize the model. For TensorRT-LLM, first try a higher max_num_tokens.",
    uneven="Balance requests over all the instances.",
    share_gpu="Use fewer or smaller GPUs, or add more models to this server's --model-repository.",
    is_stale_when_idle=True,
)


@dataclass(frozen=True, kw_only=True)
class BatchedModel:
    """One version of a model, on all its GPUs. Times are means for a request. Field names are JSON keys."""

    model: str
    requests: float
    failures: float
    refusals: float  # The failures that were rejected by the scheduler's queue.
    generated_tokens: float  # Only the vLLM backend counts these.
    batch_size: float | None
    requests_per_batch: float | None
    queue_share: float  # The share of scrapes at which any request was pending.
    queue_seconds: float | None
    compute_seconds: float | None
    copy_seconds: float | None  # Spent on inputs and outputs.
    total_seconds: float | None
    busy_instances: float | None  # The mean number of instances that were executing.
    # The rest come from the model's config, and are None without it.
    scheduler: str | None  # "default", "dynamic", "sequence", "ensemble" or "decoupled"
    max_batch_size: int | None
    instances: int | None
    queue_delay_seconds: float | None


def split_models(history: History) -> dict[tuple[str, ...], History]:
    return history.split("namespace", "model", "version", having=(SUCCESSES,))


def read_models(
    history: History, configs: Mapping[tuple[str, ...], object]
) -> tuple[list[LanguageModel], list[BatchedModel]]:
    language, batched = [], []
    # A backend's own metrics have no namespace label.
    backends = history.split("model", "version", having=(_LLM_REQUESTS, "vllm_generation_tokens_total"))
    for key, own in split_models(history).items():
        namespace, name, version = key
        label = f"{namespace}::" * bool(namespace) + name + f" version {version}" * (version != "1")
        backend = backends.get((name, version), own)
        if backend.find(_LLM_REQUESTS):
            language.append(_read_tensorrt_llm(label, backend, own.increase(SUCCESSES)))
        else:
            batched.append(_read_batched(label, own, configs.get(key), backend))
    return language, batched


def _read_tensorrt_llm(name: str, own: History, requests: float) -> LanguageModel:
    active, running, waiting, context, limit = (
        own.where("request_type", kind).gauge(_LLM_REQUESTS)
        for kind in ("active", "scheduled", "waiting", "context", "max")
    )
    used, blocks, block_size = (
        own.where("kv_cache_block_type", kind).gauge(_LLM_BLOCKS) for kind in ("used", "max", "tokens_per")
    )
    # Older versions have no "waiting", and count a request as active before it is scheduled.
    waiting = [max(queued, held - ran) for queued, held, ran in zip(waiting, active, running, strict=True)]
    usage = [ratio(*pair) or 0 for pair in zip(used, blocks, strict=True)]
    max_num_seqs = int(limit[-1]) or None
    return LanguageModel(
        model=name,
        engines=[measure_engine("", running, waiting, usage, max_num_seqs)],
        requests=requests,
        prefilling=fmean(context),
        max_num_seqs=max_num_seqs,
        kv_cache_tokens=int(blocks[-1] * block_size[-1]) or None,
    )


def _read_batched(name: str, own: History, config: object, backend: History) -> BatchedModel:
    requests, executions = own.increase(SUCCESSES), own.increase("nv_inference_exec_count")

    def seconds(stage: str) -> float | None:
        names = f"nv_inference_{stage}_duration_us", f"nv_inference_{stage}_summary_us_sum"
        return ratio(own.increase(*names) / 1e6, requests) if own.find(*names) else None

    compute = seconds("compute_infer")
    copies = None if compute is None else (seconds("compute_input") or 0) + (seconds("compute_output") or 0)
    delay = positive(setting(config, "dynamic_batching", "max_queue_delay_microseconds")) or 0
    return BatchedModel(
        model=name,
        requests=requests,
        failures=own.increase("nv_inference_request_failure"),
        refusals=own.where("reason", "REJECTED").increase("nv_inference_request_failure"),
        generated_tokens=backend.increase("vllm_generation_tokens_total"),
        batch_size=ratio(own.increase("nv_inference_count"), executions),
        requests_per_batch=ratio(requests, executions),
        queue_share=fmean(count > 0 for count in own.gauge("nv_inference_pending_request_count")),
        queue_seconds=seconds("queue"),
        compute_seconds=compute,
        copy_seconds=copies,
        total_seconds=seconds("request"),
        # Every request of a batch is charged the whole batch's time, so its mean is the time of one execution.
        busy_instances=None if compute is None else (compute + (copies or 0)) * executions / own.seconds,
        scheduler="decoupled" if backend.find("vllm_generation_tokens_total") else _scheduler(config),
        max_batch_size=positive(setting(config, "max_batch_size")),
        instances=_count_instances(setting(config, "instance_group")),
        queue_delay_seconds=delay / 1e6 if isinstance(config, dict) else None,
    )


def _scheduler(config: object) -> str | None:
    if not isinstance(config, dict):
        return None
    if setting(config, "model_transaction_policy", "decoupled") is True and "ensemble_scheduling" not in config:
        return "decoupled"
    keys = {"ensemble_scheduling": "ensemble", "sequence_batching": "sequence", "dynamic_batching": "dynamic"}
    return next((kind for key, kind in keys.items() if key in config), "default")


def _count_instances(groups: object) -> int | None:
    """A group's count applies to each of its GPUs."""
    count = 0
    for group in groups if isinstance(groups, list) else ():
        gpus = setting(group, "gpus")
        count += (positive(setting(group, "count")) or 1) * (len(gpus) if isinstance(gpus, list) and gpus else 1)
    return count or None


def diagnose(model: BatchedModel, gpus: list[Gpu]) -> Finding | None:
    def finding(bottleneck: str, evidence: str, change: str) -> Finding:
        return Finding(bottleneck=bottleneck, model=model.model, evidence=evidence, change=change)

    # An ensemble's queues are those of its steps, and a decoupled backend schedules its requests itself.
    if model.scheduler in ("ensemble", "decoupled"):
        return None
    if model.queue_seconds is None or model.compute_seconds is None or model.busy_instances is None:
        return None
    copies, busy = model.copy_seconds or 0, min(1, model.busy_instances / (model.instances or 1))
    work, batch_size = model.compute_seconds + copies, model.batch_size or 0
    times = f"A request waited {1000 * model.queue_seconds:.1f} ms and ran for {1000 * work:.1f} ms"
    is_queued = model.queue_seconds > max(work, _LONG_WAIT_SECONDS) or model.refusals > 0
    if busy < IDLE:
        delay = model.queue_delay_seconds
        if not is_queued or model.refusals or (delay is not None and delay < OFTEN * model.queue_seconds):
            return None
        change = "In config.pbtxt, lower max_queue_delay_microseconds, which holds requests back to fill a batch."
        return finding("queue delay", f"{times}, although the model was busy only {busy:.0%} of the time.", change)
    if copies > model.compute_seconds:
        evidence = f"{times}, of which {1000 * copies:.1f} ms went on its inputs and outputs."
        change = "Raise --pinned-memory-pool-byte-size, send smaller tensors, or use CUDA shared memory."
        return finding("input and output copies", evidence, change)
    if not is_queued:
        return None
    evidence = f"{times}, in batches of {batch_size:.1f}."
    evidence += f" The queue rejected {counted(model.refusals, 'request')}." * (model.refusals > 0)
    if (busiest(gpus, "tensor_active") or 0) >= COMPUTE_BOUND:
        return finding("out of capacity", evidence, "Add GPUs or replicas, or quantize the model.")
    if model.max_batch_size and batch_size >= NEARLY_FULL * model.max_batch_size:
        return finding("batch cap", evidence, f"In config.pbtxt, raise max_batch_size to {2 * model.max_batch_size}.")
    if model.scheduler in (None, "default") and (model.requests_per_batch or 0) < _UNBATCHED:
        change = "In config.pbtxt, add dynamic_batching { }" + " and a max_batch_size" * (not model.max_batch_size)
        return finding("no batching", evidence, f"{change}.")
    utilization = busiest(gpus, "utilization")
    if utilization is not None and utilization < COMPUTE_BOUND:
        evidence += f" No GPU was busy over {utilization:.0%} of the time."
        return finding("too few instances", evidence, "In config.pbtxt, raise the count of instance_group.")
    change = "Add GPUs or replicas. A higher max_batch_size or instance_group count in config.pbtxt may also help."
    return finding("out of capacity", evidence, change)


def spare_capacity(models: list[BatchedModel]) -> str:
    """The evidence that these models together leave the server idle, if they do."""
    busy = 0.0
    for model in models:
        if model.queue_share >= OFTEN or model.refusals or model.generated_tokens:
            return ""
        if model.requests and model.scheduler != "ensemble":
            if model.busy_instances is None or model.scheduler == "decoupled":
                return ""
            busy += model.busy_instances / (model.instances or 1)
    return f"All models together were executing {busy:.0%} of the time." if busy < IDLE else ""
