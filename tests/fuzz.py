"""Fuzzes our parsers with files whose checksums have been repaired.

    python tests/fuzz.py SECONDS [FIRST_SEED]

Each seed makes one damaged input. Anything but values or one of our errors is a finding, and so
is a disagreement of `verify` and `load`, a slow case, or running into the memory cap.
`fuzz_guided.py` lets coverage choose the inputs for the same targets.
"""

import io
import json
import random
import shutil
import sys
import tarfile
import tempfile
import time
import traceback
import warnings
import zipfile
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path

import h5py
import numpy as np
from support.checkpoints import (
    FIXTURES,
    GRAPH,
    MODELS,
    block_of,
    pairs_in,
    snappy,
    table_of,
    table_with,
    zip_of,
)

import bundle
from bundle.cli.main import cli
from bundle.codec import strings, wire
from bundle.codec.checksum import crc32c, mask
from bundle.pb.checkpoint_pb2 import BundleEntryProto

MEMORY_CAP = 2 << 30
EDGES = [
    0,
    1,
    2,
    7,
    21,
    127,
    128,
    255,
    2**31 - 1,
    2**31,
    2**32,
    2**40,
    2**62,
    2**63 - 1,
    2**63,
    2**64 - 1,
]
TABLES = {
    "types": "ckpt.index",
    "sliced": "ckpt.index",
    "training": "ckpt-3.index",
    "v1": "ckpt",
    "v1_sliced": "ckpt-00001-of-00002",
}
HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
    "b": {"dtype": "BF16", "shape": [2], "data_offsets": [8, 12]},
}


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.choice(
            [
                b"",
                rng.randbytes(1),
                rng.randbytes(1),
                wire.encode_varint(rng.choice(EDGES)),
                data[other : other + 9],
            ]
        )
    return bytes(data)


