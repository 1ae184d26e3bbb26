"""Jobs whose cost could grow faster than their input. Each takes a folder and a size."""

from functools import partial

import jobs
import numpy as np
from harness import Job

import bundle


def _sliced(folder, piece, axis, count):
    """A checkpoint of one matrix: `count` slices of the shape `piece`, side by side on an axis."""
    prefix = folder / f"sliced-{axis}-{count}"
    if not prefix.with_suffix(".index").exists():
        values, step = (
            np.random.default_rng(0).random(piece, np.float32),
            np.eye(2, dtype=int)[axis],
        )
        shape = (piece + step * piece * (count - 1)).tolist()
        with bundle.create(prefix) as out:
            for number in range(count):
                out.write_slice("table", values, (step * piece * number).tolist(), shape)
    return prefix


def column_stats(folder, count):
    return Job(partial(bundle.stats, _sliced(folder, (4096, 8), 1, count)), result=None)


def column_convert(folder, count):
    (path, clear), source = jobs.scratch(folder), _sliced(folder, (4096, 8), 1, count)
    return Job(
        partial(bundle.convert, source, path, format="safetensors", durable=False), clear, None
    )


def each_slice(folder, count):
    prefix = _sliced(folder, (4, 8), 0, count)

    def run():
        with bundle.open(prefix) as checkpoint:
            return [checkpoint["table"][4 * number] for number in range(count)]

    return Job(run, result=None)


def many_sources(folder, count):
    (path, clear), source = jobs.scratch(folder), folder / "source"
    bundle.save(source, {"w": np.random.default_rng(0).random(4_000_000, np.float32)})
    return Job(partial(bundle.average, [source] * count, path, durable=False), clear, None)


def typed_diff(folder, dtype):
    values = np.random.default_rng(0).integers(1, 1 << 40, 20_000_000).astype(dtype)
    paths = folder / f"{dtype}-a", folder / f"{dtype}-b"
    for change, path in enumerate(paths):
        bundle.save(path, {"w": values + change})
    return Job(partial(bundle.diff, *paths), result=None)
