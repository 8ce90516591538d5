"""Runs an encoder on a GPU. Small passes replay CUDA graphs, and larger ones outlast their launches anyway.

It uses the default stream. Its graphs share cuBLAS's workspace with a language model's, so they must not overlap.
"""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trunkline_kernels.encoder.operations import EncoderKernels
from trunkline_worker.models.encoder.network import Buffers, Encoder
from trunkline_worker.models.encoder.positions import Text, pack_inputs
from trunkline_worker.oneshot.backend import Tensors
from trunkline_worker.oneshot.encoder.passes import FinishTexts, PackedEncoder, count_tokens, split_passes

GRAPH_TOKENS = (32, 64, 128, 192, 256, 384, 512, 768, 1024)
_PASS_TOKENS = 16384


class GpuEncoder(PackedEncoder):
    def __init__(self, encoder: Encoder, kernels: EncoderKernels) -> None:
        self._encoder = encoder
        self._kernels = kernels
        self._buffers = Buffers(encoder.config, kernels, max(_PASS_TOKENS, encoder.config.num_positions))
        self._lock = threading.Lock()
        # All are captured now, because a capture fails if another thread uses the GPU meanwhile.
        self._graphs = {}
        for rows in reversed(GRAPH_TOKENS):
            self._upload([([0], [0])], uses_type_ids=False, rows=rows)
            self._graphs[rows] = kernels.record(partial(encoder.forward, kernels, self._buffers, rows))

    def run(self, texts: Sequence[Text], uses_type_ids: bool, finish: FinishTexts) -> list[Tensors]:
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index][0]))
        outputs: list[Tensors] = []
        with self._lock, torch.inference_mode():
            for each in split_passes((texts[index] for index in order), _PASS_TOKENS):
                outputs += self._finish(each, self._forward(each, uses_type_ids), finish)
        return [outputs[place] for place in np.argsort(order).tolist()]

    def _upload(self, texts: Sequence[Text], uses_type_ids: bool, rows: int) -> None:
        pack_inputs(texts, self._encoder.config, uses_type_ids, inputs := np.empty((4, rows), np.int32))
        self._buffers.inputs_of(rows).copy_(torch.from_numpy(inputs))

    def _forward(self, texts: Sequence[Text], uses_type_ids: bool) -> Tensor:
        count = count_tokens(texts)
        rows = min((each for each in self._graphs if each >= count), default=count)
        self._upload(texts, uses_type_ids, rows)
        if rows in self._graphs:
            self._graphs[rows]()
        else:
            self._encoder.forward(self._kernels, self._buffers, rows)
        return self._buffers.states_of(count)

    def _finish(self, texts: Sequence[Text], states: Tensor, finish: FinishTexts) -> list[Tensors]:
        """Pooling takes padded states. The longest texts come first, and each group pads to at most a pass's size."""
        outputs: list[Tensors] = []
        while texts:
            size = max(1, _PASS_TOKENS // len(texts[0][0]))
            group, texts = texts[:size], texts[size:]
            outputs += finish(group, self._encoder.output(self._kernels, states, [len(text[0]) for text in group]))
            states = states[count_tokens(group) :]
        return outputs
