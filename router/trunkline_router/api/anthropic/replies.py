"""Writes an answer as a message of the Messages API, or as its stream of events."""

import secrets
from collections.abc import Iterator

import msgspec

from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.agent import hidden_reasoning
from trunkline_router.api.agent.bodies import Json
from trunkline_router.api.agent.reply import Block, Kind, Reply
from trunkline_router.api.anthropic.errors import render_error
from trunkline_router.api.anthropic.requests import MessagesCall
from trunkline_router.api.http_errors import HttpError
from trunkline_router.generate.job import GenerateJob
from trunkline_router.generate.sampling import MAX_STOP_CHARS

_MAX_STOP_TOKENS = 4 * MAX_STOP_CHARS + 1  # A character has up to four bytes, and a token at least one.


class MessageReply(Reply):
    def __init__(self, call: MessagesCall, job: GenerateJob) -> None:
        super().__init__(job)
        self._call = call
        self._head = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": job.request.model_name,
        }

    def whole(self) -> Json:
        return {**self._head, "content": list(map(self._content, self.blocks)), **self._stop(), "usage": self._usage()}

    def failure(self, error: HttpError) -> Iterator[Json]:
        yield render_error(error)

    def _start(self) -> Iterator[Json]:
        usage = self._usage() | {"output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def _start_block(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _empty_content(block)}

    def _extend_block(self, block: Block, text: str) -> Iterator[Json]:
        match block.kind:
            case Kind.TEXT:
                yield _delta(block, type="text_delta", text=text)
            case Kind.REASONING:  # An empty delta still keeps the client's idle timeout from firing.
                yield _delta(block, type="thinking_delta", thinking="" if self._call.hides_thinking else text)
            case Kind.CALL:
                yield _delta(block, type="input_json_delta", partial_json=text)

    def _end_block(self, block: Block) -> Iterator[Json]:
        if block.kind is Kind.REASONING:
            yield _delta(block, type="signature_delta", signature=self._signature(block))
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _content(self, block: Block) -> Json:
        content = _empty_content(block)
        match block.kind:
            case Kind.TEXT:
                content["text"] = block.text
            case Kind.REASONING:
                content |= {"thinking": "" if self._call.hides_thinking else block.text}
                content |= {"signature": self._signature(block)}
            case Kind.CALL if block.arguments() is not None:
                content["input"] = msgspec.Raw(block.text)
            case Kind.CALL if self.finish_reason != pb.FINISH_REASON_LENGTH:
                # `input` must be an object, and with an empty one a client would run the tool on its defaults.
                content = {"type": "text", "text": f"{block.name}({block.text})"}
        return content

    def _signature(self, block: Block) -> str:
        """It is never empty, because clients do not send back thinking that has no signature."""
        return hidden_reasoning.pack(block.text if self._call.hides_thinking else "")

    def _stop(self) -> Json:
        sequence = None
        if self.finish_reason == pb.FINISH_REASON_TOOL_CALLS:
            reason = "tool_use"
        elif self.finish_reason == pb.FINISH_REASON_LENGTH:
            request, length = self.job.request, len(self.token_ids)
            # The cap is the request's, or the server's if the context still has room.
            is_at_cap = (
                length == self._call.request.sampling.max_tokens
                or len(request.prompt) + length < request.model.max_model_len
            )
            reason = "max_tokens" if is_at_cap else "model_context_window_exceeded"
        else:
            reason = "stop_sequence" if (sequence := self._stop_sequence()) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_sequence(self) -> str | None:
        """Return the stop string that ended the answer. It was left out of the text, but is in the last tokens."""
        if not (stops := self._call.request.sampling.stop):
            return None
        tokenizer, hidden = self.job.request.model.tokenizer, self.job.request.detokenizer_options.hidden
        # A stop string may name a hidden token, but cannot match a part of one, such as the "|" of "<|im_end|>".
        if named := [stop for stop in stops if tokenizer.special_ids.get(stop) in self.token_ids[-1:]]:
            return named[0]
        tail = tokenizer.decode([token for token in self.token_ids[-_MAX_STOP_TOKENS:] if token not in hidden], False)
        ends = [(tail.index(stop) + len(stop), -len(stop), stop) for stop in stops if stop in tail]
        return min(ends)[-1] if ends else None

    def _usage(self) -> Json:
        """In this API, `input_tokens` leaves out the cached tokens."""
        cached = self.job.output_builder.num_cached
        return {
            "input_tokens": len(self.job.request.prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.token_ids),
        }


def _empty_content(block: Block) -> Json:
    match block.kind:
        case Kind.TEXT:
            return {"type": "text", "text": ""}
        case Kind.REASONING:
            return {"type": "thinking", "thinking": "", "signature": ""}
        case Kind.CALL:
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _delta(block: Block, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
