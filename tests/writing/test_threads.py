"""The threads behind saves and tools: actions in order, bounded memory, and errors that stop it."""

import errno
import random
import threading
import time
from functools import partial

import numpy as np
import pytest

import bundle
from bundle import work
from bundle.pipeline import Pipeline
from bundle.reading.arrays import Arrays
from bundle.storage.local import LocalSink
from bundle.tensor.stream import STEP_BYTES

PATIENCE = 30
THREE_STEPS = STEP_BYTES * 2 // 3  # In values of four bytes.
FORMATS = ["v2", "safetensors", "npz"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert not [thread for thread in set(threading.enumerate()) - before if thread.is_alive()]


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_every_action_is_called_once_and_in_order(threads):
    rng, called, given = random.Random(0), [], 0

    def task(number):
        time.sleep(number % 7 * 1e-4)
        return partial(called.append, number)

    with Pipeline(threads) as pipeline:
        for _ in range(300):
            count = rng.randrange(12)
            numbers, given = range(given, given + count), given + count
            if rng.random() < 0.5:
                pipeline.run((partial(task, number) for number in numbers), count)
            else:
                for number in numbers:
                    pipeline.then(called.append, number)
            if rng.random() < 0.1:
                pipeline.finish()
                assert len(called) == given
    assert called == list(range(given))


def test_a_slow_task_lets_only_a_few_others_run_ahead():
    begun, called, ahead = [], [], []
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
        return partial(called.append, number)

    with Pipeline(2) as pipeline:
        pipeline.run((partial(task, number) for number in range(50)), 50)
    assert sorted(ahead) == [0, 1, 2, 3]
    assert called == list(range(50))


def test_actions_go_on_while_the_caller_is_away_and_only_so_many_wait():
    has_begun, is_crowded, added = threading.Event(), threading.Event(), []

    def slow():
        has_begun.set()
        is_crowded.wait(0.2)
        assert len(added) < 100

    with Pipeline(2) as pipeline:
        pipeline.run([lambda: int, lambda: slow], 2)
        assert has_begun.wait(PATIENCE)
        for number in range(100):
            pipeline.then(int)
            added.append(number)
        is_crowded.set()


def failing_at(place):
    def passing(here, number):
        if (here, number) == (place, 20):
            raise KeyError(place)
        return number

    return passing


@pytest.mark.parametrize("count", [21, 10_000])
@pytest.mark.parametrize("place", ["drawing", "task", "action"])
def test_an_error_stops_a_pipeline_and_is_raised(place, count):
    called, passing = [], failing_at(place)

    def task(number):
        passing("task", number)
        return lambda: called.append(passing("action", number))

    with pytest.raises(KeyError, match=place), Pipeline(4) as pipeline:
        pipeline.run((partial(task, passing("drawing", n)) for n in range(count)), count)
        pipeline.then(called.append, "after")
    assert called == list(range(len(called)))
    assert len(called) <= 20


@pytest.mark.parametrize("place", ["drawing", "task"])
def test_an_error_stops_tasks_in_any_order_too(place):
    done, passing = [], failing_at(place)

    def task(number):
        done.append(passing("task", number))
        time.sleep(0.001)

    with pytest.raises(KeyError, match=place):
        work.run((partial(task, passing("drawing", n)) for n in range(10_000)), 4)
    assert len(set(done)) == len(done) < 1000


# Saves, in which the writes lag behind


@pytest.fixture
def slow_disk(monkeypatch):
    """Each write takes a while. `room` is how many more bytes fit."""
    disk, write = {"room": np.inf}, LocalSink.write

    def slowly(sink, data):
        time.sleep(0.002)
        if disk["room"] < len(data):
            raise OSError(errno.ENOSPC, "No space left on device")
        disk["room"] -= len(data)
        write(sink, data)

    monkeypatch.setattr(LocalSink, "write", slowly)
    return disk


def mixed():
    rng = np.random.default_rng(0)
    sizes = [THREE_STEPS, 5, 100_000, 0, 9, THREE_STEPS // 2, 70_000, 3, THREE_STEPS - 1]
    return {f"t{number}": rng.random(size, np.float32) for number, size in enumerate(sizes)}


@pytest.mark.parametrize(
    "options",
    [*({"format": f} for f in FORMATS), {"alignment": 4096}, {"max_shard_size": "2MB"}],
    ids=str,
)
def test_threads_change_no_byte_of_a_save(tmp_path, slow_disk, options):
    tensors = mixed()
    if "format" not in options:
        tensors |= {"words": [b"a", b"bc"], "last": tensors["t0"]}

    def files(threads):
        bundle.save(tmp_path / str(threads) / "model", tensors, threads=threads, **options)
        return {path.name: path.read_bytes() for path in (tmp_path / str(threads)).iterdir()}

    assert files(1) == files(2) == files(8)


def test_a_mapping_may_reuse_its_array_for_the_next_tensor(prefix, slow_disk):
    class Refilled:
        def items(self):
            array = np.empty(THREE_STEPS, np.float32)
            for number in range(6):
                array[:] = number
                yield str(number), array[: 10 if number % 3 == 2 else None]

    bundle.save(prefix, Refilled(), threads=4)
    found = {name: set(array.tolist()) for name, array in bundle.load(prefix).items()}
    assert found == {str(number): {number} for number in range(6)}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("short_by", [1, 5_000_000, 12_000_000])
def test_a_write_that_fails_late_keeps_the_old_checkpoint(tmp_path, slow_disk, format, short_by):
    path, tensors = tmp_path / "model", mixed()
    bundle.save(path, {"old": [1]}, format=format)
    before = sorted(tmp_path.iterdir())
    slow_disk["room"] = sum(array.nbytes for array in tensors.values()) - short_by
    with pytest.raises(OSError, match="No space"):
        bundle.save(path, tensors, format=format, threads=4)
    assert sorted(tmp_path.iterdir()) == before
    assert list(bundle.load(path)) == ["old"]


def test_a_writer_raises_at_the_tensor_whose_write_failed(tmp_path, slow_disk):
    array = np.zeros(THREE_STEPS, np.float32)
    with (
        pytest.raises(ValueError, match="a write failed halfway"),
        bundle.create(tmp_path / "model", threads=4) as writer,
    ):
        slow_disk["room"] = 2 * array.nbytes - 1
        writer["fits"] = array
        with pytest.raises(OSError, match="No space"):
            writer["too much"] = array
        slow_disk["room"] = np.inf
    assert not list(tmp_path.iterdir())


def test_diff_keeps_the_order_of_tensors_that_overlap_in_time(tmp_path):
    tensors = mixed() | {"t4s": [b"a"]}
    bundle.save(tmp_path / "a", tensors)
    bundle.save(tmp_path / "b", {k: [b"b"] if k == "t4s" else v + 1 for k, v in tensors.items()})
    alone, together = (bundle.diff(tmp_path / "a", tmp_path / "b", threads=n) for n in (1, 4))
    assert together == alone
    assert list(together.changed) == sorted(tensors.keys() - {"t3"})


@pytest.mark.parametrize("name", ["t0", "t8"])
def test_diff_raises_for_damage_in_the_last_step_of_a_tensor(prefix, name):
    bundle.save(prefix, mixed())
    with bundle.open(prefix) as checkpoint:
        (piece,) = checkpoint[name].pieces
    with open(f"{prefix}.data-00000-of-00001", "r+b") as file:
        file.seek(piece.offset + piece.size - 4)
        file.write(b"oops")
    with pytest.raises(bundle.CorruptError, match=name):
        bundle.diff(prefix, prefix, threads=4)


def test_diff_reports_the_first_damaged_tensor_though_the_next_fails_sooner(tmp_path):
    path, array = tmp_path / "model", np.zeros(THREE_STEPS, np.float32)
    bundle.save(path, {"a": array, "b": array}, max_shard_size=array.nbytes)
    first, second = sorted(tmp_path.glob("model.data-*"))
    first.write_bytes(first.read_bytes()[:-1] + b"x")
    second.write_bytes(b"")
    for _ in range(10):
        with pytest.raises(bundle.CorruptError) as raised:
            bundle.diff(path, path, threads=4)
        assert (raised.value.kind, raised.value.tensors) == ("checksum", ["a"])


def test_a_huge_shape_is_checked_before_its_steps_are_planned(prefix):
    with bundle.create(prefix, partial=True) as writer:
        writer.write_slice("t", np.ones(4, "f4"), (0,), (2**50,))
    for job in bundle.stats, partial(bundle.diff, prefix):
        with pytest.raises(bundle.CorruptError, match="gap"):
            job(prefix)


def test_small_tensors_between_large_ones_share_one_read_ahead(tmp_path, monkeypatch):
    tensors, loads, load = mixed(), [], Arrays.load
    bundle.save(tmp_path / "a", tensors)

    def counted(arrays, records, *rest):
        loads.append([record.name for record in records])
        return load(arrays, records, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Arrays, "load", counted)
        bundle.convert(tmp_path / "a", tmp_path / "b")
    assert loads == [[name for name, array in tensors.items() if array.nbytes < 1 << 20]]
    assert bundle.diff(tmp_path / "a", tmp_path / "b").equal
