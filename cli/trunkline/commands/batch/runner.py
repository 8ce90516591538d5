"""Sends a file's rows to a server at batch priority, and writes each answer as it arrives."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp

from trunkline.commands.batch.bodies import GENERATING_ROUTES, choose_route, conflict, request_body
from trunkline.commands.batch.job import Job
from trunkline.commands.batch.tables.answers import answer_text
from trunkline.commands.batch.truncation import shorten
from trunkline_loadtest.client.http import HttpServer, choose_model
from trunkline_loadtest.datasets import rows
from trunkline_loadtest.datasets.rows import Row, read_rows
from trunkline_loadtest.errors import BenchError

WINDOW_ROWS, WINDOW_CHARACTERS = 4096, 16 << 20
_RETRIED_STATUSES = (429, 502, 503, 504)
_FATAL_STATUSES = (401, 403)
_LONGEST_PAUSE_SECONDS = 5.0
_NOTICE_SECONDS = 5.0
_TOO_LONG = "context_length_exceeded"
_COMPLETION_TOKENS = 16  # The API's default for a plain prompt.


def _next_window(pending: Iterator[Row]) -> list[Row]:
    """Reads the next rows and sorts them by text, so that rows with a common prefix run while it is still cached."""
    window, size = [], 0
    for row in pending:
        body = row.body or {}
        key = json.dumps([row.route, body.get("tools"), *map(body.get, ("messages", "prompt", "input", "query"))])
        window.append((key, row))
        if len(window) == WINDOW_ROWS or (size := size + len(key)) > WINDOW_CHARACTERS:
            break
    return [row for _, row in sorted(window, key=lambda pair: pair[0])]


class BatchRunner:
    def __init__(self, job: Job, server: HttpServer, notify: Callable[[str], None]) -> None:
        self._job = job
        self._config = job.config
        self._server = server
        self._journal = job.journal
        self._summary = job.summary
        self._notify = notify
        self._model = ""
        self._began = self._last_heard = time.monotonic()
        self._problem = ""  # Why requests are being retried, if they are.

    async def run(self) -> None:
        config, server = self._config, self._server
        self._model, task, *_ = choose_model(server.url, await server.models(), config.model)
        route = choose_route(config, self._model, task, self._journal.num_done > self._journal.num_failed)
        self._job.begin()
        self._journal.require({"model": self._model})
        self._job.count_resumed()
        pending = (row for row in read_rows(config.source, route, lambda _: None) if row.number not in self._journal)
        slots, self._began = asyncio.Semaphore(config.concurrency), time.monotonic()
        try:
            async with asyncio.TaskGroup() as group:
                watcher = group.create_task(self._report_progress())
                ahead = group.create_task(asyncio.to_thread(_next_window, pending))
                while window := await ahead:
                    ahead = group.create_task(asyncio.to_thread(_next_window, pending))
                    for row in window:
                        await slots.acquire()
                        group.create_task(self._answer(row)).add_done_callback(lambda _: slots.release())
                for _ in range(config.concurrency):
                    await slots.acquire()
                watcher.cancel()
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
        if problem := row.error or conflict(self._config, row):
            entry["error"] = {"code": "invalid_row", "message": problem}
        else:
            entry |= await self._request(row)
        self._journal.add(entry)
        if entry["error"] and not self._summary.first_error:
            self._summary.first_error = f"row {row.number}: {entry['error']['message']}"
        self._summary.done, self._summary.failed = self._journal.num_done, self._journal.num_failed
        self._summary.seconds = time.monotonic() - self._began

    async def _request(self, row: Row) -> dict[str, Any]:
        config, outcome = self._config, dict[str, Any]()
        request = request_body(config, self._model, row.route, row.body or {})
        status, request_id, body = await self._send(row.route, request)
        if config.truncate and row.route in GENERATING_ROUTES:
            is_too_long = status == 413 or (status != 200 and _row_error(status, body)["code"] == _TOO_LONG)
            shorter = await shorten(request, row.longest_cell, self._fits) if is_too_long else None
            outcome["truncated"] = shorter is not None
            if shorter:
                status, request_id, body = await self._send(row.route, shorter)
        error = self._check_json(body) if status == 200 else self._explain(row, status, body)
        self._count_usage(body.get("usage") or {})
        return {"response": {"status_code": status, "request_id": request_id, "body": body}, "error": error, **outcome}

    async def _fits(self, request: dict[str, Any]) -> bool:
        keys = "model", "prompt", "messages", "tools", "chat_template_kwargs", "mm_processor_kwargs"
        status, _, body = await self._send("/tokenize", {key: request[key] for key in keys if key in request})
        room = request.get("max_completion_tokens") or request.get("max_tokens") or _COMPLETION_TOKENS
        return status == 200 and bool(body.get("count", 0) + room <= body.get("max_model_len", 0))

    def _check_json(self, body: dict[str, Any]) -> dict[str, Any] | None:
        """The grammar allows only JSON, but an answer can stop before its end."""
        for choice in body.get("choices", ()) if self._config.schema is not None else ():
            try:
                json.loads(answer_text(choice) or "")
            except (ValueError, RecursionError):
                hint = "; it reached the token limit, so raise --max-tokens" * (choice.get("finish_reason") == "length")
                return {"code": "invalid_answer", "message": f"the answer is not complete JSON{hint}"}
        return None

    def _explain(self, row: Row, status: int, body: dict[str, Any]) -> dict[str, Any]:
        """Words a refusal in this command's terms. One that every row would get stops the run."""
        error = _row_error(status, body)
        message, field = error["message"], body["error"].get("param") if isinstance(body.get("error"), dict) else None
        if status == 400 and row.route == rows.CHAT and "no chat template" in message:
            raise BenchError(f"{self._model} has no chat template; give --raw to send prompts as they are")
        if error["code"] == "model_not_found":
            raise BenchError(f"row {row.number}: {message}; --model sends every row to one model")
        is_about_format = str(field).startswith("response_format") and "tools" not in (row.body or {})
        if is_about_format and self._config.schema is not None:
            raise BenchError(f"--json-schema: {message}")
        problem, advises_truncation, _ = message.partition("set truncate to")
        if not self._config.truncate and (advises_truncation or error["code"] == _TOO_LONG):
            error["message"] = f"{problem.rstrip('.; ')}; --truncate shortens long texts"
        return error

    async def _report_progress(self) -> None:
        """Also detects a lost server. Rows have no timeout, because they may wait long behind interactive requests."""
        summary, patience, last_done = self._summary, self._config.patience_seconds, self._summary.done
        while True:
            await asyncio.sleep(min(_NOTICE_SECONDS, patience))
            if summary.done == last_done:
                try:
                    if self._model not in [each.name for each in await self._server.models()]:
                        raise BenchError(f"no worker serves {self._model}")
                    self._notify(f"Waiting for answers; {summary.done:,} rows are done. {self._problem}".strip())
                except BenchError as error:
                    if time.monotonic() - self._last_heard > patience:
                        raise BenchError(
                            f"the server has been unreachable for {patience:g} s ({error}); run again to resume"
                        ) from None
                    self._notify(f"Waiting for the server: {error}")
                    continue
            else:
                rate = (summary.done - summary.resumed) / summary.seconds
                left = f"{rate:.1f} rows/s, about {(summary.rows - summary.done) / rate / 60:.1f} minutes left"
                self._notify(f"{summary.done:,} of {summary.rows:,} rows, {summary.failed:,} failed, {left}")
            self._last_heard, last_done, self._problem = time.monotonic(), summary.done, ""

    async def _send(self, route: str, body: dict[str, Any]) -> tuple[int, str, dict[str, Any]]:
        """Returns the status, request id and body. It retries while the server is overloaded or unreachable."""
        url = self._server.api + route.removeprefix("/v1") if route.startswith("/v1") else self._server.root + route
        pause = 0.1
        while True:
            try:
                async with self._server.session.post(
                    url, json=body, timeout=aiohttp.ClientTimeout(sock_connect=10)
                ) as response:
                    text, status = await response.text(errors="replace"), response.status
                if status not in _RETRIED_STATUSES + _FATAL_STATUSES:
                    return status, response.headers.get("x-request-id", ""), _parse_body(text)
                self._problem = f"HTTP {status}: {text[:300]!r}"
                if status in _FATAL_STATUSES:
                    raise BenchError(f"{url}: {self._problem}")
            except (aiohttp.ClientError, TimeoutError) as error:
                self._problem = f"{type(error).__name__}: {error}"
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _count_usage(self, usage: dict[str, Any]) -> None:
        self._summary.prompt_tokens += usage.get("prompt_tokens") or 0
        self._summary.completion_tokens += usage.get("completion_tokens") or 0
        self._summary.cached_tokens += (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def _parse_body(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(body := json.loads(text), dict):
            return body
    return {"error": {"message": text[:1000]}}


def _row_error(status: int, body: dict[str, Any]) -> dict[str, Any]:
    error = body["error"] if isinstance(body.get("error"), dict) else {"message": json.dumps(body)[:1000]}
    return {"code": error.get("code") or f"http_{status}", "message": str(error.get("message"))}