def overwrite_bytes(rng, data):
    """Change a few bytes and move none, since an archive is found by its offsets."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5]) if data else 0):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
    return bytes(data)


def mutate_message(rng, data):
    """Change, drop or repeat one field at any depth, and keep the lengths around it right."""
    try:
        parts, position = [], 0
        while position < len(data):
            tag, start = wire.decode_varint(data, position)
            size, end = wire.decode_varint(data, start) if tag & 7 in (0, 2) else (0, start + 4)
            value = data[end : end + size] if tag & 7 == 2 else None
            end += size if tag & 7 == 2 else 0
            parts.append((tag, value, data[position:end]))
            position = end
    except bundle.CorruptError:
        parts = []
    if not parts or rng.random() < 0.1:
        return mutate_bytes(rng, data)
    encoded = [whole for _, _, whole in parts]
    at = rng.randrange(len(parts))
    tag, value, whole = parts[at]
    if rng.random() < 0.15:
        encoded[at] = rng.choice([b"", whole * 2])
    elif value is None:
        encoded[at] = wire.encode_varint(tag & ~7) + wire.encode_varint(
            rng.choice([*EDGES, *range(34)])
        )
    else:
        value = mutate_message(rng, value)
        encoded[at] = wire.field_head(tag >> 3, len(value)) + value
    return b"".join(encoded)


def damage_records(rng, folder, table):
    pairs = pairs_in(table)
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.randrange(len(pairs))
        key, value = pairs[at]
        pairs[at] = (
            (mutate_bytes(rng, key), value)
            if rng.random() < 0.1
            else (key, mutate_message(rng, value))
        )
    table.write_bytes(table_with(pairs, rng.choice([3, 1000]), compress=rng.random() < 0.2))


def damage_block(rng, folder, table):
    block, compress = block_of(pairs_in(table)), rng.random() < 0.5
    table.write_bytes(
        table_of([(b"\xff", mutate_bytes(rng, snappy(block) if compress else block), compress)])
    )


def damage_values(rng, folder, table):
    """Change a stored string, variant or object graph, and make its entry fit."""
    if table.suffix != ".index":
        return damage_records(rng, folder, table)
    pairs, shard = dict(pairs_in(table)), min(folder.glob(f"{table.stem}.data-*"))
    key = rng.choice([k for k, v in pairs.items() if k and v[1] in (7, 21)] or [max(pairs)])
    entry, data = BundleEntryProto.FromString(pairs[key]), shard.read_bytes()
    stored = data[entry.offset : entry.offset + entry.size]
    if key == GRAPH.encode():
        graph = mutate_message(rng, strings.decode_scalar(stored, "little")[0])
        check = mask(crc32c(len(graph).to_bytes(4, "little"))).to_bytes(4, "little")
        stored = wire.encode_varint(len(graph)) + check + graph
        entry.crc32c = strings.decode_scalar(stored, "little")[1]
    else:
        stored = mutate_bytes(rng, stored)
    entry.shard_id, entry.offset, entry.size = 0, len(data), len(stored)
    shard.write_bytes(data + stored)
    return table.write_bytes(table_with(list({**pairs, key: entry.SerializeToString()}.items())))


def mutate_json(rng, data):
    """Replace, drop or repeat one value at any depth."""
    try:
        holder = [json.loads(data)]
    except (ValueError, RecursionError):
        return mutate_bytes(rng, data)
    places, stack = [], [holder]
    while stack:
        item = stack.pop()
        for key in item if isinstance(item, dict) else range(len(item)):
            places.append((item, key))
            stack += [item[key]] if isinstance(item[key], dict | list) else []
    (item, key), (other, other_key) = rng.choice(places), rng.choice(places)
    copy = json.loads(json.dumps(other[other_key]))
    if item is not holder and rng.random() < 0.2:
        del item[key]
    else:
        odd = [None, True, -1, 0.5, "", "/", "\ud800", [], {}, [[]], [copy], rng.choice(EDGES)]
        item[key] = copy if rng.random() < 0.4 else rng.choice(odd)
    return json.dumps(holder[0]).encode()


def as_file(name, data, scratch):
    """A file, in a copy of the fixture that its name leads into."""
    path = scratch / name
    if path.parent != scratch:
        shutil.copytree(FIXTURES / Path(name).parent, path.parent)
    path.write_bytes(data)
    return path


def as_block(name, data, scratch):
    return as_file(name, table_of([(b"\xff", data, 0)]), scratch).parent


def as_header(data, scratch):
    return as_file("x.safetensors", len(data).to_bytes(8, "little") + data + bytes(12), scratch)


def as_safetensors_index(data, scratch):
    as_header(json.dumps(HEADER).encode(), scratch)
    return as_file("x.safetensors.index.json", data, scratch)


def as_npz_member(data, scratch):
    method = zipfile.ZIP_DEFLATED if len(data) % 2 else zipfile.ZIP_STORED
    return as_file("x.npz", zip_of({"w.npy": data}, method), scratch)


def as_npy_header(data, scratch):
    """An npz whose one member has 8 bytes of values. JSON's lists stand for Python's tuples."""
    text = data.translate(bytes.maketrans(b"[", b"(")).replace(b"]", b",)").replace(b"(,)", b"()")
    text = text.replace(b"false", b"False").replace(b"true", b"True")[:0xFFFF]
    head = b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little")
    return as_npz_member(head + text + bytes(8), scratch)


def keras_members():
    with zipfile.ZipFile(MODELS / "keras3.keras") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def as_keras_config(data, scratch):
    return as_file("x.keras", zip_of({**keras_members(), "config.json": data}), scratch)


def as_keras_index(data, scratch):
    with h5py.File(scratch / "x_00000.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = [[1.0]]
    return as_file("x.weights.json", data, scratch)


def as_hdf5(data, scratch):
    """A sound HDF5 file with the groups, attributes and datasets that some JSON describes."""
    with h5py.File(scratch / "x.h5", "w") as file, suppress(Exception):
        for path, content in json.loads(data).items():
            with suppress(Exception):
                if isinstance(content, dict):
                    file.require_group(path).attrs.update(content)
                else:
                    file[path] = content
    return scratch / "x.h5"


def layout_of(name):
    """That JSON for a fixture, with one value for each dataset."""
    layout = {}

    def note(path, item):
        is_group = isinstance(item, h5py.Group)
        attributes = {key: np.asarray(value).tolist() for key, value in item.attrs.items()}
        layout[path] = attributes if is_group else np.ones((1,) * item.ndim).tolist()

    with h5py.File(MODELS / name) as file:
        note("/", file)
        file.visititems(note)
    return json.dumps(layout).encode()


def npy_of(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def tar_of(members, compression):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


@cache
def targets():
    """For each parser: sound inputs, how to damage one, and how to make it a path to open."""

    def fixture(name, mutate):
        return [(FIXTURES / name).read_bytes()], mutate, partial(as_file, name)

    def lone(name, mutate):
        return [(MODELS / name).read_bytes()], mutate, partial(as_file, name)

    def table(folder):
        name = f"{folder}/{TABLES[folder]}"
        return [block_of(pairs_in(FIXTURES / name))], mutate_bytes, partial(as_block, name)

    arrays = np.eye(3, dtype=">f4").T[:2], np.asfortranarray(np.eye(2, 3)), np.array(["a", "é"])
    members = {f"{number}.npy": npy_of(array) for number, array in enumerate(arrays)}
    files = {f"é/{path.name}": path.read_bytes() for path in sorted(FIXTURES.glob("sliced/*"))}
    methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA
    keras_index = {"weight_map": {"/layers/dense/vars": ["x_00000.weights.h5"]}}
    return {
        **{folder: table(folder) for folder in TABLES},
        "state file": fixture("training/checkpoint", mutate_bytes),
        "saved model": fixture("saved_model/saved_model.pb", mutate_message),
        "keras metadata": fixture("models/saved_model/keras_metadata.pb", mutate_message),
        "meta graph": fixture("models/tf1/model.meta", mutate_message),
        "frozen graph": lone("frozen.pb", mutate_message),
        "text graph": lone("frozen.pbtxt", mutate_bytes),
        "safetensors header": ([json.dumps(HEADER).encode()], mutate_json, as_header),
        "safetensors index": (
            [b'{"weight_map": {"a": "x.safetensors", "b": "x.safetensors"}}'],
            mutate_json,
            as_safetensors_index,
        ),
        "npz member": (list(members.values()), mutate_bytes, as_npz_member),
        "npy header": (
            [b'{"descr": "<f4", "fortran_order": false, "shape": [2, 1]}'],
            mutate_json,
            as_npy_header,
        ),
        "npz": ([zip_of(members, m) for m in methods], overwrite_bytes, partial(as_file, "x.npz")),
        "zip": ([zip_of(files, m) for m in methods], overwrite_bytes, partial(as_file, "x.zip")),
        "tar": (
            [tar_of(files, compression) for compression in ("", "bz2", "xz")],
            overwrite_bytes,
            partial(as_file, "x.tar"),
        ),
        "keras config": ([keras_members()["config.json"]], mutate_json, as_keras_config),
        "keras index": ([json.dumps(keras_index).encode()], mutate_json, as_keras_index),
        "keras layout": (
            [layout_of("keras2.h5"), layout_of("keras3.weights.h5")],
            mutate_json,
            as_hdf5,
        ),
    }


def make_case(rng, scratch):
    if rng.random() < 0.6:
        name = rng.choice(list(TABLES))
        folder = shutil.copytree(FIXTURES / name, scratch / name)
        damage = rng.choice([damage_records, damage_records, damage_block, damage_values])
        damage(rng, folder, folder / TABLES[name])
        return folder
    samples, mutate, place = rng.choice(list(targets().values()))
    return place(mutate(rng, rng.choice(samples)), scratch)


def exercise(path, scratch):
    with suppress(bundle.BundleError, ValueError):
        bundle.convert(
            path, scratch / "out", strip_optimizer=True, skip_damaged=True, durable=False
        )
    with suppress(bundle.BundleError):
        assert bundle.diff(path, path).equal
    with suppress(bundle.CheckpointNotFoundError):
        report = bundle.verify(path)
        try:
            bundle.load(path)
        except bundle.CorruptError:
            assert not report.ok, "verify passes what load refuses"
        except bundle.UnsupportedError:
            pass
        else:
            assert not {p.kind for p in report.problems} & {"checksum", "bad-entry", "bad-index"}
    with suppress(bundle.BundleError):
        bundle.load_tree(path)
    with suppress(bundle.BundleError), bundle.open(path, verify=False) as checkpoint:
        for name in checkpoint:
            with suppress(bundle.BundleError):
                tensor = checkpoint[name]
                tensor[(slice(None, None, 2),) * tensor.ndim]
                _ = tensor.object_path, tensor.is_optimizer_state
        _ = checkpoint.saved_model
    quiet = io.StringIO()
    with suppress(bundle.BundleError), redirect_stdout(quiet), redirect_stderr(quiet):
        cli.main(["info", str(path), "--weights", "--constants"], standalone_mode=False)


def run_case(make):
    """Try the path that `make` gives for an empty folder."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        exercise(make(Path(scratch)), Path(scratch))


def run_seed(seed):
    run_case(partial(make_case, random.Random(seed)))


def main(seconds, first=0):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    deadline, findings = time.monotonic() + seconds, 0
    for seed in count(first):
        if (start := time.monotonic()) > deadline:
            break
        try:
            run_seed(seed)
            assert time.monotonic() - start < 5, "slow"
        except Exception:
            findings += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
    print(f"{seed - first:,} cases, {findings} findings")
    return int(findings > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
