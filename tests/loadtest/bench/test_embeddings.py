"""`bench embed` gives a server and the offline loops the same work."""

import asyncio
import sys

import pytest

from tests.support import oneshots


@pytest.mark.parametrize(
    ("auto_truncate", "problem"), [(True, "truncates texts of 100 tokens to 32"), (False, "the model takes 1 to 32")]
)
async def test_texts_that_are_too_long_for_the_server_are_refused(cluster, tmp_path, auto_truncate, problem):
    await oneshots.serve(cluster, oneshots.load(oneshots.save_encoder(tmp_path)), auto_truncate=auto_truncate)
    command = "-m", "trunkline", "bench", "embed", cluster.router.endpoint.grpc_address, "--tokens", "100"
    process = await asyncio.create_subprocess_exec(sys.executable, *command, stderr=asyncio.subprocess.PIPE)
    _, errors = await process.communicate()
    assert process.returncode != 0
    assert problem in errors.decode()
