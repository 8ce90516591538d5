"""Turns a request's texts into the tokens that its model reads: the prompt, the chat template and truncation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import tokenizers

from trunkline_protos.errors import invalid
from trunkline_protos.v1.inference_pb2 import TextOptions
from trunkline_worker.oneshot.backends.tokenizing import TextConfig, TextTokenizer, decode
from trunkline_worker.oneshot.texts.template import ChatTemplate

Tokens = tuple[list[int], list[int]]  # Token ids and token type ids.

# By the names that Cohere, Jina, NVIDIA and Voyage give an input's type.
_TASKS = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), "query"),
    **dict.fromkeys(("document", "search_document", "passage", "retrieval.passage"), "document"),
    **dict.fromkeys(("classification", "clustering"), ""),
}


@dataclass(frozen=True, kw_only=True)
class ReaderConfig:
    text: TextConfig  # Its prompt is the model's default one.
    prompts: Mapping[str, str]
    lengths: Mapping[str, int]  # The most tokens of a "query" and of a "document".
    template: ChatTemplate | None = None
    restores_suffix: bool = True
    special_ids: frozenset[int] = frozenset()


class TextReader:
    """Thread-safe."""

    def __init__(self, config: ReaderConfig) -> None:
        self.config = config
        names = config.text.input_names  # A template makes one text of a pair.
        self.tokenizer = TextTokenizer(replace(config.text, input_names=names[-1:] if config.template else names))

    def for_request(self, options: TextOptions, truncate: bool) -> "Reading":
        return Reading(self, options, truncate or bool(options.truncate_prompt_tokens))


class Reading:
    """How one request's texts are read. Creating it checks the request's options."""

    def __init__(self, reader: TextReader, options: TextOptions, truncate: bool) -> None:
        self._config = config = reader.config
        self._truncate = truncate
        self._names = config.text.input_names
        task = _task_of(options.input_type, config.prompts)
        self._variables = {"task": task} if task else {}
        self.prompt = self._choose_prompt(options, task)
        self._has_instruction = bool(options.instruction)
        self._with_room: Sequence[str] | None = None  # What `_check_room` last accepted.
        self._longest = config.lengths.get(task, config.text.max_length)
        if options.truncate_prompt_tokens > self._longest:
            problem = f"the model takes at most {self._longest} tokens; -1 truncates to that"
            raise invalid("parameters.truncate_prompt_tokens", problem)
        self._max_length = options.truncate_prompt_tokens or self._longest
        self._is_left = options.truncation_side == "left" if options.truncation_side else config.text.truncates_left
        self._cuts = (options.max_tokens_per_query, options.max_tokens_per_doc)[-len(self._names) :]
        self._is_bare = options.HasField("add_special_tokens") and not options.add_special_tokens
        tokenizer = reader.tokenizer.without_special_tokens() if self._is_bare or config.template else reader.tokenizer
        self.tokenizer = tokenizer.with_settings(
            max_length=self._max_length, truncates_left=self._is_left, prompt="" if config.template else self.prompt
        )

    def encode(self, columns: Sequence[Sequence[bytes]]) -> Iterator[Tokens]:
        """Yield each row's tokens. The work is done as the rows are asked for."""
        is_prefixed = self._has_instruction and self._config.template is None and len(self._names) == 1
        if is_prefixed and self._truncate and not self._is_left:
            self._check_room(0, [])
        if self._config.template is None and not any(self._cuts):
            return self.tokenizer.encode(columns, self._truncate)
        return self._encode_one_by_one(list(zip(*columns, strict=True)))

    def encode_whole(self, data: bytes) -> tokenizers.Encoding:
        """Tokenize a text however long it is. A reranker's text is taken alone, with no prompt or template."""
        text = decode(f"{self._names[0]}[0]", data, self._longest, False, False, "tokenize it in parts")
        template = self._config.template
        if not self._is_bare and len(self._names) == 1:
            text = template.render([text], self.prompt, self._variables) if template else self.prompt + text
        return self.tokenizer.encode_whole(text, add_special_tokens=not (self._is_bare or template))

    def count_prompt_tokens(self) -> int:
        """How many of a row's first tokens belong to the prompt. The library counts none inside a chat template."""
        if not self.prompt or self._config.template:
            return 0
        ids, _ = self.tokenizer.encode_texts(0, [""] * len(self._names), truncate=True)
        return len(ids) - (ids[-1] in self._config.special_ids)

    def _choose_prompt(self, options: TextOptions, task: str) -> str:
        prompts, template = self._config.prompts, self._config.template
        if options.prompt_name and options.prompt_name not in prompts:
            raise invalid("parameters.prompt_name", f"the model's prompts are {', '.join(prompts)}")
        name = options.prompt_name or (options.input_type if options.input_type in prompts else task)
        saved = prompts[name] if name else self._config.text.prompt
        if not options.HasField("instruction"):
            return saved
        if template and template.shows_instruction:
            self._variables["instruction"] = options.instruction
            return saved
        if template and not template.shows_prompt:
            raise invalid("parameters.instruction", "the model's chat template has no place for one")
        return options.instruction

    def _encode_one_by_one(self, rows: Sequence[Sequence[bytes]]) -> Iterator[Tokens]:
        first_tokens = lru_cache(2)(self.tokenizer.first_tokens)  # So that a repeated query is cut once.

        def encode(index: int) -> Tokens:
            texts = []
            for name, data, cut in zip(self._names, rows[index], self._cuts, strict=True):
                is_left = self._is_left and not cut
                text = decode(f"{name}[{index}]", data, self._longest, self._truncate or cut > 0, is_left)
                texts.append(first_tokens(text, min(cut, self._longest + 1)) if cut else text)
            return self._encode_texts(index, texts)

        if not self._truncate and len(rows) > 1:  # If any row is refused, it is most likely the longest.
            encode(max(range(len(rows)), key=lambda index: sum(map(len, rows[index]))))
        yield from map(encode, range(len(rows)))

    def _encode_texts(self, index: int, texts: Sequence[str]) -> Tokens:
        if (template := self._config.template) is None:
            return self.tokenizer.encode_texts(index, texts, self._truncate)
        rendered = template.render(texts, self.prompt, self._variables)
        ids, type_ids = self.tokenizer.encode_texts(index, [rendered], self._truncate)
        if len(ids) == self._max_length and self._config.restores_suffix and (suffix := self._suffix[-len(ids) :]):
            ids[-len(suffix) :] = suffix
            if texts[-1] and not self._is_left:
                self._check_room(index, texts[:-1])
        return ids, type_ids

    def _check_room(self, index: int, queries: Sequence[str]) -> None:
        """Refuse to truncate a row's last text to nothing, because every text would then get the same answer."""
        if queries == self._with_room:
            return
        template = self._config.template
        rest = template.render([*queries, ""], self.prompt, self._variables) if template else ""
        if len(self.tokenizer.encode_texts(index, [rest], truncate=True)[0]) == self._max_length:
            problem = f"what precedes it fills all {self._max_length} tokens, so truncation would remove all of it"
            advice = "shorten the query, or set max_tokens_per_query" if queries else "shorten the instruction"
            raise invalid(f"{self._names[-1]}[{index}]", f"{problem}; {advice}")
        self._with_room = queries

    @cached_property
    def _suffix(self) -> list[int]:
        """The tokens that end the template whatever the texts are. The model answers at the last one."""
        assert self._config.template is not None
        rendered = (
            self._config.template.render([filler] * len(self._names), self.prompt, self._variables)
            for filler in ("0", "1 2 3 4")
        )
        first, second = (self.tokenizer.encode_whole(each, add_special_tokens=False).ids for each in rendered)
        pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
        count = next((count for count, (one, other) in pairs if one != other), 0)
        return list(first[len(first) - count :])


def _task_of(input_type: str, prompts: Mapping[str, str]) -> str:
    if input_type and input_type not in _TASKS and input_type not in prompts:
        raise invalid("parameters.input_type", f"expected one of {', '.join({**prompts, **_TASKS})}")
    return _TASKS.get(input_type, "")
