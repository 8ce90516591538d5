"""A batch run that a release's own code began, and that was killed, is finished by the tree."""

import asyncio
import csv
import json

import pyarrow.parquet
import pytest

from tests.compat.builds import Build
from tests.support.cluster import until
from tests.support.commands import run_batch
from trunkline_loadtest.errors import BenchError

NUM_ROWS, MAX_TOKENS = 20, 3
FLAGS = "--raw", f"--max-tokens={MAX_TOKENS}", "--seed=1"


@pytest.fixture(scope="module")
def release(recorded):
    return Build.of_commit((recorded / "commit").read_text().strip())


def answers_by_id(path):
    if path.suffix == ".jsonl":
        entries = map(json.loads, path.read_text().splitlines())
        return {each["custom_id"]: each["response"]["body"]["choices"][0]["text"] for each in entries}
    if path.suffix == ".parquet":
        rows = pyarrow.parquet.read_table(path).to_pylist()
    else:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
    return {row["id"]: row["answer"] for row in rows if not row["error"]}


@pytest.mark.parametrize(("name", "notes"), [("out.jsonl", "notes"), ("out.csv", '"long\nnotes"'), ("out.parquet", "")])
async def test_a_killed_run_resumes_whatever_its_outputs_name(release, cluster, tmp_path, name, notes):
    await cluster.start(max_num_seqs=1)
    runner, source, output = cluster.worker.runner, tmp_path / "in.csv", tmp_path / name
    source.write_text(f"id,prompt,{notes}\n" + "".join(f"{row:03},p{row},\n\n" for row in range(NUM_ROWS)))
    runner.close_at = MAX_TOKENS * 10
    with release.start("batch", source, output, *FLAGS, "--url", cluster.router.endpoint.http_address) as process:
        try:
            await until(lambda: process.poll() or (output.exists() and output.read_bytes().count(b"\n") >= 5))
        finally:
            process.kill()
        errors = (await asyncio.to_thread(process.communicate))[1]
    runner.close_at = None
    runner.gate.set()
    begun = output.read_bytes().rpartition(b"\n")[0]
    assert 4 <= begun.count(b"\n") < NUM_ROWS - 1, errors

    with pytest.raises(BenchError, match="begun with another --id-column"):
        await run_batch(cluster, source, output, *FLAGS, "--id-column=prompt")
    await run_batch(cluster, source, output, *FLAGS)
    assert (output if output.suffix == ".jsonl" else tmp_path / f"{name}.journal").read_bytes().startswith(begun)
    await run_batch(cluster, source, whole := tmp_path / f"whole{output.suffix}", *FLAGS)
    assert answers_by_id(output) == answers_by_id(whole)
    assert len(answers_by_id(output)) == NUM_ROWS
