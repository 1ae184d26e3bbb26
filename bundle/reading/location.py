"""Recognising a checkpoint's files by their names and first bytes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from bundle.errors import CheckpointNotFoundError, some
from bundle.format import filenames, signatures
from bundle.format.table import FOOTER_SIZE, MAGIC
from bundle.storage.base import Folder

NEVER_V1 = re.compile(
    r"\.(?:index|meta|data-.*|json|txt|md|py|pb|pbtxt|csv|png|jpe?g|ya?ml|log)$|^events\.out\."
)


MOST_STEPS = 8


@dataclass(frozen=True)
class Location:
    """Where a checkpoint is."""

    folder: Folder
    stem: str
    format: Literal["v1", "v2"]
    files: tuple[str, ...]
    """The V2 index, or every V1 file; none for a SavedModel without variables."""

    @property
    def prefix(self) -> str:
        """The path that TensorFlow would restore from."""
        return self.folder.join(self.stem)

    @cached_property
    def graph_file(self) -> tuple[Folder, str] | None:
        """The folder and the graph file of the SavedModel whose variables these are."""
        return model_above(self.folder) if filenames.VARIABLES in self.stem else None


def at_prefix(folder: Folder, name: str, *, vouched: bool = False) -> Location | None:
    """The checkpoint that has this prefix or this file. A `vouched` file is V1 however it looks."""
    stem = filenames.COMPANION.sub("", name)
    return (
        v2_at(folder, name)
        or (v2_at(folder, stem) or _v1(folder, stem, vouched) if stem != name else None)
        or (None if name.endswith(".index") else _v1(folder, name, vouched))
    )


def v2_at(folder: Folder, stem: str) -> Location | None:
    """The V2 checkpoint with this prefix, if there is one."""
    index = filenames.index(stem)
    return Location(folder, stem, "v2", (index,)) if folder.kind(index) == "file" else None


def _v1(folder: Folder, name: str, vouched: bool) -> Location | None:
    if not name:
        return None
    if folder.kind(name) == "file":
        vouched = vouched and name != filenames.STATE
        return _v1_set(folder, name) if vouched or _could_be_v1(folder, name) else None
    if filenames.V1_SHARD.fullmatch(name):
        found = _v1_set(folder, name)
        return found if any(folder.kind(file) for file in found.files[:1000]) else None
    matches = map(filenames.V1_SHARD.fullmatch, folder.list())
    sets = {m["count"]: m[0] for m in matches if m and m["stem"] == name}
    return only([_v1_set(folder, file) for file in sets.values()], folder.join(name))


def _v1_set(folder: Folder, name: str) -> Location:
    """A V1 file and, if its name says that it is a shard, the others."""
    match = filenames.V1_SHARD.fullmatch(name)
    if not match or not (count := int(match["count"])):
        return Location(folder, name, "v1", (name,))
    files = tuple(filenames.v1_shard(match["stem"], id, count) for id in range(count))
    stem = filenames.v1_pattern(match["stem"], count) if count > 1 else files[0]
    return Location(folder, stem, "v1", files)


def head_of(folder: Folder, name: str) -> bytes:
    """The first bytes of a file, which tell what it is."""
    file = folder.open(name)
    return file.read(0, min(file.size, signatures.HEAD_SIZE))


def _is_v1(folder: Folder, name: str) -> bool:
    """Whether either end of a file is that of a V1 checkpoint, or it stands in for one."""
    file = folder.open(name)
    head = file.read(0, min(file.size, 64))
    if ".ckpt" in name and signatures.stand_in(head):
        return True
    return signatures.starts_as_v1(head) or (
        file.size >= FOOTER_SIZE and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC
    )


def _could_be_v1(folder: Folder, name: str) -> bool:
    """Whether a file that the user named is a V1 checkpoint, or what is left of one."""
    if filenames.SHARD.fullmatch(name) or name.endswith(".meta"):
        return False
    if _is_v1(folder, name):
        return True
    head = head_of(folder, name)
    if name == filenames.STATE or signatures.other_format(name, head):
        return False
    is_stump = len(head) < 16 and not re.fullmatch(rb"[\s -~]{2,}", head)
    return is_stump or not any(head) or signatures.stand_in(head) is not None


def graph_file_in(folder: Folder) -> str | None:
    """The name of a SavedModel's graph file in a folder, if it has one."""
    return next((name for name in filenames.SAVED_MODELS if folder.kind(name) == "file"), None)


def model_above(folder: Folder) -> tuple[Folder, str] | None:
    """The folder and the graph file of the SavedModel that this is the `variables` of."""
    above, name = folder.split() or (folder, "")
    graph_file = graph_file_in(above) if name == filenames.VARIABLES else None
    return (above, graph_file) if graph_file else None


def visible(folder: Folder) -> Iterator[tuple[str, str]]:
    """A folder's names in natural order, without what tools and unfinished saves put there."""

    def natural(name: str) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", name)]

    listing = folder.list()
    for name in sorted(listing, key=natural):
        hidden = name.startswith(("." if listing[name] == "folder" else "._", "__MACOSX"))
        if not hidden and not filenames.LEFTOVER.fullmatch(name):
            yield name, listing[name]


def checkpoints_in(folder: Folder) -> list[Location]:
    """The checkpoints directly in a folder."""
    found: dict[str, Location] = {}
    files = [name for name, kind in visible(folder) if kind == "file"]
    for name in files:
        if name.endswith(".index"):
            stem = name.removesuffix(".index")
            found[stem] = Location(folder, stem, "v2", (name,))
    shards: set[str] = set()
    for name in files:
        unknown = name not in found and name not in shards and not NEVER_V1.search(name)
        if unknown and folder.kind(name) and _is_v1(folder, name):
            location = _v1_set(folder, name)
            found[location.stem] = location
            shards.update(location.files)
    return list(found.values())


def only(found: list[Location], where: str, note: str = "") -> Location | None:
    """The one checkpoint found, if any. Several are an error that lists them."""
    if len(found) > 1:
        names = some([location.stem for location in found], 20)
        reason = f"{note}there are {len(found)} checkpoints here. Give the name of one: {names}"
        raise CheckpointNotFoundError(reason, kind="several", file=where)
    return found[0] if found else None
