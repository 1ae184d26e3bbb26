"""Reading what TensorFlow wrote, and what other writers may."""

import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checkpoints import (
    FIXTURES,
    WINDOWS,
    craft,
    data_of,
    entry,
    flip_tensor,
    floats,
    header,
    layers,
    pairs_in,
    reblock,
    same,
    table_with,
)

import bundle
from bundle.codec import wire
from bundle.codec.checksum import crc32c, mask
from bundle.formats.v1 import messages as v1
from bundle.storage import system
from bundle.storage.local import LocalFile
from bundle.tensor import records

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
GRID = np.arange(48, dtype=np.float32).reshape(6, 8)


def digest(array):
    data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return hashlib.sha256(data).hexdigest()[:16]


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("folder", EXPECTED)
def test_values_are_tensorflows(folder, mmap):
    loaded = bundle.load(FIXTURES / folder)
    assert bundle.verify(FIXTURES / folder).ok
    with bundle.open(FIXTURES / folder, mmap=mmap) as checkpoint:
        assert list(checkpoint) == list(loaded) == list(EXPECTED[folder])
        assert checkpoint.format == ("v1" if folder.startswith("v1") else "v2")
        for name, (dtype_name, shape, expected) in EXPECTED[folder].items():
            tensor = checkpoint[name]
            assert (tensor.dtype_name, list(tensor.shape)) == (dtype_name, shape)
            assert same(tensor.read(), loaded[name])
            assert tensor.dtype == loaded[name].dtype
            assert loaded[name].flags.writeable
            assert expected in (None, digest(loaded[name]))


def test_the_fixtures_have_all_32_types():
    assert len({dtype for tensors in EXPECTED.values() for dtype, _, _ in tensors.values()}) == 32


def test_an_index_of_several_blocks():
    loaded = bundle.load(FIXTURES / "blocks")
    assert [int(value) for value in loaded.values()] == list(range(100))
    with bundle.open(FIXTURES / "blocks") as checkpoint:
        assert checkpoint["099" + "x" * 3000][()] == 99


@pytest.mark.parametrize(("folder", "table"), [("types", "ckpt.index"), ("v1", "ckpt")])
def test_snappy_blocks(copy_of, folder, table):
    copy = copy_of(folder)
    reblock(copy / table, per_block=7, compress=True)
    assert same(bundle.load(copy), bundle.load(FIXTURES / folder))


def test_v1_values_may_outgrow_their_compressed_block(prefix):
    bundle.save(prefix, {"zeros": np.zeros(100_000, np.float32)}, format="v1")
    reblock(prefix, compress=True)
    assert prefix.stat().st_size < 30_000
    assert same(bundle.load(prefix)["zeros"], np.zeros(100_000, np.float32))


def test_v1_values_may_be_unpacked(prefix):
    bundle.save(prefix, {"x": np.zeros(2, np.float32)}, format="v1")
    meta, (key, _) = pairs_in(prefix)
    values = b"".join(b"\x2d" + np.float32(n).tobytes() for n in (1, 2))
    tensor = wire.field_head(3, len(values)) + values
    prefix.write_bytes(table_with([meta, (key, wire.field_head(2, len(tensor)) + tensor)]))
    assert bundle.load(prefix)["x"].tolist() == [1, 2]


@pytest.mark.parametrize("dtype", ["f4", "c8", "i8", "f2", object])
def test_v1_records_larger_than_a_window(prefix, dtype):
    array = np.arange(-3_000_000, 0).reshape(-1, 1000) % 1999 - 1000
    array = (
        np.array([b"%900d" % n for n in range(9000)], object)
        if dtype is object
        else array.astype(dtype)
    )
    bundle.save(prefix, {"a": 1, "big": array}, format="v1")
    with bundle.open(prefix) as checkpoint:
        assert same(checkpoint["big"].read(), array)
        assert same(checkpoint["big"][2990::7], array[2990::7])


def test_listing_v1_decodes_no_values(prefix, monkeypatch, bytes_read):
    bundle.save(prefix, {"big": floats(1_000_000)}, format="v1")
    monkeypatch.delattr(v1, "tensor_protos")
    bytes_read["index"].clear()
    with bundle.open(prefix) as checkpoint:
        assert checkpoint["big"].shape == (1_000_000,)
    assert sum(bytes_read["index"]) < 1000


