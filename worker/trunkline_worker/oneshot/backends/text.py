"""Runs an encoder on tokenized texts, for embedding models, rerankers and classifiers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trunkline_worker.oneshot.backend import TOKEN_COUNT, Tensors
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.encoder.passes import PackedEncoder

# Computes a model's first output from a padded batch's input_ids, token_type_ids and attention_mask.
Network = Callable[[dict[str, Tensor]], Tensor]
# Turns that output, and the payloads that it came from, into the named outputs.
Finish = Callable[[Tensor, Sequence[Any]], Tensors]


class TextBackend:
    """Each payload starts with a text's token ids and token type ids."""

    def __init__(
        self,
        pad_id: int,
        network: Network | PackedEncoder,
        finish: Finish,
        context: DeviceContext,
        uses_type_ids: bool = True,
    ) -> None:
        self.is_packed = isinstance(network, PackedEncoder)
        self._pad_id = pad_id
        self._network = network
        self._finish = finish
        self._uses_type_ids = uses_type_ids
        self._context = context

    def run(self, payloads: Sequence[Any]) -> list[Tensors]:
        network = self._network
        if isinstance(network, PackedEncoder):
            return network.run(payloads, self._uses_type_ids, self._outputs)
        with self._context.own_stream():
            batch = self._pad(payloads)
            return self._outputs(payloads, network(batch))

    def _outputs(self, payloads: Sequence[Any], output: Tensor) -> list[Tensors]:
        lengths = np.array([[len(payload[0])] for payload in payloads], np.int32)
        return split_rows(self._finish(output, payloads) | {TOKEN_COUNT: lengths})

    def _pad(self, payloads: Sequence[Any]) -> dict[str, Tensor]:
        batch = np.zeros((3, len(payloads), max(len(payload[0]) for payload in payloads)), np.int64)
        input_ids, token_type_ids, attention_mask = batch  # Views of one array, which needs one copy to the device.
        input_ids.fill(self._pad_id)
        for row, (ids, types, *_) in enumerate(payloads):
            input_ids[row, : len(ids)] = ids
            token_type_ids[row, : len(ids)] = types if self._uses_type_ids else 0
            attention_mask[row, : len(ids)] = 1
        names = "input_ids", "token_type_ids", "attention_mask"
        return dict(zip(names, torch.from_numpy(batch).to(self._context.device).unbind(), strict=True))


def split_rows(outputs: Tensors) -> list[Tensors]:
    """Split a batch's outputs into one set per row. Raises if any value is NaN or infinite.

    The rows are copies, because torch's small aligned blocks would split the heap's large free ones for as long as
    their request lasts, and each batch would then need new memory.
    """
    if not all(array.dtype == object or np.isfinite(array).all() for array in outputs.values()):
        raise FloatingPointError("its output has NaN or infinite values")
    return [
        {name: array[row : row + 1].copy() for name, array in outputs.items()}
        for row in range(len(next(iter(outputs.values()))))
    ]
