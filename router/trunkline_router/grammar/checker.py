"""Checks grammars before admission, in child processes.

llguidance recurses along references, so a long chain of them overflows its stack. That must cost one request, not the
router, and must never reach a worker.
"""

import asyncio
import contextlib
import hashlib
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict

from trunkline_protos.errors import invalid
from trunkline_router.grammar.builder import Draft

MAX_CHECK_SECONDS = 5
_START_SECONDS = 60
_NUM_PROCESSES = 2
_KEPT_BYTES = 16 << 20
_LINE_BYTES = 64 << 20


class GrammarChecker:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_NUM_PROCESSES)
        self._idle: list[Process] = []
        self._passed: OrderedDict[bytes, str] = OrderedDict()
        self._passed_bytes = 0

    async def check(self, draft: Draft) -> str:
        """Returns the grammar in llguidance's own form."""
        question = json.dumps([(part.name, part.kind, part.source) for part in draft.parts]).encode()
        key = hashlib.sha256(question).digest()
        if key not in self._passed:
            async with self._slots:
                if key not in self._passed:  # An equal one may have gone ahead.
                    self._keep(key, await self._ask(question, draft))
        self._passed.move_to_end(key)
        return self._passed[key]

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _ask(self, question: bytes, draft: Draft) -> str:
        self._idle = [process for process in self._idle if process.returncode is None]
        process, line = self._idle.pop() if self._idle else await _start(), b""
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            process.stdin.write(question + b"\n")
            line = await asyncio.wait_for(process.stdout.readline(), MAX_CHECK_SECONDS)
        except TimeoutError:
            raise invalid(draft.field, f"it takes more than {MAX_CHECK_SECONDS} s to compile") from None
        finally:
            if line:
                self._idle.append(process)
            else:
                await _end(process)
        if not line:
            raise invalid(draft.field, "it is too large, or its references go too deep, to compile")
        faulty_part, text = json.loads(line)
        if faulty_part is not None:
            raise invalid(draft.parts[faulty_part].field, text)
        return str(text)

    def _keep(self, key: bytes, definition: str) -> None:
        self._passed_bytes += len(definition) - len(self._passed.pop(key, ""))
        while self._passed and self._passed_bytes > _KEPT_BYTES:
            self._passed_bytes -= len(self._passed.popitem(last=False)[1])
        self._passed[key] = definition


async def _start() -> Process:
    command = sys.executable, "-P", "-m", "trunkline_router.grammar.child"
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=_LINE_BYTES, start_new_session=True
    )
    assert process.stdout is not None
    try:
        if not await asyncio.wait_for(process.stdout.readline(), _START_SECONDS):
            raise RuntimeError(f"{' '.join(command)} did not start")
    except BaseException:
        await _end(process)
        raise
    return process


async def _end(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()
