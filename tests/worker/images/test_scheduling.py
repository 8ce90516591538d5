"""Images in the scheduler, with real towers. Every path must give the bits of a request that runs alone."""

import random

import pytest

from tests.support import engines
from tests.support.image_engines import ImageEngine
from tests.support.vision_models import random_image
from trunkline_worker.core.images.cache import EmbeddingCache

FIRST, SECOND, THIRD = (random_image(40, 24 + 8 * seed, seed) for seed in range(3))
TAIL = " and a question that is longer than a page"
CHATS = [
    ("What is ", FIRST, TAIL),
    ("What is ", FIRST, TAIL, SECOND, "?"),
    ("What is ", random_image(40, 24, 9), TAIL),
    (THIRD, FIRST, THIRD, "abababab"),
    ("Another start ", SECOND),
]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4_bidirectional"])
def test_chunks_preemption_pauses_drafts_and_evictions_change_no_bits(vision_folder, family):
    alone = ImageEngine(vision_folder(family))
    expected = [alone.run(alone.sequence(*chat, max_tokens=12))[0] for chat in CHATS]
    assert expected[0].logprobs != expected[2].logprobs

    largest = alone.model.images.max_tokens
    budget = largest + 1 if family.startswith("gemma") else 9
    own = ImageEngine(vision_folder(family), kv_cache_tokens=320, max_num_batched_tokens=budget, speculative="ngram")
    engines.always_speculate(own.engine)
    own.scheduler.images.cache = EmbeddingCache(largest, largest)
    sequences, rng = [own.sequence(*chat, max_tokens=12) for chat in CHATS * 2], random.Random(0)

    def disturb(step):
        if step % 3 == 0:
            own.send_files()
        if step % 4 == 0 and step < 100:
            own.scheduler.pause(rng.choice(sequences).id)
        if step % 8 == 7:
            for each in sequences:
                own.scheduler.resume(each.id)

    arrivals = [*range(0, 18, 2), 104]
    assert own.run(*sequences, arrivals=arrivals, before_step=disturb) == expected * 2
    assert own.totals.evictions
    assert not own.scheduler.images.cache.pending
    assert not own.scheduler.load().queued_tokens


def test_an_image_is_fetched_and_computed_once_and_not_at_all_behind_cached_pages(vision_folder):
    own = ImageEngine(vision_folder("qwen3_vl"))
    own.run(own.sequence("A ", FIRST, TAIL), own.sequence("A ", FIRST, TAIL), own.sequence("Other ", FIRST, FIRST))
    assert (own.totals.computed, list(own.fetched.values())) == (1, [1])
    own.scheduler.images.cache = EmbeddingCache(100, 100)
    (again,) = own.run(own.sequence("A ", FIRST, TAIL, " too"))
    assert again.cached
    assert (own.totals.computed, own.totals.prefix_hits, list(own.fetched.values())) == (1, 2, [1])


def test_an_image_behind_pages_in_a_tier_is_not_computed_again(vision_folder):
    own = ImageEngine(vision_folder("qwen3_vl"), kv_cache_tokens=128, kv_offloading_size=0.01)
    expected = own.run(own.sequence("A ", FIRST, TAIL))
    own.scheduler.images.cache = EmbeddingCache(100, 100)
    own.run(engines.sequence(engines.random_tokens(120), 4))
    assert own.run(own.sequence("A ", FIRST, TAIL)) == expected
    assert own.scheduler.totals.tiers.hit_tokens
    assert own.totals.computed == 1
    own.scheduler.cache.shut_down()


def test_a_sequence_holds_no_row_while_its_file_is_on_the_way_and_can_be_cancelled(vision_folder):
    own = ImageEngine(vision_folder("idefics3"), max_num_seqs=1)
    own.scheduler.add(waiting := own.sequence(FIRST))
    own.scheduler.add(text := engines.sequence([7, 8, 9], 3))
    reports = [own.engine.step() for _ in range(4)]
    assert [output.sequence_id for report in reports for output in report.outputs] == [text.id] * 3
    assert list(reports[-1].wanted_images) == [waiting.images[0].digest]
    assert reports[-1].load.waiting_sequences == 1
    assert reports[-1].load.queued_tokens > len(waiting.token_ids)
    own.scheduler.cancel(waiting.id)
    assert not own.engine.step().wanted_images
    assert not own.engine.has_work


def test_the_tower_stays_within_the_budget_while_a_stream_gets_a_token_in_every_step(vision_folder):
    own = ImageEngine(vision_folder("gemma4"), max_num_batched_tokens=14)
    own.scheduler.images.tower.network.operations.slice_flops = 1
    own.scheduler.add(engines.sequence([7], 200))
    own.scheduler.add(own.sequence(FIRST))
    reports = []
    while not own.totals.computed:
        reports.append(own.engine.step())
        own.send_files()
    assert all(len(report.outputs) == 1 for report in reports)
    assert max(report.tower_tokens for report in reports) < 14 < own.totals.tower_tokens
    assert own.totals.tower_tokens == sum(report.tower_tokens for report in reports)


def test_tenants_take_turns_on_the_tower(vision_folder):
    own = ImageEngine(vision_folder("gemma3"))
    own.scheduler.images.cache = EmbeddingCache(1000, 36)
    heavy, light = own.sequence(*(random_image(9, 9, seed) for seed in range(5))), own.sequence(FIRST)
    light.tenant = "light"
    own.run(heavy, light)
    assert list(own.fetched).index(light.images[0].digest) == 1


def test_a_batch_sequence_that_waits_for_a_row_does_not_keep_an_interactive_image_out(vision_folder):
    own = ImageEngine(vision_folder("gemma3"), max_num_seqs=1)
    own.scheduler.images.cache = EmbeddingCache(36, 36)
    batch, interactive = own.sequence(FIRST), own.sequence(SECOND)
    batch.is_batch = True
    own.scheduler.add(batch)
    own.engine.step()
    own.send_files()
    own.scheduler.add(interactive)
    own.scheduler.add(engines.sequence([7], 200))
    for _ in range(20):
        own.engine.step()
        own.send_files()
    assert interactive.images[0].digest in own.scheduler.images.cache
