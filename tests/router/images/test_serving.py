"""Images through every API, to real workers with a tiny Qwen3-VL."""

import asyncio
import contextlib
import io

import anthropic
import openai
import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

from tests.support import CACHE_DIR
from tests.support.checkpoints import reference_model
from tests.support.cluster import ANY_PORTS, read_metrics, until
from tests.support.images import anthropic_parts, chat_parts, data_url, grpc_parts, image_file, responses_parts
from tests.support.vision_models import reference_inputs, save_vision_model
from trunkline.llm.requests import chat_request
from trunkline_protos.errors import TrunklineError
from trunkline_protos.load import Speeds
from trunkline_router.api.content import left_out
from trunkline_router.generate import images
from trunkline_router.workers.images import ImageSender
from trunkline_worker.config import EngineConfig, ServiceConfig, WorkerConfig
from trunkline_worker.server import Worker
from trunkline_worker.startup.models import load_models

ONE, TWO = image_file(60, 40), image_file(60, 40, seed=1)
PARTS = "Compare", ONE, "with", TWO
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


@pytest.fixture
def start(cluster, folder, steady_speeds):
    """Returns a function that starts a router, and a worker for each set of flags. It returns the workers."""

    async def start(*flag_sets, **router):
        steady_speeds(Speeds(step_seconds=1e-3, token_seconds=1e-3))
        await cluster.add_router(max_queue_seconds=1e6, **router)
        workers = []
        for flags in flag_sets or [{}]:
            engine = EngineConfig(
                "", CACHE_DIR, device="cpu", kernels="torch", threads=1, kv_cache_tokens=1024, **flags
            )
            config = WorkerConfig(models=(str(folder),), engine=engine)
            workers.append(worker := Worker(lambda config=config: load_models(config), ServiceConfig()))
            worker.stack = await cluster.stack.enter_async_context(contextlib.AsyncExitStack())
            await worker.stack.enter_async_context(worker.running(ANY_PORTS))
            await worker.wait_loaded()
            cluster.router.add_worker(worker.endpoint.grpc_address)
        await until(lambda: len(cluster.connections()) == len(workers))
        return workers

    return start


def user(content):
    return [{"role": "user", "content": content}]


async def ask(cluster, *parts, **options):
    return await cluster.client.generate([{"role": "user", "parts": grpc_parts(*parts)}], **GREEDY | options)


async def metric(cluster, name):
    return (await read_metrics(cluster.router.endpoint.http_address))[f"trunkline_router_{name}"]


async def test_every_api_gives_the_answer_of_transformers_and_each_file_travels_once(cluster, folder, start):
    await start()
    pillow = [each if isinstance(each, str) else Image.open(io.BytesIO(each)) for each in PARTS]
    inputs = reference_inputs(folder, *pillow)
    prompt = inputs["input_ids"][0].tolist()
    with torch.no_grad():
        expected = reference_model(folder).generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=None)
    (choice,) = (await ask(cluster, *PARTS)).choices
    assert prompt + list(choice.token_ids) == expected[0].tolist()

    sdk, root = cluster.sdk(), f"http://{cluster.router.endpoint.http_address}"
    chat = await sdk.chat.completions.create(model="", messages=user(chat_parts(*PARTS)), max_tokens=6, temperature=0)
    given = user(responses_parts(*PARTS))
    response = await sdk.responses.create(model="", input=given, max_output_tokens=6, temperature=0)
    async with anthropic.AsyncAnthropic(base_url=root, api_key="-", max_retries=0) as client:
        body = {"model": str(folder), "messages": user(anthropic_parts(*PARTS))}
        message = await client.messages.create(**body, max_tokens=6, extra_body={"temperature": 0})
        counted = await client.messages.count_tokens(**body)
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image_pil", "image_pil": each}
        for each in pillow
    ]
    from_library = chat_request({"messages": user(parts), "max_tokens": 6, "temperature": 0}, {}, 1024)
    assert {chat.choices[0].message.content, response.output_text, message.content[0].text} == {choice.text}
    assert counted.input_tokens == chat.usage.prompt_tokens == len(prompt)
    assert chat.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16
    assert (await cluster.post("/tokenize", {"messages": user(chat_parts(*PARTS))}))[1]["tokens"] == prompt
    assert (await metric(cluster, "images_total"), await metric(cluster, "images_sent_total")) == (8, 2)
    assert await metric(cluster, "image_sent_bytes_total") == len(ONE) + len(TWO)
    assert (await cluster.stub().Generate(from_library)).choices[0].token_ids == choice.token_ids
    await until(lambda: not cluster.router.dispatcher.images.held_bytes.total)

    # A tool's image is read too, in its place.
    result = {"type": "tool_result", "tool_use_id": "1", "content": anthropic_parts(*PARTS)}
    output = {"type": "function_call_output", "call_id": "1", "output": responses_parts(*PARTS)}
    _, reply = await cluster.post("/tokenize", {"messages": [{"role": "tool", "content": chat_parts(*PARTS)}]})
    counts = [
        (await cluster.post("/v1/messages/count_tokens", {"model": "", "messages": user([result])}))[1],
        (await cluster.post("/v1/responses/input_tokens", {"input": [output]}))[1],
    ]
    assert [each["input_tokens"] for each in counts] == [reply["count"]] * 2
    image_token = max(prompt, key=prompt.count)
    assert reply["tokens"].count(image_token) == prompt.count(image_token)


