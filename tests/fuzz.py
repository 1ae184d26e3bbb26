"""Fuzzes our parsers with files whose checksums have been repaired.

    python tests/fuzz.py SECONDS [FIRST_SEED]

Each seed makes one damaged input. Anything but values or one of our errors is a finding, and so
is a disagreement of `verify` and `load`, a slow case, or running into the memory cap.
"""

import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from itertools import count
from pathlib import Path

from support.checkpoints import FIXTURES, GRAPH, block_of, pairs_in, snappy, table_of, table_with

import bundle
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


def make_case(rng, scratch):
    if rng.random() < 0.85:
        name = rng.choice(list(TABLES))
        folder = shutil.copytree(FIXTURES / name, scratch / name)
        damage = rng.choice([damage_records, damage_records, damage_block, damage_values])
        damage(rng, folder, folder / TABLES[name])
        return folder
    name = rng.choice(
        ["saved_model/saved_model.pb"] * 4 + ["training/checkpoint", "x.safetensors", "x.npz"]
    )
    file = scratch / name
    if "/" in name:
        shutil.copytree(FIXTURES / file.parent.name, file.parent)
    else:
        bundle.convert(FIXTURES / "sliced", file, durable=False)
    file.write_bytes(
        (mutate_message if name.endswith(".pb") else mutate_bytes)(rng, file.read_bytes())
    )
    return file


def exercise(path, scratch):
    with suppress(bundle.BundleError, ValueError):
        bundle.convert(
            path, scratch / "out", strip_optimizer=True, skip_damaged=True, durable=False
        )
    with suppress(bundle.BundleError):
        assert bundle.diff(path, path).equal
    if path.suffix in (".safetensors", ".npz"):
        return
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


def run_seed(seed):
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        exercise(make_case(random.Random(seed), Path(scratch)), Path(scratch))


def main(seconds, first=0):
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
