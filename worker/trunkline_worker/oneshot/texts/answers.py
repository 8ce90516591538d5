"""Turns what a model computed for one text into the outputs that its request asked for."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline_protos.v1.inference_pb2 import TextOptions
from trunkline_worker.oneshot.backend import Tensors, strings

VALUES = "values"  # The name under which a network returns its raw output.

Values = NDArray[np.float32]
Activation = Callable[[Tensor], Tensor]


class Spans(NamedTuple):
    """Where a text's tokens are in it."""

    text: str
    first_token: int  # The special tokens come before this one.
    offsets: Sequence[tuple[int, int]]


class Row(NamedTuple):
    """One text, or pair, in the batcher's queue. Arrays take an eighth of the memory of lists while it waits."""

    ids: NDArray[np.int32]
    type_ids: NDArray[np.uint8]
    options: TextOptions
    prompt_length: int = 0  # Pooling leaves out this many of the first tokens.
    cache_namespace: str | None = None  # Rows share cached prefixes within one. None shares nothing.
    spans: Spans | None = None


Answer = Callable[[Values, Row], Tensors]  # The values have a batch dimension of 1, and so have the outputs.


@dataclass(frozen=True, kw_only=True)
class EmbeddingAnswer:
    normalizes: bool
    truncate_dim: int

    def __call__(self, values: Values, row: Row) -> Tensors:
        options = row.options
        if options.dimensions or options.use_activation:
            values = values[:, : options.dimensions or self.truncate_dim or None]
        if options.use_activation if options.HasField("use_activation") else self.normalizes:
            values = values / max(np.sqrt(np.square(values).sum()), np.float32(1e-12))
        # sentence-transformers applies a saved `truncate_dim` last, so that vector is shorter than 1.
        return {"embedding": values[:, : self.truncate_dim or None]}


@dataclass(frozen=True)
class ScoreAnswer:
    activation: Activation

    def __call__(self, values: Values, row: Row) -> Tensors:
        return {"score": _activated(values, self.activation, row)}


@dataclass(frozen=True)
class LabelAnswer:
    labels: Sequence[str]
    activation: Activation

    def __call__(self, values: Values, row: Row) -> Tensors:
        return {
            "logits": values,
            "probabilities": _activated(values, self.activation, row),
            "label": strings([self.labels[int(values.argmax())].encode()])[:, None],
        }


@dataclass(frozen=True)
class TokenAnswer:
    """Texts differ in length, so each output is one byte string: JSON, or float32 [tokens, labels]."""

    labels: Sequence[str]

    def __call__(self, values: Values, row: Row) -> Tensors:
        logits = values[0, : len(row.ids)]
        probabilities = torch.from_numpy(logits).softmax(1).numpy()
        entities = list(self._entities(probabilities, row.spans)) if row.spans else []
        return {
            "entities": strings([json.dumps(entities).encode()])[:, None],
            "token_probabilities": strings([(logits if _is_raw(row) else probabilities).tobytes()])[:, None],
        }

    def _entities(self, probabilities: Values, spans: Spans) -> Iterator[dict[str, Any]]:
        """Group the tokens as the `simple` strategy of transformers' pipeline does."""
        own = probabilities[spans.first_token :][: len(spans.offsets)]
        groups: list[tuple[str, list[int]]] = []
        for index, best in enumerate(own.argmax(1).tolist()):
            label = self.labels[best]
            name = label[2:] if label.startswith(("B-", "I-")) else label
            if not groups or groups[-1][0] != name or label.startswith("B-"):
                groups.append((name, []))
            groups[-1][1].append(index)
        scores = own.max(1).tolist()
        for name, indices in groups:
            start, end = spans.offsets[indices[0]][0], spans.offsets[indices[-1]][1]
            if name != "O":
                score = fmean(scores[index] for index in indices)
                yield {"label": name, "score": score, "start": start, "end": end, "text": spans.text[start:end]}


def _is_raw(row: Row) -> bool:
    return row.options.HasField("use_activation") and not row.options.use_activation


def _activated(values: Values, activation: Activation, row: Row) -> Values:
    # Copied for the reason that `split_rows` gives.
    return values if _is_raw(row) else activation(torch.from_numpy(values)).numpy().copy()
