"""Runs an encoder on the CPU.

A large batch is cut into small passes, and each thread takes whole passes. A pass's activations then stay in one
core's cache, and no thread waits for one that has lost its core to the router. A small batch is one pass on all
threads, for the lowest latency. Both ways give the same bits.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline_kernels.encoder.operations import EncoderKernels
from trunkline_worker.models.encoder.network import Buffers, Encoder
from trunkline_worker.models.encoder.positions import Text, pack_inputs
from trunkline_worker.oneshot.backend import Tensors
from trunkline_worker.oneshot.encoder.passes import FinishTexts, PackedEncoder, count_tokens, split_passes

_PASS_TOKENS = 128  # For one thread. Fewer would read the weights more often, and more would overflow its cache.
_MIN_PASS_TOKENS = 32
_MAX_PASS_TOKENS = 512  # A batch with a longer text runs on all threads, which bounds each thread's memory.
_MAX_RECORDINGS = 128


class _Lane:
    """Kernels, with their own buffers and recordings. It runs one pass at a time."""

    def __init__(self, encoder: Encoder, kernels: EncoderKernels, capacity: int) -> None:
        self._encoder = encoder
        self._kernels = kernels
        buffers = Buffers(encoder.config, kernels, capacity)

        @lru_cache(_MAX_RECORDINGS)
        def recording(count: int) -> tuple[NDArray[np.int32], Callable[[], None], Tensor]:
            replay = kernels.record(partial(encoder.forward, kernels, buffers, count))
            return buffers.inputs_of(count).numpy(), replay, buffers.states_of(count)

        self._recording = recording

    def run(self, texts: Sequence[Text], uses_type_ids: bool, finish: FinishTexts) -> list[Tensors]:
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)  # Its idle threads would spin against the kernels' own.
        encoder, lengths = self._encoder, [len(text[0]) for text in texts]
        inputs, replay, states = self._recording(sum(lengths))
        pack_inputs(texts, encoder.config, uses_type_ids, inputs)
        replay()
        with torch.inference_mode():
            if not encoder.has_head:
                return finish(texts, encoder.output(self._kernels, states, lengths))
            # torch's activations round differently in batches of different shapes, so a head takes each text alone.
            parts = zip(texts, states.split_with_sizes(lengths), strict=True)
            return [finish([text], encoder.output(self._kernels, own, [len(own)]))[0] for text, own in parts]


class CpuEncoder(PackedEncoder):
    def __init__(self, encoder: Encoder, make_kernels: Callable[[int], EncoderKernels], num_threads: int) -> None:
        """`make_kernels` takes a number of threads."""
        self._num_threads = num_threads
        capacity = max(_MAX_PASS_TOKENS, encoder.config.num_positions)
        self._shared, self._shared_lock = _Lane(encoder, make_kernels(num_threads), capacity), threading.Lock()
        self._own = own = threading.local()

        def set_up_thread() -> None:
            own.lane = _Lane(encoder, make_kernels(1), _MAX_PASS_TOKENS)

        self._threads = ThreadPoolExecutor(num_threads, "encoder", set_up_thread)

    def run(self, texts: Sequence[Text], uses_type_ids: bool, finish: FinishTexts) -> list[Tensors]:
        total, longest = count_tokens(texts), max(len(text[0]) for text in texts)
        share = total // self._num_threads
        if share < max(longest, _MIN_PASS_TOKENS) or longest > _MAX_PASS_TOKENS:
            with self._shared_lock:
                parts = [
                    self._shared.run(each, uses_type_ids, finish) for each in split_passes(texts, _MAX_PASS_TOKENS)
                ]
        else:
            num_rounds = -(-share // _PASS_TOKENS)  # Each thread gets about as many passes, of about the same size.
            passes = split_passes(texts, min(_PASS_TOKENS, share // num_rounds + total // len(texts) - 1))
            parts = list(self._threads.map(lambda each: self._own.lane.run(each, uses_type_ids, finish), passes))
        return [outputs for part in parts for outputs in part]
