"""The worker of `trunkline bench router`. It computes nothing, and sends one token for each stream in each step."""

import asyncio
import random
import string
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import grpc
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trunkline_protos.hashes import files_digest
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1 import worker_pb2, worker_pb2_grpc
from trunkline_protos.wire import HEARTBEAT_SECONDS, PROTOCOL_VERSION
from trunkline_worker.service.outbox import joined_messages

MODEL = "instant"
_TEMPLATE = b"{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
_NUM_WORDS = 8192
_SPELLED = ("\n", '"', "é", "雨", "🦊")  # A token for each byte, so some characters are split, and some need escaping.


@cache
def script() -> tuple[Tokenizer, list[int]]:
    """Return a byte-level tokenizer, and the tokens that the worker generates. A request's seed is where it starts."""
    rng = random.Random(0)
    words = ["Ġ" + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(_NUM_WORDS)]
    tokens = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    token_ids: list[int] = []
    for word in words:
        token_ids.append(vocabulary[word])
        if rng.random() < 0.05:
            token_ids += tokenizer.encode(rng.choice(_SPELLED)).ids
    return tokenizer, token_ids


@dataclass(frozen=True, kw_only=True)
class Steps:
    """An order to run steps, once `num_streams` requests have arrived."""

    num_streams: int
    count: int = 1
    seconds_apart: float = 0.0


class InstantWorker(worker_pb2_grpc.WorkerServiceServicer):
    """Serves one router. Like a real worker, it joins the steps that the router has not read yet."""

    def __init__(self) -> None:
        tokenizer, self._script = script()
        self._vocab_size = tokenizer.get_vocab_size()
        self._files = {"tokenizer.json": tokenizer.to_str().encode(), "chat_template.jinja": _TEMPLATE}
        self._outbox: asyncio.Queue[worker_pb2.WorkerMessage | None] = asyncio.Queue()
        self._acknowledged = 0
        self._remaining: dict[int, list[int]] = {}  # The tokens left to generate, last first, by request id.

    async def run(self, steps: Steps) -> float:
        """Run the steps on schedule, however far behind the router is. Returns the time of the first."""
        while len(self._remaining) < steps.num_streams:
            await asyncio.sleep(0.01)
        start = time.monotonic()
        for index in range(steps.count):
            await asyncio.sleep(start + index * steps.seconds_apart - time.monotonic())
            self._step()
        return start

    def _step(self) -> None:
        message = worker_pb2.WorkerMessage(step=worker_pb2.Step(acknowledged_request_id=self._acknowledged))
        add = message.step.outputs.add
        for request_id, tokens in list(self._remaining.items()):
            output = add(request_id=request_id, token_ids=[tokens.pop()])
            if not tokens:
                output.finish_reason = pb.FINISH_REASON_LENGTH
                del self._remaining[request_id]
        self._outbox.put_nowait(message)

    async def Connect(self, request_iterator: Any, context: Any) -> AsyncIterator[worker_pb2.WorkerMessage]:
        model = worker_pb2.LanguageModel(name=MODEL, max_model_len=1 << 20, vocab_size=self._vocab_size, page_size=16)
        model.max_num_seqs, model.tokenizer_digest = 1 << 20, files_digest(self._files)
        info = pb.WorkerInfo(kv_cache_tokens=1 << 30)
        yield worker_pb2.WorkerMessage(
            hello=worker_pb2.Hello(protocol_version=PROTOCOL_VERSION, language_model=model, info=info)
        )
        yield worker_pb2.WorkerMessage(snapshot=worker_pb2.Snapshot(last=True))
        tasks = asyncio.create_task(self._read(request_iterator)), asyncio.create_task(self._send_heartbeats())
        try:
            async for message in joined_messages(self._outbox):
                yield message
        finally:
            for task in tasks:
                task.cancel()

    async def FetchTokenizer(self, request: Any, context: Any) -> AsyncIterator[worker_pb2.FileChunk]:
        for name, data in self._files.items():
            yield worker_pb2.FileChunk(name=name, data=data)

    async def PutImage(self, request: Any, context: Any) -> worker_pb2.PutImageResponse:
        return worker_pb2.PutImageResponse()

    async def Infer(self, request: Any, context: Any) -> NoReturn:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "the benchmark's worker supports only generation")
        raise AssertionError

    Statistics = ReadMetrics = Infer
    InferStream: Any = Infer

    async def _send_heartbeats(self) -> None:
        while True:
            step = worker_pb2.Step(acknowledged_request_id=self._acknowledged)
            self._outbox.put_nowait(worker_pb2.WorkerMessage(step=step))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _read(self, messages: AsyncIterator[worker_pb2.RouterMessage]) -> None:
        async for message in messages:
            for command in message.commands:
                if command.HasField("submit"):
                    sampling = command.submit.sampling
                    self._remaining[command.request_id] = self._script[sampling.seed :][: sampling.max_tokens][::-1]
                    self._acknowledged = command.request_id
