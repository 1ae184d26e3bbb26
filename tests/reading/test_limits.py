"""Sizes well above everyday use, and the memory that they take."""

import os
import subprocess
import sys
import tracemalloc
from contextlib import nullcontext
from itertools import permutations

import numpy as np
import pytest
from support.checkpoints import craft, data_of, entry, floats, header, posix_only, same

import bundle
from bundle.codec.checksum import combine, crc32c, mask
from bundle.tensor import boxes
from bundle.tensor.stream import STEP_BYTES, Scratch


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_hundred_thousand_slices(prefix):
    array = np.arange(100_000, dtype=np.int32).reshape(250, 400)
    with bundle.create(prefix, durable=False) as out:
        for start in np.ndindex(array.shape):
            out.write_slice("w", array[start].reshape(1, 1), start, array.shape)
    assert same(bundle.load(prefix)["w"], array)


@pytest.mark.parametrize("broken", [False, True])
def test_the_overlap_check_is_linear(monkeypatch, broken):
    # A staircase of long thin boxes, which defeats sorting and sweeping.
    size, calls, intersect = 2000, [], boxes.intersect
    slices = [((n, 1), (n, size - n)) for n in range(size)]
    slices += [((n + 1, size - n - 1), (n, 1)) for n in range(size - 1)]
    slices += [((7, 1), (1900, 1))] * broken
    monkeypatch.setattr(boxes, "intersect", lambda a, b: calls.append(1) or intersect(a, b))
    assert boxes.find_fault(slices, boxes.whole((size, size))) == (
        ((7, 1900), True) if broken else None
    )
    assert len(calls) < 30 * len(slices)


@posix_only("there is no limit on open files to lower")
def test_more_shards_than_open_files(prefix):
    script = """
import resource, sys, numpy as np, bundle
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
for _ in range(2):
    bundle.save(sys.argv[1], {"w": np.arange(300)}, max_shard_size=8, durable=False)
bundle.merge([sys.argv[1]], sys.argv[1] + "2", durable=False)
print(bundle.load(sys.argv[1] + "2")["w"].sum(), bundle.verify(sys.argv[1]).ok)
"""
    assert subprocess.check_output([sys.executable, "-c", script, prefix]) == b"44850 True\n"


@posix_only("NTFS would write out the 4 GiB of zeros")
def test_a_tensor_over_4_gib(prefix):
    # A sparse file of zeros with a marked end, which takes no room on disk.
    size, crc = (4 << 30) + 3, crc32c(bytes(1 << 20))
    for power in range(20, 32):
        crc = combine(crc, crc, 1 << power)
    huge = entry(dtype=4, shape=(size,), size=size, crc32c=mask(crc32c(b"\1\2\3", crc)))
    craft(prefix, [header(), (b"huge", huge), (b"next", entry(b"\7", 4, offset=size))])
    with open(data_of(prefix), "r+b") as file:
        file.seek(4 << 30)
        file.write(b"\1\2\3\7")
    with bundle.open(prefix, threads=2) as checkpoint:
        assert peak_of(lambda: checkpoint["huge"][-1]) < 16e6
        assert (checkpoint["huge"][-4:].tolist(), checkpoint["next"][()]) == ([0, 1, 2, 3], 7)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """128 MB in one tensor: whole, cut into columns, as V1, and as strings."""
    folder, array = tmp_path_factory.mktemp("large"), floats(8000, 4000)
    bundle.save(folder / "whole", {"w": array}, durable=False)
    bundle.save(folder / "v1", {"w": array}, format="v1", durable=False)
    bundle.save(folder / "strings", {"w": [bytes(16_000)] * 8000}, durable=False)
    with bundle.create(folder / "columns", durable=False) as out:
        for start in range(0, 4000, 500):
            out.write_slice("w", array[:, start : start + 500], (0, start), array.shape)
    yield folder
    for path in folder.iterdir():
        os.remove(path)