@pytest.mark.parametrize("dtype", ["i2", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("size", [6, 600_000])
def test_big_endian_numbers(prefix, dtype, size):
    array = (np.arange(size) % 1000 * (1 + 2j if "c" in dtype else 1)).astype(dtype).reshape(2, -1)
    data = array.astype(">" + dtype).tobytes()
    number = bundle.dtypes.from_numpy(array.dtype).number
    craft(prefix, [header(endianness=1), (b"x", entry(data, number, array.shape))], data)
    assert same(bundle.load(prefix)["x"], array)
    with bundle.open(prefix, mmap=True) as checkpoint:
        assert same(checkpoint["x"][1, 1::2], array[1, 1::2])


def test_big_endian_strings(prefix):
    lengths = np.array([2, 1], ">u4").tobytes()
    rest = mask(crc32c(lengths)).to_bytes(4, "big") + b"abc"
    stored = entry(b"\2\1" + rest, 7, (2,), crc32c=mask(crc32c(lengths + rest)))
    craft(prefix, [header(endianness=1), (b"s", stored)], b"\2\1" + rest)
    assert bundle.load(prefix)["s"].tolist() == [b"ab", b"c"]


def test_what_tensorflow_tolerates(prefix):
    pairs = [
        header(producer=9),
        (b"empty", entry(shape=(0,), offset=999)),
        (b"no strings", entry(dtype=7, shape=(0,))),
        (b"shared", entry(b"\1\2", 4, (2,), offset=1)),
        (b"whole", entry(b"\0\1\2", 4, (3,))),
    ]
    loaded = bundle.load(craft(prefix, pairs, b"\0\1\2trailing"))
    assert [array.tolist() for array in loaded.values()] == [[], [], [1, 2], [0, 1, 2]]
    assert bundle.verify(prefix).ok


@pytest.mark.parametrize("name", ["caf\udce9", "\x00name", "名前", "a\nb"])
def test_odd_names(prefix, name):
    bundle.save(prefix, {name: GRID}, max_shard_size=100)
    assert list(bundle.load(prefix)) == [name]
    assert same(bundle.load(prefix, [records.encode_name(name)])[name], GRID)


def test_a_checkpoint_is_a_mapping_that_reads_no_data(bytes_read):
    with bundle.open(FIXTURES / "sliced") as checkpoint:
        assert (len(checkpoint), "grid" in checkpoint, 5 in checkpoint) == (2, True, False)
        assert checkpoint.get("nothing") is None
        assert checkpoint.object_graph is checkpoint.saved_model is None
        grid = dict(checkpoint.items())["grid"]
        assert repr(grid) == "<Tensor 'grid' float32 [6, 8]>"
        assert (grid.nbytes, grid.ndim, grid.size, len(grid)) == (192, 2, 48, 6)
        assert [(p.start, p.shape, p.shard_id, p.offset, p.size) for p in grid.pieces] == [
            ((0, 0), (2, 8), 0, 0, 64),
            ((2, 0), (4, 3), 0, 64, 48),
            ((2, 3), (4, 5), 1, 0, 80),
        ]
        assert grid.pieces[0].crc32c == mask(crc32c(GRID[:2].tobytes()))
        assert not bytes_read["data"]
        assert same(list(grid), GRID)
        assert same(np.asarray(grid, np.float64), GRID.astype(np.float64))
    with pytest.raises(ValueError, match="closed"):
        grid.read()


def test_an_unknown_name_offers_near_matches():
    with pytest.raises(KeyError, match="Did you mean 'grid'"):
        bundle.load(FIXTURES / "sliced", ["gird"])
    with pytest.raises(KeyError, match="Did you mean 'layer_with_weights-0/kernel/"):
        bundle.load(FIXTURES / "keras", "dense/kernel")


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (6, IndexError),
        ((0, 0, 0), IndexError),
        ((..., ...), IndexError),
        ((0, [0]), TypeError),
        (True, TypeError),
    ],
)
def test_bad_indices(index, error):
    with bundle.open(FIXTURES / "sliced") as checkpoint, pytest.raises(error):
        checkpoint["grid"][index]


def test_indexing_touches_only_the_pieces_it_needs(copy_of):
    folder = copy_of("sliced")
    data_of(folder / "ckpt", 1, 2).unlink()
    with bundle.open(folder) as checkpoint:
        assert same(checkpoint["grid"][:, :3], GRID[:, :3])
        with pytest.raises(bundle.CorruptError, match="missing"):
            checkpoint["grid"][:, 3]


