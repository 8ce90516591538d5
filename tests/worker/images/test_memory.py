"""How a vision tower shares the memory with the KV cache."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import CACHE_DIR, engines
from tests.support.image_engines import ImageEngine
from tests.support.vision_models import random_image, save_vision_model
from trunkline.commands.doctor.sizing import size_model
from trunkline_kernels.driver import DRIVER
from trunkline_worker.config import EngineConfig
from trunkline_worker.config.engine import ProcessSlot
from trunkline_worker.models.settings import Settings
from trunkline_worker.models.towers.memory import estimate_tower
from trunkline_worker.startup.demand.on_demand import open_on_demand
from trunkline_worker.startup.images import plan_tower
from trunkline_worker.startup.plan import plan_model
from trunkline_worker.telemetry.gpu_specs import GPU_SPECS

CELL_PIXELS = 8 * 8


@pytest.fixture(scope="module")
def large_images(tmp_path_factory):
    """Like Qwen3-VL, it allows 16,384 tokens an image."""
    folder = save_vision_model(tmp_path_factory.mktemp("large"), "qwen3_vl", max_position_embeddings=32768)
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"size": {"shortest_edge": 256, "longest_edge": 16384 * CELL_PIXELS}}))
    return folder


def within(mebibytes, **options):
    slot = ProcessSlot(memory_bytes=mebibytes << 20)
    return {"kv_cache_tokens": None, "slot": slot, "mm_processor_cache_gb": 0, **options}


def test_the_kv_cache_gets_what_the_tower_leaves(vision_folder):
    alone = engines.load(vision_folder("qwen3_vl"), **within(16, language_model_only=True))
    beside = engines.load(vision_folder("qwen3_vl"), **within(16, mm_processor_cache_gb=0.002))
    assert beside.images.num_bytes > 0.002 * 2**30
    assert alone.kv_cache_bytes - beside.kv_cache_bytes == pytest.approx(beside.images.num_bytes / 2, rel=0.01)


def test_images_are_scaled_down_until_half_of_the_kv_cache_is_left(large_images, caplog):
    alone = engines.load(large_images, **within(200, language_model_only=True))
    own = ImageEngine(large_images, **within(200))
    assert own.model.images.layout.max_pixels == 8192 * CELL_PIXELS
    assert f"scaled down to {8192 * CELL_PIXELS} pixels" in caplog.text
    assert own.model.kv_cache_tokens >= alone.kv_cache_tokens / 2
    assert own.run(own.sequence(random_image(40, 24)))[0].token_ids

    given = engines.load(large_images, **within(200, mm_processor_kwargs={"max_pixels": 16384 * CELL_PIXELS}))
    assert given.images.max_tokens == 16384


def test_a_tower_that_takes_most_of_the_memory_must_be_asked_for(large_images, caplog):
    alone, default = (engines.load(large_images, **within(20, language_model_only=each)) for each in (True, False))
    assert (default.images, default.kv_cache_tokens) == (None, alone.kv_cache_tokens)
    assert "--limit-mm-per-prompt image=N loads it" in caplog.text
    assert engines.load(large_images, **within(20, limit_mm_per_prompt="image=1")).images.max_tokens == 1024


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_wake_gives_the_same_sizes(large_images, tmp_path, is_damaged):
    folder = shutil.copytree(large_images, tmp_path / "model")
    if is_damaged:
        tensors = load_file(path := folder / "model.safetensors")
        save_file({key: each for key, each in tensors.items() if "pos_embed" not in key}, path)
    (model,) = open_on_demand([EngineConfig(str(folder), CACHE_DIR, device="cpu", threads=1, **within(200))], 1, DRIVER)
    assert (model.wake().images is None) == is_damaged


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3", "gemma4"])
def test_the_estimate_from_config_json_is_near_the_workers_plan(vision_folder, family):
    config = EngineConfig(str(vision_folder(family)), CACHE_DIR, device="cpu")
    own = plan_tower(config, plan := plan_model(config, DRIVER)).memory
    estimate = estimate_tower(plan.source.config, plan.model)
    assert estimate.shape.flops(36) == own.shape.flops(36)
    types = torch.device("cuda"), torch.bfloat16, torch.bfloat16
    assert estimate.num_bytes(*types) == pytest.approx(own.num_bytes(*types), rel=0.05)


def test_doctor_takes_the_tower_from_the_kv_cache(large_images):
    config = Settings.read(large_images / "config.json")
    beside, alone = (
        size_model("m", each, GPU_SPECS[:1], None, 0.9).sizes[0]
        for each in (config, config.with_values(vision_config=None))
    )
    lost = (alone.kv_cache_tokens - beside.kv_cache_tokens) * alone.kv_bytes_a_token_a_card
    assert lost == pytest.approx(beside.vision_tower_bytes, rel=0.01)
    assert lost > 0
