"""Reads SGLang's metrics, and the limits in its /server_info."""

from statistics import fmean

from trunkline.commands.doctor.external.history import History, positive, setting
from trunkline.commands.doctor.external.language import Advice, LanguageModel, measure_engine
from trunkline.commands.doctor.verdicts import ratio

METRICS = (
    r"sglang[:_](?:num_(?:running|queue)_reqs|token_usage|max_total_num_tokens|lora_pool_slots_(?:used|total)"
    r"|(?:num_requests|num_retracted_requests|(?:prompt|generation|cached|realtime)_tokens)_total"
    r"|(?:time_to_first_token|inter_token_latency|time_per_output_token|e2e_request_latency)_seconds_bucket)"
)
SETTINGS_PATHS = "/server_info", "/get_server_info"
_RUNNING, _WAITING, _REALTIME = "sglang_num_running_reqs", "sglang_num_queue_reqs", "sglang_realtime_tokens_total"
_PROMPT = "sglang_prompt_tokens_total"
ADVICE = Advice(
    batch_flag="--max-running-requests",
    batch_cap="Raise --max-running-requests to {twice}, and --cuda-graph-max-bs with it.",
    kv_pressure="Enlarge the KV cache with --kv-cache-dtype fp8_e4m3 or a higher --mem-fraction-static, and remove any "
    "--max-total-tokens. A --schedule-conservativeness of 1.3 retracts fewer requests.",
    token_budget="Raise --chunked-prefill-size to 4096 or more, and keep --max-prefill-tokens at least as large.",
    prefix_caching="If prompts share a system prompt, a document or a chat's history, remove --disable-radix-cache.",
    adapter_slots="Raise --max-loras-per-batch.",
    prefill_stalls="Set --enable-mixed-chunk, and lower --chunked-prefill-size.",
    host_bound="Remove --disable-cuda-graph and --disable-overlap-schedule, raise --cuda-graph-max-bs to the batch "
    "size, and give SGLang more cores.",
    capacity="Add replicas (--dp-size), or serve a quantized model (--quantization fp8).",
    uneven="Try another --load-balance-method. If the ranks get equal traffic, look for a throttled GPU.",
    share_gpu="Use fewer or smaller GPUs, or share this one: serve fine-tunes as adapters (--enable-lora "
    "--lora-paths), or lower --mem-fraction-static to fit a second model.",
    admission="Lower --schedule-conservativeness to 0.3, or have clients ask for a smaller max_tokens.",
    is_stale_when_idle=True,
)


def read_models(history: History, info: object) -> list[LanguageModel]:
    # A scheduler's gauges appear only after its first batch, so a model is also known by its token counter.
    models = history.split("model_name", "name", having=(_RUNNING, _PROMPT))
    return [_read(name or old_name, own, info) for (name, old_name), own in models.items()]


def _read(name: str, own: History, info: object) -> LanguageModel:
    limit = positive(setting(info, "internal_states", 0, "effective_max_running_requests_per_dp"))
    limit = limit or positive(setting(info, "max_running_requests"))
    schedulers = _schedulers(own)
    engines = [
        measure_engine(rank, part.gauge(_RUNNING), part.gauge(_WAITING), part.gauge("sglang_token_usage"), limit)
        for rank, part in schedulers.items()
    ]

    def total(metric: str, *modes: str) -> float:
        return sum((part.where("mode", *modes) if modes else part).increase(metric) for part in schedulers.values())

    if own.find(_REALTIME):  # The other token counters grow only when a request ends.
        cached, generated = total(_REALTIME, "prefill_cache"), total(_REALTIME, "decode")
        prompt = cached + total(_REALTIME, "prefill_compute")
    else:
        cached, generated = own.increase("sglang_cached_tokens_total"), own.increase("sglang_generation_tokens_total")
        prompt = own.increase(_PROMPT)
    retracted, is_cache_off = "sglang_num_retracted_requests_total", setting(info, "disable_radix_cache")
    first = next(iter(schedulers.values()), own)
    slots = int(first.gauge("sglang_lora_pool_slots_total")[-1])
    adapters = zip(first.gauge("sglang_lora_pool_slots_used"), first.gauge(_WAITING), strict=True)
    return LanguageModel(
        model=name,
        engines=engines or [measure_engine("", [0], [0], [0], limit)],
        requests=own.increase("sglang_num_requests_total"),
        prompt_tokens=prompt,
        generated_tokens=generated,
        hit_rate=ratio(cached, prompt),
        preemptions=total(retracted) if own.find(retracted) else None,
        step_tokens=positive(setting(info, "chunked_prefill_size")),
        max_num_seqs=limit,
        kv_cache_tokens=int(first.gauge("sglang_max_total_num_tokens")[-1])
        or positive(setting(info, "max_total_num_tokens")),
        prefix_caching=not is_cache_off if isinstance(is_cache_off, bool) else None,
        adapter_slots=slots or None,
        adapters_full_share=fmean(queued > 0 and used >= slots > 0 for used, queued in adapters),
        first_token_seconds=own.percentiles("sglang_time_to_first_token_seconds"),
        inter_token_seconds=own.percentiles(
            "sglang_inter_token_latency_seconds", "sglang_time_per_output_token_seconds"
        ),
        total_seconds=own.percentiles("sglang_e2e_request_latency_seconds"),
    )


def _schedulers(own: History) -> dict[str, History]:
    """One for each data-parallel rank. Its other ranks repeat its numbers, and a priority's series is part of them."""
    found: dict[str, History] = {}
    ranks = own.where("priority", "").split("dp_rank", "pp_rank", "tp_rank", "moe_ep_rank", having=(_RUNNING,))
    for (dp_rank, *_), part in ranks.items():
        found.setdefault(dp_rank, part)
    return found
