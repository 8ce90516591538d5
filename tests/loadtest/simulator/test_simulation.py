"""The fleet simulator at small sizes. Its clock is virtual, so times can be asserted exactly."""

from dataclasses import replace

import pytest

from trunkline_loadtest.bench.baselines.roofline import Ceilings
from trunkline_loadtest.simulator.scenarios import FLEET
from trunkline_loadtest.simulator.simulation import SimulatedRequest, Simulation
from trunkline_loadtest.simulator.traffic import SimulatedTraffic, closed_loop
from trunkline_router.scheduling.policy import RoundRobin

H100 = FLEET.rooflines[0]


def test_a_lone_request_takes_the_time_of_reading_the_weights():
    simulation, request = Simulation(FLEET), SimulatedRequest(prompt=[1], max_tokens=100, on_end=lambda _: None)
    simulation.send(request)
    simulation.run()
    assert request.ended == pytest.approx(100 * 7.505e9 * 2 / 3.35e12, rel=0.01)


def test_routing_by_cost_keeps_prefixes_apart_and_repeats_exactly():
    fleet = replace(FLEET, rooflines=(H100,) * 4, kv_tokens=8192)
    traffic = SimulatedTraffic(question_tokens=64, output_tokens=8, num_prefixes=20, prefix_tokens=1024)
    ours = closed_loop(fleet, traffic, 8, 300, seed=1)
    assert ours == closed_loop(fleet, traffic, 8, 300, seed=1)
    assert ours.hit_rate > 2 * closed_loop(replace(fleet, policy=RoundRobin), traffic, 8, 300, seed=1).hit_rate


def test_a_faster_worker_gets_more():
    slow = replace(H100, ceilings=Ceilings(0, 0.8e12, 250e12))
    fleet, traffic = replace(FLEET, rooflines=(H100, slow)), SimulatedTraffic(output_tokens=16)
    ours, blind = (closed_loop(each, traffic, 32, 300, seed=0) for each in (fleet, replace(fleet, policy=RoundRobin)))
    assert ours.busiest_share > 1.4
    assert ours.tokens_per_second > 1.3 * blind.tokens_per_second
