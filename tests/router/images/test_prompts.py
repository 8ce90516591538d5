"""A chat with images gets the tokens that the model's own processor in transformers gives."""

import io
import json
import random
from dataclasses import replace

import pytest
from PIL import Image
from transformers.image_utils import load_image
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics3
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tests.support.images import grpc_parts, image_file
from tests.support.vision_models import load_processor, save_vision_model
from trunkline_protos.errors import TrunklineError
from trunkline_protos.hashes import page_hashes
from trunkline_protos.images.layout import FAMILIES, ImageLayout
from trunkline_protos.v1.inference_pb2 import GenerateRequest
from trunkline_protos.v1.worker_pb2 import LanguageModel
from trunkline_router.config import RouterConfig
from trunkline_router.generate.images import ImageReader
from trunkline_router.generate.prompt import tokenize
from trunkline_router.generate.threads import TokenizerThreads
from trunkline_router.generate.truncation import truncate
from trunkline_router.text.tokenizer import Tokenizer
from trunkline_router.workers.images import ImageSupport
from trunkline_router.workers.models import new_language_model
from trunkline_router.workers.registry import WorkerRegistry

# Each tiny checkpoint's tokens for an image, its start and its end, and the rest of its layout.
LAYOUTS = {
    "idefics3": (["<image>"], {"cell_pixels": 16, "tokens": 4, "longest_edge": 32, "splits": True}),
    "qwen3_vl": (
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        {"cell_pixels": 8, "min_pixels": 256, "max_pixels": 2560},
    ),
    "gemma3": (["<image_soft_token>", "<start_of_image>", "<end_of_image>"], {"tokens": 36}),
    "gemma4": (["<|image|>", "<|image>", "<image|>"], {"cell_pixels": 8, "tokens": 70}),
}
ONE, TWO = image_file(40, 30), image_file(40, 30, seed=1)


class Family:
    """The router's path from a request to its prompt, beside transformers' processor."""

    def __init__(self, folder, name, template=None):
        self.folder, self.name, self.processor = folder, name, load_processor(folder)
        files = {path.name: path.read_bytes() for path in folder.glob("tokenizer*.json")}
        tokenizer = Tokenizer(files | ({"chat_template.jinja": template.encode()} if template else {}))
        self.tokens, settings = LAYOUTS[name]
        ids = dict(zip(("token_id", "start_token_id", "end_token_id"), map(tokenizer.added_ids.get, self.tokens)))  # noqa: B905
        self.layout = ImageLayout(family=name, **ids, **settings)
        balancer = WorkerRegistry(RouterConfig(), lambda: None)._new_balancer()
        self.model = new_language_model(LanguageModel(name=name, page_size=4), tokenizer, balancer)
        self.model.max_model_len = 4096
        self._reader = ImageReader(RouterConfig(), TokenizerThreads())

    async def prompt(self, *turns, namespace="", **fields):
        """Each turn is a role and its parts."""
        messages = [{"role": role, "parts": grpc_parts(*parts)} for role, *parts in turns]
        request = GenerateRequest(messages=messages, **fields)
        with self._reader.memory("") as memory:
            images = await self._reader.read(request, lambda: ImageSupport(self.layout, 8), namespace, memory)
        return truncate(*tokenize(request, self.model, images.images), request, self.model)

    def expected(self, *turns, **options):
        def part(each):
            return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"}

        messages = [{"role": role, "content": list(map(part, parts))} for role, *parts in turns]
        text = self.processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        files = [each for _, *parts in turns for each in parts if isinstance(each, bytes)]
        images = [load_image(Image.open(io.BytesIO(file))) for file in files]
        return list(self.processor(text=[text], images=[images], add_special_tokens=False, **options)["input_ids"][0])


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return Family(save_vision_model(tmp_path_factory.mktemp(request.param), request.param), request.param)


def test_the_grids_of_the_published_settings_are_those_of_transformers():
    rng = random.Random(0)
    sizes = [[round(2 ** rng.uniform(0, 13)) for _ in "wh"] for _ in range(5000)]
    tiles = ImageLayout(family="idefics3", token_id=0, cell_pixels=512, tokens=64, longest_edge=2048, splits=True)
    qwen = ImageLayout(family="qwen3_vl", token_id=0, cell_pixels=32, min_pixels=1 << 16, max_pixels=1 << 24)
    gemma = ImageLayout(family="gemma4", token_id=0, cell_pixels=48, tokens=280)
    processor = idefics3.Idefics3ImageProcessorPil()
    processor.resize = lambda image, size, resample: size  # The size is all that matters, and pixels would be slow.
    for width, height in (size for size in sizes if max(size) <= 200 * min(size)):
        for layout in (tiles, replace(tiles, cell_pixels=384, longest_edge=1536), replace(tiles, longest_edge=1001)):
            image = type("Array", (), {"shape": (height, width)})
            image.shape = idefics3.get_resize_output_image_size(image, layout.longest_edge)
            size = processor.resize_for_vision_encoder(image, layout.cell_pixels)
            assert [side * layout.cell_pixels for side in layout.grid(width, height)] == [size.height, size.width]
        for layout in (qwen, qwen.low_detail()):
            expected = smart_resize(height, width, 32, layout.min_pixels, layout.max_pixels)
            assert tuple(32 * side for side in layout.grid(width, height)) == expected
        for layout in (gemma, gemma.low_detail()):
            expected = get_aspect_ratio_preserving_size(height, width, 16, 9 * layout.tokens, 3)
            assert tuple(48 * side for side in layout.grid(width, height)) == expected


