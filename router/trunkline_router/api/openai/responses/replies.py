"""Writes an answer as a response of the Responses API, or as its stream of events."""

import secrets
import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, count

import msgspec

from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_router.api.agent import hidden_reasoning
from trunkline_router.api.agent.bodies import Json
from trunkline_router.api.agent.reply import Block, Kind, Reply
from trunkline_router.api.http_errors import HttpError
from trunkline_router.api.openai.responses.errors import render_error
from trunkline_router.api.openai.responses.requests import ResponsesCall
from trunkline_router.api.openai.responses.tools import CallType
from trunkline_router.chat.conversation import TOOL_INPUT
from trunkline_router.generate.job import GenerateJob
from trunkline_router.generate.reply_memory import TEXT_COPIES

_ID_PREFIXES = {
    Kind.REASONING: "rs",
    Kind.TEXT: "msg",
    CallType.FUNCTION: "fc",
    CallType.CUSTOM: "ctc",
    CallType.SEARCH: "tsc",
}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # Codex retries the default, server_error.


class ResponseReply(Reply):
    def __init__(self, call: ResponsesCall, job: GenerateJob) -> None:
        super().__init__(job)
        self._call = call
        self._id = secrets.token_hex(16)
        self._created = int(time.time())
        self._sequence_numbers = count()
        job.request.reply_memory.take(TEXT_COPIES * sum(map(len, call.echo.values())))

    def whole(self) -> Json:
        is_cut = self.finish_reason == pb.FINISH_REASON_LENGTH
        return self._response("incomplete" if is_cut else "completed") | {
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": self._usage(),
        }

    def failure(self, error: HttpError) -> Iterator[Json]:
        """OpenAI's SDKs raise at the first event, because it has an `error`. Codex reads the second."""
        details = render_error(error)["error"]
        yield self._event(
            "error", code=details["code"], message=details["message"], param=details["param"], error=details
        )
        failure = {"code": _FAILURE_CODES.get(error.status, "server_error"), "message": details["message"]}
        yield self._event("response.failed", response=self._response("failed") | {"error": failure})

    def _start(self) -> Iterator[Json]:
        for name in ("response.created", "response.in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def _start_block(self, block: Block) -> Iterator[Json]:
        yield self._event("response.output_item.added", output_index=block.index, item=self._empty_item(block))
        if block.kind is not Kind.CALL:
            yield self._part_event("content_part.added", block, part=_part(block, ""))

    def _extend_block(self, block: Block, text: str) -> Iterator[Json]:
        match self._type_of(block):
            case Kind.TEXT:
                yield self._part_event("output_text.delta", block, delta=text, logprobs=[])
            case Kind.REASONING:
                yield self._part_event("reasoning_text.delta", block, delta=text)
            case CallType.FUNCTION:
                yield self._item_event("function_call_arguments.delta", block, delta=text)

    def _end_block(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        match self._type_of(block):
            case Kind.TEXT:
                yield self._part_event("output_text.done", block, text=block.text, logprobs=[])
            case Kind.REASONING:
                yield self._part_event("reasoning_text.done", block, text=block.text)
            case CallType.FUNCTION:
                yield self._item_event("function_call_arguments.done", block, name=item["name"], arguments=block.text)
            case CallType.CUSTOM:  # The model wrote the input as a JSON string, so it is known only now.
                yield self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
                yield self._item_event("custom_tool_call_input.done", block, input=item["input"])
        if block.kind is not Kind.CALL:
            yield self._part_event("content_part.done", block, part=item["content"][0])
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _end(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(f"response.{response['status']}", response=response)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, kind: str, block: Block, /, **fields: object) -> Json:
        return self._event(f"response.{kind}", item_id=self._item_id(block), output_index=block.index, **fields)

    def _part_event(self, kind: str, block: Block, /, **fields: object) -> Json:
        return self._item_event(kind, block, content_index=0, **fields)

    def _response(self, status: str) -> Json:
        request = self.job.request
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": request.model_name,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "previous_response_id": None,
            "truncation": "disabled",
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            **self._call.echo,
        }

    def _type_of(self, block: Block) -> Kind | CallType:
        return self._call.targets[block.name].call_type if block.kind is Kind.CALL else block.kind

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._type_of(block)]}_{self._id}{block.index}"

    def _empty_item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "in_progress"}
        if block.kind is Kind.TEXT:
            return item | {"type": "message", "role": "assistant", "content": []}
        if block.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": []}
        call_type, name, namespace = self._call.targets[block.name]
        item |= {"type": call_type.value, "call_id": block.call_id}
        if call_type is CallType.SEARCH:
            return item | {"execution": "client", "arguments": {}}
        item |= {"name": name, "input" if call_type is CallType.CUSTOM else "arguments": ""}
        return item | {"namespace": namespace} if namespace else item

    def _item(self, block: Block) -> Json:
        item = self._empty_item(block)
        if block.kind is not Kind.CALL:
            is_whole = self.finish_reason != pb.FINISH_REASON_LENGTH or block is not self.blocks[-1]
            item["content"] = [_part(block, block.text)]
            if block.kind is Kind.REASONING and self._call.packs_reasoning:
                item["encrypted_content"] = hidden_reasoning.pack(block.text)
        else:
            is_whole = (arguments := block.arguments()) is not None
            match self._type_of(block):
                case CallType.FUNCTION:
                    item["arguments"] = block.text
                case CallType.CUSTOM:
                    item["input"] = _custom_input(block, arguments or {})
                case CallType.SEARCH if is_whole:
                    item["arguments"] = msgspec.Raw(block.text)
        return item | {"status": "completed" if is_whole else "incomplete"}

    def _usage(self) -> Json:
        prompt_tokens = len(self.job.request.prompt)
        return {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.job.output_builder.num_cached, "cache_write_tokens": 0},
            "output_tokens": len(self.token_ids),
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": prompt_tokens + len(self.token_ids),
        }

    def _reasoning_tokens(self) -> int:
        """Count the tokens up to the end of the reasoning, which the parser returns only as text."""
        if not (reasoning := b"".join(block.data for block in self.blocks if block.kind is Kind.REASONING)):
            return 0
        pieces = list(map(self.job.request.model.tokenizer.pieces.raw, self.token_ids))
        end = max(0, b"".join(pieces).find(reasoning)) + len(reasoning)
        return min(len(pieces), 1 + bisect_left(list(accumulate(map(len, pieces))), end))


def _part(block: Block, text: str) -> Json:
    if block.kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(block: Block, arguments: Json) -> str:
    """Without its one string argument, the tool gets what the model did write, and can say what is wrong."""
    text = arguments.get(TOOL_INPUT)
    return text.encode(errors="replace").decode() if isinstance(text, str) else block.text
