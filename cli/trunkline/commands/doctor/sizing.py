"""`doctor --model --all`: the memory that a model needs and the speed that a GPU allows, from config.json alone."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from trunkline_kernels.operands import PAGE_SIZE
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.tables import align
from trunkline_worker.config import StartupError
from trunkline_worker.models.cache_layout import plan_layout
from trunkline_worker.models.config import ModelConfig
from trunkline_worker.models.costs import model_costs
from trunkline_worker.models.families.registry import parse_config
from trunkline_worker.models.partition import check_shard, tensor_sizes
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.shard import Shard
from trunkline_worker.models.towers.memory import MIN_KV_SHARE, TowerMemory, estimate_tower
from trunkline_worker.models.weights.precision import Precision
from trunkline_worker.models.weights.quantized_config import parse_scheme
from trunkline_worker.startup.cache.kv_size import default_rows
from trunkline_worker.startup.device.placement import GPU_LIMITS
from trunkline_worker.telemetry.gpu_specs import GpuSpec

FORMAT_VERSION = 1
_DEGREES = ((1, 1), (2, 1), (4, 1), (8, 1), (8, 2))  # Tensor and pipeline parallel sizes.
_PIPELINES = ((1, 2), (1, 4))  # For a model whose heads few tensor-parallel sizes divide.
_USUAL_CONTEXT = 4096
_LOGITS_COPIES = 5  # The costliest sampling holds this many float32 copies of the logits.


@dataclass(frozen=True, kw_only=True)
class Size:
    gpu: str
    weights: str
    kv_cache_dtype: str
    tensor_parallel_size: int
    pipeline_parallel_size: int
    weight_bytes_a_card: int
    vision_tower_bytes: int = 0  # On the first card, with its work space and its cache.
    kv_bytes_a_token_a_card: int
    kv_cache_tokens: int
    concurrent_requests: int
    one_stream_tokens_per_second: float | None
    full_batch_tokens_per_second: float | None

    @property
    def num_devices(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size


@dataclass(frozen=True)
class Sizing:
    model: str
    context: int
    sizes: list[Size]


def size_model(
    model: str,
    config: Settings,
    cards: list[GpuSpec],
    context: int | None,
    memory_share: float,
    folder: Path | None = None,
) -> Sizing:
    """Size the model on each GPU, for each usual way to split and to quantize it."""
    shape, scheme = parse_config(config).for_context(context), parse_scheme(config, folder)
    if (context := context or min(_USUAL_CONTEXT, shape.max_positions)) > shape.max_positions:
        raise BenchError(f"--context {context} is more than the model's {shape.max_positions} positions")
    names = (scheme.method,) if scheme else ("", "fp8", "int4")
    choices = [(Precision(torch.bfloat16, name, scheme), torch.bfloat16) for name in names]
    choices += [(precision, torch.int8) for precision, _ in choices if precision.quantization]
    splits, tower = splits_of(shape), estimate_tower(config, shape)
    sizes = [
        size_of(shape, card, precision, kv_dtype, split, context, memory_share, tower)
        for card in cards
        for split in splits
        for precision, kv_dtype in choices
    ]
    return Sizing(model, context, sizes)


def splits_of(shape: ModelConfig) -> list[Shard]:
    """The usual tensor- and pipeline-parallel sizes that a worker would accept for this model."""
    possible = tensor_sizes(shape)
    degrees = [degree for degree in _DEGREES if degree[0] in possible]
    degrees += _PIPELINES if len(degrees) < len(_DEGREES) - 2 else ()
    splits = []
    for width, depth in degrees:
        with contextlib.suppress(StartupError):
            check_shard(shape, split := Shard(tensor_size=width, num_stages=depth))
            splits.append(split)
    return splits


def size_of(
    shape: ModelConfig,
    card: GpuSpec,
    precision: Precision,
    kv_dtype: torch.dtype,
    degree: Shard,
    context: int,
    memory_share: float,
    tower: TowerMemory | None = None,
) -> Size:
    """The fullest pipeline stage sets each figure for memory."""
    kernels, width = TorchKernels(torch.device("cpu"), precision.dtype), degree.tensor_size
    logits_bytes = _LOGITS_COPIES * 4 * GPU_LIMITS.max_num_seqs * shape.vocab_size
    weights, token_bytes, capacities, counts = [], [], [], []
    tower_bytes = 0
    for stage in range(degree.num_stages):
        shard = replace(degree, rank=stage * width, table_ratio=precision.table_ratio)
        costs, layout = model_costs(shape, shard), plan_layout(shape, shard, kernels, kv_dtype, context=context)
        activations = GPU_LIMITS.max_num_batched_tokens * sum(costs.scratch_widths.values()) * precision.dtype.itemsize
        weights.append(costs.weight_bytes(precision))
        token_bytes.append(layout.page_bytes * layout.shape.width // PAGE_SIZE)
        spare = card.gibibytes * 2**30 * memory_share - weights[-1] - activations - logits_bytes
        rows = default_rows(GPU_LIMITS.max_num_seqs, layout.row_bytes, spare)
        spare = max(0, spare - (1 + rows) * layout.row_bytes)
        if tower and not stage:
            tower_bytes = _tower_bytes(tower, card, spare)
            spare -= tower_bytes
        capacities.append(int(spare // token_bytes[-1]))
        count = int(spare // (layout.shape.pages_for(context / PAGE_SIZE) * layout.page_bytes))
        counts.append(min(count, rows) if layout.row_bytes else count)
    requests, whole = min(counts), model_costs(shape)
    flops = whole.token_flops + whole.sample_flops + whole.attention_flops(context / 2)

    def speed(streams: int) -> float | None:
        """With contexts half full. A pipeline has a batch in each stage, and each token passes through them all."""
        batch = -(-streams // degree.num_stages)
        weights_read = whole.step_bytes(precision) + whole.idle_experts(precision).bytes_read(batch)
        read = weights_read / width + batch * context / 2 * sum(token_bytes) * whole.kv_share_read(context / 2)
        read += 2 * batch * whole.state_bytes / width
        seconds = max(read / card.bytes_per_second, batch * flops / width / card.flops_per_second)
        return streams / seconds if requests else None

    return Size(
        gpu=card.name,
        weights=precision.quantization or "16-bit",
        kv_cache_dtype="8-bit" if kv_dtype is torch.int8 else "16-bit",
        tensor_parallel_size=width,
        pipeline_parallel_size=degree.num_stages,
        weight_bytes_a_card=max(weights),
        vision_tower_bytes=tower_bytes,
        kv_bytes_a_token_a_card=max(token_bytes),
        kv_cache_tokens=min(capacities),
        concurrent_requests=requests,
        one_stream_tokens_per_second=speed(1),
        full_batch_tokens_per_second=speed(max(1, min(requests, GPU_LIMITS.max_num_seqs))),
    )


def _tower_bytes(tower: TowerMemory, card: GpuSpec, spare: float) -> int:
    """As a worker chooses by default. It is 0 if the worker would serve only text."""
    device, activations = ("cpu", torch.float32) if card.name == "CPU" else ("cuda", torch.bfloat16)
    sizes = (each.num_bytes(torch.device(device), torch.bfloat16, activations) for each in tower.choices())
    return next((each for each in sizes if spare - each >= MIN_KV_SHARE * spare), 0)


def to_json(sizing: Sizing, advice: Mapping[str, object]) -> str:
    return json.dumps({"format": "trunkline.sizing", "version": FORMAT_VERSION, **asdict(sizing), **advice}, indent=2)


def to_table(sizing: Sizing) -> str:
    rows = [
        (
            "GPU",
            "TP x PP",
            "weights",
            "KV",
            "weights GiB/GPU",
            "KV KiB/token",
            "KV tokens",
            "requests",
            "one stream",
            "full batch",
        )
    ]
    for size in sizing.sizes:
        speeds = size.one_stream_tokens_per_second, size.full_batch_tokens_per_second
        one, every = ("-" if speed is None else f"{speed:,.0f}" for speed in speeds)
        degree = f"{size.tensor_parallel_size} x {size.pipeline_parallel_size}"
        memory = f"{size.weight_bytes_a_card / 2**30:.2f}", f"{size.kv_bytes_a_token_a_card / 2**10:.1f}"
        room = (
            f"{size.kv_cache_tokens:,}",
            f"{size.concurrent_requests:,}" if size.concurrent_requests else "does not fit",
        )
        rows.append((size.gpu, degree, size.weights, size.kv_cache_dtype, *memory, *room, one, every))
    notes = (
        f"{sizing.model}, with requests of {sizing.context:,} tokens. int8 weights are about the size of fp8.\n"
        f"The last two columns are output tokens/s, for 1 and for up to {GPU_LIMITS.max_num_seqs} requests. They are\n"
        "upper bounds from the data sheet, with no time for prefill or for communication between GPUs."
    )
    return "\n".join([notes, "", *align(rows)])
