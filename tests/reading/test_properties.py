"""Random types, shapes, partitions and indices, with numpy as the judge."""

import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from support.checkpoints import FIXED_WIDTH, random_array, same
from support.strategies import partitions, rows, tuple_indices

import bundle
from bundle import dtypes
from bundle.formats.v1 import messages as v1
from bundle.reading import fetcher, strided
from bundle.storage.base import Folder
from bundle.tensor import boxes, stream

TYPES = st.sampled_from([t for t in FIXED_WIDTH if t.kind != "quantised"]) | st.just(dtypes.STRING)
SHAPES = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)


@settings(max_examples=400)
@given(TYPES, SHAPES, st.data())
def test_partitioned_tensors_index_and_copy_as_numpy_does(type, shape, data):
    array = random_array(type, shape)
    format = data.draw(st.sampled_from(["v2", "v1"] if v1.holds(type) else ["v2"]))
    options = {"verify": data.draw(st.booleans()), "mmap": data.draw(st.booleans())}
    # Windows cannot remove a file that an array still maps.
    temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with temporary as folder, pytest.MonkeyPatch.context() as patch:
        # Tiny chunks, so that small tensors take the paths of huge ones.
        if data.draw(st.booleans()):
            patch.setattr(stream, "_CHUNK_BYTES", 128)
            patch.setattr(stream.Cursor, "step_bytes", 32)
            patch.setattr(fetcher, "_SEGMENT", 24)
            patch.setattr(fetcher, "_SMALL_LOCAL", 8)
            patch.setattr(Folder, "request_size", 16)
            patch.setattr(Folder, "gap", data.draw(st.sampled_from([0, 4, 40])))
            patch.setattr(strided, "WINDOW", data.draw(st.sampled_from([16, 48, 400])))
        prefix, copy = Path(folder, "ckpt"), Path(folder, "copy")
        with (
            warnings.catch_warnings(action="ignore"),
            bundle.create(prefix, format=format, durable=False) as out,
        ):
            for box in data.draw(partitions(boxes.whole(shape))):
                out.write_slice("x", array[boxes.as_index(box)], [s for s, _ in box], shape)
        assert bundle.verify(prefix).ok
        assert same(bundle.load(prefix)["x"], array)
        with bundle.open(prefix, **options) as checkpoint:
            for _ in range(4):
                index = data.draw(basic_indices(shape, allow_newaxis=True))
                found, expected = checkpoint["x"][index], array[index]
                assert found.__class__ is expected.__class__
                assert same(found, expected)
            for _ in range(2 if shape else 0):
                index = data.draw(rows(shape[0])), *data.draw(tuple_indices(shape[1:]))
                assert same(checkpoint["x"][index], array[index])
            size = data.draw(st.sampled_from([None, 64, 1000]))
            bundle.save(copy, {"x": checkpoint["x"]}, max_shard_size=size, durable=False)
        assert same(bundle.load(copy)["x"], array)


@given(
    st.dictionaries(st.text(min_size=1), st.tuples(TYPES, SHAPES), max_size=6), st.integers(1, 9)
)
def test_round_trips(specs, alignment):
    tensors = {f"n{name}": random_array(*spec) for name, spec in specs.items()}
    with tempfile.TemporaryDirectory() as folder:
        bundle.save(
            f"{folder}/ckpt", tensors, alignment=alignment, max_shard_size=900, durable=False
        )
        assert same(bundle.load(folder), tensors)
