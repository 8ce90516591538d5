"""A copy stream for the stand-in GPU. Its work runs as late as it may, so that a missing wait changes the pages."""

from collections import deque


class LateCopyStream:
    def __init__(self, gpu, num_polls=3):
        self.num_host_waits = self.num_held_steps = 0
        self._gpu, self._num_polls, self._queued = gpu, num_polls, deque()

    def queue(self, operations):
        self._queued.append(work := _Work(self, operations, self._num_polls))
        return work

    def run_through(self, work):
        """The stand-in's copies finish only at a wait. Those of the main stream stay unfinished."""
        gpu = self._gpu
        while not work.is_done:
            first, main = self._queued.popleft(), gpu._copies
            gpu._copies = deque()
            first.operations()
            for finish in gpu._copies:
                finish()
            gpu._copies, first.is_done = main, True


class _Work:
    def __init__(self, stream, operations, num_polls):
        self.operations, self.is_done = operations, False
        self._stream, self._polls_left = stream, num_polls

    def seconds(self):
        self._polls_left -= 1
        if self._polls_left < 0:
            self._stream.run_through(self)
        return 0.0 if self.is_done else None

    def hold_steps(self):
        self._stream.num_held_steps += 1
        self._stream.run_through(self)

    def wait(self):
        self._stream.num_host_waits += 1
        self._stream.run_through(self)
