"""Offline batches, against a real router."""

import asyncio
import contextlib
import json
import random
import tracemalloc

import pytest

from tests.support.cluster import until
from tests.support.odd_values import ODD_VALUES, places
from trunkline.commands.batch import runner
from trunkline.commands.batch.job import BatchConfig, Job
from trunkline.commands.batch.journal import Journal
from trunkline.commands.batch.runner import BatchRunner
from trunkline_loadtest.client.http import HttpServer
from trunkline_loadtest.datasets.rows import DatasetSource
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials

DEFAULTS = {"max_tokens": 3, "seed": 1}


def write(path, prompts):
    path.write_text("".join(json.dumps({"id": f"r{i}", "prompt": text}) + "\n" for i, text in enumerate(prompts)))
    return path


def entries(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda entry: entry["row"])


async def batch(cluster, source, output, **options):
    config = BatchConfig(source=DatasetSource(source), output=output, **{"raw": True, "defaults": DEFAULTS, **options})
    async with contextlib.aclosing(HttpServer(cluster.router.endpoint.http_address, Credentials(), True)) as server:
        with contextlib.closing(Job(config, print)) as job:
            await BatchRunner(job, server, print).run()
    return job.summary


async def test_bad_rows_get_error_rows_and_refusals_are_tried_again(cluster, tmp_path):
    await cluster.start(max_num_seqs=2, router={"max_queued_tokens": 20})
    source = write(tmp_path / "in.jsonl", ["a", "", "b" * 5000, *"cdefghijklmnop"])
    cluster.worker.runner.gate.clear()  # The worker takes no step until the queue has overflowed.
    running = asyncio.create_task(batch(cluster, source, tmp_path / "out"))
    await until(lambda: any(cluster.router.dispatcher.totals["fake"].refusals.values()))
    cluster.worker.runner.gate.set()
    summary = await running
    errors = [entry["error"] and entry["error"]["code"] for entry in entries(tmp_path / "out")]
    assert errors == [None, "invalid_row", "context_length_exceeded", *[None] * 14]
    assert (summary.done, summary.failed, summary.complete) == (17, 2, True)


async def test_every_row_of_a_fuzzed_input_gets_an_answer_or_an_error(cluster, tmp_path):
    await cluster.start()
    rng, lines = random.Random(0), []
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "stop": ["x"], "stream": True}
    for _ in range(300):
        wrapped = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat}
        row = json.loads(json.dumps(rng.choice([wrapped, chat, {"id": 1, "prompt": "a", "system": "s", "seed": 1}])))
        parent, key = rng.choice(list(places(row)))
        parent[key] = rng.choice(ODD_VALUES)
        lines.append(json.dumps(row))
    (tmp_path / "in.jsonl").write_text("\n".join([json.dumps(chat), *lines]))
    summary = await batch(cluster, tmp_path / "in.jsonl", tmp_path / "out", raw=False, model="fake")
    assert (summary.done, summary.complete) == (301, True)
    statuses = {entry["response"] and entry["response"]["status_code"] for entry in entries(tmp_path / "out")}
    assert statuses == {None, 200, 400}


async def test_rows_with_one_prefix_run_together_at_batch_priority(cluster, tmp_path):
    await cluster.start(num_pages=32, max_model_len=256, options={"batch_pool": True})
    prompts = [letter * 160 + str(turn) for turn in range(6) for letter in "abcdefgh"]
    # One at a time, since a row that is held up could be overtaken until its prefix is evicted.
    summary = await batch(cluster, write(tmp_path / "in.jsonl", prompts), tmp_path / "out", concurrency=1)
    assert summary.cached_tokens == 8 * 5 * 160


async def test_an_output_is_never_mixed_with_another_jobs(cluster, tmp_path):
    await cluster.start()
    source, output = write(tmp_path / "in.jsonl", "ab"), tmp_path / "out"
    await batch(cluster, source, output)
    with pytest.raises(BenchError, match="begun with another --max-tokens, --temperature or --seed"):
        await batch(cluster, source, output, defaults={})
    with pytest.raises(BenchError, match="begun with another input"):
        await batch(cluster, write(source, "ac"), output)
    with pytest.raises(BenchError, match=r"no in\.jsonl\.progress"):
        await batch(cluster, write(tmp_path / "other.jsonl", "a"), source)
    assert len(entries(output)) == 2


async def test_a_row_that_names_another_model_stops_the_run_unless_one_is_given(cluster, tmp_path):
    await cluster.start()
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"model": "theirs", "prompt": "a"}}
    (source := tmp_path / "in.jsonl").write_text(f"oops\n{json.dumps(line)}")
    with pytest.raises(BenchError, match="--model sends every row"):
        await batch(cluster, source, tmp_path / "out")
    summary = await batch(cluster, source, tmp_path / "out", model="fake")
    assert (summary.done, summary.failed, len(entries(tmp_path / "out"))) == (2, 1, 2)


async def test_a_server_that_stays_away_stops_the_run_without_error_rows(cluster, tmp_path):
    await cluster.start()
    cluster.worker.runner.close_at = 10
    source = write(tmp_path / "in.jsonl", map(str, range(50)))
    task = asyncio.create_task(batch(cluster, source, tmp_path / "out", concurrency=1, patience_seconds=0.2))
    await until(lambda: cluster.worker.runner.num_steps == 10)
    await cluster.stop_worker(cluster.worker)
    with pytest.raises(BenchError, match="run again to resume"):
        await task
    assert [entry["error"] for entry in entries(tmp_path / "out")] == [None] * 3


async def test_memory_is_flat_at_ten_times_the_rows(cluster, tmp_path, monkeypatch):
    async def answer(*_):
        return 200, "", {}

    monkeypatch.setattr(runner, "WINDOW_ROWS", 20)
    monkeypatch.setattr(BatchRunner, "_send", answer)
    await cluster.start()
    peaks = []
    for count in (300, 3000):
        source = write(tmp_path / f"{count}.jsonl", (random.Random(i).randbytes(2500).hex() for i in range(count)))
        tracemalloc.start()
        await batch(cluster, source, tmp_path / f"{count}.out", concurrency=32)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_the_journal_keeps_nothing_for_each_finished_row(tmp_path):
    with contextlib.closing(Journal(tmp_path / "out", {})) as journal:
        tracemalloc.start()
        for row in range(1, 5000, 2):
            journal.add({"row": row + 1, "error": None})
            journal.add({"row": row, "error": None})
        retained = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert (5000 in journal, 5001 in journal) == (True, False)
    assert retained < 50_000
