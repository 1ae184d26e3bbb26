"""From whatever path a person has to the files of one checkpoint."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal

from bundle.errors import CheckpointNotFoundError, CorruptError, blame, some
from bundle.format import filenames, signatures, state
from bundle.format.table import FOOTER_SIZE, MAGIC
from bundle.pb.checkpoint_pb2 import CheckpointState
from bundle.storage.base import Folder
from bundle.storage.paths import PathLike, StorageOptions, resolve

_NEVER_V1 = re.compile(
    r"\.(?:index|meta|data-.*|json|txt|md|py|pb|pbtxt|csv|png|jpe?g|ya?ml|log)$|^events\.out\."
)
_LEADS_OUT = re.compile(r"^[/\\]|:[/\\]|(?:^|[/\\])\.\.[/\\]")
_MOST_STEPS = 8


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
        return _model_above(self.folder) if filenames.VARIABLES in self.stem else None


def locate(path: PathLike, options: StorageOptions = None) -> Location:
    """The checkpoint that a path means."""
    return locate_in(*resolve(path, options))


def locate_in(folder: Folder, name: str) -> Location:
    """The checkpoint that a name in a folder means; the folder's own, for the empty name."""
    if found := _v2(folder, name):
        return found
    kind = folder.kind(name) if name else "folder"
    if kind == "folder":
        return _in_folder(folder.child(name) if name else folder)
    if kind == "file" and name in filenames.SAVED_MODELS:
        return _variables_of(folder)
    if found := at_prefix(folder, name):
        return found
    if kind == "file" and (name == filenames.STATE or b"checkpoint_path" in head_of(folder, name)):
        return _by_state_or_listing(folder, name)
    # A web server has folders without saying so.
    if kind is None and not folder.local and _has_contents(folder.child(name)):
        return _in_folder(folder.child(name))
    raise _nothing_at(folder, name)


def at_prefix(folder: Folder, name: str, *, vouched: bool = False) -> Location | None:
    """The checkpoint that has this prefix or this file. A `vouched` file is V1 however it looks."""
    stem = filenames.COMPANION.sub("", name)
    return (
        _v2(folder, name)
        or (_v2(folder, stem) or _v1(folder, stem, vouched) if stem != name else None)
        or (None if name.endswith(".index") else _v1(folder, name, vouched))
    )


def _v2(folder: Folder, stem: str) -> Location | None:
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
    return _only([_v1_set(folder, file) for file in sets.values()], folder.join(name))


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


def _graph_file(folder: Folder) -> str | None:
    return next((name for name in filenames.SAVED_MODELS if folder.kind(name) == "file"), None)


def _model_above(folder: Folder) -> tuple[Folder, str] | None:
    above, name = folder.split() or (folder, "")
    graph_file = _graph_file(above) if name == filenames.VARIABLES else None
    return (above, graph_file) if graph_file else None


def _variables_of(model: Folder) -> Location:
    folder, stem = model.child(filenames.VARIABLES), filenames.VARIABLES
    return (
        at_prefix(folder, stem, vouched=True)
        or _only([found for found in checkpoints_in(folder) if stem in found.stem], folder.path)
        or Location(folder, stem, "v2", ())
    )


def _has_contents(folder: Folder) -> bool:
    usual = filenames.STATE, filenames.index(""), filenames.index(filenames.VARIABLES)
    return any(map(folder.kind, (*usual, *filenames.SAVED_MODELS))) or bool(folder.list())


def _in_folder(folder: Folder, steps: int = _MOST_STEPS) -> Location:
    if _graph_file(folder):
        return _variables_of(folder)
    if model := _model_above(folder):
        return _variables_of(model[0])
    return _by_state_or_listing(folder, filenames.STATE, steps)


def _by_state_or_listing(folder: Folder, state_name: str, steps: int = 0) -> Location:
    note = ""
    try:
        if recorded := read_state(folder, state_name):
            return _newest(folder, state_name, recorded)
    except CorruptError as error:
        if error.kind != "bad-state":
            raise
        note = f"{error.reason}, and "
    # Not every place can be listed.
    present = checkpoints_in(folder) or [found for found in [_v2(folder, "")] if found]
    if found := _only(present, folder.path or ".", note):
        return found
    # An unpacked download is often a folder in a folder.
    inner = [name for name, kind in _visible(folder) if kind == "folder"]
    if filenames.VARIABLES in inner:
        inner = [filenames.VARIABLES]
    if len(inner) == 1 and steps:
        try:
            return _in_folder(folder.child(inner[0]), steps - 1)
        except CheckpointNotFoundError as error:
            if error.kind != "not-found":
                raise
    raise _nothing_in(folder, note)


def read_state(folder: Folder, name: str = filenames.STATE) -> CheckpointState | None:
    """The state file of a folder, if it has one."""
    try:
        file = folder.open(name)
    except FileNotFoundError:
        return None
    with blame(folder.join(name)):
        if file.size > state.MAX_SIZE:
            raise CorruptError("the state file is too large to be one", kind="bad-state")
        recorded = state.decode(file.read(0, file.size))
        if not recorded.model_checkpoint_path:
            raise CorruptError("the state file names no checkpoint", kind="bad-state")
    return recorded


