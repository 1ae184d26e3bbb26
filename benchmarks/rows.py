"""The rows of the table of speeds: who does each job, and how much faster we mean to be."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jobs
import prototypes
import tool_jobs as tools
from harness import long_race, race, race_afresh

TF, SAFE, SCRIPT = "TensorFlow", "safetensors", "a script"


class Peer(NamedTuple):
    """Each of a peer's ways is timed, and the fastest counts."""

    name: str
    ways: list
    target: float | None = None


class Row(NamedTuple):
    title: str
    workload: str
    ours: Callable
    peers: list[Peer]
    bare: Callable | None = None
    race: Callable = race


_tf_load = partial(Peer, TF, [jobs.tf_restore, jobs.tf_load])
_safe_load = partial(
    Peer, SAFE, [partial(jobs.safetensors_load, backend=way) for way in ("mmap", "pread")]
)
_tf_save = partial(Peer, TF, [jobs.tf_save])
_safe_save = partial(Peer, SAFE, [jobs.safetensors_save])
_synced_writes = [partial(jobs.plain_write, durable=True, reserve=way) for way in (False, True)]


def _cold(job):
    return partial(jobs.cold, job)


def _cast(job):
    return partial(job, cast="bfloat16")


def _tool(title, ours, script, target, bare):
    return Row(title, "gpt2", ours, [Peer(SCRIPT, [script], target)], bare, long_race)


def _rows(title, workload):
    return Row(title, workload, tools.our_rows, [Peer("a `pread` each", [tools.pread_rows], 0.5)])


LOAD = Row(
    "Load GPT-2", "gpt2", jobs.our_load, [_tf_load(2.3), _safe_load(1)], prototypes.load, long_race
)
ROWS = [
    LOAD,
    LOAD._replace(
        title="Load it, fresh process", peers=[_tf_load(), _safe_load()], race=race_afresh
    ),
    Row(
        "Load it, cold cache",
        "gpt2",
        _cold(jobs.our_load),
        [Peer(peer.name, [*map(_cold, peer.ways)]) for peer in LOAD.peers],
        _cold(prototypes.load),
    ),
    Row("Verify it", "gpt2", jobs.our_verify, [_tf_load(3)], prototypes.verify, long_race),
    Row(
        "Save it", "gpt2", jobs.our_save, [_tf_save(2.3), _safe_save(1)], prototypes.save, long_race
    ),
    Row(
        "Save it, durable",
        "gpt2",
        partial(jobs.our_save, durable=True),
        [Peer("a write and a sync", _synced_writes, 0.9)],
        race=long_race,
    ),
    _tool("`diff`, all values changed", tools.our_diff, tools.script_diff, 1.2, prototypes.diff),
    _tool("`stats`", tools.our_stats, tools.script_stats, 2, prototypes.stats),
    _tool(
        "`convert` to safetensors", tools.our_convert, tools.script_convert, 2, prototypes.convert
    ),
    _tool(
        "`convert`, cast to bfloat16",
        _cast(tools.our_convert),
        _cast(tools.script_convert),
        1.5,
        _cast(prototypes.convert),
    ),
    _tool("`average` of three", tools.our_average, tools.script_average, 1.3, prototypes.average),
    Row("Load it from `.h5`", "gpt2", tools.our_h5, [Peer("h5py", [tools.h5py_load])]),
    Row("Load it from a frozen graph", "gpt2", tools.our_frozen, [Peer(TF, [tools.tf_frozen])]),
    Row("`ls` of it, whole process", "gpt2", jobs.our_ls, [Peer(TF, [jobs.tf_ls], 20)]),
    Row("Load one 498 MB tensor", "huge", jobs.our_load, [_tf_load()], prototypes.load),
    _rows("10,000 rows by id, of 3 kB", "huge"),
    _rows("10,000 rows by id, of 256 B", "narrow"),
    Row(
        "Load 100,000 small tensors",
        "small",
        jobs.our_load,
        [_tf_load(), _safe_load(1.3)],
        prototypes.small_load,
    ),
    Row(
        "Save small tensors",
        "small",
        jobs.our_save,
        [_tf_save(), _safe_save(1)],
        prototypes.small_save,
    ),
    Row("List small tensors", "small", jobs.our_list, [Peer(TF, [jobs.tf_list], 1.5)]),
    Row("Load one of the small tensors", "small", jobs.our_one, [Peer(TF, [jobs.tf_one], 10)]),
    Row("Load a million short strings", "strings", jobs.our_load, [_tf_load()]),
    Row("Save those strings", "strings", jobs.our_save, [_tf_save()]),
    Row("Load a 200 MB V1 file", "v1", jobs.our_load, [_tf_load(1)]),
]
