"""Tokenizes texts, or pairs of texts, to the tokens that the tokenizer's own `longest_first` truncation gives.

The library tokenizes a whole text before it truncates, and then builds every pair of the pieces that it cut off, which
is quadratic. Here each text is tokenized alone, and only as far as the result depends on it.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import tokenizers

from trunkline_protos.errors import invalid

_CHARS_PER_TOKEN = 8  # The first window of a text has this many characters for each token that the model takes.
_WINDOW_GROWTH = 4
_MARGIN_TOKENS = 64  # This many tokens next to a window's cut are not trusted, because it may split a special token.
_BATCH_CHARS = 16 << 10  # Short texts are tokenized together, up to about this many characters.
_BATCH_ROWS = 256
_ADVICE = "set truncate to shorten long texts, or start the server with --auto-truncate"


def max_chars(max_length: int) -> int:
    """The most characters of one text that are tokenized, for a model that takes `max_length` tokens."""
    return min(256 * max_length, max(1 << 19, 16 * max_length))


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    """How a model's texts are turned into tokens."""

    tokenizer: tokenizers.Tokenizer
    input_names: tuple[str, ...]  # One name, or two for a model that takes pairs of texts.
    max_length: int
    pad_id: int
    truncates_left: bool = False
    prompt: str = ""  # Put in front of each text, or of the first in each pair.


@dataclass(eq=False, kw_only=True)
class _Text:
    """A text, and what is known of its tokens so far. Its window is at the end that truncation keeps."""

    text: str
    window: int = 0  # The number of characters that have been tokenized.
    num_tokens: int = 0  # Exact once the text is complete, and a lower bound until then.
    ids: list[int] = field(default_factory=list)  # At most the model's maximum length.

    @property
    def is_complete(self) -> bool:
        return self.window >= len(self.text)


@dataclass(frozen=True)
class _Segment:
    """A part of the model's input: either special tokens, or the place of one of the texts."""

    column: int | None
    special_ids: list[int]
    type_id: int


