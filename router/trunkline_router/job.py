"""One request's life in the router, from the queue to its last token."""

import asyncio
import time
from collections.abc import Callable

import grpc

from trunkline_protos import errors
from trunkline_protos.hashes import page_hashes, root_hash
from trunkline_protos.v1 import worker_pb2
from trunkline_protos.v1.inference_pb2 import GenerateResponse
from trunkline_router.answer import Answer
from trunkline_router.config import RouterConfig
from trunkline_router.link import Link
from trunkline_router.request import ValidRequest


class Job:
    """The link pushes outputs in and never waits; the client's handler takes them out at its own pace."""

    def __init__(
        self, request: ValidRequest, streaming: bool, arrived: float, config: RouterConfig, on_room: Callable[[], None]
    ) -> None:
        self.request = request
        self.answer = Answer(request)
        self.hashes = page_hashes(root_hash(request.model.name, ""), request.prompt[:-1], request.model.page_size)
        self.first_token_seconds: float | None = None
        self._streaming = streaming
        self._arrived = arrived
        self._queue_seconds = 0.0
        self._config = config
        self._on_room = on_room
        self._link: Link | None = None
        self._request_id = 0
        self._booked_sequences = 0
        self._booked_prefill: int | None = None
        self._stall_timer: asyncio.TimerHandle | None = None  # Set while paused.
        self._error: errors.TrunklineError | None = None
        self._wake = asyncio.Event()

    def start(self, link: Link, num_uncached: int) -> None:
        request = self.request
        choices = [worker_pb2.ChoiceState(index=index) for index in range(request.n)]
        submit = worker_pb2.Submit(prompt_token_ids=request.prompt, sampling=request.sampling, choices=choices)
        self._link, self._request_id = link, link.submit(submit, self)
        self._queue_seconds = time.monotonic() - self._arrived
        self._booked_prefill = num_uncached
        link.view.booked_prefill_tokens += num_uncached
        link.view.index.book(self.hashes)
        self._book_sequences(link, request.n)

    async def next(self) -> GenerateResponse:
        """All that is new. The last response is the one with usage. Tokens that came before an error are delivered."""
        answer = self.answer
        while answer.open_choices and not (self._streaming and answer.has_news):
            if self._error is not None:
                raise self._error
            self._wake.clear()
            await self._wake.wait()
        response = answer.take()
        if not answer.open_choices:
            response.timings.queue_seconds = self._queue_seconds
            response.timings.first_token_seconds = self.first_token_seconds or 0.0
            response.timings.total_seconds = time.monotonic() - self._arrived
        elif self._stall_timer is not None and self._link is not None:
            self._stall_timer.cancel()
            self._stall_timer = None
            self._link.send(worker_pb2.Command(request_id=self._request_id, resume=worker_pb2.Resume()))
            self._book_sequences(self._link, len(answer.open_choices))
        return response

    def on_output(self, output: worker_pb2.Output) -> None:
        link, answer = self._link, self.answer
        if output.HasField("error"):
            return self.on_lost(errors.from_proto(output.error))
        if link is None or output.choice not in answer.open_choices:
            return None
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self._arrived
            self._unbook_prompt(link)
        answer.add(output)
        if output.choice not in answer.open_choices:
            self._end_choice(link, output)
        if self._streaming or not answer.open_choices:
            self._wake.set()
        if self._streaming and answer.num_unread_tokens > self._config.max_unread_tokens:
            self._pause()
        return None

    def on_lost(self, error: errors.TrunklineError) -> None:
        self._error = error
        self._wake.set()
        self.close()

    def close(self) -> None:
        """Give back whatever it holds. Every exit comes here."""
        link, self._link = self._link, None
        if self._stall_timer is not None:
            self._stall_timer.cancel()
        if link is not None:
            del link.receivers[self._request_id]
            if self.answer.open_choices:
                link.send(worker_pb2.Command(request_id=self._request_id, cancel=worker_pb2.Cancel()))
            self._unbook_prompt(link)
            self._book_sequences(link, 0)

    def _end_choice(self, link: Link, output: worker_pb2.Output) -> None:
        if not output.finish_reason:  # A stop string, which the worker knows nothing of.
            link.send(worker_pb2.Command(request_id=self._request_id, cancel=worker_pb2.Cancel(choice=output.choice)))
        if not self.answer.open_choices:
            self.close()
        elif self._stall_timer is None:
            self._book_sequences(link, len(self.answer.open_choices))

    def _pause(self) -> None:
        if self._link is None or self._stall_timer is not None:
            return
        seconds = self._config.stall_seconds
        error = errors.TrunklineError(grpc.StatusCode.ABORTED, f"the client read nothing for {seconds:g} s")
        self._stall_timer = asyncio.get_running_loop().call_later(seconds, self.on_lost, error)
        self._link.send(worker_pb2.Command(request_id=self._request_id, pause=worker_pb2.Pause()))
        self._book_sequences(self._link, 0)

    def _book_sequences(self, link: Link, count: int) -> None:
        change, self._booked_sequences = count - self._booked_sequences, count
        link.view.booked_sequences += change
        if change < 0:
            self._on_room()

    def _unbook_prompt(self, link: Link) -> None:
        if self._booked_prefill is not None:
            link.view.booked_prefill_tokens -= self._booked_prefill
            link.view.index.unbook(self.hashes)
            self._booked_prefill = None
