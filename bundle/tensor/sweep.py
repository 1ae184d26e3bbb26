"""The engine behind copying, casting, averaging, comparing and summarising.

It goes through streams in steps that fit into a core's cache, on all cores, and in memory that is
reused. Each thread fetches a step, checksums it and computes with it before it takes the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TypeVar

from bundle import work
from bundle.tensor.stream import Fetch, Scratch, Stream, steps
from bundle.work import Meter

T = TypeVar("T")

# Every thread holds several buffers, and more threads than this would only wait for memory.
_MOST_THREADS = 8
# Narrow types are widened for arithmetic, so a step is counted in elements of this size or more.
_LEAST_WIDTH = 4


class Sweeper:
    """Keeps its scratch memory from one tensor to the next."""

    def __init__(self, threads: int | None) -> None:
        self._threads = min(work.thread_count(threads), _MOST_THREADS)
        self._spare: list[Scratch] = []

    def sweep(
        self,
        streams: Sequence[Stream],
        compute: Callable[..., T],
        use: Callable[[T], object],
        meter: Meter,
    ) -> None:
        """Go through fixed-width streams of one shape, side by side.

        `compute(scratch, *values)` gets each step on any thread. `use` gets its results in order,
        while their scratch memory is still valid. The meter counts the first stream's bytes.
        """
        cursors = [stream.cursor() for stream in streams]
        width = max(_LEAST_WIDTH, *(stream.type.width for stream in streams))
        step = max(cursor.step_bytes for cursor in cursors) // width

        def task(count: int, fetches: list[Fetch]) -> tuple[Scratch, int, T]:
            try:
                scratch = self._spare.pop()
            except IndexError:
                scratch = Scratch()
            scratch.in_use = 0
            return scratch, count, compute(scratch, *[fetch(scratch) for fetch in fetches])

        def finish(done: tuple[Scratch, int, T]) -> None:
            scratch, count, result = done
            use(result)
            self._spare.append(scratch)
            meter.advance(count * streams[0].type.width)

        counts = steps(prod(streams[0].shape), step)
        tasks = (partial(task, n, [cursor.claim(n) for cursor in cursors]) for n in counts)
        work.run(tasks, self._threads, finish)
        for cursor in cursors:
            cursor.finish()
