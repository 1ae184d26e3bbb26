"""Making, damaging and comparing checkpoints."""

import io
import struct
import sys
import zipfile
from pathlib import Path

import cramjam
import numpy as np
import pytest

import bundle
from bundle import dtypes
from bundle.codec import shapes, table, wire
from bundle.codec.checksum import crc32c, mask
from bundle.pb import checkpoint_pb2 as pb

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures"
MODELS = FIXTURES / "models"
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
FIXED_WIDTH = [type for type in dtypes.TYPES if type.width]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 123456\n" % (
    b"a" * 64
)
WINDOWS = sys.platform == "win32"


def posix_only(reason):
    return pytest.mark.skipif(WINDOWS, reason=reason)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def layers(count=5, size=64, seed=0):
    return {f"t{n:04}": floats(size, seed=seed * 10_000 + n) for n in range(count)}


def random_array(type, shape, seed=0):
    """Any bit patterns, NaNs among them."""
    rng, count = np.random.default_rng(seed), int(np.prod(shape))
    if type is dtypes.STRING:
        items = [rng.bytes(rng.choice([0, 1, 5, 200])) for _ in range(count)]
        return np.array(items, object).reshape(shape)
    bits = {"bool": 1, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}
    data = rng.integers(0, 1 << bits.get(type.name, 8), count * type.width, np.uint8)
    return data.view(type.dtype).reshape(shape)


def same(a, b):
    """Whether two arrays, or two dicts of them, are equal to the bit."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    a, b = np.asarray(a), np.asarray(b)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes()


def index_of(prefix):
    return Path(f"{prefix}.index")


def data_of(prefix, shard=0, count=1):
    return Path(f"{prefix}.data-{shard:05}-of-{count:05}")


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def contents_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def flip(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


def flip_tensor(prefix, name):
    with bundle.open(prefix) as checkpoint:
        piece, count = checkpoint[name].pieces[0], checkpoint.num_shards
    flip(data_of(prefix, piece.shard_id, count), piece.offset + piece.size - 1)


def kinds(path):
    return [problem.kind for problem in bundle.verify(path).problems]


def zip_of(members, method=zipfile.ZIP_STORED):
    """A zip with exactly these names, which `zipfile` would change on Windows."""
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            info = zipfile.ZipInfo()
            info.filename = name
            archive.writestr(info, data, method)
    return out.getvalue()


def block_of(pairs):
    """An uncompressed block with these records, in this order whether it is right or not."""
    heads = (
        b"\0" + wire.encode_varint(len(k)) + wire.encode_varint(len(v)) + k + v for k, v in pairs
    )
    return b"".join(heads) + struct.pack("<II", 0, 1)


def snappy(block):
    return bytes(cramjam.snappy.compress_raw(block))


def table_of(blocks):
    """A table with valid checksums, from the last key, stored bytes and compression of each."""
    out = io.BytesIO()

    def put(stored, compression=0):
        handle, stored = table.Handle(out.tell(), len(stored)), stored + bytes([compression])
        out.write(stored + struct.pack("<I", mask(crc32c(stored))))
        return handle.encode()

    listed = [(last, put(stored, compression)) for last, stored, compression in blocks]
    footer = put(block_of([])) + put(block_of(listed))
    return out.getvalue() + footer.ljust(40, b"\0") + table.MAGIC


def table_with(pairs, per_block=1000, compress=False):
    groups = [pairs[start : start + per_block] for start in range(0, len(pairs), per_block)]
    store = snappy if compress else bytes
    return table_of([(group[-1][0], store(block_of(group)), int(compress)) for group in groups])


def pairs_in(path):
    data = Path(path).read_bytes()
    opened = table.Table(lambda offset, size: data[offset : offset + size], len(data))
    return [pair for n in range(len(opened.handles)) for pair in zip(*opened.block(n), strict=True)]


def reblock(path, **options):
    """Store a table's records again, as a writer with other settings would."""
    Path(path).write_bytes(table_with(pairs_in(path), **options))


def header(num_shards=1, endianness=0, **version):
    message = pb.BundleHeaderProto(num_shards=num_shards, endianness=endianness, version=version)
    return b"", message.SerializeToString()


def entry(data=b"", dtype=1, shape=(), slices=(), **fields):
    """An entry for `data`, with any field overridden."""
    fields = {"size": len(data), "crc32c": mask(crc32c(data)), **fields}
    listed = map(shapes.encode_slice, slices)
    message = pb.BundleEntryProto(
        dtype=dtype, shape=shapes.encode_shape(shape), slices=listed, **fields
    )
    return message.SerializeToString()


def craft(prefix, pairs, data=b""):
    index_of(prefix).write_bytes(table_with(pairs))
    data_of(prefix).write_bytes(data)
    return prefix
