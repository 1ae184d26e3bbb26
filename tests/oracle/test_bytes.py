"""Both directions against real TensorFlow, byte equality included."""

import subprocess
import sys
import tempfile

import dask.array as da
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from support.checkpoints import (
    FIXED_WIDTH,
    FIXTURES,
    contents_of,
    craft,
    entry,
    floats,
    header,
    index_of,
    random_array,
    reblock,
    same,
)
from support.oracle import tf_load, tf_restore, tf_save, to_tf
from support.steps import NEW, OLD, OVERWRITES, lay_out, watch_overwrite
from support.strategies import partitions

import bundle
from bundle import dtypes
from bundle.formats.v1 import messages as v1
from bundle.formats.v1 import output
from bundle.tensor import boxes

TYPES = [*FIXED_WIDTH, dtypes.STRING]
SHAPES = {"matrix": (30, 7), "scalar": (), "none": (2, 0)}


def by_name(type):
    return type.name


def ours(array, type):
    """An array in the form that says which type it is."""
    return array.view([(type.name, type.dtype)]) if type.kind == "quantised" else array


def assert_equal_files(folder, arrays, type=None, format="v2"):
    theirs = [(n, to_tf(a, type.name) if type else a) for n, a in arrays.items()]
    (folder / "tf").mkdir()
    tf_save(folder / "tf/ckpt", theirs, format=format)
    bundle.save(
        folder / "us/ckpt",
        {n: ours(a, type) if type else a for n, a in arrays.items()},
        format=format,
    )
    assert contents_of(folder / "us") == contents_of(folder / "tf")
    assert same(bundle.load(folder / "tf"), arrays)


@pytest.mark.parametrize("type", TYPES, ids=by_name)
def test_v2_bytes_of_every_type(tmp_path, type):
    arrays = {name: random_array(type, shape) for name, shape in SHAPES.items()}
    assert_equal_files(tmp_path, arrays, type)
    assert same(tf_restore(tmp_path / "us/ckpt", "matrix", type.name), arrays["matrix"])


@pytest.mark.parametrize("type", [t for t in TYPES if v1.holds(t)], ids=by_name)
def test_v1_of_every_type(tmp_path, type):
    arrays = {name: random_array(type, shape) for name, shape in SHAPES.items()}
    if type.name in ("uint32", "uint64"):  # TensorFlow restores these, but does not write them.
        bundle.save(tmp_path / "us/ckpt", arrays, format="v1")
    else:
        assert_equal_files(tmp_path, arrays, type, "v1")
    assert same(tf_restore(tmp_path / "us/ckpt", "matrix", type.name), arrays["matrix"])


@pytest.mark.parametrize("format", ["v1", "v2"])
def test_bytes_of_many_blocks(tmp_path, format):
    rng = np.random.default_rng(0)
    names = [rng.bytes(rng.integers(1, 40)).hex() + "/é" for _ in range(15_000)]
    arrays = {name: np.array(n, np.int32) for n, name in enumerate(names)}
    arrays |= {
        "3" * 600_000: floats(1),
        "5": floats(140_000),
        "6": floats(70_000),
        "7": floats(2_000_000),
    }
    assert_equal_files(tmp_path, arrays, format=format)


def test_bytes_with_a_checksum_of_zero_and_odd_names(tmp_path):
    arrays = {"zero": np.array([0x45, 0xA3, 0xE7, 0x1F], np.uint8), "\udcff\udcffq": floats(1)}
    tf_save(
        tmp_path / "tf/ckpt",
        [(name.encode(errors="surrogateescape"), a) for name, a in arrays.items()],
    )
    bundle.save(tmp_path / "us/ckpt", arrays)
    assert contents_of(tmp_path / "us") == contents_of(tmp_path / "tf")


