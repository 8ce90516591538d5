"""AdaptedKernels passes through the operations that it does not name, so a new product could skip its adapter."""

import inspect

from trunkline_kernels.operands import Matrix
from trunkline_kernels.operations import Kernels
from trunkline_worker.models.lora.store import AdaptedKernels


def test_every_operation_on_a_matrix_adds_the_adapter():
    products = {
        name
        for name, operation in inspect.getmembers(Kernels, inspect.isfunction)
        if Matrix in (each.annotation for each in inspect.signature(operation).parameters.values())
    }
    assert products - vars(AdaptedKernels).keys() == {"activated_lora_linear"}  # It takes the adapter as an argument.
