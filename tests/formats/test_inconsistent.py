"""Files whose checksums are right, and whose claims are not."""

import tracemalloc

import pytest
from support.checkpoints import (
    block_of,
    craft,
    data_of,
    entry,
    header,
    index_of,
    table_of,
    table_with,
)

import bundle
from bundle import CorruptError, UnsupportedError, dtypes
from bundle.codec import shapes, wire
from bundle.codec.checksum import crc32c, mask
from bundle.formats.v1 import messages as v1

DATA = bytes(range(16))
GOOD = entry(DATA, shape=(4,))
GIGA = wire.encode_varint(3 << 30)
_LENGTH_CHECK = mask(crc32c((3 << 30).to_bytes(4, "little"))).to_bytes(4, "little")


def one(value, data=DATA):
    return table_with([header(), (b"w", value)]), data


def sliced(*extents, stored=None, full=(4,)):
    parts = {
        shapes.slice_key(b"w", (extent,)): entry(DATA[: 4 * extent[1]], shape=extent[1:])
        for extent in (extents if stored is None else stored)
    }
    listed = entry(shape=full, slices=[(extent,) for extent in extents], crc32c=0)
    return table_with([header(), *sorted(parts.items()), (b"w", listed)]), DATA


def v1_file(shape, type="float32", values=DATA):
    type, box = dtypes.BY_NAME[type], (shapes.WHOLE_AXIS,)
    record = v1.encode_head(b"w", box, dtypes.BY_NAME["float32"], len(values)) + values
    meta = v1.encode_meta([(b"w", type, shape, [box])])
    return table_with([(b"", meta), (shapes.slice_key(b"w", box), record)]), None


GROWING_KEYS = b"".join(wire.encode_varint(n * 50) + b"\x32\0" + b"k" * 50 for n in range(9000))
CASES = {
    "size against shape": (one(entry(DATA, shape=(5,))), CorruptError),
    "negative dimension": (one(entry(DATA, shape=(-2, -2))), CorruptError),
    "overflowing dimensions": (one(entry(shape=(2**32, 2**32))), CorruptError),
    "4 TB": (one(entry(shape=(10**12,), size=4 * 10**12)), CorruptError),
    "a trillion strings": (one(entry(DATA, 7, (10**12,))), CorruptError),
    "negative offset": (one(entry(DATA, shape=(4,), offset=-1)), CorruptError),
    "huge offset": (one(entry(DATA, shape=(4,), offset=2**63 - 1)), CorruptError),
    "negative size": (one(entry(dtype=7, shape=(0,), size=-1)), CorruptError),
    "shard id too high": (one(entry(DATA, shape=(4,), shard_id=1)), CorruptError),
    "negative shard id": (one(entry(DATA, shape=(4,), shard_id=-1)), CorruptError),
    "unknown type": (one(entry(DATA, 99, (4,))), UnsupportedError),
    "resource": (one(entry(DATA, 20, (4,))), UnsupportedError),
    "unparsable entry": (one(b"\xff\xff"), CorruptError),
    "unparsable shape": (one(b"\x08\x01\x12\x01\xff"), CorruptError),
    "string of gigabytes": (
        one(entry(GIGA + _LENGTH_CHECK, 7), GIGA + _LENGTH_CHECK),
        CorruptError,
    ),
    "variant of gigabytes": (one(entry(GIGA, 21), GIGA), CorruptError),
    "no header": ((table_with([(b"w", GOOD)]), DATA), CorruptError),
    "two billion shards": ((table_with([header(2**31 - 1), (b"w", GOOD)]), DATA), CorruptError),
    "future version": ((table_with([header(min_consumer=2)]), DATA), UnsupportedError),
    "bad consumer": ((table_with([header(bad_consumers=[1])]), DATA), UnsupportedError),
    "unknown byte order": ((table_with([header(endianness=2)]), DATA), UnsupportedError),
    "unsorted": (
        (table_with([header(), (b"b", GOOD), (b"a", GOOD), (b"c", GOOD)]), DATA),
        CorruptError,
    ),
    "repeated": ((table_with([header(), (b"a", GOOD), (b"a", GOOD)]), DATA), CorruptError),
    "repeated across blocks": (
        (table_with([header(), (b"a", GOOD), (b"a", GOOD), (b"b", GOOD)], 2), DATA),
        CorruptError,
    ),
    "snappy of gigabytes": ((table_of([(b"", GIGA + b"\0a", 1)]), DATA), CorruptError),
    "bad snappy": ((table_of([(b"", b"\x05\xff", 1)]), DATA), CorruptError),
    "unknown compression": ((table_of([(b"", block_of([header()]), 9)]), DATA), UnsupportedError),
    "keys of gigabytes": ((table_of([(b"z", GROWING_KEYS + block_of([]), 0)]), DATA), CorruptError),
    "gap": (sliced((0, 1), (2, 2)), CorruptError),
    "gap of 4 TB": (sliced((0, 1), full=(10**12,)), CorruptError),
    "overlap": (sliced((0, 3), (2, 2)), CorruptError),
    "overlap as large as the gap": (sliced((0, 2), (1, 2)), CorruptError),
    "slice listed twice": (sliced((0, 2), (0, 2), (2, 2)), CorruptError),
    "slice outside": (sliced((0, 2), (2, 3)), CorruptError),
    "slice without entry": (sliced((0, 2), (2, 2), stored=[(0, 2)]), CorruptError),
    "slice of nothing": (sliced((0, 2), (2, 2), stored=[(0, 2), (2, 2), (1, 1)]), CorruptError),
    "v1 4 TB": (v1_file((10**12,)), CorruptError),
    "v1 too few values": (v1_file((5,)), CorruptError),
    "v1 too many values": (v1_file((3,)), CorruptError),
    "v1 values of another type": (v1_file((4,), "int32"), CorruptError),
    "v1 type without a field": (v1_file((4,), "bfloat16"), UnsupportedError),
}


