"""The threads behind saves and tools: results in order, bounded memory, and errors that stop it."""

import threading
from functools import partial

import pytest

from bundle import work

PATIENCE = 30


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_every_result_is_used_once_and_in_order(threads):
    used = []
    work.run((partial(sum, range(n % 7 * 3000), n) for n in range(500)), threads, used.append)
    assert used == [sum(range(n % 7 * 3000), n) for n in range(500)]


def test_a_slow_task_lets_only_a_few_others_run_ahead():
    begun, used, ahead = [], [], []
    overtaken, overrun = threading.Event(), threading.Event()

    def task(number):
        begun.append(number)
        if number == 3:
            overtaken.set()
        if number == 10:
            overrun.set()
        if number == 0:
            assert overtaken.wait(PATIENCE)
            overrun.wait(0.2)
            ahead.extend(begun)
        return number

    work.run((partial(task, n) for n in range(50)), 2, used.append)
    assert sorted(ahead) == [0, 1, 2, 3]
    assert used == list(range(50))


@pytest.mark.parametrize("place", ["drawing", "task", "use"])
def test_an_error_stops_the_rest_and_is_raised(place):
    used = []

    def passing(here, number):
        if (here, number) == (place, 20):
            raise KeyError(place)
        return number

    tasks = (partial(passing, "task", passing("drawing", n)) for n in range(10_000))
    with pytest.raises(KeyError, match=place):
        work.run(tasks, 4, lambda number: used.append(passing("use", number)))
    assert used == list(range(len(used)))
    assert len(used) <= 20
