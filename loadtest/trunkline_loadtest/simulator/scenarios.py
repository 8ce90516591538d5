"""The scenarios of `trunkline bench fleet`. Each takes a seed and returns its figures by name."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from trunkline_loadtest.bench.baselines.roofline import Ceilings, ModelSize, Roofline
from trunkline_loadtest.simulator.simulation import FleetConfig
from trunkline_loadtest.simulator.traffic import Outcome, SimulatedTraffic, closed_loop, open_loop
from trunkline_router.config import AdmissionConfig
from trunkline_router.scheduling.policy import LeastLoad, RoundRobin
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import WorkerView
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig

Figures = dict[str, float]

_LLAMA_8B = ModelSize(
    step_weights=7_504_658_432,
    kv_values_per_token=65_536,
    token_flops=13_958_643_712,
    sample_flops=1_050_673_152,
    attention_pair_flops=524_288,
)
_H100 = Roofline(_LLAMA_8B, Ceilings(threads=0, bytes_per_second=3.35e12, flops_per_second=989e12))
_SHARED = SimulatedTraffic(num_prefixes=150, prefix_tokens=6000)
_NUM_WORKERS, _NUM_CLIENTS, _NUM_REQUESTS = 8, 128, 1800
_KV_TOKENS = round(_SHARED.num_prefixes * _SHARED.prefix_tokens / 0.73 / _NUM_WORKERS)
FLEET = FleetConfig(
    rooflines=(_H100,) * _NUM_WORKERS,
    kv_tokens=_KV_TOKENS,
    limits=SchedulerConfig(max_num_seqs=256, max_num_batched_tokens=2048),
    event_delay=0.05,
)
_TTFT_TARGET = 2.0


class ThresholdPolicy:
    """A common baseline: route to the longest prefix match, unless load is imbalanced or the match is under half."""

    def choose(self, ticket: Ticket, waits: Mapping[WorkerView, float]) -> WorkerView:
        views, last_first = [view for view, wait in waits.items() if not wait], ticket.hashes[::-1]
        least = min(views, key=lambda view: view.sequences)
        best = max(views, key=lambda view: (view.index.match(last_first), -view.sequences))
        most = max(view.sequences for view in views)
        is_imbalanced = most - least.sequences > 32 and most > 1.5 * least.sequences
        return least if is_imbalanced or best.index.match(last_first) < len(last_first) / 2 else best


def _as_one_worker(fleet: FleetConfig) -> FleetConfig:
    """Merge the fleet into one worker with all of its KV cache and speed, as an ideal to compare with."""
    count, ceilings = len(fleet.rooflines), _H100.ceilings
    together = Roofline(
        _LLAMA_8B,
        Ceilings(
            threads=0,
            bytes_per_second=ceilings.bytes_per_second * count,
            flops_per_second=ceilings.flops_per_second * count,
        ),
    )
    return replace(fleet, rooflines=(together,), kv_tokens=fleet.kv_tokens * count)


def _run(
    traffic: SimulatedTraffic, seed: int, fleet: FleetConfig = FLEET, num_requests: int = _NUM_REQUESTS
) -> Outcome:
    return closed_loop(fleet, traffic, _NUM_CLIENTS, num_requests, seed)


def _against_baselines(traffic: SimulatedTraffic, seed: int) -> tuple[Outcome, Figures]:
    ours = _run(traffic, seed)
    round_robin, threshold = (
        _run(traffic, seed, replace(FLEET, policy=each)) for each in (RoundRobin, ThresholdPolicy)
    )
    return ours, {
        "tokens a second": ours.tokens_per_second,
        "hit rate": ours.hit_rate,
        "hit rate of round robin": round_robin.hit_rate,
        "hit rate of the threshold rule": threshold.hit_rate,
        "throughput over round robin's": ours.tokens_per_second / round_robin.tokens_per_second,
        "throughput over the threshold rule's": ours.tokens_per_second / threshold.tokens_per_second,
    }


def shared_prefixes(seed: int) -> Figures:
    ours, figures = _against_baselines(_SHARED, seed)
    pooled, no_delay, four = (
        _run(_SHARED, seed, fleet)
        for fleet in (_as_one_worker(FLEET), replace(FLEET, event_delay=0), replace(FLEET, num_routers=4))
    )
    return figures | {
        "hit rate over one pooled cache's": ours.hit_rate / pooled.hit_rate,
        "throughput over a router's with no delay": ours.tokens_per_second / no_delay.tokens_per_second,
        "throughput of four routers over one's": four.tokens_per_second / ours.tokens_per_second,
    }


def zipf_prefixes(seed: int) -> Figures:
    return _against_baselines(replace(_SHARED, zipf_exponent=1.0), seed)[1]


def chat(seed: int) -> Figures:
    return _against_baselines(SimulatedTraffic(prefix_tokens=1024, num_turns=5), seed)[1]


def no_sharing(seed: int) -> Figures:
    ours, least_load = _run(SimulatedTraffic(), seed), _run(SimulatedTraffic(), seed, replace(FLEET, policy=LeastLoad))
    return {"throughput over least load's": ours.tokens_per_second / least_load.tokens_per_second}


def hot_prefix(seed: int) -> Figures:
    traffic = SimulatedTraffic(question_tokens=32, output_tokens=128, prefix_tokens=1024)
    one, four = _run(traffic, seed), _run(traffic, seed, replace(FLEET, num_routers=4))
    return {
        "busiest worker over the mean": one.busiest_share,
        "throughput of four routers over one's": four.tokens_per_second / one.tokens_per_second,
    }


def overload(seed: int) -> Figures:
    """Offer two workers twice their peak request rate. A closed loop that keeps them full measures that peak."""
    fleet, traffic = replace(FLEET, rooflines=(_H100,) * 2), SimulatedTraffic()
    peak = (
        closed_loop(fleet, traffic, num_clients=300, num_requests=2400, seed=seed).tokens_per_second
        / traffic.output_tokens
    )
    fleet = replace(fleet, admission=AdmissionConfig(max_queue_seconds=_TTFT_TARGET / 2))
    alone = open_loop(fleet, traffic, {"": 2 * peak}, seconds=45, ttft_target=_TTFT_TARGET, seed=seed)
    shared = open_loop(
        fleet, traffic, {"steady": 0.4 * peak, "flood": 1.6 * peak}, seconds=45, ttft_target=_TTFT_TARGET, seed=seed
    )
    return {
        "served within the target, over the peak": alone[""][1] / peak,
        "the same with a flooding tenant": sum(good for _, good in shared.values()) / peak,
        "the other tenant's requests within the target": shared["steady"][1] / shared["steady"][0],
    }


SCENARIOS: Mapping[str, Callable[[int], Figures]] = {
    "shared-prefixes": shared_prefixes,
    "zipf-prefixes": zipf_prefixes,
    "chat": chat,
    "no-sharing": no_sharing,
    "hot-prefix": hot_prefix,
    "overload": overload,
}
