"""Translates GenerateResponse messages into OpenAI's replies and stream chunks."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from trunkline_protos.errors import invalid
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.json_reply import LargeItems
from trunkline_router.api.openai.logprobs import LogprobWriter, logprob_of, prompt_entry
from trunkline_router.api.openai.requests import CompletionRequest
from trunkline_router.api.sse import encode_events, encode_string
from trunkline_router.generate.output import TextDelta
from trunkline_router.generate.validation import ValidatedRequest
from trunkline_router.text.detokenizer import Detokenizer, DetokenizerOptions

Json = dict[str, Any]
_Array = Callable[[Iterable[Any]], Iterable[Any]]

MAX_ECHOED_LOGPROBS = 1_000_000
MAX_ECHOED_BYTES = 256 << 20
_MAX_INLINE_ITEMS = 4096  # Tokens and logprobs. A response with more is encoded in pieces.
_TOKEN_ID_BYTES = 7  # In JSON, with its comma.
_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_TOOL_CALLS: "tool_calls"}


class _TextOffsets:
    """Computes `text_offset`: the position at which each token of a choice starts in its text."""

    def __init__(self, request: ValidatedRequest, echoed: str | None) -> None:
        before = request.prompt_tail if echoed is None else []
        self._echoed, self._request = echoed or "", request
        self._detokenizer = Detokenizer(
            request.model.tokenizer.pieces, before, DetokenizerOptions(hidden=request.detokenizer_options.hidden)
        )
        self._length = 0

    def advance(self, token_id: int) -> int:
        """Return the offset of the next token, and move past it."""
        start = self._length
        self._length += len(self._detokenizer.push(token_id))
        # A special token is in the text only if the echoed prompt contains it literally.
        if token_id in self._request.detokenizer_options.hidden:
            marker = self._request.model.tokenizer.pieces.raw(token_id).decode(errors="replace")
            self._length += len(marker) * self._echoed.startswith(marker, start)
        return start


def check_repeated_logprobs(call: CompletionRequest, prompt_tokens: int) -> None:
    """Refuse a reply that would repeat too many of the prompts' logprobs. A text completion repeats them by choice."""
    sampling = call.requests[0].sampling
    counts = {} if call.prompt_logprobs is None else {"prompt_logprobs": call.prompt_logprobs}
    if call.echo and sampling.HasField("logprobs"):
        counts["echo"] = sampling.logprobs
    repeats = 1 if call.is_chat else max(1, sampling.n)
    if (total := prompt_tokens * repeats * sum(1 + count for count in counts.values())) > MAX_ECHOED_LOGPROBS:
        raise invalid(min(counts), f"the reply would repeat {total} logprobs; the limit is {MAX_ECHOED_LOGPROBS}")


