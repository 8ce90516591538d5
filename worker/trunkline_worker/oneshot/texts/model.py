"""The backend of every text model: read the texts, run a network on their tokens, and answer each."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from trunkline_protos.errors import invalid
from trunkline_protos.tensors import pack_strings
from trunkline_protos.v1.inference_pb2 import TextOptions
from trunkline_protos.v1.worker_pb2 import InferRequest, TextModelInfo
from trunkline_worker.oneshot.backend import TakesTextOptions, Tensors, strings
from trunkline_worker.oneshot.backends.tokenizing import decode
from trunkline_worker.oneshot.queue import Item
from trunkline_worker.oneshot.texts.answers import VALUES, Answer, Row, Spans, TokenAnswer
from trunkline_worker.oneshot.texts.reader import Reading, TextReader

SAMPLE_TOKENS = 32


class RowRunner(Protocol):
    @property
    def is_packed(self) -> bool:
        """Whether texts of different lengths share a batch with no padding."""

    def run(self, payloads: Sequence[Row]) -> list[Tensors]:
        """Return each row's `VALUES` and its token counts. This must be thread-safe."""


@dataclass(eq=False, kw_only=True)
class TextModel(TakesTextOptions):
    """Each text, or pair of texts, is one item, so a request's texts may run in different batches."""

    reader: TextReader
    runner: RowRunner
    answer: Answer
    info: TextModelInfo
    pools_prompt: bool = True
    kv_cache_tokens: int | None = None  # A decoder cannot take a text that is longer than its KV cache.

    @property
    def is_packed(self) -> bool:
        return self.runner.is_packed

    def prepare(self, inputs: Tensors, truncate: bool) -> Iterator[Item]:
        return self.prepare_call(inputs, InferRequest(truncate=truncate))

    def prepare_call(self, inputs: Tensors, call: InferRequest) -> Iterator[Item]:
        options = TextOptions()
        options.CopyFrom(call.text_options)  # A part of the call would keep all of its texts in memory.
        if isinstance(self.answer, TokenAnswer):
            options.truncation_side = "right"
        reading, names = self.reader.for_request(options, call.truncate), self.reader.config.text.input_names
        columns = [list(inputs[name].flat) for name in names]
        if call.tokenize:
            yield Item(payload=_tokens_of(reading, columns[0][0]), group="tokenize")
            return
        prompt_length = 0 if self.pools_prompt else reading.count_prompt_tokens()
        # An older router does not say whose cache this is, so its request shares prefixes only with itself.
        namespace = options.cache_salt or secrets.token_hex(16)
        for index, (ids, type_ids) in enumerate(reading.encode(columns)):
            if problem := self._find_problem(len(ids), prompt_length):
                raise invalid(f"{names[-1]}[{index}]", problem)
            spans = self._spans(reading, columns[0][index], len(ids)) if isinstance(self.answer, TokenAnswer) else None
            row = Row(np.array(ids, np.int32), np.array(type_ids, np.uint8), options, prompt_length, namespace, spans)
            yield Item(payload=row, length=len(ids))

    def run(self, payloads: Sequence[Any]) -> list[Tensors]:
        if not isinstance(payloads[0], Row):
            return list(payloads)  # Requests to tokenize, which are answered already.
        results = zip(self.runner.run(payloads), payloads, strict=True)
        return [self.answer(outputs.pop(VALUES), row) | outputs for outputs, row in results]

    def sample(self) -> Item:
        length = min(SAMPLE_TOKENS, self.reader.config.text.max_length, self.kv_cache_tokens or SAMPLE_TOKENS)
        ids = np.resize(np.array(self.reader.tokenizer.sample_ids, np.int32), length)
        return Item(payload=Row(ids, np.zeros(length, np.uint8), TextOptions()), length=length)

    def _find_problem(self, num_tokens: int, prompt_length: int) -> str | None:
        if self.kv_cache_tokens is not None and num_tokens > self.kv_cache_tokens:
            return (
                f"it has {num_tokens} tokens, but this worker's KV cache holds {self.kv_cache_tokens}; "
                "set truncate_prompt_tokens, or raise --pooling-kv-cache-tokens"
            )
        return "it has no tokens besides the prompt, which pooling leaves out" if num_tokens <= prompt_length else None

    def _spans(self, reading: Reading, data: bytes, num_tokens: int) -> Spans:
        text = decode("text", data, self.reader.config.text.max_length, truncate=True, truncates_left=False)
        before, after = reading.tokenizer.special_counts
        offsets = reading.tokenizer.first_spans(text, num_tokens - before - after)
        return Spans(text[: offsets[-1][1] if offsets else 0], before, offsets)


def _tokens_of(reading: Reading, data: bytes) -> Tensors:
    """The strings are packed into one here, because a reply of one item is encoded on the event loop."""
    encoding = reading.encode_whole(data)
    return {
        "token_ids": np.array([encoding.ids], np.int32),
        "token_strings": strings([pack_strings(map(str.encode, encoding.tokens))]),
    }
