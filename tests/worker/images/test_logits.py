"""With images, each family gives transformers' logits, by every path."""

import shutil
from dataclasses import replace
from functools import cache, partial

import peft
import pytest

from tests.support.adapters import make_adapter
from tests.support.checkpoints import make_checkpoint, reference_model
from tests.support.engines import always_speculate, load, random_tokens, run, sequence
from tests.support.families import TOLERANCE
from tests.support.image_engines import ImageEngine
from tests.support.image_logits import logprob_errors, no_placeholders
from tests.support.stand_in.device import DEVICE, PretendDevice
from tests.support.stand_in.gpu import StandInGpu
from tests.support.stand_in.serving import load_on
from tests.support.vision_models import VISION_FAMILIES, random_image, reference_inputs
from tests.support.vocabularies import VOCAB_SIZE
from trunkline_worker.config import StartupError
from trunkline_worker.core.step import ImageSpan, chunk_end
from trunkline_worker.models.families.registry import parse_config
from trunkline_worker.models.settings import Settings
from trunkline_worker.startup import plan

IMAGES = random_image(50, 30), random_image(20, 60, seed=1), random_image(40, 40, seed=2)
CHATS = ("Compare ", IMAGES[0], " with ", IMAGES[1], IMAGES[2], "."), (IMAGES[1], "What is this?")
# The smallest steps that hold a whole image. Other families are cut inside their images.
STEP_TOKENS = {"gemma3": 40, "gemma4_bidirectional": 74}


class Family:
    def __init__(self, folder, name):
        self.folder, self.reference = folder, reference_model(folder)
        self._inputs = [reference_inputs(folder, *parts) for parts in CHATS]
        self._limits = {"max_num_batched_tokens": STEP_TOKENS.get(name, 13), "max_model_len": 320}
        own = self._first = ImageEngine(folder, **self._limits)
        sampling = {"logprobs": VOCAB_SIZE, "logit_bias": no_placeholders(self.reference)}
        self._requests = [own.sequence(*parts, max_tokens=8, **sampling) for parts in CHATS]
        self._requests.append(sequence(random_tokens(20), 12, **sampling))

    def engine(self, *loader, **options):
        own = ImageEngine(self.folder, *loader, **self._limits | options)
        own._files = self._first._files
        return own

    def requests(self, **sampling):
        """The chats, and a prompt without images."""
        return [
            replace(each, token_ids=list(each.token_ids), sampling=replace(each.sampling, **sampling))
            for each in self._requests
        ]

    def error(self, *outcomes, reference=None):
        pairs = zip(outcomes, self._inputs, strict=False)
        return max(logprob_errors(outcome, reference or self.reference, inputs).max() for outcome, inputs in pairs)


@pytest.fixture(scope="module")
def family_of(vision_folder):
    return cache(lambda name: Family(vision_folder(name), name))


@pytest.mark.parametrize("kernels", ["numba", "torch"])
@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_logits_match_across_chunks_and_after_a_cache_hit(family_of, name, kernels):
    family = family_of(name)
    own = family.engine(kernels=kernels, kv_cache_dtype="float32")
    assert family.error(*own.run(*family.requests(prompt_logprobs=VOCAB_SIZE))) < TOLERANCE
    (hit,) = own.run(request := family.requests()[0])
    assert hit.cached > request.image_spans[-1].start
    assert family.error(hit) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_quantized_bits_are_the_same_alone_batched_chunked_cached_or_resumed(family_of, name):
    family, options = family_of(name), {"kv_cache_dtype": "int8", "quantization": "int8"}
    own = family.engine(max_num_batched_tokens=256, threads=1, **options)
    alone = [outcome for each in family.requests() for outcome in own.run(each)]
    assert own.run(*family.requests()) == alone

    own, resumed = family.engine(**options), replace(family.requests()[0], root_hash=b"another worker")
    resumed.token_ids += alone[0].token_ids[:5]
    assert own.run(resumed)[0].logprobs == alone[0].logprobs[5:]
    assert own.run(*family.requests(), arrivals=[2, 0, 1]) == alone


def test_text_beside_images_has_the_bits_and_revision_of_the_text_model(family_of, monkeypatch):
    family = family_of("qwen3_vl")
    own = family.engine()
    monkeypatch.setattr(plan, "parse_config", lambda config: replace(parse_config(config), images=None))
    text_model = load(family.folder)
    assert run(text_model.engine, family.requests()[-1]) == own.run(*family.requests())[-1:]
    assert text_model.revision == own.model.revision


def test_a_draft_model_that_sees_no_image_changes_nothing(family_of, tmp_path):
    family = family_of("qwen3_vl")
    draft = make_checkpoint(tmp_path, vocab_size=259, max_position_embeddings=320)  # It lacks the placeholder.
    shutil.copy(family.folder / "tokenizer.json", draft)
    own = family.engine(speculative=str(draft))
    always_speculate(own.engine)
    assert own.run(*family.requests()) == family.engine().run(*family.requests())
    assert own.scheduler.totals.draft_tokens > 0


def test_an_adapter_applies_to_image_tokens(family_of, tmp_path):
    family = family_of("qwen3_vl")
    folder = make_adapter(family.folder, tmp_path, target_modules=["q_proj", "down_proj", "embed_tokens"])
    own = family.engine(enable_lora=True, kv_cache_dtype="float32")
    (outcome,) = own.run(replace(family.requests()[0], adapter=own.model.read_adapter(folder)))
    adapted = peft.PeftModel.from_pretrained(reference_model(family.folder), folder).base_model.model
    assert family.error(outcome, reference=adapted) < TOLERANCE < family.error(outcome)


@pytest.mark.parametrize("adapts_tower", [False, True])
def test_an_adapter_says_whether_it_changes_the_tower(family_of, tmp_path, adapts_tower):
    family = family_of("qwen3_vl")
    folder = make_adapter(family.folder, tmp_path, target_modules=["q_proj", *["qkv"] * adapts_tower])
    assert family.engine(enable_lora=True).model.read_adapter(folder).adapts_tower == adapts_tower


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4"])
def test_the_gpu_runner_matches(family_of, name):
    family = family_of(name)
    with PretendDevice():
        own = family.engine(partial(load_on, StandInGpu(DEVICE)), kernels="torch", kv_cache_tokens=1024)
        outcomes = own.run(*family.requests())
    assert family.error(*outcomes) < TOLERANCE


@pytest.mark.parametrize(
    ("start", "end", "expected"), [(0, 10, 10), (0, 11, 10), (0, 20, 20), (10, 11, 20), (16, 18, 20), (16, 30, 22)]
)
def test_where_a_chunk_may_end(start, end, expected):
    assert chunk_end([ImageSpan(10, 10), ImageSpan(22, 10)], start, end) == expected


@pytest.mark.parametrize("sections", [[4, 4], [4, -2, 2], [4, 2.5, 2], "4,2,2"])
def test_bad_rope_sections_are_refused_by_name(vision_folder, sections):
    config = Settings.read(vision_folder("qwen3_vl") / "config.json")
    config.values["text_config"]["rope_parameters"]["mrope_section"] = sections
    with pytest.raises(StartupError, match="mrope_section"):
        parse_config(config)
