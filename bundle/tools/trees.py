"""Nested dicts and lists of arrays, as TF2's object-based checkpoints."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bundle.errors import UnsupportedError
from bundle.globs import Globs
from bundle.graph import editing, paths
from bundle.graph.objects import MAX_DEPTH
from bundle.graph.paths import GRAPH_KEY, Path
from bundle.reading.checkpoint import load_from
from bundle.reading.opening import Opener
from bundle.reading.view import Choice, View
from bundle.storage.paths import PathLike, StorageOptions
from bundle.tensor.frameworks import Framework
from bundle.work import Progress
from bundle.writing.writer import save


def save_tree(
    prefix: PathLike,
    tree: Any,
    *,
    save_counter: int | None = None,
    max_shard_size: int | str | None = None,
    durable: bool = True,
    update_state: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Save nested dicts, lists and tuples of arrays so that `tf.train.Checkpoint` reads them.

    Give a `save_counter` for `restore(...).assert_consumed()`, and none for `read`.
    """
    top = _branches((), tree)
    if top is None:
        raise TypeError(f"a tree must be a dict, a list or a tuple, not {type(tree).__name__}")
    if save_counter is not None and save_counter is not False:
        if paths.SAVE_COUNTER in top:
            raise ValueError("save_counter is given twice: in the tree and as an option")
        top[paths.SAVE_COUNTER] = np.int64(save_counter)
    objects: list[tuple[Path, bool]] = []
    tensors: dict[str, Any] = {}
    queue: deque[tuple[Path, Any]] = deque([((), top)])
    while queue:
        path, value = queue.popleft()
        branches = _branches(path, value)
        objects.append((path, branches is None))
        if branches is None:
            tensors[paths.key_for(path)] = value
        else:
            queue += (((*path, name), child) for name, child in branches.items())
    save(
        prefix,
        {**tensors, GRAPH_KEY: editing.build(objects)},
        max_shard_size=max_shard_size,
        durable=durable,
        update_state=update_state,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
    )


def _branches(path: Path, value: Any) -> dict[str, Any] | None:
    """A container's children by edge name, or None for a leaf."""
    if len(path) > MAX_DEPTH:
        raise ValueError(f"the tree contains itself, or is more than {MAX_DEPTH} levels deep")
    if isinstance(value, list | tuple):
        fields: Iterable[Any] = getattr(value, "_fields", range(len(value)))
        return dict(zip(map(str, fields), value, strict=True))
    if not isinstance(value, Mapping):
        return None
    for key in value:
        if not isinstance(key, str):
            raise TypeError(f"a tree's keys must be strings, not {key!r} at {'/'.join(path)!r}")
    return dict(value)


def load_tree(
    path: PathLike,
    *,
    constants: bool = False,
    weights: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    strip_optimizer: bool = False,
    framework: Framework = "numpy",
    verify: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Load any checkpoint as nested dicts: by its object graph, or else by the slashes in names.

    A dict whose keys are "0", "1" and so on becomes a list. Where one name continues another, as
    `w/Adam` does `w`, the rest of it stays one key beside the shorter name.
    """

    def job(view: View) -> Any:
        arrays = load_from(view, None, framework, progress)
        arrays.pop(GRAPH_KEY, None)
        return _nest({name: (_path_of(name, view), array) for name, array in arrays.items()})

    choice = Choice(include, exclude, strip_optimizer, constants, weights)
    return Opener(storage_options, choice, verify, threads=threads).run(path, job)


def _path_of(name: str, view: View) -> Path:
    role, spelled = view.model.roles.get(name), paths.split_key(name)
    path = (
        role.path
        if role and role.path is not None
        else spelled[0]
        if spelled
        else tuple(name.split("/"))
    )
    if len(path) > MAX_DEPTH:
        raise UnsupportedError(f"a name has more than {MAX_DEPTH} parts", tensors=[name])
    return (*path, spelled[1]) if spelled and (spelled[1] != paths.VARIABLE or not path) else path


def _nest(leaves: dict[str, tuple[Path, Any]]) -> Any:
    root: dict[str, Any] = {}
    containers: list[tuple[dict[str, Any], str]] = []
    # Short paths first, so that it is the longer of two that gives way.
    for name, (path, array) in sorted(leaves.items(), key=lambda leaf: len(leaf[1][0])):
        parent, depth = root, 0
        while depth < len(path) - 1 and isinstance(parent.get(path[depth], {}), dict):
            if path[depth] not in parent:
                containers.append((parent, path[depth]))
            parent = parent.setdefault(path[depth], {})
            depth += 1
        key = "/".join(path[depth:]) if path else name
        while key in parent:
            key = name if key != name and name not in parent else key + "_"
        parent[key] = array
    for parent, key in reversed(containers):
        parent[key] = _listed(parent[key])
    return _listed(root)


def _listed(branches: dict[str, Any]) -> Any:
    positions = [str(number) for number in range(len(branches))]
    is_list = branches and branches.keys() == set(positions)
    return [branches[position] for position in positions] if is_list else branches