class TextTokenizer:
    """Thread-safe."""

    def __init__(self, config: TextConfig) -> None:
        self._config = config
        self._tokenizer = tokenizers.Tokenizer.from_str(config.tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._first_window = _window_for(config.max_length)

        # The library's result for a sample shows where its post-processor puts the special tokens.
        samples = ["a sample", "text"][: len(config.input_names)]
        sample = self._tokenizer.encode(samples[0], pair=samples[1] if len(samples) == 2 else None)
        tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        self._segments = [
            _Segment(column, [token for *_, token in run] if column is None else [], type_id)
            for (column, type_id), run in groupby(tokens, key=lambda token: token[:2])
        ]
        self._num_special = sum(len(segment.special_ids) for segment in self._segments)
        self._budget = config.max_length - self._num_special
        parts = [self._tokenizer.encode(each, add_special_tokens=False).ids for each in samples]
        if not all(parts) or self._join(parts) != (sample.ids, sample.type_ids) or self._budget < 0:
            raise ValueError("its tokenizer's post-processor is not supported")
        self.sample_ids: list[int] = self._tokenizer.encode(samples[0]).ids

    def without_special_tokens(self) -> "TextTokenizer":
        """Return a cheap copy that adds nothing to the texts."""
        other = copy.copy(self)
        other._segments = [segment for segment in self._segments if segment.column is not None]
        other._num_special, other._budget = 0, self._config.max_length
        return other

    def with_settings(self, *, max_length: int, truncates_left: bool, prompt: str) -> "TextTokenizer":
        """Return a cheap copy for one request."""
        if max_length < self._num_special:
            problem = f"the tokenizer adds {self._num_special} special tokens, which is more than {max_length}"
            raise invalid("parameters.truncate_prompt_tokens", problem)
        other = copy.copy(self)
        other._config = replace(self._config, max_length=max_length, truncates_left=truncates_left, prompt=prompt)
        other._budget, other._first_window = max_length - self._num_special, _window_for(max_length)
        return other

    @property
    def special_counts(self) -> tuple[int, int]:
        """How many special tokens come before a single text, and how many after it."""
        before = len(self._segments[0].special_ids)
        return before, self._num_special - before

    def encode_texts(self, index: int, texts: Sequence[str], truncate: bool) -> tuple[list[int], list[int]]:
        """Like `encode`, for the one row at `index`, whose texts are decoded already."""
        return self._encode_row(index, [self._prompted(column, text) for column, text in enumerate(texts)], truncate)

    def encode_whole(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def first_spans(self, text: str, count: int) -> list[tuple[int, int]]:
        """Return where each of a text's first `count` tokens starts and ends."""
        window = _window_for(count)
        while True:
            encoding = self._tokenizer.encode(text[:window], add_special_tokens=False)
            if window >= len(text) or _count_trusted(encoding.word_ids) >= count:
                spans: list[tuple[int, int]] = encoding.offsets[:count]
                return spans
            window *= _WINDOW_GROWTH

    def first_tokens(self, text: str, count: int) -> str:
        """Return the part of a text that its first `count` tokens cover. A character is never split."""
        spans = self.first_spans(text, count + 1)
        return text if len(spans) <= count else text[: min(spans[-2][1], spans[-1][0])]

    def encode(self, columns: Sequence[Sequence[bytes]], truncate: bool) -> Iterator[tuple[list[int], list[int]]]:
        """Yield each row's token ids and token type ids. The work is done as the rows are asked for."""
        rows = list(zip(*columns, strict=True))
        if not truncate:
            self._refuse_early(rows)
        index = 0
        for batch in self._batches(rows, truncate):
            self._widen([text for text in dict.fromkeys(each for row in batch for each in row) if not text.window])
            for row in batch:
                yield self._encode_row(index, row, truncate)
                index += 1

    def _refuse_early(self, rows: Sequence[Sequence[bytes]]) -> None:
        """Try the longest row first. If any row is too long it is most likely this one, and the rest cost nothing."""
        sizes = [sum(map(len, row)) for row in rows]
        if len(rows) > 1 and max(sizes) > self._budget:
            index = sizes.index(max(sizes))
            row = [self._decode(column, index, data, truncate=False) for column, data in enumerate(rows[index])]
            self._encode_row(index, row, truncate=False)

    def _batches(self, rows: Sequence[Sequence[bytes]], truncate: bool) -> Iterator[list[list[_Text]]]:
        """Decode the rows, a few at a time. A text that repeats the one above it, such as a query, is shared."""
        batch: list[list[_Text]] = []
        above: list[_Text] = []
        num_chars = 0
        for index, row in enumerate(rows):
            above = [
                above[column]
                if index and data == rows[index - 1][column]
                else self._decode(column, index, data, truncate)
                for column, data in enumerate(row)
            ]
            batch.append(above)
            num_chars += sum(min(len(each.text), self._first_window) for each in above)
            if num_chars >= _BATCH_CHARS or len(batch) == _BATCH_ROWS or index == len(rows) - 1:
                yield batch
                batch, num_chars = [], 0

    def _decode(self, column: int, index: int, data: bytes, truncate: bool) -> _Text:
        config = self._config
        name = f"{config.input_names[column]}[{index}]"
        return self._prompted(column, decode(name, data, config.max_length, truncate, config.truncates_left))

    def _prompted(self, column: int, text: str) -> _Text:
        return _Text(text=text if column else self._config.prompt + text)

    def _encode_row(self, index: int, row: Sequence[_Text], truncate: bool) -> tuple[list[int], list[int]]:
        for column, text in enumerate(row):
            while not text.is_complete and text.num_tokens <= self._budget:
                self._widen([text])
            if not truncate and text.num_tokens > self._budget:
                self._refuse(column, index, row[: column + 1])
        lengths = [text.num_tokens for text in row]
        if truncate and sum(lengths) > self._budget:
            lengths = self._truncated_lengths(*row) if len(row) == 2 else [self._budget]
        if not 0 < sum(lengths) + self._num_special <= self._config.max_length:
            self._refuse(len(row) - 1, index, row)
        return self._join([self._kept(text.ids, length) for text, length in zip(row, lengths, strict=True)])

    def _refuse(self, column: int, index: int, texts: Sequence[_Text]) -> None:
        count = sum(text.num_tokens for text in texts) + self._num_special
        at_least = "" if all(text.is_complete for text in texts) else "at least "
        problem = f"it has {at_least}{count} tokens, but the model takes 1 to {self._config.max_length}"
        problem += f"; {_ADVICE}" if count else ""
        raise invalid(f"{self._config.input_names[column]}[{index}]", problem)

    def _truncated_lengths(self, first: _Text, second: _Text) -> list[int]:
        """Share the budget as `longest_first` does: a text may keep half of it, and what the other does not need."""
        half, odd = divmod(self._budget, 2)
        if first.num_tokens <= half:
            return [first.num_tokens, self._budget - first.num_tokens]
        if second.num_tokens <= half:
            return [self._budget - second.num_tokens, second.num_tokens]
        return [half + odd, half] if odd and self._is_longer(first, second) else [half, half + odd]

    def _is_longer(self, first: _Text, second: _Text) -> bool:
        """Whether `first` has more tokens. Each text is read only about as far as the shorter one goes."""
        if first.text == second.text:
            return False
        while not (shorter := second if first.num_tokens > second.num_tokens else first).is_complete:
            self._widen([shorter])
        return shorter is second

    def _widen(self, texts: Sequence[_Text]) -> None:
        """Tokenize a larger window of each text."""
        for text in texts:
            text.window = self._next_window(text)
        if whole := [text for text in texts if text.is_complete]:
            encodings = self._tokenizer.encode_batch_fast([text.text for text in whole], add_special_tokens=False)
            for text, encoding in zip(whole, encodings, strict=True):
                text.num_tokens, text.ids = len(encoding), self._kept(encoding.ids, self._budget)
        if cut := [text for text in texts if not text.is_complete]:
            left = self._config.truncates_left
            windows = [text.text[-text.window :] if left else text.text[: text.window] for text in cut]
            encodings = self._tokenizer.encode_batch(windows, add_special_tokens=False)
            for text, encoding in zip(cut, encodings, strict=True):
                text.num_tokens = _count_trusted(encoding.word_ids[::-1] if left else encoding.word_ids)
                text.ids = self._kept(encoding.ids, self._budget)

    def _next_window(self, text: _Text) -> int:
        window, size = max(self._first_window, text.window * _WINDOW_GROWTH), len(text.text)
        if 2 * window > size:
            return size
        if self._config.truncates_left:
            # Start at a space, because a pre-tokenizer may group characters, such as digits, from the start of a run.
            return size - max(0, text.text.rfind(" ", 0, size - window))
        return window

    def _kept(self, ids: list[int], length: int) -> list[int]:
        return ids[max(0, len(ids) - length) :] if self._config.truncates_left else ids[:length]

    def _join(self, parts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        ids: list[int] = []
        type_ids: list[int] = []
        for segment in self._segments:
            part = segment.special_ids if segment.column is None else parts[segment.column]
            ids += part
            type_ids += [segment.type_id] * len(part)
        return ids, type_ids


def decode(name: str, data: bytes, max_length: int, truncate: bool, truncates_left: bool, advice: str = _ADVICE) -> str:
    """Return a text, with at most `max_chars` of its characters. `name` is its field."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise invalid(name, "it is not valid UTF-8") from None
    if len(text) > (limit := max_chars(max_length)):
        if not truncate:
            raise invalid(name, f"it has more than {limit} characters; {advice}")
        return text[-limit:] if truncates_left else text[:limit]
    return text


def _window_for(num_tokens: int) -> int:
    return _CHARS_PER_TOKEN * (num_tokens + _MARGIN_TOKENS)


def _count_trusted(word_ids: Sequence[int | None]) -> int:
    """Count the tokens of a window that the whole text has too. `word_ids` has each token's word, ending at the cut.

    Words are tokenized independently, so the cut changes only those next to it: the margin's words, and one more.
    """
    count = max(0, len(word_ids) - _MARGIN_TOKENS)
    for _ in range(2):
        count = word_ids.index(word_ids[count - 1]) if count else 0
    return count
