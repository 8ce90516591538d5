"""`trunkline batch` as a real process that is killed part of the way through."""

import asyncio
import json
import sys

import pytest

from tests.support.cluster import until
from tests.support.commands import run_batch
from tests.support.processes import ENVIRONMENT, PROGRAM

MAX_TOKENS = 3


def answers(path):
    entries = sorted(map(json.loads, path.read_text().splitlines()), key=lambda entry: entry["row"])
    return [(entry["custom_id"], entry["response"]["body"]["choices"][0]["text"]) for entry in entries]


async def test_after_kills_no_row_is_lost_or_doubled(cluster, tmp_path):
    await cluster.start(max_num_seqs=1)
    runner, source, output = cluster.worker.runner, tmp_path / "in.jsonl", tmp_path / "out"
    source.write_text("".join(json.dumps({"id": f"r{row}", "prompt": str(row)}) + "\n" for row in range(300)))
    flags = "--url", cluster.router.endpoint.http_address, "--raw", f"--max-tokens={MAX_TOKENS}", "--seed=1", "--json"
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}

    async def start(path):
        return await asyncio.create_subprocess_exec(*PROGRAM, "batch", source, path, *flags, env=ENVIRONMENT, **pipes)

    for count in (20, 90):
        # The engine pauses a little after `count` rows, so the run cannot finish before it is killed.
        runner.close_at = runner.num_steps + MAX_TOKENS * (count + 5)
        process = await start(output)
        await until(lambda count=count: output.exists() and output.read_bytes().count(b"\n") >= count, seconds=300)
        assert b"another run is writing it" in (await (await start(output)).communicate())[1]
        process.kill()
        await process.communicate()
        runner.close_at = None
        runner.gate.set()
        await until(cluster.is_idle)
        output.write_bytes(output.read_bytes()[:-9])

    assert 89 <= json.loads((await (await start(output)).communicate())[0])["resumed"] < 300
    await (await start(tmp_path / "whole")).communicate()
    assert len(answers(output)) == 300
    assert answers(output) == answers(tmp_path / "whole")


@pytest.mark.parametrize(("name", "moment"), [("out.csv", "csv_file._cell"), ("out.parquet", "parquet_file._arrays")])
async def test_a_kill_while_the_table_is_written_leaves_no_half_table(cluster, tmp_path, name, moment):
    await cluster.start()
    source, output = tmp_path / "in.txt", tmp_path / name
    source.write_text("b\na\n")
    flags = "--raw", f"--max-tokens={MAX_TOKENS}", "--seed=1"
    code = (
        f"import os, trunkline.main; from trunkline.commands.batch.tables import {moment.partition('.')[0]}; "
        f"{moment} = lambda *_: os.kill(os.getpid(), 9); trunkline.main.main()"
    )
    command = sys.executable, "-c", code, "batch", source, output, *flags, "--url", cluster.router.endpoint.grpc_address
    process = await asyncio.create_subprocess_exec(*command, env=ENVIRONMENT)
    assert (await process.wait(), output.exists()) == (-9, False)
    await run_batch(cluster, source, output, *flags)
    assert cluster.router.dispatcher.totals["fake"].codes["OK"] == 2
    await run_batch(cluster, source, whole := tmp_path / f"whole{output.suffix}", *flags)
    assert output.read_bytes() == whole.read_bytes()


async def test_a_summary_with_accents_is_printed_in_an_ascii_locale(cluster, tmp_path):
    await cluster.start()
    (source := tmp_path / "in.csv").write_text("text,max_tokens\nZoë,1\nb,zéro\n", encoding="utf-8")
    command = *PROGRAM, "batch", source, tmp_path / "out.csv", "--raw", "--url", cluster.router.endpoint.http_address
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = await asyncio.create_subprocess_exec(*command, env=ENVIRONMENT | locale, stdout=asyncio.subprocess.PIPE)
    assert rb"'z\xe9ro' is not a number" in (await process.communicate())[0]
    assert (process.returncode, "Zoë".encode() in (tmp_path / "out.csv").read_bytes()) == (0, True)
