"""`trunkline bench embed`: concurrent clients send one text per request, and offline loops are the baseline."""

import asyncio
import contextlib
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import uvloop

from trunkline_loadtest.client.addresses import resolve
from trunkline_loadtest.client.http import FAILURES, HttpServer
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.figures import Figure
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.v1 import inference_pb2 as pb
from trunkline_protos.v1.inference_pb2_grpc import InferenceServiceStub
from trunkline_protos.wire import is_loopback

NUM_CLIENTS = 64
SHORT_TOKENS, LONG_TOKENS = 16, 128
_BEST_LOOP = "offline loop"
_SEQUENTIAL_REQUESTS = 30
_WORDS = "the of and to in is was for on as with by he at from his it an are be".split()  # noqa: SIM905 (one token each)


@dataclass(frozen=True, kw_only=True)
class EmbedOptions:
    model: str
    seconds: float
    rounds: int
    tokens: Sequence[int]
    onnx_file: Path | None


def _text(rng: random.Random, tokens: int) -> str:
    return " ".join(rng.choices(_WORDS, k=tokens - 2))  # The tokenizer adds two special tokens.


class _Server:
    def __init__(self, address: str, http: HttpServer | None, model: str, credentials: Credentials) -> None:
        self.address, self._http, self._model, self._metadata = address, http, model, credentials.metadata
        self._channel = credentials.open(grpc.aio, address)
        self._stub: Any = InferenceServiceStub(self._channel)

    async def embed(self, text: str) -> pb.EmbedResponse:
        request = pb.EmbedRequest(model=self._model, texts=[text])
        try:
            reply: pb.EmbedResponse = await self._stub.Embed(request, timeout=120, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise BenchError(f"{self.address}: {error.code().name}: {error.details()}") from None
        return reply

    async def post(self, text: str) -> object:
        """Ask as OpenAI's client does, in base64. A server whose HTTP port is unknown is called over gRPC."""
        if self._http is None:
            return await self.embed(text)
        body = {"model": self._model, "input": text, "encoding_format": "base64"}
        try:
            async with self._http.session.post(f"{self._http.api}/embeddings", json=body) as response:
                data = await response.read()
            if response.status != 200:
                raise BenchError(f"{self._http.url}: HTTP {response.status}: {data[:300]!r}")
            return json.loads(data)["data"][0]["embedding"]
        except FAILURES as error:
            raise BenchError(f"{self._http.url}: {type(error).__name__}: {error}") from None

    async def aclose(self) -> None:
        await self._channel.close()
        if self._http is not None:
            await self._http.aclose()


async def _open(target: str, model: str, credentials: Credentials, progress: Callable[[str], None]) -> _Server:
    server = await resolve(target, credentials)
    address, credentials = server.grpc_address(), server.credentials
    with contextlib.suppress(BenchError):
        return _Server(address, HttpServer(server.url(), credentials, keep_alive=True), model, credentials)
    progress(f"The HTTP port of {address} is unknown, so it is measured over gRPC")
    return _Server(address, None, model, credentials)


async def _load(send: Callable[[str], Awaitable[object]], next_text: Callable[[], str], seconds: float) -> float:
    """Run NUM_CLIENTS clients, and return their texts per second."""

    async def client() -> int:
        count = 0
        while not count or time.perf_counter() - started < seconds:
            await send(next_text())
            count += 1
        return count

    started = time.perf_counter()
    return sum(await asyncio.gather(*(client() for _ in range(NUM_CLIENTS)))) / (time.perf_counter() - started)


def measure(
    targets: Sequence[str], credentials: Credentials, options: EmbedOptions, progress: Callable[[str], None]
) -> list[Figure]:
    async def run() -> list[Figure]:
        async with contextlib.AsyncExitStack() as stack:
            servers: dict[str, _Server] = {}
            for target in targets:
                server = await _open(target, options.model, credentials, progress)
                stack.push_async_callback(server.aclose)
                servers.setdefault(server.address, server)
            return await _measure(list(servers.values()), options, progress)

    return uvloop.run(run())


async def _measure(servers: list[_Server], options: EmbedOptions, progress: Callable[[str], None]) -> list[Figure]:
    rng, first, values = random.Random(0), servers[0], defaultdict[tuple[str, str], list[float]](list)
    name, loops = (await first.embed("a")).model, {}
    for server in servers:
        await _check_length(server, max(options.tokens))
    if is_loopback(first.address.rpartition(":")[0]):
        from trunkline_loadtest.bench.baselines import offline_loops  # It imports torch and transformers.

        loops = offline_loops.load_loops(name, options.onnx_file, progress)
    for tokens in options.tokens:
        next_text, figure = partial(_text, rng, tokens), f"{tokens}-token texts a second"
        batches = {}
        for library, loop in loops.items():
            batches[library] = batch = offline_loops.best_batch(loop, next_text, tokens, options.seconds / 2)
            values[library, f"best batch size, {tokens} tokens"].append(len(batch))
        for round_index in range(options.rounds):
            progress(f"{tokens} tokens, round {round_index + 1}/{options.rounds}")
            await asyncio.sleep(0.01)  # Lets the clients notice connections that closed while the loops ran.
            for server in servers:
                values[server.address, figure].append(await _load(server.post, next_text, options.seconds))
            for library, loop in loops.items():
                values[library, figure].append(offline_loops.texts_per_second(loop, batches[library], options.seconds))
        others = [server.address for server in servers[1:]]
        if loops:
            values[_BEST_LOOP, figure] = max((values[library, figure] for library in loops), key=statistics.median)
            others.append(_BEST_LOOP)
        for other in others:
            ratio = f"throughput over that of {other}" + ("" if tokens == SHORT_TOKENS else f", {tokens} tokens")
            speeds = zip(values[first.address, figure], values[other, figure], strict=True)
            values[first.address, ratio] = [ours / theirs for ours, theirs in speeds]
    for figure, value in (await _batching(first, rng, options.seconds / 2)).items():
        values[first.address, figure].append(value)
    return [Figure.measured(scenario, figure, each) for (scenario, figure), each in sorted(values.items())]


async def _check_length(server: _Server, tokens: int) -> None:
    """A server that truncates would do less work than the loops. Some tokenizers add no special tokens."""
    if (found := (await server.embed(_text(random.Random(0), tokens))).usage.prompt_tokens) < tokens - 2:
        raise BenchError(f"{server.address} truncates texts of {tokens} tokens to {found}; lower --tokens")


async def _batching(server: _Server, rng: random.Random, seconds: float) -> dict[str, float]:
    """Measure what only gRPC's replies tell: the padding, and the wait in the batcher's queue."""
    counts: list[tuple[int, int]] = []

    async def send(text: str) -> None:
        reply = await server.embed(text)
        counts.append((reply.usage.prompt_tokens, reply.batching.padding_tokens))

    await _load(send, lambda: _text(rng, rng.randint(4, LONG_TOKENS)), seconds)
    tokens, padding = map(sum, zip(*counts, strict=True))
    waits = [(await server.embed(_text(rng, SHORT_TOKENS))).batching.wait_seconds for _ in range(_SEQUENTIAL_REQUESTS)]
    return {
        f"share of padding, 4 to {LONG_TOKENS} tokens": padding / (tokens + padding),
        "ms that a lone request waits, median": 1000 * statistics.median(waits),
    }
