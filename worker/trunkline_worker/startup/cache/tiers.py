"""Sets up the cache tiers that --kv-offloading-size and --kv-offloading-dir ask for."""

import hashlib
import importlib.metadata
import json
import logging
import time
from dataclasses import dataclass
from pathlib import Path

import torch

import trunkline_kernels
from trunkline_kernels.driver import Driver
from trunkline_kernels.operands import PAGE_SIZE
from trunkline_protos.hashes import files_digest
from trunkline_worker import models, runtime
from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.core.tiers.cache import TieredCache
from trunkline_worker.core.tiers.copies import Copier
from trunkline_worker.core.tiers.hybrid import TieredHybridCache
from trunkline_worker.core.tiers.store import TierSizes
from trunkline_worker.models.weights.checkpoint import Gather
from trunkline_worker.parallel.copier import GroupCopier
from trunkline_worker.parallel.group import Group
from trunkline_worker.resources import available_memory
from trunkline_worker.runtime.kv_pool import KVPool
from trunkline_worker.runtime.tiers.copier import RankCopier
from trunkline_worker.runtime.tiers.disk import DiskTier
from trunkline_worker.runtime.tiers.host_memory import CpuHostMemory, GpuHostMemory, HostMemory
from trunkline_worker.runtime.tiers.segment import FORMAT_VERSION, SegmentFormat
from trunkline_worker.runtime.tiers.weight_digests import weight_digests
from trunkline_worker.startup.cache.kv_size import pages_ahead
from trunkline_worker.startup.device.placement import Placement
from trunkline_worker.startup.plan import ModelPlan
from trunkline_worker.units import gibibytes

logger = logging.getLogger(__name__)

MAX_TIER_PAGES = 1 << 21  # Each has a key in the worker, and in every router.
OPEN_SECONDS = 10
_MAX_HOST_SHARE = 0.9  # Of the memory that is available. The process needs some too.
_MIN_ENTRIES = 4  # A tier must hold this many of the largest entries, for each rank.
_BUFFER_STEPS = 4  # Writes may hold half of the buffer, and a GPU has two steps in flight.
_MAX_BUFFER_SHARE = 0.25  # Of the host memory that is available.


@dataclass(frozen=True)
class RankTiers:
    copier: RankCopier
    sizes: TierSizes


def reserve_host_memory(config: EngineConfig) -> EngineConfig:
    """Take a rank's part of the host tier out of the memory for the weights and the KV cache."""
    if not (host_bytes := _host_bytes(config)):
        return config
    needed, available = host_bytes // config.num_ranks, config.slot.memory_bytes or available_memory()
    if needed > available * _MAX_HOST_SHARE:
        raise StartupError(
            f"--kv-offloading-size needs {gibibytes(needed)} of host memory in this process, but its share of what is "
            f"free, within the container's limit, is {gibibytes(available)}"
        )
    return config.with_memory(available - needed)


