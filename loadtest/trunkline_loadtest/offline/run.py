"""Sends a file's rows to a server at batch priority, and writes each answer as it comes."""

import asyncio
import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.files import rows
from trunkline_loadtest.files.rows import Row, Source, read_rows
from trunkline_loadtest.http import HttpServer, choose_model
from trunkline_loadtest.offline.journal import Journal

WINDOW_ROWS, WINDOW_CHARACTERS = 4096, 16 << 20
_RETRIED = (429, 502, 503, 504)
_FATAL = (401, 403)
_LONGEST_PAUSE_SECONDS = 5.0
_NOTICE_SECONDS = 5.0


@dataclass(frozen=True)
class BatchConfig:
    source: Source
    output: Path
    model: str = ""
    raw: bool = False
    defaults: dict[str, Any] = field(default_factory=dict)  # For rows that generate and do not have their own.
    concurrency: int = 256
    patience_seconds: float = 300


@dataclass
class Summary:
    rows: int = 0
    done: int = 0
    failed: int = 0
    resumed: int = 0  # Done by earlier runs.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0
    complete: bool = False


def open_journal(config: BatchConfig, summary: Summary, notify: Callable[[str], None]) -> Journal:
    """Reads the whole input first, so that a file that cannot be read fails before any work."""
    source = config.source
    if config.output.resolve() == source.path.resolve():
        raise BenchError("INPUT and OUTPUT are the same file")
    summary.rows = sum(1 for _ in read_rows(source, rows.CHAT, notify))
    with source.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    flags = {"--model": config.model, "--column": source.column, "--encoding": source.encoding, "--raw": config.raw}
    journal = Journal(config.output, {"input": digest, **flags, "sampling": config.defaults})
    summary.done, summary.resumed, summary.failed = journal.num_done, journal.num_done, journal.num_failed
    summary.complete = summary.done >= summary.rows
    return journal


def in_sharing_order(pending: Iterator[Row]) -> list[Row]:
    """The next window of rows. Sorted by their text, those with one beginning run together while it is cached."""
    window, size = [], 0
    for row in pending:
        body = row.body or {}
        key = json.dumps([row.route, body.get("tools"), *map(body.get, ("messages", "prompt", "input", "query"))])
        window.append((key, row))
        if len(window) == WINDOW_ROWS or (size := size + len(key)) > WINDOW_CHARACTERS:
            break
    return [row for _, row in sorted(window, key=lambda pair: pair[0])]


class Batch:
    def __init__(
        self, config: BatchConfig, server: HttpServer, journal: Journal, summary: Summary, notify: Callable[[str], None]
    ) -> None:
        self._config, self._server, self._journal, self._summary, self._notify = (
            config,
            server,
            journal,
            summary,
            notify,
        )
        self._model = ""
        self._began = self._last_heard = self._last_notice = time.monotonic()

    async def run(self) -> None:
        config, server = self._config, self._server
        self._model, task = choose_model(server.url, await server.models(), config.model)
        route = rows.EMBEDDING if task == "embed" else rows.COMPLETION if config.raw else rows.CHAT
        if route == rows.EMBEDDING and (config.defaults or config.raw):
            raise BenchError(f"{self._model} makes embeddings, so --raw and the sampling flags do not apply")
        pending = (row for row in read_rows(config.source, route, lambda _: None) if row.number not in self._journal)
        slots, self._began = asyncio.Semaphore(config.concurrency), time.monotonic()
        try:
            async with asyncio.TaskGroup() as group:
                ahead = group.create_task(asyncio.to_thread(in_sharing_order, pending))
                while window := await ahead:
                    ahead = group.create_task(asyncio.to_thread(in_sharing_order, pending))
                    for row in window:
                        await slots.acquire()
                        group.create_task(self._answer(row)).add_done_callback(lambda _: slots.release())
        except* BenchError as failures:
            raise failures.exceptions[0] from None
        self._summary.complete = True

    async def _answer(self, row: Row) -> None:
        entry: dict[str, Any] = {
            "id": f"batch_req_{row.number}",
            "custom_id": row.id,
            "row": row.number,
            "response": None,
        }
        if row.body is None:
            entry["error"] = {"code": "invalid_row", "message": row.error}
        else:
            status, request_id, body = await self._send(row.route, row.body)
            entry["response"] = {"status_code": status, "request_id": request_id, "body": body}
            entry["error"] = None if status == 200 else _error_of(status, body)
            if status == 400 and row.route == rows.CHAT and "no chat template" in entry["error"]["message"]:
                raise BenchError(f"{self._model} has no chat template; give --raw to send prompts as they are")
            self._count(body.get("usage") or {})
        self._journal.add(entry)
        summary, now = self._summary, time.monotonic()
        summary.done, summary.failed, summary.seconds = (
            self._journal.num_done,
            self._journal.num_failed,
            now - self._began,
        )
        if now - self._last_notice > _NOTICE_SECONDS:
            self._last_notice, rate = now, (summary.done - summary.resumed) / summary.seconds
            left = f"about {(summary.rows - summary.done) / rate / 60:.1f} minutes left"
            self._notify(
                f"{summary.done:,} of {summary.rows:,} rows, {summary.failed:,} failed, {rate:.1f} a second, {left}"
            )

    async def _send(self, route: str, own: dict[str, Any]) -> tuple[int, str, dict[str, Any]]:
        """A server that is full or away is not the row's fault, so that is tried again."""
        generates = route in (rows.CHAT, rows.COMPLETION)
        body = {"model": self._model, **(self._config.defaults if generates else {}), **own, "pool": "batch"}
        if "max_completion_tokens" in own and "max_tokens" not in own:
            body.pop("max_tokens", None)
        for key in ("stream", "stream_options"):
            body.pop(key, None)
        pause, url = 0.1, self._server.api + route.removeprefix("/v1")
        while True:
            try:
                async with self._server.session.post(
                    url, json=body, timeout=aiohttp.ClientTimeout(sock_connect=10)
                ) as response:
                    text, status = await response.text(errors="replace"), response.status
                problem = f"HTTP {status}: {text[:300]!r}"
                if status in _FATAL:
                    raise BenchError(f"{url}: {problem}")
                if status not in _RETRIED:
                    self._last_heard = time.monotonic()
                    return status, response.headers.get("x-request-id", ""), _object_of(text)
                if status == 429:
                    self._last_heard = time.monotonic()
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = f"{type(error).__name__}: {error}"
            if pause > 0.1 and time.monotonic() - self._last_heard > self._config.patience_seconds:
                raise BenchError(
                    f"{url} has been away for {self._config.patience_seconds:g} s ({problem}); run again to resume"
                )
            if time.monotonic() - self._last_notice > _NOTICE_SECONDS:
                self._last_notice = time.monotonic()
                self._notify(f"Waiting for the server: {problem}")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _count(self, usage: dict[str, Any]) -> None:
        self._summary.prompt_tokens += usage.get("prompt_tokens") or 0
        self._summary.completion_tokens += usage.get("completion_tokens") or 0
        self._summary.cached_tokens += (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def _object_of(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(body := json.loads(text), dict):
            return body
    return {"error": {"message": text[:1000]}}


def _error_of(status: int, body: dict[str, Any]) -> dict[str, Any]:
    error = body["error"] if isinstance(body.get("error"), dict) else {"message": json.dumps(body)[:1000]}
    return {"code": error.get("code") or f"http_{status}", "message": str(error.get("message"))}
