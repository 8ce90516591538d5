"""Runs a recorded list of kernel calls on a thread pool, without returning to Python between calls.

Each call is split into tasks. A thread first runs its own contiguous share, which keeps its reads sequential, and then
steals tasks from the other shares. A call ends when its tasks are done, not when every thread has reached a barrier, so
a thread that starts late or is descheduled delays the others by one task at most.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline_kernels.cpu.jit.compiler import Compiler, helper
from trunkline_kernels.cpu.jit.isa import LINE_BYTES
from trunkline_kernels.cpu.jit.primitives import (
    NUM_KERNEL_ARGUMENTS,
    atomic_add,
    atomic_load,
    call_kernel,
    spin_hint,
    yield_core,
)
from trunkline_kernels.cpu.jit.types import Floats, Longs

_CALL_WORDS = 2 + NUM_KERNEL_ARGUMENTS  # The number of tasks, the kernel's address, its arguments.
_SPINS_BEFORE_YIELD = 256

Argument = Tensor | int | float | None


@dataclass(frozen=True, kw_only=True)
class KernelCall:
    """Calls `kernel(task, scratch, *arguments)` for each task. Floats are passed as float32 bits, and None as null."""

    address: int
    num_tasks: int
    arguments: tuple[Argument, ...]
    scratch_floats: int = 0
    inner: "KernelCall | None" = None  # A call that this kernel makes. It is here to keep its tensors alive.

    def wrapped_in(self, address: int, *arguments: Argument) -> Self:
        """The same tasks for another kernel, which gets this call as its first argument and makes it itself."""
        words = torch.tensor(encode_call(self.address, self.arguments))
        return replace(self, address=address, arguments=(words, *arguments), inner=self)


class Program:
    """Kernel calls encoded as an int64 array [calls, _CALL_WORDS] that native code can run."""

    def __init__(self, calls: list[KernelCall]) -> None:
        self.calls = calls  # Keeps the tensors alive.
        self.scratch_floats = max(call.scratch_floats for call in calls)
        self.max_tasks = max(call.num_tasks for call in calls)
        self.words = np.array(
            [[call.num_tasks, *encode_call(call.address, call.arguments)] for call in calls], np.int64
        )
        self.address = self.words.ctypes.data


def encode_call(address: int, arguments: tuple[Argument, ...]) -> list[int]:
    """The words that `call_kernel` reads."""
    return [address, *map(to_word, arguments), *[0] * (NUM_KERNEL_ARGUMENTS - len(arguments))]


def to_word(argument: Argument) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int(np.float32(argument).view(np.int32))
    return argument or 0


@helper
def _wait_for(counter: Longs, target: int) -> None:
    spins = 0
    while atomic_load(counter) < target:
        spins += 1
        if spins < _SPINS_BEFORE_YIELD:
            spin_hint()
        else:
            yield_core()


def _run_program(words: Longs, num_calls: int, counters: Longs, thread: int, num_threads: int, scratch: Floats) -> None:
    """Run one thread's part of every call in `words`.

    counters: [1 + threads, calls], zeroed. Row 0 counts finished tasks, and row 1 + t counts the tasks taken from
    thread t's share.
    """
    for index in range(num_calls):
        call = words + index * _CALL_WORDS
        num_tasks = call[0]
        finished = counters + index
        for offset in range(num_threads):
            share = (thread + offset) % num_threads
            first = (num_tasks * share + num_threads - 1) // num_threads
            size = (num_tasks * (share + 1) + num_threads - 1) // num_threads - first
            taken = counters + ((1 + share) * num_calls + index)
            count = 0
            while size > 0 and atomic_load(taken) < size:
                task = atomic_add(taken, 1)
                if task < size:
                    call_kernel(call + 1, first + task, scratch)
                    count += 1
            if count > 0 and atomic_add(finished, count) + count == num_tasks:
                break
        _wait_for(finished, num_tasks)


class _ThreadContext:
    """One thread's index and scratch memory, with which it runs its part of a program."""

    def __init__(self, entry: Callable[..., None], thread: int, num_threads: int) -> None:
        self._entry = entry
        self._thread_and_count = thread, num_threads
        self._scratch = np.empty(0, np.float32)
        self._scratch_address = 0

    def run(self, program: Program, counters: NDArray[np.int64]) -> None:
        if self._scratch.size < program.scratch_floats + LINE_BYTES:
            self._scratch = np.zeros(program.scratch_floats + LINE_BYTES, np.float32)
            self._scratch_address = -(-self._scratch.ctypes.data // LINE_BYTES) * LINE_BYTES
        self._entry(
            program.address, len(program.calls), counters.ctypes.data, *self._thread_and_count, self._scratch_address
        )


class _PoolThread(threading.Thread):
    def __init__(self, context: _ThreadContext) -> None:
        super().__init__(name="kernels", daemon=True)
        self.inbox: SimpleQueue[tuple[Program, NDArray[np.int64]] | None] = SimpleQueue()
        self._context = context

    def run(self) -> None:
        while (job := self.inbox.get()) is not None:
            self._context.run(*job)

    def stop(self) -> None:
        self.inbox.put(None)
        if threading.current_thread() is not self:
            self.join()


class ThreadPool:
    """The calling thread plus `num_threads - 1` threads that sleep between programs. `run` is not thread-safe."""

    def __init__(self, compiler: Compiler, num_threads: int) -> None:
        # ctypes releases the GIL for the length of the call.
        entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(compiler.address(_run_program))
        self._num_threads = num_threads
        self._caller = _ThreadContext(entry, 0, num_threads)
        self._threads = [_PoolThread(_ThreadContext(entry, thread, num_threads)) for thread in range(1, num_threads)]
        for thread in self._threads:
            thread.start()
            # This also runs at exit, when a thread that is still freeing tensors would abort the process.
            weakref.finalize(self, thread.stop)

    def run(self, program: Program) -> None:
        # Each run has its own counters, so a thread that wakes after the run has ended finds no task left.
        counters = np.zeros((1 + self._num_threads) * len(program.calls), np.int64)
        for thread in self._threads[: program.max_tasks - 1]:
            thread.inbox.put((program, counters))
        self._caller.run(program, counters)
