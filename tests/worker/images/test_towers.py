"""The vision towers and the decoding of files, against transformers."""

import io
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps

from tests.support import engines, vision_models
from tests.support.image_engines import ImageEngine, file_of
from tests.support.vision_models import VISION_FAMILIES, load_processor, random_image, reference_inputs
from trunkline_protos.images.prompt import PromptImage
from trunkline_worker.models.towers.registry import TOWERS
from trunkline_worker.runtime.images.tower import SlicedTower

SIZES = (40, 24), (17, 50), (30, 3)


def job_of(model, data, size, orientation=1):
    width, height = size
    shape = {"width": width, "height": height, "orientation": orientation}
    return model.images.prepare(data, PromptImage(digest=b"", start=0, end=0, layout=model.images.layout, **shape))


def embed(model, images, budget=1 << 40):
    tower = SlicedTower(model.engine.scheduler.images.tower.network, 1)
    jobs = [job_of(model, file_of(image), image.size) for image in images]
    while unfinished := [job for job in jobs if job.embeddings is None]:
        tower.advance(unfinished, budget)
    return [job.embeddings for job in jobs]


@torch.no_grad()
def expected_embeddings(folder, image):
    inputs = reference_inputs(folder, image)
    names = "pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids"
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).model
    output = model.get_image_features(**{name: inputs[name] for name in names if name in inputs}, return_dict=True)
    parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.cat([torch.cat([each.reshape(-1, each.shape[-1]) for each in part]) for part in parts], 1)


@pytest.mark.parametrize("kernels", ["numba", "torch"])
@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_embeddings_match_transformers(vision_folder, family, kernels):
    images = [random_image(*size) for size in SIZES[:2]]
    found = embed(engines.load(vision_folder(family), kernels=kernels), images)
    for image, own in zip(images, found, strict=True):
        torch.testing.assert_close(own, expected_embeddings(vision_folder(family), image), atol=1e-4, rtol=1e-4)


def test_gemma4_clips_standardizes_and_shares_kv_heads(tmp_path):
    model_type, kind, text = VISION_FAMILIES["gemma4"]
    tower = kind.tower | {"use_clipped_linears": True, "standardize": True, "num_key_value_heads": 1}
    perturb = vision_models.perturb

    def with_bounds(model):
        for name, buffer in perturb(model).named_buffers():
            if name.endswith(("_min", "_max")):
                buffer.fill_(0.4 if name.endswith("_max") else -0.3)
            elif ".std_" in name:
                buffer.uniform_(0.5, 1.5)
        return model

    clipped = model_type, replace(kind, tower=tower), text
    with patch.dict(VISION_FAMILIES, clipped=clipped), patch.object(vision_models, "perturb", with_bounds):
        folder = vision_models.save_vision_model(tmp_path, "clipped")
    image = random_image(40, 24)
    (found,) = embed(engines.load(folder), [image])
    torch.testing.assert_close(found, expected_embeddings(folder, image), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_bits_depend_on_neither_the_batch_nor_the_slices(vision_folder, family, dtype):
    model = engines.load(vision_folder(family), dtype=dtype)
    images = [random_image(*size) for size in SIZES]
    together = embed(model, images)
    model.engine.scheduler.images.tower.network.operations.slice_flops = 1  # Gemma 4's 280 queries are cut too.
    for image, expected in zip(images, together, strict=True):
        assert torch.equal(embed(model, [image], budget=1)[0], expected)


def odd_files():
    rgb, rng = random_image(40, 24), np.random.default_rng(1)
    rgba = Image.fromarray(rng.integers(0, 256, (24, 40, 4), np.uint8))
    yield from (file_of(each) for each in (rgba, rgba.convert("LA"), rgb.convert("L"), rgb.convert("1")))
    yield file_of(Image.fromarray(rng.integers(0, 400, (24, 40), np.uint16)))
    yield file_of(rgb.convert("P"), transparency=3)
    yield file_of(rgb.convert("P"), "GIF", save_all=True, append_images=[random_image(40, 24, 2)])
    yield file_of(rgb.convert("CMYK"), "JPEG")
    yield file_of(rgb, "JPEG", progressive=True)
    yield file_of(rgba, "WEBP")
    yield file_of(rgb, "BMP")
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        yield file_of(rgb, "JPEG", exif=exif)
        yield file_of(rgba.resize((110, 70)), exif=exif)
    yield from (file_of(random_image(*size)) for size in ((12, 1300), (1300, 12)))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_files_of_every_kind_give_the_processors_pixels(vision_folder, monkeypatch, family):
    monkeypatch.setattr("trunkline_worker.runtime.images.pixels._STRIP_PIXELS", 700)
    model, processor = engines.load(vision_folder(family)), load_processor(vision_folder(family))
    config = transformers.AutoConfig.from_pretrained(vision_folder(family))
    for data in odd_files():
        orientation = (stored := Image.open(io.BytesIO(data))).getexif().get(0x0112, 1)
        upright = ImageOps.exif_transpose(stored)
        expected = TOWERS[family].tiles(config, processor.image_processor([upright], return_tensors="np"))
        for own, tile in zip(job_of(model, data, upright.size, orientation).patches, expected, strict=True):
            assert torch.equal(own.patches, tile.patches), (stored, orientation)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_greedy_tokens_match_transformers(vision_folder, family):
    parts = "Compare ", random_image(40, 24), " with ", random_image(17, 50, 1), "."
    inputs = reference_inputs(vision_folder(family), *parts)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(vision_folder(family))
    expected = reference.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=None)[0, -6:].tolist()
    own = ImageEngine(vision_folder(family), max_num_batched_tokens=80)
    assert own.run(own.sequence(*parts))[0].token_ids == expected
