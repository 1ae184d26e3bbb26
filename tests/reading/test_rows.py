"""Rows by id. `test_properties.py` compares generated cases with numpy."""

import errno
import os
import tracemalloc

import numpy as np
import pytest
from support.checkpoints import data_of, flip_tensor, floats, same

import bundle

TABLE = floats(50_000, 32)
IDS = np.array([49_000, 7, -1, 7, 20_000, 8])


@pytest.fixture
def table(prefix):
    bundle.save(prefix, {"table": TABLE}, max_shard_size="2MB", durable=False)
    with bundle.open(prefix) as checkpoint:
        yield checkpoint["table"]


@pytest.mark.parametrize("read", [lambda t: t[IDS], lambda t: np.take(t, IDS, axis=0)])
def test_neighbours_share_a_read_and_nothing_else_is_read(table, bytes_read, read):
    table.read()
    bytes_read["data"].clear()
    assert same(read(table), TABLE[IDS])
    assert sorted(bytes_read["data"]) == [128, 128, 128, 256]


def test_take_without_an_axis_reads_only_the_rows_that_it_needs(table, bytes_read):
    table.read()
    bytes_read["data"].clear()
    assert same(np.take(table, [-1, 2, 1]), np.take(TABLE, [-1, 2, 1]))
    assert bytes_read["data"] == [128, 128]


@pytest.mark.parametrize("mode", ["raise", "wrap", "clip"])
@pytest.mark.parametrize("axis", [0, -2, 1, None])
@pytest.mark.parametrize("ids", [3, [], [[1, -2], [1, 0]], [True, False], [6_000_000]])
def test_take(table, ids, axis, mode):
    try:
        expected = np.take(TABLE, ids, axis, mode=mode)
    except IndexError:
        with pytest.raises(IndexError):
            np.take(table, ids, axis, mode=mode)
    else:
        assert same(np.take(table, ids, axis, mode=mode), expected)


@pytest.mark.parametrize(
    "ids", [[50_000], [-50_001], [0.5], [True], np.uint64([2**64 - 1]), np.ones((50_000, 32), bool)]
)
def test_bad_ids(table, ids):
    with pytest.raises(IndexError):
        table[ids]


def test_rows_are_checked(prefix):
    bundle.save(prefix, {"table": TABLE})
    flip_tensor(prefix, "table")
    with pytest.raises(bundle.CorruptError, match="checksum"):
        bundle.open(prefix)["table"][IDS]


@pytest.mark.parametrize("columns", [np.s_[:], np.s_[:16], np.s_[3:8], np.s_[::2], 5])
def test_rows_between_the_wanted_ones_are_dropped(table, columns):
    ids = np.random.default_rng(0).integers(0, len(TABLE), 5000)
    assert same(table[ids, columns], TABLE[ids, columns])


@pytest.mark.skipif(not hasattr(os, "pread"), reason="this system has no pread")
def test_short_reads_of_rows_are_completed(table, monkeypatch):
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: pread(file, min(size, 100), at))
    assert same(table[IDS], TABLE[IDS])


@pytest.mark.skipif(not hasattr(os, "pread"), reason="this system has no pread")
def test_a_failed_read_of_rows_is_explained(table, monkeypatch):
    def stale(*arguments):
        raise OSError(errno.ESTALE, "Stale file handle")

    table.read()
    monkeypatch.setattr(os, "pread", stale)
    with pytest.raises(bundle.CheckpointReplacedError):
        table[IDS]


def test_rows_of_a_file_that_was_cut_after_its_check_are_refused(prefix):
    bundle.save(prefix, {"table": TABLE})
    with bundle.open(prefix) as checkpoint:
        checkpoint["table"][IDS]
        os.truncate(data_of(prefix), TABLE.nbytes // 2)
        with pytest.raises(bundle.CheckpointReplacedError):
            checkpoint["table"][IDS]


def test_a_remote_row_takes_one_request(prefix, web):
    bundle.save(prefix, {"table": TABLE})
    ids = np.arange(0, 50_000, 2500)[::-1]
    with bundle.open(f"{web.url}/ckpt", verify=False) as checkpoint:
        checkpoint["table"][[0]]
        before = web.requests
        assert same(checkpoint["table"][ids], TABLE[ids])
    assert len(ids) <= web.requests - before <= len(ids) + 1


def test_averaging_many_sliced_sources_takes_bounded_memory(tmp_path):
    with bundle.create(tmp_path / "sliced", durable=False) as out:
        for start in (0, 16):
            out.write_slice("table", TABLE[:, start : start + 16], (0, start), TABLE.shape)
    bundle.save(tmp_path / "whole", {"table": TABLE})
    tracemalloc.start()
    bundle.average([tmp_path / "sliced"] * 99 + [tmp_path / "whole"], tmp_path / "mean", threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6
    assert same(bundle.load(tmp_path / "mean")["table"], TABLE)