@pytest.mark.parametrize("case", CASES)
def test_an_error_comes_before_any_large_allocation(prefix, case):
    (table, data), error = CASES[case]
    (prefix if data is None else index_of(prefix)).write_bytes(table)
    if data is not None:
        data_of(prefix).write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(error):
            bundle.load(prefix)
        assert not bundle.verify(prefix).ok
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("control", [one(GOOD), sliced((0, 2), (2, 2)), v1_file((4,))])
def test_the_same_files_load_when_they_are_consistent(prefix, control):
    (prefix if control[1] is None else index_of(prefix)).write_bytes(control[0])
    data_of(prefix).write_bytes(DATA)
    assert bundle.load(prefix)["w"].shape == (4,)


def test_a_bad_entry_spoils_only_itself(prefix):
    craft(prefix, [header(), (b"bad", entry(DATA, 99)), (b"good", GOOD)], DATA)
    assert bundle.load(prefix, ["good"])["good"].tobytes() == DATA
    assert [problem.tensors for problem in bundle.verify(prefix).problems] == [("bad",)]


def test_a_gap_spoils_only_reads_that_touch_it(prefix):
    index_of(prefix).write_bytes(CASES["gap"][0][0])
    data_of(prefix).write_bytes(DATA)
    with bundle.open(prefix) as checkpoint:
        assert checkpoint["w"][2:].tobytes() == DATA[:8]
        with pytest.raises(CorruptError, match=r"gap at index \[1\]"):
            checkpoint["w"][1:]


@pytest.mark.parametrize(("shape", "data"), [((1,) * 70, DATA[:4]), ((0, 2**62), b"")])
def test_shapes_beyond_numpy_list_verify_and_copy_but_do_not_load(prefix, shape, data):
    craft(prefix, [header(), (b"w", entry(data, shape=shape))], data)
    assert bundle.verify(prefix).ok
    bundle.convert(prefix, f"{prefix}2")
    assert bundle.open(f"{prefix}2")["w"].shape == shape
    with pytest.raises(UnsupportedError, match="numpy"):
        bundle.load(prefix)
