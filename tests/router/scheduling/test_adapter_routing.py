"""What a LoRA adapter adds to the cost of a worker."""

import pytest

from trunkline_protos.load import Load, Speeds
from trunkline_router.scheduling.adapters import HeldAdapters, WantedAdapter
from trunkline_router.scheduling.policy import LeastCost
from trunkline_router.scheduling.ticket import Ticket
from trunkline_router.scheduling.worker_view import Capacity, WorkerView

SPEEDS = Speeds(step_seconds=0.01, token_seconds=0.001)
OWN, OTHER = frozenset([b"own"]), frozenset([b"other"])


def worker(name, num_running):
    view = WorkerView(name, Capacity(max_num_seqs=64, max_model_len=4096, num_pages=4096, page_size=16), SPEEDS)
    view.report(Load(running_sequences=num_running), SPEEDS, 0)
    return view


@pytest.mark.parametrize(
    ("busy", "quiet", "num_bytes", "chosen"),
    [
        ({"loaded": OWN}, {}, 10**9, "busy"),
        ({"loaded": OWN}, {}, 10**6, "quiet"),  # A small adapter is quicker to load than to wait for.
        ({}, {}, 10**9, "quiet"),
        ({"loaded": OWN, "in_use": OWN}, {"loaded": OWN, "in_use": OTHER}, 10**6, "busy"),  # Its only slot is taken.
    ],
)
def test_loading_an_adapter_and_waiting_for_a_slot_are_weighed_against_load(busy, quiet, num_bytes, chosen):
    held = {name: HeldAdapters(byte_seconds=1e-9, **fields) for name, fields in (("busy", busy), ("quiet", quiet))}
    adapter = WantedAdapter(digest=b"own", num_bytes=num_bytes, held=held)
    ticket = Ticket(hashes=[], prompt_tokens=8, max_tokens=50, expected_output=50, adapter=adapter)
    assert LeastCost().choose(ticket, {worker("busy", 3): 0.0, worker("quiet", 1): 0.0}).boot_id == chosen
