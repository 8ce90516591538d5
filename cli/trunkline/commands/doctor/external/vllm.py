"""Reads vLLM's metrics, under the names of both its V0 and its V1 engine."""

from statistics import fmean

from trunkline.commands.doctor.external.history import History, positive
from trunkline.commands.doctor.external.language import Advice, LanguageModel, measure_engine
from trunkline.commands.doctor.verdicts import ratio

METRICS = (
    r"vllm[:_](?:num_requests_(?:running|waiting|waiting_by_reason|swapped)|(?:kv|gpu)_cache_usage_perc|(?:gpu_)?prefix_cache_\w+"
    r"|(?:num_preemptions|request_success|admission_rejections|prompt_tokens|generation_tokens)_total"
    r"|(?:cache_config|lora_requests)_info|iteration_tokens_total_(?:sum|count)"
    r"|request_(?:prefill|inference)_time_seconds_sum"
    r"|(?:time_to_first_token|inter_token_latency|time_per_output_token|e2e_request_latency)_seconds_bucket)"
)
RUNNING = "vllm_num_requests_running"
ADVICE = Advice(
    batch_flag="--max-num-seqs",
    batch_cap="Raise --max-num-seqs to {twice}.",
    kv_pressure="Enlarge the KV cache with --kv-cache-dtype fp8, or with a higher --gpu-memory-utilization or "
    "--kv-cache-memory-bytes (VLLM_CPU_KVCACHE_SPACE on a CPU), and remove any --num-gpu-blocks-override. "
    "A higher --tensor-parallel-size also leaves more room.",
    token_budget="Raise --max-num-batched-tokens to 2048 or more, which lengthens inter-token latency.",
    prefix_caching="If prompts share a system prompt, a document or a chat's history, set --enable-prefix-caching.",
    adapter_slots="Raise --max-loras, and keep --max-cpu-loras at least as large.",
    prefill_stalls="Lower --max-num-batched-tokens, and set --enable-chunked-prefill if it is off.",
    host_bound="Remove --enforce-eager, set --async-scheduling, raise --api-server-count, and give vLLM more cores.",
    capacity="Add replicas (--data-parallel-size), or serve a quantized model (--quantization fp8).",
    uneven="Balance requests over all the engines. If you already do, look for a throttled GPU.",
    share_gpu="Use fewer or smaller GPUs, or share this one: serve fine-tunes as adapters (--enable-lora "
    "--lora-modules), or lower --gpu-memory-utilization to fit a second model.",
)


def read_models(history: History) -> list[LanguageModel]:
    return [_read(name, own, history) for (name,), own in history.split("model_name", having=(RUNNING,)).items()]


def _read(name: str, own: History, server: History) -> LanguageModel:
    engines = [
        measure_engine(
            engine,
            part.gauge(RUNNING),
            _waiting(part),
            part.gauge("vllm_kv_cache_usage_perc", "vllm_gpu_cache_usage_perc"),
            max_num_seqs=None,
        )
        for (engine,), part in own.split("engine", having=(RUNNING,)).items()
    ]
    # These two have no model_name label.
    cache = next((each.labels for each in reversed(server.find("vllm_cache_config_info"))), {})
    slots, adapters_full_share = _adapter_slots(server, own)
    blocks, block_size = positive(cache.get("num_gpu_blocks")), positive(cache.get("block_size"))
    prefill_seconds = own.increase("vllm_request_prefill_time_seconds_sum")
    prefilling, requests = prefill_seconds / own.seconds / len(engines), own.increase("vllm_request_success_total")
    # vLLM counts only the steps that produce a token, and a prompt's chunks all count in its last step.
    steps = own.increase("vllm_iteration_tokens_total_count")
    return LanguageModel(
        model=name,
        engines=engines,
        requests=requests,
        refusals=own.increase("vllm_admission_rejections_total"),
        prompt_tokens=own.increase("vllm_prompt_tokens_total"),
        generated_tokens=own.increase("vllm_generation_tokens_total"),
        hit_rate=_hit_rate(own),
        preemptions=own.increase("vllm_num_preemptions_total"),
        prefilling=prefilling or None,
        prefill_steps=ratio(prefilling * steps, requests) or None,
        prefill_share=ratio(prefill_seconds, own.increase("vllm_request_inference_time_seconds_sum")),
        step_tokens=ratio(own.increase("vllm_iteration_tokens_total_sum"), steps),
        kv_cache_tokens=positive(cache.get("kv_cache_size_tokens")) or (blocks and block_size and blocks * block_size),
        prefix_caching={"True": True, "False": False}.get(cache.get("enable_prefix_caching", "")),
        adapter_slots=slots,
        adapters_full_share=adapters_full_share,
        first_token_seconds=own.percentiles("vllm_time_to_first_token_seconds"),
        inter_token_seconds=own.percentiles("vllm_inter_token_latency_seconds", "vllm_time_per_output_token_seconds"),
        total_seconds=own.percentiles("vllm_e2e_request_latency_seconds"),
    )


def _waiting(own: History) -> list[float]:
    queues = own.gauge("vllm_num_requests_waiting"), own.gauge("vllm_num_requests_swapped")
    return list(map(sum, zip(*queues, strict=True)))


def _hit_rate(own: History) -> float | None:
    if own.find("vllm_gpu_prefix_cache_hit_rate"):
        return own.gauge("vllm_gpu_prefix_cache_hit_rate")[-1]
    hits, queries = (
        own.increase(f"vllm_prefix_cache_{kind}_total", f"vllm_gpu_prefix_cache_{kind}_total")
        for kind in ("hits", "queries")
    )
    return ratio(hits, queries)


def _adapter_slots(server: History, own: History) -> tuple[int | None, float]:
    """Every state that the adapters were ever in stays as a series, whose value is the time when it last held."""
    if not (states := server.find("vllm_lora_requests_info")):
        return None, 0
    by_reason = "vllm_num_requests_waiting_by_reason"
    waiting = own.where("reason", "deferred").gauge(by_reason) if own.find(by_reason) else _waiting(own)
    slots, is_full = None, []
    for index, queued in enumerate(waiting):
        times = [each.values.get(index, 0) for each in states]
        labels = states[times.index(max(times))].labels
        running, wanted = (
            set(labels.get(f"{kind}_lora_adapters", "").split(",")) - {""} for kind in ("running", "waiting")
        )
        slots = positive(labels.get("max_lora"))
        # V1 lists every adapter under both labels, so only their total tells.
        is_full.append(bool(queued and slots and len(running) >= slots and len(running | wanted) > slots))
    return slots, fmean(is_full)
