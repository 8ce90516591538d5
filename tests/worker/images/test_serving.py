"""Images through a real router and real workers."""

import asyncio
import base64
import contextlib
import logging
import shutil
import sys
import weakref
from unittest.mock import patch

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import CACHE_DIR, engines
from tests.support.cluster import ANY_PORTS, Cluster, read_metrics, until
from tests.support.image_engines import ImageEngine, file_of
from tests.support.vision_models import random_image
from trunkline_kernels.driver import DRIVER
from trunkline_protos.errors import TrunklineError
from trunkline_protos.images.messages import image_to_proto
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.config import EngineConfig, ServiceConfig
from trunkline_worker.server import Worker
from trunkline_worker.service.images import ImageFetcher, place_images
from trunkline_worker.startup.demand.on_demand import open_on_demand
from trunkline_worker.startup.loaded import Models

PICTURE = random_image(40, 24)


@contextlib.asynccontextmanager
async def serving(folder, num_workers=1, load=None, **options):
    cluster = Cluster()
    async with cluster.stack:
        for _ in range(num_workers):
            worker = Worker(load or (lambda: Models(engines.load(folder, **options))), ServiceConfig(), None)
            worker.stack = await cluster.stack.enter_async_context(contextlib.AsyncExitStack())
            await worker.stack.enter_async_context(worker.running(ANY_PORTS))
            await worker.wait_loaded()
            cluster.workers.append(worker)
        await cluster.add_router()
        yield cluster


async def ask(cluster, data, model=None, **options):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this a picture of?"}]
    reply = await cluster.sdk().chat.completions.create(
        model=model or cluster.workers[0].service.model.name,
        messages=[{"role": "user", "content": content}],
        max_tokens=6,
        temperature=0,
        extra_body={"return_token_ids": True, "ignore_eos": "structured_outputs" not in options, **options},
    )
    return [choice.token_ids for choice in reply.choices]


async def test_choices_and_a_grammar_share_one_pass_and_a_truncated_file_fails_alone(vision_folder):
    own, data = ImageEngine(vision_folder("qwen3_vl")), file_of(PICTURE)
    (expected,) = own.run(own.sequence(PICTURE, "What is this a picture of?"))
    async with serving(vision_folder("qwen3_vl")) as cluster:
        for _ in range(2):
            asked = ask(cluster, data, n=3), ask(cluster, data, structured_outputs={"regex": "a{3}"})
            choices, guided, bad = await asyncio.gather(*asked, ask(cluster, data[:900]), return_exceptions=True)
            assert choices == [expected.token_ids] * 3
            assert len(guided[0]) > 1
            assert isinstance(bad, openai.BadRequestError)
            assert "cannot be decoded: image file is truncated" in bad.message
        await until(cluster.is_idle)
        metrics = await read_metrics(cluster.workers[0].endpoint.http_address)
        assert (metrics["trunkline_images_computed_total"], metrics["trunkline_image_decode_failures_total"]) == (1, 2)


async def test_a_request_moves_when_its_worker_is_lost_while_it_holds_the_file(vision_folder):
    async with serving(vision_folder("gemma3"), 2) as cluster:
        holders, data = [], file_of(PICTURE)
        with contextlib.ExitStack() as patches:
            for each in cluster.workers:
                patches.enter_context(
                    patch.object(each.service.images, "put", lambda *_, own=each: holders.append(own))
                )
            moved = asyncio.create_task(ask(cluster, data))
            await until(lambda: holders)
        await holders[0].stack.aclose()
        cluster.workers.remove(holders[0])
        assert await moved == await ask(cluster, data)


async def test_workers_whose_towers_differ_share_text_but_not_images(vision_folder, tmp_path):
    folders = [vision_folder("gemma3"), shutil.copytree(vision_folder("gemma3"), tmp_path / "tuned")]
    tensors = load_file(path := folders[1] / "model.safetensors")
    save_file({key: each * (2 if "vision" in key else 1) for key, each in tensors.items()}, path)
    async with serving(None, 2, lambda: Models(engines.load(folders.pop(), served_model_name=("m",)))) as cluster:
        (model,) = cluster.router.dispatcher.registry.revisions
        await until(lambda: len(model.connections) == 2)
        assert len({each.image_support.feature for each in model.connections.values()}) == 2
        await asyncio.gather(*(ask(cluster, file_of(random_image(40, 24, seed))) for seed in range(6)))
        assert sorted(each.service.model.engine.scheduler.totals.images.computed for each in cluster.workers) == [0, 6]


async def test_a_model_that_slept_fetches_the_image_again_and_frees_its_tower(vision_folder):
    names = [str(vision_folder(family)) for family in ("qwen3_5", "gemma3")]
    configs = [EngineConfig(name, CACHE_DIR, device="cpu", kv_cache_tokens=256, threads=1) for name in names]
    async with serving(None, load=lambda: Models(None, on_demand=open_on_demand(configs, 1, DRIVER))) as cluster:
        await until(lambda: len(list(cluster.router.dispatcher.registry.revisions)) == 2, 20)
        data, service = file_of(PICTURE), cluster.workers[0].service.model_services[0]
        before = await ask(cluster, data, names[0])
        tower = weakref.ref(service.model.engine.scheduler.images.tower)
        await ask(cluster, data, names[1])
        assert tower() is None
        assert await ask(cluster, data, names[0]) == before
        assert service.totals.images.computed == 2