@settings(max_examples=80)
@given(
    st.sampled_from([t for t in TYPES if t.joinable]),
    array_shapes(max_dims=3, max_side=70),
    st.data(),
)
def test_slices(type, shape, data):
    array, parts = random_array(type, shape), data.draw(partitions(boxes.whole(shape)))
    blocks = [np.array(array[boxes.as_index(box)]) for box in parts]
    specs = [
        " ".join(map(str, shape)) + " " + ":".join(f"{s},{n}" for s, n in box) for box in parts
    ]
    with tempfile.TemporaryDirectory() as folder:
        tf_save(f"{folder}/tf/ckpt", [("w", to_tf(block, type.name)) for block in blocks], specs)
        with bundle.create(f"{folder}/us/ckpt", durable=False) as out:
            for box, block in zip(parts, blocks, strict=True):
                out.write_slice("w", ours(block, type), [start for start, _ in box], shape)
        assert contents_of(f"{folder}/us") == contents_of(f"{folder}/tf")
        assert same(bundle.load(f"{folder}/tf")["w"], array)


@pytest.mark.parametrize("type", TYPES, ids=by_name)
def test_tensorflow_restores_what_we_shard_and_align(prefix, type):
    array = random_array(type, (5, 9, 3))
    bundle.save(prefix, {"a": np.int8(1), "w": ours(array, type)}, max_shard_size=40, alignment=8)
    assert same(tf_restore(prefix, "w", type.name), array)


def test_tensorflow_restores_a_v1_tensor_that_we_cut(prefix, monkeypatch):
    monkeypatch.setattr(output, "_RECORD_LIMIT", 100)
    arrays = {"w": floats(9, 9), "half": floats(9, 9).astype("f2")}
    bundle.save(prefix, arrays, format="v1")
    assert len(bundle.open(prefix)["w"].pieces) == 5
    assert same(tf_load(prefix), arrays)


def test_we_read_tensorflows_sharding_policy(prefix):
    arrays = {"cube": floats(9, 11, 13), "half": floats(40, 40).astype("f2")}
    policy = tf.train.experimental.MaxShardSizePolicy(700)
    root = tf.train.Checkpoint(**{name: tf.Variable(array) for name, array in arrays.items()})
    root.write(str(prefix), tf.train.CheckpointOptions(experimental_sharding_callback=policy))
    assert bundle.open(prefix).num_shards > 5
    assert same(bundle.load_tree(prefix), arrays)


def test_tensorflow_reads_big_endian_and_snappy_as_we_do(prefix):
    data = np.arange(4, dtype=">c8").tobytes()
    craft(prefix, [header(endianness=1, producer=1), (b"x", entry(data, 8, (4,)))], data)
    reblock(index_of(prefix), compress=True)
    assert same(bundle.load(prefix), tf_load(prefix))


def test_tensorflow_reads_an_empty_a_merged_and_a_dask_checkpoint(tmp_path):
    grid = floats(6, 4)
    bundle.save(tmp_path / "empty", {})
    assert tf_load(tmp_path / "empty") == {}
    for start in (0, 3):
        with bundle.create(tmp_path / str(start), partial=True) as out:
            out.write_slice("grid", grid[start : start + 3], (start, 0), grid.shape)
    bundle.merge([tmp_path / "3", tmp_path / "empty", tmp_path / "0"], tmp_path / "merged")
    assert same(tf_load(tmp_path / "merged"), {"grid": grid})
    arrays = {"grid": grid, "half": grid.astype("f2")}
    bundle.dask.save(tmp_path / "dask", {name: da.from_array(a, 3) for name, a in arrays.items()})
    assert same(tf_load(tmp_path / "dask"), arrays)


@pytest.mark.parametrize("case", OVERWRITES)
def test_tensorflow_sees_one_whole_version_at_every_step(tmp_path, case):
    seen = set()
    for number, state in enumerate(watch_overwrite(tmp_path / "live", case)[0]):
        prefix = lay_out(state, tmp_path / str(number))
        if prefix.exists() or index_of(prefix).exists():
            loaded = tf_load(prefix)
            seen.add("old" if same(loaded, OLD) else "new" if same(loaded, NEW) else "wrong")
    assert seen == ({"new"} if case == "first save" else {"old", "new"})


@pytest.mark.parametrize("order", ["bundle, tensorflow", "tensorflow, bundle"])
def test_both_import_in_either_order(order):
    first, second = order.split(", ")
    use = {
        "bundle": f"bundle.open({str(FIXTURES / 'saved_model')!r}).saved_model",
        "tensorflow": f"tensorflow.train.list_variables({str(FIXTURES / 'keras')!r})",
    }
    script = f"import {first}; assert {use[first]}; import {second}; assert {use[second]}"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
