"""Applies a plan's adapter loads and slots to a model's store."""

from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trunkline_worker.core.step import StepPlan
from trunkline_worker.models.lora.store import AdapterStore, Fill


def update_slots(store: AdapterStore, plan: StepPlan, fill: Fill) -> None:
    for slot, adapter in plan.adapter_loads:
        store.load(slot, cast(bytes, adapter.images[store.rank]), fill)
    store.assign({sequence.row: sequence.adapter_slot for sequence in plan.new_sequences}, fill)


def fill_on_host(target: Tensor, values: NDArray[np.integer]) -> None:
    target.numpy()[: len(values)] = values
