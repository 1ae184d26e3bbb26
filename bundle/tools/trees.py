"""Nested state as TF2's object-based checkpoints: `save_tree` and `load_tree`."""

from typing import Any

import numpy as np

from bundle.globs import Globs
from bundle.graph import paths
from bundle.reading.checkpoint import load_from
from bundle.reading.opening import Opener
from bundle.reading.view import Choice, View
from bundle.storage.paths import PathLike, StorageOptions
from bundle.tensor.frameworks import Framework
from bundle.tools import nesting
from bundle.tools.containers import Tree
from bundle.tools.leaves import storable
from bundle.tools.templates import Template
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
    """Save nested state so that `tf.train.Checkpoint` reads it.

    Containers are dicts, lists, tuples, dataclasses, JAX's pytrees and numpy's random generators.
    Leaves are arrays, numbers, strings, random keys and None. Nothing is pickled.
    Give a `save_counter` for `restore(...).assert_consumed()`, and none for `read`.
    """
    parts = Tree(tree)
    if save_counter is not None and save_counter is not False:
        if paths.SAVE_COUNTER in parts.containers[()].children:
            raise ValueError("save_counter is given twice: in the tree and as an option")
        parts.add_at_top(paths.SAVE_COUNTER, np.int64(save_counter))
    leaves = {path: storable(leaf) for path, leaf in parts.leaves.items()}
    save(
        prefix,
        nesting.tensors_of(parts.paths(), leaves),
        max_shard_size=max_shard_size,
        durable=durable,
        update_state=update_state,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
    )


def load_tree(
    path: PathLike,
    *,
    like: Any = None,
    strict: bool = True,
    in_place: bool = False,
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
    """Load any checkpoint as nested state: by its object graph, or else by the slashes in names.

    With a template `like`, the result has its containers, leaf types and devices. Leaves are
    matched by path, and a ValueError lists all that are missing, extra or misshapen. With
    `strict=False` that is a warning, and the template's values stay. `in_place=True` fills the
    template's own numpy arrays and PyTorch tensors; after an error they may be filled in part.

    Without a template the containers are dicts, and lists where the keys are "0", "1" and so on.
    Where one name continues another, as `w/Adam` does `w`, the rest of it stays one key beside
    the shorter name. `weights=True` nests by the weights' names.
    """
    choice = Choice(include, exclude, strip_optimizer, constants, weights)
    opener = Opener(storage_options, choice, verify, threads=threads)
    return opener.run(path, TreeLoader(like, strict, in_place, framework, progress).load)


class TreeLoader:
    """Makes trees of open checkpoints, as the options of `load_tree` ask."""

    def __init__(
        self,
        like: Any,
        strict: bool,
        in_place: bool,
        framework: Framework = "numpy",
        progress: Progress | None = None,
    ) -> None:
        if like is None and (in_place or not strict):
            raise ValueError("strict and in_place are about a template: give one with like=")
        if like is not None and framework != "numpy":
            raise ValueError("a template's leaves choose their own framework: leave framework= out")
        self._template = None if like is None else Template(like, strict, in_place)
        self._framework, self._progress = framework, progress
        self.reads_everything = strict

    def load(self, view: View, step: int | None = None) -> Any:
        """A checkpoint's tree, without a `save_counter` that only repeats the given step."""
        if self._template:
            return self._template.load(view, self._progress)
        arrays = load_from(view, None, self._framework, self._progress)
        places = nesting.paths_of(arrays, view)
        counter = paths.key_for([paths.SAVE_COUNTER])
        if step is not None and counter in places and np.array_equal(arrays[counter], step):
            del places[counter]
        return nesting.nest(places, arrays)
