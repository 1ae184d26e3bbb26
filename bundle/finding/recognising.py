"""Recognising a checkpoint's files by their names and first bytes."""

import re
from collections.abc import Iterator
from functools import partial

from bundle import work
from bundle.codec import signatures
from bundle.codec.table import FOOTER_SIZE, MAGIC
from bundle.errors import CheckpointNotFoundError, some
from bundle.formats import filenames, known
from bundle.formats.keras.hdf5 import index_for
from bundle.formats.location import Location
from bundle.formats.safetensors import INDEX_ENDING
from bundle.storage.base import Folder, archive_kind

NEVER_V1 = re.compile(
    r"\.(?:index|meta|data-.*|json|txt|md|py|pb|pbtxt|csv|png|jpe?g|ya?ml|log)$|^events\.out\."
)
"""Names that are not worth opening in a search for V1 files, which may have any other name."""

MOST_STEPS = 8
"""How many folders deep a search goes."""

# A pattern for V1 files may claim any count, and each name that is tried can be a request.
_MOST_V1_PROBES = 1000
# A file shorter than this, unless it is a word, may be all that arrived of a V1 checkpoint.
_STUMP_SIZE = 16
_V1_HEAD_SIZE = 64
_LIKELY_V1 = re.compile(r"ckpt|checkpoint|^model|^variables|^weights", re.IGNORECASE)
_MOST_UNLIKELY_TO_OPEN = 10


def at_prefix(folder: Folder, name: str, *, vouched: bool = False) -> Location | None:
    """The TensorFlow checkpoint that has this prefix or this file.

    A name is `vouched` for if a state file or a SavedModel says that it is a checkpoint. A file of
    that name is then taken for V1 however it looks, so that its damage gets reported.
    """
    if found := v2_at(folder, name):
        return found
    stem = filenames.COMPANION.sub("", name)
    if stem != name and (found := v2_at(folder, stem) or _v1_at(folder, stem, vouched)):
        return found
    return None if name.endswith(".index") else _v1_at(folder, name, vouched)


def v2_at(folder: Folder, stem: str) -> Location | None:
    """The V2 checkpoint with this prefix, if there is one."""
    index = filenames.index(stem)
    return Location(folder, stem, "v2", (index,)) if folder.kind(index) == "file" else None


def other_format_at(folder: Folder, name: str) -> Location | None:
    """A file in one of the formats that are not TensorFlow checkpoints.

    Its content decides. The name counts only if the content is nothing that we know.
    """
    head = head_of(folder, name)
    format = known.by_content(head)
    is_known = signatures.starts_as_v1(head) or signatures.other_format(head)
    if not format and not is_known and (promised := known.by_ending(name)):
        is_remnant = not any(head) or signatures.stand_in(head)
        format = promised if is_remnant or not known.FORMATS[promised].shares_endings else None
    return Location(folder, name, format, (name,)) if format else None


def _v1_at(folder: Folder, name: str, vouched: bool) -> Location | None:
    if not name:
        return None
    if folder.kind(name) == "file":
        vouched = vouched and name != filenames.STATE
        return _v1_set(folder, name) if vouched or _could_be_v1(folder, name) else None
    if filenames.V1_SHARD.fullmatch(name):
        found = _v1_set(folder, name)
        return found if any(map(folder.kind, found.files[:_MOST_V1_PROBES])) else None
    return only(v1_sets_of(folder, name), folder.join(name))


def v1_sets_of(folder: Folder, stem: str) -> list[Location]:
    """The sharded V1 checkpoints that have a prefix: one for each shard count."""
    matches = map(filenames.V1_SHARD.fullmatch, folder.list())
    sets = {match["count"]: match[0] for match in matches if match and match["stem"] == stem}
    return [_v1_set(folder, file) for file in sets.values()]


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
    head = file.read(0, min(file.size, _V1_HEAD_SIZE))
    if signatures.starts_as_v1(head) or (".ckpt" in name and signatures.stand_in(head)):
        return True
    if signatures.starts_as_index(head):
        return False
    return file.size >= FOOTER_SIZE and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC


