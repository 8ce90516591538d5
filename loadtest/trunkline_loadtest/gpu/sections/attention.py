"""Times our attention against torch's flash attention and the memory bandwidth, and compares their outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from trunkline_kernels.cases.common import Setup, make_batch
from trunkline_kernels.cuda.backend import CudaKernels
from trunkline_kernels.operands import PAGE_SIZE, ForwardBatch, KVLayer
from trunkline_kernels.reference.backend import TorchKernels
from trunkline_loadtest.gpu.plan import (
    Check,
    Finding,
    Plan,
    Sizes,
    against_target,
    graph_seconds,
    measure_bandwidth,
    measured,
    seconds_each,
    verdict,
)

_DTYPE = torch.bfloat16
_DECODE_TARGET, _PREFILL_TARGET = 0.85, 0.6
_TOLERANCE = 0.03  # As a fraction of the largest output.

Lengths = Sequence[tuple[int, int]]  # Each sequence's tokens in the batch, and its context with them.


class Scene:
    """Random queries over shuffled pages. All sequences share their first `shared` tokens."""

    def __init__(
        self, kernels: CudaKernels, sizes: Sizes, lengths: Lengths, shared: int = 0, kv_dtype: torch.dtype = _DTYPE
    ) -> None:
        self._kernels, self._spec = kernels, sizes.attention_spec()
        num_shared, counts = shared // PAGE_SIZE, [(length - shared) // PAGE_SIZE for _, length in lengths]
        prefix, *own = torch.split(torch.randperm(num_shared + sum(counts)).int(), [num_shared, *counts])
        table = torch.nn.utils.rnn.pad_sequence([torch.cat([prefix, pages]) for pages in own], batch_first=True)
        step = [(row, length - size, length) for row, (size, length) in enumerate(lengths)]
        self.batch: ForwardBatch = make_batch(Setup(kernels, _DTYPE), step, table.to(kernels.device))
        self.cache: KVLayer = kernels.kv_layer(num_shared + sum(counts), sizes.num_kv_heads, sizes.head_dim, kv_dtype)
        for pages in (self.cache.keys, self.cache.values):
            pages.copy_(torch.randn(pages.shape, dtype=_DTYPE, device=kernels.device))
        if self.cache.scales is not None:
            self.cache.scales.fill_(1)
        self.qkv = torch.randn(len(self.batch.rows), self._spec.qkv_size, dtype=_DTYPE, device=kernels.device)
        self._out = self.qkv.new_empty(len(self.qkv), self._spec.output_size)

    def attend(self) -> Tensor:
        """Each call acts as another layer of one pass, so that the calls share their plan as a model's do."""
        self._kernels.attend(self.qkv, replace(self._spec), self.batch, self.cache, self._out)
        return self._out

    def error(self) -> float:
        """As a fraction of the reference's largest output."""
        expected = torch.empty_like(self._out)
        TorchKernels(self._kernels.device, _DTYPE).attend(self.qkv, self._spec, self.batch, self.cache, expected)
        return float((self.attend() - expected).abs().max() / expected.abs().max())

    def flash(self) -> Callable[[], Tensor]:
        """torch's kernel on contiguous copies. The sequences must be alike: all decoding, or all whole prompts."""
        table, spec = self.batch.page_table, self._spec
        keys, values = (
            pages[table].flatten(1, 2).transpose(1, 2).contiguous() for pages in (self.cache.keys, self.cache.values)
        )
        queries = self.qkv[:, : spec.query_size].view(len(table), -1, spec.num_heads, spec.head_dim).transpose(1, 2)

        def run() -> Tensor:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return scaled_dot_product_attention(
                    queries, keys, values, is_causal=queries.shape[2] > 1, enable_gqa=True
                )

        return run


def checks(plan: Plan) -> Iterator[Check]:
    sizes, gpu = plan.sizes, plan.driver.open(0)
    kernels = CudaKernels(gpu, _DTYPE, plan.cache_dir)
    bandwidth = measure_bandwidth(gpu, sizes)

    def timed(lengths: Lengths, shared: int, target: float | None, name: str) -> Finding:
        scene = Scene(kernels, sizes, lengths, shared)
        if not (error := scene.error()) <= _TOLERANCE:
            return verdict(name, False, f"it differs from torch's by {error:.3g} of the largest output")
        seconds = graph_seconds(gpu, kernels, scene.attend, sizes.repeats)
        share = (scene.cache.keys.nbytes + scene.cache.values.nbytes) / seconds / bandwidth
        if target is None:
            summary = f"{seconds * 1e6:.0f} us; reading each page once would be {share:.0%} of the bandwidth"
            return measured(name, summary, seconds=seconds, share=share, error=error)
        torch_seconds = seconds_each(gpu, scene.flash(), sizes.repeats)
        times = f"({seconds * 1e6:.0f} us; torch's flash kernel {torch_seconds * 1e6:.0f} us)"
        values = {"seconds": seconds, "torch_seconds": torch_seconds, "error": error}
        if lengths[0][0] > 1:
            return against_target(name, torch_seconds / seconds, target, f"torch's speed {times}", **values)
        return against_target(name, share, target, f"the bandwidth {times}", **values)

    batch, context, tokens = sizes.decode_batch, sizes.decode_context, sizes.prefill_tokens
    long, short, full = sizes.long_context, sizes.short_chunk, sizes.full_batch
    yield "bandwidth", lambda name: measured(name, f"{bandwidth / 1e9:.0f} GB/s", bytes_per_second=bandwidth)
    yield f"decode, batch {batch}, context {context}", partial(timed, [(1, context)] * batch, 0, _DECODE_TARGET)
    yield f"prefill, {tokens} tokens", partial(timed, [(tokens, tokens)], 0, _PREFILL_TARGET)
    yield f"{short} tokens at the end of {long}", partial(timed, [(short, long)], 0, None)
    yield f"4 draft tokens at the end of {long}", partial(timed, [(5, long)], 0, None)
    lengths = [(1, 2 * PAGE_SIZE)] * (full - 1) + [(1, long)]
    yield f"one context of {long} in a batch of {full}", partial(timed, lengths, 0, None)
    lengths = [(1, context + PAGE_SIZE)] * batch
    yield f"a batch of {batch} that shares {context} tokens", partial(timed, lengths, context, None)