def beside_state(folder: Folder, recorded: str, listed: Sequence[str] = ()) -> Location | None:
    """The checkpoint that a state file names, in the folder that the state file is in now.

    The recorded path may be from another machine, or lead to the original of a copied folder.
    So it never leads out of this folder: the longest ending of it whose folder is here counts.
    `listed` are the state file's other entries, which a shortened path must not stand in for.
    """
    if folder.local and os.path.isabs(recorded):
        inside = os.path.join(str(folder.identity), "")
        recorded = os.path.join(_real_folder(recorded), os.path.basename(recorded)).removeprefix(
            inside
        )
    *steps, name = re.split(r"[/\\]", recorded)
    is_literal = not _LEADS_OUT.search(recorded)
    if ".." in steps:
        steps = steps[len(steps) - steps[::-1].index("..") :]
    steps = [step for step in steps if step not in ("", ".") and ":" not in step][-_MOST_STEPS:]
    for start in range(len(steps) + 1):
        if start and is_literal and "/".join([*steps[start:], name]) in listed:
            return None
        inner = reduce(lambda outer, step: outer.child(step), steps[start:], folder)
        if found := at_prefix(inner, "" if name in (".", "..") else name, vouched=True):
            return found
        if is_literal and start < len(steps) and folder.kind(steps[start]) == "folder":
            return None
    return None


def _real_folder(path: str) -> str:
    return os.path.normcase(os.path.realpath(os.path.dirname(path).replace("\0", "")))


def is_stale(folder: Folder, recorded: str, found: Location) -> bool:
    """Whether a state file's path, taken literally, misses the folder where it was found."""
    if folder.local:
        return _real_folder(os.path.join(folder.path, recorded)) != found.folder.identity
    return not recorded.startswith(folder.path) and _LEADS_OUT.search(recorded) is not None


def _newest(folder: Folder, state_name: str, known: CheckpointState) -> Location:
    recorded = known.model_checkpoint_path
    if found := beside_state(folder, recorded, known.all_model_checkpoint_paths):
        return found
    if lost := _without_index(folder, re.split(r"[/\\]", recorded)[-1]):
        raise lost
    others = [found.stem for found in checkpoints_in(folder)]
    rest = f"To open another, give its name: {some(others, 20)}" if others else "No other is here"
    raise CheckpointNotFoundError(
        f"it names {recorded!r} as the newest checkpoint, but that is not in this folder. {rest}",
        kind="newest-gone",
        file=folder.join(state_name),
    )


def _visible(folder: Folder) -> Iterator[tuple[str, str]]:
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
    files = [name for name, kind in _visible(folder) if kind == "file"]
    for name in files:
        if name.endswith(".index"):
            stem = name.removesuffix(".index")
            found[stem] = Location(folder, stem, "v2", (name,))
    shards: set[str] = set()
    for name in files:
        unknown = name not in found and name not in shards and not _NEVER_V1.search(name)
        if unknown and folder.kind(name) and _is_v1(folder, name):
            location = _v1_set(folder, name)
            found[location.stem] = location
            shards.update(location.files)
    return list(found.values())


def _only(found: list[Location], where: str, note: str = "") -> Location | None:
    if len(found) > 1:
        names = some([location.stem for location in found], 20)
        reason = f"{note}there are {len(found)} checkpoints here. Give the name of one: {names}"
        raise CheckpointNotFoundError(reason, kind="several", file=where)
    return found[0] if found else None


def _without_index(folder: Folder, stem: str | None) -> CheckpointNotFoundError | None:
    """The error for data files whose index is gone; those of any stem for None."""
    listing = folder.list()
    for match in map(filenames.SHARD.fullmatch, sorted(listing)):
        if (
            match
            and stem in (None, match["stem"])
            and filenames.index(match["stem"]) not in listing
        ):
            return CheckpointNotFoundError(
                f"the index is missing, and without it {match[0]!r} cannot be read",
                kind="missing-file",
                file=folder.join(filenames.index(match["stem"])),
            )
    return None


def _nothing_at(folder: Folder, name: str) -> CheckpointNotFoundError:
    stem = filenames.COMPANION.sub("", name)
    if lost := _without_index(folder, stem):
        return lost
    if folder.kind(name) == "file" and stem == name:
        what = _what_file(folder, name) or "not a checkpoint, an index or a SavedModel"
        return CheckpointNotFoundError(f"this is {what}", file=folder.join(name))
    return CheckpointNotFoundError(
        f"no checkpoint was found. Looked for {filenames.index(stem)!r}, and for a folder or V1"
        f" files called {stem!r}. {_contents(folder)}",
        file=folder.join(name),
    )


def _nothing_in(folder: Folder, note: str) -> CheckpointNotFoundError:
    return _without_index(folder, None) or CheckpointNotFoundError(
        f"{note}no checkpoint was found. Looked for a `checkpoint` state file, `saved_model.pb`,"
        f" `.index` files and V1 files. {_contents(folder)}",
        file=folder.path or ".",
    )


def _what_file(folder: Folder, name: str) -> str | None:
    head = head_of(folder, name)
    error = signatures.stand_in(head)
    return error.reason.removeprefix("it is ") if error else signatures.other_format(name, head)


def _contents(folder: Folder) -> str:
    entries = list(_visible(folder))
    if not entries:
        return "The folder is empty, does not exist or cannot be listed"
    if stems := [name.removesuffix(".index") for name, _ in entries if name.endswith(".index")]:
        return f"The folder has these checkpoints: {some(stems, 20)}"
    names = [name + "/" if kind == "folder" else name for name, kind in entries]
    files = [name for name, _ in entries if not _NEVER_V1.search(name)][:50]
    known = [
        f"{name!r} is {what}"
        for name in files
        if folder.kind(name) == "file" and (what := _what_file(folder, name))
    ]
    return ". ".join([f"The folder has {some(names, 12)}", *known[:4]])
