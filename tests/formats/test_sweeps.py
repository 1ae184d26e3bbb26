"""A flipped bit in every byte, and a cut at every length."""

import random

import numpy as np
import pytest
from support.checkpoints import floats, index_of, reblock, same

import bundle

TENSORS = {
    "grid": floats(4, 2),
    "step": np.array(-7),
    "none": np.zeros((0, 2), np.int8),
    "text": np.array([b"ab", b"", b"c"], object),
}


def damaged_versions(data):
    rng = random.Random(0)
    for position, byte in enumerate(data):
        yield data[:position] + bytes([byte ^ 1 << rng.randrange(8)]) + data[position + 1 :]
        yield data[:position]


@pytest.mark.parametrize(
    "layout", ["v2", "v2 in blocks", "v2 snappy", "v1", "v1 in blocks", "v1 snappy"]
)
def test_right_values_or_our_error(prefix, layout):
    tensors = dict(TENSORS)
    if layout.startswith("v1"):
        bundle.save(prefix, tensors, format="v1")
    else:
        tensors["variant"] = np.array([bundle.Variant(b"\x0a\x01v")], object)
        bundle.save(prefix, tensors, max_shard_size=24)
    if " " in layout:
        table = prefix if layout.startswith("v1") else index_of(prefix)
        reblock(table, per_block=2, compress="snappy" in layout)
    assert same(bundle.load(prefix), tensors)
    for file in sorted(prefix.parent.iterdir()):
        intact, harmless = file.read_bytes(), 0
        for version in damaged_versions(intact):
            file.write_bytes(version)
            report = bundle.verify(prefix)
            try:
                loaded = bundle.load(prefix)
            except bundle.CorruptError:
                assert not report.ok
            else:
                assert same(loaded, tensors)
                assert report.ok
                assert [warning.kind for warning in report.warnings] == ["spare-bytes"]
                harmless += 1
        file.write_bytes(intact)
        assert harmless <= (0 if ".data" in file.name else 53)
