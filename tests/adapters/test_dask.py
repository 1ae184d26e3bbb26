"""`bundle.dask` on a cluster of separate processes."""

import logging
import os

import dask
import dask.array as da
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster
from support.checkpoints import (
    FIXTURES,
    contents_of,
    data_of,
    flip_tensor,
    floats,
    index_of,
    names_in,
    same,
)

import bundle

GRID = floats(60, 40)


@pytest.fixture(scope="module", autouse=True)
def client(no_cloud):
    options = {"processes": True, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(2, threads_per_worker=2, silence_logs=logging.CRITICAL, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def computed(path, **options):
    return dask.compute(bundle.dask.load(path, **options))[0]


def test_workers_write_their_own_shards(prefix):
    big, seen = da.random.default_rng(0).random((3000, 4000), chunks=(1000, 2000)), []
    arrays = {"big": big, "grid": da.from_array(GRID, ((10, 0, 50), 25)), "step": 7}
    bundle.dask.save(prefix, arrays, update_state=True, progress=lambda *pair: seen.append(pair))
    assert same(bundle.load(prefix.parent), {"big": big.compute(), "grid": GRID, "step": 7})
    assert bundle.open(prefix).num_shards == 4
    assert 0 < seen[0][0] < seen[-1][0] == seen[-1][1]
    loaded = bundle.dask.load(prefix)
    assert (loaded["big"].chunks, loaded["grid"].chunks) == (big.chunks, ((10, 50), (25, 15)))
    assert loaded["big"].max().compute() == big.max().compute()
    assert bundle.dask.verify(prefix) == bundle.verify(prefix)


@pytest.mark.parametrize("folder", ["types", "sliced", "v1", "v1_sliced", "training"])
def test_lazy_arrays_equal_loaded_ones(folder):
    loaded = bundle.load(FIXTURES / folder)
    loaded.pop("float8_e5m2", None)  # dask cannot send this one type between processes.
    assert same(computed(FIXTURES / folder, names=loaded, max_chunk_size=16), loaded)


def test_chunks_do_not_each_read_their_whole_tensor(prefix, bytes_read):
    bundle.save(prefix, {"w": GRID})
    lazy = bundle.dask.load(prefix, max_chunk_size=1600)["w"]
    assert (lazy.npartitions, bytes_read["data"]) == (6, [])
    assert same(lazy.compute(scheduler="sync"), GRID)
    assert sum(bytes_read["data"]) == 2 * GRID.nbytes


@pytest.mark.parametrize("size", [1600, "1MB"])
def test_damage_is_found_from_any_chunk(prefix, size):
    bundle.save(prefix, {"w": GRID, "fine": 1})
    flip_tensor(prefix, "w")
    with pytest.raises(bundle.CorruptError, match="'w'"):
        bundle.dask.load(prefix, max_chunk_size=size)["w"][0].compute()
    assert bundle.dask.verify(prefix).problems == bundle.verify(prefix).problems != []


def test_lazy_arrays_never_mix_versions(prefix):
    bundle.save(prefix, {"w": GRID})
    lazy = bundle.dask.load(prefix, verify=False)["w"]
    bundle.dask.save(prefix, {"w": lazy + 1})
    with pytest.raises(bundle.CheckpointReplacedError):
        lazy.compute()
    assert same(computed(prefix)["w"], GRID + 1)


def test_types_that_tensorflow_cannot_join(prefix, monkeypatch):
    plain = {
        "half": GRID.astype("f2"),
        "text": np.array([b"a", b"b"], object),
        "none": np.zeros((0, 4)),
    }
    arrays = {
        name: da.from_array(value, 1 if name != "half" else 30) for name, value in plain.items()
    }
    bundle.dask.save(prefix, arrays)
    assert [len(tensor.pieces) for tensor in bundle.open(prefix).values()] == [1, 1, 1]
    assert same(bundle.load(prefix), plain)
    monkeypatch.setattr(bundle.dask, "_LARGEST_UNSLICED", 1000)
    with pytest.warns(UserWarning, match="'half'"):
        bundle.dask.save(prefix, arrays)
    assert same(bundle.load(prefix), plain)


def test_a_failed_save_leaves_the_old_version(prefix):
    bundle.save(prefix, {"w": GRID})
    before = contents_of(prefix.parent)
    with pytest.raises(ValueError, match="not what the array declares"):
        bundle.dask.save(
            prefix, {"w": da.from_array(GRID, 30).map_blocks(lambda b: b[1:], dtype="f4")}
        )
    assert contents_of(prefix.parent) == before


@pytest.mark.parametrize("killed", [False, True])
def test_a_killed_worker_or_a_retried_task_leaves_no_damage(client, tmp_path, killed):
    prefix, marker = tmp_path / "run/ckpt", tmp_path / "struck"

    def strike_once_in_mid_write():
        from bundle.storage.local import LocalSink

        finish = LocalSink.finish

        def strike(sink, durable):
            LocalSink.finish = finish
            if not marker.exists():
                marker.touch()
                sink.write(b"half a thought")
                os._exit(1) if killed else 1 / 0
            finish(sink, durable)

        LocalSink.finish = strike

    client.run(strike_once_in_mid_write)
    with dask.annotate(retries=1):
        bundle.dask.save(prefix, {"w": da.from_array(GRID, 10)})
    assert marker.exists()
    assert same(bundle.load(prefix)["w"], GRID)
    assert names_in(prefix.parent) == [data_of(prefix).name, index_of(prefix).name]


def test_on_s3(s3):
    path, options = s3
    bundle.dask.save(f"{path}/ckpt", {"w": da.from_array(GRID, 30)}, **options)
    assert bundle.dask.verify(path, **options).ok
    assert same(computed(path, max_chunk_size=1000, **options)["w"], GRID)
