"""Sequences that wait for both a LoRA slot and an image, with a tower and a model that compute nothing."""

import random

import pytest

from tests.support.engines import run, sequence
from tests.support.fake_adapters import expected_tokens, give_slots, packed
from tests.support.fakes import FakeRunner, fake_engine
from trunkline_protos.images.layout import ImageLayout
from trunkline_protos.images.prompt import PromptImage
from trunkline_worker.core.image_parts import ImageJob, ImageTotals, PlacedImage
from trunkline_worker.core.images.cache import EmbeddingCache
from trunkline_worker.core.images.scheduling import ImageScheduler
from trunkline_worker.core.step import ImageSpan

LAYOUT = ImageLayout(family="gemma3", token_id=9, tokens=4)


class InstantTower:
    def cost(self, image):
        return 1

    def advance(self, jobs, budget):
        for job in jobs:
            job.embeddings = [0] * LAYOUT.tokens
        return len(jobs)


def engine_with(num_slots, cached_images, is_bidirectional=False, **limits):
    give_slots(engine := fake_engine(FakeRunner(4, depth=2), **limits), num_slots)
    cache = EmbeddingCache(cached_images * LAYOUT.tokens, 100)
    engine.scheduler.images = ImageScheduler(InstantTower(), cache, is_bidirectional=is_bidirectional)
    engine.scheduler.totals.images = ImageTotals()
    return engine


def request(adapter, images, max_tokens):
    made = sequence([5, 9, 9, 9, 9] * len(images) + [6, 7], max_tokens)
    made.adapter, made.root_hash = adapter and packed(adapter), (adapter or "").encode()
    for start, name in zip(range(1, 100, 5), images, strict=False):
        image = PromptImage(digest=name.encode(), start=start, end=start + 4, width=2, height=2, layout=LAYOUT)
        made.images += (PlacedImage(image=image, spans=(ImageSpan(start, 4, image.grid),), num_tokens=4),)
    return made


@pytest.mark.parametrize("seed", range(20))
def test_every_sequence_finishes_with_its_own_adapter(seed):
    rng = random.Random(seed)
    engine = engine_with(rng.randint(1, 2), rng.randint(1, 3), seed % 2, num_pages=24, max_num_seqs=4, budget=9)
    adapters, images = rng.choices([None, *"abc"], k=30), engine.scheduler.images
    requests = [request(each, rng.choices("stuvw", k=rng.randrange(4)), rng.randint(1, 12)) for each in adapters]
    for each in requests:
        each.tenant, each.is_batch = rng.choice("xy"), rng.random() < 0.3
    expected = [expected_tokens(e.token_ids, a, e.max_tokens) for e, a in zip(requests, adapters, strict=True)]

    def send_files(step):
        assert step < 2000
        for digest in images.wanted if rng.random() < 0.4 else ():
            images.deliver(digest, ImageJob([]))

    outcomes = run(engine, *requests, arrivals=[rng.randrange(30) for _ in requests], before_step=send_files)
    assert [each.token_ids for each in outcomes] == expected
    assert not engine.scheduler.adapters.running


def test_a_sequence_gives_up_its_claim_to_a_slot_while_its_file_is_on_the_way():
    engine = engine_with(1, 1)
    engine.scheduler.add(request("a", "", 3))
    engine.scheduler.add(waiting := request("b", "s", 1))
    engine.scheduler.add(later := request("c", "", 1))
    finished = [output.sequence_id for _ in range(10) for output in engine.step().outputs if output.finish]
    assert waiting.id in engine.scheduler.images.parked
    assert later.id in finished
