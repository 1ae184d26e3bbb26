"""The errors for a path that leads to no checkpoint: what was sought, and what is there."""

from bundle.codec import signatures
from bundle.errors import CheckpointNotFoundError, some
from bundle.finding.recognising import NEVER_V1, head_of, visible
from bundle.formats import filenames
from bundle.storage.base import Folder


def without_index(folder: Folder, stem: str | None) -> CheckpointNotFoundError | None:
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


def nothing_at(folder: Folder, name: str) -> CheckpointNotFoundError:
    """The error for a name that is no checkpoint."""
    stem = filenames.COMPANION.sub("", name)
    if lost := without_index(folder, stem):
        return lost
    if folder.kind(name) == "file" and stem == name:
        what = _what_file(folder, name) or "not a checkpoint, an index or a SavedModel"
        return CheckpointNotFoundError(f"this is {what}", file=folder.join(name))
    return CheckpointNotFoundError(
        f"no checkpoint was found. Looked for {filenames.index(stem)!r}, and for a folder or V1"
        f" files called {stem!r}. {_contents(folder)}",
        file=folder.join(name),
    )


def nothing_in(folder: Folder, note: str) -> CheckpointNotFoundError:
    """The error for a folder without a checkpoint."""
    return without_index(folder, None) or CheckpointNotFoundError(
        f"{note}no checkpoint was found. Looked for a `checkpoint` state file, `saved_model.pb`,"
        f" `.index` files and V1 files. {_contents(folder)}",
        file=folder.path or ".",
    )


def _what_file(folder: Folder, name: str) -> str | None:
    head = head_of(folder, name)
    error = signatures.stand_in(head)
    return error.reason.removeprefix("it is ") if error else signatures.other_format(head, name)


def _contents(folder: Folder) -> str:
    entries = list(visible(folder))
    if not entries:
        return "The folder is empty, does not exist or cannot be listed"
    if stems := [name.removesuffix(".index") for name, _ in entries if name.endswith(".index")]:
        return f"The folder has these checkpoints: {some(stems, 20)}"
    names = [name + "/" if kind == "folder" else name for name, kind in entries]
    files = [name for name, _ in entries if not NEVER_V1.search(name)][:50]
    known = [
        f"{name!r} is {what}"
        for name in files
        if folder.kind(name) == "file" and (what := _what_file(folder, name))
    ]
    return ". ".join([f"The folder has {some(names, 12)}", *known[:4]])