def open_tiers(
    config: EngineConfig, plan: ModelPlan, placement: Placement, kv_pool: KVPool, driver: Driver, gather: Gather
) -> RankTiers | None:
    """Every rank calls this together."""
    wanted = _host_bytes(config), config.disk_tier_bytes
    if len(set(gather(wanted))) > 1:
        raise StartupError("the ranks of this worker differ in their --kv-offloading flags")
    host_bytes, disk_bytes = wanted
    if not host_bytes:
        return None
    shape, page_bytes = kv_pool.layout.shape, sum(gather(kv_pool.page_bytes))
    entry_pages = max(1, shape.state_pages, shape.window_pages)
    identity = _identity(config, plan, placement, kv_pool, gather) if disk_bytes else b""
    form = SegmentFormat(identity=identity, page_bytes=kv_pool.page_bytes)
    step_bytes = -(-placement.limits.max_num_batched_tokens // PAGE_SIZE) * page_bytes
    if placement.gpu is not None and not config.kv_offloading_size:  # A GPU's step can fill the default buffer.
        affordable = int(min(gather(config.slot.memory_bytes or available_memory())) * _MAX_BUFFER_SHARE)
        host_bytes = max(host_bytes, min(_BUFFER_STEPS * step_bytes, affordable * config.num_ranks))
    least_bytes = _MIN_ENTRIES * sum(gather(form.file_bytes(entry_pages)))
    share = ", divided by --max-loaded-models," if (config.max_loaded_models or 1) > 1 else ""
    _check_size(f"--kv-offloading-size{share}", host_bytes, least_bytes, page_bytes)
    disk = None
    if (folder := config.kv_offloading_dir) is not None:
        if config.kv_offloading_disk_size is None:
            disk_bytes = min(disk_bytes, MAX_TIER_PAGES * page_bytes)
        _check_size("--kv-offloading-disk-size", disk_bytes, least_bytes, page_bytes)
        if host_bytes < 2 * step_bytes and not plan.shard.rank:
            logger.warning(
                "Parts of long prompts will not reach --kv-offloading-dir, because one step fills over half of the "
                "host tier; raise --kv-offloading-size to %s",
                gibibytes(_BUFFER_STEPS * step_bytes * (config.max_loaded_models or 1)),
            )
        disk = DiskTier(folder, form, max_bytes=disk_bytes, max_entry_pages=entry_pages)
    host = _allocate(kv_pool, host_bytes * kv_pool.page_bytes // page_bytes, placement, driver)
    copier = RankCopier(host, disk)
    try:
        copier.open_disk(OPEN_SECONDS)
    except TimeoutError:
        logger.warning("--kv-offloading-dir has not been read after %d s; starting without waiting", OPEN_SECONDS)
    except OSError as error:
        copier.close()
        raise StartupError(f"--kv-offloading-dir {folder} cannot be used: {error.strerror}") from error
    if plan.shard.rank:
        copier.on_disk_change = lambda: copier.take_disk_changes().clear()  # Only rank 0's are reported.
    sizes = TierSizes(
        host=min(gather(host.num_slots)),
        disk=disk_bytes // page_bytes,
        page_bytes=page_bytes,
        is_host_a_buffer=not config.kv_offloading_size,
    )
    return RankTiers(copier, sizes)


def with_tiers(engine: Engine, kv_pool: KVPool, tiers: RankTiers | None, group: Group | None) -> Engine:
    """Return a new engine like this unused one, whose cache has the tiers."""
    if tiers is None:
        return engine
    limits, layout, sizes, runner = engine.scheduler.config, kv_pool.layout, tiers.sizes, engine.runner
    cache = TieredCache(kv_pool.num_pages, PAGE_SIZE)
    if layout.shape.is_hybrid:
        cache = TieredHybridCache(
            kv_pool.num_pages, PAGE_SIZE, layout.shape, pages_ahead=pages_ahead(limits), max_pending=layout.max_pending
        )
    copier: Copier = tiers.copier
    if group is not None:
        runner = copier = GroupCopier(runner, copier, group)
    cache.attach(sizes, copier, time.monotonic, limits.max_num_seqs)
    tiers.copier.on_disk_change = lambda: cache.wake()  # The service replaces `wake` later.
    scheduler = Scheduler(limits, cache)
    scheduler.totals.tiers = cache.store.totals
    host, disk = (pages // layout.shape.width * PAGE_SIZE for pages in (sizes.host, sizes.disk))
    logger.info("KV offloading: room for %d tokens in host memory, and %d on disk", host, disk)
    if sizes.host <= kv_pool.num_pages and not sizes.disk:
        logger.warning(
            "--kv-offloading-size also holds what the KV cache does, so it adds little unless it is above %s",
            gibibytes(kv_pool.num_pages * sizes.page_bytes),
        )
    return Engine(scheduler, runner)


def _host_bytes(config: EngineConfig) -> int:
    """A draft model has no tiers, and the models that are awake together divide the size that the flag gives."""
    num_sharing = config.max_loaded_models if config.kv_offloading_size else 1
    return 0 if config.is_draft else config.host_tier_bytes // (num_sharing or 1)


def _check_size(name: str, num_bytes: int, least_bytes: int, page_bytes: int) -> None:
    if num_bytes < least_bytes:
        raise StartupError(f"{name} must be at least {-(-least_bytes * 1000 // 2**30) / 1000:g} for this model")
    if num_bytes // page_bytes > MAX_TIER_PAGES:
        most = MAX_TIER_PAGES * page_bytes * 1000 // 2**30 / 1000
        raise StartupError(f"{name} may be at most {most:g} for this model, which is {MAX_TIER_PAGES:,} pages")


def _allocate(kv_pool: KVPool, num_bytes: int, placement: Placement, driver: Driver) -> HostMemory:
    try:
        if (gpu := placement.gpu) is None:
            return CpuHostMemory(kv_pool, num_bytes)
        return GpuHostMemory(kv_pool, num_bytes, gpu, driver.open_copy_stream(gpu.device))
    except (MemoryError, RuntimeError) as error:
        raise StartupError(f"--kv-offloading-size: cannot allocate {gibibytes(num_bytes)}: {error}") from error


def _identity(config: EngineConfig, plan: ModelPlan, placement: Placement, kv_pool: KVPool, gather: Gather) -> bytes:
    """All that decides a page's bytes, but for its key. The code counts, since a new kernel may round differently."""
    folders = [Path(package.__path__[0]) for package in (trunkline_kernels, models, runtime)]
    sources = {str(path.relative_to(top.parent)): path.read_bytes() for top in folders for path in top.rglob("*.py")}
    files = plan.source.weight_files(plan.model.unused_prefixes)[plan.shard.rank :: config.num_ranks]
    described = [
        FORMAT_VERSION,
        kv_pool.layout_digest,
        gather(weight_digests(files, config.cache_dir, placement.threads)),
        plan.source.config.values,
        plan.is_long_context,
        placement.gpu.card.name if placement.gpu else "cpu",
        str(torch.__version__),
        importlib.metadata.version("numba"),
        files_digest(sources),
    ]
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).digest()[:16]