async def test_a_bad_request_fails_alone_and_names_its_cause(cluster, start, monkeypatch):
    await start({"limit_mm_per_prompt": {"image": 2}})
    part, url = "messages[0].content[0]", f"http://{cluster.router.endpoint.http_address}/image.png"
    cases = [
        (chat_parts(b"GIF89a"), {}, part, "image 1 is a damaged GIF"),
        (chat_parts(ONE[:-500]), {}, part, "cannot be decoded"),
        (chat_parts(ONE, ONE, ONE), {}, "messages[0].content[2]", "up to 2 images"),
        (chat_parts(ONE, detail="huge"), {}, part, "detail"),
        ([{"type": "image_url", "image_url": url}], {}, part, "--allowed-media-domains"),
        ([{"type": "image_url", "uuid": "a"}], {}, part, "is empty"),
        ([{"type": "video_url", "video_url": {"url": url}}], {}, f"{part}.type", "'video_url'"),
        ([{"type": "input_audio", "input_audio": {}}], {}, f"{part}.type", "'input_audio'"),
        (chat_parts(ONE), {"mm_processor_kwargs": {"max_pixels": 99999}}, "mm_processor_kwargs", "and the server 40"),
        (chat_parts(ONE), {"mm_processor_kwargs": "{}"}, "mm_processor_kwargs", "object"),
        (chat_parts(ONE), {"media_io_kwargs": {"image": {"a": 1}}}, "mm_processor_kwargs", "media_io_kwargs"),
    ]
    calls = (cluster.post("/v1/chat/completions", {"messages": user(each), **more}) for each, more, *_ in cases)
    good, *replies = await asyncio.gather(ask(cluster, ONE), *calls)
    assert len(good.choices[0].token_ids) == 6
    for (status, reply), (*_, field, problem) in zip(replies, cases, strict=True):
        assert (status, reply["error"]["param"]) == (400, field)
        assert problem in reply["error"]["message"]

    smaller = await ask(cluster, ONE, image_options={"max_pixels": 512})
    assert smaller.usage.prompt_tokens < good.usage.prompt_tokens
    monkeypatch.setattr(images, "MAX_CHAT_IMAGE_BYTES", len(ONE))
    with pytest.raises(TrunklineError, match="MiB in all"):
        await ask(cluster, ONE, TWO)
    await until(lambda: not cluster.router.dispatcher.images.held_bytes.total)


@pytest.mark.parametrize(
    ("name", "value"), [("chat_template_content_format", "string"), ("media_io_kwargs", {"image": {"a": 1}})]
)
async def test_a_flag_that_is_not_obeyed_for_images_refuses_them_and_leaves_text_alone(cluster, start, name, value):
    await start(**{name: value})
    for path in ("/v1/chat/completions", "/tokenize"):
        status, reply = await cluster.post(path, {"messages": user(chat_parts("Look", ONE))})
        assert (status, reply["error"]["param"]) == (400, "messages[0].content[1]")
        assert f"--{name.replace('_', '-')}" in reply["error"]["message"]
    assert len((await ask(cluster, "Only text")).choices[0].token_ids) == 6


async def test_a_listed_host_is_fetched_and_images_are_charged(cluster, start):
    async def image(_):
        return web.Response(body=ONE)

    app = web.Application()
    app.router.add_get("/", image)
    host = await cluster.stack.enter_async_context(TestServer(app, host="127.0.0.1"))
    await start(allowed_media_domains=[f"127.0.0.1:{host.port}"])
    charges, dispatcher = [], cluster.router.dispatcher
    dispatcher._on_charge = lambda _, tokens: charges.append(tokens)
    replies = [
        await cluster.client.generate([{"role": "user", "parts": [{"image": {"url": url}}]}], **GREEDY)
        for url in (str(host.make_url("/")), data_url(ONE))
    ]
    assert replies[0].choices == replies[1].choices
    await until(lambda: not dispatcher.jobs)
    image_tokens = await metric(cluster, "image_tokens_total")
    assert sum(charges) == pytest.approx(2 * (replies[0].usage.prompt_tokens + 6) + image_tokens)


async def test_a_chat_returns_to_its_worker_and_moves_only_to_one_that_reads_images(cluster, start, monkeypatch):
    text_only, *others = await start({"language_model_only": True}, {}, {})
    first = await ask(cluster, ONE, "What is it?")
    later = await ask(cluster, ONE, "What color is it?")
    assert later.routing.worker == first.routing.worker != text_only.endpoint.grpc_address
    assert later.usage.cached_tokens == later.routing.predicted_cached_tokens > 0

    # The worker that asks for the next file is stopped before it gets it.
    asked, deliver = asyncio.Event(), ImageSender._try

    async def hold(*_):
        asked.set()
        await asyncio.Future()

    monkeypatch.setattr(ImageSender, "_try", hold)
    moving = asyncio.create_task(ask(cluster, TWO))
    await asked.wait()
    monkeypatch.setattr(ImageSender, "_try", deliver)
    (address,) = (each.address for each in cluster.connections() if each.receivers)
    others.sort(key=lambda each: each.endpoint.grpc_address != address)
    await others[0].stack.aclose()
    moved = await moving
    assert (moved.routing.moves, moved.routing.worker) == (1, others[1].endpoint.grpc_address)
    assert moved.choices == (await ask(cluster, TWO, cache_salt="fresh")).choices

    await others[1].stack.aclose()
    await until(lambda: len(cluster.connections()) == 1)
    with pytest.raises(openai.BadRequestError, match="images are not supported by this model"):
        await cluster.sdk().chat.completions.create(model="", messages=user(chat_parts(ONE)))
    # A tool's image becomes a note, and its options are then not read.
    image = {"type": "image", "source": {"type": "url", "url": data_url(ONE), "data": None}}
    counts = []
    for content in ([image], left_out("an image")):
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        body = {"model": "", "messages": user([result]), "mm_processor_kwargs": "{}"}
        counts.append((await cluster.post("/v1/messages/count_tokens", body))[1]["input_tokens"])
    assert counts[0] == counts[1]
