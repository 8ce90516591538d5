"""Runs the engine on its own thread, so that the event loop stays free to serve the routers' streams."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from trunkline_worker.core.engine import Engine
from trunkline_worker.core.scheduling.scheduler import Scheduler
from trunkline_worker.core.speed import SpeedMeter, calibrate
from trunkline_worker.service.held_reports import HeldReports, TimedReport
from trunkline_worker.startup.loaded import LoadedModel

Command = Callable[[Scheduler], None]

_FILE_POLL_SECONDS = 0.05  # The pace of empty steps while the engine waits for the file of an image.


class EngineThread:
    """Loads the models, then steps the engine until it is stopped.

    Commands are applied between steps. `on_reports` is called on the event loop after a step, or after several.
    """

    def __init__(
        self,
        load: Callable[[], LoadedModel | None],
        on_reports: Callable[[list[TimedReport]], None],
        meter: SpeedMeter | None = None,
    ) -> None:
        """A model that wakes brings the `meter` of its last engine, and is not calibrated again."""
        self.meter = meter or SpeedMeter()
        self.current_step: int | None = None  # The number of the step in progress, or None between steps.
        self._loop = asyncio.get_running_loop()
        self.loaded: asyncio.Future[LoadedModel | None] = self._loop.create_future()
        self.ended: asyncio.Future[None] = self._loop.create_future()  # Gets the exception if the thread dies.
        self._load = load
        self._on_reports = on_reports
        self._held = HeldReports(0)
        self._inbox: SimpleQueue[list[Command]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._stopping = False
        self._steps = itertools.count()
        self._step_began = 0.0
        self._awaits_masks = False  # Nothing can run until a slow grammar mask is ready.
        self._awaits_files = False

    @property
    def step_age(self) -> float:
        """How many seconds the current step has been running."""
        return 0.0 if self.current_step is None else time.perf_counter() - self._step_began

    def start(self) -> None:
        self._thread.start()

    async def wait_loaded(self) -> None:
        """Raise the exception if loading fails."""
        await asyncio.wait((self.loaded, self.ended), return_when=asyncio.FIRST_COMPLETED)
        if not self.loaded.done():
            self.ended.result()

    async def finish(self) -> None:
        """End the thread, and let go of the model. By then its last reports have been handled."""
        self.stop()
        await asyncio.to_thread(self._thread.join)
        # Other threads may still refer to this object. An exception's traceback holds the model too.
        self.loaded, self.ended = self._loop.create_future(), self._loop.create_future()

    def send(self, commands: list[Command]) -> None:
        """Queue commands, which take effect together before the next step."""
        if commands:
            self._inbox.put(commands)

    def wake(self) -> None:
        """Make an idle engine look for work. Any thread may call this."""
        self._inbox.put([])

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def _run(self) -> None:
        try:
            model = self._load()
            if model is not None:
                if not any(self.meter.speeds):
                    self.meter = calibrate(model.engine, model.max_model_len, time.perf_counter)
                model.engine.scheduler.cache.speeds = self.meter.speeds
                self._held = HeldReports(model.max_stream_delay)
            self._call_on_loop(self.loaded.set_result, model)
            while model is not None and not self._stopping:
                self._step(model.engine)
            if model is not None:
                model.engine.scheduler.cache.shut_down()
        except BaseException as error:
            self._call_on_loop(self.ended.set_exception, error)

    def _step(self, engine: Engine) -> None:
        # An idle engine blocks here until a command or a mask arrives.
        batches = [] if engine.has_work and not self._awaits_masks else [self._inbox.get()]
        if self._awaits_files and not batches:
            with contextlib.suppress(Empty):
                batches.append(self._inbox.get(timeout=_FILE_POLL_SECONDS))
        while not self._inbox.empty():
            batches.append(self._inbox.get())
        if any(batches):  # A new request could make this step a long one.
            self._report(self._held.take())
        self._step_began = time.perf_counter()
        self.current_step = next(self._steps)
        for commands in batches:
            for command in commands:
                command(engine.scheduler)
        report = engine.step()
        seconds = self.step_age
        if report.work is not None:
            self.meter.observe(report.work, seconds)
            engine.observe(report, seconds, self.meter.speeds)
        self._awaits_masks = report.work is None and any(each.awaits_mask for each in engine.scheduler.running.values())
        self._awaits_files = (
            bool(report.wanted_images) and report.work is None and not engine.scheduler.cache.is_copying
        )
        self.current_step = None
        self._report(self._held.add(report, seconds))

    def _report(self, reports: list[TimedReport]) -> None:
        if reports:
            self._call_on_loop(self._on_reports, reports)

    def _call_on_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        try:
            self._loop.call_soon_threadsafe(callback, *arguments)
        except RuntimeError:  # The loop closed during the step.
            self._stopping = True