def _could_be_v1(folder: Folder, name: str) -> bool:
    """Whether a file that the user named is a V1 checkpoint, or what is left of one."""
    if filenames.SHARD.fullmatch(name) or name.endswith(".meta"):
        return False
    if _is_v1(folder, name):
        return True
    head = head_of(folder, name)
    if name == filenames.STATE or signatures.other_format(head, name) or archive_kind(head):
        return False
    is_stump = len(head) < _STUMP_SIZE and not re.fullmatch(rb"[\s -~]{2,}", head)
    return is_stump or not any(head) or signatures.stand_in(head) is not None


def visible(folder: Folder) -> Iterator[tuple[str, str]]:
    """A folder's names in natural order, without what tools and unfinished saves put there."""
    listing = folder.list()
    for name in sorted(listing, key=filenames.natural):
        hidden = name.startswith(("." if listing[name] == "folder" else "._", "__MACOSX"))
        if not hidden and not filenames.LEFTOVER.fullmatch(name):
            yield name, listing[name]


def checkpoints_in(folder: Folder) -> list[Location]:
    """The TensorFlow checkpoints directly in a folder."""
    found: dict[str, Location] = {}
    files = [name for name, kind in visible(folder) if kind == "file"]
    for name in files:
        if name.endswith(".index"):
            stem = name.removesuffix(".index")
            found[stem] = Location(folder, stem, "v2", (name,))
    others = [n for n in files if not (n in found or NEVER_V1.search(n) or known.by_ending(n))]
    # On a server it takes three requests to see what a file is, and a bucket may hold anything.
    likely = set(others) if folder.local else _likely_v1(others, files)
    v1_files = _v1_among(folder, [name for name in others if name in likely])
    unlikely = [name for name in others if name not in likely]
    if len(unlikely) <= _MOST_UNLIKELY_TO_OPEN or not (found or v1_files):
        v1_files += _v1_among(folder, unlikely)
    shards: set[str] = set()
    for name in sorted(v1_files, key=filenames.natural):
        if name not in shards:
            location = _v1_set(folder, name)
            found[location.stem] = location
            shards.update(location.files)
    return list(found.values())


def _likely_v1(names: list[str], listing: list[str]) -> set[str]:
    """The names that suggest a V1 checkpoint, with only the first of each set of shards."""
    present = set(listing)
    firsts: dict[object, str] = {}
    for name in names:
        if shard := filenames.V1_SHARD.fullmatch(name):
            firsts.setdefault((shard["stem"], shard["count"]), name)
        elif _LIKELY_V1.search(name) or filenames.meta(name) in present:
            firsts[name] = name
    return set(firsts.values())


def _v1_among(folder: Folder, names: list[str]) -> list[str]:
    found = []

    def look(name: str) -> None:
        try:
            if _is_v1(folder, name):
                found.append(name)
        except (FileNotFoundError, EOFError):
            pass  # It has gone or changed since it was listed.
        except PermissionError:
            # A server's refusal is noted by `kind`, and counts if nothing else is found.
            folder.kind(name)
            if not folder.refusal:
                raise

    work.run((partial(look, name) for name in names), folder.threads or 1)
    return found


def other_formats_in(folder: Folder) -> list[Location]:
    """The files in a folder whose names promise another format, without an index's shards."""
    names = [name for name, kind in visible(folder) if kind == "file" and known.by_ending(name)]
    names = [name for name in names if not filenames.is_reserved(name)]
    shards = {n for n in names if is_safetensors_shard(n, names) or index_for(n) in names}
    found = (other_format_at(folder, name) for name in names if name not in shards)
    return [location for location in found if location]


def is_safetensors_shard(name: str, names: list[str]) -> bool:
    """Whether a file is numbered as one of several, whose index is among `names`."""
    is_numbered = re.search(r"-[0-9]+-of-[0-9]+\.safetensors$", name) is not None
    return is_numbered and any(other.endswith(INDEX_ENDING) for other in names)


def only(found: list[Location], where: str, note: str = "") -> Location | None:
    """The one checkpoint found, if any. Several are an error that lists them."""
    if len(found) > 1:
        names = some([location.stem for location in found], 20)
        reason = f"{note}there are {len(found)} checkpoints here. Give the name of one: {names}"
        raise CheckpointNotFoundError(reason, kind="several", file=where)
    return found[0] if found else None
