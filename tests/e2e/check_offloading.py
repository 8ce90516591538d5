"""The cache tiers with real processes: ranks, a worker that is killed, and a model that sleeps."""

import asyncio
import json
import re

from tests.support import rank
from tests.support.checkpoints import make_checkpoint
from tests.support.cluster import http_get
from tests.support.engines import random_tokens, run, sequence
from tests.support.hybrid_families import HYBRID_VARIANTS
from tests.support.processes import serving, trunkline
from trunkline import AsyncClient
from trunkline_worker.core.tiers import loading
from trunkline_worker.runtime.tiers import copier


def exercise(model):
    """Prompts that fill the KV cache several times, asked twice and all at once, so that copies overlap with steps."""
    rounds = []
    for _ in range(2):
        requests = [sequence(random_tokens(70, seed), 6, logprobs=3) for seed in range(8)]
        requests[2].grammar = rank.Parity()
        rounds.append(run(model.engine, *requests, max_steps=10**6))
    model.engine.scheduler.cache.shut_down()
    return rounds, model.engine.scheduler.totals.tiers


def test_two_stages_of_two_ranks_each_keep_their_part(tmp_path):
    model_type, shape = HYBRID_VARIANTS["qwen3-next"]
    folders = {
        "dense": make_checkpoint(tmp_path / "dense"),
        "hybrid": make_checkpoint(tmp_path / "h", model_type, **shape),
    }
    options = {"kv_offloading_dir": tmp_path / "kv", "kv_offloading_size": 0.1, "kv_cache_tokens": 256}
    models = {(name, start): (folder, options) for name, folder in folders.items() for start in (1, 2)}
    results = rank.run_group("tests.e2e.check_offloading", tmp_path, models, 2, 2, "")
    for name in folders:
        ((cold, from_host), first), ((from_disk, _), second) = results[name, 1], results[name, 2]
        assert cold == from_host == from_disk
        assert (first.hit_tokens > 0, first.disk.loaded, second.disk.loaded > 0) == (True, 0, True)
        assert [max(each.cached for each in outcomes) for outcomes in (cold, from_host, from_disk)] == [0, 64, 64]


async def test_the_folder_outlives_a_sleep_and_a_kill(tmp_path):
    models = [str(make_checkpoint(tmp_path / name)) for name in "ab"]
    flags = "--max-loaded-models=1", "--kv-cache-tokens=256", "--threads=1", f"--kv-offloading-dir={tmp_path / 'kv'}"
    with serving(*models, *flags) as server:
        async with AsyncClient(server.address) as client:

            async def ask(model):
                return await client.generate(random_tokens(241), model=model, max_tokens=4, temperature=0, logprobs=2)

            async def check_warm():
                """So small a model may be quicker to compute than to load, which is then counted."""
                reply = await ask(models[0])
                assert reply.choices == cold.choices
                metrics = (await http_get(server.http_address, "/metrics/workers"))[1]
                assert reply.usage.cached_tokens == 240 or re.search(
                    r"misses_total{[^}]*(slower|timeout)[^}]*} 1", metrics
                )

            cold = await ask(models[0])
            assert (await ask(models[1])).usage.cached_tokens == 0
            await check_warm()
            assert "still in use" not in server.log
            before = await workers_of(client)
            for child in server.children():
                child.kill()
            async with asyncio.timeout(400):
                while not await workers_of(client) - before:
                    await asyncio.sleep(0.1)
            await check_warm()


def test_the_benchmark_reports_every_check_and_leaves_its_folder_empty(tmp_path):
    model = make_checkpoint(tmp_path / "model", max_position_embeddings=8192)
    (folder := tmp_path / "kv").mkdir()
    flags = "--tier=disk", "--repeat=1", "--threads=1", "--kv-offloading-size=0.1", f"--kv-offloading-dir={folder}"
    result = trunkline("bench", "offloading", "--model", model, *flags, "--json")
    assert result.returncode == 0, result.stderr
    rounds = {(each["scenario"], each["name"]): len(each["values"]) for each in json.loads(result.stdout)["figures"]}
    measures = {("rag", "time"): 1, ("no-reuse", "CPU time"): 8, ("no-reuse", "time"): 8, ("restart", "first token"): 1}
    assert rounds == {
        (f"{check}, disk", f"{measure} {side} the tier (s)"): count
        for (check, measure), count in measures.items()
        for side in ("without", "with")
    }
    assert not any(folder.iterdir())


async def workers_of(client):
    return {worker.address for model in await client.list_models() for worker in model.workers}


if __name__ == "__main__":
    loading.MIN_PATIENCE_SECONDS = copier.CLOSE_SECONDS = 600  # A busy machine must not look like a hung disk.
    rank.main(exercise, rank.driver_for)
