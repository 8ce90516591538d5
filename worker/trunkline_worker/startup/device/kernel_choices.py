"""The start-up step in which the card chooses its kernels. Ranks take it together, before any graph is captured."""

import logging
from typing import TYPE_CHECKING, cast

from trunkline_kernels.driver import Driver
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.models.weights.checkpoint import Gather
from trunkline_worker.startup.device.placement import Placement

if TYPE_CHECKING:  # It needs the `cuda` extra.
    from trunkline_kernels.cuda.backend import CudaKernels

logger = logging.getLogger(__name__)

_INVARIANT_ON_TORCH = {"activate", "gate", "soft_cap"}  # They sum nothing.


def settle_choices(config: EngineConfig, driver: Driver, placement: Placement, gather: Gather) -> bool:
    """Choose for each shape that the model's steps have used so far. Return whether any rank's choices changed.

    Ranks that compute the same values must get the same bits, so all take the first rank's times for a shape, and
    none uses a kernel that failed on another. An operation that is left with no kernel runs on the torch reference.
    """
    if (kernels := _cuda_kernels(placement)) is None:
        return False
    from trunkline_kernels.cuda.choices import NoCandidateError
    from trunkline_worker.startup.device.contests import find_results, share_results

    choices, faults = kernels.launcher.choices, gather(kernels.faults)
    disabled = {name for each in gather(sorted(choices.disabled)) for name in each}
    results = share_results(find_results(driver, kernels.launcher, config.cache_dir / "kernels"), gather)
    try:
        before = _describe(kernels)
        kernels.disable({name: fault for each in faults for name, fault in each.items()})
        for name in disabled:
            choices.disable(name)
        for problem in choices.problems:
            choices.settle(problem, own := results.get(f"{problem.operation} {problem.shape}", {}))
            for name, fault in ((name, result.fault) for name, result in own.items() if result.fault):
                logger.error("%s %s does not use %s: %s", problem.operation, problem.shape, name, fault)
        if not config.batch_invariant:
            kernels.disable(choices.failed_operations())
        after = _describe(kernels)
    except NoCandidateError as error:
        raise StartupError(f"--batch-invariant: {error}" if config.batch_invariant else str(error)) from error
    choices.freeze()
    if after != before:
        kernels.launcher.gpu.memory()  # Preparing the winners' weights took memory that no step needs.
    for operation, reason in kernels.fallbacks.items():
        if config.batch_invariant and operation not in _INVARIANT_ON_TORCH:
            raise StartupError(f"--batch-invariant: torch's {operation} is not batch-invariant, and {reason}")
    return any(gather(after != before))


def describe_choices(placement: Placement, gather: Gather) -> tuple[str, ...]:
    """Log and return what `ListModels` shows as `kernel_choices`."""
    if (kernels := _cuda_kernels(placement)) is None:
        return ()
    own = _describe(kernels)
    for line in own:
        logger.info("Kernel for %s", line)
    return tuple(dict.fromkeys(line for each in gather(own) for line in each))


def _cuda_kernels(placement: Placement) -> "CudaKernels | None":
    has_none = placement.gpu is None or isinstance(placement.kernels, TorchKernels)
    return None if has_none else cast("CudaKernels", placement.kernels)


def _describe(kernels: "CudaKernels") -> list[str]:
    return sorted(map(kernels.launcher.choices.describe, kernels.launcher.choices.problems))
