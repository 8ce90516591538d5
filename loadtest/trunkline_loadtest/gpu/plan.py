"""The sizes that the GPU check runs at, its findings, and the timing helpers that its sections share."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from trunkline_kernels.driver import Driver, DriverError, Gpu
from trunkline_kernels.operands import AttentionSpec
from trunkline_kernels.operations import Kernels


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The defaults are the shape of Llama 3 8B, and the batch sizes that the speed targets are stated for."""

    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)
    head_dims: tuple[int, ...] = (64, 128, 256)
    rare_head_dims: tuple[int, ...] = (80, 512)  # Checked last, and only in the first type.
    num_layers: int = 32
    num_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    intermediate_size: int = 14336
    num_experts: int = 128  # These three are for timing a mixture of experts of the same hidden size.
    experts_per_token: int = 8
    expert_size: int = 1536
    vocab_size: int = 128256
    decode_batch: int = 64
    decode_context: int = 2048
    full_batch: int = 256
    long_context: int = 32768  # Also the models' context limit.
    short_chunk: int = 32
    product_rows: tuple[int, ...] = (1, 16, 128, 512)
    step_tokens: int = 2048
    recurrent_head_dim: int = 128
    prefill_tokens: int = 4096
    prompt_tokens: int = 128
    output_tokens: int = 128
    bandwidth_bytes: int = 2**31
    repeats: int = 50

    def config(self, model_type: str, **changes: object) -> dict[str, Any]:
        """A config.json of this shape."""
        return {
            "model_type": model_type,
            "vocab_size": self.vocab_size,
            "hidden_size": self.num_heads * self.head_dim,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.long_context,
            **changes,
        }

    def attention_spec(self) -> AttentionSpec:
        return AttentionSpec(
            num_heads=self.num_heads, num_kv_heads=self.num_kv_heads, head_dim=self.head_dim, scale=self.head_dim**-0.5
        )


@dataclass(frozen=True)
class Plan:
    driver: Driver
    sizes: Sizes
    cache_dir: Path
    environment: Mapping[str, str] = field(default_factory=dict)  # For the router and worker that it starts.
    worker_flags: tuple[str, ...] = ("--device=cuda",)


@dataclass(frozen=True, kw_only=True)
class Finding:
    name: str
    status: Literal["passed", "FAILED", "met", "missed", "measured", "skipped"]
    summary: str
    values: dict[str, Any] = field(default_factory=dict)


Check = tuple[str, Callable[[str], Finding]]  # A finding's name, and what makes the finding from it.


def measured(name: str, summary: str, **values: Any) -> Finding:
    return Finding(name=name, status="measured", summary=summary, values=values)


def verdict(name: str, passed: bool, summary: str, **values: Any) -> Finding:
    return Finding(name=name, status="passed" if passed else "FAILED", summary=summary, values=values)


def against_target(name: str, share: float, target: float, of_what: str, **values: Any) -> Finding:
    summary = f"{share:.1%} of {of_what}; the target is {target:.0%}"
    return Finding(
        name=name,
        status="met" if share >= target else "missed",
        summary=summary,
        values={"share": share, "target": target, **values},
    )


def attempt(name: str, check: Callable[[str], Finding]) -> Finding:
    """Run one check. If it raises, that becomes a failed finding, unless the process may be of no further use."""
    try:
        return check(name)
    except (RuntimeError, DriverError):
        raise  # After a kernel's fault every CUDA call raises these, and after a failed capture every capture does.
    except Exception as error:
        return verdict(name, False, f"{type(error).__name__}: {error}")


def seconds_each(gpu: Gpu, operation: Callable[[], object], repeats: int) -> float:
    """The best of two rounds, so that the first can warm up."""
    rounds = []
    for _ in range(2):
        gpu.mark()()
        start = time.perf_counter()
        for _ in range(repeats):
            operation()
        gpu.mark()()
        rounds.append((time.perf_counter() - start) / repeats)
    return min(rounds)


def graph_seconds(gpu: Gpu, kernels: Kernels, operation: Callable[[], object], repeats: int) -> float:
    """The time of an operation in a CUDA graph, as a step runs it. Launching it from Python can take longer."""

    def repeat() -> None:
        for _ in range(repeats):
            operation()

    return seconds_each(gpu, kernels.record(repeat), 1) / repeats


def measure_bandwidth(gpu: Gpu, sizes: Sizes) -> float:
    """Bytes a second: the better of a sum, which only reads, and a copy."""
    source, target = torch.zeros(2, sizes.bandwidth_bytes // 4, device=gpu.device)
    reading = seconds_each(gpu, source.sum, sizes.repeats)
    copying = seconds_each(gpu, lambda: target.copy_(source), sizes.repeats)
    return sizes.bandwidth_bytes / min(reading, copying / 2)
