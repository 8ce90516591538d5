"""All-reduce through torch's symmetric memory, in which the GPUs of one machine read each other's buffers directly.

For the small tensors of a decode step, that is one short kernel where NCCL runs a protocol. The interface is private to
torch and differs between releases, so it is used only after it has given the right sums on every rank.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_MAX_BYTES = 4 << 20  # For larger tensors, bandwidth matters more than latency, and NCCL needs no copies.
_ALIGNMENT = 16
# In both, one rank sums each element and gives it to the others, so all get the same bits and sample the same tokens.
_OPERATIONS = ("multimem_all_reduce_", "two_shot_all_reduce_")

Gather = Callable[[Any], list[Any]]


@dataclass(frozen=True)
class SymmetricSum:
    buffer: Tensor
    operation: Callable[[Tensor, str, str], object]
    group_name: str

    def takes(self, tensor: Tensor) -> bool:
        return tensor.dtype is self.buffer.dtype and tensor.nbytes <= _MAX_BYTES and tensor.nbytes % _ALIGNMENT == 0

    def __call__(self, tensor: Tensor) -> None:
        shared = self.buffer[: tensor.numel()]
        shared.copy_(tensor.view(-1))
        self.operation(shared, "sum", self.group_name)
        tensor.view(-1).copy_(shared)


class _UnusableError(Exception):
    pass


def find_symmetric_sum(group: Any, device: torch.device, dtype: torch.dtype, gather: Gather) -> SymmetricSum | None:
    """Every rank must call it, and all get a sum or all get None."""

    def on_every_rank(action: Callable[[], Any]) -> Any:
        """No rank goes on to a collective that another one will not join."""
        result, failure = None, ""
        try:
            result = action()
        except Exception as error:  # A missing module, operator, driver feature or link each fail differently.
            failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if failure := max(gather(failure)):
            raise _UnusableError(failure)
        return result

    try:
        library = on_every_rank(lambda: import_module("torch.distributed._symmetric_memory"))
        buffer = on_every_rank(lambda: library.empty(_MAX_BYTES // dtype.itemsize, dtype=dtype, device=device))
        handle = on_every_rank(lambda: library.rendezvous(buffer, group.group_name))
        name = _OPERATIONS[0] if all(gather(bool(getattr(handle, "multicast_ptr", 0)))) else _OPERATIONS[1]
        found = SymmetricSum(buffer, on_every_rank(lambda: getattr(torch.ops.symm_mem, name)), group.group_name)
        on_every_rank(lambda: _check(found, group.rank(), group.size()))
    except _UnusableError as error:
        logger.info("All-reduce uses NCCL, because torch's symmetric memory is not usable here (%s)", error)
        return None
    logger.info("All-reduce uses torch's symmetric memory (%s) for up to %d MiB", name, _MAX_BYTES >> 20)
    return found


def _check(symmetric_sum: SymmetricSum, rank: int, size: int) -> None:
    """Small integers add exactly in any type. Every size runs before any is judged, since the others wait for it."""
    buffer, is_right = symmetric_sum.buffer, True
    for count in (_ALIGNMENT // buffer.element_size(), 4104, len(buffer)):
        values = [(torch.arange(count, device=buffer.device) + 3 * each) % 11 for each in range(size)]
        symmetric_sum(own := values[rank].to(buffer.dtype))
        is_right &= torch.equal(own.long(), torch.stack(values).sum(dim=0))
    if not is_right:
        raise ValueError("it gave a wrong sum")
