"""`trunkline bench gpu-step`: the host's share of a GPU's step, with a driver that does nothing.

Everything above the driver is real: the scheduler, the runner, and the Python that launches each kernel. A forward pass
is one graph replay whatever the model's size, so the model is tiny. torch's own operations run on the CPU, and count.
"""

import gc
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from trunkline_kernels.driver import Argument, Binary, Card, Grid, Launch, Memory
from trunkline_loadtest.bench.synthetic.random_models import DTYPE, Server, load_random
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.figures import Figure
from trunkline_worker.core.bad_words import BadWords
from trunkline_worker.core.step import Sampling
from trunkline_worker.startup.device.placement import GPU_LIMITS

COSTLY_SAMPLING = Sampling(
    temperature=0.8,
    top_p=0.9,
    repetition_penalty=1.1,
    frequency_penalty=0.5,
    presence_penalty=0.5,
    logit_bias=tuple((token, 1.0) for token in range(10)),
    banned=BadWords.of([[1, 2], [3, 4, 5]]),
)
_MODEL = {
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 32768,
}
_PROMPT_TOKENS, _MAX_TOKENS, _ROUNDS = 512, 4096, 5


class _IdleGpu:
    """Runs no kernel. Every result is zero, which is a valid token."""

    device = torch.device("cpu")
    card = Card(name="Idle", architecture=90, num_multiprocessors=132, shared_bytes=228 * 1024)

    def __init__(self) -> None:
        self._pinned: set[int] = set()

    def driver_version(self) -> int:
        return 0

    def load(self, binary: Binary) -> Launch:
        def sample(grid: Grid, threads: int, arguments: Sequence[Argument]) -> None:
            if isinstance(tokens := arguments[-1], Tensor):
                tokens.zero_()

        return sample if binary.entry == "sample" else lambda *_: None

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def addresses(self, tensors: Sequence[Tensor | None]) -> Tensor:
        return torch.zeros(len(tensors), dtype=torch.int64)

    def pinned(self, num_bytes: int) -> Tensor:
        memory = torch.empty(num_bytes, dtype=torch.uint8)
        self._pinned.add(memory.data_ptr())
        return memory

    def copy(self, source: Tensor, target: Tensor) -> None:
        if target.untyped_storage().data_ptr() in self._pinned:
            target.zero_()
        else:
            target.copy_(source)  # torch's own operations do run, and need real indices.

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def memory(self) -> Memory:
        return Memory(total=2**36, free=2**36, held=0, peak=0)


def _milliseconds(server: Server, sampling: Sampling, *, is_mixed: bool, num_steps: int) -> list[float]:
    """The mean CPU time of a step in each round. In a mixed step, one request leaves and a new one is prefilled."""
    scheduler, rounds = server.engine.scheduler, []
    running = server.prefill(GPU_LIMITS.max_num_seqs, _PROMPT_TOKENS, _MAX_TOKENS, sampling)
    gc.collect()
    gc.freeze()  # A worker does the same.
    for _ in range(_ROUNDS):
        prompts = [server.prompt(_PROMPT_TOKENS) for _ in range(num_steps)]
        began = time.thread_time()
        for prompt in prompts:
            if is_mixed:
                scheduler.cancel(running.pop(0).id)
                running.append(server.add(prompt, _MAX_TOKENS, sampling))
            server.engine.step()
        rounds.append(1000 * (time.thread_time() - began) / num_steps)
    gc.unfreeze()
    for sequence in running:
        scheduler.cancel(sequence.id)
    server.finish()
    return rounds


def measure_gpu_step(cache_dir: Path, num_steps: int = 64) -> list[Figure]:
    try:
        from trunkline_kernels.cuda.backend import CudaKernels
    except ImportError as error:
        raise BenchError(f"this needs the `cuda` extra, but no GPU ({error})") from error
    torch.set_num_threads(1)
    kernels = CudaKernels(gpu := _IdleGpu(), DTYPE, cache_dir / "kernels")
    model, tokens = load_random(_MODEL, kernels), 2 * GPU_LIMITS.max_num_seqs * _PROMPT_TOKENS
    server = Server(gpu, model, GPU_LIMITS, kv_cache_tokens=tokens, step_kernels=kernels.step_kernels())
    return [
        Figure.measured(
            f"{kind}, {settings}",
            f"ms of host time a step at batch {GPU_LIMITS.max_num_seqs}",
            _milliseconds(server, sampling, is_mixed=kind == "mixed", num_steps=num_steps),
        )
        for kind in ("decode", "mixed")
        for settings, sampling in (("greedy", Sampling()), ("penalties, biases and bad words", COSTLY_SAMPLING))
    ]