def test_a_piece_is_checksummed_once_for_partial_reads(prefix, bytes_read):
    array = floats(3000, 2000)
    bundle.save(prefix, {"w": array})
    for verify, first in (True, array.nbytes), (False, 0):
        with bundle.open(prefix, verify=verify) as checkpoint:
            for start, extra in (10, first), (500, 0):
                bytes_read["data"].clear()
                assert same(checkpoint["w"][start : start + 20 : 2], array[start : start + 20 : 2])
                assert sum(bytes_read["data"]) == 10 * 8000 + extra


def test_partial_and_mapped_reads_notice_damage_anywhere_in_the_piece(prefix):
    bundle.save(prefix, {"w": GRID})
    flip_tensor(prefix, "w")
    for mmap in (False, True):
        with bundle.open(prefix, mmap=mmap) as checkpoint, pytest.raises(bundle.CorruptError):
            checkpoint["w"][0]
    assert same(bundle.load(prefix, verify=False)["w"][0], GRID[0])


def test_mapped_arrays_are_views_that_outlive_the_checkpoint(prefix):
    bundle.save(prefix, {"w": GRID})
    with bundle.open(prefix, mmap=True) as checkpoint:
        whole, row = checkpoint["w"].read(), checkpoint["w"][2]
        assert np.array(checkpoint["w"]).flags.writeable
    if not WINDOWS:  # It cannot replace a mapped file, so there each view has its own mapping.
        bundle.save(prefix, {"w": -GRID})
        assert np.shares_memory(whole, row)
    assert not whole.flags.writeable
    assert same(whole, GRID)


def test_small_neighbours_share_a_read(prefix, bytes_read):
    bundle.save(prefix, layers(1000))
    assert same(bundle.load(prefix), layers(1000))
    assert bytes_read["data"] == [256_000]


def test_one_large_tensor_is_read_on_several_threads(prefix, monkeypatch):
    array, both, read_into = floats(2 << 20), threading.Barrier(2, timeout=20), LocalFile.read_into
    bundle.save(prefix, {"w": array})

    def meet_and_read(file, offset, buffer):
        if ".data-" in file._raw.name:
            both.wait()
        read_into(file, offset, buffer)

    monkeypatch.setattr(LocalFile, "read_into", meet_and_read)
    assert same(bundle.load(prefix, threads=2)["w"], array)


@pytest.mark.parametrize("like_windows", [False, True])
def test_threads_share_a_checkpoint(prefix, monkeypatch, like_windows):
    if like_windows:
        for call in ("pread", "preadv", "posix_fallocate", "sched_getaffinity"):
            monkeypatch.delattr(os, call, raising=False)
        monkeypatch.setattr(system, "files_to_keep_open", lambda: 0)
    tensors = layers(20, 100_000)
    bundle.save(prefix, tensors, max_shard_size="1MB")
    with bundle.open(prefix) as checkpoint, ThreadPoolExecutor(8) as pool:
        names = list(tensors) * 5
        assert all(pool.map(lambda name: same(checkpoint[name][5:], tensors[name][5:]), names))


def test_progress_rises_to_the_total(prefix):
    tensors = layers(3, 3_000_000)
    calls = {
        "save": lambda note: bundle.save(prefix, tensors, progress=note),
        "load": lambda note: bundle.load(prefix, progress=note),
        "verify": lambda note: bundle.verify(prefix, progress=note),
        "convert": lambda note: bundle.convert(prefix, f"{prefix}.npz", progress=note),
        "average": lambda note: bundle.average([prefix], f"{prefix}2", progress=note),
        "diff": lambda note: bundle.diff(prefix, prefix, progress=note),
    }
    for call in calls.values():
        seen = []
        call(lambda *pair, seen=seen: seen.append(pair))
        assert seen == sorted(seen)
        assert seen[0][0] < seen[-1][0] == seen[-1][1] == 36_000_000


@pytest.mark.parametrize("folder", ["sliced", "v1_sliced"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_reading_into_the_callers_array(folder, order):
    out = np.zeros((6, 8), np.float32, order)
    with bundle.open(FIXTURES / folder) as checkpoint:
        assert checkpoint["grid"].read(out) is out
        assert out.ravel().tolist() == list(range(48))
        with pytest.raises(ValueError, match="its own type and shape"):
            checkpoint["grid"].read(np.zeros((6, 8)))


def test_a_checkpoint_contains_its_own_tensors():
    with bundle.open(FIXTURES / "sliced") as checkpoint, bundle.open(FIXTURES / "sliced") as other:
        assert checkpoint["grid"] in checkpoint.values()
        assert ("grid", checkpoint["grid"]) in checkpoint.items()
        assert ("step", checkpoint["grid"]) not in checkpoint.items()
        assert other["grid"] not in checkpoint.values()