@pytest.mark.parametrize("source", ["whole", "columns", "v1", "strings"])
def test_jobs_take_bounded_memory(large, source):
    path, out, options = large / source, large / "out", {"threads": 2}
    jobs = [
        lambda: bundle.verify(path, finite=True, **options),
        lambda: bundle.save(out, bundle.open(path, **options), durable=False),
        lambda: bundle.diff(path, out, **options),
        lambda: bundle.stats(path, **options),
        lambda: bundle.average([path, path], out, durable=False, **options),
        lambda: bundle.convert(path, out, format="v1", durable=False, **options),
    ]
    assert max(map(peak_of, jobs)) < 50e6
    assert not bundle.diff(path, out)
    assert peak_of(lambda: bundle.load(path, **options)) < 128e6 + 32e6


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "f2", "f4", "c8"])
def test_tools_take_bounded_memory_on_any_number_of_threads(tmp_path, dtype):
    a, b, out = (tmp_path / name for name in ("a", "b", "out"))
    for seed, path in enumerate((a, b)):
        array = np.random.default_rng(seed).integers(100, size=12_000_000, dtype="i1").astype(dtype)
        if dtype == "f4":
            array[::1000] = np.nan
        bundle.save(path, {"w": array}, durable=False)
    jobs = [
        lambda: bundle.diff(a, b, rtol=1e-9, threads=64),
        lambda: bundle.stats(a, threads=64),
        lambda: bundle.average([a, b], out, durable=False, threads=64),
    ]
    # Of the 200 MB that a tool may take, Python and numpy need about 35.
    assert max(map(peak_of, jobs)) < 165e6
    for path in tmp_path.iterdir():
        os.remove(path)


def test_tools_take_bounded_memory_for_thousands_of_column_slices(prefix):
    columns = np.random.default_rng(0).integers(100, size=(4000, 4096, 1), dtype="i4")
    a, b = prefix, prefix.with_name("other")
    for shift, path in enumerate((a, b)):
        with bundle.create(path, durable=False) as out:
            for number, column in enumerate(columns):
                out.write_slice("w", column + shift, (0, number), (4096, 4000))
    # Threads leave gaps in their heaps that tracemalloc does not see, so these bounds are lower.
    assert peak_of(lambda: bundle.diff(a, b, threads=64)) < 130e6
    assert peak_of(lambda: bundle.stats(a, threads=64)) < 90e6


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize("damaged", [None, 0, 1, 2])
def test_steps_are_checksummed_in_whatever_order_they_are_fetched(prefix, order, damaged):
    bundle.save(prefix, {"w": (array := floats(3, 5))}, durable=False)
    if damaged is not None:
        data = bytearray(data_of(prefix).read_bytes())
        data[20 * damaged] ^= 1
        data_of(prefix).write_bytes(data)
    with bundle.open(prefix) as checkpoint:
        cursor = checkpoint["w"]._stream().cursor()
        fetches = [cursor.claim(5) for _ in range(3)]
        for step in order:
            assert same(fetches[step](Scratch()), array[step]) == (step != damaged)
        with (
            nullcontext()
            if damaged is None
            else pytest.raises(bundle.CorruptError, match="checksum")
        ):
            cursor.finish()


def test_reads_grow_no_faster_than_the_number_of_column_slices(tmp_path, bytes_read):
    counts, column = [], floats(4096, 2)
    for slices in (300, 3000):
        with bundle.create(prefix := tmp_path / str(slices), durable=False) as out:
            for number in range(slices):
                out.write_slice("w", column, (0, 2 * number), (4096, 2 * slices))
        bytes_read["data"].clear()
        bundle.convert(prefix, tmp_path / "out.safetensors", durable=False)
        counts.append(len(bytes_read["data"]))
    assert counts[1] <= 15 * counts[0]
    assert same(bundle.load(tmp_path / "out.safetensors")["w"], np.tile(column, 3000))


def test_the_size_of_reads_does_not_shrink_with_the_number_of_sources(prefix, bytes_read):
    bundle.save(prefix, {"w": floats(STEP_BYTES // 2)})
    bundle.average([prefix] * 100, prefix.with_name("mean"), durable=False)
    assert len(bytes_read["data"]) == 2 * 100


@pytest.mark.parametrize("threads", [2, 8])
def test_many_threads_make_smaller_requests(prefix, web, threads):
    bundle.save(prefix, {"w": floats(STEP_BYTES)}, durable=False)
    found = bundle.stats(f"{web.url}/{prefix.name}", threads=threads)
    assert max(web.data_sent()) == {2: 2 * STEP_BYTES, 8: STEP_BYTES}[threads]
    assert found["w"].histogram == bundle.stats(prefix)["w"].histogram


def test_saving_makes_no_second_copy(prefix):
    array = floats(4000, 4000)
    bundle.save(prefix, {"warm up": 1})
    tensors = {"w": array, "t": array.T}
    assert peak_of(lambda: bundle.save(prefix, tensors, durable=False, threads=2)) < 10 * STEP_BYTES


def test_scratch_arrays_start_on_a_cache_line_and_only_others_are_copied():
    scratch = Scratch()
    for count in (1, 7, 100_000):
        ours, theirs = scratch.array(np.float32, count), floats(count)
        assert (len(ours), ours.ctypes.data % 64) == (count, 0)
        assert scratch.own(ours) is ours
        for outside in (theirs, theirs[:]):
            copy = scratch.own(outside)
            assert same(copy, theirs)
            assert not np.shares_memory(copy, theirs)
