"""Compares the CUDA kernels with the reference on the actual GPU, once for each card, driver, version and shape."""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

import torch

from trunkline_kernels.cases.common import QUANTIZED_CASES, Case
from trunkline_kernels.cuda import checks
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.cuda.choosing.blame import EVERYTHING, Investigation
from trunkline_kernels.cuda.jit.compiler import Compiler
from trunkline_kernels.driver import Driver, Gpu
from trunkline_kernels.recurrent import RecurrentShape
from trunkline_worker.startup.device.isolation import IsolatedError, call_isolated

logger = logging.getLogger(__name__)

TIME_LIMIT_SECONDS = 300.0
_RESTARTS = 3  # A card on which more kernels than this crash or hang runs none.
_FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class CheckedShape:
    """What a verdict covers, besides the GPU and the software."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    num_heads: int = 0  # With no heads, attention is left out of the check.
    num_kv_heads: int = 0
    head_dim: int = 0
    latent_rank: int = 0
    vocab_size: int
    is_quantized: bool = False
    has_experts: bool = False
    recurrent: tuple[RecurrentShape, ...] = ()
    batch_invariant: bool = False
    has_lora: bool = False


@dataclass
class _Progress:
    """The child keeps it in a file, so that after a crash another child can go on from the same case."""

    faults: dict[str, str] = field(default_factory=dict)
    num_done: int = 0
    running: str = EVERYTHING

    @staticmethod
    def read(path: Path | None) -> "_Progress":
        return _Progress(**json.loads(path.read_bytes())) if path and path.exists() else _Progress()

    def write(self, path: Path | None) -> None:
        if path:
            path.with_suffix(".new").write_text(json.dumps(asdict(self)))
            path.with_suffix(".new").replace(path)


def find_fault(
    driver: Driver, gpu: Gpu, shape: CheckedShape, cache_dir: Path, seconds: float = TIME_LIMIT_SECONDS
) -> dict[str, str] | None:
    """What is wrong, if anything: a reason for each operation or candidate that fails, or one for EVERYTHING.

    A crash or a hang may be the machine's fault, so a check that had one is not stored.
    """
    key = {
        "card": gpu.card.name,
        "driver": gpu.driver_version(),
        "torch": torch.__version__,
        "dtype": shape.dtype,
        "num_heads": shape.num_heads,
        "num_kv_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab_size,
        "narrow_kv": None if shape.kv_dtype is shape.dtype else shape.kv_dtype,  # Version 1's name for the KV type.
        "is_quantized": shape.is_quantized,
        "has_experts": shape.has_experts,
    }
    optional = "latent_rank", "recurrent", "batch_invariant", "has_lora"
    key |= {name: value for name in optional if (value := getattr(shape, name))}
    digest = hashlib.sha256(json.dumps(key, default=str).encode()).hexdigest()[:16]
    cache = Compiler(cache_dir).cache
    path = cache.folder / f"self-check-{digest}.json"
    if (verdict := read_verdict(path)) is None:
        logger.info("Compiling the CUDA kernels and checking them on %s; later starts skip this", gpu.card.name)
        compare = partial(_compare, driver, gpu.device.index or 0, shape, cache_dir)
        mismatch, faults = _check_in_children(compare, seconds)
        if mismatch is None:
            return faults
        stored = {"version": _FORMAT_VERSION, "mismatch": mismatch, "faults": faults, **key}
        cache.write_file(path.name, json.dumps(stored, default=str).encode())
    else:
        mismatch, faults = verdict, _read_faults(path)
    if not mismatch:
        return None
    if os.path.exists(path):
        logger.info("Delete %s to check the kernels again", path)
    return faults or {EVERYTHING: f"the kernels' self-check found a mismatch in {mismatch}"}


def _check_in_children(compare: Callable[[Path], str], seconds: float) -> tuple[str | None, dict[str, str]]:
    """The first mismatch, or None if a child was lost, and the faults."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "progress.json"
        for restarts in count():
            try:
                mismatch = call_isolated(partial(compare, path), seconds)
            except IsolatedError as error:
                progress, reason = _Progress.read(path), f"the kernels' self-check {error}"
                if restarts == _RESTARTS or progress.running in (EVERYTHING, *progress.faults):
                    return None, {EVERYTHING: reason}
                _Progress(progress.faults | {progress.running: reason}, progress.num_done).write(path)
            else:
                break
        return None if restarts else mismatch, _Progress.read(path).faults


def _read_faults(path: Path) -> dict[str, str]:
    """Empty for a verdict that blames no kernel in particular, as the first release's do."""
    with contextlib.suppress(OSError, ValueError, KeyError, AttributeError):
        return {name: str(reason) for name, reason in json.loads(path.read_bytes())["faults"].items()}
    return {}


def read_verdict(path: Path) -> str | None:
    """The stored mismatch, which is empty for a pass. None when there is no verdict that this version understands."""
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        logger.warning("The self-check's verdict in %s cannot be used (%s); checking again", path, error)
        return None
    match stored:
        case {"version": version, "mismatch": str(mismatch)} if version == _FORMAT_VERSION:
            return mismatch
    return None


def _compare(driver: Driver, index: int, shape: CheckedShape, cache_dir: Path, path: Path | None = None) -> str:
    """Return the first mismatch. The faults go to the progress file at `path`."""
    torch.set_num_threads(1)  # The cases are small, and several workers may be checking at once.
    progress, first_mismatch = _Progress.read(path), ""

    def announce(name: str) -> None:
        if name != progress.running:
            progress.running = name
            progress.write(path)

    make = partial(CudaKernels, driver.open(index), shape.dtype, cache_dir, batch_invariant=shape.batch_invariant)
    investigation = Investigation(make, shape.kv_dtype, progress.faults, announce)
    for case in _cases(shape)[progress.num_done :]:
        mismatch = investigation.check(case)
        first_mismatch = first_mismatch or mismatch
        progress = _Progress(investigation.faults, progress.num_done + 1)
        progress.write(path)
        if EVERYTHING in progress.faults:
            break
    return first_mismatch


def _cases(shape: CheckedShape) -> list[Case]:
    cases = checks.model_cases(
        dtype=shape.dtype,
        kv_dtype=shape.kv_dtype,
        num_heads=shape.num_heads,
        num_kv_heads=shape.num_kv_heads,
        head_dim=0 if shape.latent_rank else shape.head_dim,
        vocab_size=shape.vocab_size,
    )
    if shape.latent_rank:
        cases += checks.latent_cases(
            dtype=shape.dtype,
            kv_dtype=shape.kv_dtype,
            num_heads=shape.num_heads,
            head_dim=shape.head_dim,
            rank=shape.latent_rank,
        )
    cases += checks.context_cases(
        dtype=shape.dtype,
        kv_dtype=shape.kv_dtype,
        heads=shape.num_heads,
        kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        rank=shape.latent_rank,
        is_invariant=shape.batch_invariant,
    )
    for each in shape.recurrent:
        cases += checks.recurrent_cases(each)
    if shape.has_experts:
        cases += checks.expert_cases(is_quantized=shape.is_quantized)
    if shape.has_lora:
        cases += checks.lora_cases()
    return [*cases, *(QUANTIZED_CASES if shape.is_quantized else ())]
