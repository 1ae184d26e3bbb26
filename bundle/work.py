"""Running tasks on a few threads, and reporting how far they are."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Generic, TypeVar

T = TypeVar("T")

Progress = Callable[[int, int], object]
"""Called with the bytes done and the bytes in all."""

Task = Callable[[], object]

# More threads than this only compete for memory bandwidth, and each holds a buffer.
_MOST_THREADS = 32
# This many results may wait for their turn without holding up a thread. Each takes memory.
_LEAD = 2


def thread_count(threads: int | None) -> int:
    """The caller's choice, or else the cores that this process may use."""
    if threads is None:
        affinity = getattr(os, "sched_getaffinity", None)
        return min(len(affinity(0)) if affinity else os.cpu_count() or 1, _MOST_THREADS)
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return threads


def run(
    tasks: Iterable[Callable[[], T]], threads: int, use: Callable[[T], object] | None = None
) -> None:
    """Run tasks on up to `threads` threads, this one included. The first error stops the rest.

    Tasks are drawn one at a time as threads come free, so there may be any number of them.
    `use` gets the results one at a time, in the order of the tasks, on any of the threads.
    """
    rest = iter(tasks)
    first = deque(islice(rest, threads))
    threads = len(first)
    # A task may hold values, so the first ones are let go of as they are drawn.
    tasks = chain((first.popleft() for _ in range(threads)), rest)
    if threads <= 1:
        for task in tasks:
            result = task()
            if use:
                use(result)
        return
    crew = _Crew(tasks, use, threads + _LEAD)
    helpers = [threading.Thread(target=crew.work, daemon=True) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    crew.work()
    for helper in helpers:
        helper.join()
    if crew.errors:
        raise crew.errors[0]


class _Crew(Generic[T]):
    """What the threads of one `run` share.

    Waking a thread is slow, so none waits for its result's turn. It leaves the result behind, and
    the thread that uses the one before goes on to use it too.
    """

    def __init__(
        self, tasks: Iterable[Callable[[], T]], use: Callable[[T], object] | None, most_open: int
    ) -> None:
        self._queue, self._use = enumerate(tasks), use
        self._drawing, self._leaving = threading.Lock(), threading.Lock()
        # A task takes up room from when it is drawn until its result has been used.
        self._room, self._most_open = threading.Semaphore(most_open), most_open
        self._waiting: dict[int, T] = {}
        self._next_to_use = 0
        self.errors: list[BaseException] = []

    def work(self) -> None:
        try:
            while self._room.acquire() and not self.errors:
                with self._drawing:
                    number, task = next(self._queue, (0, None))
                if task is None:
                    self._room.release()
                    return
                if self._use:
                    self._hand_in(self._use, number, task())
                else:
                    task()
                    self._room.release()
        except BaseException as error:
            self.errors.append(error)
            self._room.release(self._most_open)

    def _hand_in(self, use: Callable[[T], object], number: int, result: T) -> None:
        with self._leaving:
            if number != self._next_to_use:
                self._waiting[number] = result
                return
        while not self.errors:
            use(result)
            self._room.release()
            with self._leaving:
                self._next_to_use += 1
                if self._next_to_use not in self._waiting:
                    return
                result = self._waiting.pop(self._next_to_use)


class Meter:
    """Adds up bytes from any thread for a progress callback, which it calls one at a time."""

    def __init__(self, progress: Progress | None = None, total: Callable[[], int] = int) -> None:
        # Finding the total can take a pass over the index, so it is skipped without a callback.
        self._progress = progress
        self._total = total() if progress else 0
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, size: int) -> None:
        """Count more bytes as done."""
        if self._progress:
            with self._lock:
                self._done = min(self._done + size, self._total)
                self._progress(self._done, self._total)

    def finish(self) -> None:
        """Report the whole as done, including what was skipped."""
        self.advance(self._total)
