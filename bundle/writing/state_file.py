"""Recording a new checkpoint in its folder's `checkpoint` file."""

import time

from bundle.errors import CorruptError
from bundle.format import filenames, state
from bundle.pb.checkpoint_pb2 import CheckpointState
from bundle.storage.base import Folder
from bundle.writing.staging import Staging


def read_for_update(folder: Folder) -> CheckpointState:
    """The folder's state. A file of that name that is no state file must not be overwritten."""
    path = folder.join(filenames.STATE)
    kind = folder.kind(filenames.STATE)
    if kind is None:
        return CheckpointState()
    try:
        if kind == "file" and (file := folder.open(filenames.STATE)).size <= state.MAX_SIZE:
            return state.decode(file.read(0, file.size))
    except CorruptError as error:
        raise ValueError(f"cannot update {path}: {error.reason}; mend or remove it") from None
    raise ValueError(f"cannot update {path}: it is not a state file")


def record(folder: Folder, stem: str, durable: bool) -> None:
    """Make a prefix the newest, and keep the others. It is relative, so the folder can move."""
    entry = stem or "./"
    with Staging(folder, filenames.STATE, durable) as staging, staging.exclusive():
        known = read_for_update(folder)
        paths, times = known.all_model_checkpoint_paths, known.all_model_checkpoint_timestamps
        # CheckpointManager needs a time for every path, or for none.
        timed = bool(times) and len(times) == len(paths)
        for index in reversed(range(len(paths))):
            if paths[index] in (entry, folder.join(stem)):
                del paths[index]
                del times[index : index + 1]
        paths.append(entry)
        times[:] = [*times, time.time()] if timed else []
        known.model_checkpoint_path = entry
        with staging.folder.writing("state", durable) as sink:
            sink.write(state.encode(known))
        staging.publish({"state": filenames.STATE})
