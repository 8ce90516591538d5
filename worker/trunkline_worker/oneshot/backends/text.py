"""The backend of embedding models, rerankers and text classifiers: tokenize, and run an encoder."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trunkline_worker.oneshot.backend import TOKEN_COUNT, Tensors
from trunkline_worker.oneshot.backends.tokenizing import TextConfig, TextTokenizer
from trunkline_worker.oneshot.device import DeviceContext
from trunkline_worker.oneshot.encoder.passes import PackedEncoder
from trunkline_worker.oneshot.queue import Item

SAMPLE_TOKENS = 32

# Computes a model's first output from a padded batch's input_ids, token_type_ids and attention_mask.
Network = Callable[[dict[str, Tensor]], Tensor]
# Turns that output, and the batch that it came from, into the named outputs.
Finish = Callable[[Tensor, dict[str, Tensor]], Tensors]


class TextBackend:
    """Each text, or pair of texts, is one item, so a request's texts may run in different batches."""

    def __init__(
        self,
        config: TextConfig,
        network: Network | PackedEncoder,
        finish: Finish,
        context: DeviceContext,
        uses_type_ids: bool = True,
    ) -> None:
        self.is_packed = isinstance(network, PackedEncoder)
        self._config = config
        self._network = network
        self._finish = finish
        self._uses_type_ids = uses_type_ids
        self._context = context
        self._tokenizer = TextTokenizer(config)

    def prepare(self, inputs: Tensors, truncate: bool) -> Iterator[Item]:
        columns = [list(inputs[name].flat) for name in self._config.input_names]
        for ids, type_ids in self._tokenizer.encode(columns, truncate):
            # Arrays take an eighth of the memory of lists while the item waits.
            yield Item(payload=(np.array(ids, np.int32), np.array(type_ids, np.uint8)), length=len(ids))

    def run(self, payloads: Sequence[Any]) -> list[Tensors]:
        network = self._network
        if isinstance(network, PackedEncoder):
            return network.run(payloads, self._uses_type_ids, self._finish_packed)
        with self._context.own_stream():
            batch = self._pad(payloads)
            return self._outputs(payloads, network(batch), batch)

    def _finish_packed(self, payloads: Sequence[Any], output_for: Callable[[Tensor], Tensor]) -> list[Tensors]:
        batch = self._pad(payloads)
        return self._outputs(payloads, output_for(batch["attention_mask"]), batch)

    def _outputs(self, payloads: Sequence[Any], output: Tensor, batch: dict[str, Tensor]) -> list[Tensors]:
        lengths = np.array([[len(payload[0])] for payload in payloads], np.int32)
        return split_rows(self._finish(output, batch) | {TOKEN_COUNT: lengths})

    def _pad(self, payloads: Sequence[Any]) -> dict[str, Tensor]:
        batch = np.zeros((3, len(payloads), max(len(payload[0]) for payload in payloads)), np.int64)
        input_ids, token_type_ids, attention_mask = batch  # Views of one array, which needs one copy to the device.
        input_ids.fill(self._config.pad_id)
        for row, (ids, types, *_) in enumerate(payloads):
            input_ids[row, : len(ids)] = ids
            token_type_ids[row, : len(ids)] = types if self._uses_type_ids else 0
            attention_mask[row, : len(ids)] = 1
        names = "input_ids", "token_type_ids", "attention_mask"
        return dict(zip(names, torch.from_numpy(batch).to(self._context.device).unbind(), strict=True))

    def sample(self) -> Item:
        length = min(SAMPLE_TOKENS, self._config.max_length)
        ids = (self._tokenizer.sample_ids * length)[:length]
        return Item(payload=(ids, [0] * length), length=length)


def split_rows(outputs: Tensors) -> list[Tensors]:
    """Split a batch's outputs into one set per row. Raises if any value is NaN or infinite."""
    if not all(array.dtype == object or np.isfinite(array).all() for array in outputs.values()):
        raise FloatingPointError("its output has NaN or infinite values")
    return [
        {name: array[row : row + 1] for name, array in outputs.items()}
        for row in range(len(next(iter(outputs.values()))))
    ]
