"""Following a folder's `checkpoint` file, wherever the folder has been since it was written."""

import os
import re
from collections.abc import Sequence
from functools import reduce

from bundle.errors import CorruptError, blame
from bundle.format import filenames, state
from bundle.pb.checkpoint_pb2 import CheckpointState
from bundle.reading.location import MOST_STEPS, Location, at_prefix
from bundle.storage.base import Folder

_LEADS_OUT = re.compile(r"^[/\\]|:[/\\]|(?:^|[/\\])\.\.[/\\]")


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
    steps = [step for step in steps if step not in ("", ".") and ":" not in step][-MOST_STEPS:]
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
