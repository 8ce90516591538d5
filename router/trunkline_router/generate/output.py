"""Builds a request's GenerateResponse messages from its worker's outputs."""

import asyncio
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from trunkline_protos.v1 import worker_pb2
from trunkline_protos.v1.inference_pb2 import (
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    Choice,
    GenerateResponse,
    TokenLogprob,
)
from trunkline_router.chat.parser import OutputParser
from trunkline_router.generate.reply_memory import (
    KEPT_TOKEN_BYTES,
    LOGPROB_BYTES,
    TEXT_COPIES,
    TOKEN_BYTES,
    prompt_logprobs_bytes,
)
from trunkline_router.generate.validation import ValidatedRequest
from trunkline_router.text.detokenizer import Detokenizer

_TOKENS_AT_ONCE = 128


@dataclass(slots=True)
class TextDelta:
    """More of one unfinished choice, with no logprobs and no tool calls. Most of a stream consists of these."""

    index: int
    text: str
    reasoning: str
    num_tokens: int


@dataclass(slots=True, kw_only=True)
class _ChoiceState:
    detokenizer: Detokenizer
    parser: OutputParser | None
    token_ids: "array[int]"
    num_taken: int = 0
    unread_text: bytearray = field(default_factory=bytearray)
    finish_reason: int = 0
    unread_choice: Choice | None = None  # Only logprobs need a message before it is taken.


