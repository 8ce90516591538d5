"""The rules that name the bottleneck of a language model on another server."""

from statistics import fmean

from trunkline.commands.doctor.external.gpus import Gpu, busiest
from trunkline.commands.doctor.external.language import Advice, Engine, LanguageModel
from trunkline.commands.doctor.verdicts import (
    COMPUTE_BOUND,
    IDLE,
    LOW_FLOPS,
    NEARLY_ALWAYS,
    OFTEN,
    Finding,
    counted,
    has_kv_pressure,
    has_stalls,
    listed,
)

SMALL_BATCH = 8
_SMALL_BUDGET = 1024  # Tokens in a step. A GPU needs about this many to be limited by arithmetic.
_PREFILL_HEAVY = 10  # Computed prompt tokens for each generated token.
_LONG_PROMPT = 200
_PREFILL_MATTERS = 0.2  # A share of requests' running time.
_PASSING = 0.05  # A queue this short, as a fraction of the batch, holds only what arrived during the last step.
_UNUSED_GPU = 0.05
_ROUND_BATCH = 16  # A peak that is a multiple of this is most likely a setting.
_CHUNKED = 2.5  # Steps in a prefill. With asynchronous scheduling, even one chunk lasts two.


class LanguageRules:
    def __init__(self, model: LanguageModel, advice: Advice, gpus: list[Gpu]) -> None:
        self._model, self._advice, self._gpus = model, advice, gpus
        self._queued = max(model.engines, key=lambda each: each.queue_share)
        self._busy = fmean(each.busy for each in model.engines)
        self._tensor_active = busiest(gpus, "tensor_active")

    def findings(self) -> list[Finding]:
        """At most one reason why requests wait, and then whatever else wastes the GPU."""
        if self._model.is_frozen:
            return []
        limit = self._kv_pressure() or self._queue()
        found = [limit or self._prefill_stalls(), self._uneven(), self._host_bound(), self._prefix_caching()]
        return [each for each in found if each]

    def spare_capacity(self) -> str:
        """The evidence that the model has too little traffic, if it has."""
        model, running = self._model, fmean(each.running for each in self._model.engines)
        if model.is_frozen:
            return "No request ran." if self._advice.is_stale_when_idle else ""
        if model.refusals or self._queued.queue_share >= OFTEN:
            return ""
        if self._busy < IDLE:
            return f"Requests were running {self._busy:.0%} of the time, {running:.1f} at once on average."
        if running < SMALL_BATCH and self._tensor_active is not None and self._tensor_active < LOW_FLOPS:
            active = f"the tensor cores were active {self._tensor_active:.0%} of the time"
            return f"Batches held {running:.1f} requests on average, and {active}."
        return ""

    def _finding(self, bottleneck: str, evidence: str, change: str) -> Finding:
        return Finding(bottleneck=bottleneck, model=self._model.model, evidence=evidence, change=change)

    def _on(self, engine: Engine) -> str:
        return f" on engine {engine.name}" * (len(self._model.engines) > 1)

    def _kv_pressure(self) -> Finding | None:
        model = self._model
        engine = max(model.engines, key=lambda each: (each.pool_full_share, each.kv_usage))
        if not has_kv_pressure(engine.pool_full_share, model.preemptions or 0, model.requests):
            return None
        size = f" of {model.kv_cache_tokens:,} tokens" if model.kv_cache_tokens else ""
        preempted = f", with {counted(model.preemptions, 'preemption')}" if model.preemptions else ""
        evidence = (
            f"The KV cache{size} was {engine.kv_usage:.0%} full{self._on(engine)}. "
            f"Requests waited for cache space {engine.pool_full_share:.0%} of the time{preempted}."
        )
        return self._finding("KV pressure", evidence, self._advice.kv_pressure)

    def _queue(self) -> Finding | None:
        """Explains a lasting queue that the KV cache does not."""
        model, advice, engine = self._model, self._advice, self._queued
        if engine.queue_share < OFTEN or engine.waiting < _PASSING * engine.running:
            evidence = f"The server refused {counted(model.refusals, 'request')} because its queue was full."
            return self._out_of_capacity(evidence) if model.refusals else None
        waited = f"Requests waited {engine.queue_share:.0%} of the time{self._on(engine)}"
        room = f"the KV cache was only {engine.kv_usage:.0%} full"
        if self._tensor_active is not None and self._tensor_active >= COMPUTE_BOUND:
            return self._out_of_capacity(f"{waited}, with tensor cores active {self._tensor_active:.0%} of the time.")
        is_batch_full = engine.batch_full_share >= OFTEN * engine.queue_share
        if model.adapters_full_share >= OFTEN and not (is_batch_full and model.max_num_seqs):
            evidence = f"{waited}, with more adapters in demand than its {counted(model.adapter_slots or 0, 'slot')}."
            return self._finding("adapter slots", evidence, advice.adapter_slots)
        if is_batch_full and (model.max_num_seqs or self._is_peak_a_limit()):
            limit = model.max_num_seqs or engine.peak_running
            evidence = f"{waited}, while the batch never grew past {counted(limit, 'request')} and {room}."
            return self._finding("batch cap", evidence, advice.batch_cap.format(twice=2 * limit))
        if self._is_prefill_bound():
            if model.step_tokens is None or model.step_tokens > _SMALL_BUDGET:
                return self._out_of_capacity(f"{waited} for other requests' prefill.")
            evidence = f"{waited} for prefill, in steps of at most {model.step_tokens:,.0f} tokens, while {room}."
            unless = f" If it already is that high, raise {advice.batch_flag}." * (not model.max_num_seqs)
            return self._finding("token budget", evidence, advice.token_budget + unless)
        if advice.admission and model.max_num_seqs:
            evidence = f"{waited}, although {engine.running:.0f} of a possible {model.max_num_seqs} ran and {room}."
            return self._finding("cautious admission", evidence, advice.admission)
        return self._out_of_capacity(f"{waited}, but neither the batch nor the KV cache was full.")

    def _is_peak_a_limit(self) -> bool:
        """A batch that the token budget holds back is steady too, but then prompts are cut into many chunks."""
        model = self._model
        if not self._is_prefill_bound() or self._queued.peak_running % _ROUND_BATCH == 0:
            return True
        return (model.prefill_steps or _CHUNKED) < _CHUNKED and (model.prefill_share or 0) < NEARLY_ALWAYS

    def _is_prefill_bound(self) -> bool:
        model = self._model
        if model.prefilling is not None:
            return model.prefilling >= NEARLY_ALWAYS
        return (model.prompt_tokens or 0) * (1 - (model.hit_rate or 0)) > _PREFILL_HEAVY * (model.generated_tokens or 0)

    def _out_of_capacity(self, evidence: str) -> Finding:
        unused = [gpu.index for gpu in self._gpus if gpu.utilization is not None and gpu.utilization < _UNUSED_GPU]
        hint = f" Idle GPUs on this machine: {listed(unused, 8)}." if unused else ""
        return self._finding("out of capacity", evidence, self._advice.capacity + hint)

    def _prefill_stalls(self) -> Finding | None:
        model, latency = self._model, self._model.inter_token_seconds
        # Without prefill times, the latencies have to be enough, provided that there were prompts.
        stalled_share = bool(model.prompt_tokens) if model.prefilling is None else model.prefilling
        if not latency or not has_stalls(latency, stalled_share) or self._busy < IDLE:
            return None
        if (model.prompt_tokens or 0) * (1 - (model.hit_rate or 0)) < _LONG_PROMPT * max(1, model.requests):
            return None
        evidence = (
            f"Inter-token latency was {1000 * latency.p50:.0f} ms at P50 and {1000 * latency.p99:.0f} ms at P99, "
            "while long prompts were being prefilled."
        )
        return self._finding("prefill stalls", evidence, self._advice.prefill_stalls)

    def _prefix_caching(self) -> Finding | None:
        model = self._model
        if model.prefix_caching is not False or not (model.requests and model.prompt_tokens and model.generated_tokens):
            return None
        length = model.prompt_tokens / model.requests
        if length < _LONG_PROMPT or (model.prefill_share is not None and model.prefill_share < _PREFILL_MATTERS):
            return None
        share = f", which took {model.prefill_share:.0%} of requests' running time" if model.prefill_share else ""
        evidence = f"Prefix caching is off, so prompts of {length:,.0f} tokens on average were computed in full{share}."
        return self._finding("prefix caching off", evidence, self._advice.prefix_caching)

    def _uneven(self) -> Finding | None:
        least, most = (pick(self._model.engines, key=lambda each: each.running + each.waiting) for pick in (min, max))
        loads = least.running + least.waiting, most.running + most.waiting
        if loads[1] < 2 * loads[0] + 2 or not most.waiting >= 1 > least.waiting:
            return None
        evidence = (
            f"On average, engine {most.name} held {loads[1]:.1f} requests, and engine {least.name} {loads[0]:.1f}."
        )
        return self._finding("uneven fleet", evidence, self._advice.uneven)

    def _host_bound(self) -> Finding | None:
        utilization = busiest(self._gpus, "utilization")
        if utilization is None or utilization >= IDLE or self._busy < NEARLY_ALWAYS:
            return None
        evidence = f"Requests were running {self._busy:.0%} of the time, but no GPU was busy over {utilization:.0%}."
        return self._finding("CPU-bound server", evidence, self._advice.host_bound)
