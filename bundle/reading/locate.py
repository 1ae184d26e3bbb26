"""From whatever path a person has to the files of one checkpoint."""

import re

from bundle.errors import CheckpointNotFoundError, CorruptError, some
from bundle.format import filenames
from bundle.pb.checkpoint_pb2 import CheckpointState
from bundle.reading.location import (
    MOST_STEPS,
    Location,
    at_prefix,
    checkpoints_in,
    graph_file_in,
    head_of,
    model_above,
    only,
    v2_at,
    visible,
)
from bundle.reading.not_found import nothing_at, nothing_in, without_index
from bundle.reading.state_file import beside_state, read_state
from bundle.storage.base import Folder
from bundle.storage.paths import PathLike, StorageOptions, resolve


def locate(path: PathLike, options: StorageOptions = None) -> Location:
    """The checkpoint that a path means."""
    return locate_in(*resolve(path, options))


def locate_in(folder: Folder, name: str) -> Location:
    """The checkpoint that a name in a folder means; the folder's own, for the empty name."""
    if found := v2_at(folder, name):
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
    raise nothing_at(folder, name)


def _variables_of(model: Folder) -> Location:
    folder, stem = model.child(filenames.VARIABLES), filenames.VARIABLES
    return (
        at_prefix(folder, stem, vouched=True)
        or only([found for found in checkpoints_in(folder) if stem in found.stem], folder.path)
        or Location(folder, stem, "v2", ())
    )


def _has_contents(folder: Folder) -> bool:
    usual = filenames.STATE, filenames.index(""), filenames.index(filenames.VARIABLES)
    return any(map(folder.kind, (*usual, *filenames.SAVED_MODELS))) or bool(folder.list())


def _in_folder(folder: Folder, steps: int = MOST_STEPS) -> Location:
    if graph_file_in(folder):
        return _variables_of(folder)
    if model := model_above(folder):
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
    present = checkpoints_in(folder) or [found for found in [v2_at(folder, "")] if found]
    if found := only(present, folder.path or ".", note):
        return found
    # An unpacked download is often a folder in a folder.
    inner = [name for name, kind in visible(folder) if kind == "folder"]
    if filenames.VARIABLES in inner:
        inner = [filenames.VARIABLES]
    if len(inner) == 1 and steps:
        try:
            return _in_folder(folder.child(inner[0]), steps - 1)
        except CheckpointNotFoundError as error:
            if error.kind != "not-found":
                raise
    raise nothing_in(folder, note)


def _newest(folder: Folder, state_name: str, known: CheckpointState) -> Location:
    recorded = known.model_checkpoint_path
    if found := beside_state(folder, recorded, known.all_model_checkpoint_paths):
        return found
    if lost := without_index(folder, re.split(r"[/\\]", recorded)[-1]):
        raise lost
    others = [found.stem for found in checkpoints_in(folder)]
    rest = f"To open another, give its name: {some(others, 20)}" if others else "No other is here"
    raise CheckpointNotFoundError(
        f"it names {recorded!r} as the newest checkpoint, but that is not in this folder. {rest}",
        kind="newest-gone",
        file=folder.join(state_name),
    )
