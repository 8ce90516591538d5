from pathlib import Path

import pytest

from trunkline_worker.config import EngineConfig, StartupError
from trunkline_worker.core.scheduling.scheduler import SchedulerConfig
from trunkline_worker.startup.cache.kv_size import CacheSize, size_cache


def size(spare_pages, **options):
    config, context = EngineConfig("model", Path(), **options), options.get("max_model_len", 256)
    limits = SchedulerConfig(max_num_seqs=4, max_num_batched_tokens=8)
    return size_cache(config, context=context, limits=limits, page_bytes=1000, spare_pages=spare_pages, share=0.5)


@pytest.mark.parametrize(
    ("spare_pages", "options", "expected"),
    [
        (100, {}, CacheSize(50, 256)),
        (10_000, {}, CacheSize(64, 256)),
        (8, {}, CacheSize(4, 64)),
        (8, {"max_model_len": 100}, CacheSize(7, 100)),
        (100, {"kv_cache_tokens": 60}, CacheSize(4, 64)),
    ],
)
def test_the_cache_follows_memory_and_the_context_follows_the_cache(spare_pages, options, expected):
    assert size(spare_pages, **options) == expected


@pytest.mark.parametrize(
    ("spare_pages", "options", "message"),
    [
        (8, {"max_model_len": 200}, "200 does not fit the KV cache, which holds 128"),
        (8, {"kv_cache_tokens": 129}, "enough for 128 tokens"),
        (1, {}, "too little"),
    ],
)
def test_what_was_asked_for_is_never_cut_silently(spare_pages, options, message):
    with pytest.raises(StartupError, match=message):
        size(spare_pages, **options)