async def test_other_bytes_than_the_digests_are_refused(vision_folder):
    async with serving(vision_folder("gemma3")) as cluster:
        images = cluster.workers[0].service.images
        put, other = images.put, file_of(random_image(40, 24, 1))
        images.put = lambda digest, _: put(digest, other)
        with pytest.raises(openai.BadRequestError, match="do not match its digest"):
            await ask(cluster, file_of(PICTURE))


async def test_an_adapter_of_the_tower_refuses_images(vision_folder, tmp_path):
    factors = {"lora_A": torch.ones(2, 48) / 48, "lora_B": torch.ones(80, 2)}
    text = {f"base_model.model.model.language_model.layers.0.mlp.up_proj.{k}.weight": v for k, v in factors.items()}
    tower = {f"base_model.model.model.visual.blocks.0.attn.proj.{k}.weight": v.clone() for k, v in factors.items()}
    for name, tensors in {"text": text, "both": text | tower}.items():
        (tmp_path / name).mkdir()
        save_file(tensors, tmp_path / name / "adapter_model.safetensors")
        config = '{"peft_type": "LORA", "r": 2, "lora_alpha": 8, "target_modules": ["layers.0.mlp.up_proj"]}'
        (tmp_path / name / "adapter_config.json").write_text(config)
    async with serving(vision_folder("qwen3_vl"), enable_lora=True, lora_dir=tmp_path) as cluster:
        data = file_of(PICTURE)
        assert await ask(cluster, data, "text") != await ask(cluster, data)
        assert cluster.workers[0].service.totals.images.computed == 1
        with pytest.raises(openai.BadRequestError, match="vision tower"):
            await ask(cluster, data, "both")


@pytest.mark.parametrize("change", [{"start": 0, "end": 3}, {"end": 10**6}, {"width": 80}, {"height": 0}])
def test_the_worker_refuses_an_image_that_does_not_match_the_prompt(vision_folder, change):
    own = ImageEngine(vision_folder("qwen3_vl"))
    sequence = own.sequence(PICTURE)
    image = image_to_proto(sequence.images[0].image)
    for name, value in change.items():
        setattr(image, name, value)
    with pytest.raises(TrunklineError, match=r"do not match|outside the limits"):
        place_images(worker_pb2.Submit(images=[image]), sequence.token_ids, own.model.images)


def without_tower_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({key: each for key, each in tensors.items() if "vision" not in key}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("options", "damage", "logged"),
    [
        ({"language_model_only": True}, None, "are not loaded"),
        ({"limit_mm_per_prompt": "image=0,video=1"}, None, "are not loaded"),
        ({"mm_processor_kwargs": {"crop": 2}}, None, "--mm-processor-kwargs: 'crop'"),
        ({"max_num_batched_tokens": 35}, None, "--max-num-batched-tokens must be at least 36"),
        ({"mm_processor_cache_gb": 4000}, None, "and then --kv-cache-tokens 4096 needs"),
        ({}, lambda folder: [path.unlink() for path in folder.glob("*processor_config.json")], "has no preprocessor"),
        ({}, without_tower_weights, "the checkpoint lacks"),
        ({}, "transformers", "trunkline[oneshot]"),
    ],
)
def test_the_text_model_starts_without_its_tower(vision_folder, tmp_path, caplog, monkeypatch, options, damage, logged):
    folder = shutil.copytree(vision_folder("gemma3"), tmp_path / "model")
    if isinstance(damage, str):
        monkeypatch.setitem(sys.modules, damage, None)
    elif damage:
        damage(folder)
    with caplog.at_level(logging.INFO):
        model = engines.load(folder, **options)
    assert model.images is None
    assert "Only the text model is served" in caplog.text
    assert logged in caplog.text
    assert len(engines.run(model.engine, engines.sequence([7, 8], 2))[0].token_ids) == 2


async def test_a_file_that_never_comes_sends_the_request_back(vision_folder, monkeypatch):
    own, sent, failed = ImageEngine(vision_folder("gemma3")), [], []
    fetcher = ImageFetcher(None, lambda _, output: sent.append(output), lambda _, __, error: failed.append(error))
    images = own.sequence(PICTURE).images
    fetcher.add((None, 7), images, "", own.model.images)
    for _ in range(2):
        fetcher.follow({images[0].digest: 0})
    assert (sent, failed) == ([worker_pb2.Output(request_id=7, wanted_images=[images[0].digest])], [])
    monkeypatch.setattr("trunkline_worker.service.images.MAX_IMAGE_WAIT_SECONDS", -1)
    fetcher.follow({images[0].digest: 0})
    assert [error.code.name for error in failed] == ["UNAVAILABLE"]
