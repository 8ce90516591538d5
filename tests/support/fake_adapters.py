"""Adapters for the fake runner. Its tokens depend on what is in a row's slot, so a wrong slot changes an output."""

import json
import os
import zlib

from tests.support import vocabularies
from trunkline_worker.core.scheduling.adapter_slots import AdapterSlots
from trunkline_worker.core.step import PackedAdapter
from trunkline_worker.models.lora.files import AdapterError, content_digest, weights_path
from trunkline_worker.startup.loaded import AdapterSources


def write_adapter(folder, content, base=None):
    """Each file is replaced in one step. Content that begins with "bad" cannot be loaded."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {"adapter_model.safetensors": content, "adapter_config.json": json.dumps({"base_model_name_or_path": base})}
    for name, text in files.items():
        (folder / "new").write_text(text)
        os.replace(folder / "new", folder / name)
    return folder


def packed(content, digest=None):
    return PackedAdapter(digest=digest or content, rank=8, num_bytes=1000, images=(content,))


def read_adapter(folder):
    if (content := weights_path(folder).read_text()).startswith("bad"):
        raise AdapterError("use_dora is not supported")
    return packed(content, content_digest(folder))


def adapted_token(context, content):
    return 3 + zlib.crc32(repr((context, content)).encode()) % (vocabularies.VOCAB_SIZE - 3)


def expected_tokens(prompt, content, count):
    """`content` is None for the base model."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(adapted_token(tokens, content))
    return tokens[len(prompt) :]


def give_slots(engine, num_slots):
    runner, launch, contents = engine.runner, engine.runner.launch, {0: None}

    def launch_with_loads(plan):
        contents.update({load.slot: load.adapter.images[0] for load in plan.adapter_loads})
        assert max(contents) <= num_slots
        launch(plan)

    runner.launch, runner.choose = (
        launch_with_loads,
        lambda context, new: adapted_token(context, contents[new.adapter_slot]),
    )
    engine.scheduler.adapters = AdapterSlots(num_slots)


async def add_lora_worker(cluster, folder, slots=2, host=4, modules=(), read=read_adapter, name="fake", **options):
    sources = AdapterSources(
        num_slots=slots, num_host_adapters=host, folder=folder, modules=dict(modules), model_names=frozenset([name])
    )
    worker = await cluster.add_worker(name=name, flags={"adapter_sources": sources, "read_adapter": read}, **options)
    give_slots(worker.service.engine.loaded.result().engine, slots)
    return worker
