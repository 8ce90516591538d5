"""Runs a client command in this process, on a thread, so that it can call the test's own routers."""

import asyncio
import sys
from unittest import mock

from trunkline.main import parse_arguments


async def run_command(*arguments):
    args = parse_arguments(list(map(str, arguments)))
    module = sys.modules[args.run.__module__]
    with mock.patch.object(module, "set_up_tool", create=True):  # It needs the main thread.
        await asyncio.to_thread(args.run, args)


async def run_batch(cluster, *arguments):
    await run_command("batch", *arguments, "--url", cluster.router.endpoint.http_address)
