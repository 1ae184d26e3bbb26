"""Putting a staged checkpoint in the place of an old one, so that one of them is always whole.

Renaming an index into place is the one step that changes what a prefix holds, and no file that
the current index refers to is ever touched. Data files have the shard count in their names, so
when those names are taken the new version first goes live under a count that is not in use:

    1. link the data to P.data-i-of-K, and fill up to K with empty files
    2. rename an index that says K into place               <- the commit
    3. rename the data to P.data-i-of-N, over the old files
    4. rename an index that says N into place
    5. remove the data files of every other count

When the names are free, only steps 3 to 5 are needed. Each step is synced before the next.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

from bundle.formats import filenames
from bundle.storage.base import Folder, Sink
from bundle.storage.staging import Staging

WriteIndex = Callable[[Sink, int], None]
"""Writes the index for a given shard count."""


def commit_v2(staging: Staging, shards: Sequence[str], write_index: WriteIndex) -> None:
    """Make the staged data files, in this order, the checkpoint at the staging's prefix."""
    folder, stem, durable = staging.destination, staging.stem, staging.durable
    if not shards:  # Even a checkpoint without tensors has a data file.
        with staging.folder.writing("empty", durable):
            shards = ["empty"]
    names = [filenames.shard(stem, id, len(shards)) for id in range(len(shards))]
    with staging.folder.writing("index", durable) as sink:
        write_index(sink, len(shards))
    with staging.exclusive():
        present = list(folder.inventory())
        stale = filenames.shards_among(present, stem)
        if filenames.index(stem) in present and len(shards) in stale.values():
            detour = next(k for k in count(len(shards) + 1) if k not in stale.values())
            stale |= dict.fromkeys(_go_live_as(detour, staging, shards, write_index), detour)
        _place(staging, dict(zip(shards, names, strict=True)), "index")
        _remove(folder, sorted(stale.keys() - set(names)), durable)


def _go_live_as(
    detour: int, staging: Staging, shards: Sequence[str], write_index: WriteIndex
) -> list[str]:
    """Commit under another shard count. All that takes up space happens before the commit."""
    work, durable = staging.folder, staging.durable
    names = {}
    for id in range(detour):
        staged = f"detour-{id}"
        if id >= len(shards):
            # TensorFlow would not miss these, but other readers open every shard.
            with work.writing(staged, durable):
                pass
        elif work.moves_by_copy:
            staged = shards[id]
        else:
            work.link(work, shards[id], staged, durable)
        names[staged] = filenames.shard(staging.stem, id, detour)
    with work.writing("detour-index", durable) as sink:
        write_index(sink, detour)
    _place(staging, names, "detour-index")
    return list(names.values())


def _place(staging: Staging, names: dict[str, str], index: str) -> None:
    """Move data files to names that the current index does not use, and then their index."""
    try:
        staging.publish(names)
    except BaseException:
        with suppress(OSError):
            _remove(staging.destination, list(names.values()), durable=False)
        raise
    # From here on nothing is undone: a rename that raises may have happened all the same.
    staging.publish({index: filenames.index(staging.stem)})


def commit_file(staging: Staging, staged: str) -> None:
    """Make one staged file the checkpoint at the staging's prefix."""
    with staging.exclusive():
        staging.publish({staged: staging.stem})
        # A V2 checkpoint with this prefix would go on hiding the new file.
        remove_v2(staging.destination, staging.stem, staging.durable)


def remove_v2(folder: Folder, stem: str, durable: bool) -> None:
    """Remove a V2 checkpoint, the index first, so that it is never there in part."""
    present = list(folder.inventory())
    if filenames.index(stem) in present:
        _remove(folder, [filenames.index(stem)], durable)
    _remove(folder, list(filenames.shards_among(present, stem)), durable)


def _remove(folder: Folder, names: Sequence[str], durable: bool) -> None:
    folder.remove_all(names)
    if names and durable:
        folder.sync()