class ReplyBuilder:
    """Builds the reply to one HTTP request from the responses for its prompts, either whole or as chunks."""

    def __init__(self, call: CompletionRequest, requests: Sequence[ValidatedRequest]) -> None:
        self._call = call
        self._requests = requests
        self._pieces = requests[0].model.tokenizer.pieces
        kind = "text_completion" if not call.is_chat else "chat.completion.chunk" if call.stream else "chat.completion"
        identifier = f"{'chatcmpl' if call.is_chat else 'cmpl'}-{secrets.token_hex(16)}"
        self._head = {"id": identifier, "object": kind, "created": int(time.time()), "model": requests[0].model_name}
        self._started: set[int] = set()
        self._offsets: dict[int, _TextOffsets] = {}
        self._prompt_logprobs: dict[int, Sequence[pb.TokenLogprob]] = {}
        self._deferred: dict[int, list[pb.Choice]] = {}  # Held until their prompt's logprobs arrive.
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._cached_tokens = self._completion_tokens = 0
        self._echo: tuple[int, str] | None = None  # The last echoed prompt, with its index.
        self._logprobs = LogprobWriter(self._pieces, call.return_tokens_as_token_ids)
        sampling = requests[0].sampling
        self._items_per_token = 2 + sampling.logprobs if sampling.HasField("logprobs") else 1
        # A text completion repeats what it says of the prompt in each choice.
        self._repeated_tokens = self._prompt_tokens * (1 if call.is_chat else requests[0].n)
        self._event_start = encode_events([self._head]).removesuffix(b"}\n\n") + b',"choices":[{"index":'
        usage = b',"usage":null' if call.include_usage else b""
        self._event_end = b',"logprobs":null,"finish_reason":null}]%b}\n\n' % usage
        self._check_repeated_bytes()

    @property
    def takes_text_deltas(self) -> bool:
        """Whether `text_event` can be used. It writes neither token ids nor usage."""
        return not (self._call.return_token_ids or self._call.continuous_usage)

    def _check_repeated_bytes(self) -> None:
        call, first = self._call, self._requests[0]
        if first.n > 1:
            size = _TOKEN_ID_BYTES * self._repeated_tokens if call.return_prompt_token_ids else 0
            if call.echo:
                size += first.n * sum(sum(map(len, map(self._pieces.raw, each.prompt))) for each in self._requests)
            if size > MAX_ECHOED_BYTES:
                field = "echo" if call.echo else "return_token_ids"
                raise invalid(field, f"the reply would repeat {size} bytes; the limit is {MAX_ECHOED_BYTES}")

    def is_large(self, responses: Iterable[pb.GenerateResponse]) -> bool:
        """Whether these responses take too long to encode at once."""
        call = self._call
        has_long_ids = call.return_prompt_token_ids and self._repeated_tokens > _MAX_INLINE_ITEMS
        describes_prompt = call.echo or call.prompt_logprobs is not None or has_long_ids
        if describes_prompt and len(self._started) < len(self._requests) * self._requests[0].n:
            return True
        tokens = sum(len(choice.token_ids) for response in responses for choice in response.choices)
        return tokens * self._items_per_token > _MAX_INLINE_ITEMS

    def whole(self, responses: Sequence[pb.GenerateResponse], is_large: bool) -> Json:
        """Return a non-streaming reply, given the final response for each prompt. A large one is for `json_pieces`."""
        for response in responses:
            self._cached_tokens += response.usage.cached_tokens
            self._completion_tokens += response.usage.completion_tokens
        choices = (choice for index, each in enumerate(responses) for choice, _ in self._choices(index, each, is_large))
        prompt = self._prompt_fields(0, responses[0].prompt_logprobs, is_large) if self._call.is_chat else {}
        return {**self._summary(), **prompt, "choices": LargeItems(choices) if is_large else list(choices)}

    def chunks(self, prompt_index: int, response: pb.GenerateResponse, is_large: bool) -> Iterator[Json]:
        """Yield one chunk for each choice, because many clients read only the first choice of a chunk."""
        self._cached_tokens += response.usage.cached_tokens
        is_first = not self._started
        for choice, num_tokens in self._choices(prompt_index, response, is_large):
            self._completion_tokens += num_tokens
            chunk: Json = {**self._head, "choices": LargeItems([choice]) if is_large else [choice]}
            if is_first and self._call.is_chat:
                chunk |= self._prompt_fields(0, self._prompt_logprobs.get(0, ()), is_large)
                is_first = False
            if self._call.include_usage:
                chunk["usage"] = self._usage() if self._call.continuous_usage else None
            yield chunk

    def text_event(self, delta: TextDelta) -> bytes:
        """Return the event that `chunks` would give for the only prompt. Only its text is encoded, which is quicker."""
        self._completion_tokens += delta.num_tokens
        text = encode_string(delta.text)
        if not self._call.is_chat:
            body = b'"text":' + text
        elif delta.reasoning and self._call.include_reasoning:
            content, reasoning = b'"content":%b,' % text if delta.text else b"", encode_string(delta.reasoning)
            body = b'"delta":{%b"reasoning":%b,"reasoning_content":%b}' % (content, reasoning, reasoning)
        else:
            body = b'"delta":{"content":%b}' % text
        return b"%b%d,%b%b" % (self._event_start, delta.index, body, self._event_end)

    def last_chunks(self) -> list[Json]:
        """Return the usage chunk that ends a stream, if the client asked for it."""
        return [self._summary() | {"choices": []}] if self._call.include_usage else []

    def _summary(self) -> Json:
        return {**self._head, "usage": self._usage()}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _choices(self, prompt_index: int, response: pb.GenerateResponse, is_large: bool) -> Iterator[tuple[Json, int]]:
        """Yield each choice with its number of tokens. A large choice's arrays are built as they are encoded."""
        request, choices = self._requests[prompt_index], list(response.choices)
        array: _Array = iter if is_large else list
        if request.sampling.HasField("prompt_logprobs") and prompt_index not in self._prompt_logprobs:
            self._deferred.setdefault(prompt_index, []).extend(choices)
            if not response.prompt_logprobs:
                return
            self._prompt_logprobs[prompt_index], choices = response.prompt_logprobs, self._deferred.pop(prompt_index)
        for choice in choices:
            index = prompt_index * request.n + choice.index
            is_first = index not in self._started
            self._started.add(index)
            body = (
                self._chat(choice, is_first, array)
                if self._call.is_chat
                else self._text(prompt_index, index, choice, is_first, array)
            )
            if self._call.return_token_ids:
                body["token_ids"] = array(choice.token_ids)
            if is_first and not self._call.is_chat:
                body |= self._prompt_fields(prompt_index, self._prompt_logprobs.get(prompt_index, ()), is_large)
            yield {"index": index, **body, "finish_reason": _REASONS.get(choice.finish_reason)}, len(choice.token_ids)

    def _prompt_fields(self, prompt_index: int, logprobs: Sequence[pb.TokenLogprob], is_large: bool) -> Json:
        """Return vLLM's fields about a prompt. A chat has them once, and a text completion in each choice."""
        array: _Array = iter if is_large else list
        fields: Json = {}
        if self._call.return_prompt_token_ids:
            fields["prompt_token_ids"] = array(self._requests[prompt_index].prompt)
        if (num_top := self._call.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = array(prompt_entry(each, num_top) for each in logprobs)
        return fields

    def _chat(self, choice: pb.Choice, is_first: bool, array: _Array) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        reasoning = choice.reasoning if self._call.include_reasoning else ""
        if self._call.stream:
            if choice.text or not (choice.tool_calls or reasoning):
                message["content"] = choice.text
        else:
            message |= {"content": choice.text or (None if choice.tool_calls else ""), "refusal": None}
        if reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if choice.tool_calls:
            message["tool_calls"] = list(map(self._tool_call, choice.tool_calls))
        logprobs = None
        if self._requests[0].sampling.HasField("logprobs"):
            logprobs = {"content": array(map(self._logprobs.chat_entry, choice.logprobs)), "refusal": None}
        return {"delta" if self._call.stream else "message": message, "logprobs": logprobs}

    def _tool_call(self, call: pb.ToolCall) -> Json:
        position = {"index": call.index} if self._call.stream else {}
        if not call.id:
            return {**position, "function": {"arguments": call.arguments}}
        return {
            **position,
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _text(self, prompt_index: int, index: int, choice: pb.Choice, is_first: bool, array: _Array) -> Json:
        request, text, echoed = self._requests[prompt_index], choice.text, None
        before: Sequence[pb.TokenLogprob] = ()
        if is_first and self._call.echo:
            echoed, before = self._echoed_prompt(prompt_index), self._prompt_logprobs.get(prompt_index, ())
            text = echoed + text
        if not request.sampling.HasField("logprobs"):
            return {"text": text, "logprobs": None}
        if is_first:
            self._offsets[index] = _TextOffsets(request, echoed)
        offsets = self._offsets.pop(index) if choice.finish_reason else self._offsets[index]

        def column(value: Callable[[pb.TokenLogprob], object]) -> Iterable[object]:
            return array(map(value, chain(before, choice.logprobs)))

        logprobs = {
            "tokens": column(self._logprobs.token_text),
            "token_logprobs": column(logprob_of),
            "top_logprobs": column(lambda each: self._logprobs.by_text(each, request.sampling.logprobs)),
            "text_offset": column(lambda each: offsets.advance(each.token_id)),
        }
        return {"text": text, "logprobs": logprobs}

    def _echoed_prompt(self, prompt_index: int) -> str:
        if self._echo is None or self._echo[0] != prompt_index:
            request = self._requests[prompt_index]
            given = "" if request.is_truncated else self._call.requests[prompt_index].prompt
            skip_special = bool(request.detokenizer_options.hidden)
            self._echo = prompt_index, given or request.model.tokenizer.decode(request.prompt, skip_special)
        return self._echo[1]