class OutputBuilder:
    """Detokenizes and parses outputs, and accumulates them until `take`. A unary call takes once, at the end.

    `add` runs for every token, and a protobuf field is slow to read or write, so it keeps plain Python values.
    """

    def __init__(self, request: ValidatedRequest) -> None:
        self.request = request
        self.num_unread_tokens = 0
        self.num_tokens = 0
        self.num_cached = len(request.prompt)
        self.has_prompt_logprobs = False
        self.token_ids = [array("I") for _ in range(request.n)]
        self._pieces = request.model.tokenizer.pieces
        self.open_choices = {
            index: _ChoiceState(
                detokenizer=Detokenizer(self._pieces, request.prompt_tail, request.detokenizer_options),
                parser=OutputParser(request.parse_plan) if request.parse_plan else None,
                token_ids=token_ids,
            )
            for index, token_ids in enumerate(self.token_ids)
        }
        self.unread_choices: dict[int, _ChoiceState] = {}
        self._wants_logprobs = request.sampling.HasField("logprobs") or request.sampling.HasField("prompt_logprobs")
        self._unread_bytes = self._taken_bytes = 0
        self._response: GenerateResponse | None = None  # It holds the unread logprobs.

    def add(self, output: worker_pb2.Output) -> int:
        """Add an output of an unfinished choice and return how many tokens were kept. Any after a stop are dropped.

        It raises, and adds nothing, if the reply has no room for the output.
        """
        index, token_ids, finish_reason = output.choice, output.token_ids[:], output.finish_reason
        state, size = self.open_choices[index], 0
        for token_id in token_ids:
            size += TOKEN_BYTES + TEXT_COPIES * len(self._pieces.raw(token_id))
        if self._wants_logprobs:
            size += LOGPROB_BYTES * len(output.logprobs) * (1 + self.request.sampling.logprobs)
        self.request.reply_memory.take(size)
        self._unread_bytes += size - KEPT_TOKEN_BYTES * len(token_ids)
        self.unread_choices[index] = state
        if not state.token_ids:  # Use the first output only, as later ones may come from another worker.
            self.num_cached = min(self.num_cached, output.cached_tokens)

        count, stopped, detokenizer, parser = 0, False, state.detokenizer, state.parser
        hides_last = finish_reason == FINISH_REASON_STOP and not self.request.detokenizer_options.include_stop
        for token_id in token_ids:
            count += 1
            state.token_ids.append(token_id)
            text = "" if hides_last and count == len(token_ids) else detokenizer.push(token_id)
            state.unread_text += (text if parser is None else parser.push(text)).encode()
            if stopped := detokenizer.stopped or (parser is not None and parser.stopped):
                break
        if self._wants_logprobs:
            self._add_logprobs(index, output, count)
        self.num_tokens += count
        self.num_unread_tokens += count
        if finish_reason or stopped:
            self._finish(index, FINISH_REASON_STOP if stopped else finish_reason)
        return count

    def take(self) -> GenerateResponse:
        """Return everything added since the last call. Once all choices have finished, it includes the usage."""
        response, self._response = self._response or GenerateResponse(), None
        response.model = self.request.model_name
        for index, state in self.unread_choices.items():
            choice, state.unread_choice = state.unread_choice or response.choices.add(), None
            choice.index = index
            choice.text = state.unread_text.decode()
            choice.token_ids.extend(state.token_ids[state.num_taken :].tolist())
            if state.finish_reason:
                choice.finish_reason = state.finish_reason  # type: ignore[assignment]
            if state.parser is not None:
                state.parser.move_deltas_to(choice)
        if len(self.unread_choices) > 1:
            response.choices.sort(key=lambda choice: choice.index)
        self._mark_taken()
        if not self.open_choices:
            response.usage.prompt_tokens = len(self.request.prompt)
            response.usage.cached_tokens = self.num_cached
            response.usage.completion_tokens = self.num_tokens
        return response

    def take_text(self) -> TextDelta | GenerateResponse | None:
        """Like `take`, but it builds no message where a `TextDelta` says as much.

        It takes nothing, and returns None, if the output has logprobs, begins or ends a choice, or is of several.
        """
        if self._wants_logprobs or len(self.unread_choices) != 1:
            return None
        ((index, state),) = self.unread_choices.items()
        if state.finish_reason or not state.num_taken:
            return None
        reasoning = ""
        if state.parser is not None:
            state.parser.move_deltas_to(parsed := Choice())
            if parsed.tool_calls:
                response = self.take()
                response.choices[0].MergeFrom(parsed)
                return response
            reasoning = parsed.reasoning
        delta = TextDelta(index, state.unread_text.decode(), reasoning, self.num_unread_tokens)
        self._mark_taken()
        return delta

    async def add_prompt_texts(self, response: GenerateResponse) -> None:
        """Fill in the texts of a response's prompt logprobs. There can be a million, so other tasks run meanwhile."""
        for count, _ in enumerate(self._with_text(response.prompt_logprobs), start=1):
            if count % _TOKENS_AT_ONCE == 0:
                await asyncio.sleep(0)

    def _add_logprobs(self, index: int, output: worker_pb2.Output, count: int) -> None:
        request, state = self.request, self.open_choices[index]
        response = self._response = self._response or GenerateResponse()
        if request.sampling.HasField("prompt_logprobs") and index == 0 and not self.has_prompt_logprobs:
            self.has_prompt_logprobs = True
            # They were charged when the request was validated, and are released with this response.
            self._unread_bytes += prompt_logprobs_bytes(len(request.prompt), request.sampling.prompt_logprobs)
            response.prompt_logprobs.add(token_id=request.prompt[0])
            response.prompt_logprobs.extend(output.prompt_logprobs)
        state.unread_choice = state.unread_choice or response.choices.add()
        state.unread_choice.logprobs.extend(self._with_text(output.logprobs[:count]))

    def _finish(self, index: int, reason: int) -> None:
        state = self.open_choices[index]
        text, parser = state.detokenizer.flush(), state.parser
        state.unread_text += (text if parser is None else parser.push(text) + parser.flush()).encode()
        state.finish_reason = FINISH_REASON_STOP if state.detokenizer.stopped else reason
        if parser is not None and parser.has_complete_calls and state.finish_reason == FINISH_REASON_STOP:
            state.finish_reason = FINISH_REASON_TOOL_CALLS
        del self.open_choices[index]

    def _mark_taken(self) -> None:
        for state in self.unread_choices.values():
            state.num_taken = len(state.token_ids)
            state.unread_text.clear()
        self.unread_choices.clear()
        # A front asks for a response once it has sent the one before.
        self.request.reply_memory.release(self._taken_bytes)
        self._taken_bytes, self._unread_bytes = self._unread_bytes, 0
        self.num_unread_tokens = 0

    def _with_text(self, entries: Iterable[TokenLogprob]) -> Iterable[TokenLogprob]:
        for entry in entries:
            for token in (entry, *entry.top):
                token.text = self._pieces.raw(token.token_id).decode(errors="replace")
            yield entry