async def test_chats_have_the_processors_tokens(family):
    rng = random.Random(1)

    def image():
        width, height = (round(2 ** rng.uniform(2, 7)) for _ in "wh")
        return image_file(width, height, rng.choice(["JPEG", "PNG", "WEBP"]), rng.randint(1, 8))

    def parts():
        return [image() if rng.random() < 0.4 else rng.choice(["Look", " at\n", "\nit "]) for _ in range(3)]

    for _ in range(20):
        turns = ("user", *parts()), ("assistant", "A cat."), ("user", image(), *parts())
        prompt, images = await family.prompt(*turns)
        assert prompt == family.expected(*turns)
        places = [at for each in images for at in each.positions(prompt)]
        assert places == [at for at, token in enumerate(prompt) if token == family.layout.token_id]
        assert [len(each.positions(prompt)) for each in images] == [each.num_tokens for each in images]


async def test_options_are_obeyed_or_refused(family):
    options = {
        "idefics3": {"do_image_splitting": False},
        "qwen3_vl": {"size": {"shortest_edge": 64, "longest_edge": 500}},
        "gemma3": {"do_pan_and_scan": False},
        "gemma4": {"max_soft_tokens": 70},
    }[family.name]
    prompt, _ = await family.prompt(("user", ONE), template={"image_options_json": json.dumps(options)})
    assert family.layout.with_options(options | {"fps": 1, "min_pixels": None}) == family.layout.with_options(options)
    assert prompt == family.expected(("user", ONE), **options)
    for text in ('{"do_resize": false}', '{"max_pixels": 99999, "max_soft_tokens": 140}', '{"size": 5}'):
        with pytest.raises(TrunklineError, match="is not supported"):
            await family.prompt(("user", ONE), template={"image_options_json": text})


async def test_text_that_spells_an_image_token_stays_text(family):
    plain, _ = await family.prompt(("user", ONE))
    spelled, first = "".join(family.tokens), family.tokens[0]
    prompt, images = await family.prompt(("system", first), ("user", spelled, ONE, first[:3], first[3:]))
    for token in map(family.model.tokenizer.added_ids.get, family.tokens):
        assert prompt.count(token) == plain.count(token)
    assert len(images) == 1
    assert spelled in family.model.tokenizer.decode(prompt, skip_special=True)


async def test_only_the_pages_before_a_different_image_are_shared(family):
    async def hashes(image, **options):
        prompt, images = await family.prompt(("user", "Some words first. ", image, "And after."), **options)
        whole = page_hashes(b"", prompt, 4, images)
        assert page_hashes(whole[1], prompt[8:], 4, images, offset=8) == whole[2:]
        return whole, images[0].start // 4

    one, page = await hashes(ONE)
    assert (await hashes(ONE))[0] == one
    for other, _ in (await hashes(TWO), await hashes(ONE, namespace="other")):
        assert other[:page] == one[:page] != []
        assert not set(other[page:]) & set(one)


@pytest.mark.parametrize("side", ["left", "right"])
async def test_truncation_never_divides_an_image(family, side):
    turn, counts = ("user", "a", ONE, "b", TWO, "c"), set()
    whole, _ = await family.prompt(turn)
    for limit in range(1, len(whole)):
        prompt, images = await family.prompt(turn, sampling={"truncate_prompt_tokens": limit, "truncation_side": side})
        assert len(prompt) <= limit
        assert prompt == (whole[: len(prompt)] if side == "right" else whole[len(whole) - len(prompt) :])
        assert [len(each.positions(prompt)) for each in images] == [each.num_tokens for each in images]
        assert prompt.count(family.layout.token_id) == sum(each.num_tokens for each in images)
        counts.add(len(images))
    assert counts == {0, 1, 2}


async def test_a_template_that_takes_only_strings_gets_the_images_as_text(family):
    template = "{{ bos_token }}{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}assistant:"
    turns = ("user", "Look", ONE), ("tool", TWO, "Done")
    assert await Family(family.folder, family.name, template).prompt(*turns) == await family.prompt(*turns)


async def test_a_template_that_takes_only_lists_gets_a_text_as_one(family):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    model = Family(family.folder, family.name, template).model
    prompt, _ = tokenize(GenerateRequest(messages=[{"role": "user", "content": "Hello"}]), model)
    assert model.tokenizer.decode(prompt, skip_special=False) == "Hello"
