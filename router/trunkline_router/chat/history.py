"""Adapts a chat's roles, earlier tool calls, results and reasoning to what the model's template accepts."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

from trunkline_router.chat import formats
from trunkline_router.chat.chat_format import ChatFormat
from trunkline_router.chat.formats import BareKeyArguments, TaggedArguments
from trunkline_router.chat.tool_text import write_calls
from trunkline_router.text.cancellation import stop_if_cancelled

_Json = dict[str, Any]
_ACKNOWLEDGMENT = "OK."  # Some templates reject an empty message.


def adapt_history(messages: list[_Json], chat_format: ChatFormat) -> list[_Json]:
    """Return the messages for the template. The given ones may be changed."""
    tools = chat_format.tool_format
    if tools in (formats.MISTRAL, formats.MISTRAL_ARGS):
        _use_mistral_ids(messages)
    elif tools is formats.KIMI:
        _use_kimi_ids(messages)
    elif tools is formats.LLAMA and chat_format.traits.renders_calls:
        messages = list(_one_call_each(messages))
    elif tools is formats.HARMONY:
        messages = list(_harmony_messages(messages))
    for message in messages:
        if message["role"] == "developer" and not chat_format.traits.renders_developer:
            message["role"] = "system"
        if "tool_calls" in message:
            _adapt_calls(message, chat_format)
    if chat_format.traits.wants_reply_to_results:
        messages = list(_with_replies(messages))
    return messages if chat_format.traits.renders_results else list(_results_as_text(messages))


def _adapt_calls(message: _Json, chat_format: ChatFormat) -> None:
    tools, traits = chat_format.tool_format, chat_format.traits
    functions = [call["function"] for call in message["tool_calls"]]
    # These formats may have no way to write half of a JSON object.
    needs_object = isinstance(tools.body, TaggedArguments | BareKeyArguments) or tools is formats.UNSUPPORTED
    for function in functions:
        stop_if_cancelled()
        if isinstance(function["arguments"], str) and needs_object:
            function["arguments"] = {}
        if isinstance(function["arguments"], dict) and traits.wants_json_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if not traits.renders_calls:
        del message["tool_calls"]
        calls = write_calls(tools, ((function["name"], function["arguments"]) for function in functions))
        message["content"] = "\n".join(filter(None, [message["content"], calls]))
    elif traits.wants_null_content:
        message["content"] = None


def _use_mistral_ids(messages: list[_Json]) -> None:
    """Mistral's templates require ids of exactly nine letters and digits."""
    for message in messages:
        for owner, key in (*((call, "id") for call in message.get("tool_calls", ())), (message, "tool_call_id")):
            if key in owner and not re.fullmatch("[A-Za-z0-9]{9}", owner[key]):
                owner[key] = hashlib.sha256(owner[key].encode()).hexdigest()[:9]


def _use_kimi_ids(messages: list[_Json]) -> None:
    """Kimi's template writes only a call's id, which must have the tool's name and the call's number in the chat."""
    numbers, unanswered = count(), defaultdict[str, deque[str]](deque)
    for message in messages:
        if "tool_calls" in message:
            unanswered.clear()
        for call in message.get("tool_calls", ()):
            given, call["id"] = call["id"], f"functions.{call['function']['name']}:{next(numbers)}"
            unanswered[given].append(call["id"])
        if message["role"] == "tool" and (ids := unanswered.get(message.get("tool_call_id", ""))):
            message["tool_call_id"] = ids.popleft()


def _one_call_each(messages: list[_Json]) -> Iterator[_Json]:
    """Split a turn with several tool calls. Llama's template rejects it, although the model generates such turns."""
    for message in messages:
        calls = message.get("tool_calls", [])
        yield message | {"tool_calls": calls[:1]} if calls else message
        yield from ({"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:])


def _harmony_messages(messages: list[_Json]) -> Iterator[_Json]:
    """Harmony's template renders one call for each message, and takes a result to belong to the call just before it."""
    waiting: list[_Json] = []  # The calls of the last assistant turn.
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        results = defaultdict[str, deque[_Json]](deque)
        for message in run:
            if is_result:
                results[message.get("tool_call_id", "")].append(message)
                continue
            yield from waiting
            waiting, thinking = [], message.pop("reasoning_content", "")
            if calls := message.get("tool_calls"):
                waiting = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls]
                # It writes the content of such a message as reasoning, and rejects a message that has both.
                waiting[0]["thinking"] = "\n\n".join(filter(None, [thinking, message["content"]]))
            else:
                yield message | {"thinking": thinking} if thinking else message
        if is_result:
            for message in waiting:
                yield message
                if answers := results.get(message["tool_calls"][0]["id"]):
                    yield answers.popleft()
            waiting = []
            yield from (message for answers in results.values() for message in answers)
    yield from waiting


def _with_replies(messages: list[_Json]) -> Iterator[_Json]:
    """End the assistant's turn before a user's message that interrupts its tool calls.

    Adding the message to the tool's result would make the user's words look like the tool's.
    """
    is_calling = has_replied = False
    for message in messages:
        if is_calling and not has_replied and message["role"] == "user":
            yield {"role": "assistant", "content": _ACKNOWLEDGMENT}
        is_calling = message["role"] == "tool" or "tool_calls" in message
        if not is_calling:  # The template takes a message of text before the calls as the assistant's turn.
            has_replied = message["role"] == "assistant"
        yield message


def _results_as_text(messages: list[_Json]) -> Iterator[_Json]:
    """Write each run of results as a user message. A user's next message joins it, as roles may have to alternate."""
    results: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        if results and message["role"] == "user":
            message["content"] = "\n".join([*results, message["content"]])
        elif results:
            yield {"role": "user", "content": "\n".join(results)}
        results = []
        yield message
    if results:
        yield {"role": "user", "content": "\n".join(results)}
