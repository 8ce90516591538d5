"""Measures chats about images: a second question, a burst against transformers, and text streams beside a burst."""

import asyncio
import base64
import contextlib
import io
import itertools
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trunkline_loadtest.bench.processes import Program, local_servers, wait_until_serving
from trunkline_loadtest.bench.synthetic.pictures import random_picture
from trunkline_loadtest.client.http import HttpServer
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.reporting.figures import Figure

_QUESTIONS = "Describe this image.", "Which colors does it have?"
_BURST_IMAGES = 8
_PICTURE_SIZE = 640, 480
_NUM_STREAMS = 4
_STREAM_TOKENS = 256

Chat = tuple[bytes, str]  # An image's file, and a question.


@dataclass(frozen=True, kw_only=True)
class ImagesConfig:
    model: str
    checks: Sequence[str]
    processor_options: Mapping[str, Any]
    batch_sizes: Sequence[int]  # For transformers.
    max_tokens: int
    itl_p95: float
    repeat: int
    threads: int


async def measure(config: ImagesConfig, program: Program, progress: Callable[[str], None]) -> list[Figure]:
    """Every round has new images, so that none finds an earlier round's in a cache."""
    seeds, figures = itertools.count(), list[Figure]()

    def new_chats(num_images: int) -> list[Chat]:
        files = [random_picture(next(seeds), *_PICTURE_SIZE) for _ in range(num_images)]
        return [(data, question) for question in _QUESTIONS for data in files]

    def add(check: str, name: str, values: Sequence[float]) -> None:
        figures.append(Figure.measured(check, name, list(values)))

    if {"second-question", "burst"} & set(config.checks):
        progress("Starting a router and a worker")
        async with _serving(config, program, new_chats(1)[0]) as server:
            if "second-question" in config.checks:
                rounds = [[await _first_token(server, chat) for chat in new_chats(1)] for _ in range(config.repeat)]
                add("second-question", "first TTFT, ms", [1000 * first for first, _ in rounds])
                add("second-question", "second TTFT, ms", [1000 * second for _, second in rounds])
                add("second-question", "speedup", [first / second for first, second in rounds])
            count = config.repeat if "burst" in config.checks else 0
            own = [await _burst(server, new_chats(_BURST_IMAGES), config.max_tokens) for _ in range(count)]
        if own:
            add("burst", "Trunkline, s", own)
            progress("Running transformers")
            loops = await asyncio.to_thread(_time_transformers, config, new_chats(_BURST_IMAGES))
            for size, seconds in loops.items():
                add("burst", f"transformers in batches of {size}, s", [seconds])
            add("burst", "speedup", [min(loops.values()) / each for each in own])
    if "streams" in config.checks:
        progress("Starting a router and a worker with --itl-p95")
        async with _serving(config, program, new_chats(1)[0], f"--itl-p95={config.itl_p95}s") as server:
            beside = [await _beside_streams(server, new_chats(_BURST_IMAGES), config) for _ in range(config.repeat)]
        add("streams", "burst, s", [seconds for seconds, _ in beside])
        add("streams", "P95 inter-token latency, ms", [1000 * p95 for _, p95 in beside])
        add("streams", "P95 over --itl-p95", [p95 / config.itl_p95 for _, p95 in beside])
    return figures


@contextlib.asynccontextmanager
async def _serving(config: ImagesConfig, program: Program, warm_up: Chat, *flags: str) -> AsyncIterator[HttpServer]:
    async with local_servers(program, ["bench"]) as servers:
        options = f"--mm-processor-kwargs={json.dumps(config.processor_options)}"
        worker = servers.start_worker([config.model], options, f"--threads={config.threads}", *flags)
        router = servers.start_router([worker])
        await wait_until_serving(router, worker, 1)
        await _first_token(router.http, warm_up)
        yield router.http


def _content(chat: Chat) -> list[dict[str, Any]]:
    url = f"data:image/jpeg;base64,{base64.b64encode(chat[0]).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": chat[1]}]


async def _token_times(server: HttpServer, content: object, max_tokens: int) -> AsyncGenerator[float]:
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "return_token_ids": True}
    async with server.session.post(f"{server.api}/chat/completions", json=body) as response:
        if response.status != 200:
            raise BenchError(f"HTTP {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                if "error" in (event := json.loads(line[6:])):
                    raise BenchError(f"a stream failed: {event['error']}")
                for _ in (token for choice in event["choices"] for token in choice.get("token_ids") or ()):
                    yield time.perf_counter()


async def _first_token(server: HttpServer, chat: Chat) -> float:
    began = time.perf_counter()
    return min([each async for each in _token_times(server, _content(chat), 1)]) - began


async def _burst(server: HttpServer, chats: Sequence[Chat], max_tokens: int) -> float:
    async def ask(chat: Chat) -> None:
        if (count := len([each async for each in _token_times(server, _content(chat), max_tokens)])) != max_tokens:
            raise BenchError(f"an answer has {count} tokens, not {max_tokens}")

    began = time.perf_counter()
    await asyncio.gather(*map(ask, chats))
    return time.perf_counter() - began


async def _beside_streams(server: HttpServer, chats: Sequence[Chat], config: ImagesConfig) -> tuple[float, float]:
    """Return a burst's time, and the P95 of the gaps in text streams that run all through it."""
    gaps, started = list[float](), [asyncio.Event() for _ in range(_NUM_STREAMS)]

    async def stream(index: int) -> None:
        try:
            while True:
                last = None
                async with contextlib.aclosing(_token_times(server, f"Tell story {index}.", _STREAM_TOKENS)) as times:
                    async for now in times:
                        started[index].set()
                        gaps.extend([now - last] if last else [])
                        last = now
        finally:
            started[index].set()

    streams = [asyncio.create_task(stream(index)) for index in range(_NUM_STREAMS)]
    try:
        await asyncio.gather(*(each.wait() for each in started))
        gaps.clear()
        seconds = await _burst(server, chats, config.max_tokens)
        for failed in (each for each in streams if each.done()):
            failed.result()
    finally:
        for each in streams:
            each.cancel()
        await asyncio.wait(streams)
    return seconds, float(np.percentile(gaps, 95))


def _time_transformers(config: ImagesConfig, chats: Sequence[Chat]) -> dict[int, float]:
    """Time a loop over the same work for each batch size, in bfloat16 if the CPU has instructions for it."""
    import torch
    import transformers
    from PIL import Image

    torch.set_num_threads(config.threads)
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(config.model, dtype=dtype)
    auto_processor: Any = transformers.AutoProcessor
    processor = auto_processor.from_pretrained(config.model, padding_side="left")

    def answer(batch: Sequence[Chat], count: int) -> None:
        contents = [[{"type": "image"}, {"type": "text", "text": question}] for _, question in batch]
        messages = [[{"role": "user", "content": content}] for content in contents]
        texts = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        images = [[Image.open(io.BytesIO(data))] for data, _ in batch]
        inputs = processor(text=texts, images=images, padding=True, return_tensors="pt", **config.processor_options)
        model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)

    answer(chats[:1], 2)
    seconds = {}
    for size in config.batch_sizes:
        began = time.perf_counter()
        for start in range(0, len(chats), size):
            answer(chats[start : start + size], config.max_tokens)
        seconds[size] = time.perf_counter() - began
    return seconds
