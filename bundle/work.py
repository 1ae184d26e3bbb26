"""Running tasks on a few threads, and reporting how far they are."""

import os
import threading
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Generic, TypeVar

T = TypeVar("T")

Progress = Callable[[int, int], object]
"""Called with the bytes done and the bytes in all."""

Task = Callable[[], object]

# More threads than this only compete for memory bandwidth, and each holds a buffer.
_MOST_THREADS = 32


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
    `use` gets each result in the order of the tasks, on the thread that made it. A result may
    therefore live in a buffer that this thread reuses for its next task.
    """
    rest = iter(tasks)
    first = list(islice(rest, threads))
    if len(first) <= 1:
        for task in chain(first, rest):
            result = task()
            if use:
                use(result)
        return
    crew = _Crew(chain(first, rest), use)
    helpers = [threading.Thread(target=crew.work, daemon=True) for _ in first[1:]]
    for helper in helpers:
        helper.start()
    crew.work()
    for helper in helpers:
        helper.join()
    if crew.errors:
        raise crew.errors[0]


class _Crew(Generic[T]):
    """What the threads of one `run` share."""

    def __init__(self, tasks: Iterable[Callable[[], T]], use: Callable[[T], object] | None) -> None:
        self._queue, self._use = enumerate(tasks), use
        self._drawing, self._turn = threading.Lock(), threading.Condition()
        self._results_used = 0
        self.errors: list[BaseException] = []

    def work(self) -> None:
        try:
            while not self.errors:
                with self._drawing:
                    number, task = next(self._queue, (0, None))
                if task is None:
                    return
                result = task()
                if self._use:
                    self._use_in_turn(self._use, number, result)
        except BaseException as error:
            with self._turn:
                self.errors.append(error)
                self._turn.notify_all()

    def _use_in_turn(self, use: Callable[[T], object], number: int, result: T) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._results_used == number or self.errors)
            if not self.errors:
                use(result)
            self._results_used += 1
            self._turn.notify_all()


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
